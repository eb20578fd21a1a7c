"""A mixture of known classes and candidate clusters, fitted by leave-one-out EM."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastowl.learners.owl.config import DiscoveryConfig
from fastowl.stats.moments import debias_squared_norms
from fastowl_kernels import matmul, matmul_topk, split_range

_SHORTLIST_SIZE = 4
# With more known classes, gathering each point's shortlist is faster than a product with all.
_MAX_DENSE_CLASSES = 256
_CHUNK_SIZE = 256
# Added to the sizes in the prior, so that a component can always gain its first point.
_PSEUDO_COUNT = 0.5
_MIN_OTHER_COUNT = 0.3
_MIN_TYPICAL_COSINE = 0.05
# Past this ratio of squared norms, angles matter relative to the noise and not to the mean.
_MAX_SIGNAL_TO_NOISE = 2.5
_MAX_SHARPNESS = 1e4
_MIN_DEVIATION = 0.01
_DEFAULT_MEMBER_COSINE = 0.4
# New samples are farther from their class mean than those that the whitening was fitted to.
_HELD_OUT_COSINE_FRACTION = 0.8
# Smaller weights are flushed to zero, as denormal numbers would slow the matrix products.
_MIN_WEIGHT = 1e-6


class KnownClasses(NamedTuple):
    """Whitened (K, D) `means`, and the (K, D) `sums` and (K,) `counts` of their fixed samples."""

    means: Tensor
    sums: Tensor
    counts: Tensor

    @property
    def member_cosine(self) -> Tensor:
        """The cosine that a new sample is expected to have to its class mean."""
        default = self.means.new_full((), _DEFAULT_MEMBER_COSINE)
        if not len(self.means):
            return default
        squared_norms = self.means.square().sum(1)
        cosine = (squared_norms / (squared_norms + self.means.shape[1])).sqrt().mean()
        # Classes of one sample each say nothing about the noise.
        return torch.where((self.counts > 1).any(), _HELD_OUT_COSINE_FRACTION * cosine, default)


class Mixture:
    """Soft assignments of N whitened points to K known classes and C candidate clusters.

    A point is scored by its cosine to each mean computed without it, so that no assignment confirms
    itself. It considers every candidate, but only its S nearest known classes. Probability that no
    component takes belongs to a background of outliers.

    Args:
        points: (N, D).
        known: The classes that the points may join.
        is_current: (N,) the points of the current batch, which have their own mixing proportions.
        config: The temperature and the priors.

    Attributes:
        weights: (N, S + C) responsibilities of the shortlisted classes, then of the candidates.
        cosines: (N, S + C) leave-one-out cosines.
        typical_cosine: Their mean under `weights`.
        sharpness: At least 1. Scales differences of cosines where classes are very compact.
        means: (K + C, D).
        sizes: (K + C,) each component's total responsibility.
        current_sizes: (K + C,) the part of that from the current batch.
        signals: (K + C,) the squared norms of `means`, without sampling noise.
    """

    def __init__(
        self, points: Tensor, known: KnownClasses, is_current: Tensor, config: DiscoveryConfig
    ) -> None:
        self.points, self.known, self.config = points, known, config
        self.known_count = len(known.counts)
        self.shortlist_size = min(_SHORTLIST_SIZE, self.known_count)
        self._is_current = is_current[:, None]
        self._energies = points.square().sum(1, keepdim=True).clamp_min(1e-12)
        self._shortlist = points.new_empty(len(points), 0, dtype=torch.int64)
        if self.known_count:
            self._shortlist = matmul_topk(points, F.normalize(known.means), self.shortlist_size)[1]
        sorted_classes, self._pair_order = self._shortlist.flatten().sort(stable=True)
        classes = torch.arange(self.known_count, device=points.device)
        self._class_offsets = torch.searchsorted(sorted_classes, classes)
        weights = points.new_zeros(self._shortlist.shape)
        weights[:, :1] = 1
        self._set_weights(weights)

    @property
    def candidate_weights(self) -> Tensor:
        """(N, C) the candidates' columns of `weights`."""
        return self.weights[:, self.shortlist_size :]

    @property
    def candidate_count(self) -> int:
        """C."""
        return self.weights.shape[1] - self.shortlist_size

    def run_em(self, iteration_count: int) -> None:
        """Alternate E-steps and M-steps."""
        for _ in range(iteration_count):
            self._set_weights(self._normalize_logits(self._compute_logits()))

    def add_candidates(self, assignments: Tensor, count: int) -> None:
        """Append `count` clusters, which take the points whose (N,) `assignments` are not -1."""
        one_hot = F.one_hot(assignments + 1, count + 1).to(self.weights)
        self._set_weights(torch.cat([self.weights * one_hot[:, :1], one_hot[:, 1:]], 1))

    def drop_candidates(self, is_dropped: Tensor) -> None:
        """Remove the clusters where (C,) `is_dropped` is true, and reassign all points."""
        is_kept = F.pad(~is_dropped, (self.shortlist_size, 0), value=True)
        self._set_weights(self._normalize_logits(self._compute_logits()[:, is_kept]))

    def compute_assignments(self) -> Tensor:
        """Return the (N,) component that has more than half of each point's weight, or -1.

        A point whose cosine is far below those of its component's other points also gets -1.
        """
        components = self._expand_components(
            torch.arange(len(self.sizes), device=self.sizes.device)
        )
        is_member = self.weights > 0.5
        # The mean of the better half of a component's cosines is robust to its outliers.
        is_better = self._center_cosines(self.weights) >= 0
        deviations = self._center_cosines(self.weights * is_better)
        spread = deviations[is_member].abs().median().nan_to_num(0).clamp_min(_MIN_DEVIATION)
        is_member &= deviations >= -self.config.max_deviations * spread
        return ((components + 1) * is_member).sum(1) - 1

    def _center_cosines(self, weights: Tensor) -> Tensor:
        """Subtract each component's mean cosine under (N, S + C) `weights`."""
        totals = self._sum_by_component(weights).clamp_min(_MIN_WEIGHT)
        return self.cosines - self._expand_components(
            self._sum_by_component(weights * self.cosines) / totals
        )

    def _set_weights(self, weights: Tensor) -> None:
        """Run the M-step, and score every point against the new means."""
        self.weights = weights
        self.sizes = self._sum_by_component(weights)
        self.current_sizes = self._sum_by_component(weights * self._is_current)
        counts = (self.sizes + F.pad(self.known.counts, (0, self.candidate_count))).clamp_min(1e-3)
        self.means = self._sum_points() / counts[:, None]
        squared_norms, products = self.means.square().sum(1), self._compute_products()

        # Without a point, a mean becomes (1 + steps) * mean - steps * point.
        other_counts = (self._expand_components(counts) - weights).clamp_min(_MIN_OTHER_COUNT)
        steps = weights / other_counts
        held_out_products = (1 + steps) * products - steps * self._energies
        held_out_norms = (1 + steps).square() * self._expand_components(squared_norms)
        held_out_norms -= steps * (2 * held_out_products + steps * self._energies)
        errors = (self._energies - 2 * held_out_products + held_out_norms) / (1 + 1 / other_counts)
        total_weight = weights.sum().clamp_min(_MIN_WEIGHT)
        noise = ((weights * errors).sum() / total_weight).clamp_min(0)
        self.signals = debias_squared_norms(squared_norms, noise / counts)
        signal = self.sizes @ self.signals / total_weight
        self.sharpness = (signal / (_MAX_SIGNAL_TO_NOISE * noise).clamp_min(1e-12)).clamp(
            1, _MAX_SHARPNESS
        )
        signals = debias_squared_norms(held_out_norms, noise / other_counts)
        self.cosines = (held_out_products * (self._energies * signals).rsqrt()).clamp_(-2, 2)
        self.typical_cosine = ((weights * self.cosines).sum() / total_weight).clamp_min(
            _MIN_TYPICAL_COSINE
        )

    def _compute_logits(self) -> Tensor:
        current, earlier = (
            self._expand_components(self._compute_prior_counts(sizes))
            for sizes in (self.current_sizes, self.sizes - self.current_sizes)
        )
        prior_counts = (torch.where(self._is_current, current, earlier) - self.weights).clamp_min(
            1e-4
        )
        mean_sizes = torch.where(
            self._is_current, self.current_sizes.mean(), (self.sizes - self.current_sizes).mean()
        )
        log_priors = (prior_counts / mean_sizes.clamp_min(1)).log()
        similarities = 1 + self.sharpness * (self.cosines / self.typical_cosine - 1)
        return (
            self.config.inverse_temperature * similarities + self.config.prior_weight * log_priors
        )

    def _compute_prior_counts(self, sizes: Tensor) -> Tensor:
        """Smooth (K + C,) `sizes`, so that a known class keeps a prior when it loses its points."""
        known_sizes, candidate_sizes = sizes.split([self.known_count, self.candidate_count])
        if self.known_count:
            floor = self.config.known_size_floor * known_sizes.median()
            known_sizes = known_sizes.maximum(floor)
        return torch.cat([known_sizes, candidate_sizes]) + _PSEUDO_COUNT

    def _normalize_logits(self, logits: Tensor) -> Tensor:
        background = self.config.inverse_temperature * self.config.background_cosine
        weights = F.pad(logits, (0, 1), value=background).softmax(1)[:, :-1]
        return weights.masked_fill(weights < _MIN_WEIGHT, 0)

    def _expand_components(self, values: Tensor) -> Tensor:
        """Arrange (K + C,) `values` like the columns of `weights`."""
        candidate_values = values[self.known_count :].expand(len(self.points), -1)
        return torch.cat([values[self._shortlist], candidate_values], 1)

    def _sum_by_component(self, values: Tensor) -> Tensor:
        """Sum (N, S + C) `values` into (K + C,) totals."""
        known_values = values[:, : self.shortlist_size].flatten()
        known_totals = torch.zeros_like(self.known.counts).index_add_(
            0, self._shortlist.flatten(), known_values
        )
        return torch.cat([known_totals, values[:, self.shortlist_size :].sum(0)])

    def _sum_points(self) -> Tensor:
        candidate_sums = matmul(self.candidate_weights.T.contiguous(), self.points)
        if not self.known_count:
            return candidate_sums
        known_sums = F.embedding_bag(
            self._pair_order // self.shortlist_size,
            self.points,
            self._class_offsets,
            mode="sum",
            per_sample_weights=self.weights[:, : self.shortlist_size].flatten()[self._pair_order],
        )
        return torch.cat([self.known.sums + known_sums, candidate_sums])

    def _compute_products(self) -> Tensor:
        """Return the (N, S + C) products of the points with the means."""
        products, split = torch.empty_like(self.weights), self.shortlist_size
        known_means, candidate_means = self.means.split([self.known_count, self.candidate_count])
        products[:, split:] = matmul(self.points, candidate_means.T)
        if self.known_count <= _MAX_DENSE_CLASSES or not self.points.is_cpu:
            products[:, :split] = matmul(self.points, known_means.T).gather(1, self._shortlist)
            return products
        for rows in split_range(len(products), _CHUNK_SIZE):
            means = F.embedding(self._shortlist[rows], known_means)
            products[rows, :split] = means.mul_(self.points[rows, None]).sum(2)
        return products
