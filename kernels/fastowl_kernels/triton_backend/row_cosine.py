"""Cosine distance between corresponding rows of two matrices."""

import torch
import triton.language as tl
from torch import Tensor

from fastowl_kernels.common import get_gradient_dtype
from fastowl_kernels.triton_backend import runtime
from fastowl_kernels.triton_backend.normalize import compute_row_norms
from fastowl_kernels.triton_backend.row_blocks import (
    BLOCK_M,
    BLOCK_N,
    get_row_grid,
    get_row_indices,
    load_block,
    store_block,
)


@runtime.jit("row_count")
def _cosine_distance_kernel(
    a: tl.tensor,
    b: tl.tensor,
    weights: tl.tensor,
    distances: tl.tensor,
    grad_a: tl.tensor,
    grad_b: tl.tensor,
    scale: float,
    a_stride: int,
    b_stride: int,
    row_count: int,
    feature_dim: int,
) -> None:
    rows = get_row_indices()
    row_mask = rows < row_count
    products = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    a_squares, b_squares = tl.zeros_like(products), tl.zeros_like(products)
    for start in range(0, feature_dim, BLOCK_N):
        a_block = load_block(a, a_stride, rows, row_mask, start, feature_dim)
        b_block = load_block(b, b_stride, rows, row_mask, start, feature_dim)
        products += a_block * b_block
        a_squares += a_block * a_block
        b_squares += b_block * b_block
    a_norms, b_norms = compute_row_norms(a_squares), compute_row_norms(b_squares)
    cosines = tl.sum(products, 1) / (a_norms * b_norms)
    tl.store(distances + rows, 1 - cosines, row_mask)
    if grad_a is not None or grad_b is not None:
        gains = scale if weights is None else scale * tl.load(weights + rows, row_mask, 0.0)
        for start in range(0, feature_dim, BLOCK_N):
            a_block = load_block(a, a_stride, rows, row_mask, start, feature_dim) / a_norms[:, None]
            b_block = load_block(b, b_stride, rows, row_mask, start, feature_dim) / b_norms[:, None]
            if grad_a is not None:
                values = (a_block * cosines[:, None] - b_block) * (gains / a_norms)[:, None]
                store_block(grad_a, values, rows, row_mask, start, feature_dim)
            if grad_b is not None:
                values = (b_block * cosines[:, None] - a_block) * (gains / b_norms)[:, None]
                store_block(grad_b, values, rows, row_mask, start, feature_dim)


def cosine_distance_rows(
    a: Tensor, b: Tensor, weights: Tensor | None, scale: float, needs_grad: list[bool]
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    a, b = runtime.ensure_contiguous_rows(a), runtime.ensure_contiguous_rows(b)
    distances = a.new_empty(len(a), dtype=torch.float32)
    grad_a = a.new_empty(a.shape, dtype=get_gradient_dtype(a.dtype)) if needs_grad[0] else None
    grad_b = b.new_empty(b.shape, dtype=get_gradient_dtype(b.dtype)) if needs_grad[1] else None
    runtime.launch_kernel(
        _cosine_distance_kernel,
        get_row_grid(len(a)),
        *(a, b, weights, distances, grad_a, grad_b, scale, a.stride(0), b.stride(0), *a.shape),
        num_warps=8,  # With 4, the three accumulators spill registers on sm_80.
    )
    return distances, grad_a, grad_b
