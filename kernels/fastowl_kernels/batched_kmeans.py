"""k-means for an accelerator: all restarts advance together, and no iteration reads a value."""

import torch
from torch import Tensor

from fastowl_kernels.kmeans import compute_centroids, compute_squared_norms, iterate_distances

# Converged restarts stay as they are, so convergence is read only this often.
_ITERATIONS_PER_CHECK = 10


def refine_restarts(
    points: Tensor, centroids: Tensor, fixed_distances: Tensor, spherical: bool, max_iterations: int
) -> Tensor:
    """Run Lloyd's algorithm from several initializations, and select the best result.

    Args:
        points: (N, D), float32.
        centroids: The initial centroids of each restart, (R, k, D).
        fixed_distances: The result of `compute_fixed_distances`, (N,).
        spherical: Whether to L2-normalize the centroids after each update.
        max_iterations: The number of updates, at most.

    Returns:
        The centroids (k, D) of the restart with the lowest inertia. A cluster that lost its
        points keeps its centroid; `run_lloyd` refills it.
    """
    restart_count, k, _ = centroids.shape
    cluster_indices = torch.arange(k, device=points.device)
    inertias, squared_norms = points.new_zeros(restart_count), compute_squared_norms(points)
    for iteration in range(1, max_iterations + 1):
        sums = torch.zeros_like(centroids).flatten(0, 1)
        sizes, inertias = points.new_zeros(restart_count, k), torch.zeros_like(inertias)
        for chunk, distances in iterate_distances(points, squared_norms, centroids.flatten(0, 1)):
            distances, assignments = distances.unflatten(1, (restart_count, k)).min(2)
            limits = fixed_distances[chunk, None]
            # A product with one-hot rows sums in a fixed order, unlike `index_add_`.
            assignments.masked_fill_(distances >= limits, -1)
            membership = (assignments[:, :, None] == cluster_indices).float()
            sums.addmm_(membership.flatten(1).T, points[chunk])
            sizes += membership.sum(0)
            inertias += torch.minimum(distances, limits).sum(0)
        means = compute_centroids(sums, sizes.view(-1, 1), spherical)
        previous = centroids
        centroids = torch.where(sizes[:, :, None] > 0, means.view_as(centroids), centroids)
        if iteration % _ITERATIONS_PER_CHECK == 0 and torch.equal(centroids, previous):
            break
    return centroids[inertias.argmin(keepdim=True)][0]
