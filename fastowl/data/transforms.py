"""Square views of images: their geometry, and its rendering with Pillow."""

import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from fastowl.data.images import ImageSource, decode_image

type ResizeMode = Literal["shortest", "longest", "squash"]
RESIZE_MODES: tuple[ResizeMode, ...] = ("squash", "longest", "shortest")

_RANDOM_CROP_FRACTION = 224 / 256
_MIN_ZOOM_AREA_FRACTION = 0.5
_MAX_ZOOM_ASPECT_RATIO = 4 / 3
# A JPEG decoded at this multiple of the target size resizes as accurately as the full image.
_DECODE_SCALE = 3
# Beyond this aspect ratio only the cropped region is resized, which bounds memory use.
_MAX_RESIZED_ASPECT_RATIO = 32


class View(NamedTuple):
    """An image and its augmentation.

    Attributes:
        source: The image.
        seed: The seed of the random crop and flip, or None for the center crop.
        random_resized_crop: Whether the area and aspect ratio of the random crop vary too.
    """

    source: ImageSource
    seed: int | None = None
    random_resized_crop: bool = False


class ViewGeometry(NamedTuple):
    """The mapping from a decoded image to a square view, applied in the order of the fields.

    Attributes:
        source_box: (left, top, right, bottom), the region to resize, in fractional source pixels.
            The resampling filter also reads the source pixels around it.
        resized_size: (width, height) of that region after the resize.
        crop_offset: (left, top) of the view within the resized region. Any part of the view that
            is outside the region is padding, so an offset may be negative.
        flip: Whether the view is mirrored horizontally.
    """

    source_box: tuple[float, float, float, float]
    resized_size: tuple[int, int]
    crop_offset: tuple[int, int]
    flip: bool = False


@dataclass(frozen=True)
class ImageTransform:
    """The resize and crop that a backbone expects.

    Attributes:
        size: The width and height of a view, in pixels.
        crop_fraction: The fraction of the resized side that the center crop covers.
        resample: The resampling filter.
        resize_mode: The side that is resized to `size / crop_fraction`: the `shortest`, the
            `longest` (the other is padded), or both (`squash`).
        fill_color: The RGB color of the padding in the `longest` mode.
    """

    size: int
    crop_fraction: float
    resample: Image.Resampling
    resize_mode: ResizeMode = "shortest"
    fill_color: tuple[int, ...] = (0, 0, 0)

    @property
    def padding_color(self) -> tuple[int, ...]:
        """The RGB color outside the image. A `crop_fraction` above 1 pads other modes in black."""
        return self.fill_color if self.resize_mode == "longest" else (0, 0, 0)

    @property
    def description(self) -> tuple[object, ...]:
        """The values that identify this transform in a digest. Saved learners depend on them."""
        values = self.size, self.crop_fraction, int(self.resample)
        if self.resize_mode == "shortest":
            return values
        return *values, self.resize_mode, self.padding_color

    def replace_resize_mode(self, resize_mode: ResizeMode | None, mean: Sequence[float]) -> Self:
        """Return a transform in `resize_mode`. Only `shortest` still crops the image.

        Args:
            resize_mode: The new mode. None returns this transform.
            mean: The model's per-channel input mean in [0, 1], which is the color of any padding.
        """
        if resize_mode is None:
            return self
        if resize_mode == "shortest":
            return replace(self, resize_mode=resize_mode)
        fill_color = tuple(round(255 * channel) for channel in mean)
        return replace(self, resize_mode=resize_mode, crop_fraction=1.0, fill_color=fill_color)

    def compute_geometry(
        self,
        image_size: tuple[int, int],
        seed: int | None = None,
        random_resized_crop: bool = False,
    ) -> ViewGeometry:
        """Compute the geometry of a view. This is a pure function, and reads no pixels.

        Args:
            image_size: (width, height) of the image that `decode_image` returns.
            seed: As in `View`.
            random_resized_crop: As in `View`.

        Returns:
            The source box, resized size, crop offset and flip.
        """
        if seed is None:
            return self._compute_crop(image_size, self._get_resize_length(seed), None)
        rng = random.Random(seed)
        if random_resized_crop:
            geometry = self._sample_resized_crop(image_size, rng)
        else:
            geometry = self._compute_crop(image_size, self._get_resize_length(seed), rng)
        return geometry._replace(flip=rng.random() < 0.5)

    def decode_image(self, view: View) -> Image.Image:
        """Decode the image of `view` to RGB, at reduced size if it is a large JPEG."""
        return decode_image(view.source, self.get_decode_side(view))

    def get_decode_side(self, view: View) -> int:
        """Return the shortest side to which decoding may reduce the image of `view`."""
        return self._get_resize_length(view.seed) * _DECODE_SCALE

    def render_geometry(self, image: Image.Image, geometry: ViewGeometry) -> NDArray[np.uint8]:
        """Apply `geometry` to an RGB `image` with Pillow, and return (size, size, 3) pixels."""
        resized_image = image.resize(geometry.resized_size, self.resample, geometry.source_box)
        left, top = geometry.crop_offset
        canvas = Image.new("RGB", (self.size, self.size), self.padding_color)
        canvas.paste(resized_image, (-left, -top))
        return np.asarray(canvas)[:, :: -1 if geometry.flip else 1]

    def transform_view(self, view: View) -> NDArray[np.uint8]:
        """Decode and transform `view`, and return (size, size, 3) pixels."""
        image = self.decode_image(view)
        return self.render_geometry(
            image, self.compute_geometry(image.size, view.seed, view.random_resized_crop)
        )

    def transform_batch(self, views: Iterable[View]) -> Tensor:
        """Decode and transform B views, and return (B, size, size, 3) uint8 pixels."""
        return torch.from_numpy(np.stack([self.transform_view(view) for view in views]))

    def get_crop_box(self, width: int, height: int) -> tuple[int, int, int, int]:
        """Return (left, top, right, bottom) of the center crop in an image, padding included."""
        side = (max if self.resize_mode == "longest" else min)(width, height)
        extents = (width, height) if self.resize_mode == "squash" else (side, side)
        box_width, box_height = (max(1, round(extent * self.crop_fraction)) for extent in extents)
        left, top = (width - box_width) // 2, (height - box_height) // 2
        return left, top, left + box_width, top + box_height

    def _get_resize_length(self, seed: int | None) -> int:
        return int(self.size / (self.crop_fraction if seed is None else _RANDOM_CROP_FRACTION))

    def _compute_resized_size(self, image_size: tuple[int, int], length: int) -> tuple[int, int]:
        """Round as the transforms of timm and open_clip do."""
        if self.resize_mode == "squash":
            return length, length
        if self.resize_mode == "longest":
            ratio = max(image_size) / length
            width, height = (max(1, round(side / ratio)) for side in image_size)
        else:
            width, height = (length * side // min(image_size) for side in image_size)
        return width, height

    def _compute_crop(
        self, image_size: tuple[int, int], length: int, rng: random.Random | None
    ) -> ViewGeometry:
        """Compute a random crop of the resized image, or its center crop if `rng` is None."""
        width, height = self._compute_resized_size(image_size, length)
        left, top = (self._select_offset(side - self.size, rng) for side in (width, height))
        if max(width, height) <= _MAX_RESIZED_ASPECT_RATIO * length:
            # Resize before cropping, as open_clip and timm do: CLIP is sensitive to the rounding.
            return ViewGeometry((0, 0, *image_size), (width, height), (left, top))
        x_scale, y_scale = image_size[0] / width, image_size[1] / height
        right, bottom = left + self.size, top + self.size
        source_box = (left * x_scale, top * y_scale, right * x_scale, bottom * y_scale)
        return ViewGeometry(source_box, (self.size, self.size), (0, 0))

    def _select_offset(self, margin: int, rng: random.Random | None) -> int:
        if rng is not None:
            return rng.randint(min(0, margin), max(0, margin))
        if margin < 0 and self.resize_mode == "longest":
            return -(-margin // 2)  # An odd pixel of padding goes to the right or the bottom.
        return round(margin / 2)

    def _sample_resized_crop(self, image_size: tuple[int, int], rng: random.Random) -> ViewGeometry:
        image_width, image_height = image_size
        area = image_width * image_height * rng.uniform(_MIN_ZOOM_AREA_FRACTION, 1)
        aspect_ratio = _MAX_ZOOM_ASPECT_RATIO ** rng.uniform(-1, 1)
        max_width = min(image_width, image_height * _MAX_ZOOM_ASPECT_RATIO)
        max_height = min(image_height, image_width * _MAX_ZOOM_ASPECT_RATIO)
        width = min(math.sqrt(area * aspect_ratio), max_width)
        height = min(math.sqrt(area / aspect_ratio), max_height)
        left, top = rng.uniform(0, image_width - width), rng.uniform(0, image_height - height)
        source_box = (left, top, min(left + width, image_width), min(top + height, image_height))
        return ViewGeometry(source_box, (self.size, self.size), (0, 0))
