"""Iterables of paths, images, (image, label) pairs or dictionaries."""

import os
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fastowl.data.images import ImageData, ImageSource, LazyImage
from fastowl.data.readers.archive import read_zip_member
from fastowl.data.samples import ImageSet, InputTypeError, get_labels_if_complete


def read_items(items: Iterable[Any]) -> ImageSet:
    """Read `items` once. Each is an image or a path: alone, paired with a label, or in a dict."""
    sources, labels = [], []
    for index, item in enumerate(items):
        image, label = split_item(item)
        sources.append(create_source(image, f"item {index}"))
        labels.append(label)
    return ImageSet(sources, get_labels_if_complete(labels))


def split_item(item: Any) -> tuple[Any, Any]:
    """Return the image of a dataset item, and its label or None."""
    if isinstance(item, Mapping):
        return item.get("image", item.get("img", item)), item.get("label")
    if isinstance(item, tuple | list) and item:
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def create_source(image: object, name: str, base_directory: Path = Path()) -> ImageSource:
    """Convert `image` to a source. If it is encoded, it gets `name` and is loaded on demand."""
    if isinstance(image, LazyImage):
        return image
    data = None if _is_encoded(image) else load_image_data(image)
    if isinstance(data, Path | Image.Image):
        return data
    return LazyImage(name, partial(load_image_data, image, base_directory))


def load_image_data(image: Any, base_directory: Path = Path()) -> ImageData:
    """Convert a path, array, encoded file or Hugging Face image cell to decodable data.

    Raises:
        InputTypeError: If `image` is none of these.
        ValueError: If an array has an unsupported shape or value range.
    """
    if isinstance(image, str | os.PathLike):
        return Path(image).expanduser()
    if isinstance(image, Image.Image | bytes):
        return image
    if isinstance(image, Tensor | np.ndarray) and image.ndim == 3:
        return _convert_array(image)
    if not _is_encoded(image):
        raise InputTypeError(
            f"data must hold paths or images, got {type(image).__name__}; "
            "for embeddings, use Owl(backbone=None)"
        )
    if image["bytes"] or not image.get("path"):
        return bytes(image["bytes"] or b"")
    # Hugging Face refers to a member of an archive as `zip://member::archive`.
    member, _, archive = image["path"].partition("::")
    if member.startswith("zip://") and archive:
        archive_file = base_directory / archive.removeprefix("file://")
        return read_zip_member(archive_file, member.removeprefix("zip://"))
    return base_directory / str(image["path"])


def _is_encoded(image: object) -> bool:
    return isinstance(image, bytes) or (isinstance(image, Mapping) and "bytes" in image)


def _convert_array(array: Tensor | np.ndarray) -> Image.Image:
    """Convert a (C, H, W) tensor or an (H, W, C) array to a PIL image."""
    if isinstance(array, Tensor):
        pixels = array.detach().cpu().permute(1, 2, 0)
    else:
        pixels = torch.from_numpy(array.copy())
    if pixels.is_floating_point() and pixels.min() >= 0 and pixels.max() <= 1:
        pixels = (pixels * 255).round().byte()
    if pixels.dtype != torch.uint8 or pixels.shape[2] > 4:
        raise ValueError(
            "an image must be a (C, H, W) tensor or an (H, W, C) array, of uint8 or in [0, 1]; "
            "leave normalization to the backbone"
        )
    return Image.fromarray(pixels.squeeze(2).numpy())
