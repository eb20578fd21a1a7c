"""Owl's classifier: a cosine shortlist, reranked by one Gaussian per class."""

import torch
from torch import Tensor

from fastowl.stats.linalg import invert_cholesky_factor
from fastowl.stats.moments import ClassMoments, debias_squared_norms
from fastowl_kernels import matmul, matmul_topk, split_range

SHORTLIST_SIZE = 8
# The weight of a class's own covariance beside the pooled one, shrunk by a pseudo-count.
_COVARIANCE_WEIGHT = 0.07
_COVARIANCE_PRIOR_COUNT = 20
# From this many observations, the Gaussian replaces the cosine entirely.
_FULL_COVARIANCE_COUNT = 60
# Sampling noise lengthens a small class's mean and lowers its cosines. They are raised as if the
# class had this many more observations, but by no more than the noise accounts for.
_SMALL_CLASS_PSEUDO_COUNT = 3.0
_TEMPERATURE = 0.13
_GPU_CHUNK_ELEMENTS = 2**26


class GaussianClassifier:
    """Classifies whitened features. A class without enough samples is scored by cosine alone.

    Args:
        moments: Of K non-empty classes.
        factors: (K, R, D) low-rank factors of each class's own scatter.
    """

    def __init__(self, moments: ClassMoments, factors: Tensor) -> None:
        means, counts = moments.whitened_means, moments.counts.clamp_min(1)
        squared_norms = means.square().sum(1).clamp_min(1e-12)
        sampling_variances = means.shape[1] / counts * (moments.degrees_of_freedom > 0)
        signals = debias_squared_norms(squared_norms, sampling_variances)
        gains = (1 + _SMALL_CLASS_PSEUDO_COUNT / (counts + 1)).minimum(
            (squared_norms / signals) ** 2
        )
        self.mean_norms = (squared_norms / gains).sqrt()
        self.directions = means / self.mean_norms[:, None]
        self.temperature = _TEMPERATURE * signals.mean()

        factors = matmul(factors.flatten(0, 1), moments.whitening.matrix).view_as(factors)
        factors *= (_COVARIANCE_WEIGHT / (counts + _COVARIANCE_PRIOR_COUNT)).sqrt()[:, None, None]
        capacitance = factors @ factors.mT
        capacitance.diagonal(dim1=1, dim2=2).add_(1)
        inverse = invert_cholesky_factor(capacitance)
        # By the Woodbury identity, the inverse of I + F.T @ F is I - W.T @ W.
        self.woodbury_factors = inverse @ factors
        self.log_determinants = -2 * inverse.diagonal(dim1=1, dim2=2).log().sum(1)
        self.mean_coordinates = (self.woodbury_factors @ means[:, :, None])[:, :, 0]
        self.covariance_weights = (counts / _FULL_COVARIANCE_COUNT).clamp_max(1) ** 2

    def find_nearest_classes(
        self, whitened: Tensor, count: int, among: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the (N, count) projections and indices of the nearest classes `among` these."""
        projections, positions = matmul_topk(
            whitened, self.directions[among], min(count, len(among))
        )
        return projections, among[positions]

    def compute_logits(self, whitened: Tensor, projections: Tensor, shortlist: Tensor) -> Tensor:
        """Return (N, S) logits for results of `find_nearest_classes`."""
        cosine_logits = projections * projections.abs() / self.temperature
        mean_norms = self.mean_norms[shortlist]
        offsets = self._project_on_factors(whitened, shortlist) - self.mean_coordinates[shortlist]
        # Twice the log-likelihood, without the feature's own squared norm.
        gaussian_logits = (2 * projections - mean_norms) * mean_norms + offsets.square().sum(2)
        gaussian_logits = (gaussian_logits - self.log_determinants[shortlist]) / self.temperature
        # A covariance of its own raises a class's logits, so a class without one gets the gain of
        # the best classes that have one.
        weights = self.covariance_weights[shortlist]
        gains = (gaussian_logits + weights.log()).logsumexp(1) - (
            cosine_logits + weights.log()
        ).logsumexp(1)
        return torch.lerp(cosine_logits + gains[:, None], gaussian_logits, weights)

    def _project_on_factors(self, whitened: Tensor, shortlist: Tensor) -> Tensor:
        """Return the (N, S, R) coordinates of each feature on each shortlisted class's factors."""
        class_count, rank, _ = self.woodbury_factors.shape

        def gather_products(rows: slice) -> Tensor:
            products = whitened[rows] @ self.woodbury_factors.flatten(0, 1).T
            indices = shortlist[rows, :, None].expand(-1, -1, rank)
            return products.view(-1, class_count, rank).gather(1, indices)

        if torch.compiler.is_exporting():
            return gather_products(slice(None))
        coordinates = whitened.new_empty(*shortlist.shape, rank)
        if not whitened.is_cpu:
            # One product with every class is faster there than one launch per class.
            for rows in split_range(
                len(whitened), max(1, _GPU_CHUNK_ELEMENTS // (class_count * rank))
            ):
                coordinates[rows] = gather_products(rows)
            return coordinates
        sorted_classes, pairs = shortlist.flatten().sort()
        classes, sizes = sorted_classes.unique_consecutive(return_counts=True)
        for index, class_pairs in zip(classes.tolist(), pairs.split(sizes.tolist()), strict=True):
            features = whitened.index_select(0, class_pairs // shortlist.shape[1])
            coordinates.view(-1, rank)[class_pairs] = features @ self.woodbury_factors[index].T
        return coordinates
