"""Owl's optional fine-tuning of the last block on its first labeled set."""

import copy
import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastowl import ops
from fastowl.backbones.last_block import LastBlock
from fastowl.cache.views import Batch, BatchEncoder
from fastowl.learners import checkpoint
from fastowl.learners.hashing import NO_GROUP, hash_embeddings
from fastowl.learners.owl.editing import add_labeled_samples
from fastowl.learners.owl.model import OwlModel
from fastowl.learners.owl.store import SampleStore
from fastowl.stats.class_statistics import compute_class_means, sample_within_class_ranks
from fastowl.training.config import Schedule
from fastowl.training.trainer import StepContext, Trainer
from fastowl.utils.typing import StateDict

_BLOCK_PREFIX = "tuned"
_MAX_SAMPLES = 12_000
_VALIDATION_STRIDE = 8
# With fewer samples, fine-tuning learns too little, and validation could not detect a gain.
_MIN_SAMPLES = 3000
_MIN_MEDIAN_CLASS_SIZE = 50
_SCHEDULE = Schedule(epochs=4, rate=1e-3, block_rate=1e-4, optimiser="adamw")
_TEMPERATURE = 0.1
# The norm of the fine-tuned feature, relative to the pretrained one.
_FINETUNED_FEATURE_WEIGHT = 1 / 3
_SIGN_TEST_MIN_Z_SCORE = 2


class FinetuneSplit(NamedTuple):
    """A class-balanced subset of the labeled samples.

    Attributes:
        sample_indices: (N,) indices into the labeled set.
        targets: (N,) class indices.
        validation_mask: (N,) samples that are held out; all false without `use_validation`.
        use_validation: Whether the fine-tuned block must prove a gain to be used.
    """

    sample_indices: Tensor
    targets: Tensor
    validation_mask: Tensor
    use_validation: bool

    @staticmethod
    def from_targets(targets: Tensor, seed: int, *, use_validation: bool) -> "FinetuneSplit":
        """Sample the subset from a labeled set with class indices `targets`."""
        ranks = sample_within_class_ranks(targets, torch.Generator().manual_seed(seed))
        indices = ranks.argsort(stable=True)[:_MAX_SAMPLES].sort().values
        validation_mask = (ranks[indices] % _VALIDATION_STRIDE == 1) & use_validation
        return FinetuneSplit(indices, targets[indices], validation_mask, use_validation)

    @property
    def has_enough_samples(self) -> bool:
        """Whether the subset is large enough to fine-tune and validate on."""
        class_sizes = torch.bincount(self.targets)
        return (
            len(self.targets) >= _MIN_SAMPLES
            and int(class_sizes.median()) >= _MIN_MEDIAN_CLASS_SIZE
            and len(class_sizes) > 1
        )


def finetune_and_validate(
    trainer: Trainer, split: FinetuneSplit
) -> tuple[LastBlock | None, Tensor]:
    """Fine-tune a copy of the last block on the images of `trainer`, which `split` describes.

    Returns:
        The block, or None if validation shows no gain; and the images' features from
        `build_concat_encoder` for that result.
    """
    pretrained_block, device = trainer.backbone.last_block, trainer.backbone.device
    targets, train_mask = split.targets.to(device), ~split.validation_mask.to(device)
    pretrained_features = trainer.views.encode_center_crops(
        build_concat_encoder(pretrained_block, None)
    )
    block = _finetune_last_block(trainer, F.normalize(pretrained_features), targets, train_mask)
    features = trainer.views.encode_center_crops(build_concat_encoder(pretrained_block, block))
    if split.use_validation and not passes_sign_test(features, targets, train_mask):
        return None, pretrained_features
    return block, features


def build_concat_encoder(
    pretrained_block: LastBlock, finetuned_block: LastBlock | None
) -> BatchEncoder:
    """Return an encoder of the pretrained feature, followed by the fine-tuned one if any.

    The fine-tuned feature alone would separate unseen classes less well.
    """
    if finetuned_block is None:
        return lambda batch: pretrained_block(batch.activations)
    blocks = (pretrained_block, 1.0), (finetuned_block, _FINETUNED_FEATURE_WEIGHT)
    return lambda batch: torch.cat(
        [weight * F.normalize(block(batch.activations)) for block, weight in blocks], dim=1
    )


def get_pretrained_features(concatenated_features: Tensor) -> Tensor:
    """Return the pretrained half (N, D) of features (N, 2 D) from `build_concat_encoder`."""
    return concatenated_features.chunk(2, dim=1)[0]


def passes_sign_test(concatenated_features: Tensor, targets: Tensor, train_mask: Tensor) -> bool:
    """Return whether the features beat their pretrained half significantly outside `train_mask`."""

    def find_correct_predictions(features: Tensor) -> Tensor:
        features, class_count = F.normalize(features), int(targets.max()) + 1
        hashes, feature_dim = hash_embeddings(features[train_mask]), features.shape[1]
        groups, names = torch.full_like(hashes, NO_GROUP), np.empty(len(hashes), dtype=object)
        batch = SampleStore.from_batch(features[train_mask], hashes, groups, names, 0)
        model = OwlModel.create_empty(feature_dim, feature_dim, features.device)
        model = add_labeled_samples(model, batch, targets[train_mask], class_count, len(batch))
        predicted = model.create_predictor(features.device).classify(features[~train_mask], 1)
        return predicted.class_indices[:, 0] == targets[~train_mask]

    correct_before = find_correct_predictions(get_pretrained_features(concatenated_features))
    correct_after = find_correct_predictions(concatenated_features)
    wins = int((correct_after & ~correct_before).sum())
    losses = int((correct_before & ~correct_after).sum())
    return wins - losses > _SIGN_TEST_MIN_Z_SCORE * math.sqrt(wins + losses)


def get_block_state(block: LastBlock | None) -> StateDict:
    """Return the tensors of a fine-tuned `block` by file key."""
    if block is None:
        return {}
    return checkpoint.get_module_state(block, checkpoint.LAST_BLOCK_KEYS, _BLOCK_PREFIX)


def has_block_state(tensors: StateDict) -> bool:
    """Return whether `tensors` include a result of `get_block_state`."""
    return any(key.startswith(f"{_BLOCK_PREFIX}.") for key in tensors)


def load_block(pretrained_block: LastBlock, tensors: StateDict) -> LastBlock:
    """Return a copy of `pretrained_block` with the fine-tuned weights in `tensors`."""
    block = copy.deepcopy(pretrained_block)
    checkpoint.load_module_state(block, checkpoint.LAST_BLOCK_KEYS, _BLOCK_PREFIX, tensors)
    return block


def hash_block(block: LastBlock | None) -> str:
    """Return a checksum of a fine-tuned `block` for cache keys, or "" without one."""
    return "" if block is None else checkpoint.hash_module_state(block, checkpoint.LAST_BLOCK_KEYS)


def _finetune_last_block(
    trainer: Trainer, features: Tensor, targets: Tensor, train_mask: Tensor
) -> LastBlock:
    """Train a copy of the last block with a cosine classifier, on the samples in `train_mask`."""
    block = copy.deepcopy(trainer.backbone.last_block)
    train_targets, class_count = targets.masked_fill(~train_mask, -1), int(targets.max()) + 1
    class_means = compute_class_means(features[train_mask], targets[train_mask], class_count)
    prototypes = nn.Parameter(F.normalize(class_means))

    def compute_loss(batch: Batch, context: StepContext) -> Tensor:
        batch_targets = train_targets[batch.sample_indices]
        return ops.cosine_cross_entropy(
            block(batch.activations), prototypes, batch_targets, _TEMPERATURE, group=trainer.group
        )

    trainer.train(
        "Adapting",
        _SCHEDULE,
        nn.ModuleList([block, nn.ParameterList([prototypes])]),
        compute_loss,
        block_parameters=block.parameters(),
        views_per_image=1,
        capturable=True,
    )
    return block.requires_grad_(False)
