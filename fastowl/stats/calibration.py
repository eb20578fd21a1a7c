"""Thresholds and p-values from the held-out scores of known-class samples."""

__lazy_modules__ = ["scipy.stats"]

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from scipy.stats import t as student_t
from torch import Tensor

MIN_CALIBRATION_SCORES = 5
_MIN_SCORE_STD = 1e-3
# Lowers the threshold, so that rounding error does not flag a sample whose score equals it.
_THRESHOLD_MARGIN = 1e-2
# The p-value of every score when calibration is impossible: neither known nor unknown.
_UNCALIBRATED_P_VALUE = 0.25


@dataclass(frozen=True)
class Calibration:
    """The empirical distribution of (N,) sorted `scores` with (N,) `weights` that sum to 1."""

    scores: Tensor
    weights: Tensor

    @staticmethod
    def from_scores(
        scores: Tensor, targets: Tensor, weights: Tensor | float = 1.0, pseudo_count: float = 0.0
    ) -> "Calibration":
        """Divide each score's weight by the number of scores of its class, plus `pseudo_count`."""
        sorted_scores, order = scores.sort()
        balanced = (weights / (torch.bincount(targets)[targets] + pseudo_count))[order]
        return Calibration(sorted_scores, balanced / balanced.sum())

    def standardize_scores(self, scores: Tensor, default_mean: float) -> Tensor:
        """Return z-scores, or `scores - default_mean` if there are too few calibration scores."""
        if len(self.scores) < MIN_CALIBRATION_SCORES:
            return scores - default_mean
        mean = self.weights @ self.scores
        std = (self.weights @ (self.scores - mean).square()).sqrt()
        return (scores - mean) / std.clamp_min(_MIN_SCORE_STD)

    def compute_threshold(self, false_positive_rate: float) -> float:
        """Compute the score below which a sample is flagged as unknown.

        Args:
            false_positive_rate: Target fraction of known-class samples to flag, in [0, 1).

        Returns:
            That quantile of the scores, which must have a standard deviation near 1. It is `-inf`
            if the rate is 0 or there are fewer than `MIN_CALIBRATION_SCORES` scores.
        """
        scores, score_count = self.scores.cpu(), len(self.scores)
        if not false_positive_rate or score_count < MIN_CALIBRATION_SCORES:
            return -math.inf
        # A new sample falls below the i-th of n scores with probability i / (n + 1).
        cdf = self.weights.cpu().double().cumsum(0) * score_count / (score_count + 1)
        if false_positive_rate < cdf[0]:
            # Below the lowest score, extrapolate with a Student's t prediction interval.
            std = float(scores.std()) * math.sqrt(1 + 1 / score_count)
            quantile = float(student_t.ppf(false_positive_rate, score_count - 1))
            return min(float(scores.mean()) + std * quantile, float(scores[0])) - _THRESHOLD_MARGIN
        return float(np.interp(false_positive_rate, cdf, scores)) - _THRESHOLD_MARGIN

    def compute_p_values(self, scores: Tensor) -> Tensor:
        """Return the (N,) probability that a known-class sample scores below each of `scores`."""
        score_count = len(self.scores)
        if score_count < MIN_CALIBRATION_SCORES:
            return torch.full_like(scores, _UNCALIBRATED_P_VALUE)
        cdf = F.pad(self.weights.cumsum(0), (1, 0))[torch.searchsorted(self.scores, scores)]
        return (cdf * score_count + 0.5) / (score_count + 1)
