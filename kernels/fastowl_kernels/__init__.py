"""Tuned forward and backward passes on tensors.

The names exported here and by `fastowl_kernels.inference` are the supported API. `torch_backend`
and `triton_backend` implement the kernels of `fastowl.ops` and are internal to it.
"""

from fastowl_kernels.batched_kmeans import refine_restarts
from fastowl_kernels.common import split_range
from fastowl_kernels.hardware import get_fastest_dtype, has_onednn, has_triton
from fastowl_kernels.kmeans import (
    Clustering,
    compute_fixed_distances,
    find_nearest_centroid,
    run_lloyd,
    seed_centroids,
    seed_restarts,
)
from fastowl_kernels.matmul import matmul
from fastowl_kernels.topk import matmul_topk

__all__ = [
    "Clustering",
    "compute_fixed_distances",
    "find_nearest_centroid",
    "get_fastest_dtype",
    "has_onednn",
    "has_triton",
    "matmul",
    "matmul_topk",
    "refine_restarts",
    "run_lloyd",
    "seed_centroids",
    "seed_restarts",
    "split_range",
]
