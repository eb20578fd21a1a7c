"""Images with their content hashes, so that consecutive caches hash each file only once."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from fastowl.data.images import ImageSource, LazyImage, hash_image, hash_images


class HashedSources(list[ImageSource]):
    """A list of images, which must not be modified. `hash_sources` creates it.

    Attributes:
        hashes: The content hash of each image.
    """

    def __init__(
        self, sources: Iterable[ImageSource], hashes: list[bytes], file_versions: list[int | None]
    ) -> None:
        super().__init__(sources)
        self.hashes, self._file_versions = hashes, file_versions

    def select(self, indices: Sequence[int]) -> "HashedSources":
        """Return the images at `indices`, with their hashes."""
        return HashedSources(
            (self[index] for index in indices),
            [self.hashes[index] for index in indices],
            [self._file_versions[index] for index in indices],
        )

    def is_unchanged(self, index: int) -> bool:
        """Return whether the image at `index` still has the content that was hashed."""
        source = self[index]
        if isinstance(source, LazyImage):  # It has no metadata, and a dataset may randomize it.
            return hash_image(source) == self.hashes[index]
        return _get_file_version(source) == self._file_versions[index]


def hash_sources(sources: Sequence[ImageSource]) -> HashedSources:
    """Return `sources` with their hashes. A `HashedSources` is returned as it is.

    Raises:
        UnreadableImageError: If the content of an image cannot be loaded.
    """
    if isinstance(sources, HashedSources):
        return sources
    # The versions are read first, so that they also reveal a change during hashing.
    file_versions = [_get_file_version(source) for source in sources]
    return HashedSources(sources, list(hash_images(sources)), file_versions)


def _get_file_version(source: ImageSource) -> int | None:
    """Return a number that changes when a file is modified or replaced, or None for no file."""
    if not isinstance(source, Path):
        return None
    try:
        status = source.stat()
    except (OSError, ValueError):
        return None
    return hash((status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
