"""Patch significance, rendered over its image."""

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from fastowl.data.images import ImageSource, decode_image
from fastowl.data.transforms import ImageTransform

_MIN_BRIGHTNESS = 0.35
_MAX_OPACITY = 0.55


def render_heat_map(
    source: ImageSource, significance: Tensor, transform: ImageTransform, size: int
) -> Image.Image:
    """Render a heat map, dimming the image where it is insignificant or outside the center crop.

    Args:
        source: The image.
        significance: (h, w), one value per patch.
        transform: The transform with which `significance` was computed.
        size: The length of the result's longer side, in pixels.

    Returns:
        An RGB image with the aspect ratio of `source`.
    """
    image = ImageOps.contain(decode_image(source, size), (size, size))
    # A few patches receive most of the attention, so intensity follows ranks instead of values.
    ranks = significance.flatten().argsort().argsort().view_as(significance)
    patch_intensities = (255 * (ranks / max(1, ranks.numel() - 1)) ** 2).byte().cpu().numpy()
    left, top, right, bottom = transform.get_crop_box(*image.size)
    crop_intensities = Image.fromarray(patch_intensities).resize(
        (right - left, bottom - top), Image.Resampling.BICUBIC
    )
    intensities = Image.new("L", image.size)
    intensities.paste(crop_intensities, (left, top))
    colors = np.asarray(ImageOps.colorize(intensities, "navy", "yellow", "red"))
    weights = np.asarray(intensities)[:, :, None] / 255
    dimmed = np.asarray(image) * (_MIN_BRIGHTNESS + (1 - _MIN_BRIGHTNESS) * weights)
    return Image.fromarray((dimmed + _MAX_OPACITY * weights * (colors - dimmed)).astype(np.uint8))
