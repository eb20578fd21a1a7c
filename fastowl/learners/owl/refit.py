"""Updating a model after its samples have changed, at a cost that follows the change."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fastowl.learners.owl.detector import SubspaceDetector
from fastowl.learners.owl.duplicates import estimate_duplicate_threshold, link_parents
from fastowl.learners.owl.factors import compute_factors
from fastowl.learners.owl.folded import FoldedRecords, FoldedSummary
from fastowl.learners.owl.model import OwlModel, score_held_out
from fastowl.learners.owl.observations import Observations
from fastowl.learners.owl.predictor import IGNORED
from fastowl.learners.owl.store import PENDING, Origin, SampleStore
from fastowl.stats.calibration import Calibration
from fastowl.stats.class_statistics import compute_within_class_ranks
from fastowl.stats.moments import ClassMoments

# Up to this many observations, moments are recomputed, so that no rounding error accumulates.
_MAX_RECOMPUTED_OBSERVATIONS = 2048
_MAX_CALIBRATION_SCORES = 4096
# Samples times classes. With many classes, down to a quarter of the samples above are scored.
_MAX_CALIBRATION_ELEMENTS = 2**20
_MAX_CALIBRATION_SCORES_PER_CLASS = 256
# Large classes weigh alike, but one odd sample of a tiny class must not decide the threshold.
_CALIBRATION_PSEUDO_COUNT = 20.0
_MAX_PENDING_SAMPLES = 8192
_MAX_PENDING_FRACTION = 0.25


def refit_model(
    model: OwlModel,
    store: SampleStore,
    max_samples: int,
    *,
    folded: FoldedSummary | None = None,
    new_class_count: int = 0,
) -> OwlModel:
    """Return the model of `store` and `folded`, reusing what did not change in `model`.

    Args:
        model: The previous model.
        store: The new samples. Its targets are components of `model`, or the new ones after them.
        max_samples: Samples past this bound are folded, or dropped if they are pending.
        folded: Replaces `model.folded`.
        new_class_count: The number of components to append, with the next class indices.

    Returns:
        A model without empty components. Its `class_indices` have a gap for each deleted class.
    """
    class_count, component_count = (
        len(model.class_components),
        model.component_count + new_class_count,
    )
    new_indices = torch.arange(
        class_count, class_count + new_class_count, device=store.targets.device
    )
    class_indices = torch.cat([model.class_indices, new_indices])
    folded = (folded or model.folded).pad_classes(component_count)
    store = _limit_pending_samples(_release_unsupported_samples(store, folded), max_samples)
    observations = group_samples(store, folded)
    stored_moments, is_changed = _update_stored_moments(model, observations, component_count)
    is_changed |= folded.moments.counts != F.pad(model.folded.moments.counts, (0, new_class_count))
    previous_indices = torch.arange(component_count, device=is_changed.device)

    is_kept = stored_moments.counts + folded.moments.counts > 0
    if not is_kept.any():
        return OwlModel.create_empty(store.embeddings.shape[1], model.detector_dim, is_kept.device)
    if not is_kept.all():
        observations = replace(observations, store=observations.store.renumber_targets(is_kept))
        stored_moments, folded = (
            stored_moments.select_classes(is_kept),
            folded.select_classes(is_kept),
        )
        class_indices, is_changed = class_indices[is_kept], is_changed[is_kept]
        previous_indices = previous_indices[is_kept]

    moments = stored_moments.add_moments(folded.moments)
    is_class = class_indices != IGNORED
    scores = _compute_calibration_scores(observations, moments, is_class, model.detector_dim)
    calibration = build_calibration(scores, observations.targets, folded.records, is_class)

    is_evicted = _select_evicted_observations(observations, max_samples)
    if is_evicted.any():
        is_changed[observations.targets[is_evicted]] = True
        folded = folded.fold_observations(observations, is_evicted, scores)
        is_stored = (observations.targets != PENDING) & ~is_evicted
        stored_moments = _adjust_moments(
            stored_moments, observations, is_evicted, observations, is_stored, None
        )
        moments = stored_moments.add_moments(folded.moments)
        observations = replace(
            observations, store=observations.store.select_rows(~is_evicted[observations.indices])
        )

    factors = _update_factors(model.factors, previous_indices, is_changed, observations, folded)
    return OwlModel(
        observations,
        stored_moments,
        folded,
        moments,
        factors,
        class_indices,
        calibration,
        model.detector_dim,
    )


def group_samples(store: SampleStore, folded: FoldedSummary) -> Observations:
    """Partition `store` into observations, under the duplicate threshold that its samples imply."""
    return Observations(link_parents(store), estimate_duplicate_threshold(store, folded.moments))


def build_calibration(
    scores: Tensor, targets: Tensor, records: FoldedRecords, is_class: Tensor
) -> Calibration:
    """Combine current (M,) `scores`, NaN where there is none, with those of folded samples."""
    # A score from a model with far fewer classes says little about the current distribution.
    record_weights = (records.class_counts / len(is_class)).clamp_max(1).square()
    weights = torch.cat([torch.ones_like(scores), record_weights])
    scores, targets = torch.cat([scores, records.scores]), torch.cat([targets, records.targets])
    is_used = ~scores.isnan() & is_class[targets]
    return Calibration.from_scores(
        scores[is_used], targets[is_used], weights[is_used], _CALIBRATION_PSEUDO_COUNT
    )


def _release_unsupported_samples(store: SampleStore, folded: FoldedSummary) -> SampleStore:
    """Make assigned samples pending if nothing that defined their class is left."""
    defining_targets = store.targets[store.origins <= Origin.DISCOVERED]
    support = folded.moments.counts + torch.bincount(
        defining_targets, minlength=len(folded.moments)
    )
    return store.relabel_rows(F.pad(support, (0, 1))[store.targets] == 0, PENDING)


def _limit_pending_samples(store: SampleStore, max_samples: int) -> SampleStore:
    """Drop the oldest pending samples past their share of `max_samples`."""
    limit = min(_MAX_PENDING_SAMPLES, int(_MAX_PENDING_FRACTION * max_samples))
    is_pending = store.targets == PENDING
    later_counts = is_pending.sum() - is_pending.cumsum(0)
    return store.select_rows(~is_pending | (later_counts < limit))


def _update_stored_moments(
    model: OwlModel, current: Observations, component_count: int
) -> tuple[ClassMoments, Tensor]:
    """Return the moments of `current`, and a (K,) mask of the components that changed."""
    previous, is_stored = model.observations, current.targets != PENDING
    is_removed = (previous.targets != PENDING) & ~torch.isin(
        previous.labeled_keys, current.labeled_keys
    )
    is_added = is_stored & ~torch.isin(current.labeled_keys, previous.labeled_keys)
    changed_targets = torch.cat([previous.targets[is_removed], current.targets[is_added]])
    moments = model.stored_moments.pad_classes(component_count)
    return (
        _adjust_moments(moments, previous, is_removed, current, is_stored, is_added),
        torch.bincount(changed_targets, minlength=component_count) > 0,
    )


def _adjust_moments(
    moments: ClassMoments,
    previous: Observations,
    is_removed: Tensor,
    current: Observations,
    is_stored: Tensor,
    is_added: Tensor | None,
) -> ClassMoments:
    """Subtract and add observations, or recompute from the stored ones if that is as cheap."""
    change_count = is_removed.sum() + (0 if is_added is None else is_added.sum())
    if is_stored.sum() <= change_count.clamp_min(_MAX_RECOMPUTED_OBSERVATIONS):
        return current.compute_moments(is_stored, len(moments))
    moments = moments.subtract_moments(previous.compute_moments(is_removed, len(moments)))
    return (
        moments
        if is_added is None
        else moments.add_moments(current.compute_moments(is_added, len(moments)))
    )


def _compute_calibration_scores(
    observations: Observations, moments: ClassMoments, is_class: Tensor, detector_dim: int
) -> Tensor:
    """Return (M,) leave-one-out scores for a sample of each class, and NaN for the rest."""
    # Assigned samples were selected for their scores, so they would bias the threshold.
    is_eligible = F.pad(is_class & (moments.counts > 1), (0, 1))[observations.targets]
    selected = (is_eligible & (observations.origins <= Origin.DISCOVERED)).nonzero()[:, 0]
    ranks = compute_within_class_ranks(observations.targets[selected])
    limit = max(_MAX_CALIBRATION_SCORES // 4, _MAX_CALIBRATION_ELEMENTS // len(moments))
    order = ranks.argsort(stable=True)[: min(limit, _MAX_CALIBRATION_SCORES)]
    selected = selected[order[ranks[order] < _MAX_CALIBRATION_SCORES_PER_CLASS]]
    scores = torch.full_like(observations.keys, torch.nan, dtype=torch.float32)
    if len(selected):
        detector = SubspaceDetector(moments.truncate_features(detector_dim))
        class_scores = score_held_out(detector, observations, selected).scores
        scores[selected] = class_scores.masked_fill_(~is_class, -torch.inf).amax(1)
    return scores


def _select_evicted_observations(observations: Observations, max_samples: int) -> Tensor:
    """Return an (M,) mask that leaves `max_samples` rows, taking from the largest classes first.

    A class loses its assigned samples first, oldest first, and then the others in order of hash.
    """
    targets, sizes, origins = observations.targets, observations.sizes, observations.origins
    if len(observations.store) <= max_samples:
        return torch.zeros_like(targets, dtype=torch.bool)
    ages = (observations.sessions.max() - observations.sessions) * (origins == Origin.ASSIGNED)
    order = (origins + ages).argsort(stable=True)
    order = order[targets[order].argsort(stable=True)]
    sorted_targets, offsets = targets[order], sizes[order].cumsum(0) - sizes[order]
    # The number of rows that precede an observation in its class. Pending rows all stay.
    depths = offsets - offsets[torch.searchsorted(sorted_targets, sorted_targets)]
    depths = (
        torch.empty_like(depths).index_copy_(0, order, depths).masked_fill_(targets == PENDING, -1)
    )
    order = depths.argsort(stable=True)
    is_evicted = sizes[order].cumsum(0) > max_samples
    return torch.empty_like(is_evicted).index_copy_(0, order, is_evicted)


def _update_factors(
    previous_factors: Tensor,
    previous_indices: Tensor,
    is_changed: Tensor,
    observations: Observations,
    folded: FoldedSummary,
) -> Tensor:
    """Recompute the factors of the changed components, and copy the others."""
    is_stored = observations.targets != PENDING
    has_stored = torch.bincount(observations.targets[is_stored], minlength=len(is_changed)) > 0
    if not has_stored.any():
        return folded.factors
    if len(previous_factors):
        factors = previous_factors.index_select(
            0, previous_indices.clamp_max(len(previous_factors) - 1)
        )
    else:
        factors = folded.factors.new_empty(folded.factors.shape)
    factors[~has_stored] = folded.factors[~has_stored]
    components = (is_changed & has_stored).nonzero()[:, 0]
    updated = compute_factors(observations, is_stored, components, folded.factors, folded.moments)
    return factors.index_copy_(0, components, updated)
