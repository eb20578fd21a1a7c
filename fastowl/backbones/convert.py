"""Conversion of open_clip and timm state dicts to fastowl's modules, without copying tensors."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from fastowl.backbones.layers.block import Activation, Block
from fastowl.backbones.text import TextEncoder
from fastowl.backbones.weights import VisionWeights
from fastowl.data.transforms import ImageTransform, ResizeMode

type StateDict = Mapping[str, Tensor]

_RESIZE_MODE_BY_TIMM_CROP_MODE: dict[str, ResizeMode] = {"squash": "squash", "border": "longest"}


class BlockConfig(NamedTuple):
    """The hyperparameters of a stack of blocks that its weights do not determine."""

    head_count: int
    activation: Activation
    eps: float


class ModelConfig(NamedTuple):
    """The preprocessing and hyperparameters of a model.

    Attributes:
        transform: The resize and crop.
        mean: The per-channel mean of the input normalization.
        std: The per-channel standard deviation of the input normalization.
        vision: The configuration of the vision blocks.
        text: The configuration of the text blocks; None without CLIP's causal text encoder.
        prefix_has_positions: Whether the position embedding has rows for the prefix tokens.
    """

    transform: ImageTransform
    mean: tuple[float, ...]
    std: tuple[float, ...]
    vision: BlockConfig
    text: BlockConfig | None = None
    prefix_has_positions: bool = True


class _BlockKeys(NamedTuple):
    """The key prefix of each layer within a block."""

    attention_norm: str
    qkv: str
    attention_out: str
    mlp_norm: str
    mlp_in: str
    mlp_out: str
    attention_scale: str
    mlp_scale: str


_TIMM_KEYS = _BlockKeys(
    "norm1.", "attn.qkv.", "attn.proj.", "norm2.", "mlp.fc1.", "mlp.fc2.", "ls1.", "ls2."
)
_OPEN_CLIP_KEYS = _BlockKeys(
    "ln_1.",
    "attn.in_proj_",
    "attn.out_proj.",
    "ln_2.",
    "mlp.c_fc.",
    "mlp.c_proj.",
    "ls_1.",
    "ls_2.",
)


class Preprocessing(NamedTuple):
    """The first three fields of `ModelConfig`, which models of any architecture have."""

    transform: ImageTransform
    mean: tuple[float, ...]
    std: tuple[float, ...]


def read_open_clip_preprocessing(model: Any, size: int) -> Preprocessing:
    """Read the preprocessing of an instantiated open_clip model, for inputs of `size` pixels."""
    config = model.visual.preprocess_cfg
    fill_color = config["fill_color"]
    transform = ImageTransform(
        size=size,
        crop_fraction=1.0,
        resample=_get_resampling_filter(config["interpolation"]),
        resize_mode=config["resize_mode"],
        fill_color=(fill_color,) * 3 if isinstance(fill_color, int) else tuple(fill_color),
    )
    return Preprocessing(transform, tuple(config["mean"]), tuple(config["std"]))


def read_timm_preprocessing(model: Any, size: int) -> Preprocessing:
    """Read the preprocessing of an instantiated timm model, for inputs of `size` pixels."""
    config = model.pretrained_cfg
    transform = ImageTransform(
        size=size,
        crop_fraction=config["crop_pct"],
        resample=_get_resampling_filter(config["interpolation"]),
        resize_mode=_RESIZE_MODE_BY_TIMM_CROP_MODE.get(config.get("crop_mode"), "shortest"),
        fill_color=tuple(round(255 * value) for value in config["mean"]),
    )
    return Preprocessing(transform, tuple(config["mean"]), tuple(config["std"]))


def read_open_clip_config(model: Any) -> ModelConfig:
    """Read the configuration of an instantiated open_clip ViT."""

    def read_block_config(block: Any) -> BlockConfig:
        return BlockConfig(block.attn.num_heads, _get_activation(block.mlp.gelu), block.ln_1.eps)

    is_causal = getattr(model, "text_pool_type", None) == "argmax" and model.attn_mask is not None
    return ModelConfig(
        *read_open_clip_preprocessing(model, model.visual.image_size[0]),
        vision=read_block_config(model.visual.transformer.resblocks[0]),
        text=read_block_config(model.transformer.resblocks[0]) if is_causal else None,
    )


def read_timm_config(model: Any) -> ModelConfig:
    """Read the configuration of an instantiated timm ViT."""
    block = model.blocks[0]
    return ModelConfig(
        *read_timm_preprocessing(model, model.patch_embed.img_size[0]),
        vision=BlockConfig(block.attn.num_heads, _get_activation(block.mlp.act), block.norm1.eps),
        prefix_has_positions=not model.no_embed_class,
    )


def convert_open_clip_vision(state: StateDict, config: ModelConfig) -> VisionWeights:
    """Convert the vision encoder in an open_clip state dict. A missing key raises `KeyError`."""
    reader = _StateDictReader(state, config.vision)
    patch_embedding = reader.read_convolution("visual.conv1.")
    positions = state["visual.positional_embedding"]
    return VisionWeights(
        transform=config.transform,
        mean=config.mean,
        std=config.std,
        patch_embedding=patch_embedding,
        prefix_tokens=state["visual.class_embedding"] + positions[:1],
        position_embedding=_resize_position_embedding(positions[1:], config, patch_embedding),
        input_norm=reader.read_optional_norm("visual.ln_pre."),
        blocks=reader.read_blocks("visual.transformer.resblocks.", _OPEN_CLIP_KEYS),
        final_norm=reader.read_norm("visual.ln_post."),
        projection=state["visual.proj"].detach(),
    )


def convert_open_clip_text(
    state: StateDict, config: BlockConfig, tokenizer: Callable[[list[str]], Tensor]
) -> TextEncoder:
    """Convert the text encoder in an open_clip state dict. A missing key raises `KeyError`."""
    reader = _StateDictReader(state, config)
    return TextEncoder(
        tokenizer=tokenizer,
        token_embedding=nn.Embedding.from_pretrained(state["token_embedding.weight"].detach()),
        position_embedding=state["positional_embedding"].detach(),
        blocks=reader.read_blocks("transformer.resblocks.", _OPEN_CLIP_KEYS),
        final_norm=reader.read_norm("ln_final."),
        projection=state["text_projection"].detach(),
    )


def convert_timm_vision(state: StateDict, config: ModelConfig) -> VisionWeights:
    """Convert the state dict of a timm `VisionTransformer`. A missing key raises `KeyError`."""
    reader = _StateDictReader(state, config.vision)
    prefix = torch.cat([state[key][0] for key in ("cls_token", "reg_token") if key in state])
    patch_embedding, positions = reader.read_convolution("patch_embed.proj."), state["pos_embed"][0]
    if config.prefix_has_positions:
        prefix, positions = prefix + positions[: len(prefix)], positions[len(prefix) :]
    return VisionWeights(
        transform=config.transform,
        mean=config.mean,
        std=config.std,
        patch_embedding=patch_embedding,
        prefix_tokens=prefix,
        position_embedding=_resize_position_embedding(positions, config, patch_embedding),
        input_norm=reader.read_optional_norm("norm_pre."),
        blocks=reader.read_blocks("blocks.", _TIMM_KEYS),
        final_norm=reader.read_norm("norm."),
        projection=None,
    )


class _StateDictReader(NamedTuple):
    """Builds each layer from the tensors whose keys start with a given prefix."""

    state: StateDict
    config: BlockConfig

    def read_blocks(self, key_prefix: str, block_keys: _BlockKeys) -> list[Block]:
        suffixes = [key[len(key_prefix) :] for key in self.state if key.startswith(key_prefix)]
        block_count = len({suffix.split(".")[0] for suffix in suffixes})
        return [
            self._read_block(_BlockKeys._make(f"{key_prefix}{index}.{key}" for key in block_keys))
            for index in range(block_count)
        ]

    def read_norm(self, key_prefix: str) -> nn.LayerNorm:
        norm = nn.LayerNorm(len(self.state[f"{key_prefix}bias"]), self.config.eps, device="meta")
        return self._assign_parameters(norm, key_prefix)

    def read_optional_norm(self, key_prefix: str) -> nn.Module:
        return self.read_norm(key_prefix) if f"{key_prefix}weight" in self.state else nn.Identity()

    def read_convolution(self, key_prefix: str) -> nn.Conv2d:
        embed_dim, channel_count, patch_size, _ = self.state[f"{key_prefix}weight"].shape
        layer = nn.Conv2d(channel_count, embed_dim, patch_size, patch_size, device="meta")
        return self._assign_parameters(layer, key_prefix)

    def _read_block(self, keys: _BlockKeys) -> Block:
        qkv = self._read_linear(keys.qkv)
        if qkv.bias is None:
            qkv.bias = nn.Parameter(qkv.weight.new_zeros(len(qkv.weight)), requires_grad=False)
        attention_norm, mlp_norm = map(self.read_norm, (keys.attention_norm, keys.mlp_norm))
        return Block(
            attention=(attention_norm, qkv, self._read_linear(keys.attention_out)),
            mlp=(mlp_norm, self._read_linear(keys.mlp_in), self._read_linear(keys.mlp_out)),
            layer_scales=(
                self._read_parameter(f"{keys.attention_scale}gamma"),
                self._read_parameter(f"{keys.mlp_scale}gamma"),
            ),
            head_count=self.config.head_count,
            activation=self.config.activation,
        )

    def _read_linear(self, key_prefix: str) -> nn.Linear:
        out_features, in_features = self.state[f"{key_prefix}weight"].shape
        layer = nn.Linear(in_features, out_features, device="meta")
        return self._assign_parameters(layer, key_prefix)

    def _assign_parameters[Layer: nn.Module](self, layer: Layer, key_prefix: str) -> Layer:
        for name in ("weight", "bias"):
            layer.register_parameter(name, self._read_parameter(key_prefix + name))
        return layer

    def _read_parameter(self, key: str) -> nn.Parameter | None:
        tensor = self.state.get(key)
        if tensor is None or isinstance(tensor, nn.Parameter):
            return tensor
        return nn.Parameter(tensor, requires_grad=False)


def _resize_position_embedding(
    positions: Tensor, config: ModelConfig, patch_embedding: nn.Conv2d
) -> Tensor:
    """Interpolate (P, D) to the patch grid of the input size, as timm and open_clip do."""
    source_size = math.isqrt(len(positions))
    target_size = config.transform.size // patch_embedding.kernel_size[0]
    if source_size == target_size:
        return positions
    grid = positions.T.reshape(1, -1, source_size, source_size)
    resized_grid = F.interpolate(grid, target_size, mode="bicubic", antialias=True)
    return resized_grid[0].flatten(1).T.contiguous()


def _get_activation(layer: nn.Module) -> Activation:
    return "quick_gelu" if type(layer).__name__ == "QuickGELU" else "gelu"


def _get_resampling_filter(name: str) -> Image.Resampling:
    return Image.Resampling.BILINEAR if name == "bilinear" else Image.Resampling.BICUBIC
