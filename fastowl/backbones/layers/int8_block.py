"""An inference-only block with int8 matmuls. It needs no calibration data."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from fastowl.backbones.layers.block import Block
from fastowl.backbones.layers.frozen_block import Affine, fold_block_weights
from fastowl_kernels import matmul
from fastowl_kernels.inference import Int8Linear, compute_row_max, self_attention

# The int8 range then covers four standard deviations of a normalized token.
_LEVELS_PER_STD = 32
_SYMMETRIC_ZERO_POINT = 128
# Neither activation is below -0.28. With this zero point and minimum range, that is representable.
_HIDDEN_ZERO_POINT = 32
_MIN_HIDDEN_RANGE = 2.0


class Int8Block:
    """The counterpart of `FrozenBlock` for tokens in the basis of `apply_hadamard`.

    A few outlier channels hold most of a ViT token's norm, and 8 bits would lose the others.
    After rotation and normalization all channels have similar variance, so one fixed scale fits.
    """

    def __init__(self, block: Block, dtype: torch.dtype) -> None:
        folded, input_scale = fold_block_weights(block), 1 / _LEVELS_PER_STD
        self.qkv = Int8Linear(apply_hadamard(folded.qkv.weight), input_scale)
        self.mlp_in = Int8Linear(apply_hadamard(folded.mlp_in.weight), input_scale)
        self.qkv_bias, self.mlp_bias = folded.qkv.bias, folded.mlp_in.bias
        self.attention_out = _ResidualInt8Linear(folded.attention_out, _SYMMETRIC_ZERO_POINT)
        self.mlp_out = _ResidualInt8Linear(folded.mlp_out, _HIDDEN_ZERO_POINT)
        self.norm_weight = torch.full_like(block.mlp_norm.weight, _LEVELS_PER_STD)
        self.activation, self.head_count = folded.activation, block.head_count
        self.eps, self.dtype = block.attention_norm.eps, dtype

    def forward_inplace(
        self, x: Tensor, update: Tensor | None, qkv_outputs: list[Tensor] | None = None
    ) -> Tensor | None:
        """See `FrozenBlock.forward_inplace`. No addition is pending between int8 blocks."""
        qkv = self.qkv(self._scale_input(x), self.qkv_bias, self.dtype)
        if qkv_outputs is not None:
            qkv_outputs.append(qkv)
        attention_output = self_attention(qkv, self.head_count)
        row_max = compute_row_max(attention_output.abs()).clamp_min_(1e-20)
        self.attention_out.add_output(x, attention_output, row_max)
        del qkv, attention_output
        hidden = self.mlp_in(self._scale_input(x), self.mlp_bias, self.dtype, self.activation)
        self.mlp_out.add_output(x, hidden, compute_row_max(hidden).clamp_min_(_MIN_HIDDEN_RANGE))
        return update

    def _scale_input(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], self.norm_weight, eps=self.eps).clamp_(-128, 127)


class _ResidualInt8Linear:
    """The last layer of a residual branch. Input magnitudes vary, so each row has its own scale."""

    def __init__(self, layer: Affine, zero_point: int) -> None:
        self.linear = Int8Linear(apply_hadamard(layer.weight.T).T.contiguous(), 1.0, zero_point)
        self.bias = apply_hadamard(layer.bias)
        self.quant_max = 254 - zero_point  # One level is reserved for bfloat16 rounding.

    def add_output(self, residual: Tensor, inputs: Tensor, row_max: Tensor) -> None:
        """Add the layer's output to `residual`, overwriting `inputs`."""
        inverse_scales = (self.quant_max / row_max).to(inputs.dtype)
        scaled_output = self.linear(inputs.mul_(inverse_scales), None, torch.float32)
        residual.addcdiv_(scaled_output, inverse_scales.float()).add_(self.bias)


def apply_hadamard(x: Tensor) -> Tensor:
    """Multiply the last dimension of `x` by a block-diagonal Hadamard matrix of order up to 256.

    The transform is its own inverse, and preserves the mean and the norm of each row.
    """
    order = next(order for order in (256, 64, 16, 4, 1) if x.shape[-1] % order == 0)
    return matmul(x.reshape(-1, order), _build_hadamard_matrix(order)).view(x.shape)


@cache
def _build_hadamard_matrix(order: int) -> Tensor:
    """Build a regular Hadamard matrix: its rows sum to 1, so it commutes with LayerNorm."""
    if order == 1:
        return torch.ones(1, 1)
    return torch.kron(0.5 - torch.eye(4), _build_hadamard_matrix(order // 4))
