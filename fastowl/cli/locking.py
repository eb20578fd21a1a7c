"""Mutual exclusion between commands that update the same file."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

lazy from filelock import FileLock, Timeout


@contextmanager
def lock_file(path: Path) -> Iterator[None]:
    """Hold an exclusive lock for `path`, after waiting for any other process that holds it.

    The lock is on a hidden file beside `path`, because an atomic save replaces the inode of `path`.
    The operating system releases it if the process is killed.
    """
    target = path.resolve()
    lock_path = target.with_name(f".{target.name.lstrip('.')}.lock")
    acquired_statuses: list[os.stat_result] = []
    lock = FileLock(lock_path, on_acquired=lambda fd: acquired_statuses.append(os.fstat(fd)))
    while True:
        try:
            lock.acquire(blocking=False)
        except Timeout:
            print(f"waiting for another fastowl command to finish with {path}", file=sys.stderr)
            lock.acquire()
        # The previous holder deletes the lock file, and a lock on a deleted file excludes nobody.
        with suppress(FileNotFoundError):
            if os.path.samestat(acquired_statuses[-1], lock_path.stat()):
                break
        lock.release()
    try:
        yield
    finally:
        with suppress(OSError):  # Windows cannot delete an open file.
            lock_path.unlink()
        lock.release()
