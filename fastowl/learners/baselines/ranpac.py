"""RanPAC (McDonnell et al., NeurIPS 2023), without its first-session adapter training."""

from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fastowl.learners.embedding import EmbeddingLearner
from fastowl.stats.linalg import to_float64
from fastowl.utils.typing import StateDict
from fastowl.utils.validation import PositiveFloat, PositiveInt
from fastowl_kernels import matmul, split_range

_CHUNK_SIZE = 2048
_RIDGE_CANDIDATES = [10.0**exponent for exponent in range(-8, 9)]


@dataclass(eq=False, kw_only=True)
class RanPAC(EmbeddingLearner):
    """Ridge regression to one-hot targets, on a frozen random projection with ReLU.

    Args:
        projection_dim: The width M of the projection. The learner keeps an M x M Gram matrix.
        ridge: The penalty. "auto" selects a power of ten in each update, by the squared error on
            a held-out fifth of that update's samples.
        balance_classes: Weight each sample by the inverse of its class's size so far.
        temperature: Divides the regression outputs. It changes the probabilities, but not the
            labels.
    """

    architecture_settings: ClassVar[tuple[str, ...]] = ("projection_dim", "balance_classes")

    projection_dim: PositiveInt = 5000
    ridge: PositiveFloat | Literal["auto"] = 10.0
    balance_classes: bool = True
    temperature: PositiveFloat = 0.05

    @classmethod
    def create_paper_preset(cls, dataset: str | None = None) -> Self:
        return cls(projection_dim=10_000, ridge="auto", balance_classes=False)

    def update_tensors(
        self, tensors: StateDict, embeddings: Tensor, targets: Tensor, class_count: int
    ) -> StateDict:
        width, generator = self.projection_dim, torch.Generator().manual_seed(int(self.seed))
        tensors = tensors or {
            "projection": torch.randn(embeddings.shape[1], width, generator=generator),
            "gram": embeddings.new_zeros(width, width),
            "sums": embeddings.new_zeros(0, width),
            "counts": targets.new_zeros(0),
        }
        projection, gram = tensors["projection"].to(embeddings), tensors["gram"]
        added_count = class_count - len(tensors["counts"])
        sums = F.pad(tensors["sums"], (0, 0, 0, added_count))
        counts = F.pad(tensors["counts"], (0, added_count))
        counts += torch.bincount(targets, minlength=class_count)
        # The square roots of the sample weights.
        scales = counts[targets, None].float().pow(-0.5 if self.balance_classes else 0)
        for rows in split_range(len(embeddings), _CHUNK_SIZE):
            hidden = matmul(embeddings[rows], projection).relu_().mul_(scales[rows])
            sums.index_add_(0, targets[rows], hidden * scales[rows])
            # The Cholesky factorization reads only the lower triangle.
            for block in split_range(width, _CHUNK_SIZE // 4):
                gram[block, : block.stop] += matmul(hidden[:, block].T, hidden[:, : block.stop])
        if (ridge := self.ridge) == "auto":
            hidden = matmul(embeddings, projection).relu_().mul_(scales)
            ridge = select_ridge(hidden, F.one_hot(targets, class_count) * scales, generator)
        tensors["weights"] = _solve_ridge(gram, sums.T, float(ridge))
        return tensors | {"projection": projection, "sums": sums, "counts": counts}

    def compute_logits(self, tensors: StateDict, embeddings: Tensor) -> Tensor:
        hidden = matmul(embeddings, tensors["projection"]).relu()
        return matmul(hidden, tensors["weights"]) / self.temperature


def select_ridge(hidden: Tensor, outputs: Tensor, generator: torch.Generator) -> float:
    """Return the candidate that best maps a held-out fifth of `hidden` (N, M) to `outputs`."""
    order = torch.randperm(len(hidden), generator=generator).to(hidden.device)
    train, test = order.tensor_split([max(1, len(order) * 4 // 5)])
    if not len(test):
        return 1.0
    features, queries, values = map(to_float64, (hidden[train], hidden[test], outputs[train]))
    if len(features) < features.shape[1]:  # The dual problem is smaller.
        gram, queries = features @ features.T, queries @ features.T
    else:
        gram, values = features.T @ features, features.T @ values
    eigenvalues, basis = torch.linalg.eigh(gram)
    queries, values, expected = queries @ basis, basis.T @ values, to_float64(outputs[test])
    return min(
        _RIDGE_CANDIDATES,
        key=lambda x: float(F.mse_loss(queries / (eigenvalues + x) @ values, expected)),
    )


def _solve_ridge(gram: Tensor, right_side: Tensor, ridge: float) -> Tensor:
    """Solve `(gram + ridge * I) @ x = right_side`, from the lower triangle of `gram`."""
    matrix = gram.clone()
    # A smaller penalty than the rounding error of `gram` would leave it indefinite.
    matrix.diagonal().add_((torch.finfo(gram.dtype).eps * gram.trace()).clamp_min(ridge))
    return torch.cholesky_solve(right_side, torch.linalg.cholesky(matrix))
