"""Image sources: naming, loading, hashing and validation."""

import hashlib
import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, UnidentifiedImageError
from torch import Tensor

from fastowl.data.decoding import (
    PIXEL_LIMIT_MESSAGE,
    convert_to_rgb,
    decode_file,
    validate_pixel_count,
)
from fastowl.data.jpeg import decode_plain_jpeg, read_plain_size
from fastowl.utils.threads import prefetch_map

HASH_BYTES = 16
_CPU = torch.device("cpu")

ImageData = Path | bytes | Image.Image


@dataclass(frozen=True)
class LazyImage:
    """An image in a table, archive or dataset, which `load_data` returns on demand."""

    name: str
    load_data: Callable[[], ImageData] = field(repr=False)


ImageSource = Path | LazyImage | Image.Image


class SkippedImage(NamedTuple):
    """An input that cannot be read, and why."""

    name: str
    reason: str


class UnreadableImageError(ValueError):
    """Images are missing or cannot be decoded. The message has one line for each."""


def get_source_name(source: ImageSource, index: int) -> str:
    """Return the path or name of `source`, or `image <index>` if it has neither."""
    if isinstance(source, Image.Image):
        return str(getattr(source, "filename", "") or f"image {index}")
    return source.name if isinstance(source, LazyImage) else str(source)


def decode_image(source: ImageSource, min_side: int | None = None) -> Image.Image:
    """Decode `source` to an upright 8-bit RGB image.

    Args:
        source: The image, which is not modified.
        min_side: If given, a JPEG may be decoded at a reduced size whose sides are at least this.

    Raises:
        UnreadableImageError: If the image is missing, corrupt or too large.
    """
    with _open_source(source) as data:
        if isinstance(data, Image.Image):
            return convert_to_rgb(data)
        with data.open("rb") if isinstance(data, Path) else io.BytesIO(data) as file:
            return decode_file(file, min_side)


def decode_to_tensor(source: ImageSource, min_side: int, gpu: torch.device | None = None) -> Tensor:
    """Decode `source` to upright (H, W, 3) uint8 pixels, outside the GIL for most JPEG files.

    Args:
        source: The image, which is not modified.
        min_side: As in `decode_image`.
        gpu: If given, a JPEG whose sides are at least twice `min_side` may be decoded there, at
            full size. Otherwise the result is on the CPU, and equals that of `decode_image`.

    Raises:
        UnreadableImageError: If the image is missing, corrupt or too large.
    """
    with _open_source(source) as data:
        if isinstance(data, Image.Image):
            return torch.from_numpy(np.array(convert_to_rgb(data)))
        content = data.read_bytes() if isinstance(data, Path) else data
        if size := read_plain_size(content):
            validate_pixel_count(*size)
            # Pillow would reduce a large JPEG. For a small one, GPU decoding changes the embedding.
            device = gpu if min(size) >= 2 * min_side else _CPU
            if device and (pixels := decode_plain_jpeg(content, device)) is not None:
                return pixels
        return torch.from_numpy(np.array(decode_file(io.BytesIO(content), min_side)))


def find_unreadable(sources: Iterable[ImageSource]) -> dict[int, SkippedImage]:
    """Decode each source at the smallest size, and return the failures by index."""

    def try_decode(item: tuple[int, ImageSource]) -> SkippedImage | None:
        index, source = item
        try:
            decode_image(source, 1)
        except UnreadableImageError as error:
            return SkippedImage(get_source_name(source, index), _describe_error(error.__cause__))
        return None

    failures = prefetch_map(try_decode, enumerate(map(preload_pixels, sources)))
    return {index: failure for index, failure in enumerate(failures) if failure}


def validate_readable(sources: Iterable[ImageSource]) -> None:
    """Raise one `UnreadableImageError` that names every source that cannot be decoded."""
    if failures := dict.fromkeys(find_unreadable(sources).values()):
        error = UnreadableImageError(
            "\n".join(f"cannot read {name}: {reason}" for name, reason in failures)
        )
        error.add_note(
            "To leave these out, use read_images(data, skip_unreadable=True) or --skip-unreadable."
        )
        raise error


def hash_image(source: ImageSource) -> bytes:
    """Hash the content of `source` to `HASH_BYTES` bytes.

    Raises:
        UnreadableImageError: If the content cannot be loaded.
    """
    with _open_source(source) as data:
        if isinstance(data, Path):
            with data.open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest()[:HASH_BYTES]
        if isinstance(data, Image.Image):
            rgb_image = convert_to_rgb(data)
            data = repr(rgb_image.size).encode() + rgb_image.tobytes()
        return hashlib.sha256(data).digest()[:HASH_BYTES]


def hash_images(sources: Iterable[ImageSource]) -> Iterator[bytes]:
    """Hash each source. If one fails, the error names all unreadable sources."""
    try:
        yield from map(hash_image, sources)
    except UnreadableImageError:
        validate_readable(sources)
        raise


@contextmanager
def _open_source(source: ImageSource) -> Iterator[ImageData]:
    """Yield the data of `source`, and convert any failure to `UnreadableImageError`."""
    try:
        yield source.load_data() if isinstance(source, LazyImage) else source
    except Exception as error:  # Each decoder raises its own exception types.
        is_unnamed = isinstance(source, Image.Image) and not getattr(source, "filename", "")
        name = source if is_unnamed else get_source_name(source, 0)
        raise UnreadableImageError(f"cannot read {name}: {_describe_error(error)}") from error


def _describe_error(error: BaseException | None) -> str:
    if isinstance(error, UnidentifiedImageError):
        return "not an image file"
    if isinstance(error, Image.DecompressionBombError):
        return PIXEL_LIMIT_MESSAGE
    return getattr(error, "strerror", None) or str(error).strip() or type(error).__name__


def preload_pixels(source: ImageSource) -> ImageSource:
    """Load a PIL image on the calling thread, as Pillow's lazy loading is not thread-safe."""
    if not isinstance(source, Image.Image):
        return source
    with (
        suppress(UnreadableImageError),
        _open_source(source),
    ):  # `decode_image` reports the failure.
        validate_pixel_count(*source.size)
        source.load()
    return source
