"""Tables as CSV or JSON, and text for the terminal."""

import csv
import io
import json
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import SupportsFloat

lazy from rich.console import Console

lazy from fastowl.data.text import escape_csv_cell
lazy from fastowl.utils.files import open_atomic

type Row = Mapping[str, object]

_MAX_LISTED_LABELS = 10


def create_console() -> Console:
    """Return a console on standard output that prints users' text literally."""
    return Console(markup=False, highlight=False, emoji=False)


def format_count(count: int, singular: str, plural: str | None = None) -> str:
    """Return `count` followed by a noun, whose default plural is `singular` with an s."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def format_label(label: object) -> str:
    """Return `label` for a terminal, with any control characters escaped."""
    return str(label) if str(label).isprintable() else repr(label)


def format_labels(labels: Sequence[object]) -> str:
    """Return the first few of `labels` as a comma-separated list for a terminal."""
    text = ", ".join(map(format_label, labels[:_MAX_LISTED_LABELS]))
    omitted_count = len(labels) - _MAX_LISTED_LABELS
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


def round_score(score: SupportsFloat) -> float:
    """Round a probability for a table."""
    return round(float(score), 4)


def write_table(
    rows: Iterable[Row],
    path: Path | None,
    format_name: str | None,
    empty_header: Sequence[str] = (),
) -> None:
    """Write a table incrementally. NaN becomes an empty cell or null.

    Args:
        rows: The rows, which all have the same keys.
        path: The file to replace atomically, or None for standard output.
        format_name: "csv" or "json". With None it is JSON if `path` ends in `.json`.
        empty_header: The CSV header to write if there are no rows.
    """
    is_json, row_iterator = is_json_output(path, format_name), iter(rows)
    first_rows = list(islice(row_iterator, 1))
    column_names = list(first_rows[0]) if first_rows else empty_header
    records = (list(map(_replace_nan, row.values())) for row in chain(first_rows, row_iterator))
    lines = (_format_json if is_json else _format_csv)(column_names, records)
    if path and not is_json:
        lines = chain(["\ufeff"], lines)  # Excel assumes UTF-8 only after a byte order mark.
    encoded_lines = (line.encode(errors="surrogateescape") for line in lines)
    if path is None:
        sys.stdout.buffer.writelines(encoded_lines)
        sys.stdout.buffer.flush()
        return
    with open_atomic(path) as file:
        file.writelines(encoded_lines)


def is_json_output(path: Path | None, format_name: str | None) -> bool:
    """Return whether `write_table` writes JSON for these arguments."""
    return format_name == "json" if format_name else bool(path and path.suffix.lower() == ".json")


def _format_json(column_names: Sequence[str], records: Iterable[list[object]]) -> Iterator[str]:
    yield "["
    for index, record in enumerate(records):
        yield (",\n" if index else "\n") + json.dumps(dict(zip(column_names, record, strict=True)))
    yield "\n]\n"


def _format_csv(column_names: Sequence[str], records: Iterable[list[object]]) -> Iterator[str]:
    for cells in chain([column_names], records):
        line = io.StringIO()
        csv.writer(line).writerow(escape_csv_cell(x) if isinstance(x, str) else x for x in cells)
        yield line.getvalue()


def _replace_nan(value: object) -> object:
    return None if isinstance(value, float) and math.isnan(value) else value
