"""Export of images into one directory per class, which a user may rearrange between exports."""

import io
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from PIL import Image

from fastowl.data.images import ImageSource, LazyImage, decode_image
from fastowl.data.readers.file_names import is_image_path, is_system_name
from fastowl.data.samples import ImageSet
from fastowl.reports.export_names import (
    assign_directory_names,
    escape_name,
    generate_numbered_paths,
)
from fastowl.reports.sort_record import (
    ExportedFile,
    SortRecord,
    compute_fingerprint,
    format_link_fingerprint,
)
from fastowl.utils.files import open_atomic
from fastowl.utils.typing import Label


@dataclass
class ExportResult:
    """What `export_images` did.

    Attributes:
        input_names: Each input's name. An input that was a sorted copy has its new path.
        added_count: The number of new copies or links.
        moved_count: The number of earlier copies or links that changed class.
        user_managed_count: The number of inputs that were left where the user put them.
    """

    input_names: list[str] = field(default_factory=list)
    added_count: int = 0
    moved_count: int = 0
    user_managed_count: int = 0


def export_images(
    directory: Path, images: ImageSet, labels: Sequence[Label | None], *, link: bool = False
) -> ExportResult:
    """Put each image into the subdirectory of its label. No file is ever replaced.

    A copy from an earlier export moves if its label has changed. One that the user has moved,
    renamed or edited stays as it is, and no second copy is added. A deleted one is restored.

    Args:
        directory: An existing directory, which receives the subdirectories and their record.
        images: N images. The originals are only read.
        labels: N labels, with None for an image that is flagged as unknown.
        link: Create symbolic links instead of copies, for the images that are files.

    Returns:
        The counts of changes, and the inputs' current names.

    Raises:
        ValueError: If the record in `directory` is corrupt.
        OSError: If a file cannot be read or written. The files exported so far stay recorded.
    """
    record = SortRecord.read_file(directory)
    name_by_label = assign_directory_names(labels, record.label_by_directory)
    record.label_by_directory |= {name: label for label, name in name_by_label.items()}
    record.write_file()  # Even after a kill, the directory of unknown images is then no class.
    exporter = _Exporter(record, link)
    try:
        for index, (name, source, label) in enumerate(
            zip(images.names, images.sources, labels, strict=True)
        ):
            new_path = exporter.export_image(source, index, record.root / name_by_label[label])
            exporter.result.input_names.append(str(directory / new_path) if new_path else name)
    finally:
        record.write_file()
    return exporter.result


class _Exporter:
    """Applies one export to a directory and to its record."""

    def __init__(self, record: SortRecord, link: bool) -> None:
        self.result = ExportResult()
        self._record, self._link = record, link
        self._file_by_initial_path = {record.root / file.path: file for file in record.files}
        self._file_by_key = {(x.fingerprint, PurePath(x.source).name): x for x in record.files}
        self._candidates_by_path: dict[Path, Iterator[Path]] = {}

    def export_image(self, source: ImageSource, index: int, class_directory: Path) -> str | None:
        """Export one image. If it is itself an exported file, return its path within the root."""
        data = _load_data(source)
        if isinstance(data, Path):
            data = data.parent.resolve() / data.name
            if file := self._file_by_initial_path.get(data):
                self._move_file(file, class_directory)
                return file.path
            source_name, fingerprint = str(data), compute_fingerprint(data.resolve())
        else:
            source_name = source.name if isinstance(source, LazyImage) else ""
            source_name = source_name if is_image_path(source_name) else str(index)
            fingerprint = compute_fingerprint(data)
        file_name = PurePath(source_name).name
        link_fingerprint = format_link_fingerprint(data) if isinstance(data, Path) else ""
        file = self._file_by_key.get((fingerprint, file_name))
        file = file or self._file_by_key.get((link_fingerprint, file_name))
        if file is None:
            file = ExportedFile(source=source_name, fingerprint=fingerprint, path="", status=[])
            self._add_file(file, data, class_directory)
            self._file_by_key[file.fingerprint, file_name] = file
            return None
        self._move_file(file, class_directory)
        if file.fingerprint == link_fingerprint and not self._link:
            self._replace_link(file, data, fingerprint)
        return None

    def _add_file(self, file: ExportedFile, data: Path | bytes, class_directory: Path) -> None:
        for path in self._get_candidate_paths(class_directory / _get_file_name(file.source, data)):
            if not path.exists(follow_symlinks=False):
                if self._link and isinstance(data, Path):
                    path.symlink_to(data.resolve())
                    file.fingerprint = compute_fingerprint(path)
                else:
                    _write_copy(data, path)
                self.result.added_count += 1
                break
            is_untracked = path not in self._file_by_initial_path and path.is_file()
            if is_untracked and compute_fingerprint(path.resolve()) == file.fingerprint:
                file.is_user_managed = True
                self.result.user_managed_count += 1
                break
        self._record.update_path(file, path)
        self._record.files.append(file)

    def _move_file(self, file: ExportedFile, class_directory: Path) -> None:
        old_path = self._record.root / file.path
        if file.is_user_managed:
            self.result.user_managed_count += 1
        elif old_path.parent != class_directory:
            candidates = self._get_candidate_paths(class_directory / old_path.name)
            new_path = next(x for x in candidates if not x.exists(follow_symlinks=False))
            self._record.update_path(file, old_path.move(new_path))
            self.result.moved_count += 1
            with suppress(OSError):  # It still has other files.
                old_path.parent.rmdir()

    def _replace_link(self, file: ExportedFile, data: Path | bytes, fingerprint: str) -> None:
        """Turn an earlier export's link into a copy, which outlives the original."""
        path = self._record.root / file.path
        if path.is_symlink():
            path.unlink()  # `open_atomic` would write through the link.
            _write_copy(data, path)
            file.fingerprint = fingerprint
            self._record.update_path(file, path)

    def _get_candidate_paths(self, path: Path) -> Iterator[Path]:
        """Return the paths to try. Files of one name share the iterator, so each is tried once."""
        path.parent.mkdir(exist_ok=True)
        return self._candidates_by_path.setdefault(path, generate_numbered_paths(path))


def _load_data(source: ImageSource) -> Path | bytes:
    """Return the file or the encoded bytes of `source`, which a learner recognizes by hash."""
    data = source.load_data() if isinstance(source, LazyImage) else source
    if isinstance(data, Path | bytes):
        return data
    buffer = io.BytesIO()
    decode_image(data).save(buffer, "png")
    return buffer.getvalue()


def _get_file_name(source_name: str, data: Path | bytes) -> str:
    """Return a name under which the directory reader finds the copy of `data`."""
    name = PurePath(source_name).name
    if not isinstance(data, Path) or is_system_name(name):
        name = escape_name(name)
    if is_image_path(name):
        return name
    with Image.open(data if isinstance(data, Path) else io.BytesIO(data)) as image:
        return f"{name}.{str(image.format).lower().replace('jpeg2000', 'jp2')}"


def _write_copy(data: Path | bytes, path: Path) -> None:
    with open_atomic(path, durable=False) as file:
        file.write(data.read_bytes() if isinstance(data, Path) else data)
    if isinstance(data, Path):
        shutil.copystat(data, path)
