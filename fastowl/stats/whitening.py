"""Whitening by the pooled within-class covariance."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastowl.stats.class_statistics import compute_class_means
from fastowl.stats.linalg import invert_cholesky_factor, to_float64
from fastowl_kernels import matmul, split_range

_MIN_SHRINKAGE = 0.1
_CHUNK_SIZE = 2**13


class WhiteningTransform(NamedTuple):
    """The affine map `(x - center) @ matrix`, with `center` (D,) and `matrix` (D, D)."""

    center: Tensor
    matrix: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return matmul(features - self.center, self.matrix)


def fit_whitening(features: Tensor, targets: Tensor, class_count: int) -> WhiteningTransform:
    """Fit a transform to L2-normalized `features` (N, D) with class indices `targets` (N,)."""
    present_class_count = len(targets.unique())
    class_means = compute_class_means(features, targets, class_count)
    scatter = compute_within_class_scatter(features, targets, class_means)
    return WhiteningTransform(
        # Centering a single class would leave its mean without a direction.
        center=features.mean(0) * (present_class_count > 1),
        matrix=compute_whitening_matrix(
            scatter, targets.new_tensor(len(features) - present_class_count)
        ),
    )


def compute_within_class_scatter(features: Tensor, targets: Tensor, class_means: Tensor) -> Tensor:
    """Return the sum (D, D) of the outer products of `features - class_means[targets]`."""
    scatter = features.new_zeros(features.shape[1], features.shape[1])
    for rows in split_range(len(features), _CHUNK_SIZE):
        residuals = features[rows] - class_means[targets[rows]]
        scatter += matmul(residuals.T, residuals)
    return scatter


def compute_shrinkage(feature_dim: int, degrees_of_freedom: Tensor) -> Tensor:
    """Return the weight of the identity in a covariance estimate."""
    # With fewer samples than dimensions, most of the sample covariance is noise.
    return (feature_dim / (feature_dim + degrees_of_freedom)).clamp_min(_MIN_SHRINKAGE)


def compute_whitening_matrix(scatter: Tensor, degrees_of_freedom: Tensor) -> Tensor:
    """Return M (D, D) such that `x @ M` is isotropic, with the mean variance of `x`.

    The covariance is shrunk toward the identity, more strongly for few `degrees_of_freedom`.
    """
    feature_dim, covariance = len(scatter), to_float64(scatter)
    shrinkage = to_float64(compute_shrinkage(feature_dim, degrees_of_freedom))
    covariance = covariance * ((1 - shrinkage) * feature_dim / covariance.trace().clamp_min(1e-12))
    covariance.diagonal().add_(shrinkage)
    return invert_cholesky_factor(covariance).T.to(scatter).contiguous()


class Whitening(nn.Module):
    """L2 normalization followed by ZCA whitening, as a layer without trainable parameters."""

    center: Tensor
    matrix: Tensor

    def __init__(self, feature_dim: int) -> None:
        super().__init__()
        self.register_buffer("center", torch.zeros(feature_dim))
        self.register_buffer("matrix", torch.eye(feature_dim))

    def fit(self, features: Tensor, targets: Tensor, class_count: int) -> None:
        """Set the buffers from `features` (N, D) with class indices `targets` (N,)."""
        self.center, matrix = fit_whitening(F.normalize(features, dim=1), targets, class_count)
        # The symmetric root rotates features least, which keeps them aligned with text features.
        eigenvalues, eigenvectors = torch.linalg.eigh((matrix @ matrix.T).cpu().double())
        self.matrix = ((eigenvectors * eigenvalues.sqrt()) @ eigenvectors.T).to(matrix)

    def forward(self, features: Tensor) -> Tensor:
        """Whiten `features` (N, D)."""
        return (F.normalize(features.float(), dim=1) - self.center) @ self.matrix
