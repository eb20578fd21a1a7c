"""Batched image resizing on a GPU."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class ResizeWindow(NamedTuple):
    """One square output of `resize_images`. The kernel reads the fields in this order.

    The box of the source image is resized, cropped at (`crop_left`, `crop_top`), then flipped
    horizontally. Any part of the crop that is outside the resized box is padding.
    """

    output_index: int
    byte_offset: int
    image_width: int
    image_height: int
    box_left: float
    box_top: float
    box_right: float
    box_bottom: float
    resized_width: int
    resized_height: int
    crop_left: int
    crop_top: int
    flip: bool


def resize_images(
    pixels: Tensor,
    windows: Sequence[ResizeWindow],
    output: Tensor,
    is_cubic: bool,
    padding_color: Sequence[int],
) -> None:
    """Render windows of images of unequal sizes in one launch, within one level of Pillow.

    Args:
        pixels: (H, W, 3) uint8 images, flattened and concatenated, on a device with Triton.
        windows: The outputs to render.
        output: (B, size, size, 3) uint8, on the same device. Only the windows' rows are written.
        is_cubic: Whether the filter is Pillow's bicubic one or its bilinear one.
        padding_color: RGB, from 0 to 255.
    """
    from fastowl_kernels.triton_backend import resize

    resize.resize_images(pixels, windows, output, is_cubic, padding_color)
