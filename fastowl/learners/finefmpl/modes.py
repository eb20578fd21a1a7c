"""The two modes of FineFMPL: prompt learning, and the zero-shot CLIP baseline."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fastowl.backbones.backbone import Backbone
from fastowl.backbones.text import TextEncoder
from fastowl.cache.views import Batch, BatchEncoder
from fastowl.learners.checkpoint import hash_module_state
from fastowl.learners.cost import SessionSize
from fastowl.learners.finefmpl.classifier import LEVEL_COUNT, PrototypeClassifier
from fastowl.learners.finefmpl.probe import PROBE_KEYS, Probe
from fastowl.learners.finefmpl.training import PromptTraining
from fastowl.learners.naming import build_zero_shot_prompts
from fastowl.training.config import Schedule
from fastowl.training.precision import create_autocast_context
from fastowl.training.trainer import Trainer
from fastowl.utils.typing import Label

# A class gets about this many views in total, so a large class gets one per image.
_VIEWS_PER_CLASS = 50
# In trunk passes: one block's forward and backward pass, and that of one class's prompts.
_BLOCK_COST = 1 / 4
_PROMPT_COST = 1 / 16

_FROZEN_TEXT_ENCODERS: WeakKeyDictionary[Backbone, TextEncoder] = WeakKeyDictionary()


class Mode(Protocol):
    """Everything in which the two modes differ."""

    @property
    def probe_depth(self) -> int:
        """The non-negative index of the block whose input tokens are extracted."""

    @property
    def ensemble_weights(self) -> Tensor:
        """(2, 2) weights of each level's text and visual pathway."""

    def get_view_count(self, class_size: int) -> int:
        """Return the number of stored views per image, for classes of `class_size` images."""

    def initialize_text_prototypes(self, class_names: Sequence[Label]) -> Tensor:
        """Return the text prototypes (K, 2, E) before training."""

    def build_encoder(self, probe: Probe) -> BatchEncoder:
        """Return the function from a batch to its features (B, 2, E)."""

    def hash_weights(self, probe: Probe) -> str:
        """Return a checksum of the trained weights that the encoder uses."""

    def train_session(
        self,
        trainer: Trainer,
        probe: Probe,
        classifier: PrototypeClassifier,
        targets: Tensor,
        *,
        is_first_session: bool,
    ) -> tuple[BatchEncoder, PrototypeClassifier]:
        """Run one session, and return the encoder of its views and the updated classifier."""

    def estimate_training_cost(self, sessions: Sequence[SessionSize]) -> float:
        """Return `CostEstimate.training_cost`."""


@dataclass(frozen=True)
class ZeroShotMode:
    """Classifies CLIP's image embedding against the standard prompts, and trains nothing."""

    backbone: Backbone
    text_encoder: TextEncoder

    @property
    def probe_depth(self) -> int:
        return len(self.backbone.trunk.blocks) - 1

    @property
    def ensemble_weights(self) -> Tensor:
        return torch.tensor([[1.0, 0.0], [0.0, 0.0]])

    def get_view_count(self, class_size: int) -> int:
        return 1

    def initialize_text_prototypes(self, class_names: Sequence[Label]) -> Tensor:
        text_features = self.text_encoder.encode(build_zero_shot_prompts(class_names))
        return text_features.float()[:, None].repeat(1, LEVEL_COUNT, 1)

    def build_encoder(self, probe: Probe) -> BatchEncoder:
        trunk, last_block = self.backbone.trunk, self.backbone.last_block

        def encode_batch(batch: Batch) -> Tensor:
            tokens = batch.activations[:, : trunk.token_shape[0]].float()
            embeddings = last_block.project_features(
                last_block(trunk.pack_last_block_input(tokens))
            )
            return embeddings[:, None].repeat(1, LEVEL_COUNT, 1)

        return encode_batch

    def hash_weights(self, probe: Probe) -> str:
        return ""

    def train_session(
        self,
        trainer: Trainer,
        probe: Probe,
        classifier: PrototypeClassifier,
        targets: Tensor,
        *,
        is_first_session: bool,
    ) -> tuple[BatchEncoder, PrototypeClassifier]:
        return self.build_encoder(probe), classifier

    def estimate_training_cost(self, sessions: Sequence[SessionSize]) -> float:
        return 0.0


@dataclass(frozen=True, kw_only=True)
class PromptLearningMode:
    """The paper's method. `FineFMPL` describes the settings."""

    backbone: Backbone
    text_encoder: TextEncoder
    probe_depth: int
    ensemble_weights: Tensor
    fitting: Schedule
    teaching: Schedule
    probe_images: int | None
    max_view_count: int

    def get_view_count(self, class_size: int) -> int:
        return min(self.max_view_count, max(1, _VIEWS_PER_CLASS // class_size))

    def initialize_text_prototypes(self, class_names: Sequence[Label]) -> Tensor:
        shape = len(class_names), LEVEL_COUNT, self.text_encoder.projection.shape[1]
        return torch.zeros(shape, device=self.backbone.device)

    def build_encoder(self, probe: Probe) -> BatchEncoder:
        def encode_batch(batch: Batch) -> Tensor:
            with create_autocast_context(self.backbone):
                return torch.cat([probe(chunk) for chunk in probe.split_batch(batch.activations)])

        return encode_batch

    def hash_weights(self, probe: Probe) -> str:
        return hash_module_state(probe, PROBE_KEYS)

    def train_session(
        self,
        trainer: Trainer,
        probe: Probe,
        classifier: PrototypeClassifier,
        targets: Tensor,
        *,
        is_first_session: bool,
    ) -> tuple[BatchEncoder, PrototypeClassifier]:
        schedule = self.fitting if is_first_session else self.teaching
        probe_epochs: float = schedule.epochs
        if self.probe_images is not None:
            probe_epochs = min(1, self.probe_images / len(targets)) if is_first_session else 0
        if self.backbone not in _FROZEN_TEXT_ENCODERS:
            _FROZEN_TEXT_ENCODERS[self.backbone] = self.text_encoder.create_frozen_copy(
                self.backbone.dtype
            )
        training = PromptTraining(
            trainer,
            schedule,
            text_encoder=_FROZEN_TEXT_ENCODERS[self.backbone],
            probe=probe,
            encode=self.build_encoder(probe),
            probe_epochs=probe_epochs,
            classifier=classifier,
            targets=targets,
        )
        return training.run_session()

    def estimate_training_cost(self, sessions: Sequence[SessionSize]) -> float:
        fitting, teaching = self.fitting, self.teaching
        base_images = sessions[0].image_count
        later_images = sum(session.image_count for session in sessions[1:])
        probe_samples = fitting.epochs * base_images + teaching.epochs * later_images
        if self.probe_images is not None:
            probe_samples = min(base_images, self.probe_images)
        # The forward pass of every image costs a third of a training pass.
        probe_passes = probe_samples + (base_images + later_images) / 3
        block_count = len(self.backbone.trunk.blocks) - self.probe_depth

        fitting_steps = fitting.epochs * base_images / fitting.get_batch_size(base_images)
        teaching_steps = teaching.epochs * (len(sessions) - 1)
        prompts_per_teaching_step = sessions[0 if teaching.rate else -1].class_count
        prompt_count = fitting_steps * sessions[0].class_count
        prompt_count += teaching_steps * prompts_per_teaching_step
        return probe_passes * block_count * _BLOCK_COST + prompt_count * _PROMPT_COST
