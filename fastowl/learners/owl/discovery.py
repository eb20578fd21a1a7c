"""Adding unlabeled samples to a model, and splitting its classes."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fastowl.learners.hashing import mask_first_occurrences
from fastowl.learners.owl.config import DiscoveryConfig
from fastowl.learners.owl.history import count_discovered_samples
from fastowl.learners.owl.mixture import KnownClasses
from fastowl.learners.owl.model import OwlModel, score_held_out
from fastowl.learners.owl.observations import Observations
from fastowl.learners.owl.refit import group_samples, refit_model
from fastowl.learners.owl.search import ClusterSearch
from fastowl.learners.owl.store import PENDING, Origin, SampleStore
from fastowl.stats.whitening import WhiteningTransform
from fastowl_kernels import matmul_topk

_CHUNK_SIZE = 2**14
# Without known classes, points are centered on this fraction of their mean, so that a batch of one
# class keeps a direction.
_CENTERING_FRACTION = 0.9
_SEARCHED_SAMPLES_PER_CLASS = 30
_SAMPLING_OFFSET = 0.05
# The target of a row that the search does not decide.
_UNCHANGED = -2


@dataclass(frozen=True)
class Discoverer:
    """The settings of one `discover` or `split` call.

    Attributes:
        max_samples: The bound on the store; see `refit_model`.
        generator: A CPU generator.
        config: The constants of the search.
    """

    max_samples: int
    generator: torch.Generator
    config: DiscoveryConfig

    def add_unlabeled_samples(
        self, model: OwlModel, batch: SampleStore, class_count: int | None
    ) -> tuple[OwlModel, int]:
        """Search `batch`, with the samples that wait in the store, for new classes.

        Args:
            model: The current model, which may have no components.
            batch: Pending samples, of a session later than any in the store.
            class_count: The number of new classes, at most the size of `batch`, or None.

        Returns:
            The new model, and the number of classes that it appends.
        """
        store, records = model.store, model.folded.records
        is_distinct = mask_first_occurrences(batch.hashes)
        is_new = is_distinct & ~torch.isin(batch.hashes, torch.cat([store.hashes, records.hashes]))
        if not class_count and not is_new.any():
            return model, 0
        # Samples that already define a class stay in it. They only give the search their context,
        # without which the rest of a repeated batch would look like a batch of outliers.
        revisable_hashes = store.hashes[store.origins >= Origin.ASSIGNED]
        is_context = (
            is_distinct & ~is_new & ~torch.isin(batch.hashes, revisable_hashes) & (not class_count)
        )
        is_searched = self._select_searched_samples(model, batch, is_new | is_context, class_count)
        sessions = store.sessions.masked_fill(
            torch.isin(store.hashes, batch.hashes) & (store.targets == PENDING), batch.sessions[0]
        )
        observations = group_samples(
            replace(store, sessions=sessions).append_rows(batch.select_rows(is_searched)),
            model.folded,
        )
        is_kept = F.pad(is_new[is_searched], (len(store), 0), value=True)

        if class_count and (observations.targets == PENDING).sum() < class_count:
            # Too few distinct samples: each class gets one sample of the batch, copies included.
            rows = torch.arange(len(batch), device=is_new.device)
            founders = batch.relabel_rows(
                rows >= 0, rows + model.component_count, Origin.DISCOVERED
            )
            store = store.append_rows(founders.select_rows(rows < class_count))
            return refit_model(
                model, store, self.max_samples, new_class_count=class_count
            ), class_count

        targets = self._search_observations(model, observations, class_count)
        targets = targets.masked_fill(~is_kept, _UNCHANGED)
        if not self.max_samples:
            is_large = model.moments.counts > self.config.max_folded_class_size
            targets.masked_fill_(torch.isin(targets, is_large.nonzero()[:, 0]), PENDING)
        min_size = 1 if class_count else self.config.min_cluster_size
        store, new_count = _apply_targets(
            observations.store, targets, model.component_count, min_size
        )
        model = refit_model(
            model, store.select_rows(is_kept), self.max_samples, new_class_count=new_count
        )
        if (is_new & ~is_searched).any() and model.component_count:
            model = self._assign_samples(model, batch.select_rows(is_new & ~is_searched))
        return model, new_count

    def split_class(self, model: OwlModel, class_index: int, part_count: int) -> OwlModel:
        """Cluster a class's stored observations, and make new classes of all parts but one.

        Its folded samples cannot be divided, so they are dropped.

        Raises:
            ValueError: If the store has fewer than `part_count` observations of the class.
        """
        observations, is_split = model.observations, model.class_indices == class_index
        is_member = observations.targets == model.class_components[class_index]
        members = is_member.nonzero()[:, 0]
        if len(members) < part_count:
            raise ValueError(
                f"count is {part_count}, but the sample store has {len(members)} distinct samples "
                f"of that class (max_samples={self.max_samples})"
            )
        # The class's own scatter would whiten away the very differences between its parts.
        other_moments = model.moments.subtract_moments(
            observations.compute_moments(is_member, model.component_count)
        )
        features = observations.compute_features(members)
        points = WhiteningTransform(
            _CENTERING_FRACTION * features.mean(0), other_moments.whitening.matrix
        )(features)
        searched = points[: max(self.config.max_searched_samples, part_count)]
        zeros = searched.new_zeros(len(searched))
        search = ClusterSearch(
            searched,
            KnownClasses(points[:0], points[:0], zeros[:0]),
            zeros,
            zeros,
            zeros[:0],
            self.generator,
            self.config,
        )
        parts = search.assign_points(part_count)
        weights = F.one_hot(parts + 1, part_count + 1)[:, 1:].to(points)
        nearest = matmul_topk(points, F.normalize(weights.T @ searched), 1)[1][:, 0]
        parts = F.pad(parts, (0, len(points) - len(parts)), value=-1)
        parts = torch.where(parts >= 0, parts, nearest)

        # Labeled samples decide which part keeps the name, and then size does.
        votes = 1 + len(members) * (observations.origins[members] == Origin.LABELED)
        ranks = (
            parts.new_zeros(part_count)
            .index_add_(0, parts, votes)
            .argsort(descending=True, stable=True)
            .argsort()
        )
        new_targets = torch.where(ranks > 0, model.component_count + ranks - 1, _UNCHANGED)[parts]
        targets = torch.full_like(observations.keys, _UNCHANGED).index_copy_(
            0, members, new_targets
        )[observations.indices]
        store = model.store.relabel_rows(targets != _UNCHANGED, targets, Origin.DISCOVERED)
        is_assigned = is_member[observations.indices] & (store.origins == Origin.ASSIGNED)
        store = store.relabel_rows(is_assigned, store.targets, Origin.DISCOVERED)
        folded = model.folded.clear_classes(is_split)
        return refit_model(
            model, store, self.max_samples, folded=folded, new_class_count=part_count - 1
        )

    def _select_searched_samples(
        self, model: OwlModel, batch: SampleStore, is_eligible: Tensor, class_count: int | None
    ) -> Tensor:
        """Sample a large batch, preferring unfamiliar samples so that small classes still show."""
        limit = max(
            self.config.max_searched_samples, _SEARCHED_SAMPLES_PER_CLASS * (class_count or 0)
        )
        if len(batch) <= limit:
            return is_eligible
        p_values = torch.cat(
            [model.compute_p_values(chunk.float()) for chunk in batch.embeddings.split(_CHUNK_SIZE)]
        )
        draws = torch.rand(len(batch), generator=self.generator).to(p_values.device)
        keys = (draws * (_SAMPLING_OFFSET + p_values)).masked_fill(~is_eligible, torch.inf)
        return is_eligible & (keys.argsort().argsort() < limit)

    def _search_observations(
        self, model: OwlModel, observations: Observations, class_count: int | None
    ) -> Tensor:
        """Return a target for each row of `observations.store`, which extends `model.store`."""
        previous, limit = model.observations, self.config.max_revisited_observations
        is_pending = observations.targets == PENDING
        current_count = int(
            (is_pending & (observations.sessions == observations.sessions.max())).sum()
        )
        pending = _select_latest(
            observations, is_pending, current_count + max(limit, class_count or 0)
        )
        assigned = _select_latest(previous, previous.origins == Origin.ASSIGNED, limit)
        features = torch.cat(
            [observations.compute_features(pending), previous.compute_features(assigned)]
        )
        samples = observations.store.embeddings[observations.representatives[pending]]
        p_values = model.compute_p_values(samples.float())
        if len(assigned):
            scores = score_held_out(model.detector, previous, assigned).scores.amax(1)
            p_values = torch.cat([p_values, model.calibration.compute_p_values(scores)])

        if model.component_count:
            points, means = model.moments.whitening(features), model.moments.whitened_means
        else:
            points, means = features - _CENTERING_FRACTION * features.mean(0), features[:0]
        counts, assigned_targets = model.moments.counts, previous.targets[assigned]
        known = KnownClasses(
            means=means,
            sums=(means * counts[:, None]).index_add_(
                0, assigned_targets, points[len(pending) :], alpha=-1
            ),
            counts=(counts - torch.bincount(assigned_targets, minlength=len(counts))).float(),
        )
        sessions = torch.cat([observations.sessions[pending], previous.sessions[assigned]])
        search = ClusterSearch(
            points,
            known,
            p_values,
            sessions,
            count_discovered_samples(model),
            self.generator,
            self.config,
        )
        pending_targets, assigned_targets = search.assign_points(class_count).split(
            [len(pending), len(assigned)]
        )
        targets = _expand_to_rows(observations, pending, pending_targets)
        targets[: len(model.store)].clamp_min_(
            _expand_to_rows(previous, assigned, assigned_targets)
        )
        return targets

    def _assign_samples(self, model: OwlModel, batch: SampleStore) -> OwlModel:
        """Add each familiar sample of `batch` to its nearest component, and the rest as pending."""
        directions, targets = F.normalize(model.moments.whitened_means), []
        for chunk in batch.embeddings.split(_CHUNK_SIZE):
            features = chunk.float()
            nearest = matmul_topk(model.moments.whitening(features), directions, 1)[1][:, 0]
            is_unfamiliar = model.compute_p_values(features) < self.config.min_assignment_p_value
            targets.append(nearest.masked_fill(is_unfamiliar, PENDING))
        batch = batch.relabel_rows(batch.targets == PENDING, torch.cat(targets), Origin.ASSIGNED)
        return refit_model(model, model.store.append_rows(batch), self.max_samples)


def _select_latest(observations: Observations, mask: Tensor, count: int) -> Tensor:
    selected = mask.nonzero()[:, 0]
    return selected[observations.sessions[selected].argsort(descending=True, stable=True)[:count]]


def _expand_to_rows(observations: Observations, selected: Tensor, targets: Tensor) -> Tensor:
    """Give the rows of the `selected` observations their `targets`, and the rest `_UNCHANGED`."""
    return torch.full_like(observations.keys, _UNCHANGED).index_copy_(0, selected, targets)[
        observations.indices
    ]


def _apply_targets(
    store: SampleStore, targets: Tensor, known_count: int, min_size: float
) -> tuple[SampleStore, int]:
    """Relabel `store`, numbering the clusters of `min_size` rows or more by decreasing size."""
    is_clustered = targets >= known_count
    clusters = targets[is_clustered] - known_count
    sizes = torch.bincount(clusters)
    ranks = sizes.argsort(descending=True, stable=True).argsort()
    targets = targets.masked_scatter(
        is_clustered, torch.where(sizes >= min_size, known_count + ranks, PENDING)[clusters]
    )
    store = store.relabel_rows(targets != _UNCHANGED, targets, Origin.ASSIGNED)
    return store.relabel_rows(targets >= known_count, targets, Origin.DISCOVERED), int(
        (sizes >= min_size).sum()
    )
