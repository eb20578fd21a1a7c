"""FineFMPL's visual probe, which yields a global and an object feature (section 3.1)."""

import copy
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastowl.backbones.backbone import Backbone
from fastowl.cache.views import ActivationExtractor, Batch
from fastowl.learners.checkpoint import KeyMap
from fastowl.training.parameters import create_linear

_POOLING_TEMPERATURE = 0.1
_BOTTLENECK_RATIO = 6
_CPU_CHUNK_SIZE = 8
# On an accelerator, the number of images times blocks whose activations are held at once.
_ACCELERATOR_CHUNK_BUDGET = 512

PROBE_KEYS: KeyMap = {
    "token": "token",
    "scaling_mlp": "scaling",
    "frozen_blocks": None,
    "frozen_last_block": None,
}


def create_inference_extractor(backbone: Backbone, depth: int) -> ActivationExtractor:
    """Return the extractor of the tokens that enter block `depth`."""
    trunk = backbone.trunk
    return ActivationExtractor(
        backbone, f"tokens{depth}", trunk.token_shape, partial(trunk.compute_tokens, depth=depth)
    )


def create_training_extractor(backbone: Backbone, depth: int) -> ActivationExtractor:
    """Return the extractor of those tokens followed by the two of `get_prototype_tokens`."""
    trunk, (token_count, feature_dim) = backbone.trunk, backbone.trunk.token_shape

    def extract_tokens(pixels: Tensor) -> Tensor:
        output = trunk.forward_with_rollout(pixels, depth, paper=True)
        object_token = (
            output.significance[:, None] @ output.final_tokens[:, len(trunk.prefix_tokens) :]
        )
        prototype_tokens = torch.cat([output.final_tokens[:, :1], object_token], dim=1)
        prototype_tokens = backbone.last_block.final_norm(prototype_tokens)
        return torch.cat([output.block_input, prototype_tokens.to(trunk.dtype)], dim=1)

    shape = token_count + 2, feature_dim
    return ActivationExtractor(
        backbone, f"described{depth}", shape, extract_tokens, random_resized_crop=True
    )


def get_prototype_tokens(batch: Batch) -> Tensor:
    """Return plain CLIP's class token and significance-weighted patch mean, as (B, 2, D).

    `batch` must come from `create_training_extractor`.
    """
    return batch.activations[:, -2:].float()


class Probe(nn.Module):
    """One learned token that is appended to the input of block `depth`.

    Depth 0 is the paper's. A token that enters later has not attended to the image, so it is added
    to a copy of the class token.
    """

    def __init__(self, backbone: Backbone, depth: int, generator: torch.Generator) -> None:
        super().__init__()
        self.trunk, self.depth = backbone.trunk, depth
        self.frozen_blocks = nn.ModuleList(
            block.create_frozen_copy(backbone.device, backbone.dtype)
            for block in backbone.weights.blocks[depth:]
        )
        self.frozen_last_block = backbone.last_block
        feature_dim = backbone.last_block.embed_dim
        hidden_dim = max(1, feature_dim // _BOTTLENECK_RATIO)
        self.token = nn.Parameter(torch.zeros(feature_dim))
        self.scaling_mlp = nn.Sequential(
            create_linear(feature_dim, hidden_dim, feature_dim**-0.5, generator, bias=False),
            nn.ReLU(),
            create_linear(hidden_dim, feature_dim, 0.0, generator, bias=False),
        )
        self.to(backbone.device)

    def copy_trainable(self) -> "Probe":
        """Return a copy that shares the frozen layers."""
        shared = (self.trunk, self.frozen_blocks, self.frozen_last_block)
        return copy.deepcopy(self, {id(part): part for part in shared})

    def split_batch(self, batch: Tensor) -> Sequence[Tensor]:
        """Split into chunks whose activations fit in the CPU's cache or the GPU's memory."""
        if torch.compiler.is_exporting():
            return [batch]
        accelerator_chunk_size = _ACCELERATOR_CHUNK_BUDGET // len(self.frozen_blocks) + 1
        return torch.split(batch, _CPU_CHUNK_SIZE if batch.is_cpu else accelerator_chunk_size)

    def forward(self, activations: Tensor) -> Tensor:
        """Map either extractor's `activations` to the global and object features (B, 2, E)."""
        tokens = activations[:, : self.trunk.token_shape[0]].float()
        if self.depth:
            probe_token = tokens[:, :1] + self.token
        else:
            probe_token = self.trunk.input_norm(self.token).expand(tokens.shape[0], 1, -1)
        tokens = self._forward_blocks(torch.cat([tokens, probe_token], 1), slice(self.depth, -1))
        global_feature = self.frozen_last_block(self.trunk.pack_last_block_input(tokens))
        features = torch.stack([global_feature, self._compute_object_feature(tokens)], dim=1)
        return self.frozen_last_block.project_features(features).float()

    def _compute_object_feature(self, tokens: Tensor) -> Tensor:
        """Pool the last block's patches by their similarity to the probe, the last of `tokens`."""
        products = tokens * tokens[:, -1:]
        scaled = tokens + self.scaling_mlp(products.sign() * (products.abs() + 1e-6).sqrt())
        output = self._forward_blocks(scaled, slice(-1, None))
        patches = output[:, len(self.trunk.prefix_tokens) : -1]
        cosines = (patches * F.normalize(output[:, -1:], dim=2)).sum(2) / patches.norm(dim=2)
        weights = (cosines / _POOLING_TEMPERATURE).softmax(1)
        pooled = output[:, 0] + (weights[:, :, None] * patches).sum(1)
        feature: Tensor = self.frozen_last_block.final_norm(pooled)
        return feature

    def _forward_blocks(self, tokens: Tensor, blocks: slice) -> Tensor:
        """Use the trunk's inference-only blocks unless gradients are needed."""
        if not torch.is_grad_enabled():
            return self.trunk.forward_blocks(tokens, blocks)
        for index in range(len(self.trunk.blocks))[blocks]:
            tokens = self.frozen_blocks[index - self.depth](tokens)
        return tokens
