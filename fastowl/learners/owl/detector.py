"""Owl's out-of-distribution score, and its exact leave-one-out value for training samples."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastowl.stats.linalg import invert_cholesky_factor, to_float64
from fastowl.stats.moments import ClassMoments, debias_squared_norms
from fastowl_kernels import matmul, matmul_topk

# The weight of a feature's energy outside the span of the class means. It is mostly nuisance
# variation, whereas energy inside the span that the best class does not explain suggests a mixture.
_RESIDUAL_WEIGHT = 0.05
# That weight rises to 1 as the signal-to-noise ratio falls through this range, because noise then
# dominates the energy inside the span too.
_SPAN_SIGNAL_TO_NOISE = (0.35, 0.8)
# Bounds what that can add to a score, so that a feature far from the whole span stays unknown.
_MAX_SPAN_GAIN = 1.5
# Shrinks a class's squared norm toward the typical one. A small class whose norm is underestimated
# would otherwise expect low cosines, and accept many unknown samples.
_SIGNAL_PRIOR_COUNT = 8.0
# A small class's scores vary more. Raising them by this over its size equalizes false positives.
_SMALL_CLASS_BOOST = 0.18
# These corrections fade out for classes whose means are this much longer than the noise, in squared
# norm. They would swamp the small differences between the scores of such compact classes.
_MAX_SIGNAL_TO_NOISE = 1.5
_GRAM_RIDGE = 1e-5
# Bounds the leave-one-out correction of a sample that is alone in its direction.
_MIN_LEVERAGE_COMPLEMENT = 1e-3


class LeaveOneOutScores(NamedTuple):
    """(N, K) class scores and cosines under a model fitted without each row's observation."""

    scores: Tensor
    cosines: Tensor


class SubspaceDetector:
    """Scores a feature by its projection on each whitened class mean, near 1 for a member.

    The projection is divided by its expected value for that class, which does not depend on the
    class's sample count, and by a norm of the feature that emphasizes the span of the means.

    Args:
        moments: Of K non-empty classes. Features may have more coordinates than these.
    """

    def __init__(self, moments: ClassMoments) -> None:
        self.moments, means = moments, moments.whitened_means
        class_count, self.feature_dim = means.shape
        self.squared_norms = means.square().sum(1)
        signals = debias_squared_norms(self.squared_norms, self.feature_dim / moments.counts)
        reliabilities = moments.counts / (moments.counts + _SIGNAL_PRIOR_COUNT)
        self.typical_signal = (signals.log() @ reliabilities / reliabilities.sum()).exp()
        low, high = _SPAN_SIGNAL_TO_NOISE
        emphasis = ((self.typical_signal / self.feature_dim - low) / (high - low)).clamp(0, 1)
        self.residual_weight = _RESIDUAL_WEIGHT**emphasis
        span_dim = min(class_count, self.feature_dim)
        self.weighted_noise = span_dim + self.residual_weight * (self.feature_dim - span_dim)
        self.scale = ((signals + self.weighted_noise) / (signals + self.feature_dim)).sqrt().mean()
        self.weights = means * self._compute_gains(self.squared_norms, moments.counts)[:, None]
        self.basis = self.inverse_factor = None
        if class_count < self.feature_dim:
            precise_means = to_float64(means)
            gram = precise_means @ precise_means.T
            gram.diagonal().mul_(1 + _GRAM_RIDGE).add_(1e-12)
            self.inverse_factor = invert_cholesky_factor(gram).to(means)
            self.basis = matmul(self.inverse_factor, means)

    def whiten_features(self, features: Tensor) -> Tensor:
        """Whiten the coordinates of (N, D) `features` that the detector reads."""
        return self.moments.whitening(features[:, : self.feature_dim])

    def score_samples(self, whitened: Tensor, class_indices: Tensor | None = None) -> Tensor:
        """Return the (N,) best score among `class_indices`, or among all classes."""
        weights = self.weights if class_indices is None else self.weights[class_indices]
        energies = torch.linalg.vector_norm(whitened, dim=1).square()
        residuals = torch.zeros_like(energies)
        if self.basis is not None:
            residuals = energies - matmul(whitened, self.basis.T).square().sum(1)
        projections = matmul_topk(whitened, weights, 1)[0][:, 0]
        return projections * self._compute_inverse_norms(energies, residuals)

    def score_leave_one_out(
        self, queries: Tensor, observations: Tensor, targets: Tensor
    ) -> LeaveOneOutScores:
        """Score each query under the moments without one observation.

        Removing an observation moves its class mean, the center and the scatter along its
        residual, so all three have closed forms (Sherman-Morrison for the scatter).

        Args:
            queries: (N, D) whitened features to score.
            observations: (N, D) whitened features that `moments` include.
            targets: (N,) their classes, each of which has at least 2 observations.
        """
        means, counts = self.moments.whitened_means, self.moments.counts
        residuals = observations - means[targets]
        step_sizes = (1 / (counts[targets] - 1))[:, None]
        is_target = F.one_hot(targets, len(counts))
        # Relative to the new center, mean k moves by -shifts[:, k] * residuals.
        shifts = step_sizes * (is_target - 1 / (len(counts) + 1))
        queries = queries + step_sizes / (len(counts) + 1) * residuals
        residual_energies = residuals.square().sum(1, keepdim=True)
        query_residual = (queries * residuals).sum(1, keepdim=True)
        query_energies = queries.square().sum(1, keepdim=True)
        residual_means, query_means = matmul(residuals, means.T), matmul(queries, means.T)

        # The new inner product is <u, v> + boosts * <u, residual> * <v, residual>.
        downdates = (1 + step_sizes) * self.moments.leverage_scale
        boosts = downdates / (1 - downdates * residual_energies).clamp_min(_MIN_LEVERAGE_COMPLEMENT)
        residual_shifted = residual_means - shifts * residual_energies
        projections = query_means + query_residual * (boosts * residual_shifted - shifts)
        squared_norms = self.squared_norms - shifts * (residual_means + residual_shifted)
        squared_norms = (squared_norms + boosts * residual_shifted.square()).clamp_min(1e-12)
        energies = query_energies + boosts * query_residual.square()

        outside_energies = torch.zeros_like(energies)
        if self.inverse_factor is not None:
            # The new span is a hyperplane within the old span extended by the residual.
            residual_inside, query_inside, normal = (
                matmul(products, self.inverse_factor.T)
                for products in (residual_means, query_means, shifts)
            )
            height = (
                (residual_energies - _dot_rows(residual_inside, residual_inside))
                .clamp_min(1e-6)
                .sqrt()
            )
            query_height = (query_residual - _dot_rows(query_inside, residual_inside)) / height
            # The hyperplane's normal is `height * normal` inside the old span and `tilt` outside.
            tilt = 1 - _dot_rows(normal, residual_inside)
            query_normal = height * _dot_rows(normal, query_inside) + tilt * query_height
            normal_energies = (
                height.square() * (_dot_rows(normal, normal) - downdates) + tilt.square()
            )
            outside_energies = query_energies - _dot_rows(query_inside, query_inside)
            outside_energies += query_normal.square() / normal_energies.clamp_min(1e-12)
            outside_energies -= query_height.square()

        gains = self._compute_gains(squared_norms, counts - is_target)
        scores = projections * gains * self._compute_inverse_norms(energies, outside_energies)
        cosines = projections * (squared_norms * energies.clamp_min(1e-12)).rsqrt()
        return LeaveOneOutScores(scores, cosines)

    def _compute_gains(self, squared_norms: Tensor, counts: Tensor) -> Tensor:
        """Return the factors that bring the scores of each class's own samples near 1."""
        signals = debias_squared_norms(squared_norms, self.feature_dim / counts)
        noisiness = self._compute_noisiness(signals)
        prior_counts = _SIGNAL_PRIOR_COUNT * noisiness
        shrunk = signals + prior_counts / (prior_counts + counts) * (self.typical_signal - signals)
        energies = shrunk + self.weighted_noise
        # A class with a short mean keeps the common scale, which detects more unknown samples.
        surplus = (self.scale.square() * (shrunk + self.feature_dim) - energies).clamp_min(0)
        energies = energies + self._compute_noisiness(self.typical_signal) * surplus
        boosts = 1 + _SMALL_CLASS_BOOST * noisiness / counts
        return boosts * (energies / (shrunk * signals)).sqrt() / self.scale

    def _compute_noisiness(self, signals: Tensor) -> Tensor:
        return (_MAX_SIGNAL_TO_NOISE * self.feature_dim / signals).clamp_max(1).square()

    def _compute_inverse_norms(self, energies: Tensor, outside_energies: Tensor) -> Tensor:
        outside_energies = outside_energies.clamp_min(0).minimum(energies)
        weighted = energies - (1 - self.residual_weight) * outside_energies
        weighted = (weighted / self.scale.square()).maximum(energies / _MAX_SPAN_GAIN**2)
        return weighted.clamp_min(1e-12).rsqrt()


def _dot_rows(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(1, keepdim=True)
