"""Image models from the optional `transformers` package."""

import json
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

from PIL import Image
from torch import Tensor, nn

from fastowl.backbones.errors import WeightsError, wrap_loading_errors
from fastowl.backbones.library_model import LibraryModel, hash_weights
from fastowl.backbones.preprocessing import describe_resize
from fastowl.data.custom_transform import CustomTransform, create_probe_image
from fastowl.data.transforms import ImageTransform, ResizeMode, View


class _ImageEmbedder(nn.Module):
    """Reduces the output of a transformers model to one vector per image."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.has_class_token = any("cls_token" in name for name, _ in model.named_parameters())

    def forward(self, pixel_values: Tensor) -> Tensor:
        output = getattr(self.model, "get_image_features", self.model)(pixel_values=pixel_values)
        if (pooled := output.get("pooler_output")) is not None:
            embeddings: Tensor = pooled.flatten(1)
        elif (hidden := output.last_hidden_state).ndim == 4:
            embeddings = hidden.mean((2, 3))
        else:
            embeddings = hidden[:, 0] if self.has_class_token else hidden.mean(1)
        return embeddings


def load_with_transformers(name: str, location: str, size: int | None) -> LibraryModel:
    """Load backbone `name` from the safetensors weights in a directory or repository.

    Raises:
        ValueError: If transformers is not installed, the model does not take one (3, H, W) tensor
            per image, or `size` is not the size that its image processor produces.
        WeightsError: If the files cannot be read, need remote code or lack some weights.
    """
    if find_spec("transformers") is None:
        raise ValueError(f"{name} is a transformers model: pip install 'fastowl[transformers]'")
    from transformers import AutoImageProcessor, AutoModel

    with wrap_loading_errors(name):
        processor = AutoImageProcessor.from_pretrained(location, trust_remote_code=False)
        model, loading_info = AutoModel.from_pretrained(
            location,
            dtype="float32",
            trust_remote_code=False,
            use_safetensors=True,
            # Overrides the configuration, which could name a kernel to download and run.
            attn_implementation=None,
            output_loading_info=True,
        )
    # transformers initializes missing weights randomly. A classifier's checkpoint has no pooler.
    if missing_keys := sorted(loading_info["missing_keys"]):
        if not all(key.startswith("pooler.") for key in missing_keys):
            raise WeightsError(
                f"the checkpoint of {name} lacks {len(missing_keys)} tensors, such as "
                f"{missing_keys[0]}"
            )
        model.pooler = None
    shape = tuple(_apply_processor(processor, create_probe_image()).shape)
    if len(shape) != 3:
        raise ValueError(f"the image processor of {name} must return (3, H, W), got {shape}")
    if size not in (None, shape[1]):
        raise ValueError(
            f"size must be {shape[1]}, as the image processor of {name} sets, got {size}"
        )
    module = _ImageEmbedder(model).eval().requires_grad_(False)
    tensors = filter(Tensor.is_floating_point, model.state_dict().values())
    activation = getattr(model.config, "hidden_act", None)
    return LibraryModel(
        module,
        hash_weights(tensors, model.config.model_type, activation),
        partial(_create_transform, processor, shape[1], shape[2]),
        describe_function=partial(_describe_processor, processor, shape[1]),
    )


def _create_transform(
    processor: Any, height: int, width: int, resize_mode: ResizeMode | None
) -> CustomTransform:
    """Return `processor` as a transform. `squash` and `longest` replace its resize and crop."""
    mean, std = (_read_floats(processor, name) for name in ("image_mean", "image_std"))
    square = _create_square_transform(processor, height, resize_mode)
    sides = sorted(filter(None, dict(processor.size or {}).values()))
    transform = CustomTransform(
        function=partial(_apply_processor, processor),
        size=height,
        description=(height, width, mean, std, sides, _read_floats(processor, "crop_pct")),
        decode_side=square.get_decode_side(View(create_probe_image())),
    )
    if resize_mode is None or resize_mode == "shortest":
        return transform

    def resize_and_normalize(image: Image.Image) -> Tensor:
        image = Image.fromarray(square.render_geometry(image, square.compute_geometry(image.size)))
        if width != height:
            image = image.resize((width, height), square.resample)
        return _apply_processor(processor, image, do_resize=False, do_center_crop=False)

    description = (*transform.description, resize_mode)
    return replace(transform, function=resize_and_normalize, description=description)


def _create_square_transform(
    processor: Any, size: int, resize_mode: ResizeMode | None
) -> ImageTransform:
    mean = _read_floats(processor, "image_mean")
    square = ImageTransform(size, 1.0, Image.Resampling.BICUBIC)
    return square.replace_resize_mode(resize_mode, mean if len(mean) == 3 else (0, 0, 0))


def _describe_processor(
    processor: Any, height: int, resize_mode: ResizeMode | None
) -> dict[str, Any]:
    """Return the steps of `_create_transform` as JSON values."""
    config = json.loads(processor.to_json_string())
    resize = describe_resize(_create_square_transform(processor, height, resize_mode))
    if resize["resize_mode"] == "shortest":
        resize = {"jpeg_draft_size": resize["jpeg_draft_size"]}
    else:
        config |= {"do_resize": False, "do_center_crop": False}
    return {"type": "transformers", **resize, "processor": config}


def _apply_processor(processor: Any, image: Image.Image, **options: bool) -> Tensor:
    batch = processor(images=image, return_tensors="pt", **options)
    pixel_values: Tensor = batch["pixel_values"][0]
    return pixel_values


def _read_floats(processor: Any, name: str) -> tuple[float, ...]:
    """Return an optional attribute that may be a number or a sequence."""
    value = getattr(processor, name, None) or ()
    return tuple(map(float, value if isinstance(value, list | tuple) else [value]))
