"""Happy (Ma et al., 2024): Base-CGCD with group-wise entropy and hardness-aware feature replay."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastowl import ops
from fastowl.learners.cgcd.base_cgcd import BaseCGCD, compute_negative_entropy
from fastowl.learners.cgcd.model import STUDENT_TEMPERATURE
from fastowl.learners.cgcd.state import CGCDState
from fastowl.training.config import Schedule
from fastowl.utils.validation import NonNegativeFloat, PositiveFloat

_REPLAY_SAMPLES_PER_STEP = 128
_HARDNESS_TEMPERATURE = 0.1


@dataclass(eq=False)
class Happy(BaseCGCD):
    """Base-CGCD with two more loss terms against forgetting. See `BaseCGCD` for other settings.

    Args:
        replay_weight: Weight of the cross-entropy on Gaussian samples around known class means.
    """

    _: KW_ONLY
    teacher_temperature: tuple[PositiveFloat, PositiveFloat] = (0.05, 0.05)
    entropy_weight: NonNegativeFloat = 1.0
    replay_weight: NonNegativeFloat = 1.0

    @classmethod
    def _get_paper_settings(cls) -> dict[str, Any]:
        discovery = Schedule(epochs=30, rate=0.01, block_rate=0.01)
        return {**super()._get_paper_settings(), "discovery": discovery, "replay_weight": 1.0}

    def _get_noise_shape(self, previous: CGCDState) -> tuple[int, ...]:
        # Column 0 selects a sample's class, and the others are its offset from the class mean.
        return _REPLAY_SAMPLES_PER_STEP, 1 + previous.class_means.shape[1]

    def _compute_regularization(
        self, mean_prediction: Tensor, prototypes: Tensor, previous: CGCDState, noise: Tensor
    ) -> Tensor:
        entropy_loss = _compute_group_entropy_loss(mean_prediction, len(previous.class_means))
        samples, targets = _sample_replay_features(previous, noise[:, 0], noise[:, 1:])
        replay_loss = ops.cosine_cross_entropy(samples, prototypes, targets, STUDENT_TEMPERATURE)
        return self.entropy_weight * entropy_loss + self.replay_weight * replay_loss


def _compute_group_entropy_loss(mean_prediction: Tensor, known_count: int) -> Tensor:
    """Sum the negative entropies between the known and new groups, and within each."""
    groups = [x for x in (mean_prediction[:known_count], mean_prediction[known_count:]) if len(x)]
    between_groups = compute_negative_entropy(torch.stack([group.sum() for group in groups]))
    within_groups = torch.stack([compute_negative_entropy(group / group.sum()) for group in groups])
    return between_groups + within_groups.sum()


def _sample_replay_features(
    previous: CGCDState, class_noise: Tensor, offset_noise: Tensor
) -> tuple[Tensor, Tensor]:
    """Sample features and targets of known classes, most often of those closest to the others."""
    means = F.normalize(previous.class_means, dim=1)
    hardness = (means * (means.sum(0) - means)).sum(1) / max(1, len(means) - 1)
    cdf = (hardness / _HARDNESS_TEMPERATURE).softmax(0).cumsum(0)
    uniform_noise = (1 + (class_noise / 2**0.5).erf()) / 2
    targets = torch.searchsorted(cdf, uniform_noise).clamp_max(len(means) - 1)
    return previous.class_means[targets] + previous.feature_std * offset_noise, targets
