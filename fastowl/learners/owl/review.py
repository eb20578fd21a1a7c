"""Samples for a user to review: likely label errors, and inputs worth labeling."""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastowl.learners.hashing import mask_first_occurrences
from fastowl.learners.owl.coverage import select_covering_rows
from fastowl.learners.owl.model import OwlModel, score_held_out
from fastowl.learners.owl.predictor import Predictor
from fastowl.learners.owl.refit import group_samples
from fastowl.learners.owl.store import Origin, SampleStore
from fastowl_kernels import matmul

_CHUNK_SIZE = 2048
# Selection compares this many inputs, or twice the number requested, drawn by their uncertainty.
_SELECTION_POOL_SIZE = 2048
_MIN_UNCERTAINTY = 0.01
# The p-values of new classes' samples are modeled as Beta(_NOVEL_SHAPE, 1).
_NOVEL_SHAPE = 0.25
_MIN_PROBABILITY = 0.01
_NOVELTY_ITERATIONS = 30


class SuspectRows(NamedTuple):
    """(E,) store `rows` with their given and suggested class indices, by decreasing `scores`."""

    rows: Tensor
    class_indices: Tensor
    suggested_indices: Tensor
    scores: Tensor


def find_suspect_rows(model: OwlModel) -> SuspectRows:
    """Find the labeled samples that the model fitted without them puts in another class.

    The score is the other class's lead in cosine, as a fraction of the typical cosine of a sample
    to its class, through tanh.
    """
    observations, components = model.observations, model.class_components
    is_testable = F.pad((model.moments.counts > 1) & (model.class_indices >= 0), (0, 1))
    selected = (
        (observations.origins == Origin.LABELED) & is_testable[observations.targets]
    ).nonzero()[:, 0]
    margins = torch.zeros_like(observations.keys, dtype=torch.float32)
    best_cosines, suggestions = torch.zeros_like(margins), torch.zeros_like(observations.keys)
    for chunk in selected.split(_CHUNK_SIZE):
        cosines = score_held_out(model.detector, observations, chunk).cosines
        best_cosines[chunk], suggestions[chunk] = cosines[:, components].max(1)
        margins[chunk] = (
            best_cosines[chunk] - cosines.gather(1, observations.targets[chunk, None])[:, 0]
        )
    scores = (margins / best_cosines[selected].abs().mean()).tanh()[observations.indices]
    rows = ((scores > 0) & (model.store.origins == Origin.LABELED)).nonzero()[:, 0]
    rows = rows[scores[rows].argsort(descending=True, stable=True)]
    class_indices = model.class_indices[model.store.targets[rows]]
    return SuspectRows(rows, class_indices, suggestions[observations.indices[rows]], scores[rows])


def select_informative_rows(
    model: OwlModel,
    predictor: Predictor | None,
    batch: SampleStore,
    count: int,
    generator: torch.Generator,
) -> Tensor:
    """Choose up to `count` rows of `batch` that together cover its uncertain and novel samples.

    Copies, near-duplicates and samples that `model` has a label for are never chosen.
    """
    labeled_hashes = torch.cat(
        [x.hashes[x.origins == Origin.LABELED] for x in (model.store, model.folded.records)]
    )
    rows = (
        mask_first_occurrences(batch.hashes) & ~torch.isin(batch.hashes, labeled_hashes)
    ).nonzero()[:, 0]
    if not len(rows):
        return rows
    uncertainties = torch.ones_like(batch.parent_distances)
    if predictor:
        uncertainties = _estimate_uncertainties(model, predictor, batch.embeddings)
    # Exponential keys divided by the weights give a weighted sample without replacement.
    keys = (
        torch.empty(len(rows)).exponential_(generator=generator).to(rows.device)
        / uncertainties[rows]
    )
    is_pooled = torch.zeros_like(batch.hashes, dtype=torch.bool)
    is_pooled[rows[keys.argsort()[: max(_SELECTION_POOL_SIZE, 2 * count)]]] = True

    threshold = model.observations.duplicate_threshold
    observations = group_samples(batch.select_rows(is_pooled), model.folded)
    if predictor:
        observations = replace(observations, duplicate_threshold=threshold)
    rows = is_pooled.nonzero()[observations.representatives, 0]
    features = batch.embeddings[rows].float()
    directions = F.normalize(
        model.moments.whitening(features) if predictor else features - features.mean(0)
    )
    similarities = matmul(directions, directions.T).clamp_min_(0).square_()
    selected_indices = select_covering_rows(
        similarities, torch.zeros_like(similarities[0]), uncertainties[rows], min(count, len(rows))
    )
    return rows[selected_indices]


def _estimate_uncertainties(model: OwlModel, predictor: Predictor, embeddings: Tensor) -> Tensor:
    """Return the (N,) probability that each prediction is wrong, or 0 for an ignored sample."""
    confidences, p_values, is_ignored = [], [], []
    for chunk in embeddings.split(_CHUNK_SIZE):
        ranked = predictor.classify(chunk.float(), 1)
        confidences.append(ranked.probabilities[:, 0])
        p_values.append(model.compute_p_values(chunk.float()))
        is_ignored.append(ranked.is_ignored)
    is_used = ~torch.cat(is_ignored)
    errors = 1 - torch.cat(confidences) * (1 - _estimate_novelties(torch.cat(p_values), is_used))
    return errors.clamp_min(_MIN_UNCERTAINTY) * is_used


def _estimate_novelties(p_values: Tensor, is_used: Tensor) -> Tensor:
    """Return the (N,) posterior that each sample is of a new class.

    The p-values of known classes are uniform. EM fits the share of the others among the samples
    where `is_used` is true, so a batch with nothing new makes every posterior small.
    """
    ratios = _NOVEL_SHAPE * p_values.clamp_min(_MIN_PROBABILITY) ** (_NOVEL_SHAPE - 1)
    rate, weights = p_values.new_full((), 0.5), is_used.float()
    for _ in range(_NOVELTY_ITERATIONS):
        posteriors = rate * ratios / (rate * ratios + 1 - rate)
        rate = (posteriors @ weights + 1) / (weights.sum() + 2)
    return posteriors
