"""Row-wise top-k of a matrix product that is never materialized."""

import math

import numpy as np
import torch
from torch import Tensor

from fastowl_kernels.common import split_range
from fastowl_kernels.matmul import matmul_tile
from fastowl_kernels.torch_private import is_transforming

_GROUP_SIZE = 16
# Up to these sizes, k passes of NumPy's vectorized argmax are faster than `topk` on all threads.
_MAX_ARGMAX_PASSES = 8
_MAX_ARGMAX_ELEMENTS = 2**18


def matmul_topk(a: Tensor, b: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Compute `(a @ b.T).topk(k)` in tiles, without autograd support.

    Args:
        a: (M, D).
        b: (N, D), with the dtype and device of `a`.
        k: The number of entries per row, from 1 to N.

    Returns:
        The values (M, k) in descending order, and their row indices in `b` (M, k).
    """
    if is_transforming():
        values, indices = (a @ b.T).topk(k, dim=1)
        return values, indices
    if a.shape[0] * b.shape[0] <= _MAX_ARGMAX_ELEMENTS:
        return _select_topk(matmul_tile(a, b.T), k)
    tile_elements, max_columns = (2**21, 8192) if a.is_cpu else (2**27, 2**17)
    column_slices = split_range(b.shape[0], max(max_columns, 2 * k))
    max_rows = min(tile_elements // column_slices[0].stop, tile_elements // 256)
    top_values = a.new_empty(a.shape[0], k)
    top_indices = torch.empty_like(top_values, dtype=torch.int64)
    for row_slice in split_range(a.shape[0], max_rows):
        candidates = [
            _select_candidates(matmul_tile(a[row_slice], b[column_slice].T), k, column_slice.start)
            for column_slice in column_slices
        ]
        values, indices = candidates[0]
        if len(candidates) > 1:
            values, indices = (torch.cat(parts, dim=1) for parts in zip(*candidates, strict=True))
        top_values[row_slice], candidate_indices = _select_topk(values, k)
        top_indices[row_slice] = indices.gather(1, candidate_indices)
    return top_values, top_indices


def _select_topk(tile: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Compute `tile.topk(k, dim=1)`, and leave the contents of `tile` undefined."""
    is_small = k <= _MAX_ARGMAX_PASSES and tile.numel() <= _MAX_ARGMAX_ELEMENTS
    if is_small and tile.is_cpu and tile.dtype == torch.float32 and tile.is_contiguous():
        matrix, rows = tile.detach().numpy(), np.arange(tile.shape[0])
        # A selected entry is marked with -inf, so no other entry may have that value.
        if matrix.size and matrix.min() > -math.inf:
            values = np.empty((len(rows), k), np.float32)
            indices = np.empty((len(rows), k), np.int64)
            for rank in range(k):
                columns = indices[:, rank] = matrix.argmax(1)
                values[:, rank] = matrix[rows, columns]
                matrix[rows, columns] = -math.inf
            return torch.from_numpy(values), torch.from_numpy(indices)
    top_values, top_indices = tile.topk(k, dim=1)
    return top_values, top_indices


def _select_candidates(tile: Tensor, k: int, column_offset: int) -> tuple[Tensor, Tensor]:
    """Return the values and column indices of a superset of each row's `k` largest entries.

    `topk` is far slower than `amax`, and the `k` largest entries lie in the `k` groups with the
    largest maxima. Only those groups and the ungrouped last columns remain candidates.
    """
    row_count, column_count = tile.shape
    group_count = column_count // _GROUP_SIZE
    columns = torch.arange(column_count, device=tile.device)
    if group_count < 4 * k:
        return tile, (columns + column_offset).expand(row_count, -1)
    grouped_count = group_count * _GROUP_SIZE
    group_max = tile[:, :grouped_count].view(row_count, _GROUP_SIZE, group_count).amax(1)
    top_groups = _select_topk(group_max, k)[1]
    group_columns = (top_groups[:, :, None] + columns[:grouped_count:group_count]).flatten(1)
    indices = torch.cat([group_columns, columns[grouped_count:].expand(row_count, -1)], dim=1)
    return tile.gather(1, indices), indices + column_offset
