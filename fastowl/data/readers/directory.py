"""Directory trees whose first level names the classes."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fastowl.data.images import ImageSource, SkippedImage
from fastowl.data.readers.file_names import (
    is_auxiliary_path,
    is_image_path,
    is_system_name,
    is_unsupported_image_path,
    parse_split_name,
)
from fastowl.data.readers.options import DEFAULT_OPTIONS, ReadOptions
from fastowl.data.samples import ImageSet, PathList, get_labels_if_complete, normalize_unicode
from fastowl.utils.typing import Label

# Written by `--sort-into`. Its "classes" object maps each directory name to a label, or to null
# for the images that were flagged as unknown.
SORT_RECORD_NAME = ".fastowl-sorted.json"


def read_directory(directory: Path, options: ReadOptions = DEFAULT_OPTIONS) -> ImageSet:
    """Read the images under `directory` in sorted order. See `read_file_tree` for the labels."""
    prefix = os.path.join(directory, "")  # noqa: PTH118  (Path drops the trailing separator.)
    record_file = directory / SORT_RECORD_NAME
    record = record_file.read_bytes() if record_file.is_file() else None
    return read_file_tree(list(_walk_files(str(directory))), prefix, PathList, record, options)


def read_file_tree(
    paths: Sequence[str],
    prefix: str,
    create_sources: Callable[[list[str]], Sequence[ImageSource]],
    sort_record: bytes | None,
    options: ReadOptions,
) -> ImageSet:
    """Select the images among `paths`, and label each with its first directory after `prefix`.

    Args:
        paths: Every file of the tree.
        prefix: The root of the tree, with a trailing separator.
        create_sources: Converts image paths to image sources.
        sort_record: The content of the root's `SORT_RECORD_NAME` file, if it has one.
        options: With `skip_unreadable`, a class may have no readable image.

    Returns:
        The images. They have a `label_error` instead of labels if an image is in the root, the
        first level holds splits, or a class has no file in a supported format.
    """

    def get_first_directory(path: str) -> str:
        name, separator, _ = path[len(prefix) :].partition(os.sep)
        return normalize_unicode(name) if separator else ""

    image_paths = [path for path in paths if is_image_path(path)]
    shared_names: dict[str, str] = {}  # One string object per class.
    directory_names = [
        shared_names.setdefault(name, name) for name in map(get_first_directory, image_paths)
    ]
    other_paths = [path for path in paths if not (is_image_path(path) or is_auxiliary_path(path))]
    # Cameras write RAW and JPEG pairs. Only a RAW file without its pair is a lost image.
    image_stems = {path.rpartition(".")[0] for path in image_paths} if other_paths else set()
    unreadable_classes = set(map(get_first_directory, other_paths)) - {"", *shared_names}
    skipped = tuple(
        SkippedImage(path, "unsupported format")
        for path in other_paths
        if get_first_directory(path) in unreadable_classes
        or (is_unsupported_image_path(path) and path.rpartition(".")[0] not in image_stems)
    )
    images = ImageSet(create_sources(image_paths), skipped=skipped)

    label_by_directory = _parse_sort_record(sort_record, prefix)
    nested_names = {
        name
        for name, path in zip(directory_names, image_paths, strict=True)
        if path.count(os.sep, len(prefix)) > 1
    }
    class_names = [name for name in shared_names if name and name not in label_by_directory]
    if split_names := _find_split_directories(class_names, nested_names):
        label_error = (
            f"{prefix} holds the dataset splits {', '.join(split_names)}, not classes; "
            f"pass one split, such as {prefix}{split_names[0]}, or pass labels="
        )
    elif "" in shared_names:
        label_error = (
            f"not every image has a label: {image_paths[directory_names.index('')]} is not in a "
            "directory named after its class; move it, or pass labels="
        )
    elif unreadable_classes and not options.skip_unreadable:
        label_error = (
            f"these class directories of {prefix} have no image in a supported format: "
            f"{', '.join(sorted(unreadable_classes))}; convert their files to JPEG or PNG, or use "
            "read_images(data, skip_unreadable=True) or --skip-unreadable"
        )
    else:
        labels = [label_by_directory.get(name, name) for name in directory_names]
        complete_labels = get_labels_if_complete(labels)
        if complete_labels is None:
            return replace(images, partial_labels=labels)
        return replace(images, labels=complete_labels)
    return replace(images, label_error=label_error)


def find_parquet_files(directory: Path) -> list[Path]:
    """Return the Parquet files under `directory`.

    Raises:
        ValueError: If they belong to more than one split.
    """
    files = [
        Path(path) for path in _walk_files(str(directory)) if path.lower().endswith(".parquet")
    ]
    names = {file.name.split("-")[0].split(".")[0] for file in files}
    names |= {file.parent.name for file in files if file.parent != directory}
    if len(set(map(parse_split_name, names)) - {None}) > 1:
        raise ValueError(f"{directory} holds several splits; pass the Parquet files of one")
    return files


def _find_split_directories(names: Sequence[str], nested_names: set[str]) -> list[str]:
    """Return the `names` that are splits, the training split first.

    A class may be called `train` too, so the name alone is not sufficient.
    """
    split_by_name = {name: split for name in names if (split := parse_split_name(name))}
    has_several_splits = len(set(split_by_name.values())) > 1
    has_only_splits = len(split_by_name) == len(names)
    has_class_directories = not nested_names.isdisjoint(split_by_name)
    if has_several_splits + has_only_splits + has_class_directories < 2:
        return []
    return sorted(split_by_name, key=lambda name: split_by_name[name] != "train")


def _parse_sort_record(content: bytes | None, prefix: str) -> Mapping[str, Label | None]:
    if content is None:
        return {}
    try:
        return {
            normalize_unicode(name): label for name, label in json.loads(content)["classes"].items()
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{prefix}{SORT_RECORD_NAME} is corrupt; delete it to read every directory as a class"
        ) from error


def _walk_files(directory: str, ancestors: frozenset[str] = frozenset()) -> Iterator[str]:
    """Yield file paths in sorted order, following symbolic links that do not form a cycle."""
    real_path = os.path.realpath(directory)
    if real_path in ancestors:
        return
    with os.scandir(directory) as entries:
        paths = sorted(entry.path for entry in entries if not is_system_name(entry.name))
    for path in paths:
        if os.path.isdir(path):  # noqa: PTH112  (A Path per file doubles the time.)
            yield from _walk_files(path, ancestors | {real_path})
        else:
            yield path
