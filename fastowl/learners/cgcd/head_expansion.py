"""Initialization of the prototypes at the start of a discovery session."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastowl import ops
from fastowl.stats.class_statistics import compute_class_sums

# A neighborhood spans at most this fraction of an average new class.
_MAX_NEIGHBORHOOD_FRACTION = 1 / 4
# `OODDetector.counts` is exact below this class size; larger classes may be subsampled.
_MIN_TRAINED_CLASS_SIZE = 64


def initialize_new_prototypes(
    features: Tensor,
    known_prototypes: Tensor,
    new_class_count: int,
    *,
    neighbor_count: int,
    anchored: bool,
    seed: int,
) -> Tensor:
    """Run `ops.expand_head` on neighborhood means, then refit its result to the raw features.

    Averaging removes much of the per-image noise, which k-means would otherwise fit.

    Args:
        features: (N, D) features of the unlabeled images.
        known_prototypes: (K, D) L2-normalized means of the known classes.
        new_class_count: The number of prototypes to create.
        neighbor_count: The neighborhood size. Values below 2 disable the averaging.
        anchored: Passed to `ops.expand_head`.
        seed: Passed to `ops.expand_head`.

    Returns:
        (new_class_count, D) L2-normalized prototypes.
    """

    def expand_head(points: Tensor) -> Tensor:
        return ops.expand_head(
            points, known_prototypes, new_class_count, anchored=anchored, seed=seed
        )

    features, known_count = F.normalize(features, dim=1), len(known_prototypes)
    max_neighbors = int(_MAX_NEIGHBORHOOD_FRACTION * len(features) / max(1, new_class_count))
    neighbor_count = min(neighbor_count, max_neighbors)
    if neighbor_count < 2 or not new_class_count:
        return expand_head(features)
    neighbor_indices = ops.cosine_topk(features, features, neighbor_count)[1]
    smoothed_features = F.embedding_bag(neighbor_indices, features, mode="mean")
    prototypes = expand_head(smoothed_features)
    for points in (smoothed_features, features):
        assignments = ops.cosine_topk(points, torch.cat([known_prototypes, prototypes]), 1)[1][:, 0]
        sums, counts = compute_class_sums(features, assignments, known_count + new_class_count)
        centroids = F.normalize(sums[known_count:], dim=1)
        prototypes = torch.where(counts[known_count:] > 0, centroids, prototypes)
    return prototypes


def reset_small_class_prototypes(
    prototypes: Tensor, class_means: Tensor, class_sizes: Tensor
) -> Tensor:
    """Replace the prototype of each class with 1 to 63 images by its normalized mean.

    Cross-entropy rotates a prototype away from its class mean, which lowers its cosine to its own
    images, so new prototypes, which are cluster means, would capture them. Only for a large class
    does the rotation gain enough accuracy to offset that.

    Args:
        prototypes: (K, D) L2-normalized trained prototypes.
        class_means: (K, D) mean features.
        class_sizes: (K,) number of images per class.

    Returns:
        (K, D) L2-normalized prototypes.
    """
    is_small = ((class_sizes > 0) & (class_sizes < _MIN_TRAINED_CLASS_SIZE)).to(prototypes.device)
    return torch.where(is_small[:, None], F.normalize(class_means, dim=1), prototypes)
