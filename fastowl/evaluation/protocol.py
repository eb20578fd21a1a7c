"""The base class of evaluation protocols: session splits, the session loop and scoring.

The command line imports this module to list protocol names, so importing it must not load torch.
"""

from __future__ import annotations

__lazy_modules__ = ["fastowl.stats.metrics"]

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from fastowl.evaluation.splitting import (
    VALIDATION_FRACTION,
    IndicesByClass,
    group_indices_by_class,
    split_indices,
    split_validation_indices,
    strip_labels,
)
from fastowl.stats.metrics import HungarianMatching, encode_labels

if TYPE_CHECKING:
    from fastowl.data.samples import Inputs
    from fastowl.learners.base import Learner
    from fastowl.utils.typing import Label


class SessionData(NamedTuple):
    """The data of one session.

    Attributes:
        class_names: The classes that the session introduces.
        train: Its training samples, with their true labels.
        test: Test samples of every class introduced so far.
    """

    class_names: list[Label]
    train: Inputs
    test: Inputs


class SessionScores(NamedTuple):
    """The scores of one session. Accuracies are percentages, and NaN over no samples.

    Attributes:
        all: Accuracy on every class introduced so far.
        known: Accuracy on the classes that are not novel.
        novel: Accuracy on the classes that the protocol counts as novel.
        base: Accuracy on the classes of session 0.
        classes_added: The number of classes that the learner added.
        seconds: The duration of the update, without prediction.
    """

    all: float
    known: float
    novel: float
    base: float
    classes_added: int
    seconds: float


@dataclass(frozen=True, kw_only=True)
class EvaluationProtocol(ABC):
    """A labeled base session, then incremental sessions that each introduce new classes.

    Attributes:
        dataset: A key of `fastowl.datasets.registry.DATASETS`, or None for any dataset.
        base_class_count: The number of classes in the base session.
        base_images_per_class: Training images per base class.
        session_count: The number of incremental sessions.
        classes_per_session: New classes per incremental session.
        new_images_per_class: Training images per new class.
        class_indices: A published split, as indices into the dataset's class order. Its base
            classes are fixed: `shuffle_classes` then shuffles only the others.
    """

    dataset: str | None = None
    base_class_count: int
    base_images_per_class: int
    session_count: int
    classes_per_session: int
    new_images_per_class: int
    class_indices: tuple[int, ...] | None = field(default=None, repr=False)

    # The learner method that incremental sessions call.
    update_method: ClassVar[str]
    # The column headers of `SessionScores.known` and `.novel`.
    score_headers: ClassVar[tuple[str, str]]

    @property
    def class_count(self) -> int:
        """The number of classes in all sessions."""
        return self.base_class_count + self.session_count * self.classes_per_session

    def split_sessions(
        self,
        train: Inputs,
        test: Inputs | None,
        class_order: Sequence[Label] | None = None,
        *,
        seed: int = 0,
        shuffle_classes: bool = False,
        validate: bool = False,
        max_test_images: int | None = None,
    ) -> list[SessionData]:
        """Split a labeled dataset into sessions.

        Args:
            train: The training split.
            test: The test split. With None, the first images of each class in `train` are its
                training images, and the rest are its test images.
            class_order: The order in which classes are introduced, before `class_indices` permutes
                it. None sorts them by name.
            seed: Seeds the sampling of images, and the class order with `shuffle_classes`.
            shuffle_classes: Shuffle the class order; with `class_indices`, after the base classes.
            validate: Hold out the last fifth of each class's training images, and score on those.
            max_test_images: The maximum number of test images per class.

        Returns:
            The base session, then `session_count` incremental sessions.

        Raises:
            ValueError: If the data is unlabeled, has too few classes, or has a class without a
                training or test image.
        """
        train_indices = group_indices_by_class(train)
        if test is None:
            train_count = math.ceil(self._count_required_images() / (1 - VALIDATION_FRACTION))
            train_counts = dict.fromkeys(train_indices, train_count)
            train_indices, test_indices = split_indices(train_indices, train_counts)
        else:
            test_indices = group_indices_by_class(test)
        if validate:
            train_indices, test_indices = split_validation_indices(train_indices)
        test_source = train if validate or test is None else test

        rng = random.Random(seed)
        class_names = list(class_order or encode_labels(list(train_indices))[0])
        class_names = self._order_classes(class_names, rng if shuffle_classes else None)
        session_classes = self._partition_classes(class_names)
        for label in class_names[: self.class_count]:
            if not train_indices.get(label) or not test_indices.get(label):
                raise ValueError(
                    f"class {label!r} has {len(train_indices.get(label, ()))} training and "
                    f"{len(test_indices.get(label, ()))} test images; it needs at least 1 of each"
                )

        sessions: list[SessionData] = []
        scored_indices: list[int] = []
        session_indices = self._sample_session_indices(train, session_classes, train_indices, rng)
        for classes, indices in zip(session_classes, session_indices, strict=True):
            for label in classes:
                scored_indices += test_indices[label][:max_test_images]
            sessions.append(
                SessionData(classes, train.select(indices), test_source.select(scored_indices))
            )
        return sessions

    def run_sessions(
        self,
        learner: Learner[Any],
        sessions: Sequence[SessionData],
        fit: Callable[[Inputs], object] | None = None,
    ) -> Iterator[SessionScores]:
        """Update `learner` in place with each session, and score it.

        Args:
            learner: A learner that has the method named by `update_method`.
            sessions: The result of `split_sessions`.
            fit: Replaces `learner.fit` in the base session, for example to load a checkpoint.

        Yields:
            Each session's scores, when that session ends.
        """
        for index, session in enumerate(sessions):
            previous_class_count = len(learner.classes) if index else 0
            start_time = perf_counter()
            if index:
                self._update_learner(learner, session)
            else:
                (fit or learner.fit)(session.train)
            seconds = perf_counter() - start_time
            predicted_labels = learner.predict(strip_labels(session.test)).labels
            matching = self._match_labels(session.test.labels or [], predicted_labels)
            scores = matching.compute_scores(self._get_novel_classes(sessions[1 : index + 1]))
            yield SessionScores(
                all=scores.all,
                known=scores.known,
                novel=scores.novel,
                base=matching.compute_accuracy(set(sessions[0].class_names)),
                classes_added=len(learner.classes) - previous_class_count,
                seconds=seconds,
            )

    def scale_to_dataset(self, class_count: int, images_per_class: int) -> Self:
        """Return a copy with the same proportions that uses all of a dataset.

        Args:
            class_count: The number of classes in the dataset, at least 2.
            images_per_class: The number of training images per class.
        """
        new_class_count = self.session_count * self.classes_per_session
        new_class_count = max(1, class_count * new_class_count // self.class_count)
        session_count = min(self.session_count, new_class_count)
        classes_per_session = new_class_count // session_count
        base_images = images_per_class * self.base_images_per_class // self._count_required_images()
        return replace(
            self.scale_sample_counts(max(1, base_images)),
            base_class_count=class_count - session_count * classes_per_session,
            session_count=session_count,
            classes_per_session=classes_per_session,
            class_indices=None,
        )

    @abstractmethod
    def scale_sample_counts(self, base_images_per_class: int) -> Self:
        """Return a copy with `base_images_per_class`, and dependent counts scaled to match."""

    @abstractmethod
    def summarize_scores(self, scores: Sequence[SessionScores]) -> dict[str, float]:
        """Reduce one run's session scores to named metrics, the headline metric first."""

    @abstractmethod
    def _count_required_images(self) -> int:
        """Return the number of training images that the protocol can use per class."""

    @abstractmethod
    def _sample_session_indices(
        self,
        train: Inputs,
        session_classes: list[list[Label]],
        train_indices: IndicesByClass,
        rng: random.Random,
    ) -> Iterator[list[int]]:
        """Yield each session's indices into `train`."""

    @abstractmethod
    def _update_learner(self, learner: Any, session: SessionData) -> None:
        """Run one incremental session."""

    @abstractmethod
    def _get_novel_classes(self, incremental_sessions: Sequence[SessionData]) -> list[Label]:
        """Return the classes that count as novel after `incremental_sessions`."""

    def _match_labels(
        self, true_labels: Sequence[Label], predicted_labels: Sequence[Label]
    ) -> HungarianMatching:
        """Match by name if the learner is given every label, and else by Hungarian matching."""
        has_labels = self.update_method == "teach"
        fixed_labels = {*true_labels, *predicted_labels} if has_labels else set()
        return HungarianMatching(true_labels, predicted_labels, fixed_labels)

    def _order_classes(self, class_names: list[Label], rng: random.Random | None) -> list[Label]:
        """Apply `class_indices` to `class_names`, and shuffle them if `rng` is given."""
        if len(class_names) < self.class_count:
            raise ValueError(
                f"the protocol needs {self.class_count} classes, "
                f"but the data has {len(class_names)}"
            )
        fixed_count = 0
        if self.class_indices is not None:
            class_names = [class_names[index] for index in self.class_indices]
            fixed_count = self.base_class_count
        shuffled_names = class_names[fixed_count:]
        if rng is not None:
            rng.shuffle(shuffled_names)
        return class_names[:fixed_count] + shuffled_names

    def _partition_classes(self, class_names: list[Label]) -> list[list[Label]]:
        """Return each session's classes."""
        starts = range(self.base_class_count, self.class_count, self.classes_per_session)
        return [
            class_names[: self.base_class_count],
            *(class_names[start : start + self.classes_per_session] for start in starts),
        ]
