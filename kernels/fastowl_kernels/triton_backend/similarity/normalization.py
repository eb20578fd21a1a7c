"""The first and last step of a similarity loss: L2 normalization, and its gradient."""

import triton.language as tl

from fastowl_kernels.triton_backend import runtime
from fastowl_kernels.triton_backend.normalize import compute_row_norms
from fastowl_kernels.triton_backend.similarity.layout import (
    COUNTERS,
    INVERSE_NORMS,
    get_field,
)


@runtime.jit()
def _normalize_block(
    source: tl.tensor,
    mask: tl.tensor,
    destination: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """Normalize the rows that `source` points at, and return their inverse norms."""
    offsets = tl.arange(0, BLOCK_D)[None, :]
    squares = tl.zeros((mask.shape[0], BLOCK_D), tl.float32)
    for start in range(0, DIM, BLOCK_D):
        in_bounds = mask[:, None] & (start + offsets < DIM)
        values = tl.load(source[:, None] + start + offsets, in_bounds, 0.0).to(tl.float32)
        squares += values * values
    norms = compute_row_norms(squares)
    for start in range(0, PADDED_DIM, BLOCK_D):
        in_bounds = mask[:, None] & (start + offsets < DIM)
        values = tl.load(source[:, None] + start + offsets, in_bounds, 0.0).to(tl.float32)
        pointers = destination[:, None] + start + offsets
        tl.store(pointers, values / norms[:, None], start + offsets < PADDED_DIM)
    return tl.where(mask, 1 / norms, 0.0)


@runtime.jit("labels", "a_count", "b_count")
def stack_normalized_rows(
    a: tl.tensor,
    b: tl.tensor,
    labels: tl.tensor,
    normalized: tl.tensor,
    workspace: tl.tensor,
    a_stride: int,
    b_stride: int,
    a_count: int,
    b_start: int,
    b_count: int,
    padded_count: int,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Fill `normalized`, with zeros for excluded rows, and clear the workspace's counters."""
    sizes = a_count, b_start, b_count, padded_count
    row_start = tl.program_id(0) * BLOCK_M
    rows = (row_start + tl.arange(0, BLOCK_M)).to(tl.int64)
    destination = normalized + rows * PADDED_DIM
    inverse_norms = tl.zeros((BLOCK_M,), tl.float32)
    if row_start < b_start:
        mask = rows < a_count
        if labels is not None:
            row_labels = tl.load(labels + rows, mask, -1)
            mask = row_labels >= 0
            if b is not None:
                tl.device_assert(
                    row_labels < b_count, "labels must be below the number of prototypes"
                )
        inverse_norms = _normalize_block(
            a + rows * a_stride, mask, destination, DIM, PADDED_DIM, BLOCK_D
        )
    elif b is not None:
        b_rows = rows - b_start
        inverse_norms = _normalize_block(
            b + b_rows * b_stride, b_rows < b_count, destination, DIM, PADDED_DIM, BLOCK_D
        )
    tl.store(get_field(workspace, INVERSE_NORMS, sizes) + rows, inverse_norms)
    tl.store(get_field(workspace, COUNTERS, sizes) + rows, 0.0)


@runtime.jit()
def _sum_splits(
    pointers: tl.tensor, mask: tl.tensor, split_count: int, split_stride: int
) -> tl.tensor:
    total = tl.load(pointers, mask, 0.0, cache_modifier=".cg").to(tl.float32)
    for _ in range(1, split_count):
        pointers += split_stride
        total += tl.load(pointers, mask, 0.0, cache_modifier=".cg").to(tl.float32)
    return total


@runtime.jit()
def backpropagate_normalization(
    normalized: tl.tensor,
    workspace: tl.tensor,
    partials: tl.tensor,
    grad: tl.tensor,
    radial: tl.tensor,
    factor: tl.tensor,
    rows: tl.tensor,
    side: tl.tuple,
    sizes: tl.tuple,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Sum the splits' gradients of some normalized rows, and store the inputs' gradients.

    `side` describes `a` or `b`: (first stacked row, row count, padded row count, split count).
    `rows` counts from its first row, and `partials` is (split count, padded rows, PADDED_DIM).
    """
    side_start, row_count, padded_row_count, split_count = side
    split_stride = padded_row_count.to(tl.int64) * PADDED_DIM
    offsets = tl.arange(0, BLOCK_D)[None, :]
    rows = rows.to(tl.int64)
    row_pointers = normalized + (side_start + rows[:, None]) * PADDED_DIM + offsets
    partial_pointers = partials + rows[:, None] * PADDED_DIM + offsets
    gains = factor * tl.load(get_field(workspace, INVERSE_NORMS, sizes) + side_start + rows)
    directions = tl.zeros((rows.shape[0], BLOCK_D), tl.float32)
    total, projections = tl.zeros_like(directions), tl.zeros_like(gains)
    for start in range(0, DIM, BLOCK_D):
        in_bounds = start + offsets < PADDED_DIM
        directions = tl.load(row_pointers + start, in_bounds, 0.0).to(tl.float32)
        total = _sum_splits(partial_pointers + start, in_bounds, split_count, split_stride)
        projections += tl.sum(directions * total, 1)
    if radial is not None:
        tl.store(radial + side_start + rows, projections * factor)
    for start in range(0, DIM, BLOCK_D):
        if BLOCK_D < DIM:  # Otherwise the only block is still in registers.
            in_bounds = start + offsets < PADDED_DIM
            directions = tl.load(row_pointers + start, in_bounds, 0.0).to(tl.float32)
            total = _sum_splits(partial_pointers + start, in_bounds, split_count, split_stride)
        values = (total - directions * projections[:, None]) * gains[:, None]
        mask = (rows[:, None] < row_count) & (start + offsets < DIM)
        tl.store(grad + rows[:, None] * DIM + start + offsets, values, mask)
