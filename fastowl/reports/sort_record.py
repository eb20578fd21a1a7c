"""The record of a sorted directory, which distinguishes fastowl's files from the user's changes."""

import hashlib
import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Self

from fastowl.data.readers.directory import SORT_RECORD_NAME, read_directory
from fastowl.data.samples import normalize_unicode
from fastowl.utils.files import open_atomic
from fastowl.utils.typing import Label


@dataclass(eq=False, kw_only=True)
class ExportedFile:
    """One image in a sorted directory.

    Attributes:
        source: The absolute path of the original, or its name in an archive or table.
        fingerprint: The result of `compute_fingerprint` when the file was created.
        path: The last known path, relative to the root and with forward slashes.
        status: The result of `get_file_status` at that time. While it holds, nothing is hashed.
        is_user_managed: Whether the user has moved, renamed, edited or supplied the file. No export
            moves it, even if it later returns to its first path.
    """

    source: str
    fingerprint: str
    path: str
    status: list[int]
    is_user_managed: bool = False


@dataclass
class SortRecord:
    """The contents of a sorted directory's `SORT_RECORD_NAME` file.

    Attributes:
        root: The sorted directory, resolved.
        label_by_directory: Each class directory's label, or None for the unknown images.
        files: The images that exports have put there.
    """

    root: Path
    label_by_directory: dict[str, Label | None] = field(default_factory=dict)
    files: list[ExportedFile] = field(default_factory=list)

    @classmethod
    def read_file(cls, directory: Path) -> Self:
        """Return the record of `directory`, updated with the changes that the user has made since.

        Raises:
            ValueError: If the record is corrupt, or names a path outside `directory`.
        """
        record, path = cls(directory.resolve()), directory / SORT_RECORD_NAME
        if not path.exists():
            return record
        try:
            content = json.loads(path.read_bytes())
            record.label_by_directory = dict(content["classes"])
            record.files = [ExportedFile(**entry) for entry in content.get("files", ())]
            for name in (*record.label_by_directory, *(file.path for file in record.files)):
                if PurePath(name).anchor or ".." in PurePath(name).parts:
                    raise ValueError(f"{name} is outside {directory}")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is corrupt; delete it, or use a new directory") from error
        record._detect_user_changes()
        return record

    def write_file(self) -> None:
        """Replace the record on disk atomically."""
        content = {"classes": self.label_by_directory, "files": list(map(vars, self.files))}
        with open_atomic(self.root / SORT_RECORD_NAME) as file:
            file.write(json.dumps(content).encode())

    def update_path(self, file: ExportedFile, path: Path) -> None:
        """Record that `file` is now at `path`, which is inside `root`."""
        file.path, file.status = path.relative_to(self.root).as_posix(), get_file_status(path)

    def _detect_user_changes(self) -> None:
        """Mark the files that were moved or edited as user-managed, and drop the deleted ones."""
        intact_files, missing_files = [], []
        for file in self.files:
            path = self.root / file.path
            status = get_file_status(path)
            if status and (status == file.status or compute_fingerprint(path) == file.fingerprint):
                file.status = status
                intact_files.append(file)
            else:
                missing_files.append(file)
        path_by_file = self._locate_files(missing_files) if missing_files else {}
        for file, path in path_by_file.items():
            file.is_user_managed = True
            self.update_path(file, path)
        self.files = [*intact_files, *path_by_file]

    def _locate_files(self, files: list[ExportedFile]) -> dict[ExportedFile, Path]:
        """Find `files` by content or, as an edit changes the content, by name."""
        excluded_paths = {file.source for file in self.files}
        excluded_paths |= {str(self.root / file.path) for file in set(self.files) - set(files)}
        missing_fingerprints = {file.fingerprint for file in files}
        paths_by_fingerprint, paths_by_name = defaultdict(list), defaultdict(list)
        for name in read_directory(self.root).names:
            if name not in excluded_paths:
                path = Path(name)
                if (fingerprint := compute_fingerprint(path)) in missing_fingerprints:
                    paths_by_fingerprint[fingerprint].append(path)
                else:
                    paths_by_name[normalize_unicode(path.name)].append(path)
        path_by_file = {}
        for file in files:
            file_name = normalize_unicode(PurePath(file.path).name)
            if paths := paths_by_fingerprint[file.fingerprint] or paths_by_name[file_name]:
                path_by_file[file] = paths.pop()
        return path_by_file


def list_rejected_files(directory: Path) -> list[Path]:
    """Return the files that the user has moved to the unknown images of a sorted `directory`.

    The list is empty for any other path.
    """
    record = SortRecord.read_file(directory)
    unknown_names = {name for name, label in record.label_by_directory.items() if label is None}
    return [
        record.root / file.path
        for file in record.files
        if file.is_user_managed and PurePath(file.path).parts[0] in unknown_names
    ]


def compute_fingerprint(source: Path | bytes) -> str:
    """Identify a symbolic link by its target, and a file or encoded image by its SHA-256."""
    if isinstance(source, bytes):
        return hashlib.sha256(source).hexdigest()
    if source.is_symlink():
        return format_link_fingerprint(source)
    with source.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def format_link_fingerprint(path: Path) -> str:
    """Return the fingerprint of a symbolic link to `path`."""
    return f"link:{path.resolve()}"


def get_file_status(path: Path) -> list[int]:
    """Return the inode, size and modification time of a file or link, or [] if there is none."""
    if not (path.is_symlink() or path.is_file()):
        return []
    status = path.lstat()
    return [status.st_ino, status.st_size, status.st_mtime_ns]
