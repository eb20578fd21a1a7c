"""FineFMPL's fitted state, and its ensemble of levels and pathways (section 3.4)."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastowl.learners import checkpoint
from fastowl.learners.base import CalibratedState, Classification
from fastowl.learners.finefmpl.pathways import (
    LEVEL_HEAD_KEYS,
    LevelHead,
    PromptEncoder,
    compute_text_logits,
    compute_visual_logits,
)
from fastowl.learners.finefmpl.probe import PROBE_KEYS, Probe
from fastowl.utils.typing import StateDict

# The indices of the level dimension: the global level, then the object level.
GLOBAL_LEVEL = 0
LEVEL_COUNT = 2

PROBE_PREFIX = "probe"
LEVEL_PREFIXES = ("levels.0", "levels.1")
CLASSIFIER_KEYS = {
    "feature_sums": "sums",
    "token_ids": "ids",
    "text_prototypes": "text",
    "ensemble_weights": "weights",
}


class _PathwayWeights(NamedTuple):
    text: float
    visual: float


@dataclass(frozen=True, kw_only=True)
class PrototypeClassifier:
    """Visual and text prototypes at both levels.

    Attributes:
        level_heads: The trainable layers of each level.
        feature_sums: (K, 2, E) sums of L2-normalized features, parallel to the visual prototypes.
        token_ids: (K, context length) tokens of each class's prompt.
        text_prototypes: (K, 2, E) text features of the prompts.
        ensemble_weights: (2, 2) weights of each level's text and visual pathway.
    """

    level_heads: list[LevelHead]
    feature_sums: Tensor
    token_ids: Tensor
    text_prototypes: Tensor
    ensemble_weights: Tensor

    def compute_pathway_logits(
        self, features: Tensor, text_prototypes: Tensor, visual_prototypes: Tensor
    ) -> Iterator[tuple[float, Tensor]]:
        """Yield the weight and logits (B, K) of each enabled pathway, for `features` (B, 2, E)."""
        for level, weights in enumerate(self._pathway_weights):
            level_features = features[:, level]
            if weights.text:
                yield weights.text, compute_text_logits(level_features, text_prototypes[:, level])
            if weights.visual:
                adapted = self.level_heads[level].adapt_features(level_features)
                yield weights.visual, compute_visual_logits(adapted, visual_prototypes[:, level])

    def compute_visual_prototypes(self) -> Tensor:
        """Return the prototypes (K, 2, E) after the visual pathway's adapter."""
        heads = enumerate(self.level_heads)
        return torch.stack([head.adapt_features(self.feature_sums[:, i]) for i, head in heads], 1)

    def compute_text_prototypes(
        self,
        prompt_encoder: PromptEncoder,
        class_indices: Tensor,
        dropout_generator: torch.Generator | None,
    ) -> Tensor:
        """Return `text_prototypes`, recomputed for `class_indices` at the levels that use text."""
        levels = [level for level, weights in enumerate(self._pathway_weights) if weights.text]
        if not levels:
            return self.text_prototypes
        prototypes = F.normalize(self.feature_sums, dim=2)
        context_tokens = [
            self.level_heads[i].compute_context_tokens(prototypes, i, dropout_generator)[
                class_indices
            ]
            for i in levels
        ]
        text = self.text_prototypes.clone()
        text[class_indices[:, None], levels] = prompt_encoder(torch.stack(context_tokens, dim=1))
        return text

    def compute_probabilities(self, features: Tensor) -> Tensor:
        """Return the weighted mean (B, K) of the pathways' softmaxes, for `features` (B, 2, E)."""
        visual_prototypes = self.compute_visual_prototypes()
        pathways = self.compute_pathway_logits(features, self.text_prototypes, visual_prototypes)
        weighted = torch.stack([weight * logits.softmax(1) for weight, logits in pathways])
        return weighted.sum(0) / self.ensemble_weights.sum()

    @property
    def has_global_visual_pathway(self) -> bool:
        """Whether the ensemble includes the visual pathway of the global level."""
        return self._pathway_weights[GLOBAL_LEVEL].visual > 0

    @cached_property
    def _pathway_weights(self) -> list[_PathwayWeights]:
        return [_PathwayWeights(*row) for row in self.ensemble_weights.tolist()]


@dataclass(frozen=True)
class FineFMPLState(CalibratedState):
    """The probe, which computes features, and their classifier.

    Attributes:
        whitened_weight: The `FineFMPL` setting of that name.
    """

    probe: Probe
    classifier: PrototypeClassifier
    whitened_weight: float

    def state_dict(self) -> StateDict:
        tensors = super().state_dict() | checkpoint.encode_attributes(
            self.classifier, CLASSIFIER_KEYS
        )
        tensors |= checkpoint.get_module_state(self.probe, PROBE_KEYS, PROBE_PREFIX)
        for head, prefix in zip(self.classifier.level_heads, LEVEL_PREFIXES, strict=True):
            tensors |= checkpoint.get_module_state(head, LEVEL_HEAD_KEYS, prefix)
        return tensors

    def classify(self, features: Tensor, top_k: int = 1) -> Classification:
        features = features.unflatten(1, (LEVEL_COUNT, -1))
        probabilities = self.classifier.compute_probabilities(features).clamp_max(1)
        if self.whitened_weight and self.classifier.has_global_visual_pathway:
            cosines = self.ood_detector.compute_cosines(features[:, GLOBAL_LEVEL])
            probabilities = (probabilities.log() + self.whitened_weight * cosines).softmax(1)
        familiarity = self.ood_detector.score_samples(features[:, GLOBAL_LEVEL])
        return Classification.from_probabilities(probabilities, familiarity, top_k)
