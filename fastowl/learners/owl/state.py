"""Everything that an Owl has learned."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from fastowl.backbones.last_block import LastBlock
from fastowl.learners import checkpoint
from fastowl.learners.base import Classification, LearnerState
from fastowl.learners.class_registry import ClassRegistry
from fastowl.learners.owl import finetuning
from fastowl.learners.owl.model import OwlModel, move_to_device
from fastowl.learners.owl.predictor import IGNORED, Predictor, compute_familiarity_threshold
from fastowl.learners.owl.serialization import encode_model
from fastowl.stats.ood import OODDetector
from fastowl.utils.typing import StateDict


@dataclass(frozen=True)
class OwlState(LearnerState):
    """The classes of an Owl, and what it knows about them.

    Attributes:
        model: The samples and statistics. Its class indices are those of `class_registry`.
        finetuned_block: The adapted last block, if there is one.
        migrated_detector: The detector of a format 1 file. It decides what is unknown until the
            model first changes, so that the file keeps its answers.
    """

    model: OwlModel
    finetuned_block: LastBlock | None
    migrated_detector: OODDetector | None = None

    def state_dict(self) -> StateDict:
        detector = (
            checkpoint.encode_detector(self.migrated_detector) if self.migrated_detector else {}
        )
        return (
            encode_model(self.model) | finetuning.get_block_state(self.finetuned_block) | detector
        )

    def classify(self, features: Tensor, top_k: int = 1) -> Classification:
        ranked = self.get_predictor(features.device).classify(features, top_k)
        result = Classification(ranked.class_indices, ranked.probabilities, ranked.familiarity)
        if self.migrated_detector is None:
            return result
        detector_features = features[:, : self.model.detector_dim]
        return result._replace(familiarity=self.migrated_detector.score_samples(detector_features))

    def compute_threshold(self, false_positive_rate: float) -> float:
        if self.migrated_detector:
            return self.migrated_detector.compute_threshold(false_positive_rate)
        return compute_familiarity_threshold(self.model.calibration, false_positive_rate)

    def get_predictor(self, device: torch.device) -> Predictor:
        """Return the model's predictor, which is built once per device."""
        if device not in self._predictors:
            self._predictors[device] = self.model.create_predictor(device)
        return self._predictors[device]

    def get_model(self, device: torch.device) -> OwlModel:
        """Return `model` on `device`."""
        return move_to_device(self.model, device)

    def replace_model(
        self, model: OwlModel, class_registry: ClassRegistry | None = None
    ) -> "OwlState":
        """Adopt a result of `refit_model`, and delete the classes that it no longer has.

        `class_registry`, by default the current one, has every class that `model` may refer to.
        """
        registry = self.class_registry if class_registry is None else class_registry
        is_class = model.class_indices != IGNORED
        registry = registry.select_classes(model.class_indices[is_class].tolist())
        class_indices = (is_class.cumsum(0) - 1).masked_fill(~is_class, IGNORED)
        return OwlState(registry, replace(model, class_indices=class_indices), self.finetuned_block)

    @cached_property
    def _predictors(self) -> dict[torch.device, Predictor]:
        return {}
