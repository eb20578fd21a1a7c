"""A size-limited key-value store in an SQLite file, which rebuilds itself after corruption."""

import os
import sqlite3
import time
import warnings
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from fastowl.utils.files import get_cache_directory
from fastowl.utils.typing import PathLike

_FILE_NAME = "embeddings-1.sqlite"
_LOCK_TIMEOUT_SECONDS = 60
_CHECKSUM_BYTES = 4
_EVICTION_BATCH_SIZE = 16
_PRAGMAS = "PRAGMA page_size = 16384; PRAGMA auto_vacuum = FULL;"
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS vectors (id INTEGER PRIMARY KEY, vector BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS entries (id INTEGER PRIMARY KEY, key BLOB UNIQUE, used REAL);
    CREATE INDEX IF NOT EXISTS by_use ON entries (used);
"""
# These errors come from the environment. The queries are fixed, so any other is corruption.
_ENVIRONMENT_ERROR_CODES = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_PROTOCOL,
    sqlite3.SQLITE_READONLY,
}
# sqlite3 raises UnicodeDecodeError if its error message quotes a corrupt schema.
_DATABASE_ERRORS = (sqlite3.Error, UnicodeDecodeError)

type Transaction = Callable[[sqlite3.Connection], None]


@dataclass(frozen=True)
class CacheDatabase:
    """Byte strings by key, with least-recently-used eviction. Processes may share it.

    A corrupt, full or read-only file causes cache misses and a `UserWarning`, never an exception.

    Attributes:
        max_bytes: The size limit of the file. With 0, nothing is stored.
        directory: The directory of the file, or None for the user's cache directory.
    """

    max_bytes: int
    directory: PathLike | None

    def find_keys(self, keys: Sequence[bytes]) -> set[bytes]:
        """Return those of `keys` that have an entry, without reading or verifying the values."""
        present_keys: set[bytes] = set()

        def select_keys(connection: sqlite3.Connection) -> None:
            query = f"SELECT key FROM entries WHERE {_build_in_clause(keys)}"
            present_keys.update(key for (key,) in connection.execute(query, keys))

        self._run_transaction(select_keys)
        return present_keys

    def read_values(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """Return the value of each of `keys` that is present and matches its checksum."""
        values: dict[bytes, bytes] = {}

        def select_values(connection: sqlite3.Connection) -> None:
            values.clear()  # After a reset, the caller must store them again.
            condition = _build_in_clause(keys)
            query = f"SELECT key, vector FROM entries JOIN vectors USING (id) WHERE {condition}"
            for key, blob in connection.execute(query, keys).fetchall():
                if isinstance(key, bytes) and isinstance(blob, bytes):
                    checksum, value = blob[:_CHECKSUM_BYTES], blob[_CHECKSUM_BYTES:]
                    if checksum == _compute_checksum(key, value):
                        values[key] = value
            query = f"UPDATE entries SET used = ? WHERE {condition}"
            connection.execute(query, [time.time(), *keys])

        self._run_transaction(select_values)
        return values

    def write_values(self, values: Mapping[bytes, bytes]) -> None:
        """Insert or replace `values`, then evict entries until the file fits in `max_bytes`."""

        def insert_values(connection: sqlite3.Connection) -> None:
            connection.executemany(
                "INSERT OR IGNORE INTO entries (key, used) VALUES (?, ?)",
                ((key, time.time()) for key in values),
            )
            connection.executemany(
                "INSERT OR REPLACE INTO vectors SELECT id, ? FROM entries WHERE key = ?",
                ((_compute_checksum(key, value) + value, key) for key, value in values.items()),
            )
            # A B-tree with misordered keys accepts an insertion that no lookup finds.
            condition = _build_in_clause(list(values))
            query = f"SELECT count(*) FROM entries JOIN vectors USING (id) WHERE {condition}"
            if connection.execute(query, list(values)).fetchone()[0] != len(values):
                raise sqlite3.DatabaseError("inserted entries cannot be found")
            self._evict_entries(connection)

        self._run_transaction(insert_values)

    def _evict_entries(self, connection: sqlite3.Connection) -> None:
        oldest_query = f"SELECT id FROM entries ORDER BY used LIMIT {_EVICTION_BATCH_SIZE}"
        while _get_used_bytes(connection) > self.max_bytes:
            oldest_ids = connection.execute(oldest_query).fetchall()
            if not oldest_ids:
                return
            if not connection.executemany("DELETE FROM entries WHERE id = ?", oldest_ids).rowcount:
                raise sqlite3.DatabaseError("the index by_use refers to missing entries")
            connection.executemany("DELETE FROM vectors WHERE id = ?", oldest_ids)

    def _run_transaction(self, transaction: Transaction) -> None:
        """Run `transaction`. If the file is corrupt, reset it and run `transaction` again."""
        if not self.max_bytes:
            return
        try:
            path = get_cache_directory(self.directory) / _FILE_NAME
            try:
                _commit_transaction(path, transaction)
            except _DATABASE_ERRORS as error:
                if not _indicates_corruption(error, path):
                    raise
                _reset_database(path)
                _commit_transaction(path, transaction)
                warnings.warn(f"rebuilt the corrupt embedding cache {path}: {error}", stacklevel=1)
        except (OSError, *_DATABASE_ERRORS) as error:
            directory = self.directory or "the user's cache directory"
            message = f"continuing without the embedding cache in {directory}: {error}"
            warnings.warn(message, stacklevel=1)


def _commit_transaction(path: Path, transaction: Transaction) -> None:
    with closing(sqlite3.connect(path, timeout=_LOCK_TIMEOUT_SECONDS)) as connection, connection:
        if not connection.execute("PRAGMA index_info(by_use)").fetchall():
            connection.executescript(_PRAGMAS + _SCHEMA)
        transaction(connection)


def _reset_database(path: Path) -> None:
    """Empty the file under SQLite's lock; deleting it would be unsafe while others have it open."""
    with closing(sqlite3.connect(path, timeout=_LOCK_TIMEOUT_SECONDS)) as connection:
        connection.setconfig(sqlite3.SQLITE_DBCONFIG_RESET_DATABASE, True)
        connection.executescript(f"{_PRAGMAS} VACUUM;")


def _indicates_corruption(error: Exception, path: Path) -> bool:
    code = getattr(error, "sqlite_errorcode", 0)
    if code == sqlite3.SQLITE_READONLY:  # An invalid version in the header also causes it.
        return os.access(path, os.W_OK)
    # The low byte of an extended result code is its primary code.
    return code & 0xFF not in _ENVIRONMENT_ERROR_CODES


def _get_used_bytes(connection: sqlite3.Connection) -> int:
    query = "SELECT * FROM pragma_page_count(), pragma_freelist_count(), pragma_page_size()"
    page_count, free_page_count, page_size = connection.execute(query).fetchone()
    if not 0 <= free_page_count < page_count:
        raise sqlite3.DatabaseError(f"{free_page_count} of {page_count} pages are marked as free")
    return int((page_count - free_page_count) * page_size)


def _build_in_clause(keys: Sequence[bytes]) -> str:
    return f"key IN ({', '.join('?' * len(keys))})"


def _compute_checksum(key: bytes, value: bytes) -> bytes:
    """SQLite does not detect corruption inside a value, or a value under the wrong key."""
    return zlib.crc32(value, zlib.crc32(key)).to_bytes(_CHECKSUM_BYTES)
