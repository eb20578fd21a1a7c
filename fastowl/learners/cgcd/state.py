"""The fitted state of the CGCD learners."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fastowl import ops
from fastowl.learners import checkpoint
from fastowl.learners.base import CalibratedState, Classification
from fastowl.learners.cgcd.model import MODEL_KEYS, STUDENT_TEMPERATURE, CGCDModel
from fastowl.learners.cgcd.text_branch import TextBranch
from fastowl.utils.typing import StateDict

MODEL_PREFIX = "network"
STATISTICS_KEYS = {"class_means": "means", "feature_std": "radius"}


class CGCDFeatures(NamedTuple):
    """The `trained` model's features, which are classified, and the `pretrained` ones for OOD."""

    trained: Tensor
    pretrained: Tensor

    def pack_tensor(self) -> Tensor:
        """Concatenate into the one row per image that caches store."""
        return torch.cat([self.trained, self.pretrained], dim=1)

    @staticmethod
    def unpack_tensor(packed: Tensor, model: CGCDModel) -> "CGCDFeatures":
        """Invert `pack_tensor` for the features of `model`."""
        feature_dim = model.prototypes.shape[1]
        return CGCDFeatures(trained=packed[:, :feature_dim], pretrained=packed[:, feature_dim:])


@dataclass(frozen=True)
class CGCDState(CalibratedState):
    """The trained model, and statistics of its L2-normalized features.

    Attributes:
        model: The last block and the layers after it.
        text_branch: The source of text features, if the learner uses text.
        class_means: (K, D) mean feature of each class, in the session that added it.
        feature_std: Scalar; the labeled session's within-class standard deviation per dimension.
    """

    model: CGCDModel
    text_branch: TextBranch | None
    class_means: Tensor
    feature_std: Tensor

    def state_dict(self) -> StateDict:
        return {
            **super().state_dict(),
            **checkpoint.encode_attributes(self, STATISTICS_KEYS),
            **checkpoint.get_module_state(self.model, MODEL_KEYS, MODEL_PREFIX),
            **(self.text_branch.state_dict() if self.text_branch else {}),
        }

    def hash_weights(self) -> str:
        """Return a checksum of the weights that the features depend on."""
        text_hash = self.text_branch.hash_weights() if self.text_branch else ""
        return checkpoint.hash_module_state(self.model, MODEL_KEYS) + text_hash

    def classify(self, features: Tensor, top_k: int = 1) -> Classification:
        unpacked = CGCDFeatures.unpack_tensor(features, self.model)
        logits = ops.cosine_logits(unpacked.trained, self.model.prototypes, STUDENT_TEMPERATURE)
        familiarity = self.ood_detector.score_samples(unpacked.pretrained)
        return Classification.from_probabilities(logits.softmax(1), familiarity, top_k)
