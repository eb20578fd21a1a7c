"""Row-wise L2 normalization and its gradient."""

import torch
from torch import Tensor

from fastowl_kernels.buffers import allocate_tensor
from fastowl_kernels.common import NORM_EPSILON, convert_dtype, get_accumulation_dtype, split_range
from fastowl_kernels.torch_private import weight_norm_backward

_CPU_BLOCK_ELEMENTS = 2**19
_MAX_UNSPLIT_BLOCKS = 4


def split_rows(x: Tensor) -> list[slice]:
    """Split the rows of `x` into blocks whose temporaries fit in the CPU cache."""
    row_count = x.shape[0]
    max_rows = _CPU_BLOCK_ELEMENTS * row_count // x.numel() if x.is_cpu else row_count
    return split_range(row_count, max_rows)


def split_large_rows(x: Tensor) -> list[slice]:
    """Like `split_rows`, for a kernel that allocates its output, so that blocks cost a copy."""
    is_small = x.numel() <= _MAX_UNSPLIT_BLOCKS * _CPU_BLOCK_ELEMENTS
    return [slice(0, x.shape[0])] if is_small else split_rows(x)


def l2_normalize_forward(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the normalized rows (M, D) of `x` in `dtype`, and the row norms (M, 1)."""
    compute_dtype = dtype if x.dtype == dtype else get_accumulation_dtype(dtype)
    if x.dtype == dtype and x.numel() <= _CPU_BLOCK_ELEMENTS:
        norms = torch.linalg.vector_norm(x, dim=1, keepdim=True).clamp_min_(NORM_EPSILON)
        return x.contiguous() / norms, convert_dtype(norms, get_accumulation_dtype(dtype))
    normalized = allocate_tensor(x.shape, dtype, x.device)
    norms = x.new_empty(x.shape[0], 1, dtype=compute_dtype)
    for rows in split_rows(x):
        block, block_norms = x[rows].to(compute_dtype), norms[rows]
        torch.linalg.vector_norm(block, dim=1, keepdim=True, out=block_norms)
        torch.div(block, block_norms.clamp_min_(NORM_EPSILON), out=normalized[rows])
    return normalized, norms.to(get_accumulation_dtype(dtype))


def l2_normalize_backward(
    normalized: Tensor,
    norms: Tensor,
    grad_output: Tensor,
    scale: Tensor | float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Backpropagate `scale * grad_output` (M, D) through `l2_normalize_forward`.

    Returns the input's gradient (M, D) in `dtype`, and the radial gradient (M, 1): the component
    of `scale * grad_output` along each row, which the normalization projects out.
    """
    compute_dtype = normalized.dtype if dtype == normalized.dtype else norms.dtype
    gains, ones = convert_dtype(torch.div(scale, norms), compute_dtype), torch.ones_like(norms)

    def project_gradient(
        grad_output: Tensor, normalized: Tensor, gains: Tensor, ones: Tensor
    ) -> tuple[Tensor, Tensor]:
        grad_output = convert_dtype(grad_output, compute_dtype).contiguous()
        normalized = convert_dtype(normalized, compute_dtype)
        # Weight normalization's backward pass is the same projection, in one fused kernel.
        return weight_norm_backward(grad_output, normalized, gains, ones)

    row_slices = split_large_rows(normalized)
    if len(row_slices) == 1:
        grad_input, radial_grad = project_gradient(grad_output, normalized, gains, ones)
        return convert_dtype(grad_input, dtype), convert_dtype(radial_grad, norms.dtype).mul_(scale)
    grad_input = allocate_tensor(normalized.shape, dtype, normalized.device)
    radial_grad = torch.empty_like(norms)
    for row_slice in row_slices:
        grad_input[row_slice], radial_grad[row_slice] = project_gradient(
            grad_output[row_slice], normalized[row_slice], gains[row_slice], ones[row_slice]
        )
    return grad_input, radial_grad * scale
