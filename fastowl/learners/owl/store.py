"""The sample store: one embedding and its metadata per sample, in order of arrival."""

from dataclasses import dataclass, fields, replace
from enum import IntEnum

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# The target of a sample that no class explains.
PENDING = -1
# Values of `SampleStore.parents` that are not row indices.
NO_PARENT = -1
STALE_PARENT = -2


class Origin(IntEnum):
    """How a sample got its class, from the most to the least reliable. Files hold the values."""

    LABELED = 0
    DISCOVERED = 1  # Part of its class when `discover` or `split` created that class.
    ASSIGNED = 2  # Added to an existing class by `discover`, which may revise it.
    PENDING = 3


@dataclass(frozen=True)
class SampleStore:
    """Immutable columns with one row per sample.

    Attributes:
        embeddings: (N, D) float16 L2-normalized features.
        hashes: (N,) int64 content hashes.
        groups: (N,) int64 hashes of the caller's group identifiers, or `NO_GROUP`.
        targets: (N,) int64 component indices, or `PENDING`.
        origins: (N,) int8 values of `Origin`.
        sessions: (N,) int64 index of the call that gave the sample.
        parents: (N,) int64 row of the nearest sample with the same target and a lower hash,
            `NO_PARENT`, or `STALE_PARENT` until `link_parents` has run.
        parent_distances: (N,) float32 squared distance to that sample.
        names: (N,) objects: each sample's path, or its index in the call that gave it.
    """

    embeddings: Tensor
    hashes: Tensor
    groups: Tensor
    targets: Tensor
    origins: Tensor
    sessions: Tensor
    parents: Tensor
    parent_distances: Tensor
    names: NDArray[np.object_]

    @staticmethod
    def from_batch(
        embeddings: Tensor, hashes: Tensor, groups: Tensor, names: NDArray[np.object_], session: int
    ) -> "SampleStore":
        """Create a store of pending samples on the device of `embeddings`."""
        hashes = hashes.to(embeddings.device)
        return SampleStore(
            embeddings=embeddings.half(),
            hashes=hashes,
            groups=groups.to(embeddings.device),
            targets=torch.full_like(hashes, PENDING),
            origins=torch.full_like(hashes, Origin.PENDING, dtype=torch.int8),
            sessions=torch.full_like(hashes, session),
            parents=torch.full_like(hashes, STALE_PARENT),
            parent_distances=torch.full_like(hashes, torch.inf, dtype=torch.float32),
            names=names,
        )

    @staticmethod
    def create_empty(feature_dim: int, device: torch.device) -> "SampleStore":
        """Create a store without rows."""
        hashes = torch.empty(0, dtype=torch.int64)
        embeddings = torch.empty(0, feature_dim, device=device)
        return SampleStore.from_batch(embeddings, hashes, hashes, np.empty(0, dtype=object), 0)

    def __len__(self) -> int:
        return len(self.hashes)

    def get_tensors(self) -> dict[str, Tensor]:
        """Return every column but `names`."""
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name != "names"}

    def select_rows(self, mask: Tensor) -> "SampleStore":
        """Keep the rows where (N,) `mask` is true."""
        rows = mask.nonzero()[:, 0]
        if len(rows) == len(self):
            return self
        new_indices = torch.where(mask, mask.cumsum(0) - 1, STALE_PARENT)
        parents = torch.where(
            self.parents >= 0, new_indices[self.parents.clamp_min(0)], self.parents
        )
        columns = self.get_tensors() | {"parents": parents}
        selected = {name: column.index_select(0, rows) for name, column in columns.items()}
        return SampleStore(**selected, names=self.names[rows.cpu().numpy()])

    def append_rows(self, other: "SampleStore") -> "SampleStore":
        """Append the rows of `other`, whose parents become stale."""
        appended = other.get_tensors() | {"parents": torch.full_like(other.parents, STALE_PARENT)}
        columns = {
            name: torch.cat([tensor, appended[name]]) for name, tensor in self.get_tensors().items()
        }
        return SampleStore(**columns, names=np.concatenate([self.names, other.names]))

    def renumber_targets(self, is_kept: Tensor) -> "SampleStore":
        """Close the gaps that the empty components leave, where (K,) `is_kept` is false."""
        new_targets = (is_kept.cumsum(0) - 1)[self.targets]
        return replace(self, targets=new_targets.masked_fill(self.targets == PENDING, PENDING))

    def relabel_rows(
        self, mask: Tensor, targets: Tensor | int, origin: Origin | None = None
    ) -> "SampleStore":
        """Set the target, and any `origin`, of the rows where (N,) `mask` is true."""
        new_targets = torch.where(mask, targets, self.targets)
        is_moved = new_targets != self.targets
        is_stale = is_moved | (is_moved[self.parents.clamp_min(0)] & (self.parents >= 0))
        origins = self.origins if origin is None else self.origins.masked_fill(mask, origin)
        return replace(
            self,
            targets=new_targets,
            origins=origins.masked_fill(new_targets == PENDING, Origin.PENDING),
            parents=self.parents.masked_fill(is_stale, STALE_PARENT),
        )
