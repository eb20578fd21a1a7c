"""A model's preprocessing as JSON values, for a program that does not have fastowl."""

from collections.abc import Sequence
from typing import Any

from PIL import Image

from fastowl.data.transforms import ImageTransform, View


def describe_resize(transform: ImageTransform) -> dict[str, Any]:
    """Return the parameters of the decoding, resize and crop; docs/export.md defines the keys."""
    image = Image.new("RGB", (1, 1))
    return {
        "jpeg_draft_size": transform.get_decode_side(View(image)),
        "resize_mode": transform.resize_mode,
        "resize_length": transform.compute_geometry(image.size).resized_size[0],
        "interpolation": transform.resample.name.lower(),
        "size": transform.size,
        "padding_color": list(transform.padding_color),
    }


def describe_transform(
    transform: ImageTransform, mean: Sequence[float], std: Sequence[float]
) -> dict[str, Any]:
    """Return `describe_resize`, and the normalization of pixels in [0, 1] that follows."""
    return {"type": "resize", **describe_resize(transform), "mean": list(mean), "std": list(std)}
