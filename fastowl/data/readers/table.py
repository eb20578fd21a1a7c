"""The column conventions that manifests, data frames and Arrow tables share."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from fastowl.data.images import ImageSource
from fastowl.data.labels import is_missing
from fastowl.data.readers.file_names import is_image_path
from fastowl.data.readers.items import create_source
from fastowl.data.readers.options import ReadOptions
from fastowl.data.samples import (
    ImageSet,
    PathList,
    get_labels_if_complete,
    normalize_label,
    normalize_unicode,
)
from fastowl.utils.typing import Label

# Normalized column names, in order of precedence.
PATH_COLUMNS = ("path", "file", "filename", "filepath", "image", "imagepath", "img", "imagename")
LABEL_COLUMNS = ("label", "class", "category", "finelabel", "labels")
_BOOLEAN_BY_TEXT = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "y"), True),
    **dict.fromkeys(("false", "0", "0.0", "no", "n", "none"), False),
}


@dataclass(frozen=True, kw_only=True)
class Table:
    """A format-independent view of tabular data.

    Attributes:
        name: Names the table in errors.
        column_names: The header.
        get_column: Returns the cells of the column at an index.
        row_names: Names each row in errors, such as "line 7". By default, its index.
        directory: The base of relative paths.
        label_columns: The default label columns, in order of precedence.
    """

    name: str
    column_names: Sequence[str]
    get_column: Callable[[int], Sequence[Any]]
    row_names: Sequence[str] | None = None
    directory: Path = Path()
    label_columns: Sequence[str] = LABEL_COLUMNS

    def describe_row(self, index: int) -> str:
        """Name the row at `index` for an error message."""
        return f"{self.row_names[index] if self.row_names else f'row {index}'} of {self.name}"

    def read_column(
        self, default_names: Iterable[str], requested_name: str | None = None
    ) -> Sequence[Any] | None:
        """Return the column `requested_name` if given, else the first of `default_names`, if any.

        Raises:
            ValueError: If `requested_name` is absent, or two columns have the selected name.
        """
        if requested_name is not None and self.column_names.count(requested_name) == 1:
            return self.get_column(self.column_names.index(requested_name))
        normalized_names = [normalize_column_name(name) for name in self.column_names]
        for name in default_names if requested_name is None else [requested_name]:
            normalized_name = normalize_column_name(name)
            if normalized_names.count(normalized_name) > 1:
                raise ValueError(f"{self.name} has more than one column named {name!r}")
            if normalized_name in normalized_names:
                return self.get_column(normalized_names.index(normalized_name))
        if requested_name is not None:
            raise ValueError(
                f"{self.name} has no column {requested_name!r}; it has {list(self.column_names)}"
            )
        return None


def normalize_column_name(name: str) -> str:
    """Remove the differences in case and word separators between column names."""
    return re.sub(r"[\s_-]", "", normalize_unicode(name)).casefold()


def is_data_frame(data: object) -> bool:
    """Return whether `data` is a pandas or Polars data frame, without importing either."""
    return any(base.__name__ == "DataFrame" for base in type(data).__mro__)


def read_data_frame(frame: Any, options: ReadOptions) -> ImageSet:
    """Read a pandas or Polars data frame as a manifest. Labels keep their type."""

    def get_column(index: int) -> Sequence[Any]:
        if not hasattr(frame, "iloc"):
            return list(frame.to_series(index))
        column = frame.iloc[:, index]
        cells = zip(column.tolist(), column.isna().tolist(), strict=True)
        return [None if is_null else cell for cell, is_null in cells]

    column_names = [str(name) for name in frame.columns]
    table = Table(name="the data frame", column_names=column_names, get_column=get_column)
    return read_table(table, options)


def read_table(table: Table, options: ReadOptions) -> ImageSet:
    """Read one image, and optionally a label and a group, from each row of `table`.

    Raises:
        ValueError: If a column is missing or ambiguous, or a row has no image.
    """
    image_cells = table.read_column(PATH_COLUMNS, options.path_column)
    if image_cells is None:
        raise ValueError(
            f"{table.name} needs a column named 'path' or 'image', but has "
            f"{list(table.column_names)[:20]}; name the column with path_column= or --path-column. "
            "For embeddings, use Owl(backbone=None)"
        )
    is_prediction = {"label", "score", "unknown"} <= {
        *map(normalize_column_name, table.column_names)
    }
    directory = options.image_directory or table.directory
    if is_prediction and not options.image_directory:
        directory = _select_prediction_directory(image_cells, directory)
    group_cells = table.read_column(["group"], options.group_column)
    groups = None if group_cells is None else [_normalize_group_cell(cell) for cell in group_cells]
    images = ImageSet(_create_sources(table, image_cells, directory), groups=groups)

    label_cells = table.read_column(table.label_columns, options.label_column)
    if label_cells is None:
        label_error = (
            f"not every image has a label: {table.name} has no column named 'label' among "
            f"{list(table.column_names)}; name it with label_column= or --label-column"
        )
        return replace(images, label_error=label_error)
    labels = [_normalize_label_cell(cell) for cell in label_cells]
    uses_predicted_labels = normalize_column_name(options.label_column or "label") == "label"
    flagged_rows = (
        _find_flagged_rows(table, labels) if is_prediction and uses_predicted_labels else set()
    )
    for index, label in enumerate(labels):
        if label is None and index not in flagged_rows:
            label_error = f"not every image has a label: {table.describe_row(index)} has none"
            return replace(images, label_error=label_error)
    if flagged_rows:
        labels = [None if index in flagged_rows else label for index, label in enumerate(labels)]
        return replace(images, partial_labels=labels)
    return replace(images, labels=get_labels_if_complete(labels))


def _normalize_label_cell(cell: Any) -> Label | None:
    """Normalize a valid label. An invalid one is an error only in a method that uses labels."""
    if is_missing(cell):
        return None
    if isinstance(cell, float) and cell.is_integer():
        return int(cell)
    label: Label = normalize_unicode(cell) if isinstance(cell, str) else cell
    return label


def _normalize_group_cell(cell: Any) -> Label | None:
    """Convert a cell of any type, such as a timestamp, to a group id."""
    group = _normalize_label_cell(cell)
    return group if group is None or isinstance(group, int) else str(group)


def _find_flagged_rows(table: Table, labels: Sequence[Label | None]) -> set[int]:
    """Return the rows of a prediction table that are flagged as unknown and not relabeled."""
    predicted_cells = table.read_column(["predicted"]) or labels
    flagged_rows = set()
    for index, cell in enumerate(table.read_column(["unknown"]) or ()):
        is_flagged = not is_missing(cell) and _BOOLEAN_BY_TEXT.get(str(cell).lower())
        if is_flagged is None:
            raise ValueError(
                f"{table.describe_row(index)}: unknown must be true or false, got {cell!r}"
            )
        predicted_label = _normalize_label_cell(predicted_cells[index])
        if is_flagged and (labels[index] is None or str(labels[index]) == str(predicted_label)):
            flagged_rows.add(index)
    return flagged_rows


def _select_prediction_directory(image_cells: Sequence[Any], table_directory: Path) -> Path:
    """Return the base of a prediction table's paths, which are written as they were typed."""
    for cell in image_cells:
        for directory in (table_directory, Path()):
            if isinstance(cell, str) and (directory / cell).is_file():
                return directory
    return table_directory


def _create_sources(table: Table, cells: Sequence[Any], directory: Path) -> Sequence[ImageSource]:
    list_images = cache(_list_images_by_stem)

    def resolve_cell(index: int, cell: Any) -> str | ImageSource:
        if is_missing(cell):
            raise ValueError(f"{table.describe_row(index)} has no path")
        if isinstance(cell, int | float):
            cell = str(normalize_label(cell, f"the ids in {table.name}"))
        if not isinstance(cell, str | os.PathLike):
            return create_source(cell, table.describe_row(index), directory)
        path = directory / os.fspath(cell).replace("\\", "/")
        if is_image_path(path) or path.is_file():
            return str(path)
        matches = list_images(path.parent).get(normalize_unicode(path.name), [str(path)])
        if len(matches) > 1:
            raise ValueError(
                f"{table.describe_row(index)}: {cell!r} matches {' and '.join(matches)}; "
                "add the extension"
            )
        return matches[0]

    sources = [resolve_cell(index, cell) for index, cell in enumerate(cells)]
    paths = [source for source in sources if isinstance(source, str)]
    if len(paths) == len(sources):
        return PathList(paths)
    return [Path(source) if isinstance(source, str) else source for source in sources]


def _list_images_by_stem(directory: Path) -> dict[str, list[str]]:
    paths_by_stem = defaultdict(list)
    for path in sorted(directory.iterdir()) if directory.is_dir() else ():
        if is_image_path(path):
            paths_by_stem[normalize_unicode(path.stem)].append(str(path))
    return paths_by_stem
