"""Activations as fixed-size rows in a memory-mapped file."""

import math
import mmap
import os
import struct
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import torch
from filelock import FileLock
from torch import Tensor

from fastowl.utils.threads import prefetch_map

DTYPE = torch.bfloat16
KEY_BYTES = 20
# The record's checksum, the key and the row's checksum. Release 0.3 reads the same file as bare
# keys, so the padding keeps every key off a multiple of KEY_BYTES, where it would be matched.
_RECORD = struct.Struct(f"<I{KEY_BYTES}sI12x")


def get_row_bytes(row_shape: tuple[int, int]) -> int:
    """Return the size in bytes of one row."""
    return math.prod(row_shape) * DTYPE.itemsize


def write_rows(file: IO[bytes], rows: Tensor) -> None:
    """Write (N, T, D) `rows` of `DTYPE` at the current position of `file`."""
    # On a full disk a write raises OSError, while a store to a memory map kills the process.
    file.write(_get_buffer(rows.cpu()))
    file.flush()


def map_rows(file: IO[bytes], row_count: int, row_shape: tuple[int, int]) -> Tensor:
    """Map the start of `file` as a (row_count, T, D) tensor, which outlives the file object."""
    buffer = mmap.mmap(file.fileno(), row_count * get_row_bytes(row_shape))
    return torch.frombuffer(buffer, dtype=DTYPE).view(row_count, *row_shape)


class _Record(NamedTuple):
    key: bytes
    row_checksum: int


class PersistentTensorStore:
    """Rows by key, in a data file and an index file that several processes may share.

    A row exists once its index record is written, after the data, so a kill loses at most one
    batch. A row with an invalid record is free, and a later write reuses it.

    Args:
        path_stem: The path of the files, without a suffix.
        row_shape: (T, D), the shape of each row.
    """

    def __init__(self, path_stem: Path, row_shape: tuple[int, int]) -> None:
        self._row_shape = row_shape
        self._data_path = path_stem.with_suffix(".rows")
        self._index_path = path_stem.with_suffix(".keys")
        self._lock = FileLock(path_stem.with_suffix(".lock"))
        self._free_rows: list[int] = []
        self._data_path.touch()
        self._index_path.touch()

    def read_index(self) -> dict[bytes, int]:
        """Return the row index of each key."""
        return {record.key: row for row, record in self._read_records().items()}

    def discard_corrupt_rows(self, keys: Iterable[bytes]) -> None:
        """Read the rows of `keys`, and free each one that does not match its checksum."""
        key_set = set(keys)
        records = {row: x for row, x in self._read_records().items() if x.key in key_set}
        if not records:
            return
        rows = self.map_tensor()
        checksums = prefetch_map(lambda row: zlib.crc32(_get_buffer(rows[row])), records)
        for (row, record), checksum in zip(records.items(), checksums, strict=True):
            if checksum != record.row_checksum:
                with self._lock, self._index_path.open("r+b") as index_file:
                    if _read_record(index_file, row) == record:  # No other process replaced it.
                        _write_record(index_file, row, None)

    def put_rows(self, keys: Sequence[bytes], rows: Tensor) -> None:
        """Store (N, T, D) `rows` of `DTYPE` under N `keys` of `KEY_BYTES` bytes."""
        with (
            self._lock,
            self._data_path.open("r+b") as data_file,
            self._index_path.open("r+b") as index_file,
        ):
            row_count = self._count_rows()
            index_file.truncate(row_count * _RECORD.size)
            records = {}
            for key, values in zip(keys, rows.cpu(), strict=True):
                row = self._pop_free_row(index_file, row_count)
                row_count = max(row_count, row + 1)
                data_file.seek(row * get_row_bytes(self._row_shape))
                write_rows(data_file, values)
                records[row] = _Record(key, zlib.crc32(_get_buffer(values)))
            os.fsync(data_file.fileno())
            for row, record in records.items():
                _write_record(index_file, row, record)

    def map_tensor(self) -> Tensor:
        """Return all rows as a memory-mapped (N, T, D) tensor."""
        with self._lock, self._data_path.open("r+b") as data_file:
            return map_rows(data_file, self._count_rows(), self._row_shape)

    def _read_records(self) -> dict[int, _Record]:
        """Return the valid records by row, and update the list of free rows."""
        with self._lock, self._index_path.open("rb") as index_file:
            records = [_read_record(index_file, row) for row in range(self._count_rows())]
        self._free_rows = [row for row in reversed(range(len(records))) if not records[row]]
        return {row: record for row, record in enumerate(records) if record}

    def _pop_free_row(self, index_file: IO[bytes], row_count: int) -> int:
        """Return a free row that no other process has filled since, or else `row_count`."""
        while self._free_rows:
            if _read_record(index_file, row := self._free_rows.pop()) is None:
                return min(row, row_count)
        return row_count

    def _count_rows(self) -> int:
        """Count the rows that are complete in both files."""
        record_count = self._index_path.stat().st_size // _RECORD.size
        return min(record_count, self._data_path.stat().st_size // get_row_bytes(self._row_shape))


def _read_record(index_file: IO[bytes], row: int) -> _Record | None:
    index_file.seek(row * _RECORD.size)
    checksum, key, row_checksum = _RECORD.unpack(index_file.read(_RECORD.size).ljust(_RECORD.size))
    return _Record(key, row_checksum) if checksum == _compute_checksum(key, row_checksum) else None


def _write_record(index_file: IO[bytes], row: int, record: _Record | None) -> None:
    index_file.seek(row * _RECORD.size)
    content = _RECORD.pack(_compute_checksum(*record), *record) if record else bytes(_RECORD.size)
    index_file.write(content)


def _compute_checksum(key: bytes, row_checksum: int) -> int:
    return zlib.crc32(key, row_checksum)


def _get_buffer(rows: Tensor) -> memoryview:
    return rows.contiguous().view(torch.uint8).numpy().data
