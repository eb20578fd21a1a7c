"""Two passes over the tiles of a similarity matrix: softmax denominators, then gradients."""

import math
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fastowl_kernels.buffers import allocate_tensor
from fastowl_kernels.common import get_accumulation_dtype, is_in_safe_range, split_range
from fastowl_kernels.matmul import matmul_tile
from fastowl_kernels.torch_backend.positives import AnchorTerms, Positives

TILE_SIZE = 1024
# Exponentiated tiles are cached for the second pass, up to the larger of these two limits. The
# other tiles are recomputed.
_TILE_CACHE_BYTES = 64 * 2**20
_TILE_CACHE_INPUT_RATIO = 4
# Base-2 logits up to this magnitude need no shift.
_MAX_SAFE_LOGIT = 80
# A shared shift is accepted if all row sums lie between this value's reciprocal and this value.
_MAX_SAFE_EXP_SUM = 2.0**100
_SHIFT_SAMPLE_ROWS = 32

type _TileSlices = list[tuple[slice, slice]]


class SharedShiftError(ArithmeticError):
    """A row sum overflowed or underflowed with one shift for all rows."""


class SoftmaxOutputs(NamedTuple):
    """Per-anchor losses, and the gradients of the normalized rows times the temperature."""

    losses: Tensor
    grad_left: Tensor | None
    grad_right: Tensor | None


class _GradientAccumulator:
    """Sums the gradient of `operand`, to which each row contributes `term_count` tiles."""

    def __init__(self, operand: Tensor, term_count: int) -> None:
        self.operand, self.term_count = operand, term_count
        self.total: Tensor | None = None
        self.initialized_rows: set[int] = set()

    def add_term(self, row_slice: slice, term: Tensor) -> None:
        if self.total is None:
            if self.term_count == 1 and term.shape == self.operand.shape:
                self.total = term
                return
            dtype = self.operand.dtype
            if self.term_count > 1:
                dtype = get_accumulation_dtype(dtype)
            self.total = allocate_tensor(self.operand.shape, dtype, self.operand.device)
        if row_slice.start in self.initialized_rows:
            self.total[row_slice].add_(term)
        else:
            self.total[row_slice] = term
            self.initialized_rows.add(row_slice.start)


@dataclass
class TiledSoftmax:
    """Softmax cross-entropy over the rows of the base-2 logits `scale * left @ right.T`.

    Attributes:
        left: Normalized anchors, (M, D).
        right: Normalized candidates, (N, D). If it is `left`, the diagonal is excluded.
        scale: log2(e) / temperature.
        positives: The anchors' positives.
        symmetric: Whether the columns are anchors too, so that each exponential serves its row and
            its column. If `left is right`, only tiles on and above the diagonal are then computed.
        shift_per_row: Whether to shift each row by its maximum, which excludes `symmetric`.
            Otherwise all rows share one shift, and `SharedShiftError` is raised if that fails.
    """

    left: Tensor
    right: Tensor
    scale: float
    positives: Positives
    _: KW_ONLY
    symmetric: bool
    shift_per_row: bool

    def __post_init__(self) -> None:
        self.upper_triangle_only = self.symmetric and self.left is self.right
        self.column_anchor_offset = 0 if self.upper_triangle_only else self.left.shape[0]
        self.shift: Tensor | float = 0.0

    def compute_outputs(
        self, weights: Tensor | None, needs_grad_left: bool, needs_grad_right: bool
    ) -> SoftmaxOutputs:
        """Compute each anchor's loss, and the requested gradients of their weighted sum."""
        row_count, column_count = self.left.shape[0], self.right.shape[0]
        cache_size = max(
            _TILE_CACHE_BYTES // self.left.itemsize,
            _TILE_CACHE_INPUT_RATIO * (self.left.numel() + self.right.numel()),
        )
        row_slices, column_slices = self._split_matrix(cache_size)
        # Without column anchors, a row block is completed while its tiles are still in CPU cache.
        row_blocks = [row_slices] if self.symmetric else [[row_slice] for row_slice in row_slices]

        grad_left = _GradientAccumulator(self.left, len(column_slices)) if needs_grad_left else None
        grad_right = _GradientAccumulator(self.right, len(row_slices)) if needs_grad_right else None
        needs_grad = needs_grad_left or needs_grad_right
        block_size = (row_count if self.symmetric else row_slices[0].stop) * column_count
        is_single_tile = len(row_slices) == len(column_slices) == 1
        cache_size = min(cache_size, block_size) if needs_grad and not is_single_tile else 0
        tile_cache = allocate_tensor((cache_size,), self.left.dtype, self.left.device)

        block_losses = []
        for row_block in row_blocks:
            tile_slices = [
                (row_slice, column_slice)
                for row_slice in row_block
                for column_slice in column_slices
                if not self.upper_triangle_only or column_slice.start >= row_slice.start
            ]
            anchor_slice = row_block[0]
            if self.symmetric:
                anchor_slice = slice(0, self.column_anchor_offset + column_count)
            exp_sums, cached_tiles = self._compute_exp_sums(tile_slices, anchor_slice, tile_cache)
            block_weights = None if weights is None else weights[anchor_slice]
            terms = self.positives.compute_losses(anchor_slice, exp_sums, self.shift, block_weights)
            block_losses.append(terms.losses)
            if needs_grad:
                grad_tiles = self._iterate_grad_tiles(tile_slices, cached_tiles, terms)
                self._accumulate_gradients(grad_tiles, grad_left, grad_right)
        return SoftmaxOutputs(
            block_losses[0] if len(block_losses) == 1 else torch.cat(block_losses),
            grad_left.total if grad_left else None,
            grad_right.total if grad_right else None,
        )

    def _split_matrix(self, cache_size: int) -> tuple[list[slice], list[slice]]:
        """Return the row slices and the column slices of the tiles."""
        (row_count, feature_dim), column_count = self.left.shape, self.right.shape[0]
        if self.symmetric or self.left is self.right:
            return split_range(row_count, TILE_SIZE), split_range(column_count, TILE_SIZE)
        if column_count < TILE_SIZE:
            max_rows = TILE_SIZE * max(1, TILE_SIZE // max(column_count, feature_dim))
        else:
            max_rows = min(TILE_SIZE, max(TILE_SIZE // 4, cache_size // column_count // 32 * 32))
        row_slices = split_range(row_count, max_rows)
        # Tiles with few rows get more columns, as each tile costs a dozen Python calls.
        max_columns = TILE_SIZE * max(1, TILE_SIZE // row_slices[0].stop)
        return row_slices, split_range(column_count, max_columns)

    def _compute_exp_sums(
        self, tile_slices: _TileSlices, anchor_slice: slice, tile_cache: Tensor
    ) -> tuple[Tensor, list[Tensor | None]]:
        """Return each anchor's sum of exponentials, and each exponentiated tile that is cached."""
        self.shift = self._select_shift(tile_slices)
        dtype = get_accumulation_dtype(self.left.dtype)
        exp_sums = self.left.new_zeros(anchor_slice.stop - anchor_slice.start, dtype=dtype)
        cached_tiles: list[Tensor | None] = []
        cache_offset = 0
        for row_slice, column_slice in tile_slices:
            is_on_diagonal = self.upper_triangle_only and row_slice == column_slice
            column_anchors = None if is_on_diagonal else self._get_column_anchors(column_slice)
            logits = self._compute_logits(row_slice, column_slice)
            self.positives.gather_positives(logits, row_slice, column_slice, column_anchors)
            cache_slot = None
            if cache_offset + logits.numel() <= tile_cache.shape[0] and len(tile_slices) > 1:
                cache_slot = tile_cache[cache_offset : cache_offset + logits.numel()]
                cache_slot = cache_slot.view_as(logits)
                cache_offset += logits.numel()
            exp_logits = self._exponentiate_logits(logits, row_slice, column_slice, cache_slot)
            is_last_tile = (row_slice, column_slice) == tile_slices[-1]
            cached_tiles.append(exp_logits if is_last_tile else cache_slot)
            (exp_sums[row_slice] if self.symmetric else exp_sums).add_(exp_logits.sum(1))
            if column_anchors is not None:
                exp_sums[column_anchors].add_(exp_logits.sum(0))
        may_overflow = not self.shift_per_row and self.scale > _MAX_SAFE_LOGIT
        if may_overflow and not is_in_safe_range(exp_sums, _MAX_SAFE_EXP_SUM):
            raise SharedShiftError
        return exp_sums, cached_tiles

    def _iterate_grad_tiles(
        self, tile_slices: _TileSlices, cached_tiles: list[Tensor | None], terms: AnchorTerms
    ) -> Iterator[tuple[slice, slice, Tensor]]:
        """Yield the tiles of the logits' gradient, the most recently computed first."""
        exp_scales, positive_grads = terms.exp_scales.to(self.left.dtype), terms.positive_grads
        tiles = list(zip(tile_slices, cached_tiles, strict=True))
        for (row_slice, column_slice), tile in reversed(tiles):
            if tile is None:
                logits = self._compute_logits(row_slice, column_slice)
                tile = self._exponentiate_logits(logits, row_slice, column_slice, None)
            if (column_anchors := self._get_column_anchors(column_slice)) is None:
                tile.mul_(exp_scales[:, None])
                row_grads, column_grads = positive_grads, None
            else:
                tile.mul_(exp_scales[row_slice, None] + exp_scales[column_anchors])
                row_grads, column_grads = positive_grads[row_slice], positive_grads[column_anchors]
            self.positives.scatter_positive_grads(
                tile, row_slice, column_slice, row_grads, column_grads
            )
            yield row_slice, column_slice, tile

    def _accumulate_gradients(
        self,
        grad_tiles: Iterator[tuple[slice, slice, Tensor]],
        grad_left: _GradientAccumulator | None,
        grad_right: _GradientAccumulator | None,
    ) -> None:
        for row_slice, column_slice, tile in grad_tiles:
            if grad_left:
                grad_left.add_term(row_slice, matmul_tile(tile, self.right[column_slice]))
            grad_columns = grad_right
            if self.upper_triangle_only:
                grad_columns = grad_left if row_slice != column_slice else None
            if grad_columns:
                grad_columns.add_term(column_slice, matmul_tile(tile.T, self.left[row_slice]))

    def _select_shift(self, tile_slices: _TileSlices) -> Tensor | float:
        """Return the value that is subtracted from the logits before exponentiation."""
        if self.shift_per_row:
            row_max = torch.stack([self._compute_row_max(*tile) for tile in tile_slices]).amax(0)
            return row_max.clamp_min(-self.scale).to(get_accumulation_dtype(row_max.dtype))
        if self.scale <= _MAX_SAFE_LOGIT:
            return 0.0
        row_slice, column_slice = tile_slices[0]
        sample = slice(row_slice.start, min(row_slice.stop, row_slice.start + _SHIFT_SAMPLE_ROWS))
        median = float(self._compute_row_max(sample, column_slice).median().nan_to_num(0, 0, 0))
        return float(round(median)) if abs(median) > _MAX_SAFE_LOGIT / 2 else 0.0

    def _compute_row_max(self, row_slice: slice, column_slice: slice) -> Tensor:
        """Return each row's maximum over the logits that are included in its sum."""
        logits = self._compute_logits(row_slice, column_slice)
        self.positives.mask_positives(logits, row_slice, column_slice)
        self._mask_diagonal(logits, row_slice, column_slice)
        return logits.amax(1)

    def _compute_logits(self, row_slice: slice, column_slice: slice) -> Tensor:
        return matmul_tile(self.left[row_slice], self.right[column_slice].T, self.scale)

    def _exponentiate_logits(
        self, logits: Tensor, row_slice: slice, column_slice: slice, out: Tensor | None
    ) -> Tensor:
        self._mask_diagonal(logits, row_slice, column_slice)
        if isinstance(self.shift, Tensor):
            logits.sub_(self.shift[:, None])
        elif self.shift:
            logits.sub_(self.shift)
        return torch.exp2(logits, out=logits if out is None else out)

    def _mask_diagonal(self, logits: Tensor, row_slice: slice, column_slice: slice) -> None:
        if self.left is self.right and row_slice.start == column_slice.start:
            logits.diagonal().fill_(-math.inf)

    def _get_column_anchors(self, column_slice: slice) -> slice | None:
        """Return the anchor indices of `column_slice`, or `None` if columns are not anchors."""
        if not self.symmetric:
            return None
        offset = self.column_anchor_offset
        return slice(offset + column_slice.start, offset + column_slice.stop)
