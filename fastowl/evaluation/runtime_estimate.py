"""A rough estimate of a benchmark's duration."""

from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any

from fastowl.backbones.backbone import Backbone
from fastowl.cache.views import ActivationExtractor
from fastowl.data.images import ImageSource, hash_images
from fastowl.data.readers import read_images
from fastowl.data.samples import ImageSet
from fastowl.evaluation.protocol import SessionData
from fastowl.learners.base import Learner
from fastowl.learners.cost import CostEstimate, SessionSize

_TIMED_IMAGE_COUNT = 16

Run = tuple[Learner[Any], Sequence[SessionData]]


def estimate_duration_seconds(backbone: Backbone, runs: Sequence[Run]) -> float:
    """Return the duration of `runs`, from their uncached work and the speed of `backbone`."""
    trunk_passes = _sum_training_costs(runs) + _count_missing_views(runs)
    _, sessions = runs[0]
    return trunk_passes * _measure_seconds_per_image(backbone, read_images(sessions[0].train))


def _estimate_cost(learner: Learner[Any], sessions: Sequence[SessionData]) -> CostEstimate:
    return learner.estimate_cost([SessionSize(len(x.train), len(x.class_names)) for x in sessions])


def _sum_training_costs(runs: Sequence[Run]) -> float:
    """Count a first session once for all runs with the same settings and base classes."""
    first_session_costs, later_cost = {}, 0.0
    for learner, sessions in runs:
        first_cost = _estimate_cost(learner, sessions[:1]).training_cost
        first_session_costs[repr((learner.settings, sessions[0].class_names))] = first_cost
        later_cost += _estimate_cost(learner, sessions).training_cost - first_cost
    return sum(first_session_costs.values()) + later_cost


def _count_missing_views(runs: Sequence[Run]) -> int:
    """Count the views that are not stored yet, once for all runs that use them."""
    requests: dict[tuple[str, int], tuple[ActivationExtractor, dict[bytes, ImageSource]]] = {}
    for run in runs:
        for extractor, view_count, images in _list_view_requests(*run):
            _, source_by_hash = requests.setdefault((extractor.name, view_count), (extractor, {}))
            source_by_hash.update(zip(hash_images(images.sources), images.sources, strict=True))
    first_learner, _ = runs[0]
    return sum(
        first_learner.store.count_missing_views(
            extractor, list(source_by_hash.values()), view_count
        )
        for (_, view_count), (extractor, source_by_hash) in requests.items()
    )


def _list_view_requests(
    learner: Learner[Any], sessions: Sequence[SessionData]
) -> Iterator[tuple[ActivationExtractor, int, ImageSet]]:
    estimate = _estimate_cost(learner, sessions)
    for session, view_count in zip(sessions, estimate.view_counts, strict=True):
        yield estimate.training_extractor, view_count, read_images(session.train)
    yield estimate.inference_extractor, 1, read_images(sessions[-1].test)


def _measure_seconds_per_image(backbone: Backbone, images: ImageSet) -> float:
    images = images.select(range(min(len(images), _TIMED_IMAGE_COUNT)))
    backbone.embed(images, progress=False)  # Warm-up
    start_time = perf_counter()
    backbone.embed(images, progress=False).cpu()
    return (perf_counter() - start_time) / len(images)
