"""Zip archives, read without extraction."""

import os
import zipfile
from functools import lru_cache, partial
from pathlib import Path

from fastowl.data.images import LazyImage
from fastowl.data.readers.directory import SORT_RECORD_NAME, read_file_tree
from fastowl.data.readers.file_names import is_image_path, is_system_name
from fastowl.data.readers.options import ReadOptions
from fastowl.data.samples import ImageSet

MAX_MEMBER_BYTES = 2**30


def read_zip_archive(file: Path, options: ReadOptions) -> ImageSet:
    """Read an archive like the directory that it extracts to.

    A single top-level directory that contains the class directories is the root.

    Raises:
        ValueError: If the archive is corrupt, or its file names are not in `options.encoding`.
    """
    encoding = options.encoding or "utf-8"
    try:
        members = _open_archive(file, encoding).namelist()
    except (zipfile.BadZipFile, LookupError) as error:
        raise ValueError(f"cannot read {file} as a zip archive: {error}") from error
    except UnicodeDecodeError as error:
        raise ValueError(
            f"the file names in {file} are not valid {encoding}; name their encoding, as in "
            "read_images(data, encoding='cp437') or --encoding cp437"
        ) from error
    member_by_parts = {
        tuple(
            part for part in member.replace("\\", "/").split("/") if part not in (".", "")
        ): member
        for member in members
        if not member.endswith(("/", "\\"))
    }
    visible_parts = sorted(
        parts for parts in member_by_parts if parts and not any(map(is_system_name, parts))
    )
    image_parts = [parts for parts in visible_parts if is_image_path(parts[-1])]
    top_levels = {parts[:1] for parts in image_parts}
    is_wrapped = len(top_levels) == 1 and any(len(parts) > 2 for parts in image_parts)
    root = top_levels.pop() if is_wrapped else ()
    member_by_path = {
        str(file.joinpath(*parts)): member_by_parts[parts]
        for parts in visible_parts
        if parts[: len(root)] == root
    }
    read_member = partial(read_zip_member, file.absolute(), encoding=encoding)

    def create_sources(paths: list[str]) -> list[LazyImage]:
        return [LazyImage(path, partial(read_member, member_by_path[path])) for path in paths]

    record_member = member_by_parts.get((*root, SORT_RECORD_NAME))
    sort_record = read_member(record_member) if record_member else None
    prefix = f"{file.joinpath(*root)}{os.sep}"
    return read_file_tree(list(member_by_path), prefix, create_sources, sort_record, options)


def read_zip_member(file: Path, member: str, encoding: str | None = None) -> bytes:
    """Return the content of `member`, unless it exceeds `MAX_MEMBER_BYTES`."""
    archive = _open_archive(file, encoding)
    member_size = archive.getinfo(member).file_size
    if member_size > MAX_MEMBER_BYTES:
        raise ValueError(f"it extracts to more than {MAX_MEMBER_BYTES:,} bytes, the limit")
    with archive.open(member) as member_file:
        return member_file.read(member_size)


def _open_archive(file: Path, encoding: str | None) -> zipfile.ZipFile:
    status = file.stat()
    version = status.st_ino, status.st_size, status.st_mtime_ns
    return _open_cached_archive(file.absolute(), encoding, version, os.getpid())


@lru_cache(maxsize=16)
def _open_cached_archive(
    file: Path, encoding: str | None, version: tuple[int, ...], process_id: int
) -> zipfile.ZipFile:
    """Parse the member list once per process, as forked workers must not share a file offset."""
    return zipfile.ZipFile(file, metadata_encoding=encoding)
