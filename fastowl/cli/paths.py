"""The checks that keep a command's outputs from replacing its inputs or other files."""

import os
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

lazy from fastowl.data.readers.directory import SORT_RECORD_NAME
lazy from fastowl.data.readers.file_names import is_image_path, is_unsupported_image_path

_BACKBONE_SUFFIXES = (".json", ".safetensors", ".bin", ".pt", ".pth")


def validate_output_path(path: Path, *, force: bool) -> None:
    """Check that a model, table, page or array file can be written to `path`.

    Raises:
        ValueError: If `path` has the name of input data, or links to a file that has.
        OSError: If `path` is no regular file, exists without `force`, or is not writable.
    """
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a directory")
    if path.exists() and not path.is_file():
        raise OSError(f"cannot write {path}: it is not a regular file")
    # A directory or table may refer to any such file, and no command writes these formats.
    for name in (path.name, path.resolve().name):
        is_image = is_image_path(name) or is_unsupported_image_path(name)
        if is_image or name.lower().endswith((".parquet", ".zip", SORT_RECORD_NAME)):
            raise ValueError(f"cannot write {path}: {name} is the name of an input format")
    if path.exists() and not force:
        raise FileExistsError(f"{path} exists; choose another name, or pass --force")
    if not os.access(path.resolve().parent, os.W_OK):
        raise PermissionError(f"cannot write {path}: its directory is missing or read-only")


def validate_distinct_path(output_path: Path, other_paths: Iterable[str | Path]) -> None:
    """Raise `ValueError` if `output_path` is the same file as one of `other_paths`.

    Symbolic links, hard links and case-insensitive file systems are taken into account.
    """
    exists, normalized_path = output_path.exists(), _normalize_path(output_path)
    for other_path in map(Path, other_paths):
        with suppress(OSError):  # A missing input is reported when it is read.
            if (
                output_path.samefile(other_path)
                if exists
                else not other_path.exists() and _normalize_path(other_path) == normalized_path
            ):
                raise ValueError(f"{output_path} is already an input or an output of this command")


def validate_sort_directory(directory: Path, data_path: Path) -> None:
    """Check the argument of `--sort-into`.

    Raises:
        ValueError: If `directory` is inside `data_path`.
        OSError: If it cannot be created or written.
    """
    directory_and_parents = (directory.resolve(), *directory.resolve().parents)
    existing_paths = [path for path in directory_and_parents if path.exists()]
    if data_path.is_dir() and any(map(data_path.samefile, existing_paths)):
        raise ValueError(f"{directory} lies inside {data_path}, so its copies would become input")
    if not existing_paths[0].is_dir():
        raise NotADirectoryError(f"{existing_paths[0]} is not a directory")
    if not os.access(existing_paths[0], os.W_OK):
        raise PermissionError(f"cannot write {directory}: {existing_paths[0]} is read-only")


def list_backbone_files(source: str | None) -> list[Path]:
    """Return the local files that a backbone name, directory or checkpoint path refers to."""
    if not source:
        return []
    path = Path(source)
    if path.is_dir():
        return [file for file in path.iterdir() if file.suffix in _BACKBONE_SUFFIXES]
    return [path] if path.is_file() else []


def _normalize_path(path: Path) -> str:
    """Return a key that is equal for two new files that some file system would not distinguish."""
    return unicodedata.normalize("NFC", str(path.resolve())).casefold()
