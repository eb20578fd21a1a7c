"""Predictions from Owl's statistics: ranked classes and a standardized familiarity."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastowl.learners.owl.classifier import SHORTLIST_SIZE, GaussianClassifier
from fastowl.learners.owl.detector import SubspaceDetector
from fastowl.stats.calibration import Calibration
from fastowl.stats.moments import ClassMoments

# The class index of a component that `Owl.ignore` has removed from the classes.
IGNORED = -1
# The upper bound on the familiarity of a sample of an ignored component, below any threshold.
_IGNORED_FAMILIARITY = -100.0
_MEMBER_SCORE = 1.0


class RankedClasses(NamedTuple):
    """(N, k) classes and probabilities, best first; (N,) familiarity and ignored-sample mask."""

    class_indices: Tensor
    probabilities: Tensor
    familiarity: Tensor
    is_ignored: Tensor


class Predictor:
    """The classifier and the detector of one model, on one device.

    Args:
        moments: Of K non-empty components.
        factors: (K, R, D) factors of each component's scatter.
        class_indices: (K,) each component's class index, or `IGNORED`.
        detector: Scores features, or their leading coordinates.
        calibration: The distribution of the detector's scores for known classes.
    """

    def __init__(
        self,
        moments: ClassMoments,
        factors: Tensor,
        class_indices: Tensor,
        detector: SubspaceDetector,
        calibration: Calibration,
    ) -> None:
        self.moments, self.class_indices = moments, class_indices
        self.detector, self.calibration = detector, calibration
        self.classifier = GaussianClassifier(moments, factors)
        self.visible = (class_indices != IGNORED).nonzero()[:, 0]
        self.ignored = (class_indices == IGNORED).nonzero()[:, 0]

    def classify(self, features: Tensor, top_k: int) -> RankedClasses:
        """Classify (N, D) L2-normalized `features`.

        Classes past the shortlist follow in order of cosine, with probability 0.
        """
        classifier, whitened = self.classifier, self.moments.whitening(features)
        projections, nearest = classifier.find_nearest_classes(
            whitened, max(top_k, SHORTLIST_SIZE), self.visible
        )
        candidates = projections[:, :SHORTLIST_SIZE], nearest[:, :SHORTLIST_SIZE]
        visible_count = candidates[1].shape[1]
        if len(self.ignored):
            ignored = classifier.find_nearest_classes(whitened, 1, self.ignored)
            candidates = (
                torch.cat([candidates[0], ignored[0]], 1),
                torch.cat([candidates[1], ignored[1]], 1),
            )
        logits = classifier.compute_logits(whitened, *candidates)
        probabilities = F.pad(
            logits[:, :visible_count].softmax(1), (0, nearest.shape[1] - visible_count)
        )
        probabilities, order = probabilities.sort(dim=1, descending=True, stable=True)

        if self.detector.moments is not self.moments:
            whitened = self.detector.whiten_features(features)
        scores = self.detector.score_samples(whitened, self.visible)
        familiarity = self.calibration.standardize_scores(scores, _MEMBER_SCORE)
        is_ignored = logits.argmax(1) >= visible_count
        familiarity = torch.where(
            is_ignored, familiarity.clamp_max(0) + _IGNORED_FAMILIARITY, familiarity
        )
        class_indices = self.class_indices[nearest.gather(1, order[:, :top_k])]
        return RankedClasses(class_indices, probabilities[:, :top_k], familiarity, is_ignored)


def compute_familiarity_threshold(calibration: Calibration, false_positive_rate: float) -> float:
    """Return the familiarity below which `false_positive_rate` of known-class samples fall."""
    z_scores = calibration.standardize_scores(calibration.scores, _MEMBER_SCORE)
    threshold = Calibration(z_scores, calibration.weights).compute_threshold(false_positive_rate)
    return max(threshold, _IGNORED_FAMILIARITY / 2) if false_positive_rate else threshold
