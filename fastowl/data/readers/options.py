"""The options of `read_images`, as the readers receive them."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

TABLE_OPTIONS = ("path_column", "label_column", "group_column", "image_directory")


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """See `read_images` for each field. None selects the default."""

    encoding: str | None = None
    path_column: str | None = None
    label_column: str | None = None
    group_column: str | None = None
    image_directory: Path | None = None
    skip_unreadable: bool = False

    def validate_for(self, input_type: str, supported_options: Collection[str] = ()) -> None:
        """Raise `ValueError` if a format-specific option outside `supported_options` is set."""
        for name in ("encoding", *TABLE_OPTIONS):
            if name not in supported_options and (value := getattr(self, name)) is not None:
                raise ValueError(f"{name}={str(value)!r} does not apply to {input_type}")


DEFAULT_OPTIONS = ReadOptions()
