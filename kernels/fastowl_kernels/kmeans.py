"""k-means. On the CPU the nearest-centroid search is faiss's, which is imported on first use."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastowl_kernels.common import split_range

# Seeding samples the larger of these two point counts. Lloyd's iterations use every point.
_SEEDING_SAMPLE_SIZE = 2**16
_SEEDING_SAMPLES_PER_CENTROID = 32
_UPDATE_CHUNK_SIZE = 2**14
_DISTANCE_CHUNK_ELEMENTS = 2**26


class Clustering(NamedTuple):
    """The result of `run_lloyd`.

    Attributes:
        centroids: (k, D), float32.
        assignments: Each point's centroid index, or -1 if a fixed centroid is nearest, (N,).
        inertia: The sum of squared distances to the nearest free or fixed centroid.
    """

    centroids: Tensor
    assignments: Tensor
    inertia: float


def find_nearest_centroid(points: Tensor, centroids: Tensor) -> tuple[Tensor, Tensor]:
    """Find each point's nearest centroid: with faiss on the CPU, and otherwise on the device.

    Args:
        points: (N, D), float32.
        centroids: (k, D), float32.

    Returns:
        The squared distances (N,) and the centroid indices (N,), on the device of `points`.
    """
    if not points.is_cpu:
        distance_chunks = iterate_distances(points, compute_squared_norms(points), centroids)
        chunks = [distances.min(1) for _, distances in distance_chunks]
        return torch.cat([x.values for x in chunks]), torch.cat([x.indices for x in chunks])
    import faiss

    neighbors = faiss.knn(points.numpy(), centroids.numpy(), 1)
    distances, indices = (torch.as_tensor(array)[:, 0] for array in neighbors)
    return distances.clamp_min(0), indices


def compute_squared_norms(points: Tensor) -> Tensor:
    """Return the squared norms (N,) of `points` (N, D)."""
    return points.square().sum(1)


def iterate_distances(
    points: Tensor, squared_norms: Tensor, centroids: Tensor
) -> Iterator[tuple[slice, Tensor]]:
    """Yield consecutive chunks of `points`, each with its squared distances to `centroids`."""
    centroid_norms = compute_squared_norms(centroids)
    chunk_size = _DISTANCE_CHUNK_ELEMENTS // max(len(centroids), points.shape[1])
    for chunk in split_range(len(points), chunk_size):
        norms = squared_norms[chunk, None] + centroid_norms
        yield chunk, norms.addmm_(points[chunk], centroids.T, alpha=-2).clamp_min_(0)


def compute_centroids(sums: Tensor, sizes: Tensor, spherical: bool) -> Tensor:
    """Return the float32 centroids of clusters with the point sums (k, D) and `sizes` (k, 1)."""
    return (F.normalize(sums, dim=1) if spherical else sums / sizes).float()


def compute_fixed_distances(points: Tensor, fixed_centroids: Tensor) -> Tensor:
    """Compute each point's squared distance to the nearest centroid that k-means may not move.

    Args:
        points: (N, D), float32.
        fixed_centroids: (K, D), float32. K may be 0.

    Returns:
        (N,). All distances are infinite if K is 0.
    """
    if not len(fixed_centroids):
        return points.new_full((len(points),), math.inf)
    return find_nearest_centroid(points, fixed_centroids)[0]


def seed_centroids(
    points: Tensor, k: int, fixed_distances: Tensor, generator: torch.Generator
) -> Tensor:
    """Select initial centroids by greedy k-means++.

    Args:
        points: (N, D), float32.
        k: The number of centroids.
        fixed_distances: The result of `compute_fixed_distances`, (N,).
        generator: A CPU generator, the only source of randomness.

    Returns:
        `k` rows of `points`, (k, D).
    """
    return seed_restarts(points, k, fixed_distances, generator, 1)[0]


def seed_restarts(
    points: Tensor, k: int, fixed_distances: Tensor, generator: torch.Generator, restart_count: int
) -> Tensor:
    """Run `seed_centroids` several times at once, and return (restart_count, k, D)."""
    sample_size = max(_SEEDING_SAMPLE_SIZE, _SEEDING_SAMPLES_PER_CENTROID * k)
    if len(points) > sample_size:
        indices = torch.randperm(len(points), generator=generator)[:sample_size].to(points.device)
        points, fixed_distances = points[indices], fixed_distances[indices]
    point_count, trial_count = len(points), 4 + 2 * int(math.log(k))
    shape = restart_count, k, trial_count
    min_distances = fixed_distances.expand(restart_count, -1)
    squared_norms, transposed_points = compute_squared_norms(points), points.T
    first_rows = torch.arange(restart_count, device=points.device) * trial_count
    # Infinite distances occur only before the first centroid, and are equally likely.
    weights = min_distances.nan_to_num(posinf=1.0)
    selected_indices = []
    for quantiles in torch.rand(shape, generator=generator).to(points.device).unbind(1):
        cdf = weights.cumsum(1)
        candidates = torch.searchsorted(cdf, quantiles * cdf.narrow(1, point_count - 1, 1))
        rows = candidates.view(-1).clamp_max_(point_count - 1)
        distances = squared_norms + squared_norms.index_select(0, rows).unsqueeze(1)
        distances.addmm_(points.index_select(0, rows), transposed_points, alpha=-2).clamp_min_(0)
        trials = distances.view(restart_count, trial_count, -1)
        best_rows = trials.clamp_max_(min_distances.unsqueeze(1)).sum(2).argmin(1).add_(first_rows)
        weights = min_distances = distances.index_select(0, best_rows)
        selected_indices.append(rows.index_select(0, best_rows))
    return points[torch.stack(selected_indices, dim=1)]


def run_lloyd(
    points: Tensor, centroids: Tensor, fixed_distances: Tensor, spherical: bool, max_iterations: int
) -> Clustering:
    """Run Lloyd's algorithm until no assignment changes.

    Args:
        points: (N, D), float32.
        centroids: The initial centroids, (k, D).
        fixed_distances: The result of `compute_fixed_distances`, (N,). A point is assigned to a
            centroid only if its squared distance is smaller.
        spherical: Whether to L2-normalize the centroids after each update.
        max_iterations: The iteration limit.

    Returns:
        A clustering with no empty cluster.
    """
    # Row 0 accumulates the points with assignment -1. MPS has no float64.
    sum_dtype = torch.float32 if points.is_mps else torch.float64
    sums = points.new_zeros(len(centroids) + 1, points.shape[1], dtype=sum_dtype)
    previous_assignments = torch.full((len(points),), -1, device=points.device)
    for iteration in range(max_iterations + 1):
        distances, assignments = find_nearest_centroid(points, centroids)
        assignments.masked_fill_(distances >= fixed_distances, -1)
        distances.clamp_max_(fixed_distances)
        sizes, had_empty_cluster = _fill_empty_clusters(assignments, distances, len(centroids))
        reassigned_indices = (assignments != previous_assignments).nonzero().view(-1)
        if not len(reassigned_indices) or (iteration == max_iterations and not had_empty_cluster):
            break
        # Late iterations reassign few points, so the sums are updated incrementally.
        for chunk in split_range(len(reassigned_indices), _UPDATE_CHUNK_SIZE):
            indices = reassigned_indices[chunk]
            reassigned_points = points.index_select(0, indices).to(sum_dtype)
            sums.index_add_(0, assignments[indices] + 1, reassigned_points)
            if iteration:
                sums.index_add_(0, previous_assignments[indices] + 1, reassigned_points.neg_())
        previous_assignments = assignments
        centroids = compute_centroids(sums[1:], sizes, spherical)
    return Clustering(centroids, assignments, float(distances.sum()))


def _fill_empty_clusters(assignments: Tensor, distances: Tensor, k: int) -> tuple[Tensor, bool]:
    """Move the farthest non-singleton point to each empty cluster, in place.

    Returns the cluster sizes (k, 1) and whether any cluster was empty.
    """
    sizes = torch.bincount(assignments + 1, minlength=k + 1)
    empty_clusters = [cluster for cluster, size in enumerate(sizes.tolist()[1:]) if not size]
    for cluster in empty_clusters:
        movable_mask = (sizes[assignments + 1] > 1) | (assignments < 0)
        index = distances.masked_fill(~movable_mask, -1).argmax()
        sizes[assignments[index] + 1] -= 1
        sizes[cluster + 1], assignments[index], distances[index] = 1, cluster, 0
    return sizes[1:, None], bool(empty_clusters)
