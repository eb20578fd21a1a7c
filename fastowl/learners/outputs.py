"""The results of the learners' methods."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastowl.utils.typing import Label

_TYPICAL_INPUTS_PER_CLASS = 12


@dataclass(frozen=True)
class Prediction:
    """The predictions for N inputs, in input order.

    Attributes:
        labels: The most probable class, also for an input that is flagged as unknown.
        scores: (N,) probability of that class.
        unknown: (N,) whether the input belongs to no known class.
        familiarity: (N,) score that is thresholded for `unknown`. It is about 0 for a typical
            sample of a known class, and lower for an outlier.
        inputs: Each input's path, or its position in the data.
        top_labels: With `top_k`, each input's k most probable classes, best first.
        top_scores: With `top_k`, their (N, k) probabilities.
    """

    labels: list[Label]
    scores: NDArray[np.float32]
    unknown: NDArray[np.bool_]
    familiarity: NDArray[np.float32]
    inputs: Sequence[str | int]
    _: KW_ONLY
    top_labels: list[list[Label]] | None = None
    top_scores: NDArray[np.float32] | None = None

    def select_typical_indices(self, class_names: Iterable[Label]) -> dict[Label, list[int]]:
        """Return the indices of each class's 12 most typical inputs, most typical first."""
        indices_by_class: dict[Label, list[int]] = {name: [] for name in class_names}
        for index in (-self.familiarity - np.log(self.scores)).argsort(kind="stable").tolist():
            indices = indices_by_class.get(self.labels[index])
            if indices is not None and len(indices) < _TYPICAL_INPUTS_PER_CLASS:
                indices.append(index)
        return indices_by_class

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self.labels)} inputs, {self.unknown.sum()} unknown>"


@dataclass(frozen=True, repr=False)
class Discovery(Prediction):
    """A `Prediction` of the inputs of `discover`, with the classes that it added.

    Attributes:
        new_classes: The names of the added classes.
        typical: The indices of each added class's most typical inputs, most typical first.
    """

    new_classes: list[Label]
    typical: dict[Label, list[int]]

    @staticmethod
    def from_prediction(prediction: Prediction, new_classes: list[Label]) -> "Discovery":
        """Extend `prediction` with `new_classes` and their typical inputs."""
        typical = prediction.select_typical_indices(new_classes)
        return Discovery(**vars(prediction), new_classes=new_classes, typical=typical)


@dataclass(frozen=True)
class LabelErrors:
    """E labeled samples whose labels are in doubt, likeliest error first.

    Attributes:
        inputs: Each sample's path, or its position in the data of the call that gave it.
        labels: The label that it has.
        suggested_labels: The class that a model fitted without it prefers.
        scores: (E,) the strength of that preference, in (0, 1].
        sessions: The `fit`, `teach` or `discover` call that gave it, counted from 0.
    """

    inputs: list[str | int]
    labels: list[Label]
    suggested_labels: list[Label]
    scores: NDArray[np.float32]
    sessions: list[int]

    def __len__(self) -> int:
        return len(self.inputs)


class SampleCounts(NamedTuple):
    """An Owl's samples. All but `folded` are in its store.

    Attributes:
        labeled: Given with a label.
        discovered: Part of their class when `discover` or `split` created it.
        assigned: Added to an existing class by `discover`.
        pending: Not explained by any class yet.
        ignored: Part of an ignored class.
        folded: Observations that were evicted from the store, and remain in class statistics.
    """

    labeled: int = 0
    discovered: int = 0
    assigned: int = 0
    pending: int = 0
    ignored: int = 0
    folded: int = 0
