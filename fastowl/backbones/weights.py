"""A ViT's weights and preprocessing, in one form for every source library."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from torch import Tensor, nn

from fastowl.backbones.layers.block import Activation, Block
from fastowl.data.transforms import ImageTransform


@dataclass(frozen=True)
class VisionWeights:
    """A ViT whose embedding is its class token.

    Attributes:
        transform: The resize and crop that the model expects.
        mean: The per-channel mean of the input normalization, for pixels in [0, 1].
        std: The per-channel standard deviation of the input normalization.
        patch_embedding: The convolution that embeds each patch.
        prefix_tokens: (R, D), the class token and any registers, position embeddings included.
        position_embedding: (P, D), one row per patch.
        input_norm: The norm before the first block, or `nn.Identity`.
        blocks: The transformer blocks.
        final_norm: The norm after the last block.
        projection: (D, E), CLIP's projection into its joint space, or None.
    """

    transform: ImageTransform
    mean: tuple[float, ...]
    std: tuple[float, ...]
    patch_embedding: nn.Conv2d
    prefix_tokens: Tensor
    position_embedding: Tensor
    input_norm: nn.Module
    blocks: list[Block]
    final_norm: nn.LayerNorm
    projection: Tensor | None

    @property
    def activation(self) -> Activation:
        """The activation function of every block."""
        return self.blocks[0].activation

    def replace_activation(self, activation: Activation) -> Self:
        """Return weights that share these tensors and apply `activation`."""
        return replace(self, blocks=[block.replace_activation(activation) for block in self.blocks])

    @cached_property
    def digest(self) -> str:
        """A hash of the weights, the activation and the preprocessing, as 16 hexadecimal digits.

        Saved learners store it, so it must never change for a given model. It excludes the position
        embedding, whose last bits depend on the platform after interpolation to another grid.
        """
        preprocessing = self.transform.description
        block_configs = [(block.head_count, block.activation) for block in self.blocks]
        hasher = hashlib.sha256(repr((preprocessing, self.mean, self.std, block_configs)).encode())
        layers = (self.patch_embedding, self.input_norm, *self.blocks, self.final_norm)
        parameters = [parameter for layer in layers for parameter in layer.parameters()]
        for tensor in (self.prefix_tokens, *parameters, self.projection):
            if tensor is not None:
                hasher.update(tensor.detach().contiguous().numpy().data)
        return hasher.hexdigest()[:16]
