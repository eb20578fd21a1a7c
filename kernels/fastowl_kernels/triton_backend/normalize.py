"""Row-wise L2 normalization and its gradient."""

import torch
import triton.language as tl
from torch import Tensor

from fastowl_kernels.common import NORM_EPSILON
from fastowl_kernels.triton_backend import runtime
from fastowl_kernels.triton_backend.row_blocks import (
    BLOCK_M,
    BLOCK_N,
    get_row_grid,
    get_row_indices,
    load_block,
    store_block,
)

_NORM_EPSILON = tl.constexpr(NORM_EPSILON)


@runtime.jit()
def compute_row_norms(squares: tl.tensor) -> tl.tensor:
    """Reduce partial sums of squares (BLOCK_M, BLOCK_N) to row norms of at least epsilon."""
    norms = tl.sqrt_rn(tl.sum(squares, 1))
    # Unlike `tl.maximum`, `tl.where` propagates NaN.
    return tl.where(norms < _NORM_EPSILON, _NORM_EPSILON, norms)


@runtime.jit("row_count")
def _l2_normalize_forward_kernel(
    x: tl.tensor,
    normalized: tl.tensor,
    norms: tl.tensor,
    stride: int,
    row_count: int,
    feature_dim: int,
) -> None:
    rows = get_row_indices()
    row_mask = rows < row_count
    squares = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, feature_dim, BLOCK_N):
        values = load_block(x, stride, rows, row_mask, start, feature_dim)
        squares += values * values
    row_norms = compute_row_norms(squares)
    tl.store(norms + rows, row_norms, row_mask)
    for start in range(0, feature_dim, BLOCK_N):
        values = load_block(x, stride, rows, row_mask, start, feature_dim)
        store_block(normalized, values / row_norms[:, None], rows, row_mask, start, feature_dim)


@runtime.jit("row_count")
def _l2_normalize_backward_kernel(
    normalized: tl.tensor,
    norms: tl.tensor,
    grad_output: tl.tensor,
    scale: tl.tensor,
    grad_input: tl.tensor,
    radial_grad: tl.tensor,
    row_count: int,
    feature_dim: int,
) -> None:
    rows = get_row_indices()
    row_mask = rows < row_count
    products = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, feature_dim, BLOCK_N):
        normalized_block = load_block(normalized, feature_dim, rows, row_mask, start, feature_dim)
        products += normalized_block * load_block(
            grad_output, feature_dim, rows, row_mask, start, feature_dim
        )
    projections, grad_scale = tl.sum(products, 1), tl.load(scale)
    tl.store(radial_grad + rows, projections * grad_scale, row_mask)
    gains = grad_scale / tl.load(norms + rows, row_mask, 1.0)
    for start in range(0, feature_dim, BLOCK_N):
        normalized_block = load_block(normalized, feature_dim, rows, row_mask, start, feature_dim)
        tangential_grad = (
            load_block(grad_output, feature_dim, rows, row_mask, start, feature_dim)
            - normalized_block * projections[:, None]
        )
        store_block(
            grad_input, tangential_grad * gains[:, None], rows, row_mask, start, feature_dim
        )


def l2_normalize_forward(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    x = runtime.ensure_contiguous_rows(x)
    normalized = x.new_empty(x.shape, dtype=dtype)
    norms = x.new_empty(len(x), 1, dtype=torch.float32)
    arguments = x, normalized, norms, x.stride(0), *x.shape
    runtime.launch_kernel(_l2_normalize_forward_kernel, get_row_grid(len(x)), *arguments)
    return normalized, norms


def l2_normalize_backward(
    normalized: Tensor, norms: Tensor, grad_output: Tensor, scale: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    grad_input, radial_grad = torch.empty_like(normalized, dtype=dtype), torch.empty_like(norms)
    tensors = normalized, norms, grad_output.contiguous(), scale, grad_input, radial_grad
    runtime.launch_kernel(
        _l2_normalize_backward_kernel, get_row_grid(len(normalized)), *tensors, *normalized.shape
    )
    return grad_input, radial_grad
