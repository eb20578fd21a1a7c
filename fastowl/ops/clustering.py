"""k-means, and prototype initialization for new classes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fastowl.ops import validation
from fastowl.ops.arrays import convert_like, to_tensor
from fastowl.ops.heads import validate_head_inputs
from fastowl.utils.validation import validate_integer
from fastowl_kernels import (
    Clustering,
    compute_fixed_distances,
    find_nearest_centroid,
    refine_restarts,
    run_lloyd,
    seed_restarts,
)
from fastowl_kernels.common import get_accumulation_dtype

_DEFAULT_ITERATIONS = 50


def kmeans[Array](
    features: Array,
    k: int,
    *,
    spherical: bool = False,
    iterations: int = _DEFAULT_ITERATIONS,
    restarts: int = 1,
    seed: int = 0,
) -> tuple[Array, Array]:
    """Cluster `features` by k-means++ and Lloyd's algorithm. No cluster is empty.

    Args:
        features: A tensor, NumPy array or CuPy array, (N, D).
        k: The number of clusters, from 1 to N.
        spherical: Whether to use cosine distance and normalized centroids instead of Euclidean
            distance.
        iterations: The maximum number of Lloyd iterations per run.
        restarts: The number of runs. The run with the lowest inertia is returned.
        seed: The seed of the initialization. The global random state is not used.

    Returns:
        The centroids (k, D) and the assignments (N,), in the array library of `features`.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If `features` is empty, not a matrix or not finite, or a count is out of range.
    """
    feature_tensor = to_tensor("features", features)
    validation.validate_float_tensor("features", feature_tensor)
    k = _validate_cluster_count("k", k, feature_tensor, minimum=1)
    validate_integer("iterations", iterations, minimum=1)
    validate_integer("restarts", restarts, minimum=1)
    points = _validate_finite("features", feature_tensor)
    # Distances are computed from dot products, which lose precision far from the origin.
    origin = 0.0 if spherical else points.mean(0)
    points = _normalize_points(points) if spherical else (points - origin).float().contiguous()
    clustering = _run_kmeans(
        points, k, spherical=spherical, iterations=iterations, restarts=restarts, seed=seed
    )
    centroids = (clustering.centroids + origin).to(feature_tensor.dtype)
    return convert_like(centroids, features), convert_like(clustering.assignments, features)


def expand_head[Array](
    features: Array,
    prototypes: Array,
    new_classes: int,
    *,
    anchored: bool = True,
    restarts: int = 8,
    seed: int = 0,
) -> Array:
    """Find prototypes for the classes in `features` that `prototypes` does not cover.

    Args:
        features: An unnormalized tensor, NumPy array or CuPy array, (N, D).
        prototypes: The known classes' unnormalized prototypes, (K, D).
        new_classes: The number of new prototypes, from 0 to N.
        anchored: If true, run spherical k-means with `prototypes` as fixed centroids, so they
            should lie near their class means. If false, use DMCL's equation 4: find
            K + `new_classes` free centroids and keep those least similar to any prototype.
        restarts: The number of k-means runs. The run with the lowest inertia is used.
        seed: The seed of the initialization. The global random state is not used.

    Returns:
        The normalized new prototypes (new_classes, D), in the array library of `features`.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If an input is empty or not finite, shapes or devices do not match, or a count
            is out of range.
    """
    feature_tensor, prototype_tensor = validate_head_inputs(features, prototypes)
    new_class_count = _validate_cluster_count("new_classes", new_classes, feature_tensor, minimum=0)
    validate_integer("restarts", restarts, minimum=1)
    points = _normalize_points(_validate_finite("features", feature_tensor))
    known_centroids = _normalize_points(_validate_finite("prototypes", prototype_tensor))
    if new_class_count == 0:
        new_centroids = known_centroids[:0]
    elif anchored:
        new_centroids = _run_kmeans(
            points, new_class_count, known_centroids, spherical=True, restarts=restarts, seed=seed
        ).centroids
    else:
        k = min(len(known_centroids) + new_class_count, len(points))
        candidates = _run_kmeans(points, k, spherical=True, restarts=restarts, seed=seed).centroids
        distances, _ = find_nearest_centroid(candidates, known_centroids)
        new_centroids = candidates[distances.topk(new_class_count).indices]
    return convert_like(new_centroids.to(prototype_tensor.dtype), features)


def _run_kmeans(
    points: Tensor,
    k: int,
    fixed_centroids: Tensor | None = None,
    *,
    spherical: bool,
    restarts: int,
    seed: int,
    iterations: int = _DEFAULT_ITERATIONS,
) -> Clustering:
    """Return the clustering with the lowest inertia among `restarts` runs."""
    generator = torch.Generator().manual_seed(seed)
    fixed_centroids = points[:0] if fixed_centroids is None else fixed_centroids
    with torch.autocast(points.device.type, enabled=False):
        fixed_distances = compute_fixed_distances(points, fixed_centroids)
        seeds = seed_restarts(points, k, fixed_distances, generator, restarts)
        if not points.is_cpu:
            # One more step then assigns the points, and refills any empty cluster.
            seeds = refine_restarts(points, seeds, fixed_distances, spherical, iterations)[None]
            iterations = 1
        clusterings = (
            run_lloyd(points, centroids, fixed_distances, spherical, iterations)
            for centroids in seeds
        )
        return min(clusterings, key=lambda clustering: clustering.inertia)


def _normalize_points(points: Tensor) -> Tensor:
    return F.normalize(points, dim=1).float().contiguous()


def _validate_cluster_count(name: str, value: int, features: Tensor, minimum: int) -> int:
    cluster_count = validate_integer(name, value, minimum)
    if cluster_count > len(features):
        raise ValueError(f"{name} is {cluster_count}, but features has only {len(features)} points")
    return cluster_count


def _validate_finite(name: str, x: Tensor) -> Tensor:
    """Require finite values, and return `x` detached in the accumulation dtype."""
    if not all(map(math.isfinite, x.detach().aminmax())):
        raise ValueError(f"{name} must be finite, but contains NaN or infinity")
    return x.detach().to(get_accumulation_dtype(x.dtype))
