"""The optional source of text features in a CGCD learner."""

from abc import ABC, abstractmethod
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from fastowl.backbones.backbone import Backbone
from fastowl.cache.views import Batch
from fastowl.data.samples import ImageSet
from fastowl.training.trainer import Trainer
from fastowl.utils.typing import Label, StateDict


class TextBranch(ABC):
    """Computes a text feature for each image. The defaults suit a branch without parameters.

    Args:
        backbone: A CLIP model.
    """

    def __init__(self, backbone: Backbone) -> None:
        self.backbone = backbone

    def encode(self, batch: Batch) -> Tensor:
        """Return L2-normalized text features (B, D), in the space before CLIP's projection."""
        return F.normalize(self.embed_text(batch).float(), dim=1) @ self._text_to_visual_rotation

    @abstractmethod
    def embed_text(self, batch: Batch) -> Tensor:
        """Return the text embeddings (B, E) of `batch`, in CLIP's joint space."""

    def fit(  # noqa: B027
        self, trainer: Trainer, images: ImageSet, class_names: list[Label], targets: Tensor
    ) -> None:
        """Train on the labeled session. The branch is frozen afterwards."""

    def state_dict(self) -> StateDict:
        """Return the trained tensors by file key."""
        return {}

    def load_state_dict(self, tensors: StateDict) -> None:  # noqa: B027
        """Load this branch's part of a model file's `tensors`."""

    def hash_weights(self) -> str:
        """Return a checksum of `state_dict`, for cache keys."""
        return ""

    @cached_property
    def _text_to_visual_rotation(self) -> Tensor:
        """(E, D) transpose of the orthogonal factor of CLIP's visual projection."""
        projection = self.backbone.last_block.projection
        assert projection is not None  # Every model with a text encoder has one.
        left, _, right = torch.linalg.svd(projection.cpu(), full_matrices=False)
        rotation: Tensor = (left @ right).T.to(projection.device)
        return rotation
