"""Hugging Face datasets, streaming datasets and their columns."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fastowl.data.images import ImageData, LazyImage
from fastowl.data.readers.items import load_image_data, read_items
from fastowl.data.readers.options import ReadOptions
from fastowl.data.readers.table import Table, read_table
from fastowl.data.samples import ImageSet, normalize_label

LABEL_COLUMNS = ("label", "fine_label", "labels", "class", "category")
# Matching on these, and not on the package name, excludes a user's own package named `datasets`.
_QUALIFIED_TYPE_NAMES = {
    "datasets.arrow_dataset.Dataset",
    "datasets.arrow_dataset.Column",
    "datasets.iterable_dataset.IterableDataset",
    "datasets.iterable_dataset.IterableColumn",
    "datasets.dataset_dict.DatasetDict",
    "datasets.dataset_dict.IterableDatasetDict",
}
_TABLE_NAME = "the dataset"


def is_hugging_face_data(data: object) -> bool:
    """Return whether `data` is a Hugging Face dataset or column, without importing the library."""
    type_names = (f"{base.__module__}.{base.__name__}" for base in type(data).__mro__)
    return not _QUALIFIED_TYPE_NAMES.isdisjoint(type_names)


def read_hugging_face(data: Any, options: ReadOptions) -> ImageSet:
    """Read a dataset, or one column of it. `ClassLabel` indices become class names.

    Raises:
        ValueError: If `data` is a dictionary of splits, or has no column of images.
    """
    if isinstance(data, dict):
        raise ValueError(f"data holds the splits {', '.join(data)}; pass one of them")
    if hasattr(data, "column_name"):
        if hasattr(data.source, "column_name"):  # A nested column.
            return read_items(data)
        options = replace(options, path_column=data.column_name)
        data = data.source.select_columns([data.column_name])
    if not hasattr(data, "__len__"):
        return _read_stream(data, options)
    from fastowl.data.readers.arrow import read_arrow_table  # pyarrow is slow to import.

    arrow_table = data.with_format("arrow")[:].cast(data.features.arrow_schema)
    return read_arrow_table(arrow_table, _TABLE_NAME, Path(), options, _load_image_cell)


def apply_class_names(values: Sequence[Any], feature: Any) -> Sequence[Any]:
    """Map `values` to the names of a `ClassLabel` or its JSON form; -1 becomes None."""
    names = feature.get("names") if isinstance(feature, dict) else getattr(feature, "names", None)
    if not names or not isinstance(names, list):
        return values
    name_by_value = {name: name for name in names} | dict(enumerate(names))
    return [
        None if value is None else name_by_value.get(normalize_label(value)) for value in values
    ]


def attach_coarse_labels(images: ImageSet, table: Table) -> ImageSet:
    """Map each label to its superclass name in the column `coarse_label`, if there is one."""
    coarse_labels = table.read_column(["coarse_label"])
    if images.labels is None or coarse_labels is None:
        return images
    pairs = zip(images.labels, coarse_labels, strict=True)
    return replace(
        images, coarse_labels={label: name for label, name in pairs if isinstance(name, str)}
    )


def _read_stream(dataset: Any, options: ReadOptions) -> ImageSet:
    """Iterate over `dataset` once. Its images stay encoded if it declares its features."""
    features = dataset.features or {}
    image_columns = [name for name, value in features.items() if type(value).__name__ == "Image"]
    rows = list((dataset.decode(False) if image_columns else dataset).with_format(None))
    if not rows:
        return ImageSet([])
    column_names = list(rows[0])
    if options.path_column is None:
        names = [name for name in ("image", "img") if name in column_names] + image_columns
        options = replace(options, path_column=next(iter(names), None))

    def get_column(index: int) -> Sequence[Any]:
        column_name = column_names[index]
        cells = [row[column_name] for row in rows]
        if column_name not in image_columns:
            return apply_class_names(cells, features.get(column_name))
        load_cell = partial(_load_image_cell, directory=options.image_directory or Path())
        return [
            LazyImage(f"row {row} of {_TABLE_NAME}", partial(load_cell, cell))
            for row, cell in enumerate(cells)
        ]

    table = Table(
        name=_TABLE_NAME,
        column_names=column_names,
        get_column=get_column,
        label_columns=LABEL_COLUMNS,
    )
    return attach_coarse_labels(read_table(table, options), table)


def _load_image_cell(cell: Any, directory: Path) -> ImageData:
    """Load an image cell. A path that is a URL is opened as the dataset itself would open it."""
    path = cell.get("path") if isinstance(cell, Mapping) and not cell.get("bytes") else None
    if not path or "://" not in path.removeprefix("zip://"):
        return load_image_data(cell, directory)
    from datasets.utils.file_utils import xopen

    with xopen(path, "rb") as file:
        return bytes(file.read())
