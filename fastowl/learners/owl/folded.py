"""The summary of the samples that no longer fit in the sample store."""

from dataclasses import dataclass, fields, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from fastowl.learners.owl.factors import FACTOR_RANK, compress_rows, compute_factors
from fastowl.learners.owl.observations import Observations
from fastowl.stats.class_statistics import compute_within_class_ranks
from fastowl.stats.moments import ClassMoments

_MAX_RECORDS_PER_CLASS = 512


@dataclass(frozen=True)
class FoldedRecords:
    """One record for each of a bounded number of folded samples per class, without embeddings.

    Attributes:
        hashes: (N,) content hashes, so that a repeated sample is not counted again.
        targets: (N,) component indices.
        origins: (N,) values of `Origin`.
        is_removable: (N,) whether the sample was an observation by itself, and can be subtracted.
        scores: (N,) the leave-one-out detector score when it was folded, or NaN.
        class_counts: (N,) the number of components at that time.
    """

    hashes: Tensor
    targets: Tensor
    origins: Tensor
    is_removable: Tensor
    scores: Tensor
    class_counts: Tensor

    def select_rows(self, mask: Tensor) -> "FoldedRecords":
        """Keep the records where (N,) `mask` is true."""
        return FoldedRecords(*(getattr(self, field.name)[mask] for field in fields(self)))

    def append_rows(self, other: "FoldedRecords") -> "FoldedRecords":
        """Add `other`. A full class keeps the records with scores, and then the newest."""
        columns = (torch.cat([getattr(other, x.name), getattr(self, x.name)]) for x in fields(self))
        records = FoldedRecords(*columns)
        order = records.scores.isnan().byte().argsort(stable=True)
        return records.select_rows(
            compute_within_class_ranks(records.targets, order) < _MAX_RECORDS_PER_CLASS
        )


@dataclass(frozen=True)
class FoldedSummary:
    """The `moments`, (K, R, D) scatter `factors` and `records` of the folded samples."""

    moments: ClassMoments
    factors: Tensor
    records: FoldedRecords

    @staticmethod
    def create_empty(class_count: int, feature_dim: int, device: torch.device) -> "FoldedSummary":
        """Create the summary of no samples."""
        features = torch.empty(0, feature_dim, device=device)
        indices = torch.empty(0, dtype=torch.int64, device=device)
        return FoldedSummary(
            ClassMoments.from_samples(features, indices, class_count),
            features.new_zeros(()).expand(class_count, min(FACTOR_RANK, feature_dim), feature_dim),
            FoldedRecords(
                indices, indices, indices.char(), indices.bool(), indices.float(), indices
            ),
        )

    @cached_property
    def observation_count(self) -> int:
        """The number of folded observations."""
        return int(self.moments.counts.sum())

    def fold_observations(
        self, observations: Observations, mask: Tensor, scores: Tensor
    ) -> "FoldedSummary":
        """Add the observations where (M,) `mask` is true, with their (M,) calibration `scores`."""
        moments, store, indices = self.moments, observations.store, observations.indices
        components = observations.targets[mask].unique()
        factors = compute_factors(observations, mask, components, self.factors, moments)
        row_scores = torch.full_like(store.parent_distances, torch.nan)
        records = FoldedRecords(
            hashes=store.hashes,
            targets=store.targets,
            origins=store.origins,
            is_removable=(observations.sizes == 1)[indices],
            scores=row_scores.index_copy_(0, observations.representatives, scores),
            class_counts=torch.full_like(store.targets, len(moments)),
        )
        return FoldedSummary(
            moments.add_moments(observations.compute_moments(mask, len(moments))),
            self.factors.index_copy(0, components, factors),
            self.records.append_rows(records.select_rows(mask[indices])),
        )

    def subtract_records(self, mask: Tensor, features: Tensor) -> "FoldedSummary":
        """Remove the removable records where `mask` is true, given their (S, D) `features`.

        `factors` cannot be downdated, so they keep the removed samples' directions.
        """
        if not len(features):
            return self
        removed = ClassMoments.from_samples(features, self.records.targets[mask], len(self.moments))
        moments = self.moments.subtract_moments(removed)
        summary = FoldedSummary(moments, self.factors, self.records.select_rows(~mask))
        return summary.clear_classes(moments.counts == 0)

    def clear_classes(self, mask: Tensor) -> "FoldedSummary":
        """Empty the components where (K,) `mask` is true. Their part of the scatter stays."""
        counts = self.moments.counts.masked_fill(mask, 0)
        if not counts.any():
            return self._create_empty_like(len(mask))
        moments = replace(self.moments, counts=counts, means=self.moments.means * ~mask[:, None])
        records = self.records.select_rows(~mask[self.records.targets])
        return FoldedSummary(moments, self.factors * ~mask[:, None, None], records)

    def merge_classes(self, sources: Tensor, destination: Tensor) -> "FoldedSummary":
        """Move the samples of the (S,) components `sources` to the (1,) component `destination`."""
        if not self.observation_count:
            return self
        destinations = torch.arange(len(self.moments), device=sources.device)
        destinations[sources] = destination
        moments, merged = (
            self.moments.merge_classes(destinations),
            torch.cat([destination, sources]),
        )
        steps = self.moments.means[merged] - moments.means[destination]
        steps *= self.moments.counts[merged, None].sqrt()
        rows = torch.cat([self.factors[merged].flatten(0, 1), steps])
        factors = self.factors.index_fill(0, sources, 0).index_copy_(
            0, destination, compress_rows(rows[None])
        )
        records = replace(self.records, targets=destinations[self.records.targets])
        return FoldedSummary(moments, factors, records)

    def pad_classes(self, class_count: int) -> "FoldedSummary":
        """Append empty components up to `class_count`."""
        if class_count == len(self.moments):
            return self
        if not self.observation_count:
            return self._create_empty_like(class_count)
        factors = F.pad(self.factors, (0, 0, 0, 0, 0, class_count - len(self.moments)))
        return FoldedSummary(self.moments.pad_classes(class_count), factors, self.records)

    def select_classes(self, mask: Tensor) -> "FoldedSummary":
        """Delete the components where (K,) `mask` is false, which must be empty, and renumber."""
        if not self.observation_count:
            return self._create_empty_like(int(mask.sum()))
        records = replace(self.records, targets=(mask.cumsum(0) - 1)[self.records.targets])
        return FoldedSummary(self.moments.select_classes(mask), self.factors[mask], records)

    def _create_empty_like(self, class_count: int) -> "FoldedSummary":
        return self.create_empty(class_count, self.factors.shape[2], self.factors.device)
