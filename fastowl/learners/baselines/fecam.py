"""FeCAM (Goswami et al., NeurIPS 2023), in the form that its authors use on pretrained ViTs."""

from dataclasses import dataclass
from typing import Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fastowl.learners.embedding import EmbeddingLearner
from fastowl.stats.linalg import to_float64
from fastowl.utils.typing import StateDict
from fastowl.utils.validation import PositiveFloat
from fastowl_kernels import matmul

# A class without variance gets the identity as its correlation matrix.
_MIN_DIAGONAL = 1e-10
_MIN_AUTO_SHRINKAGE = 5


@dataclass(eq=False, kw_only=True)
class FeCAM(EmbeddingLearner):
    """Mahalanobis distance under each class's shrunk covariance, normalized to a correlation.

    Args:
        shrinkage: The paper's gamma 1: the multiple of a class's mean variance that is added to
            the diagonal of its covariance. "auto" is D divided by the size of the smallest class,
            but at least 5.
        temperature: Divides the squared distances. It changes the probabilities, but not the
            labels.
    """

    shrinkage: PositiveFloat | Literal["auto"] = "auto"
    temperature: PositiveFloat = 0.04

    @classmethod
    def create_paper_preset(cls, dataset: str | None = None) -> Self:
        return cls(shrinkage=1.0)

    def update_tensors(
        self, tensors: StateDict, embeddings: Tensor, targets: Tensor, class_count: int
    ) -> StateDict:
        """Keep each class's mean, count and a factor R whose `R.T @ R` is its scatter matrix."""
        means = tensors.get("means", embeddings[:0])
        counts = tensors.get("counts", targets[:0])
        means = F.pad(means, (0, 0, 0, class_count - len(means)))
        counts = F.pad(counts, (0, class_count - len(counts)))
        for index in targets.unique().tolist():
            samples = embeddings[targets == index]
            rows, offset = samples - samples.mean(0), samples.mean(0) - means[index]
            fraction = len(samples) / (counts[index] + len(samples))
            if (key := f"factors.{index}") in tensors:
                between_row = offset * (counts[index] * fraction).sqrt()
                rows = torch.cat([tensors[key], rows, between_row[None]])
            tensors[key] = _orthogonalize_rows(rows)
            means[index] += fraction * offset
            counts[index] += len(samples)
        return tensors | {"means": means, "counts": counts}

    def compute_logits(self, tensors: StateDict, embeddings: Tensor) -> Tensor:
        """Apply Woodbury's identity, so that a class of n samples costs n x D and not D x D."""
        means, scales, corrections = tensors["means"], [], []
        auto_shrinkage = (means.shape[1] / tensors["counts"].min()).clamp_min(_MIN_AUTO_SHRINKAGE)
        shrinkage = auto_shrinkage if isinstance(self.shrinkage, str) else self.shrinkage
        for index, mean in enumerate(means):
            # The normalization cancels any factor, so the scatter stands in for the covariance.
            factor = tensors[f"factors.{index}"]
            squares = factor.square()
            diagonal = (shrinkage * squares.sum(0).mean()).clamp_min(_MIN_DIAGONAL)
            scales.append(1 + squares.sum(0) / diagonal)
            basis = factor * scales[-1].sqrt() * (squares.sum(1, keepdim=True) + diagonal).rsqrt()
            corrections.append((matmul(embeddings, basis.T) - basis @ mean).square().sum(1))
        weights = torch.stack(scales)
        distances = embeddings.square() @ weights.T - 2 * embeddings @ (weights * means).T
        distances += (weights * means.square()).sum(1) - torch.stack(corrections, 1)
        return distances / -self.temperature


def _orthogonalize_rows(rows: Tensor) -> Tensor:
    """Return at most D mutually orthogonal rows with the same `rows.T @ rows`."""
    factor = to_float64(rows)
    if len(factor) > factor.shape[1]:
        factor = torch.linalg.qr(factor, mode="r").R
    eigenvectors: Tensor = torch.linalg.eigh(factor @ factor.T).eigenvectors
    return (eigenvectors.T @ factor).to(rows)
