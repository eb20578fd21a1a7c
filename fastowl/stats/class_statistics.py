"""Per-class sums, means and ranks. `targets` (N,) are class indices below `class_count`."""

import torch
from torch import Tensor


def compute_class_sums(
    features: Tensor, targets: Tensor, class_count: int
) -> tuple[Tensor, Tensor]:
    """Return the sum (K, D) and the number (K, 1) of each class's `features` (N, D)."""
    sums = features.new_zeros(class_count, features.shape[1]).index_add_(0, targets, features)
    return sums, torch.bincount(targets, minlength=class_count)[:, None]


def compute_class_means(features: Tensor, targets: Tensor, class_count: int) -> Tensor:
    """Return the mean (K, D) of each class's `features` (N, D), or zeros for an empty class."""
    sums, counts = compute_class_sums(features, targets, class_count)
    return sums / counts.clamp_min(1)


def sample_within_class_ranks(targets: Tensor, generator: torch.Generator) -> Tensor:
    """Return each sample's 0-based rank (N,) in a random permutation of its class."""
    permutation = torch.randperm(len(targets), generator=generator).to(targets.device)
    return compute_within_class_ranks(targets, permutation)


def compute_within_class_ranks(targets: Tensor, order: Tensor | None = None) -> Tensor:
    """Return each sample's 0-based rank (N,) in its class, by index or by an `order`."""
    positions = torch.arange(len(targets), device=targets.device)
    order = positions if order is None else order
    sorted_targets, within_order = targets[order].sort(stable=True)
    ranks = positions - torch.searchsorted(sorted_targets, sorted_targets)
    return torch.empty_like(positions).scatter_(0, order[within_order], ranks)
