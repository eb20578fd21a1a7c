"""`read_images`, which selects a reader by the type of its input."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image
from torch.utils.data import DataLoader, Dataset

from fastowl.data.images import find_unreadable
from fastowl.data.labels import attach_groups, attach_labels
from fastowl.data.readers.archive import read_zip_archive
from fastowl.data.readers.directory import find_parquet_files, read_directory
from fastowl.data.readers.file_names import is_image_path
from fastowl.data.readers.hugging_face import is_hugging_face_data, read_hugging_face
from fastowl.data.readers.items import read_items
from fastowl.data.readers.manifest import read_manifest
from fastowl.data.readers.options import TABLE_OPTIONS, ReadOptions
from fastowl.data.readers.table import is_data_frame, read_data_frame
from fastowl.data.readers.torch_dataset import is_torch_dataset, read_torch_dataset
from fastowl.data.samples import EmbeddingSet, ImageSet
from fastowl.utils.typing import Label, PathLike

__all__ = ["Data", "ReadOptions", "is_image_path", "read_images"]

Data = PathLike | Image.Image | Iterable[Any] | Dataset[Any] | ImageSet | EmbeddingSet
_MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt")


def read_images(
    data: Data,
    labels: Iterable[Label] | None = None,
    *,
    groups: Iterable[Label | None] | None = None,
    encoding: str | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    image_directory: PathLike | None = None,
    skip_unreadable: bool = False,
) -> ImageSet:
    """Read images into an `ImageSet`, which every learner method accepts as `data`.

    A learner calls this function with its defaults. Call it directly to set an option.

    Args:
        data: A directory, zip archive, CSV manifest, Parquet file, data frame, Hugging Face or
            torch dataset, or an iterable of paths, images or (image, label) pairs.
        labels: One label per input, replacing those of `data`.
        groups: One sequence id per input, replacing those of `data`.
        encoding: Codec of a manifest, or of the file names in a zip archive. The default is UTF-8,
            or what a byte order mark declares.
        path_column: A table's column of paths, file names without extension, or images.
        label_column: A table's column of labels.
        group_column: A table's column of sequence ids. The default is `group`, if present.
        image_directory: The base of a table's relative paths. The default is the table's
            directory, or the working directory for a table in memory.
        skip_unreadable: Decode every image once, and move those that fail to `ImageSet.skipped`.
            Otherwise nothing is decoded yet.

    Returns:
        At least one image, in the order of `data`. A directory or archive is sorted by path.

    Raises:
        FileNotFoundError: If `data` or `image_directory` does not exist.
        ValueError: If `data` is malformed or has no images, or an option does not apply to it.
        TypeError: If `data` contains something other than paths and images.
    """
    options = ReadOptions(
        encoding=encoding,
        path_column=path_column,
        label_column=label_column,
        group_column=group_column,
        image_directory=None if image_directory is None else Path(image_directory).expanduser(),
        skip_unreadable=skip_unreadable,
    )
    if options.image_directory and not options.image_directory.is_dir():
        raise FileNotFoundError(f"image_directory {options.image_directory} is not a directory")
    images = attach_groups(_dispatch_reader(data, options), groups)
    if labels is not None:
        images, _ = attach_labels(images, labels)
    if skip_unreadable:
        images = _drop_unreadable(images)
    if not images:
        subject = data if isinstance(data, str | os.PathLike) else "data"
        detail = f" that can be read: {_summarize_skipped(images)}" if images.skipped else ""
        raise ValueError(f"{subject} holds no images{detail}")
    if images.skipped and not skip_unreadable and not isinstance(data, ImageSet):
        warnings.warn(f"skipped {_summarize_skipped(images)}", stacklevel=2)
    return images


def _dispatch_reader(data: Any, options: ReadOptions) -> ImageSet:
    if isinstance(data, str | os.PathLike):
        return _read_path(Path(data).expanduser(), options)
    if is_hugging_face_data(data):
        options.validate_for("a Hugging Face dataset", TABLE_OPTIONS)
        return read_hugging_face(data, options)
    if is_data_frame(data):
        options.validate_for("a data frame", TABLE_OPTIONS)
        return read_data_frame(data, options)
    if isinstance(data, EmbeddingSet) or getattr(data, "ndim", None) == 2:
        raise ValueError("data is an array of embeddings, which only Owl(backbone=None) takes")
    if isinstance(data, DataLoader):
        raise TypeError("data must not be a DataLoader; pass its .dataset")
    if isinstance(data, ImageSet):
        options.validate_for("an ImageSet")
        return data
    if is_torch_dataset(data):
        options.validate_for("a torch dataset")
        return read_torch_dataset(data)
    images = read_items([data] if isinstance(data, Image.Image) else data)
    parquet_files = [
        source
        for source in images.sources
        if isinstance(source, Path) and source.suffix.lower() == ".parquet"
    ]
    if not parquet_files:
        options.validate_for("a list of images")
        return images
    if len(parquet_files) < len(images):
        raise ValueError("data mixes Parquet files with images; pass one kind")
    return _read_parquet_files(parquet_files, options)


def _read_path(path: Path, options: ReadOptions) -> ImageSet:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if path.is_dir():
        images = read_directory(path, options)
        if not images and (parquet_files := find_parquet_files(path)):
            return _read_parquet_files(parquet_files, options)
        options.validate_for("a directory of images")
        return images
    if path.suffix.lower() in _MANIFEST_SUFFIXES:
        return read_manifest(path, options)
    if path.suffix.lower() == ".zip":
        options.validate_for("a zip archive", ["encoding"])
        return read_zip_archive(path, options)
    return _dispatch_reader([path], options)


def _read_parquet_files(files: list[Path], options: ReadOptions) -> ImageSet:
    from fastowl.data.readers.arrow import read_parquet_files  # pyarrow is slow to import.

    options.validate_for("a Parquet file", TABLE_OPTIONS)
    return read_parquet_files(files, options)


def _drop_unreadable(images: ImageSet) -> ImageSet:
    """Move the images that cannot be decoded to `skipped`."""
    failures = find_unreadable(images.sources)
    if not failures:
        return images
    readable = images.select(index for index in range(len(images)) if index not in failures)
    return replace(readable, skipped=(*images.skipped, *failures.values()))


def _summarize_skipped(images: ImageSet) -> str:
    name, reason = images.skipped[0]
    other_count = len(images.skipped) - 1
    return f"{name} ({reason})" + (f" and {other_count:,} more" if other_count else "")
