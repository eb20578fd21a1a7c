"""Atomic file writes, and the cache directory."""

import os
import re
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

import platformdirs

from fastowl.utils.typing import PathLike

if sys.platform != "win32":
    import fcntl

GIB = 2**30

# Release 0.3 used names without "tmp-", and did not lock those files.
_PART_FILE_NAME = re.compile(r"\.fastowl-(?P<lockable>tmp-)?[0-9a-f]{16}\.part")
# Without a lock to test, a part file is stale once it has been unmodified for this long.
_STALE_AGE_SECONDS = 24 * 3600


@contextmanager
def open_atomic(path: PathLike, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a hidden `.part` file that replaces `path` if the context exits without an exception.

    It first deletes the `.part` files that killed processes left in the same directory.

    Args:
        path: The file to write. An existing file keeps its permissions, and a symlink its target.
        durable: Call `fsync` before the rename. False suits many files in one directory, which
            is then scanned for `.part` files only once per process.

    Yields:
        The open file.

    Raises:
        OSError: If the directory of `path` does not exist, or `path` is not a regular file.
    """
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no directory {target.parent}")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {path}: it is not a regular file")
    (_remove_stale_part_files if durable else _remove_stale_part_files_once)(target.parent)
    with _create_part_file(target.parent) as (part_path, file):
        if target.exists():
            shutil.copymode(target, part_path)
        # A separate descriptor lets the caller close its file without releasing the lock.
        with os.fdopen(os.dup(file.fileno()), "wb") as caller_file:
            yield caller_file
        if durable:
            os.fsync(file.fileno())
        if sys.platform == "win32":
            file.close()  # Windows cannot rename an open file.
        part_path.replace(target)


def get_cache_directory(directory: PathLike | None) -> Path:
    """Return the cache directory. A missing one is created, accessible only to its owner.

    Args:
        directory: Defaults to the user's cache directory, as the system's temporary directory is
            often in memory.

    Raises:
        OSError: If the directory cannot be created.
    """
    path = Path(directory or platformdirs.user_cache_path("fastowl")).expanduser()
    path.mkdir(0o700, parents=True, exist_ok=True)  # Embeddings reveal the content of images.
    return path


@contextmanager
def _create_part_file(directory: Path) -> Iterator[tuple[Path, BinaryIO]]:
    """Yield a new part file, which is locked until the context exits or the process dies."""
    while True:
        path = directory / f".fastowl-tmp-{secrets.token_hex(8)}.part"
        try:
            with path.open("xb") as file:
                if sys.platform != "win32":
                    with suppress(OSError):  # Some network file systems have no locks.
                        fcntl.flock(file, fcntl.LOCK_EX)
                if path.exists():  # Another process may have deleted it before it was locked.
                    yield path, file
                    return
        finally:
            path.unlink(missing_ok=True)


def _remove_stale_part_files(directory: Path) -> None:
    with suppress(OSError), os.scandir(directory) as entries:
        for entry in entries:
            match = _PART_FILE_NAME.fullmatch(entry.name)
            if match and entry.is_file(follow_symlinks=False):
                with suppress(OSError):
                    _remove_if_stale(Path(entry), is_lockable=bool(match["lockable"]))


_remove_stale_part_files_once = cache(_remove_stale_part_files)


def _remove_if_stale(path: Path, *, is_lockable: bool) -> None:
    if is_lockable and sys.platform != "win32":
        with path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return
            except OSError:
                pass  # The file system has no locks.
            else:
                path.unlink()
                return
    if time.time() - path.stat().st_mtime > _STALE_AGE_SECONDS:
        path.unlink()
