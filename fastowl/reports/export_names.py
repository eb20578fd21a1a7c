"""Directory and file names that are valid and distinct on every common file system."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from pathlib import Path

from fastowl.data.readers.file_names import is_system_name
from fastowl.data.samples import normalize_unicode
from fastowl.utils.typing import Label

_UNKNOWN_DIRECTORY_NAME = "unknown"
_MAX_NAME_BYTES = 200
# Separators, characters and names that Windows refuses, and the escape character itself.
_UNSAFE_PATTERN = re.compile(
    r'[\x00-\x1f/\\:*?"<>|%]|[. ]$|^(?=(con|prn|aux|nul|com\d|lpt\d)(\.|$)).', re.I
)


def assign_directory_names(
    labels: Iterable[Label | None], label_by_directory: Mapping[str, Label | None]
) -> dict[Label | None, str]:
    """Choose a directory name for each label.

    Args:
        labels: The labels. None stands for the images that are flagged as unknown.
        label_by_directory: The assignments of earlier exports, which are kept.

    Returns:
        The name for each of those labels. The names differ even if case is ignored.
    """
    name_by_label = {label: name for name, label in label_by_directory.items()}
    name_by_label.setdefault(None, _UNKNOWN_DIRECTORY_NAME)
    used_names = {"", *(normalize_unicode(name).casefold() for name in name_by_label.values())}
    for label in sorted(set(labels) - name_by_label.keys(), key=repr):
        full_name = escape_name(str(label))
        name = _truncate_name(full_name)
        if name != full_name or normalize_unicode(name).casefold() in used_names:
            name += f"-{hashlib.sha256(ascii(label).encode()).hexdigest()[:6]}"
        used_names.add(normalize_unicode(name).casefold())
        name_by_label[label] = name
    return name_by_label


def escape_name(name: str) -> str:
    """Percent-encode what would make `name` invalid, a path, or invisible to the readers."""
    name = _UNSAFE_PATTERN.sub(lambda match: _escape_character(match[0]), name)
    return _escape_character(name[0]) + name[1:] if is_system_name(name) else name


def generate_numbered_paths(path: Path) -> Iterator[Path]:
    """Yield `path`, then `name (2).ext`, `name (3).ext` and so on."""
    yield path
    for number in count(2):
        yield path.with_stem(f"{_truncate_name(path.stem)} ({number})")


def _escape_character(character: str) -> str:
    return f"%{ord(character):02X}"


def _truncate_name(name: str) -> str:
    return name.encode(errors="ignore")[:_MAX_NAME_BYTES].decode(errors="ignore")
