"""The fused layers of a frozen transformer block. No gradients."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastowl_kernels.common import LOG2_E
from fastowl_kernels.torch_private import Epilogue
from fastowl_kernels.triton_backend import runtime

_LOG2_E = tl.constexpr(LOG2_E)
# On Hopper two such programs share a multiprocessor, so activations overlap with matmuls.
_BLOCK_M = 128
_BLOCK_N = 128
_BLOCK_K = 64
_WARP_COUNT = 8
_STAGE_COUNT = 3
_MAX_REGISTERS = 128


@runtime.jit()
def _add_layer_norm_kernel(
    residual: tl.tensor,
    update: tl.tensor,
    output: tl.tensor,
    eps: float,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK_D)
    offsets, mask = tl.program_id(0).to(tl.int64) * DIM + columns, columns < DIM
    x = tl.load(residual + offsets, mask, 0.0)
    if update is not None:
        x += tl.load(update + offsets, mask, 0.0).to(tl.float32)
        tl.store(residual + offsets, x, mask)
    centered = tl.where(mask, x - tl.sum(x, 0) / DIM, 0.0)
    tl.store(
        output + offsets, centered * tl.rsqrt(tl.sum(centered * centered, 0) / DIM + eps), mask
    )


def add_layer_norm(
    residual: Tensor, update: Tensor | None, eps: float, dtype: torch.dtype
) -> Tensor:
    """Add `update` to the contiguous float32 `residual` in place, and return its LayerNorm."""
    dim, output = residual.shape[-1], torch.empty_like(residual, dtype=dtype)
    block_d = triton.next_power_of_2(dim)
    runtime.launch_kernel(
        _add_layer_norm_kernel,
        (residual.numel() // dim,),
        *(residual, update, output, eps),
        DIM=dim,
        BLOCK_D=block_d,
        num_warps=max(1, min(8, block_d // 512)),
    )
    return output


@runtime.jit()
def _apply_activation(x: tl.tensor, GELU: tl.constexpr) -> tl.tensor:
    """Return x * sigmoid(x), or GELU within 3e-5 as x times the sigmoid of a fitted polynomial."""
    exponent = -_LOG2_E * x
    if GELU:
        square = tl.minimum(x * x, 50.0)
        exponent *= 1.5950158 + square * (0.07401129 - square * 0.00070303)
    return tl.fdiv(x, 1 + tl.exp2(exponent))


@runtime.jit("row_count")
def _linear_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    row_count: int,
    IN_FEATURES: tl.constexpr,
    OUT_FEATURES: tl.constexpr,
    EPILOGUE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    COLUMN_BLOCK_COUNT: tl.constexpr = (OUT_FEATURES + BLOCK_N - 1) // BLOCK_N
    row_start = tl.program_id(0) // COLUMN_BLOCK_COUNT * BLOCK_M
    # Only the block's first row needs 64 bits, which saves registers.
    x += row_start.to(tl.int64) * IN_FEATURES
    output += row_start.to(tl.int64) * OUT_FEATURES
    rows, row_count = tl.arange(0, BLOCK_M), row_count - row_start
    columns = tl.program_id(0) % COLUMN_BLOCK_COUNT * BLOCK_N + tl.arange(0, BLOCK_N)
    depths = tl.arange(0, BLOCK_K)
    # Rows and columns past the end repeat the last one, so the loop needs no mask for them.
    x += tl.minimum(rows, row_count - 1)[:, None] * IN_FEATURES + depths[None, :]
    weight += tl.minimum(columns, OUT_FEATURES - 1)[None, :] * IN_FEATURES + depths[:, None]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, IN_FEATURES, BLOCK_K):
        if IN_FEATURES % BLOCK_K == 0:
            left, right = tl.load(x + start), tl.load(weight + start)
        else:
            left = tl.load(x + start, start + depths[None, :] < IN_FEATURES, 0.0)
            right = tl.load(weight + start, start + depths[:, None] < IN_FEATURES, 0.0)
        total = tl.dot(left, right, total)
    total += tl.load(bias + tl.minimum(columns, OUT_FEATURES - 1)).to(tl.float32)[None, :]
    if EPILOGUE != "none":
        total = _apply_activation(total, EPILOGUE == "gelu")
    mask = rows[:, None] < row_count
    if OUT_FEATURES % BLOCK_N:
        mask &= columns[None, :] < OUT_FEATURES
    tl.store(output + (rows[:, None] * OUT_FEATURES + columns[None, :]), total, mask)


def apply_linear(
    x: Tensor, weight: Tensor, bias: Tensor, epilogue: Epilogue, output_dtype: torch.dtype
) -> Tensor:
    """Return `epilogue(F.linear(x, weight, bias))`, for contiguous half-precision operands."""
    out_features, in_features = weight.shape
    row_count = x.numel() // in_features
    output = x.new_empty(*x.shape[:-1], out_features, dtype=output_dtype)
    runtime.launch_kernel(
        _linear_kernel,
        (triton.cdiv(row_count, _BLOCK_M) * triton.cdiv(out_features, _BLOCK_N),),
        *(x, weight, bias, output, row_count),
        IN_FEATURES=in_features,
        OUT_FEATURES=out_features,
        EPILOGUE=epilogue,
        BLOCK_M=_BLOCK_M,
        BLOCK_N=_BLOCK_N,
        BLOCK_K=_BLOCK_K,
        num_warps=_WARP_COUNT,
        num_stages=_STAGE_COUNT,
        maxnreg=_MAX_REGISTERS if runtime.get_hardware(x.device).has_hopper_shared_memory else 255,
    )
    return output
