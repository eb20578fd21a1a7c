"""Estimation of the number of new classes, by silhouette and elbow (DMCL, section 4.5)."""

from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastowl import ops
from fastowl.stats.class_statistics import compute_class_means

_MIN_CLASS_SIZE = 4
_MAX_SAMPLES = 20_000
# The ratio between consecutive candidate counts in the coarse search.
_SEARCH_GROWTH = 1.5
# The fit must improve this many times faster per cluster before an elbow than after it.
_MIN_ELBOW_SLOPE_RATIO = 2
# On a linear axis of counts, a long chord would place the elbow too late.
_COUNT_AXIS_EXPONENT = 0.7


class _ClusteringScore(NamedTuple):
    """The mean cosine to the nearest centroid, and the mean silhouette coefficient."""

    mean_cosine: float
    silhouette: float


def estimate_new_class_count(features: Tensor, known_means: Tensor, seed: int) -> int:
    """Return the count with the best silhouette at or after the elbow of the k-means objective.

    Args:
        features: (N, D) features of the unlabeled images.
        known_means: (K, D) means of the known classes' L2-normalized features.
        seed: Seeds the subsampling and k-means.
    """
    generator = torch.Generator().manual_seed(seed)
    sample_indices = torch.randperm(len(features), generator=generator)[:_MAX_SAMPLES]
    features = F.normalize(features[sample_indices.to(features.device)], dim=1)
    max_count = len(features) // _MIN_CLASS_SIZE

    @cache
    def score_clustering(cluster_count: int) -> _ClusteringScore:
        centroids = ops.expand_head(features, known_means, cluster_count, restarts=3, seed=seed)
        cosines, nearest = ops.cosine_topk(features, torch.cat([known_means, centroids]), 1)
        silhouette = _compute_silhouette(features, nearest[:, 0], known_means, cluster_count)
        return _ClusteringScore(float(cosines.mean()), silhouette)

    def select_count(counts: list[int]) -> int:
        # For similar classes, the silhouette alone prefers a few broad clusters, or none.
        elbow = _find_elbow({n: score_clustering(n).mean_cosine for n in counts}, len(features))
        return max((n for n in counts if n >= elbow), key=lambda n: score_clustering(n).silhouette)

    # Search geometrically until well past the best count, then densely around it.
    counts = [0]
    while counts[-1] < min(max_count, 3 * select_count(counts) + 20):
        counts.append(min(max_count, max(counts[-1] + 1, int(counts[-1] * _SEARCH_GROWTH))))
    coarse_count = select_count(counts)
    low = int(coarse_count / _SEARCH_GROWTH)
    high = min(max_count, int(coarse_count * _SEARCH_GROWTH) + 1)
    return select_count(sorted({*counts, *range(low, high + 1, max(1, (high - low) // 12))}))


def _find_elbow(mean_cosines: dict[int, float], sample_count: int) -> int:
    """Return the count that is highest above the curve's chord, or 0 if there is no clear elbow."""
    max_count = max(mean_cosines)
    slope = (mean_cosines[max_count] - mean_cosines[0]) / max(1, max_count) ** _COUNT_AXIS_EXPONENT
    elbow = max(mean_cosines, key=lambda n: mean_cosines[n] - slope * n**_COUNT_AXIS_EXPONENT)
    gain_before = mean_cosines[elbow] - mean_cosines[0]
    gain_after = mean_cosines[max_count] - mean_cosines[elbow]
    has_elbow = gain_before * (max_count - elbow) > _MIN_ELBOW_SLOPE_RATIO * gain_after * elbow
    # Clusters of one or two outliers also bend the curve, but gain less than the smallest class.
    min_gain_per_cluster = (_MIN_CLASS_SIZE - 1) * (1 - mean_cosines[0]) / sample_count
    return elbow if has_elbow and gain_before > min_gain_per_cluster * elbow else 0


def _compute_silhouette(
    features: Tensor, assignments: Tensor, known_means: Tensor, new_class_count: int
) -> float:
    """Use cosine distance, whose mean over a cluster is one product with the cluster's mean."""
    known_count = len(known_means)
    class_count = known_count + new_class_count
    # A known class uses its stored mean, because it may have few samples here or none.
    new_means = compute_class_means(features, assignments, class_count)[known_count:]
    similarities = features @ torch.cat([known_means, new_means]).T
    columns = assignments[:, None]
    peer_counts = torch.bincount(assignments, minlength=class_count)[columns] - 1
    is_new = columns >= known_count
    intra = similarities.gather(1, columns)
    intra = torch.where(is_new, (intra * (peer_counts + 1) - 1) / peer_counts.clamp_min(1), intra)
    inter = similarities.scatter_(1, columns, -1.0).amax(1, keepdim=True).clamp_min(0)
    coefficients = (intra - inter) / (1 - torch.minimum(intra, inter)).clamp_min(1e-6)
    return float(coefficients.masked_fill(is_new & (peer_counts < _MIN_CLASS_SIZE - 1), 0).mean())
