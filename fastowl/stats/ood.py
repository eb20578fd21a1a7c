"""Out-of-distribution detection, calibrated by cross-validation on known classes only."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastowl.stats.calibration import Calibration
from fastowl.stats.class_statistics import compute_class_sums, sample_within_class_ranks
from fastowl.stats.whitening import WhiteningTransform, fit_whitening
from fastowl_kernels import matmul, matmul_topk

_FOLD_COUNT = 5
# A session is subsampled to about `_MAX_SAMPLES`, but to no fewer than the per-class minimum.
_MAX_SAMPLES = 2**14
_MIN_SAMPLES_PER_CLASS = 64
_MAX_CALIBRATION_SCORES_PER_CLASS = 256
# Pseudo-count that shrinks a class's mean projection toward that of its session.
_MEAN_PRIOR_COUNT = 3.0
# Pseudo-count that shrinks a session's variance toward that of earlier sessions.
_VARIANCE_PRIOR_COUNT = 20
_MIN_RELATIVE_STD = 1e-3
_EPSILON = 1e-6
_PER_CLASS_FIELDS = ("sums", "counts", "projection_means", "projection_relative_stds")


class _Fold(NamedTuple):
    """The held-out samples of one fold, and the class means of the other folds."""

    mask: Tensor
    directions: Tensor
    class_means: Tensor


@dataclass(frozen=True)
class OODDetector:
    """Scores a sample by its standardized projection on the best-matching class mean.

    Unlike a cosine, the projection has the same expectation for a mean of five samples as for a
    mean of hundreds. It is computed under the first session's whitening, which never changes, so
    the calibration scores of earlier sessions remain valid.

    Attributes:
        center: (D,) center of the whitening transform.
        matrix: (D, D) matrix of the whitening transform.
        sums: (K, D) sum of each class's L2-normalized features.
        counts: (K,) number of those features.
        projection_means: (K,) mean projection of each class's held-out samples.
        projection_relative_stds: (K,) its standard deviation, as a fraction of the mean.
        calibration_scores: (M,) scores of samples that were held out of their class.
        calibration_targets: (M,) class indices of those samples.
        sample_keys: (S,) identifies each pair of a hash and a class that `fit` has received.
    """

    center: Tensor
    matrix: Tensor
    sums: Tensor
    counts: Tensor
    projection_means: Tensor
    projection_relative_stds: Tensor
    calibration_scores: Tensor
    calibration_targets: Tensor
    sample_keys: Tensor

    @staticmethod
    def fit(
        previous: "OODDetector | None",
        features: Tensor,
        targets: Tensor,
        class_count: int,
        hashes: Tensor | None = None,
    ) -> "OODDetector":
        """Return a detector that also covers the samples of a new session.

        Args:
            previous: The detector of the earlier sessions, if any. It is not modified.
            features: (N, D) features of known or new classes.
            targets: (N,) class indices below `class_count`.
            class_count: The number of classes after this session.
            hashes: (N,) int64 content hashes. A sample that its class already has is skipped, as it
                is part of the class mean and so cannot be held out.
        """
        initial = previous._resize_classes(class_count, features.device) if previous else None
        keys = initial.sample_keys if initial else targets[:0]
        if hashes is not None:
            new_keys = hashes.to(targets) + targets
            is_new = ~torch.isin(new_keys, keys)
            keys = torch.cat([keys, new_keys[is_new]])
            features, targets = features[is_new], targets[is_new]
        if initial and not len(targets):
            return initial
        ranks = _sample_ranks(targets)
        sample_mask = ranks < max(_MIN_SAMPLES_PER_CLASS, _MAX_SAMPLES // len(targets.unique()))
        features, targets = F.normalize(features[sample_mask], dim=1), targets[sample_mask]
        detector = _accumulate_features(initial, features, targets, class_count)
        detector = replace(detector, sample_keys=keys)

        # The only sample of a class cannot be held out.
        validation_mask = detector.counts[targets] > 1
        fold_indices = (ranks[sample_mask] + targets) % _FOLD_COUNT
        masks = (validation_mask & (fold_indices == index) for index in range(_FOLD_COUNT))
        folds = [detector._hold_out(initial, features, targets, m) for m in masks if m.any()]
        projections = features.new_zeros(len(features))
        for fold in folds:
            projections[fold.mask] = (fold.directions * fold.class_means[targets[fold.mask]]).sum(1)

        detector, true_class_scores = detector._calibrate_projections(
            projections[validation_mask], targets[validation_mask]
        )
        scores = torch.zeros_like(projections).masked_scatter_(validation_mask, true_class_scores)
        for fold in folds if class_count > 1 else ():
            other_class_scores = detector._score_other_classes(fold, targets[fold.mask])
            scores[fold.mask] = torch.maximum(scores[fold.mask], other_class_scores)
        return detector._add_calibration_scores(scores[validation_mask], targets[validation_mask])

    def score_samples(self, features: Tensor) -> Tensor:
        """Return the score (N,) of `features` (N, D); about N(0, 1) for known classes."""
        detector = self._move_to_device(features.device)
        directions = detector._compute_directions(F.normalize(features, dim=1))
        return detector._find_top_scores(directions, detector._class_means, 1)[0][:, 0]

    def compute_cosines(self, features: Tensor) -> Tensor:
        """Return the cosines (N, K) of `features` (N, D) to the class means, after whitening."""
        detector = self._move_to_device(features.device)
        directions = detector._compute_directions(F.normalize(features, dim=1))
        return matmul(directions, F.normalize(detector._class_means, dim=1).T)

    def compute_threshold(self, false_positive_rate: float) -> float:
        """Compute the score below which a sample is flagged as unknown.

        Args:
            false_positive_rate: Target fraction of known-class samples to flag, in [0, 1).

        Returns:
            The class-balanced quantile of the calibration scores. It is `-inf` if the rate is 0
            or there are fewer than 5 scores.
        """
        calibration = Calibration.from_scores(self.calibration_scores, self.calibration_targets)
        return calibration.compute_threshold(false_positive_rate)

    @cached_property
    def _class_means(self) -> Tensor:
        """(K, D) whitened class means, or zeros for an empty class."""
        whiten = WhiteningTransform(self.center, self.matrix)
        return whiten(self.sums / self.counts.clamp_min(1)[:, None]) * (self.counts > 0)[:, None]

    def _compute_directions(self, normalized_features: Tensor) -> Tensor:
        return F.normalize(WhiteningTransform(self.center, self.matrix)(normalized_features), dim=1)

    def _find_top_scores(
        self, directions: Tensor, class_means: Tensor, k: int
    ) -> tuple[Tensor, Tensor]:
        """Return each sample's `k` best scores and their classes, from one affine product."""
        projection_means = self.projection_means.clamp_min(_EPSILON)[:, None]
        relative_stds = self.projection_relative_stds.clamp_min(_EPSILON)[:, None]
        weights = F.pad(class_means / projection_means, (0, 1), value=-1) / relative_stds
        return matmul_topk(F.pad(directions, (0, 1), value=1), weights, k)

    def _hold_out(
        self, initial: "OODDetector | None", features: Tensor, targets: Tensor, mask: Tensor
    ) -> _Fold:
        """Repeat this detector's update of `initial` without the samples in `mask`."""
        refitted = _accumulate_features(initial, features[~mask], targets[~mask], len(self.counts))
        # In the first session each fold has its own whitening, whose scale has to be corrected.
        rewhitened = replace(self, center=refitted.center, matrix=refitted.matrix)
        scale = self._class_means.norm() / rewhitened._class_means.norm().clamp_min(1e-12)
        directions = refitted._compute_directions(features[mask])
        return _Fold(mask, directions, refitted._class_means * scale)

    def _score_other_classes(self, fold: _Fold, targets: Tensor) -> Tensor:
        """Return each held-out sample's best score among the classes other than its own."""
        scores, class_indices = self._find_top_scores(fold.directions, fold.class_means, 2)
        return scores.gather(1, (class_indices[:, :1] == targets[:, None]).long())[:, 0]

    def _add_calibration_scores(self, scores: Tensor, targets: Tensor) -> "OODDetector":
        scores = torch.cat([self.calibration_scores, scores])
        targets = torch.cat([self.calibration_targets, targets])
        mask = _sample_ranks(targets) < _MAX_CALIBRATION_SCORES_PER_CLASS
        return replace(self, calibration_scores=scores[mask], calibration_targets=targets[mask])

    def _calibrate_projections(
        self, projections: Tensor, targets: Tensor
    ) -> tuple["OODDetector", Tensor]:
        """Update the projection statistics from held-out `projections`, and standardize those."""
        class_count = len(self.counts)
        sums, counts = (
            x[:, 0] for x in compute_class_sums(projections[:, None], targets, class_count)
        )
        previous_counts = torch.bincount(self.calibration_targets, minlength=class_count)
        priors = self._compute_prior_means(sums, counts, previous_counts > 0)
        sums = sums + priors * (previous_counts + _MEAN_PRIOR_COUNT)
        weights = counts + previous_counts + _MEAN_PRIOR_COUNT
        # Through the class mean, a sample also contributes to the other projections of its class.
        leverage = 1 + (counts[targets] - 1) / (self.counts[targets] - 1)
        leave_one_out = (sums[targets] - leverage * projections) / (weights[targets] - leverage)
        errors = projections / leave_one_out.maximum(priors[targets] / 4) - 1

        relative_stds = self._estimate_relative_stds(errors, counts, previous_counts)
        calibrated = replace(
            self,
            projection_means=(sums / weights).maximum(priors / 4),
            projection_relative_stds=relative_stds,
        )
        return calibrated, errors / relative_stds[targets]

    def _compute_prior_means(self, sums: Tensor, counts: Tensor, is_calibrated: Tensor) -> Tensor:
        """Return each class's previous mean projection, or else the mean over classes."""
        if counts.any():
            pooled_mean = (sums / counts)[counts > 0].mean()
        elif is_calibrated.any():
            pooled_mean = self.projection_means[is_calibrated].mean()
        else:
            pooled_mean = self._class_means.norm(dim=1).mean()
        return torch.where(is_calibrated, self.projection_means, pooled_mean.clamp_min(_EPSILON))

    def _estimate_relative_stds(
        self, errors: Tensor, counts: Tensor, previous_counts: Tensor
    ) -> Tensor:
        """Blend each class's previous variance with the pooled variance of relative `errors`."""
        is_calibrated = previous_counts > 0
        variance = errors.square().mean() if len(errors) else errors.new_ones(())
        if is_calibrated.any():
            previous_variance = self.projection_relative_stds[is_calibrated].square().mean()
            session_weight = len(errors) / (len(errors) + _VARIANCE_PRIOR_COUNT)
            variance = previous_variance.lerp(variance, session_weight)
        weights = torch.where(is_calibrated, counts / (counts + previous_counts), 1)
        variances = self.projection_relative_stds.square().lerp(variance, weights)
        return variances.sqrt().clamp_min(_MIN_RELATIVE_STD)

    def _move_to_device(self, device: torch.device) -> "OODDetector":
        if self.sums.device == device:
            return self
        return self._resize_classes(len(self.counts), device)

    def _resize_classes(self, class_count: int, device: torch.device) -> "OODDetector":
        """Move to `device`, and append empty classes up to `class_count`."""
        tensors = {field.name: getattr(self, field.name).to(device) for field in fields(self)}
        for name in _PER_CLASS_FIELDS:
            tensor = tensors[name]
            padding = tensor.new_zeros(class_count - len(tensor), *tensor.shape[1:])
            tensors[name] = torch.cat([tensor, padding])
        return OODDetector(**tensors)


def _sample_ranks(targets: Tensor) -> Tensor:
    return sample_within_class_ranks(targets, torch.Generator().manual_seed(0))


def _accumulate_features(
    initial: OODDetector | None, features: Tensor, targets: Tensor, class_count: int
) -> OODDetector:
    """Add L2-normalized `features` to the class sums; the first session also fits the whitening."""
    sums, counts = compute_class_sums(features, targets, class_count)
    if initial:
        return replace(initial, sums=initial.sums + sums, counts=initial.counts + counts[:, 0])
    whitening = fit_whitening(features, targets, class_count)
    return OODDetector(
        center=whitening.center,
        matrix=whitening.matrix,
        sums=sums,
        counts=counts[:, 0],
        projection_means=sums.new_zeros(class_count),
        projection_relative_stds=sums.new_zeros(class_count),
        calibration_scores=sums.new_zeros(0),
        calibration_targets=targets.new_zeros(0),
        sample_keys=targets.new_zeros(0),
    )
