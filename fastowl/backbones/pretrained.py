"""A loaded model, and the variants of it that a saved learner may have been fitted with."""

import hashlib
from dataclasses import replace
from typing import NamedTuple

import torch

from fastowl.backbones.layers.block import Activation
from fastowl.backbones.text import TextEncoder
from fastowl.backbones.weights import VisionWeights
from fastowl.data.transforms import RESIZE_MODES, ImageTransform, ResizeMode

# See `PretrainedModel.has_openai_weights`.
_OPENAI_FINGERPRINTS = {
    "c1d8be000480a469",  # ViT-B/32
    "fb5344ef16c8681b",  # ViT-B/16
    "f9c6ee07ab746d51",  # ViT-L/14
}


class PretrainedModel(NamedTuple):
    """A vision encoder, and its text encoder if it is a CLIP model.

    Attributes:
        original_transform: The model's published transform, if `vision` has another.
    """

    vision: VisionWeights
    text: TextEncoder | None
    original_transform: ImageTransform | None = None

    @property
    def transform(self) -> ImageTransform:
        """The transform of the vision encoder."""
        return self.vision.transform

    @property
    def digest(self) -> str:
        """The digest of the vision encoder."""
        return self.vision.digest

    def replace_resize_mode(self, resize_mode: ResizeMode | None) -> "PretrainedModel":
        """Return a model that shares these weights. None selects the published transform."""
        original_transform = self.original_transform or self.vision.transform
        transform = original_transform.replace_resize_mode(resize_mode, self.vision.mean)
        if transform == self.vision.transform:
            return self
        vision = replace(self.vision, transform=transform)
        return PretrainedModel(vision, self.text, original_transform)

    def replace_activation(self, activation: Activation) -> "PretrainedModel":
        """Return a model that shares these weights and applies `activation` in both encoders."""
        if activation == self.vision.activation:
            return self
        text = self.text and self.text.replace_activation(activation)
        return self._replace(vision=self.vision.replace_activation(activation), text=text)

    def has_openai_weights(self) -> bool:
        """Return whether the vision weights are OpenAI's CLIP, which was trained with QuickGELU.

        The fingerprint is the last block's output bias in bfloat16. It does not depend on the
        checkpoint's library, dtype or input size, and any fine-tuning changes it.
        """
        bias = self.vision.blocks[-1].mlp_out.bias.detach().bfloat16()
        fingerprint = hashlib.sha256(bias.view(torch.int16).numpy().data).hexdigest()[:16]
        return fingerprint in _OPENAI_FINGERPRINTS

    def find_variant(self, digest: str) -> "PretrainedModel | None":
        """Find the activation and resize mode under which these weights have `digest`.

        A learner is only valid for the features that it was fitted on. Its file records neither
        setting, but its digest covers both: the activation may have been passed explicitly, and
        release 0.3 used GELU for some QuickGELU weights and ignored the resize mode.

        Returns:
            The matching variant, which is `self` if that matches; None if the weights differ.
        """
        if self.vision.digest == digest:
            return self
        activations: tuple[Activation, ...] = (self.vision.activation, "gelu", "quick_gelu")
        for activation in dict.fromkeys(activations):
            for resize_mode in (None, *RESIZE_MODES):
                variant = self.replace_activation(activation).replace_resize_mode(resize_mode)
                if variant.vision.digest == digest:
                    return variant
        return None
