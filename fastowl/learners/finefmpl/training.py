"""One training session of FineFMPL."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastowl.backbones.text import TextEncoder
from fastowl.cache.views import Batch, BatchEncoder
from fastowl.learners.finefmpl.classifier import PrototypeClassifier
from fastowl.learners.finefmpl.pathways import PromptEncoder
from fastowl.learners.finefmpl.probe import Probe
from fastowl.training.config import Schedule
from fastowl.training.precision import create_autocast_context
from fastowl.training.trainer import StepContext, Trainer
from fastowl.utils.distributed import (
    get_rank_and_world_size,
)


class PromptTraining:
    """Trains the level heads and, for the first `probe_epochs`, the probe, both in place.

    Args:
        trainer: Provides the views.
        schedule: Its `block_rate` applies to the class tokens.
        text_encoder: The frozen text encoder.
        probe: The probe to train.
        encode: Applies `probe` to a batch.
        probe_epochs: May be fractional. Afterwards the probe's features are computed only once.
        classifier: Holds the level heads to train.
        targets: (N,) class index of each image.
    """

    def __init__(
        self,
        trainer: Trainer,
        schedule: Schedule,
        *,
        text_encoder: TextEncoder,
        probe: Probe,
        encode: BatchEncoder,
        probe_epochs: float,
        classifier: PrototypeClassifier,
        targets: Tensor,
    ) -> None:
        self.trainer, self.schedule, self.targets = trainer, schedule, targets
        self.probe, self.encode, self.probe_epochs = probe, encode, probe_epochs
        self.classifier = classifier
        heads = classifier.level_heads
        self.model = nn.ModuleList([*heads, probe] if probe_epochs else heads)
        world_size = get_rank_and_world_size(trainer.group)[1]
        self.local_batch_size = schedule.get_batch_size(len(targets)) / world_size
        # With the shared layers frozen, only the prompts of this session's classes can change.
        all_classes = torch.arange(len(classifier.token_ids)).to(targets)
        self.trainable_classes = all_classes if schedule.rate else targets.unique()
        with create_autocast_context(trainer.backbone):
            token_ids = classifier.token_ids[self.trainable_classes]
            self.prompt_encoder = PromptEncoder(text_encoder, token_ids)

    def run_session(self) -> tuple[BatchEncoder, PrototypeClassifier]:
        """Train, and return the probe's encoder and the classifier with its new text prototypes."""
        self.trainer.train(
            "Learning classes",
            self.schedule,
            self.model,
            self._compute_loss,
            block_parameters=[head.class_tokens for head in self.classifier.level_heads],
            views_per_image=1,
        )
        with create_autocast_context(self.trainer.backbone):
            text_prototypes = self._compute_text_prototypes(dropout_generator=None)
        encode = self._frozen_encoder if self.probe_epochs < self.schedule.epochs else self.encode
        return encode, replace(self.classifier, text_prototypes=text_prototypes)

    @cached_property
    def _frozen_encoder(self) -> BatchEncoder:
        """A lookup of the probe's features; first accessed after the probe has stopped training."""
        return self.trainer.views.memoize_encoder(self.encode)

    def _compute_text_prototypes(self, dropout_generator: torch.Generator | None) -> Tensor:
        return self.classifier.compute_text_prototypes(
            self.prompt_encoder, self.trainable_classes, dropout_generator
        )

    def _compute_loss(self, batch: Batch, context: StepContext) -> Tensor:
        prototypes = [
            self._compute_text_prototypes(self.trainer.generator),
            self.classifier.compute_visual_prototypes(),
        ]
        targets = self.targets[batch.sample_indices]
        if context.progress >= self.probe_epochs / self.schedule.epochs:
            return self._compute_cross_entropy(self._frozen_encoder(batch), targets, *prototypes)

        # The activations of a whole batch would take gigabytes per block, so backpropagate
        # through the probe in chunks, and through the prototypes once.
        detached = [tensor.detach().requires_grad_() for tensor in prototypes]
        chunks = zip(*map(self.probe.split_batch, (batch.activations, targets)), strict=True)
        losses = (
            self._compute_cross_entropy(self.probe(activations), chunk_targets, *detached)
            for activations, chunk_targets in chunks
        )
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        return _accumulate_gradients(losses, detached + parameters, prototypes + parameters)

    def _compute_cross_entropy(
        self, features: Tensor, targets: Tensor, text_prototypes: Tensor, visual_prototypes: Tensor
    ) -> Tensor:
        """Return these samples' part of the batch mean of the weighted pathway losses."""
        pathways = self.classifier.compute_pathway_logits(
            features, text_prototypes, visual_prototypes
        )
        losses = [
            weight * F.cross_entropy(logits, targets, reduction="sum")
            for weight, logits in pathways
        ]
        return torch.stack(losses).sum() / self.local_batch_size


def _accumulate_gradients(
    losses: Iterable[Tensor], leaves: list[Tensor], gradient_targets: list[Tensor]
) -> Tensor:
    """Return a surrogate loss that passes d(sum of `losses`)/d(`leaves`) to `gradient_targets`.

    Each loss is backpropagated as soon as it is produced, which frees its graph.
    """
    gradients = [torch.zeros_like(leaf) for leaf in leaves]
    for loss in losses:
        with torch.autocast(loss.device.type, enabled=False):
            chunk_gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
            torch._foreach_add_(gradients, chunk_gradients)
    pairs = zip(gradient_targets, gradients, strict=True)
    return torch.stack([(target * gradient).sum() for target, gradient in pairs]).sum()
