"""Owl's fitted model, which is a function of the sample store and of the folded samples."""

from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from typing import cast

import torch
from torch import Tensor

from fastowl.learners.owl.detector import LeaveOneOutScores, SubspaceDetector
from fastowl.learners.owl.folded import FoldedSummary
from fastowl.learners.owl.observations import Observations
from fastowl.learners.owl.predictor import IGNORED, Predictor
from fastowl.learners.owl.store import SampleStore
from fastowl.stats.calibration import Calibration
from fastowl.stats.moments import ClassMoments


@dataclass(frozen=True)
class OwlModel:
    """K components, each of which is a class or an ignored cluster.

    Attributes:
        observations: The sample store, whose targets are component indices, and its partition.
        stored_moments: Of the stored observations that are not pending.
        folded: The samples that were evicted from the store.
        moments: Of both together.
        factors: (K, R, D) scatter factors of both together.
        class_indices: (K,) each component's class index, increasing, or `IGNORED`.
        calibration: Leave-one-out detector scores of the classes' samples.
        detector_dim: The number of leading coordinates that the detector reads.
    """

    observations: Observations
    stored_moments: ClassMoments
    folded: FoldedSummary
    moments: ClassMoments
    factors: Tensor
    class_indices: Tensor
    calibration: Calibration
    detector_dim: int

    @staticmethod
    def create_empty(feature_dim: int, detector_dim: int, device: torch.device) -> "OwlModel":
        """Create a model without components, for features of `feature_dim` coordinates."""
        folded = FoldedSummary.create_empty(0, feature_dim, device)
        store = SampleStore.create_empty(feature_dim, device)
        return OwlModel(
            observations=Observations(store, torch.zeros((), device=device)),
            stored_moments=folded.moments,
            folded=folded,
            moments=folded.moments,
            factors=folded.factors,
            class_indices=store.targets,
            calibration=Calibration(store.parent_distances, store.parent_distances),
            detector_dim=detector_dim,
        )

    @property
    def store(self) -> SampleStore:
        """The sample store."""
        return self.observations.store

    @property
    def component_count(self) -> int:
        """The number of classes and ignored clusters."""
        return len(self.class_indices)

    @cached_property
    def class_components(self) -> Tensor:
        """The component index of each class."""
        return (self.class_indices != IGNORED).nonzero()[:, 0]

    @cached_property
    def detector(self) -> SubspaceDetector:
        """The out-of-distribution detector of all components."""
        return SubspaceDetector(self.moments.truncate_features(self.detector_dim))

    def create_predictor(self, device: torch.device) -> Predictor:
        """Build the classifier and the detector on `device`, without moving the store."""
        moments = move_to_device(self.moments, device)
        detector = self.detector
        if moments is not self.moments:
            detector = SubspaceDetector(moments.truncate_features(self.detector_dim))
        calibration = move_to_device(self.calibration, device)
        return Predictor(
            moments, self.factors.to(device), self.class_indices.to(device), detector, calibration
        )

    def compute_p_values(self, features: Tensor) -> Tensor:
        """Return the (N,) p-values of new (N, D) `features` for belonging to a component."""
        if not self.component_count:
            return features.new_zeros(len(features))
        scores = self.detector.score_samples(self.detector.whiten_features(features))
        return self.calibration.compute_p_values(scores)


def score_held_out(
    detector: SubspaceDetector, observations: Observations, selected: Tensor
) -> LeaveOneOutScores:
    """Score one sample of each `selected` observation as if that observation had not been given."""
    whitened = detector.whiten_features(observations.compute_features(selected))
    # The mean of several samples is less noisy than the single samples that `predict` sees.
    is_group = observations.sizes[selected] > 1
    rows = observations.representatives[selected[is_group]]
    queries = whitened.clone()
    queries[is_group] = detector.whiten_features(observations.store.embeddings[rows].float())
    return detector.score_leave_one_out(queries, whitened, observations.targets[selected])


def move_to_device[T](value: T, device: torch.device) -> T:
    """Move a tensor, or the tensors in nested dataclasses. An unchanged object is not copied."""
    if isinstance(value, Tensor):
        return cast(T, value.to(device))
    if not is_dataclass(value) or isinstance(value, type):
        return value
    current = {field.name: getattr(value, field.name) for field in fields(value)}
    moved = {name: move_to_device(item, device) for name, item in current.items()}
    return value if all(moved[name] is current[name] for name in moved) else replace(value, **moved)
