"""Near-duplicate detection.

Each sample links to its nearest classmate with a lower hash. The links do not depend on a threshold
or on the order of arrival, and those shorter than the current threshold join near-duplicates.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fastowl.learners.owl.store import NO_PARENT, PENDING, STALE_PARENT, SampleStore
from fastowl.stats.moments import ClassMoments
from fastowl_kernels import matmul, split_range

# Parents are searched on this many leading coordinates, and their distances are then exact.
_SEARCH_DIM = 128
# Parents come from this many lowest hashes of a class, which keeps the search linear. A duplicate
# that this misses is a negligible part of so large a class.
_MAX_PARENT_CANDIDATES = 4096
_TILE_ELEMENTS = 2**21
_CHUNK_SIZE = 2048

_MAX_PAIR_COUNT = 1024
_MIN_PAIR_COUNT = 4
# Near-duplicates are within this fraction of the median squared distance between classmates,
_MAX_CLASSMATE_FRACTION = 0.2
# or of that between any two samples while there are no classmates,
_MAX_UNLABELED_FRACTION = 0.04
# and so close that two independent samples are that close with at most this probability.
_CHANCE_PROBABILITY = 1e-5
# Covers float16 rounding, so that rescaled copies are always near-duplicates.
_MIN_THRESHOLD = 1e-7


def link_parents(store: SampleStore) -> SampleStore:
    """Recompute the stale parents, and those of the samples that a stale row is now nearest to."""
    is_stale = store.parents == STALE_PARENT
    rows = torch.isin(store.targets, store.targets[is_stale].unique()).nonzero()[:, 0]
    if not len(rows):
        return store
    rows = rows[store.hashes[rows].argsort(stable=True)]
    rows = rows[store.targets[rows].argsort(stable=True)]
    targets, sizes = store.targets[rows].unique_consecutive(return_counts=True)
    positions = torch.empty_like(store.parents)
    positions[rows] = torch.arange(len(rows), device=rows.device) - (
        sizes.cumsum(0) - sizes
    ).repeat_interleave(sizes)
    stale_counts = is_stale[rows].cumsum(0)[sizes.cumsum(0) - 1].diff(prepend=sizes.new_zeros(1))
    # The position of each row's current parent within its class.
    parent_positions = positions[store.parents[rows].clamp_min(0)].masked_fill(
        store.parents[rows] < 0, NO_PARENT
    )
    parents, size_list = store.parents.clone(), sizes.tolist()
    for target, class_rows, current, stale in zip(
        targets.tolist(),
        rows.split(size_list),
        parent_positions.split(size_list),
        positions[rows[is_stale[rows]]].split(stale_counts.tolist()),
        strict=True,
    ):
        points = store.embeddings[:, :_SEARCH_DIM].index_select(0, class_rows).float()
        limit = len(points) if target == PENDING else _MAX_PARENT_CANDIDATES
        nearest = _update_class_parents(points - points.mean(0), current, stale, limit)
        parents[class_rows] = class_rows[nearest].masked_fill(nearest < 0, NO_PARENT)

    distances = store.parent_distances.masked_fill(parents < 0, torch.inf)
    changed_rows = ((parents != store.parents) & (parents >= 0)).nonzero()[:, 0]
    for chunk in changed_rows.split(_CHUNK_SIZE):
        distances[chunk] = _compute_differences(store, chunk, parents[chunk]).square_().sum(1)
    return replace(store, parents=parents, parent_distances=distances)


def estimate_duplicate_threshold(store: SampleStore, folded: ClassMoments) -> Tensor:
    """Return the squared distance up to which two samples are near-duplicates.

    It follows the distances between classmates: in `store`, or in `folded` if that has more.
    """
    rows = store.hashes.argsort(stable=True)
    by_class = rows[store.targets[rows].argsort(stable=True)]
    first, second = by_class[:-1], by_class[1:]
    is_pair = (store.targets[first] == store.targets[second]) & (store.targets[first] != PENDING)
    first, second, max_fraction = first[is_pair], second[is_pair], _MAX_CLASSMATE_FRACTION

    folded_count = int(folded.degrees_of_freedom)
    if folded_count >= max(_MIN_PAIR_COUNT, len(first)):
        total = folded.scatter.trace().clamp_min(1e-12)
        overlap = (folded.scatter / total).square().sum() - 1 / folded_count
        return _compute_threshold(2 * total / folded_count, overlap, max_fraction)
    if len(first) < _MIN_PAIR_COUNT:
        first, second, max_fraction = rows[:-1], rows[1:], _MAX_UNLABELED_FRACTION
    if len(first) < _MIN_PAIR_COUNT:
        return store.parent_distances.new_tensor(_MIN_THRESHOLD)

    sample = (store.hashes[second] & 0xFFFFFFFF).argsort(stable=True)[:_MAX_PAIR_COUNT]
    first, second = first[sample], second[sample]
    differences = _compute_differences(store, first, second)
    directions = F.normalize(differences, dim=1)
    is_disjoint = (
        (first[:, None] != second) & (second[:, None] != first) & (first[:, None] != first)
    )
    overlap = (matmul(directions, directions.T).square_() * is_disjoint).sum() / is_disjoint.sum()
    return _compute_threshold(differences.square().sum(1).median(), overlap, max_fraction)


def _compute_threshold(typical_distance: Tensor, overlap: Tensor, max_fraction: float) -> Tensor:
    """Scale `typical_distance`, given the mean squared cosine `overlap` between differences."""
    # Squared distances are about chi-squared with 1 / overlap degrees of freedom. This inverts the
    # Chernoff bound on their lower tail, so few effective dimensions give a small fraction.
    fraction = _CHANCE_PROBABILITY ** (2 * overlap.clamp_min(0)) / torch.e
    return (typical_distance * fraction.clamp_max(max_fraction)).clamp_min(_MIN_THRESHOLD)


def _compute_differences(store: SampleStore, first: Tensor, second: Tensor) -> Tensor:
    return store.embeddings.index_select(0, first).float() - store.embeddings.index_select(
        0, second
    )


def _update_class_parents(points: Tensor, current: Tensor, stale: Tensor, limit: int) -> Tensor:
    """Return each point's parent position, for one class's `points` in order of hash."""
    positions = torch.arange(len(points), device=points.device)
    _, nearest = _find_nearest_earlier(points, stale, positions[:limit])
    if len(stale) == len(points):
        return nearest
    stale_distances, nearest_stale = _find_nearest_earlier(points, positions, stale[:limit])
    distances = (points - points[current]).square_().sum(1).masked_fill(current < 0, torch.inf)
    is_nearer = (stale_distances < distances) & (nearest_stale < limit)
    return torch.where(is_nearer, nearest_stale, current).index_copy_(0, stale, nearest)


def _find_nearest_earlier(points: Tensor, queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """For each of `queries`, find the nearest of the sorted `keys` with a lower position."""
    key_points = points[keys]
    half_norms = key_points.square().sum(1) / 2
    distances, nearest = [], []
    for chunk in split_range(len(queries), max(1, _TILE_ELEMENTS // len(keys))):
        query_points = points[queries[chunk]]
        # With every point as a query, the keys past the chunk cannot be earlier.
        key_count = chunk.stop if len(queries) == len(points) else len(keys)
        products = matmul(query_points, key_points[:key_count].T).sub_(half_norms[:key_count])
        products.masked_fill_(keys[:key_count] >= queries[chunk, None], -torch.inf)
        best, indices = products.max(1)
        distances.append(query_points.square().sum(1) - 2 * best)
        nearest.append(keys[indices].masked_fill(best.isinf(), NO_PARENT))
    return torch.cat(distances), torch.cat(nearest)
