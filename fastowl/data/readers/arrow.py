"""Arrow tables in the Hugging Face layout, from Parquet files or that library's datasets."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from fastowl.data.images import ImageData, LazyImage
from fastowl.data.readers.hugging_face import LABEL_COLUMNS, apply_class_names, attach_coarse_labels
from fastowl.data.readers.items import load_image_data
from fastowl.data.readers.options import ReadOptions
from fastowl.data.readers.table import Table, read_table
from fastowl.data.samples import ImageSet, concatenate_image_sets


def read_parquet_files(files: Sequence[Path], options: ReadOptions) -> ImageSet:
    """Read the rows of `files` in order.

    Raises:
        ValueError: If a file is not Parquet, or has no column of images or paths.
    """
    image_sets = []
    for file in files:
        try:
            arrow_table = pq.read_table(file)
        except pa.ArrowInvalid as error:
            raise ValueError(f"cannot read {file} as Parquet: {error}") from error
        image_sets.append(read_arrow_table(arrow_table, str(file), file.parent, options))
    return concatenate_image_sets(image_sets)


def read_arrow_table(
    arrow_table: pa.Table,
    name: str,
    directory: Path,
    options: ReadOptions,
    load_cell: Callable[[Any, Path], ImageData] = load_image_data,
) -> ImageSet:
    """Read an Arrow table, whose encoded images stay in its buffers until they are needed.

    Args:
        arrow_table: The rows. Hugging Face's schema metadata supplies the class names.
        name: Names the table in errors and results.
        directory: The default base of relative paths.
        options: The columns to read.
        load_cell: Loads an image cell, given the base of relative paths.
    """
    metadata = json.loads((arrow_table.schema.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features", {})
    image_columns = [field.name for field in arrow_table.schema if _is_image_type(field.type)]
    if options.path_column is None and image_columns:
        if len(image_columns) > 1:
            raise ValueError(
                f"{name} has the image columns {image_columns}; "
                "select one with path_column= or --path-column"
            )
        options = replace(options, path_column=image_columns[0])

    def load_row(column: pa.ChunkedArray, row: int) -> ImageData:
        return load_cell(column[row].as_py() or b"", options.image_directory or directory)

    def get_column(index: int) -> Sequence[Any]:
        column, column_name = arrow_table[index], arrow_table.column_names[index]
        if column_name in image_columns:
            rows = range(len(column))
            return [
                LazyImage(f"row {row} of {name}", partial(load_row, column, row)) for row in rows
            ]
        return apply_class_names(column.to_pylist(), features.get(column_name, {}))

    table = Table(
        name=name,
        column_names=arrow_table.column_names,
        get_column=get_column,
        directory=directory,
        label_columns=LABEL_COLUMNS,
    )
    return attach_coarse_labels(read_table(table, options), table)


def _is_image_type(data_type: pa.DataType) -> bool:
    return bool(
        pa.types.is_binary(data_type)
        or pa.types.is_large_binary(data_type)
        or (pa.types.is_struct(data_type) and data_type.get_field_index("bytes") >= 0)
    )
