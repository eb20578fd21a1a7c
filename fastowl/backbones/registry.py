"""The built-in backbones, described completely enough to load without timm or open_clip."""

from typing import NamedTuple

from PIL import Image

from fastowl.backbones.convert import BlockConfig, ModelConfig
from fastowl.data.transforms import ImageTransform

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)
_CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
_CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


class PretrainedConfig(NamedTuple):
    """A built-in backbone.

    Attributes:
        model_name: Its name in timm or, if it has a `tag`, in open_clip.
        tag: Its open_clip pretrained tag, or None for a timm model.
        repository: The Hugging Face repository of its weights.
        filename: The safetensors file in `repository`.
        model_config: The hyperparameters that the weights do not determine.
    """

    model_name: str
    tag: str | None
    repository: str
    filename: str
    model_config: ModelConfig


def _create_dino_config(model_name: str, head_count: int, crop_fraction: float) -> PretrainedConfig:
    model_config = ModelConfig(
        transform=ImageTransform(224, crop_fraction, Image.Resampling.BICUBIC),
        mean=_IMAGENET_MEAN,
        std=_IMAGENET_STD,
        vision=BlockConfig(head_count, activation="gelu", eps=1e-6),
    )
    return PretrainedConfig(
        model_name, None, f"timm/{model_name}", "model.safetensors", model_config
    )


PRETRAINED_CONFIGS = {
    "clip-vit-b16": PretrainedConfig(
        model_name="ViT-B-16-quickgelu",
        tag="openai",
        repository="timm/vit_base_patch16_clip_224.openai",
        filename="open_clip_model.safetensors",
        model_config=ModelConfig(
            transform=ImageTransform(224, 1.0, Image.Resampling.BICUBIC),
            mean=_CLIP_MEAN,
            std=_CLIP_STD,
            vision=BlockConfig(head_count=12, activation="quick_gelu", eps=1e-5),
            text=BlockConfig(head_count=8, activation="quick_gelu", eps=1e-5),
        ),
    ),
    "dino-vit-b16": _create_dino_config(
        "vit_base_patch16_224.dino", head_count=12, crop_fraction=0.9
    ),
    "dinov2-s14": _create_dino_config(
        "vit_small_patch14_dinov2.lvd142m", head_count=6, crop_fraction=1.0
    ),
    "dinov2-b14": _create_dino_config(
        "vit_base_patch14_dinov2.lvd142m", head_count=12, crop_fraction=1.0
    ),
}
