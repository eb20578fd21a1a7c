"""Block loads and stores for row-wise, memory-bound kernels."""

import triton
import triton.language as tl

from fastowl_kernels.triton_backend import runtime

BLOCK_M = tl.constexpr(8)
BLOCK_N = tl.constexpr(256)


def get_row_grid(row_count: int) -> tuple[int]:
    """Return the launch grid that gives each program `BLOCK_M` rows."""
    return (triton.cdiv(row_count, BLOCK_M.value),)


@runtime.jit()
def get_row_indices() -> tl.tensor:
    """Return this program's row indices, (BLOCK_M,) in int64."""
    return tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)


@runtime.jit()
def load_block(
    x: tl.tensor, stride: int, rows: tl.tensor, row_mask: tl.tensor, start: int, feature_dim: int
) -> tl.tensor:
    """Load (BLOCK_M, BLOCK_N) from column `start` in float32. Masked entries are 0."""
    columns = start + tl.arange(0, BLOCK_N)[None, :]
    mask = row_mask[:, None] & (columns < feature_dim)
    return tl.load(x + rows[:, None] * stride + columns, mask, 0.0).to(tl.float32)


@runtime.jit()
def store_block(
    x: tl.tensor,
    values: tl.tensor,
    rows: tl.tensor,
    row_mask: tl.tensor,
    start: int,
    feature_dim: int,
) -> None:
    """Store `values` (BLOCK_M, BLOCK_N) at column `start` of the contiguous matrix `x`."""
    columns = start + tl.arange(0, BLOCK_N)[None, :]
    pointers = x + rows[:, None] * feature_dim + columns
    tl.store(pointers, values, row_mask[:, None] & (columns < feature_dim))
