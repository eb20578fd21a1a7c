"""Observations: the sets of stored samples that count as one independent sample."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fastowl.learners.hashing import NO_GROUP, combine_hashes, find_first_occurrences
from fastowl.learners.owl.store import SampleStore
from fastowl.stats.moments import ClassMoments

_CHUNK_SIZE = 2**14


@dataclass(frozen=True)
class Observations:
    """A partition of a store's rows: classmates that are near-duplicates or share a group.

    The M observations are sorted by `keys`, so their order is random but not that of arrival.

    Attributes:
        store: The samples. A stale parent joins nothing.
        duplicate_threshold: The scalar squared distance up to which a parent is a near-duplicate.
    """

    store: SampleStore
    duplicate_threshold: Tensor

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def indices(self) -> Tensor:
        """(N,) the observation of each row."""
        return self._partition[0]

    @property
    def keys(self) -> Tensor:
        """(M,) hashes of each observation's members."""
        return self._partition[1]

    @cached_property
    def sizes(self) -> Tensor:
        """(M,) the number of rows in each observation."""
        return torch.bincount(self.indices, minlength=len(self))

    @cached_property
    def representatives(self) -> Tensor:
        """(M,) the row with the lowest hash in each observation."""
        return self._sorted_rows[self._offsets]

    @cached_property
    def targets(self) -> Tensor:
        """(M,) each observation's class, or `PENDING`."""
        return self.store.targets[self.representatives]

    @cached_property
    def origins(self) -> Tensor:
        """(M,) the most reliable `Origin` among each observation's rows."""
        return self.reduce_rows(self.store.origins.long(), "amin")

    @cached_property
    def sessions(self) -> Tensor:
        """(M,) the latest session among each observation's rows."""
        return self.reduce_rows(self.store.sessions, "amax")

    @cached_property
    def labeled_keys(self) -> Tensor:
        """(M,) hashes of each observation's members and class."""
        return combine_hashes(self.keys, self.targets)

    def reduce_rows(self, values: Tensor, reduction: str) -> Tensor:
        """Reduce (N,) `values` over each observation with a `scatter_reduce` reduction."""
        result = values.new_zeros(len(self))
        return result.scatter_reduce_(0, self.indices, values, reduction, include_self=False)

    def compute_features(self, selected: Tensor) -> Tensor:
        """Return the (S, D) float32 mean embedding of each of the `selected` observations."""
        sizes = self.sizes[selected]
        observation_indices = torch.repeat_interleave(sizes)
        if len(observation_indices) == len(selected):
            return self.store.embeddings.index_select(0, self.representatives[selected]).float()
        starts = self._offsets[selected] - (sizes.cumsum(0) - sizes)
        rows = self._sorted_rows[
            starts[observation_indices]
            + torch.arange(len(observation_indices), device=observation_indices.device)
        ]
        shape = len(selected), self.store.embeddings.shape[1]
        sums = self.store.embeddings.new_zeros(shape, dtype=torch.float32)
        for row_chunk, index_chunk in zip(
            rows.split(_CHUNK_SIZE), observation_indices.split(_CHUNK_SIZE), strict=True
        ):
            sums.index_add_(
                0, index_chunk, self.store.embeddings.index_select(0, row_chunk).float()
            )
        return sums.div_(sizes[:, None])

    def compute_moments(self, mask: Tensor, class_count: int) -> ClassMoments:
        """Compute the moments of the observations where (M,) `mask` is true; none is pending."""
        selected = mask.nonzero()[:, 0]
        first, *others = selected[self.targets[selected].argsort(stable=True)].split(_CHUNK_SIZE)

        def compute_chunk(chunk: Tensor) -> ClassMoments:
            return ClassMoments.from_samples(
                self.compute_features(chunk), self.targets[chunk], class_count
            )

        moments = compute_chunk(first)
        for chunk in others:
            moments = moments.add_moments(compute_chunk(chunk))
        return moments

    @cached_property
    def _partition(self) -> tuple[Tensor, Tensor]:
        store = self.store
        rows = torch.arange(len(store), device=store.hashes.device)
        is_duplicate = (store.parents >= 0) & (store.parent_distances <= self.duplicate_threshold)
        group_heads = find_first_occurrences(combine_hashes(store.groups, store.targets))
        duplicate_edges = torch.where(is_duplicate, store.parents, rows)
        group_edges = torch.where(store.groups != NO_GROUP, group_heads, rows)
        components = _find_connected_components(torch.stack([duplicate_edges, group_edges]))
        roots, indices = components.unique(return_inverse=True)
        keys, order = torch.zeros_like(roots).index_add_(0, indices, store.hashes).sort(stable=True)
        return order.argsort()[indices], keys

    @cached_property
    def _sorted_rows(self) -> Tensor:
        rows = self.store.hashes.argsort(stable=True)
        return rows[self.indices[rows].argsort(stable=True)]

    @cached_property
    def _offsets(self) -> Tensor:
        return self.sizes.cumsum(0) - self.sizes


def _find_connected_components(neighbors: Tensor) -> Tensor:
    """Return the lowest node of each node's component; node i has edges to `neighbors[:, i]`."""
    roots = torch.arange(neighbors.shape[1], device=neighbors.device)
    while True:
        # Hooking roots and shortcutting converges in a logarithmic number of iterations.
        source_roots, neighbor_roots = (
            roots.expand_as(neighbors).flatten(),
            roots[neighbors].flatten(),
        )
        if torch.equal(source_roots, neighbor_roots):
            return roots
        roots = roots.scatter_reduce(
            0, source_roots.maximum(neighbor_roots), source_roots.minimum(neighbor_roots), "amin"
        )
        for _ in range(len(roots).bit_length()):
            roots = roots[roots]
