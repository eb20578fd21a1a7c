"""Forward-only linear and attention layers, which dominate a frozen transformer's runtime."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fastowl_kernels.common import is_in_safe_range
from fastowl_kernels.hardware import has_onednn, has_triton, is_mkl_fastest
from fastowl_kernels.torch_private import (
    Epilogue,
    apply_gelu_inplace,
    apply_onednn_linear,
    pack_linear_weight,
)

_MAX_SAFE_EXP_SUM = 1e30
_IS_PACKING_ENABLED = ContextVar("is_packing_enabled", default=True)


@contextmanager
def disable_weight_packing() -> Iterator[None]:
    """Make each `FrozenLinear` that this thread creates a plain `F.linear`, for `torch.export`."""
    token = _IS_PACKING_ENABLED.set(False)
    try:
        yield
    finally:
        _IS_PACKING_ENABLED.reset(token)


def uses_triton(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether layers with operands of `dtype` on `device` run as Triton kernels."""
    return dtype in (torch.bfloat16, torch.float16) and has_triton(device)


def add_layer_norm(
    residual: Tensor, update: Tensor | None, eps: float, dtype: torch.dtype
) -> Tensor:
    """Add `update` to `residual` in place, and normalize the sum without scale and shift.

    Args:
        residual: (..., D), float32.
        update: The same shape, or `None`.
        eps: As in `F.layer_norm`.
        dtype: The dtype of the result.
    """
    if uses_triton(residual.device, dtype) and residual.is_contiguous():
        from fastowl_kernels.triton_backend import transformer

        return transformer.add_layer_norm(residual, update, eps, dtype)
    if update is not None:
        residual += update
    return F.layer_norm(residual, residual.shape[-1:], eps=eps).to(dtype)


class FrozenLinear:
    """A linear layer with a fused activation. Where oneDNN is fastest, it packs the weight.

    Args:
        weight: (out_features, in_features).
        bias: (out_features,).
        epilogue: The activation applied to the output.
        output_dtype: If given, the output's dtype. It requires `uses_triton`.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor,
        epilogue: Epilogue = "none",
        output_dtype: torch.dtype | None = None,
    ) -> None:
        uses_mkl = weight.dtype == torch.float32 and is_mkl_fastest()
        can_pack = weight.is_cpu and has_onednn(weight.dtype) and _IS_PACKING_ENABLED.get()
        self.is_packed = can_pack and not uses_mkl
        self.weight = pack_linear_weight(weight) if self.is_packed else weight.contiguous()
        self.bias = bias
        self.epilogue, self.output_dtype = epilogue, output_dtype or weight.dtype
        # cuBLAS is faster where there is nothing to fuse.
        has_epilogue = epilogue != "none" or output_dtype is not None
        self.is_fused = has_epilogue and uses_triton(weight.device, weight.dtype)

    def __call__(self, x: Tensor) -> Tensor:
        """Map `x` (..., in_features) to (..., out_features)."""
        if self.is_fused:
            from fastowl_kernels.triton_backend import transformer

            return transformer.apply_linear(
                x.contiguous(), self.weight, self.bias, self.epilogue, self.output_dtype
            )
        if self.is_packed:
            return apply_onednn_linear(x, self.weight, self.bias, self.epilogue)
        return apply_epilogue(F.linear(x, self.weight, self.bias), self.epilogue)


def apply_epilogue(x: Tensor, epilogue: Epilogue) -> Tensor:
    """Apply an activation to `x` in place, and return `x`."""
    if epilogue == "swish":
        F.silu(x, inplace=True)
    elif epilogue == "gelu":
        apply_gelu_inplace(x)
    return x


def self_attention(qkv: Tensor, head_count: int) -> Tensor:
    """Compute unmasked multi-head self-attention.

    Args:
        qkv: Queries, keys and values, (B, N, 3 D). The queries are already scaled by 1 / sqrt(d).
        head_count: The number of heads, D / d.

    Returns:
        (B, N, D).
    """
    batch_size, token_count, _ = qkv.shape
    qkv_heads = qkv.view(batch_size, token_count, 3, head_count, -1).permute(0, 2, 3, 1, 4)
    if not (qkv.is_cpu and qkv.dtype == torch.bfloat16):
        queries, keys, values = qkv_heads.unbind(1)
        output = F.scaled_dot_product_attention(queries, keys, values, scale=1.0)
        return output.transpose(1, 2).flatten(2)
    # In bfloat16, PyTorch's fused CPU attention takes over twice as long as two matmuls.
    # Processing one sample at a time keeps the scores in cache.
    output = qkv.new_empty(batch_size, token_count, head_count, qkv_heads.shape[-1])
    for sample_qkv, sample_output in zip(qkv_heads, output, strict=True):
        queries, keys, values = sample_qkv.contiguous()
        # Softmax takes three times as long as `exp`, and its max subtraction is seldom needed.
        weights = torch.bmm(queries, keys.mT).exp_()
        row_sums = weights.sum(2, keepdim=True)
        if not is_in_safe_range(row_sums, _MAX_SAFE_EXP_SUM):
            weights, row_sums = torch.bmm(queries, keys.mT).softmax(2), torch.ones_like(row_sums)
        torch.div(torch.bmm(weights, values), row_sums, out=sample_output.transpose(0, 1))
    return output.flatten(2)
