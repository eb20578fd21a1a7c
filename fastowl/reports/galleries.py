"""The selection of the inputs that a report shows."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastowl.learners.class_registry import ClassInfo
from fastowl.learners.outputs import Prediction

_MAX_NAMED_CLASSES = 50
_MAX_GALLERY_SIZE = 24
_MAX_ATYPICAL_INPUTS = 12
# Images of unlearned classes would otherwise displace the outliers that are not flagged.
_MAX_FLAGGED_ATYPICAL_INPUTS = 4


class ClassGallery(NamedTuple):
    """The inputs to show for one class. The two lists are disjoint, and start with the extreme.

    Attributes:
        info: The class.
        input_count: The number of inputs that are predicted as this class.
        flagged_count: How many of those are flagged as unknown.
        typical_indices: The most typical inputs.
        atypical_indices: The least typical inputs.
    """

    info: ClassInfo
    input_count: int
    flagged_count: int
    typical_indices: list[int]
    atypical_indices: list[int]


def select_class_galleries(
    classes: Sequence[ClassInfo], prediction: Prediction
) -> list[ClassGallery]:
    """Return a gallery for each discovered class, then for the latest named ones with inputs."""
    indices_by_class = defaultdict(list)
    for index in prediction.familiarity.argsort(kind="stable").tolist():
        indices_by_class[prediction.labels[index]].append(index)
    named_classes = [x for x in classes if not x.discovered and x.name in indices_by_class]
    shown_classes = [x for x in classes if x.discovered] + named_classes[-_MAX_NAMED_CLASSES:]
    typical_by_class = prediction.select_typical_indices(info.name for info in shown_classes)
    galleries = []
    for info in shown_classes:
        indices = indices_by_class[info.name]
        flagged = [index for index in indices if prediction.unknown[index]]
        accepted = [index for index in indices if not prediction.unknown[index]]
        atypical = flagged[:_MAX_FLAGGED_ATYPICAL_INPUTS] + accepted[: len(accepted) // 2]
        atypical = atypical[: min(_MAX_ATYPICAL_INPUTS, len(indices) // 2)]
        typical = [index for index in typical_by_class[info.name] if index not in atypical]
        galleries.append(ClassGallery(info, len(indices), len(flagged), typical, atypical))
    return galleries


def select_unknown_indices(prediction: Prediction) -> list[int]:
    """Return the flagged inputs with the lowest familiarity, in ascending order."""
    indices = np.flatnonzero(prediction.unknown)
    return list(map(int, indices[prediction.familiarity[indices].argsort()[:_MAX_GALLERY_SIZE]]))


def select_uncertain_indices(prediction: Prediction) -> list[int]:
    """Return the unflagged inputs with the lowest class probability, in ascending order."""
    indices = np.flatnonzero(~prediction.unknown)
    return list(map(int, indices[prediction.scores[indices].argsort()[:_MAX_GALLERY_SIZE]]))
