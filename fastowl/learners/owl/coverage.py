"""Greedy selection of the points that best cover the rest (facility location)."""

import torch
from torch import Tensor


def select_covering_rows(
    similarities: Tensor, covered: Tensor, weights: Tensor, count: int
) -> Tensor:
    """Greedily choose `count` distinct candidates that raise the points' best similarity most.

    Args:
        similarities: (C, N) between each candidate and each point, with C at least `count`.
        covered: (N,) each point's best similarity so far.
        weights: (N,) each point's importance.
        count: The number of candidates to choose.

    Returns:
        (count,) candidate indices, in order of choice.
    """
    selected_indices = covered.new_empty(count, dtype=torch.int64)
    penalties, excess = similarities.new_zeros(len(similarities)), torch.empty_like(similarities)
    for step in range(count):
        gains = torch.sub(similarities, covered, out=excess).clamp_min_(0) @ weights
        best = (gains + penalties).argmax(0, keepdim=True)
        selected_indices[step : step + 1] = best
        penalties.index_fill_(0, best, -torch.inf)
        covered = covered.maximum(similarities.index_select(0, best)[0])
    return selected_indices
