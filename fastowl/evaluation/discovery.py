"""Continual generalized category discovery: unlabeled incremental sessions (DMCL, table 1)."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import TYPE_CHECKING, Any, Self

from fastowl.evaluation.protocol import EvaluationProtocol, SessionData, SessionScores
from fastowl.evaluation.splitting import IndicesByClass, strip_labels

if TYPE_CHECKING:
    from fastowl.data.samples import Inputs
    from fastowl.utils.typing import Label


@dataclass(frozen=True, kw_only=True)
class DiscoveryProtocol(EvaluationProtocol):
    """Incremental sessions are unlabeled, and mix new classes with known ones.

    Only the latest session's classes count as novel.

    Attributes:
        known_images_per_class: Images of each known class in an incremental session, resampled
            from its reserve for every session.
        reserve_images_per_class: The size of that reserve, which is disjoint from the images that
            introduced the class.
        estimate_count: Withhold the number of new classes from the learner.
    """

    known_images_per_class: int
    reserve_images_per_class: int
    estimate_count: bool = False

    update_method = "discover"
    score_headers = ("Known", "Novel")

    def scale_sample_counts(self, base_images_per_class: int) -> Self:
        """Return a copy with `base_images_per_class`, and every image count in proportion."""
        factor = base_images_per_class / self.base_images_per_class

        def scale_count(image_count: int) -> int:
            return max(1, round(image_count * factor))

        return replace(
            self,
            base_images_per_class=base_images_per_class,
            new_images_per_class=scale_count(self.new_images_per_class),
            known_images_per_class=scale_count(self.known_images_per_class),
            reserve_images_per_class=scale_count(self.reserve_images_per_class),
        )

    def summarize_scores(self, scores: Sequence[SessionScores]) -> dict[str, float]:
        """Return mean All, forgetting and discovery over the incremental sessions."""
        base_scores, *incremental_scores = scores
        return {
            "mean All": fmean(session.all for session in incremental_scores),
            "forgetting": max(base_scores.base - session.base for session in incremental_scores),
            "discovery": fmean(session.novel for session in incremental_scores),
        }

    def _count_required_images(self) -> int:
        image_count = max(self.base_images_per_class, self.new_images_per_class)
        return image_count + self.reserve_images_per_class

    def _sample_session_indices(
        self,
        train: Inputs,
        session_classes: list[list[Label]],
        train_indices: IndicesByClass,
        rng: random.Random,
    ) -> Iterator[list[int]]:
        reserves: list[list[int]] = []
        for classes in session_classes:
            requested_count = self.new_images_per_class if reserves else self.base_images_per_class
            indices: list[int] = []
            for reserve in reserves:
                indices += rng.sample(reserve, min(self.known_images_per_class, len(reserve)))
            for label in classes:
                # A class with too few images shrinks its session and its reserve in proportion.
                class_indices = train_indices[label]
                fraction = len(class_indices) / (requested_count + self.reserve_images_per_class)
                image_count = max(1, round(requested_count * min(1.0, fraction)))
                indices += class_indices[:image_count]
                reserves.append(class_indices[image_count:][: self.reserve_images_per_class])
            rng.shuffle(indices)  # The sample order must not leak the labels.
            yield indices

    def _update_learner(self, learner: Any, session: SessionData) -> None:
        new_class_count = None if self.estimate_count else len(session.class_names)
        learner.discover(strip_labels(session.train), new_class_count)

    def _get_novel_classes(self, incremental_sessions: Sequence[SessionData]) -> list[Label]:
        return incremental_sessions[-1].class_names if incremental_sessions else []
