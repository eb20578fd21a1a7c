"""CSV manifests, including the variations that spreadsheets write."""

import csv
import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fastowl.data.readers.file_names import is_image_path
from fastowl.data.readers.options import DEFAULT_OPTIONS, ReadOptions
from fastowl.data.readers.table import (
    LABEL_COLUMNS,
    PATH_COLUMNS,
    Table,
    normalize_column_name,
    read_table,
)
from fastowl.data.samples import ImageSet
from fastowl.data.text import read_text, unescape_csv_cell

_DELIMITERS = ",;\t|"
_MAX_PREAMBLE_LINES = 100


class _Header(NamedTuple):
    line_index: int
    delimiter: str
    has_label_column: bool


def read_manifest(file: Path, options: ReadOptions = DEFAULT_OPTIONS) -> ImageSet:
    """Read a CSV file with a header row and one image per row. Labels are strings.

    Raises:
        ValueError: If the file cannot be decoded, has no header, or has a malformed row.
    """
    lines = io.StringIO(read_text(file, options.encoding), newline="").readlines()
    header = _find_header(lines, file, options)
    records = _parse_records(lines, header, file)
    _, column_names = next(records)
    rows, row_names = [], []
    for line_number, cells in records:
        # The header repeats where files were concatenated.
        if not any(cells) or [cells[0].removeprefix("\ufeff"), *cells[1:]] == column_names:
            continue
        if any(cells[len(column_names) :]):
            raise ValueError(
                f"line {line_number} of {file} has more cells than the header; "
                f"quote any cell that contains {header.delimiter!r}"
            )
        rows.append(cells)
        row_names.append(f"line {line_number}")

    def get_column(index: int) -> list[str]:
        return [unescape_csv_cell(row[index]) if index < len(row) else "" for row in rows]

    table = Table(
        name=str(file),
        column_names=column_names,
        get_column=get_column,
        row_names=row_names,
        directory=file.parent,
    )
    return read_table(table, options)


def _find_header(lines: Sequence[str], file: Path, options: ReadOptions) -> _Header:
    """Find the first row and delimiter that give a path column, preferably with a label column."""
    path_names = [options.path_column] if options.path_column else PATH_COLUMNS
    label_names = [options.label_column] if options.label_column else LABEL_COLUMNS
    declared_delimiter = lines[0].lstrip('"').lower().partition("sep=")[2][:1] if lines else ""
    candidates = []
    for delimiter in dict.fromkeys(_DELIMITERS + declared_delimiter.strip()):
        reader = csv.reader(lines[:_MAX_PREAMBLE_LINES], delimiter=delimiter, skipinitialspace=True)
        line_index = 0
        with suppress(csv.Error):  # `_parse_records` reports it, with its line.
            for cells in reader:
                names = set(map(normalize_column_name, cells))
                if names.intersection(map(normalize_column_name, path_names)):
                    has_label = not names.isdisjoint(map(normalize_column_name, label_names))
                    candidates.append(_Header(line_index, delimiter, has_label))
                line_index = reader.line_num
    if not candidates:
        first_line = next((line.strip() for line in lines if line.strip()), "")
        raise ValueError(
            f"{file} needs a header row with a column named {path_names[0]!r}, but starts with "
            f"{first_line[:80]!r}; name its columns with path_column= and label_column=, "
            "or --path-column and --label-column"
        )
    return min(candidates, key=lambda header: (not header.has_label_column, header.line_index))


def _parse_records(
    lines: Sequence[str], header: _Header, file: Path
) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line number and the stripped cells of each record, from the header on."""
    # With the extra line, an unclosed quote in the last record also spans lines.
    body = [*lines[header.line_index :], "\n"]
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True)
    start = 0
    try:
        for cells in reader:
            if reader.line_num - start > 1:
                _validate_multiline_record(body[start : reader.line_num], header.delimiter)
            yield header.line_index + start + 1, [cell.strip() for cell in cells]
            start = reader.line_num
    except csv.Error as error:
        raise ValueError(
            f"line {header.line_index + start + 1} of {file} has an unclosed quote or an "
            f"oversized cell ({error})"
        ) from error


def _validate_multiline_record(lines: Sequence[str], delimiter: str) -> None:
    """Raise `csv.Error` if a quote is never closed, or is closed by one in a later row."""
    for cell in next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)):
        for line in cell.splitlines()[1:]:
            if delimiter in line and any(map(is_image_path, line.split(delimiter))):
                raise csv.Error("the cell contains the rows that follow")
