"""Labeling, removing, merging and ignoring samples and classes of a model.

`max_samples` bounds the store of every result; see `refit_model`.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fastowl.learners.hashing import (
    NO_GROUP,
    combine_hashes,
    find_matches,
    mask_first_occurrences,
)
from fastowl.learners.owl.folded import FoldedSummary
from fastowl.learners.owl.model import OwlModel
from fastowl.learners.owl.predictor import IGNORED
from fastowl.learners.owl.refit import refit_model
from fastowl.learners.owl.store import Origin, SampleStore


def add_labeled_samples(
    model: OwlModel,
    batch: SampleStore,
    class_indices: Tensor,
    new_class_count: int,
    max_samples: int,
) -> OwlModel:
    """Add `batch` with its (N,) `class_indices`, replacing any earlier copies of its samples.

    Indices past the model's classes denote `new_class_count` new classes. A sample that `batch`
    has under several classes counts once in each.
    """
    new_components = (
        torch.arange(new_class_count, device=class_indices.device) + model.component_count
    )
    targets = torch.cat([model.class_components, new_components])[class_indices]
    # A sample that is relabeled without a group stays in the one that it had.
    stored_groups = F.pad(model.store.groups, (0, 1), value=NO_GROUP)[
        find_matches(batch.hashes, model.store.hashes)
    ]
    batch = replace(
        batch,
        targets=targets,
        origins=torch.full_like(batch.origins, Origin.LABELED),
        groups=torch.where(batch.groups == NO_GROUP, stored_groups, batch.groups),
    )
    records = model.folded.records
    keys, record_keys = (
        combine_hashes(batch.hashes, targets),
        combine_hashes(records.hashes, records.targets),
    )
    folded = _subtract_folded_samples(model.folded, batch, ~torch.isin(record_keys, keys))
    store = model.store.select_rows(~torch.isin(model.store.hashes, batch.hashes))
    is_new = mask_first_occurrences(keys) & ~torch.isin(keys, record_keys)
    store = store.append_rows(batch.select_rows(is_new))
    return refit_model(model, store, max_samples, folded=folded, new_class_count=new_class_count)


def count_irremovable_samples(model: OwlModel, batch: SampleStore) -> int:
    """Return how many samples of `batch` may be folded without `remove_samples` finding them."""
    records = model.folded.records
    if model.folded.observation_count == int(records.is_removable.sum()):
        return 0
    removable_hashes = torch.cat([model.store.hashes, records.hashes[records.is_removable]])
    return int((~torch.isin(batch.hashes, removable_hashes)).sum())


def remove_samples(model: OwlModel, batch: SampleStore, max_samples: int) -> OwlModel:
    """Remove the samples of `batch` that are stored, or folded with a removable record."""
    store = model.store.select_rows(~torch.isin(model.store.hashes, batch.hashes))
    folded = _subtract_folded_samples(model.folded, batch, model.folded.records.is_removable)
    return refit_model(model, store, max_samples, folded=folded)


def release_samples(
    model: OwlModel, batch: SampleStore, class_indices: list[int], max_samples: int
) -> OwlModel:
    """Remove the samples of `batch` that were assigned to any class or discovered these classes."""
    store, records = model.store, model.folded.records
    is_revisable = F.pad(_mask_components(model, class_indices), (0, 1))
    is_released = (store.origins == Origin.DISCOVERED) & is_revisable[store.targets]
    is_released = (is_released | (store.origins == Origin.ASSIGNED)) & torch.isin(
        store.hashes, batch.hashes
    )
    folded = _subtract_folded_samples(
        model.folded, batch, is_revisable[records.targets] | (records.origins == Origin.ASSIGNED)
    )
    if folded is model.folded and not is_released.any():
        return model
    return refit_model(model, store.select_rows(~is_released), max_samples, folded=folded)


def merge_classes(model: OwlModel, class_indices: list[int], max_samples: int) -> OwlModel:
    """Move the samples of all `class_indices` to the first of them."""
    components = model.class_components[class_indices]
    destination, sources = components[:1], components[1:]
    store = model.store.relabel_rows(torch.isin(model.store.targets, sources), destination)
    # A sample that two of the classes had now counts once.
    store = store.select_rows(mask_first_occurrences(combine_hashes(store.hashes, store.targets)))
    folded = model.folded.merge_classes(sources, destination)
    return refit_model(model, store, max_samples, folded=folded)


def delete_classes(model: OwlModel, class_indices: list[int], max_samples: int) -> OwlModel:
    """Delete the classes at `class_indices` with their samples."""
    is_deleted = _mask_components(model, class_indices)
    store = model.store.select_rows(~F.pad(is_deleted, (0, 1))[model.store.targets])
    return refit_model(model, store, max_samples, folded=model.folded.clear_classes(is_deleted))


def ignore_classes(model: OwlModel, class_indices: list[int], max_samples: int) -> OwlModel:
    """Keep the components of `class_indices`, but no longer as classes."""
    remaining = model.class_indices.masked_fill(_mask_components(model, class_indices), IGNORED)
    return refit_model(replace(model, class_indices=remaining), model.store, max_samples)


def _mask_components(model: OwlModel, class_indices: list[int]) -> Tensor:
    return torch.isin(model.class_indices, model.class_indices.new_tensor(class_indices))


def _subtract_folded_samples(
    folded: FoldedSummary, batch: SampleStore, is_eligible: Tensor
) -> FoldedSummary:
    """Subtract the eligible, removable records whose embeddings `batch` provides."""
    rows = find_matches(folded.records.hashes, batch.hashes)
    is_subtracted = is_eligible & folded.records.is_removable & (rows >= 0)
    return folded.subtract_records(is_subtracted, batch.embeddings[rows[is_subtracted]].float())
