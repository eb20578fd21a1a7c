"""Low-rank factors of each class's own scatter."""

from functools import cache

import torch
from torch import Tensor

from fastowl.learners.owl.observations import Observations
from fastowl.stats.linalg import invert_cholesky_factor, to_float64
from fastowl.stats.moments import ClassMoments

FACTOR_RANK = 32
_MAX_SAMPLES_PER_CLASS = 512
_POWER_ITERATIONS = 2
_BATCH_ROWS = 4096
_GRAM_RIDGE = 1e-10


def compute_factors(
    observations: Observations,
    mask: Tensor,
    class_indices: Tensor,
    prior_factors: Tensor,
    prior_moments: ClassMoments,
) -> Tensor:
    """Factorize the scatter of some classes' observations together with earlier samples.

    Args:
        observations: The source of the samples.
        mask: (M,) the observations to use.
        class_indices: (C,) the classes to factorize, each with at least one such observation.
        prior_factors: (K, R, D) factors of the earlier samples of every class.
        prior_moments: The moments of those samples.

    Returns:
        (C, R, D) factors F, where F[c].T @ F[c] approximates the scatter of class c.
    """
    selected = (mask & torch.isin(observations.targets, class_indices)).nonzero()[:, 0]
    selected = selected[observations.targets[selected].argsort(stable=True)]
    sorted_targets = observations.targets[selected]
    starts = torch.searchsorted(sorted_targets, class_indices)
    counts = torch.searchsorted(sorted_targets, class_indices, right=True) - starts
    sample_counts, order = counts.clamp_max(_MAX_SAMPLES_PER_CLASS).sort(descending=True)

    _, rank, feature_dim = prior_factors.shape
    factors = prior_factors.new_empty(len(class_indices), rank, feature_dim)
    lengths, start = sample_counts.tolist(), 0
    while start < len(lengths):
        # Classes of similar size share a zero-padded batch.
        span = slice(start, start + max(1, _BATCH_ROWS // (lengths[start] + rank)))
        batch, sizes = order[span], sample_counts[span, None]
        positions = torch.arange(lengths[start], device=batch.device)
        members = selected[starts[batch, None] + positions.minimum(sizes - 1)]
        is_valid = (positions < sizes)[:, :, None].float()
        offsets = observations.compute_features(members.flatten()).view(*members.shape, -1)
        means = is_valid.mT @ offsets / sizes[:, :, None]
        offsets.sub_(means).mul_(is_valid * (counts[batch, None] / sizes).sqrt()[:, :, None])

        classes = class_indices[batch]
        prior_counts = prior_moments.counts[classes]
        weights = counts[batch] * prior_counts / (counts[batch] + prior_counts)
        steps = (means - prior_moments.means[classes, None]) * weights.sqrt()[:, None, None]
        factors[batch] = compress_rows(torch.cat([prior_factors[classes], steps, offsets], 1))
        start = span.stop
    return factors


def compress_rows(rows: Tensor) -> Tensor:
    """Project (B, L, D) `rows` on their leading R-dimensional left singular subspace.

    This is subspace iteration from fixed random directions, so the order of the rows has no effect.
    """
    basis = _orthonormalize_basis(_create_probes(rows.shape[2], rows.device) @ rows.mT)
    for _ in range(_POWER_ITERATIONS):
        basis = _orthonormalize_basis((basis @ rows) @ rows.mT)
    return basis @ rows


@cache
def _create_probes(feature_dim: int, device: torch.device) -> Tensor:
    shape = min(FACTOR_RANK, feature_dim), feature_dim
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)


def _orthonormalize_basis(rows: Tensor) -> Tensor:
    """Apply batched Cholesky QR to (B, R, L) `rows`. The ridge shrinks dependent rows to zero."""
    precise_rows = to_float64(rows)
    gram = precise_rows @ precise_rows.mT
    diagonal = gram.diagonal(dim1=1, dim2=2)
    diagonal += _GRAM_RIDGE * diagonal.amax(1, keepdim=True) + 1e-100
    return (invert_cholesky_factor(gram) @ precise_rows).to(rows)
