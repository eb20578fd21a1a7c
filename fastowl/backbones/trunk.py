"""The frozen part of a ViT: from pixels to the input of the last block."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastowl import ops
from fastowl.backbones.layers.frozen_block import FrozenBlock
from fastowl.backbones.layers.int8_block import Int8Block, apply_hadamard
from fastowl.backbones.layers.patch_embedding import PatchEmbedding
from fastowl.backbones.weights import VisionWeights
from fastowl.utils.cuda_graph import InferenceGraph
from fastowl_kernels import get_fastest_dtype
from fastowl_kernels.inference import add_layer_norm

_ROLLOUT_RESIDUAL = 0.9
# A ViT stores global information in a few background tokens, whose norm exceeds the median by this.
_HIGH_NORM_RATIO = 1.3


class TrunkOutput(NamedTuple):
    """The result of `Trunk.forward_with_rollout`.

    Attributes:
        block_input: (B, N, D), the input of the requested block.
        final_tokens: (B, N, D), the output of the last block.
        significance: (B, P), the class token's attention rollout over the patches. Rows sum to 1.
    """

    block_input: Tensor
    final_tokens: Tensor
    significance: Tensor


class Trunk:
    """The patch embedding and all blocks of `weights`, on `device`, without gradients.

    Attributes:
        dtype: The dtype of activations: `matmul_dtype`, or for int8 the fastest floating dtype.
        token_shape: (N, D), the token count and the embedding dimension.
    """

    def __init__(
        self, weights: VisionWeights, device: torch.device, matmul_dtype: torch.dtype
    ) -> None:
        self.device, self.is_int8 = device, matmul_dtype == torch.int8
        self.dtype = get_fastest_dtype(device) if self.is_int8 else matmul_dtype
        self.prefix_tokens = weights.prefix_tokens.to(device)
        self.position_embedding = weights.position_embedding.to(device)
        self.token_shape = (
            len(self.prefix_tokens) + len(self.position_embedding),
            self.prefix_tokens.shape[1],
        )
        self.patch_embedding = PatchEmbedding(
            weights.patch_embedding, (weights.mean, weights.std), device, self.dtype
        )
        self.input_norm = copy.deepcopy(weights.input_norm).to(device)
        self.blocks = [
            Int8Block(block, self.dtype) if self.is_int8 else FrozenBlock(block, device, self.dtype)
            for block in weights.blocks
        ]
        self.graph = InferenceGraph()

    def __call__(self, pixels: Tensor) -> Tensor:
        """Map (B, H, W, 3) uint8 pixels to the input of `LastBlock`, (B, 1 + N, D)."""
        output = self.graph.replay(pixels)
        return self._compute_last_block_input(pixels) if output is None else output

    def capture_graph(self, pixels: Tensor) -> None:
        """Make later calls with the shape of `pixels` replay a CUDA graph."""
        self.graph.capture(self._compute_last_block_input, pixels)

    def pack_last_block_input(self, x: Tensor, update: Tensor | None = None) -> Tensor:
        """Pack tokens (B, N, D) for `LastBlock`, after adding any `update` to them in place.

        Returns:
            (B, 1 + N, D) in `dtype`: the raw class token, then all tokens normalized. The norm's
            scale and shift are left to `LastBlock`, where they are trainable.
        """
        eps = self.blocks[-1].eps
        if x.requires_grad:  # The fused kernel has no backward pass.
            normalized_tokens = F.layer_norm(x, x.shape[-1:], eps=eps).to(self.dtype)
        else:
            normalized_tokens = add_layer_norm(x, update, eps, self.dtype)
        return torch.cat([x[:, :1].to(self.dtype), normalized_tokens], dim=1)

    def compute_tokens(self, pixels: Tensor, depth: int) -> Tensor:
        """Map (B, H, W, 3) uint8 pixels to the input of block `depth`, (B, N, D) float32."""
        with self._disable_grad_and_autocast():
            return self.forward_blocks(self._embed_patches(pixels), slice(depth))

    def forward_blocks(self, x: Tensor, block_range: slice) -> Tensor:
        """Run the blocks in `block_range` on float32 tokens (B, N, D). `x` may be overwritten."""
        with self._disable_grad_and_autocast():
            x = self._change_basis(x)
            _add_update(x, self._run_blocks(x, block_range))
            return self._change_basis(x)

    def forward_with_rollout(self, pixels: Tensor, depth: int = -1, *, paper: bool) -> TrunkOutput:
        """Run every block, and compute the attention rollout in the same pass.

        Args:
            pixels: (B, H, W, 3) uint8.
            depth: The index of the block whose input is returned.
            paper: Use FineFMPL's rollout: all blocks but the last, with no residual term. The first
                blocks dominate it, and it favors the background. Otherwise the rollout covers the
                second half of the blocks, with a residual term, and masks high-norm patches.

        Returns:
            The input of block `depth`, the final tokens and the significance of each patch.
        """
        queries, keys = [], []
        qkv_outputs: list[Tensor] = []
        with self._disable_grad_and_autocast():
            x = self._change_basis(self._embed_patches(pixels))
            update = None
            for block in self.blocks:
                if block is self.blocks[depth] or block is self.blocks[-1]:
                    _add_update(x, update)
                    update = None
                if block is self.blocks[depth]:
                    block_input = self._change_basis(x).to(self.dtype, copy=True)
                if block is self.blocks[-1]:
                    patch_norms = x[:, len(self.prefix_tokens) :].norm(dim=2)
                update = block.forward_inplace(x, update, qkv_outputs)
                qkv = qkv_outputs.pop().unflatten(2, (3, block.head_count, -1))
                queries.append(qkv[:, :, 0].transpose(1, 2))
                keys.append(qkv[:, :, 1].transpose(1, 2))
            _add_update(x, update)
            layers = slice(-1) if paper else slice(len(self.blocks) // 2, None)
            residual = 0.0 if paper else _ROLLOUT_RESIDUAL
            rollout = ops.attention_rollout(queries[layers], keys[layers], residual, scale=1.0)
            patch_weights = rollout[:, :, len(self.prefix_tokens) :]
            if not paper:
                max_norm = _HIGH_NORM_RATIO * patch_norms.median(1, keepdim=True).values
                patch_weights *= (patch_norms <= max_norm)[:, None]
            significance = F.normalize(patch_weights, p=1, dim=2, eps=1e-30).mean(1)
            return TrunkOutput(block_input, self._change_basis(x), significance)

    def _compute_last_block_input(self, pixels: Tensor) -> Tensor:
        with self._disable_grad_and_autocast():
            x = self._change_basis(self._embed_patches(pixels))
            update = self._run_blocks(x, slice(-1))
            return self.pack_last_block_input(self._change_basis(x), update)

    def _run_blocks(self, x: Tensor, block_range: slice) -> Tensor | None:
        """Update `x` in place, and return the last block's pending addition."""
        update = None
        for block in self.blocks[block_range]:
            update = block.forward_inplace(x, update)
        return update

    def _change_basis(self, x: Tensor) -> Tensor:
        """Convert tokens to or from the basis in which the blocks operate."""
        return apply_hadamard(x) if self.is_int8 else x

    @contextmanager
    def _disable_grad_and_autocast(self) -> Iterator[None]:
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            yield

    def _embed_patches(self, pixels: Tensor) -> Tensor:
        patch_tokens = self.patch_embedding(pixels.to(self.device)).add_(self.position_embedding)
        tokens: Tensor = self.input_norm(
            torch.cat([self.prefix_tokens.expand(pixels.shape[0], -1, -1), patch_tokens], dim=1)
        )
        return tokens


def _add_update(x: Tensor, update: Tensor | None) -> None:
    if update is not None:
        x += update
