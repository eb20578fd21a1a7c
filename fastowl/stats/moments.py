"""Class means and the pooled within-class scatter, with closed-form updates."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from fastowl.stats.class_statistics import compute_class_sums
from fastowl.stats.whitening import (
    WhiteningTransform,
    compute_shrinkage,
    compute_whitening_matrix,
    compute_within_class_scatter,
)
from fastowl_kernels import matmul

# The lower bound on the total within-class variance of L2-normalized features.
_MIN_TOTAL_VARIANCE = 1e-4
# Removing the sampling noise from a squared norm leaves at least this fraction of it.
_MIN_SIGNAL_FRACTION = 0.3


@dataclass(frozen=True)
class ClassMoments:
    """Sufficient statistics of K Gaussians that share one covariance.

    Attributes:
        means: (K, D), zero for an empty class.
        counts: (K,) int64.
        scatter: (D, D) sum of outer products of the samples' offsets from their class means.
        degrees_of_freedom: Scalar int64 divisor that turns `scatter` into a covariance.
    """

    means: Tensor
    counts: Tensor
    scatter: Tensor
    degrees_of_freedom: Tensor

    @staticmethod
    def from_samples(features: Tensor, targets: Tensor, class_count: int) -> "ClassMoments":
        """Compute the moments of (N, D) `features` with (N,) `targets` below `class_count`."""
        sums, counts = compute_class_sums(features, targets, class_count)
        means = sums / counts.clamp_min(1)
        scatter = compute_within_class_scatter(features, targets, means)
        return ClassMoments(means, counts[:, 0], scatter, len(features) - (counts > 0).sum())

    def __len__(self) -> int:
        return len(self.counts)

    def add_moments(self, other: "ClassMoments") -> "ClassMoments":
        """Return the moments of the union of both sets of samples (Chan's update)."""
        if not other.counts.any():
            return self
        counts = self.counts + other.counts
        fractions = (other.counts / counts.clamp_min(1))[:, None]
        steps = (other.means - self.means) * (self.counts[:, None] * fractions).sqrt()
        is_shared = (self.counts > 0) & (other.counts > 0)
        steps = steps[is_shared]
        return ClassMoments(
            self.means.lerp(other.means, fractions),
            counts,
            self.scatter + other.scatter + matmul(steps.T, steps),
            self.degrees_of_freedom + other.degrees_of_freedom + is_shared.sum(),
        )

    def subtract_moments(self, other: "ClassMoments") -> "ClassMoments":
        """Return the moments without the samples of `other`, which must be among these."""
        counts = self.counts - other.counts
        ratios = (other.counts / counts.clamp_min(1))[:, None]
        differences = self.means - other.means
        is_shared = (counts > 0) & (other.counts > 0)
        steps = (differences * (self.counts[:, None] * ratios).sqrt())[is_shared]
        degrees_of_freedom = self.degrees_of_freedom - other.degrees_of_freedom - is_shared.sum()
        scatter = self.scatter - other.scatter - matmul(steps.T, steps)
        return ClassMoments(
            (self.means + ratios * differences) * (counts > 0)[:, None],
            counts,
            scatter * (degrees_of_freedom > 0),
            degrees_of_freedom,
        )

    def merge_classes(self, destinations: Tensor) -> "ClassMoments":
        """Move the samples of each class k to class `destinations[k]`."""
        counts = torch.zeros_like(self.counts).index_add_(0, destinations, self.counts)
        fractions = self.counts / counts[destinations].clamp_min(1)
        means = compute_class_sums(self.means * fractions[:, None], destinations, len(self))[0]
        steps = (self.means - means[destinations]) * self.counts[:, None].sqrt()
        merge_count = (self.counts > 0).sum() - (counts > 0).sum()
        scatter = self.scatter + matmul(steps.T, steps)
        return ClassMoments(means, counts, scatter, self.degrees_of_freedom + merge_count)

    def select_classes(self, mask: Tensor) -> "ClassMoments":
        """Keep the classes where (K,) `mask` is true. The others' part of `scatter` stays."""
        return replace(self, means=self.means[mask], counts=self.counts[mask])

    def pad_classes(self, class_count: int) -> "ClassMoments":
        """Append empty classes up to `class_count`."""
        padding = class_count - len(self)
        means, counts = F.pad(self.means, (0, 0, 0, padding)), F.pad(self.counts, (0, padding))
        return replace(self, means=means, counts=counts)

    def truncate_features(self, feature_dim: int) -> "ClassMoments":
        """Return the moments of the first `feature_dim` coordinates."""
        if feature_dim == len(self.scatter):
            return self
        scatter = self.scatter[:feature_dim, :feature_dim].contiguous()
        return replace(self, means=self.means[:, :feature_dim], scatter=scatter)

    @cached_property
    def whitening(self) -> WhiteningTransform:
        """The transform after which the mean within-class variance per coordinate is 1."""
        # Dividing by K + 1 keeps every class mean away from the center, also for K = 1.
        center = self.means.sum(0) / (len(self) + 1)
        matrix, variance = self._unscaled_whitening
        return WhiteningTransform(center, matrix * variance.rsqrt())

    @cached_property
    def whitened_means(self) -> Tensor:
        """(K, D) `means` after `whitening`."""
        return self.whitening(self.means)

    @cached_property
    def leverage_scale(self) -> Tensor:
        """The reciprocal of the regularized `scatter`, a multiple of I after `whitening`."""
        feature_dim = len(self.scatter)
        shrinkage = compute_shrinkage(feature_dim, self.degrees_of_freedom)
        variance = self._unscaled_whitening[1]
        scale = (1 - shrinkage) * feature_dim * variance / self.scatter.trace().clamp_min(1e-12)
        return scale.clamp_max(1)

    @cached_property
    def _unscaled_whitening(self) -> tuple[Tensor, Tensor]:
        matrix = compute_whitening_matrix(self.scatter, self.degrees_of_freedom)
        total = (matmul(self.scatter, matrix) * matrix).mean(0).sum()
        variance = total / self.degrees_of_freedom.clamp_min(1)
        return matrix, variance.clamp_min(_MIN_TOTAL_VARIANCE / len(matrix))


def debias_squared_norms(squared_norms: Tensor, sampling_variances: Tensor) -> Tensor:
    """Estimate the squared norms of true means from those of sample means."""
    unbiased = squared_norms - sampling_variances
    return unbiased.maximum(_MIN_SIGNAL_FRACTION * squared_norms).clamp_min(1e-12)
