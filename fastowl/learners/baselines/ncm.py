"""Nearest class mean."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from fastowl.learners.embedding import EmbeddingLearner
from fastowl.utils.typing import StateDict
from fastowl.utils.validation import PositiveFloat


@dataclass(eq=False, kw_only=True)
class NCM(EmbeddingLearner):
    """Nearest class mean by cosine similarity, with k-means for discovery.

    Args:
        temperature: Divides the cosines. It changes the probabilities, but not the labels.
    """

    temperature: PositiveFloat = 0.02

    def update_tensors(
        self, tensors: StateDict, embeddings: Tensor, targets: Tensor, class_count: int
    ) -> StateDict:
        sums = tensors.get("sums", embeddings[:0])
        sums = F.pad(sums, (0, 0, 0, class_count - len(sums)))
        return {"sums": sums.index_add(0, targets, embeddings)}

    def compute_logits(self, tensors: StateDict, embeddings: Tensor) -> Tensor:
        return embeddings @ F.normalize(tensors["sums"]).T / self.temperature
