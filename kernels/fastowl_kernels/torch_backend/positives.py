"""The part of a contrastive loss that depends on which entries of a tile are positives.

Logits are in base 2. `row_slice` and `column_slice` locate a tile in the similarity matrix, and
`tile_rows` and `tile_columns` index into the tile.
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_LN_2 = math.log(2)


class AnchorTerms(NamedTuple):
    """Per-anchor losses, and the coefficients of the gradient of the anchor's logits.

    That gradient is `exp_scales` times the exponentiated logit, plus `positive_grads` at positives.
    """

    losses: Tensor
    exp_scales: Tensor
    positive_grads: Tensor


class Positives(ABC):
    """The positives of all anchors, visited tile by tile."""

    @abstractmethod
    def mask_positives(self, tile: Tensor, row_slice: slice, column_slice: slice) -> None:
        """Set to -inf the positives in a tile of logits, if they are excluded from the row sums."""

    @abstractmethod
    def gather_positives(
        self, tile: Tensor, row_slice: slice, column_slice: slice, column_anchors: slice | None
    ) -> None:
        """Record and mask a tile's positive logits, also for its columns if they are anchors."""

    @abstractmethod
    def compute_losses(
        self, anchor_slice: slice, exp_sums: Tensor, shift: Tensor | float, weights: Tensor | None
    ) -> AnchorTerms:
        """Compute the terms of the anchors from their sums of `exp2(logits - shift)`."""

    @abstractmethod
    def scatter_positive_grads(
        self,
        tile: Tensor,
        row_slice: slice,
        column_slice: slice,
        row_grads: Tensor,
        column_grads: Tensor | None,
    ) -> None:
        """Add the `positive_grads` of its row and column anchors to a tile of gradients."""


class SinglePositive(Positives):
    """One positive per anchor.

    It is excluded from the row sum, so that a loss near 0 and its gradient keep their precision.
    """

    def __init__(self, positive_logits: Tensor) -> None:
        self.positive_logits = positive_logits

    def mask_positives(self, tile: Tensor, row_slice: slice, column_slice: slice) -> None:
        self.gather_positives(tile, row_slice, column_slice, None)

    def compute_losses(
        self, anchor_slice: slice, exp_sums: Tensor, shift: Tensor | float, weights: Tensor | None
    ) -> AnchorTerms:
        margins = (exp_sums.log2() + (shift - self.positive_logits[anchor_slice])).mul_(_LN_2)
        negative_mass = margins.sigmoid() if weights is None else margins.sigmoid() * weights
        exp_scales = negative_mass / exp_sums.clamp_min(torch.finfo(exp_sums.dtype).tiny)
        return AnchorTerms(F.softplus(margins, threshold=40), exp_scales, -negative_mass)


class DiagonalPositives(SinglePositive):
    """Row i and column i + offset are mutual positives, for the offset that is in range."""

    def __init__(self, positive_logits: Tensor, offsets: tuple[int, ...]) -> None:
        super().__init__(positive_logits)
        self.offsets = offsets

    def gather_positives(
        self, tile: Tensor, row_slice: slice, column_slice: slice, column_anchors: slice | None
    ) -> None:
        diagonals = self._find_diagonals(tile, row_slice, column_slice)
        for diagonal, tile_rows, tile_columns in diagonals:
            self.positive_logits[row_slice][tile_rows] = diagonal
            if column_anchors is not None:
                self.positive_logits[column_anchors][tile_columns] = diagonal
            diagonal.fill_(-math.inf)

    def scatter_positive_grads(
        self,
        tile: Tensor,
        row_slice: slice,
        column_slice: slice,
        row_grads: Tensor,
        column_grads: Tensor | None,
    ) -> None:
        diagonals = self._find_diagonals(tile, row_slice, column_slice)
        for diagonal, tile_rows, tile_columns in diagonals:
            grads = row_grads[tile_rows]
            diagonal.copy_(grads if column_grads is None else grads + column_grads[tile_columns])

    def _find_diagonals(
        self, tile: Tensor, row_slice: slice, column_slice: slice
    ) -> list[tuple[Tensor, slice, slice]]:
        diagonals = []
        for offset in self.offsets:
            tile_offset = row_slice.start + offset - column_slice.start
            if -tile.shape[0] < tile_offset < tile.shape[1]:
                diagonal = tile.diagonal(tile_offset)
                top, left, length = max(0, -tile_offset), max(0, tile_offset), diagonal.shape[0]
                diagonals.append((diagonal, slice(top, top + length), slice(left, left + length)))
        return diagonals


class TargetPositives(SinglePositive):
    """Row i's positive is column `targets[i]`. Columns are never anchors."""

    def __init__(self, positive_logits: Tensor, targets: Tensor, column_count: int) -> None:
        super().__init__(positive_logits)
        self.targets, self.column_count = targets[:, None], column_count

    def gather_positives(
        self, tile: Tensor, row_slice: slice, column_slice: slice, column_anchors: slice | None
    ) -> None:
        if tile.shape[1] == self.column_count:
            self.positive_logits[row_slice] = tile.gather(1, self.targets[row_slice])[:, 0]
            tile.scatter_(1, self.targets[row_slice], -math.inf)
        else:
            tile_rows, tile_columns = self._find_targets(row_slice, column_slice)
            logits = tile[tile_rows, tile_columns].to(self.positive_logits.dtype)
            self.positive_logits[row_slice][tile_rows] = logits
            tile[tile_rows, tile_columns] = -math.inf

    def scatter_positive_grads(
        self,
        tile: Tensor,
        row_slice: slice,
        column_slice: slice,
        row_grads: Tensor,
        column_grads: Tensor | None,
    ) -> None:
        if tile.shape[1] == self.column_count:
            tile.scatter_(1, self.targets[row_slice], row_grads.to(tile.dtype)[:, None])
        else:
            tile_rows, tile_columns = self._find_targets(row_slice, column_slice)
            tile[tile_rows, tile_columns] = row_grads[tile_rows].to(tile.dtype)

    def _find_targets(self, row_slice: slice, column_slice: slice) -> tuple[Tensor, Tensor]:
        targets = self.targets[row_slice, 0]
        row_mask = (targets >= column_slice.start) & (targets < column_slice.stop)
        tile_rows = row_mask.nonzero()[:, 0]
        return tile_rows, targets[tile_rows] - column_slice.start


class SameClassPositives(Positives):
    """All other rows of an anchor's class are its positives.

    If the rows are sorted by class, most tiles contain no positive and are skipped.
    """

    def __init__(self, positive_logit_sums: Tensor, labels: Tensor) -> None:
        _, class_indices, class_sizes = torch.unique(
            labels, return_inverse=True, return_counts=True
        )
        self.positive_logit_sums = positive_logit_sums
        self.class_indices = class_indices.int()
        self.positive_counts = (class_sizes - 1).to(positive_logit_sums.dtype)[class_indices]

    def mask_positives(self, tile: Tensor, row_slice: slice, column_slice: slice) -> None:
        """Leave `tile` unchanged: these positives are included in the row sums."""

    def gather_positives(
        self, tile: Tensor, row_slice: slice, column_slice: slice, column_anchors: slice | None
    ) -> None:
        if (region := self._find_positive_region(tile, row_slice, column_slice)) is not None:
            tile_rows, tile_columns, mask = region
            logits = mask.mul_(tile[tile_rows, tile_columns]).to(self.positive_logit_sums.dtype)
            self.positive_logit_sums[row_slice][tile_rows] += logits.sum(1)
            if column_anchors is not None:
                self.positive_logit_sums[column_anchors][tile_columns] += logits.sum(0)

    def compute_losses(
        self, anchor_slice: slice, exp_sums: Tensor, shift: Tensor | float, weights: Tensor | None
    ) -> AnchorTerms:
        positive_counts = self.positive_counts[anchor_slice]
        has_positive, positive_counts = positive_counts.clamp_max(1), positive_counts.clamp_min(1)
        exp_sums = exp_sums.clamp_min(torch.finfo(exp_sums.dtype).tiny)
        mean_logits = self.positive_logit_sums[anchor_slice] / positive_counts
        losses = (exp_sums.log2() + (shift - mean_logits)) * (has_positive * _LN_2)
        weights = has_positive if weights is None else has_positive * weights
        return AnchorTerms(losses, weights / exp_sums, -weights / positive_counts)

    def scatter_positive_grads(
        self,
        tile: Tensor,
        row_slice: slice,
        column_slice: slice,
        row_grads: Tensor,
        column_grads: Tensor | None,
    ) -> None:
        if (region := self._find_positive_region(tile, row_slice, column_slice)) is not None:
            tile_rows, tile_columns, mask = region
            grads = row_grads[tile_rows, None].to(tile.dtype)
            if column_grads is not None:
                grads = grads + column_grads[tile_columns].to(tile.dtype)
            tile[tile_rows, tile_columns].addcmul_(mask, grads)

    def _find_positive_region(
        self, tile: Tensor, row_slice: slice, column_slice: slice
    ) -> tuple[slice, slice, Tensor] | None:
        """Return the rectangle of `tile` that contains its positives, and their mask within it."""
        row_classes = self.class_indices[row_slice]
        column_classes = self.class_indices[column_slice]
        tile_rows = tile_columns = slice(None)
        if row_slice != column_slice:
            row_min, row_max = map(int, row_classes.aminmax())
            column_min, column_max = map(int, column_classes.aminmax())
            min_class, max_class = max(row_min, column_min), min(row_max, column_max)
            if min_class > max_class:
                return None
            tile_rows, tile_columns = (
                _get_bounding_slice((classes >= min_class) & (classes <= max_class))
                for classes in (row_classes, column_classes)
            )
        mask = row_classes[tile_rows][:, None] == column_classes[tile_columns]
        mask = mask.view(torch.uint8).to(tile.dtype)
        if row_slice == column_slice:
            mask.fill_diagonal_(0)
        return tile_rows, tile_columns, mask


def _get_bounding_slice(mask: Tensor) -> slice:
    indices = mask.nonzero()
    return slice(int(indices[0]), int(indices[-1]) + 1) if len(indices) else slice(0, 0)
