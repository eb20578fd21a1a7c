"""A backbone in standard operators, with the input that its own library's model takes."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastowl.backbones.backbone import Backbone
from fastowl.backbones.library_model import LibraryModel
from fastowl.backbones.preprocessing import describe_transform
from fastowl.data.custom_transform import CustomTransform, create_probe_image
from fastowl_kernels.inference import disable_weight_packing

_PROBE_SIZES = ((256, 192), (192, 320))


class PortableBackbone(Backbone):
    """A float32 copy of `backbone` on the CPU. Create it with `open_portable_backbone`.

    Attributes:
        input_shape: (3, H, W), the shape of a preprocessed image.
        has_variable_input_size: Whether H and W depend on the image.
    """

    def __init__(self, backbone: Backbone) -> None:
        vars(self).update(vars(backbone))
        self.device, self.matmul_dtype, self.group = torch.device("cpu"), torch.float32, None
        model = self._model
        if backbone.device != self.device:  # `_set_model` moves these modules in place.
            if isinstance(model, LibraryModel):
                model = replace(model, module=copy.deepcopy(model.module))
            else:
                model = model._replace(text=copy.deepcopy(model.text))
        self._set_model(model)
        shapes: list[tuple[int, ...]] = [(3, self.size, self.size)]
        if isinstance(transform := model.transform, CustomTransform):
            images = map(create_probe_image().resize, _PROBE_SIZES)
            shapes = [(3, *transform.function(image).shape[1:]) for image in images]
        self.input_shape, self.has_variable_input_size = shapes[0], len(set(shapes)) > 1

    def convert_model_input(self, images: Tensor) -> Tensor:
        """Map preprocessed `images` (B, 3, H, W) to the batch that `run` passes to its function."""
        if isinstance(self._model.transform, CustomTransform):
            return images
        mean, std = 255 * torch.tensor(self._get_normalization())
        pixels: Tensor = images.permute(0, 2, 3, 1) * std + mean
        return pixels

    def describe_preprocessing(self) -> dict[str, Any]:
        """Return the steps from an image file to the input of `convert_model_input`, as JSON."""
        model = self._model
        if isinstance(model, LibraryModel) and isinstance(model.transform, CustomTransform):
            return model.describe_function(model.resize_mode)
        return describe_transform(self.transform, *self._get_normalization())

    def _get_normalization(self) -> tuple[tuple[float, ...], ...]:
        if isinstance(self._model, LibraryModel):
            return self._model.normalization
        return self.weights.mean, self.weights.std


@contextmanager
def open_portable_backbone(backbone: Backbone | None) -> Iterator[PortableBackbone | None]:
    """Yield a copy of `backbone`. Layers that are built from it in the context are portable too."""
    with disable_weight_packing():
        yield None if backbone is None else PortableBackbone(backbone)
