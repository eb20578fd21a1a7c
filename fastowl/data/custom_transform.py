"""Preprocessing by a function from another library or from the user."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fastowl.data.images import decode_image
from fastowl.data.transforms import View

type TransformFunction = Callable[[Image.Image], Tensor]
"""Maps an RGB image to a model's input, (3, H, W)."""


@dataclass(frozen=True)
class CustomTransform:
    """A function that replaces the resize, crop and normalization. It has no augmented views.

    Attributes:
        function: The preprocessing of one image.
        size: The height of its output for the image of `create_probe_image`.
        description: Identifies `function` in a digest.
        decode_side: The shortest side to which decoding may reduce a JPEG. None decodes it whole.
    """

    function: TransformFunction
    size: int
    description: tuple[object, ...]
    decode_side: int | None = None

    def transform_view(self, view: View) -> Tensor:
        """Decode the image of `view`, and return the model's input, (3, H, W)."""
        return self.function(decode_image(view.source, self.decode_side))

    def transform_batch(self, views: Iterable[View]) -> Tensor:
        """Decode and transform B views whose outputs have one shape, and return (B, 3, H, W)."""
        return torch.stack([self.transform_view(view) for view in views])


def create_probe_image() -> Image.Image:
    """Return a wide image of gradients, on which a crop, a flip or a normalization is visible."""
    rows, columns = np.mgrid[:192, :256]
    return Image.fromarray(np.stack([columns, rows, columns * rows // 192], 2).astype(np.uint8))


def probe_transform(function: TransformFunction) -> Tensor:
    """Return the output of `function` for the probe image, (3, H, W).

    Raises:
        ValueError: If the output is not a floating-point tensor of that shape, or is random.
    """
    # A random flip goes undetected with a probability of 2^-15.
    with torch.random.fork_rng(devices=[]):
        output, *repeats = (function(create_probe_image()) for _ in range(16))
    if not (
        isinstance(output, Tensor)
        and output.is_floating_point()
        and output.ndim == 3
        and len(output) == 3
    ):
        raise ValueError(
            "transform must map a PIL image to a floating-point tensor of shape (3, H, W), "
            f"got {describe_output(output)}"
        )
    if not all(torch.equal(output, repeat) for repeat in repeats):
        raise ValueError("transform must be deterministic; remove its random augmentations")
    return output


def describe_output(output: object) -> str:
    """Return the dtype and shape of a tensor, or the type of any other value."""
    if isinstance(output, Tensor):
        return f"a {output.dtype} tensor of shape {tuple(output.shape)}"
    return type(output).__name__
