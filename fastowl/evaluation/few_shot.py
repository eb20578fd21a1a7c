"""Few-shot class-incremental learning: small labeled incremental sessions (FineFMPL, table 1)."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from statistics import fmean
from typing import TYPE_CHECKING, Any, Self

from fastowl.evaluation.protocol import EvaluationProtocol, SessionData, SessionScores
from fastowl.evaluation.splitting import IndicesByClass

if TYPE_CHECKING:
    from fastowl.data.samples import Inputs
    from fastowl.utils.typing import Label

type _ShotLookup = dict[tuple[str, ...], set[int]]


@dataclass(frozen=True, kw_only=True)
class FewShotProtocol(EvaluationProtocol):
    """Incremental sessions are labeled. Every class after the base session counts as novel.

    The shots of a new class are sampled from its first `base_images_per_class` images.

    Attributes:
        shot_list_directory: A directory of `session_2.txt`, `session_3.txt` and so on, which list
            the shots instead. Each line is a zero-based index into the training split, or a path
            that ends in an image's file name.
    """

    shot_list_directory: Path | None = None

    update_method = "teach"
    score_headers = ("Base", "New")

    def scale_sample_counts(self, base_images_per_class: int) -> Self:
        """Return a copy with `base_images_per_class` and the same number of shots."""
        return replace(self, base_images_per_class=base_images_per_class)

    def summarize_scores(self, scores: Sequence[SessionScores]) -> dict[str, float]:
        """Return the average accuracy over all sessions, and its drop from first to last."""
        return {
            "average": fmean(session.all for session in scores),
            "drop": scores[0].all - scores[-1].all,
        }

    def _count_required_images(self) -> int:
        return max(self.base_images_per_class, self.new_images_per_class)

    def _sample_session_indices(
        self,
        train: Inputs,
        session_classes: list[list[Label]],
        train_indices: IndicesByClass,
        rng: random.Random,
    ) -> Iterator[list[int]]:
        base_classes, *incremental_classes = session_classes
        yield [
            index
            for label in base_classes
            for index in train_indices[label][: self.base_images_per_class]
        ]
        lookup = _build_shot_lookup(train) if self.shot_list_directory else {}
        for session_number, classes in enumerate(incremental_classes, start=2):
            if self.shot_list_directory:
                path = self.shot_list_directory / f"session_{session_number}.txt"
                allowed_indices = {index for label in classes for index in train_indices[label]}
                yield _read_shot_list(path, lookup, allowed_indices)
            else:
                pools = [train_indices[label][: self._count_required_images()] for label in classes]
                yield [
                    index
                    for pool in pools
                    for index in rng.sample(pool, min(self.new_images_per_class, len(pool)))
                ]

    def _update_learner(self, learner: Any, session: SessionData) -> None:
        learner.teach(session.train)

    def _get_novel_classes(self, incremental_sessions: Sequence[SessionData]) -> list[Label]:
        return [label for session in incremental_sessions for label in session.class_names]


def _build_shot_lookup(train: Inputs) -> _ShotLookup:
    """Map (directory, file name), (file name,) and (index,) keys to sample indices."""
    lookup: _ShotLookup = defaultdict(set)
    for index, name in enumerate(train.names):
        parts = PurePath(str(name)).parts
        for key in (parts[-2:], parts[-1:], (str(index),)):
            lookup[key].add(index)
    return lookup


def _read_shot_list(path: Path, lookup: _ShotLookup, allowed_indices: set[int]) -> list[int]:
    """Resolve each line of `path` to one of `allowed_indices`."""
    indices: list[int] = []
    for line in filter(None, map(str.strip, path.read_text("utf-8-sig").splitlines())):
        parts = PurePath(line).parts
        # miniImageNet's lists name directories that its download does not have.
        matches = lookup.get(parts[-2:]) or lookup.get(parts[-1:], set())
        if len(matches) > 1:
            raise ValueError(
                f"{line!r} in {path} matches {len(matches)} images; add its parent directory"
            )
        if matches.isdisjoint(allowed_indices):
            raise ValueError(
                f"{line!r} in {path} is not a training image of that session's classes; indices "
                "are valid only for the order of the original files"
            )
        indices += matches
    return indices
