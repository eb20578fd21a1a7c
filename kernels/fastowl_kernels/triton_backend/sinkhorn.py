"""Sinkhorn-Knopp normalization in the log domain, which is finite at any temperature.

The matrix is exp((cosine - row offset - column offset) / temperature). Only the offsets change.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastowl_kernels.triton_backend import runtime
from fastowl_kernels.triton_backend.row_losses import update_softmax

# (lines per program, entries per step). A line is a row, or a column if the kernel is transposed.
_ROW_TILE = (2, 1024)
_COLUMN_TILE = (16, 128)


@runtime.jit("temperature", "line_count", "line_length")
def _normalize_lines_kernel(
    cosines: tl.tensor,
    temperature: tl.tensor,
    entry_offsets: tl.tensor,
    line_offsets: tl.tensor,
    assignments: tl.tensor,
    line_count: int,
    line_length: int,
    TRANSPOSED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Compute the `line_offsets` that make each line sum to 1, and any `assignments`."""
    lines = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    line_mask, scale = lines < line_count, 1 / tl.load(temperature)
    maxima, sums = tl.full((BLOCK_M,), -1e30, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    for pass_index in tl.static_range(1 if assignments is None else 2):
        for start in range(0, line_length, BLOCK_N):
            entries = start + tl.arange(0, BLOCK_N)[None, :].to(tl.int64)
            if TRANSPOSED:
                indices = entries * line_count + lines[:, None]
            else:
                indices = lines[:, None] * line_length + entries
            mask = line_mask[:, None] & (entries < line_length)
            values = tl.load(cosines + indices, mask, 0.0).to(tl.float32)
            values -= tl.load(entry_offsets + entries, entries < line_length, 0.0)
            if pass_index == 0:
                maxima, sums = update_softmax(maxima, sums, values, mask, scale)
            else:
                gaps = tl.where(mask, values - maxima[:, None], 0.0)
                tl.store(assignments + indices, tl.exp(gaps * scale) / sums[:, None], mask)
        sums = tl.where(line_mask, sums, 1.0)
    tl.store(line_offsets + lines, maxima + tl.log(sums) / scale, line_mask)


def balance_assignments(cosines: Tensor, temperature: Tensor, iteration_count: int) -> Tensor:
    def normalize_lines(
        entry_offsets: Tensor, line_offsets: Tensor, output: Tensor | None, is_transposed: bool
    ) -> None:
        block_m, block_n = _COLUMN_TILE if is_transposed else _ROW_TILE
        runtime.launch_kernel(
            _normalize_lines_kernel,
            (triton.cdiv(len(line_offsets), block_m),),
            *(cosines, temperature, entry_offsets, line_offsets, output),
            *(len(line_offsets), len(entry_offsets), is_transposed, block_m, block_n),
        )

    assignments = torch.empty_like(cosines, dtype=torch.float32)
    row_offsets = assignments.new_zeros(cosines.shape[0])
    column_offsets = assignments.new_empty(cosines.shape[1])
    for iteration in range(1, iteration_count + 1):
        normalize_lines(row_offsets, column_offsets, None, True)
        output = assignments if iteration == iteration_count else None
        normalize_lines(column_offsets, row_offsets, output, False)
    return assignments
