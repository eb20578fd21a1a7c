"""An inference-only block, with every constant factor folded into a weight."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastowl.backbones.layers.block import QUICK_GELU_SLOPE, Block
from fastowl_kernels.inference import Epilogue, FrozenLinear, add_layer_norm, self_attention


class Affine(NamedTuple):
    """A linear layer's weight (out_features, in_features) and bias (out_features,)."""

    weight: Tensor
    bias: Tensor


class FoldedWeights(NamedTuple):
    """A block's four linear layers. `qkv` and `mlp_in` take a LayerNorm without scale and shift."""

    qkv: Affine
    attention_out: Affine
    mlp_in: Affine
    mlp_out: Affine
    activation: Epilogue


def fold_block_weights(block: Block) -> FoldedWeights:
    """Fold the norms' affine parameters, the attention scale and the layer scales of `block`."""
    embed_dim = block.qkv.in_features
    qkv = _fold_layer_norm(block.attention_norm, block.qkv)
    for tensor in qkv:
        tensor[:embed_dim] *= (embed_dim // block.head_count) ** -0.5
    # Softmax is invariant to the key bias, which would only add rounding error.
    qkv.bias[embed_dim : 2 * embed_dim] = 0
    attention_out = _fold_layer_scale(block.attention_out, block.attention_layer_scale)
    mlp_in = _fold_layer_norm(block.mlp_norm, block.mlp_in)
    mlp_out = _fold_layer_scale(block.mlp_out, block.mlp_layer_scale)
    if block.activation == "gelu":
        return FoldedWeights(qkv, attention_out, mlp_in, mlp_out, "gelu")
    # QuickGELU(x) is SiLU(1.702 x) / 1.702, and SiLU can be fused into the matmul.
    mlp_in = Affine._make(tensor.mul_(QUICK_GELU_SLOPE) for tensor in mlp_in)
    mlp_out = Affine(mlp_out.weight / QUICK_GELU_SLOPE, mlp_out.bias)
    return FoldedWeights(qkv, attention_out, mlp_in, mlp_out, "swish")


class FrozenBlock:
    """`block` without gradients, on `device`, with its matmuls in `dtype`."""

    def __init__(self, block: Block, device: torch.device, dtype: torch.dtype) -> None:
        def pack_layer(layer: Affine, epilogue: Epilogue = "none") -> FrozenLinear:
            weight, bias = (tensor.to(device, dtype) for tensor in layer)
            return FrozenLinear(weight, bias, epilogue)

        folded = fold_block_weights(block)
        self.qkv = pack_layer(folded.qkv)
        self.attention_out = pack_layer(folded.attention_out)
        self.mlp_in = pack_layer(folded.mlp_in, folded.activation)
        self.mlp_out = pack_layer(folded.mlp_out)
        self.head_count, self.eps, self.dtype = block.head_count, block.attention_norm.eps, dtype

    def forward_inplace(
        self, x: Tensor, update: Tensor | None, qkv_outputs: list[Tensor] | None = None
    ) -> Tensor | None:
        """Run the block on `x + update`, leaving the last addition to the next block's LayerNorm.

        Args:
            x: (B, N, D) tokens, which are updated in place. They stay in float32, which halves the
                error.
            update: The previous block's pending addition, or `None`.
            qkv_outputs: Receives the scaled queries, the keys and the values, (B, N, 3 D).

        Returns:
            The pending addition.
        """
        qkv = self.qkv(add_layer_norm(x, update, self.eps, self.dtype))
        if qkv_outputs is not None:
            qkv_outputs.append(qkv)
        update = self.attention_out(self_attention(qkv, self.head_count))
        # The MLP reuses this memory. Otherwise malloc grows and trims its heap in every block.
        del qkv
        return self.mlp_out(self.mlp_in(add_layer_norm(x, update, self.eps, self.dtype)))


def get_bias(layer: nn.Linear | nn.Conv2d) -> Tensor:
    """Return the bias of `layer`, or zeros if it has none."""
    return layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias


def _fold_layer_norm(norm: nn.LayerNorm, layer: nn.Linear) -> Affine:
    return Affine(layer.weight * norm.weight, get_bias(layer) + layer.weight @ norm.bias)


def _fold_layer_scale(layer: nn.Linear, layer_scale: Tensor | None) -> Affine:
    if layer_scale is None:
        return Affine(layer.weight, get_bias(layer))
    return Affine(layer.weight * layer_scale[:, None], get_bias(layer) * layer_scale)
