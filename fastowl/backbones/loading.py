"""Loading a model by its name or directory.

timm and open_clip are imported inside functions: they take longer to import than a cached built-in
model takes to load, and a built-in model must load on a machine without them.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from fastowl.backbones import convert
from fastowl.backbones.convert import ModelConfig
from fastowl.backbones.errors import wrap_loading_errors
from fastowl.backbones.hub import locate_model
from fastowl.backbones.last_block import LastBlock
from fastowl.backbones.layers.block import Activation
from fastowl.backbones.library_model import MODULE_NAME_PREFIX, LibraryModel, hash_weights
from fastowl.backbones.pretrained import PretrainedModel
from fastowl.backbones.registry import PRETRAINED_CONFIGS
from fastowl.backbones.text import TextEncoder
from fastowl.backbones.transformers_model import load_with_transformers
from fastowl.backbones.trunk import Trunk
from fastowl.backbones.weights import VisionWeights
from fastowl.data.transforms import RESIZE_MODES, ResizeMode
from fastowl.utils.typing import StateDict

_MAX_RELATIVE_CONVERSION_ERROR = 5e-3
# What reading or verifying another architecture as a plain ViT raises.
_CONVERSION_ERRORS = (AttributeError, LookupError, RuntimeError, TypeError, ValueError)
# The libraries interpolate these tensors to the input size, with platform-dependent last bits.
_POSITION_KEY_PATTERN = re.compile("pos_embed|positional_embedding|rel_pos|relative_position")

type Model = PretrainedModel | LibraryModel


class _OpenClipImageEncoder(nn.Module):
    """`encode_image` of an open_clip model, whose other towers are deleted."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        for name in ("text", "text_decoder", "transformer", "token_embedding"):
            if hasattr(model, name):
                delattr(model, name)
        self.model = model

    def forward(self, pixels: Tensor) -> Tensor:
        embeddings: Tensor = self.model.encode_image(pixels)
        return embeddings


def load_pretrained(
    name: str,
    weights: str | None = None,
    size: int | None = None,
    activation: Activation | None = None,
    resize_mode: ResizeMode | None = None,
    digest: str | None = None,
) -> Model:
    """Load a model on the CPU. See `Backbone` for the arguments and the errors."""
    if activation not in (None, "gelu", "quick_gelu"):
        raise ValueError(f"activation must be 'gelu', 'quick_gelu' or None, got {activation!r}")
    if resize_mode not in (None, *RESIZE_MODES):
        raise ValueError(f"resize_mode must be one of {RESIZE_MODES} or None, got {resize_mode!r}")
    # Both libraries initialize weights randomly before loading, which advances the global RNG.
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        model, is_activation_ambiguous = _load_model(name, weights, size)
        if isinstance(model, LibraryModel):
            if activation is not None:
                raise ValueError(f"activation applies only to a fused ViT, which {name} is not")
            is_activation_ambiguous = False
        else:
            activation = activation or ("quick_gelu" if model.has_openai_weights() else None)
            model = model.replace_activation(activation or model.vision.activation)
        model = model.replace_resize_mode(resize_mode)
        if digest is not None:
            return model.find_variant(digest) or model
    if is_activation_ambiguous and activation is None:
        raise ValueError(
            f"{name} has both GELU and QuickGELU checkpoints, and {weights} does not record which "
            "it was trained with; pass activation='quick_gelu' for weights derived from OpenAI's, "
            "MetaCLIP or DFN, or activation='gelu' for those from LAION-2B or DataComp"
        )
    return model


def _load_model(name: str, weights: str | None, size: int | None) -> tuple[Model, bool]:
    """Return the model, and whether `name` and `weights` leave its activation ambiguous."""
    if name in PRETRAINED_CONFIGS:
        return _load_builtin(name, weights, size), False
    if name.startswith(MODULE_NAME_PREFIX):
        raise ValueError(
            f"the learner was fitted with a {name.removeprefix(MODULE_NAME_PREFIX)} module, and a "
            "model file holds no code; load it in Python with "
            "fastowl.load(path, backbone=Backbone(module, transform=transform))"
        )
    if location := locate_model(name):
        library, model_name = location
        if weights and not Path(name).is_dir():
            raise ValueError(f"weights must be None for the repository {name}, got {weights!r}")
        if library == "transformers":
            return load_with_transformers(name, model_name, size), False
        load_with_library = _load_with_timm if library == "timm" else _load_with_open_clip
        return load_with_library(name, model_name, None, size), False

    import timm

    if timm.is_model(name):
        architecture, _, tag = name.partition(".")
        is_ambiguous = bool(weights and not tag and _get_timm_quick_gelu_name(architecture))
        return _load_with_timm(name, name, weights, size), is_ambiguous

    import open_clip

    if name not in open_clip.list_models():
        raise ValueError(
            f"unknown backbone {name!r}: use one of {', '.join(PRETRAINED_CONFIGS)}, "
            "the name of a model in timm or open_clip, or a directory or Hugging Face repository "
            "that contains config.json or open_clip_config.json"
        )
    if weights is None:
        tags = ", ".join(open_clip.list_pretrained_tags_by_model(name))
        raise ValueError(f"{name} needs weights=: a checkpoint file, or one of {tags}")
    is_tag = bool(open_clip.get_pretrained_cfg(name, weights))
    is_ambiguous = not is_tag and f"{name}-quickgelu" in open_clip.list_models()
    return _load_with_open_clip(name, name, weights, size), is_ambiguous


def _load_builtin(name: str, weights: str | None, size: int | None) -> Model:
    from huggingface_hub import try_to_load_from_cache

    builtin = PRETRAINED_CONFIGS[name]
    config = builtin.model_config
    transform = replace(config.transform, size=size or config.transform.size)
    cached_path = try_to_load_from_cache(builtin.repository, builtin.filename)
    if weights or not isinstance(cached_path, str):
        load_with_library = _load_with_open_clip if builtin.tag else _load_with_timm
        return load_with_library(name, builtin.model_name, weights or builtin.tag, transform.size)
    with wrap_loading_errors(name, cached_path):
        state = load_file(cached_path)
    convert_vision = (
        convert.convert_open_clip_vision if builtin.tag else convert.convert_timm_vision
    )
    vision = convert_vision(state, config._replace(transform=transform))
    return PretrainedModel(vision, _convert_text_encoder(state, config, builtin.model_name))


def _load_with_open_clip(
    name: str, model_name: str, weights: str | None, size: int | None
) -> Model:
    import open_clip

    tag_config = open_clip.get_pretrained_cfg(model_name, weights or "")
    with wrap_loading_errors(name, None if tag_config else weights):
        model = open_clip.create_model(
            model_name,
            weights,
            # open_clip only warns when a tag's activation differs from that of the model name.
            force_quick_gelu=tag_config.get("quick_gelu", False),
            force_image_size=size,
            require_pretrained=True,
        )
    state = model.eval().requires_grad_(False).state_dict()
    with suppress(*_CONVERSION_ERRORS):
        config = convert.read_open_clip_config(model)
        vision = convert.convert_open_clip_vision(state, config)
        _verify_conversion(vision, model.encode_image)
        return PretrainedModel(vision, _convert_text_encoder(state, config, model_name))
    if not hasattr(model, "visual"):
        raise ValueError(f"{name} has no image encoder")
    size = size or _get_square_size(name, model.visual.image_size)
    preprocessing = convert.read_open_clip_preprocessing(model, size)
    has_quick_gelu = any(type(layer).__name__ == "QuickGELU" for layer in model.visual.modules())
    architecture = type(model).__name__, has_quick_gelu, getattr(model.visual, "pool_type", None)
    return _create_library_model(_OpenClipImageEncoder(model), preprocessing, architecture)


def _convert_text_encoder(
    state: StateDict, config: ModelConfig, model_name: str
) -> TextEncoder | None:
    if config.text is None:
        return None
    # The tokenizer is slow to build, and only learners that encode text use it.
    get_tokenizer = cache(lambda: import_module("open_clip").get_tokenizer(model_name))
    return convert.convert_open_clip_text(state, config.text, lambda text: get_tokenizer()(text))


def _load_with_timm(name: str, model_name: str, weights: str | None, size: int | None) -> Model:
    import timm

    create_model = partial(
        timm.create_model,
        model_name,
        pretrained=True,
        pretrained_cfg_overlay={"file": weights} if weights else None,
        num_classes=0,
    )
    with wrap_loading_errors(name, weights):
        try:
            model = create_model(img_size=size)
        except TypeError as error:
            if "img_size" not in str(error):
                raise
            model = create_model()  # A convolutional network takes inputs of any size.
    state = model.eval().requires_grad_(False).state_dict()
    with suppress(*_CONVERSION_ERRORS):
        vision = convert.convert_timm_vision(state, convert.read_timm_config(model))
        _verify_conversion(vision, model)
        if _is_timm_quick_gelu_tag(model.pretrained_cfg):
            vision = vision.replace_activation("quick_gelu")
        return PretrainedModel(vision, None)
    size = size or _get_square_size(name, model.pretrained_cfg["input_size"][1:])
    pooling = getattr(model, "global_pool", None)
    pool_type = pooling if isinstance(pooling, str) else getattr(pooling, "pool_type", None)
    architecture = model.pretrained_cfg.get("architecture"), pool_type
    return _create_library_model(model, convert.read_timm_preprocessing(model, size), architecture)


def _create_library_model(
    module: nn.Module, preprocessing: convert.Preprocessing, architecture: tuple[object, ...]
) -> LibraryModel:
    transform, mean, std = preprocessing
    tensors = [
        tensor
        for key, tensor in module.state_dict().items()
        if tensor.is_floating_point() and not _POSITION_KEY_PATTERN.search(key)
    ]
    return LibraryModel(
        module,
        hash_weights(tensors, *architecture),
        partial(transform.replace_resize_mode, mean=mean),
        normalization=(mean, std),
    )


def _get_square_size(name: str, input_size: int | Sequence[int]) -> int:
    height, width = (input_size,) * 2 if isinstance(input_size, int) else input_size
    if height != width:
        raise ValueError(f"{name} takes {height} x {width} pixels; pass size= for a square input")
    return height


def _get_timm_quick_gelu_name(architecture: str) -> str | None:
    """Return the name of the QuickGELU variant of a GELU architecture, if timm has one."""
    import timm

    name = architecture.replace("_clip_", "_clip_quickgelu_")
    return name if name != architecture and timm.is_model(name) else None


def _is_timm_quick_gelu_tag(pretrained_config: dict[str, Any]) -> bool:
    """Detect QuickGELU weights, which timm also serves under its GELU architectures."""
    import timm

    name = _get_timm_quick_gelu_name(pretrained_config.get("architecture", ""))
    tag = pretrained_config.get("tag")
    # timm lists the ViT-B/16 weights of DFN-2B only as GELU; open_clip records them as QuickGELU.
    return name is not None and (tag == "dfn2b" or f"{name}.{tag}" in timm.list_pretrained())


def _verify_conversion(vision: VisionWeights, reference: Callable[[Tensor], Tensor]) -> None:
    """Raise `ValueError` unless `vision` matches `reference` on a random image."""
    size, last_block = vision.transform.size, LastBlock(vision)
    pixels = torch.randint(256, (1, size, size, 3), dtype=torch.uint8)
    actual = last_block.project_features(
        last_block(Trunk(vision, pixels.device, torch.float32)(pixels))
    )
    normalized_pixels = (pixels / 255 - torch.tensor(vision.mean)) / torch.tensor(vision.std)
    expected = reference(normalized_pixels.permute(0, 3, 1, 2))
    max_error = _MAX_RELATIVE_CONVERSION_ERROR * expected.norm()
    if actual.shape != expected.shape or (actual - expected).norm() > max_error:
        raise ValueError("the converted model's output differs from the source model's")
