"""The sample collections that readers return, and label normalization."""

import hashlib
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Self, overload

import torch
from torch import Tensor

from fastowl.data.images import ImageSource, SkippedImage, get_source_name, hash_images
from fastowl.utils.typing import Label

_CHUNK_SIZE = 2**14


class InputTypeError(TypeError, ValueError):
    """A sample or label of an unsupported type, which in a file is an invalid value."""


class PathList(Sequence[Path]):
    """Paths stored as strings, which take a quarter of the memory of `Path` objects."""

    def __init__(self, names: list[str]) -> None:
        self.names = names

    def __len__(self) -> int:
        return len(self.names)

    @overload
    def __getitem__(self, index: int) -> Path: ...
    @overload
    def __getitem__(self, index: slice) -> "PathList": ...
    def __getitem__(self, index: int | slice) -> "Path | PathList":
        return PathList(self.names[index]) if isinstance(index, slice) else Path(self.names[index])


@dataclass(frozen=True, repr=False)
class ImageSet:
    """An ordered collection of images that are not yet decoded. `read_images` creates it.

    Attributes:
        sources: The N images.
        labels: N labels, or None unless every image has one.
        coarse_labels: The superclass name of each label that has one.
        groups: N sequence ids, or None if the data has none. An image in no group has None.
        partial_labels: Set instead of `labels` where the data is fastowl's own output: N labels,
            with None for each image that is still flagged as unknown.
        label_error: Why `labels` is None, for the error of a method that requires them.
        skipped: The name and reason of each unreadable input that was left out.
    """

    sources: Sequence[ImageSource]
    labels: Sequence[Label] | None = None
    coarse_labels: dict[Label, str] = field(default_factory=dict)
    _: KW_ONLY
    groups: Sequence[Label | None] | None = None
    partial_labels: Sequence[Label | None] | None = None
    label_error: str | None = None
    skipped: tuple[SkippedImage, ...] = ()

    def __len__(self) -> int:
        return len(self.sources)

    def __repr__(self) -> str:
        classes = "no labels" if self.labels is None else f"{len(set(self.labels))} classes"
        return f"<ImageSet of {len(self)} images, {classes}, {len(self.skipped)} skipped>"

    @property
    def names(self) -> list[str]:
        """Each image's path, or else a description of its position in the data."""
        if isinstance(self.sources, PathList):
            return self.sources.names
        return [get_source_name(source, index) for index, source in enumerate(self.sources)]

    @cached_property
    def content_hash(self) -> bytes:
        """SHA-256 of the images' contents and labels."""
        return hashlib.sha256(
            repr(self.labels).encode() + b"".join(hash_images(self.sources))
        ).digest()

    def select(self, indices: Iterable[int]) -> Self:
        """Return the images at `indices`, with their labels and groups."""
        indices = list(indices)
        return replace(
            self,
            sources=[self.sources[index] for index in indices],
            labels=select_values(self.labels, indices),
            groups=select_values(self.groups, indices),
            partial_labels=select_values(self.partial_labels, indices),
        )


@dataclass(frozen=True)
class EmbeddingSet:
    """An ordered collection of embeddings.

    Attributes:
        embeddings: (N, D) embeddings in their original dtype.
        labels: N labels, or None.
        groups: N sequence ids, or None if the data has none. A sample in no group has None.
    """

    embeddings: Tensor
    labels: Sequence[Label] | None = None
    _: KW_ONLY
    groups: Sequence[Label | None] | None = None

    def __len__(self) -> int:
        return len(self.embeddings)

    @property
    def names(self) -> range:
        """The row indices, which identify the samples in results."""
        return range(len(self))

    @cached_property
    def content_hash(self) -> bytes:
        """SHA-256 of the embeddings and labels."""
        hasher = hashlib.sha256(repr(self.labels).encode())
        hasher.update(self.embeddings.float().contiguous().numpy().data)
        return hasher.digest()

    def select(self, indices: Iterable[int]) -> Self:
        """Return the embeddings at `indices`, with their labels and groups."""
        indices = list(indices)
        return replace(
            self,
            embeddings=self.embeddings[indices],
            labels=select_values(self.labels, indices),
            groups=select_values(self.groups, indices),
        )

    def iterate_normalized_chunks(self) -> Iterator[Tensor]:
        """Yield the L2-normalized embeddings in float32 chunks of shape (B, D).

        Raises:
            ValueError: If an embedding is all zeros, or contains NaN or infinity.
        """
        for chunk_index, chunk in enumerate(self.embeddings.split(_CHUNK_SIZE)):
            chunk = chunk if chunk.dtype == torch.float64 else chunk.float()
            # Dividing by the largest magnitude first keeps the squares from overflowing.
            max_abs = torch.maximum(chunk.amax(1, keepdim=True), -chunk.amin(1, keepdim=True))
            if not (is_valid := max_abs.isfinite() & (max_abs > 0)).all():
                row = int(is_valid.byte().argmin())
                reason = "is all zeros" if max_abs[row] == 0 else "holds NaN or infinity"
                raise ValueError(f"embedding {chunk_index * _CHUNK_SIZE + row} {reason}")
            scaled = (chunk / max_abs).float()
            yield scaled.div_(torch.linalg.vector_norm(scaled, dim=1, keepdim=True))


Inputs = ImageSet | EmbeddingSet


def concatenate_image_sets(image_sets: Sequence[ImageSet]) -> ImageSet:
    """Join `image_sets` in order. The result has labels only if each of them has."""
    if len(image_sets) == 1:
        return image_sets[0]
    labels = [label for part in image_sets for label in part.labels or ()]
    groups = [group for part in image_sets for group in part.groups or [None] * len(part)]
    return ImageSet(
        [source for part in image_sets for source in part.sources],
        labels if len(labels) == len(groups) else None,
        {label: name for part in image_sets for label, name in part.coarse_labels.items()},
        groups=groups if any(part.groups for part in image_sets) else None,
        label_error=next((part.label_error for part in image_sets if part.label_error), None),
    )


def select_values[T](values: Sequence[T] | None, indices: Iterable[int]) -> list[T] | None:
    """Return the elements of `values` at `indices`, or None if `values` is None."""
    return None if values is None else [values[index] for index in indices]


def normalize_label(label: object, parameter_name: str = "labels") -> Label:
    """Convert a Python, NumPy or torch scalar to `str` or `int`.

    Raises:
        InputTypeError: If `label` is not a string, an integer or a whole-number float.
    """
    value = label.item() if hasattr(label, "item") else label
    if isinstance(value, str | int):
        return value
    if isinstance(value, Integral) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    raise InputTypeError(f"{parameter_name} must be strings or integers, got {label!r}")


def normalize_unicode(name: str) -> str:
    """Normalize `name` to NFC, as macOS decomposes accented characters in file names."""
    return unicodedata.normalize("NFC", name)


def get_labels_if_complete(labels: Sequence[Label | None]) -> list[Label] | None:
    """Return `labels` as a list, or None if any of them is None."""
    present_labels = [label for label in labels if label is not None]
    return present_labels if len(present_labels) == len(labels) else None
