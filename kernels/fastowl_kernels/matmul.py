"""Matrix multiplication through the fastest library for the device: cuBLAS, oneDNN or MKL."""

from functools import cache

import torch
from torch import Tensor

from fastowl_kernels.buffers import allocate_tensor
from fastowl_kernels.common import split_range
from fastowl_kernels.hardware import has_onednn
from fastowl_kernels.torch_private import apply_onednn_linear, is_transforming

_BLOCK_SIZE = 1024
# Below this multiplication count, oneDNN's setup costs more than its kernel saves.
_ONEDNN_MIN_MULTIPLICATIONS = 2**21


def matmul_tile(a: Tensor, b: Tensor, scale: float = 1.0) -> Tensor:
    """Compute `scale * a @ b` for a result that fits in cache. It may be column-major."""
    if not _should_use_onednn(a, b):
        if scale == 1.0:
            return torch.mm(a, b)
        return torch.addmm(a.new_empty(()), a, b, beta=0, alpha=scale)
    if scale != 1.0:
        a, b = (a * scale, b) if a.numel() <= b.numel() else (a, b * scale)
    # oneDNN accepts either layout for its second operand, but copies a column-major first one.
    if a.stride(1) != 1 and a.numel() > b.numel():
        return _matmul_onednn(b.T, a.T).T
    return _matmul_onednn(a, b)


def matmul(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """Compute `a @ b` for matrices of any size and strides, without autograd support.

    Args:
        a: (M, K).
        b: (K, N), with the dtype and device of `a`.
        out: An optional output buffer, (M, N).

    Returns:
        `out`, or a new contiguous tensor (M, N).
    """
    if is_transforming():
        return a @ b if out is None else out.copy_(a @ b)
    row_count, column_count = a.shape[0], b.shape[1]
    if out is None:
        if row_count * column_count <= _BLOCK_SIZE**2 and a.shape[1] <= _BLOCK_SIZE:
            output = _matmul_onednn(a, b) if _should_use_onednn(a, b) else torch.mm(a, b)
            return output.contiguous()
        out = allocate_tensor((row_count, column_count), a.dtype, a.device)
    if not _should_use_onednn(a, b):
        return torch.mm(a, b, out=out)
    # oneDNN allocates its own output, so blocks are kept small enough for malloc to reuse.
    for row_slice in split_range(row_count, _BLOCK_SIZE):
        for column_slice in split_range(column_count, _BLOCK_SIZE):
            partial_sums = (
                matmul_tile(a[row_slice, inner_slice], b[inner_slice, column_slice])
                for inner_slice in split_range(a.shape[1], _BLOCK_SIZE)
            )
            accumulator = next(partial_sums)
            for partial_sum in partial_sums:
                accumulator += partial_sum
            out[row_slice, column_slice] = accumulator
    return out


@cache
def is_onednn_faster() -> bool:
    """Return whether oneDNN's float32 matmul is faster than that of `torch.mm` on this CPU.

    `torch.mm` calls MKL, which does not use AVX-512 on non-Intel CPUs and then runs at half speed.
    With AVX2 alone, MKL is as fast, needs no setup, and reads transposed operands in place.
    """
    return has_onednn(torch.float32) and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _should_use_onednn(a: Tensor, b: Tensor) -> bool:
    return (
        is_onednn_faster()
        and a.is_cpu
        and a.dtype == torch.float32
        and a.shape[0] * b.numel() >= _ONEDNN_MIN_MULTIPLICATIONS
    )


def _matmul_onednn(a: Tensor, b: Tensor) -> Tensor:
    # oneDNN falls back to its slow reference kernel unless the weight is row- or column-major.
    if not (b.is_contiguous() or b.T.is_contiguous()):
        b = b.T.contiguous().T if b.stride(0) == 1 else b.contiguous()
    return apply_onednn_linear(a, b.T)
