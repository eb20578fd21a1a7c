"""The evidence that a candidate cluster is a class of its own."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastowl.learners.owl.config import DiscoveryConfig
from fastowl.learners.owl.history import compute_size_likelihood
from fastowl.learners.owl.mixture import Mixture
from fastowl_kernels import matmul

# Smaller searches count as this size, as a test that is more lenient still would accept noise.
_MIN_POINT_COUNT = 64
# The smallest class that the weights were fitted on. Extrapolating would veto every cluster.
_MIN_RIVAL_COUNT = 3
_MIN_SIZE_SAMPLE = 5
_MIN_LOG_SIZE_SPREAD = 0.2
_MAX_SIZE_ANOMALY = 2.5
_CONDUCTANCE_OFFSET = 0.05
_OTHER_CLASSES_OFFSET = 0.5


class PointEvidence(NamedTuple):
    """Each of N points' (N, k) nearest `neighbors`, and its (N,) p-value."""

    neighbors: Tensor
    p_values: Tensor


class ClusterEvidence(NamedTuple):
    """(C,) measurements of each candidate, which `KnownClassTest` and `SiblingTest` describe.

    `rivals` holds each one's most correlated known class or larger candidate, as an index among
    the candidates; it is negative for a known class.
    """

    rivals: Tensor
    is_rival_known: Tensor
    log_conductance: Tensor
    p_value: Tensor
    log_size: Tensor
    log_point_count: Tensor
    share: Tensor
    inverse_rival_count: Tensor
    size_anomaly: Tensor
    size_likelihood: Tensor
    coherence: Tensor
    correlation: Tensor


def measure_clusters(
    mixture: Mixture, points: PointEvidence, earlier_sizes: Tensor
) -> ClusterEvidence:
    """Measure every candidate of `mixture`, given the (H,) sizes of earlier new classes."""
    known_count, weights = mixture.known_count, mixture.candidate_weights.contiguous()
    sizes = mixture.sizes[known_count:].clamp_min(1e-3)
    size_ranks = sizes.argsort(stable=True).argsort()
    is_eligible = F.pad(size_ranks > size_ranks[:, None], (known_count, 0), value=True)
    directions = mixture.means * mixture.signals.rsqrt()[:, None]
    correlations = matmul(directions[known_count:], directions.T).masked_fill_(
        ~is_eligible, -torch.inf
    )
    correlation, rivals = correlations.max(1)
    has_rival = correlation.isfinite()
    conductance = _compute_conductance(weights, sizes, points.neighbors, mixture.config)
    cosines = (mixture.cosines[:, mixture.shortlist_size :] * weights).sum(0) / sizes
    return ClusterEvidence(
        rivals=(rivals - known_count).masked_fill(~has_rival, -1),
        is_rival_known=rivals < known_count,
        log_conductance=(conductance.clamp_min(0) + _CONDUCTANCE_OFFSET).log(),
        p_value=points.p_values @ weights / sizes,
        log_size=sizes.log(),
        log_point_count=torch.full_like(sizes, math.log(max(len(weights), _MIN_POINT_COUNT))),
        share=sizes / (sizes + mixture.sizes[rivals]),
        inverse_rival_count=1
        / F.pad(mixture.known.counts, (0, len(sizes)))[rivals].clamp_min(_MIN_RIVAL_COUNT),
        size_anomaly=_compute_size_anomaly(mixture, rivals, earlier_sizes) * has_rival,
        # A cluster may still grow, and a rare class must be found after common ones.
        size_likelihood=compute_size_likelihood(sizes, earlier_sizes).clamp_min(0),
        coherence=cosines / mixture.typical_cosine.maximum(mixture.known.member_cosine),
        correlation=(1 + mixture.sharpness * (correlation - 1)).clamp(0, 1.1),
    )


def compute_class_logits(
    evidence: ClusterEvidence, earlier_class_count: int, config: DiscoveryConfig
) -> Tensor:
    """Return the (C,) log-odds that each candidate is a class, and not a part of its rival."""
    known_test = config.known_class_test
    known_logits, sibling_logits = (
        test.intercept
        + sum(
            weight * getattr(evidence, name)
            for name, weight in test._asdict().items()
            if name in evidence._fields
        )
        for test in (known_test, config.sibling_test)
    )
    logits = torch.where(evidence.is_rival_known, known_logits, sibling_logits)
    probabilities = logits.sigmoid()
    other_classes = (probabilities.sum() - probabilities).clamp_min(0) + _OTHER_CLASSES_OFFSET
    all_classes = other_classes + min(earlier_class_count, config.max_earlier_classes)
    logits += torch.where(
        evidence.is_rival_known,
        known_test.log_other_classes * all_classes.log(),
        config.sibling_test.log_other_classes * other_classes.log(),
    )
    excess = (evidence.correlation - config.max_correlation).clamp_min(0)
    shortfall = (config.min_coherence - evidence.coherence).clamp_min(0)
    return (
        logits
        + config.excess_correlation_weight * excess
        + config.missing_coherence_weight * shortfall
    )


def _compute_conductance(
    weights: Tensor, sizes: Tensor, neighbors: Tensor, config: DiscoveryConfig
) -> Tensor:
    """Return the (C,) fraction of the members' nearest neighbors that lie outside each cluster."""
    # (k, C): how many members have their j-th neighbor inside.
    inside = torch.stack(
        [(weights.index_select(0, column) * weights).sum(0) for column in neighbors.T]
    )
    counts = (sizes / config.members_per_neighbor).clamp(config.min_neighbors, config.max_neighbors)
    is_counted = (counts - torch.arange(len(inside), device=sizes.device)[:, None]).clamp(0, 1)
    return 1 - (inside * is_counted).sum(0) / (is_counted.sum(0) * sizes)


def _compute_size_anomaly(mixture: Mixture, rivals: Tensor, earlier_sizes: Tensor) -> Tensor:
    """Return (C,) log-likelihood ratios of the sizes if separate and if merged with `rivals`.

    Log sizes follow a Laplace distribution fitted to the known classes, or to the candidates and
    `earlier_sizes`.
    """
    known_count = mixture.known_count
    log_sizes = mixture.sizes[known_count:].log1p()
    # Weighting by size keeps the many small, spurious candidates from setting the norm.
    reference = torch.cat([log_sizes, earlier_sizes.log1p()])
    fractions = reference.softmax(0)
    center = reference @ fractions
    merged = (mixture.sizes[known_count:] + mixture.sizes[rivals]).log1p()
    ratios = (
        (merged - center).abs()
        - (log_sizes - center).abs()
        - (mixture.sizes[rivals].log1p() - center).abs()
    )
    ratios /= (reference - center).abs() @ fractions + _MIN_LOG_SIZE_SPREAD

    known_ratios = torch.zeros_like(ratios)
    if known_count >= _MIN_SIZE_SAMPLE:
        sizes = mixture.current_sizes
        center = sizes[:known_count].log1p().median()
        merged = (sizes[known_count:] + sizes[rivals]).log1p()
        known_ratios = (merged - center).abs() - (sizes[rivals].log1p() - center).abs()
        known_ratios /= (sizes[:known_count].log1p() - center).abs().mean() + _MIN_LOG_SIZE_SPREAD
    return torch.where(rivals < known_count, known_ratios, ratios).clamp(
        -_MAX_SIZE_ANOMALY, _MAX_SIZE_ANOMALY
    )
