"""The data of a report's charts, which the template draws."""

__lazy_modules__ = ["sklearn.decomposition", "sklearn.manifold"]

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

from fastowl.learners.class_registry import ClassRegistry
from fastowl.stats.metrics import HungarianMatching, encode_labels
from fastowl.utils.typing import Label

_MIN_TSNE_POINTS = 5
_MAX_PERPLEXITY = 30
_MAX_PCA_COMPONENTS = 50


class SessionAccuracy(NamedTuple):
    """The accuracy in percent on the true classes that one session added.

    `session` is None for the true classes that match no class of the learner.
    """

    session: int | None
    class_count: int
    accuracy: float


class ConfusionCell(NamedTuple):
    """A nonzero cell of a confusion matrix. `row_fraction` is its fraction of the true class."""

    row: int
    column: int
    image_count: int
    row_fraction: float


class ConfusionMatrix(NamedTuple):
    """A sparse matrix with one row per true class, and matched classes on the diagonal."""

    row_labels: list[Label]
    column_labels: list[Label]
    cells: list[ConfusionCell]


def compute_session_accuracies(
    registry: ClassRegistry, matching: HungarianMatching, true_labels: Sequence[Label]
) -> list[SessionAccuracy]:
    """Group the true classes by the session of their match, and score each group in order."""
    session_by_name: dict[Label | None, int] = {x.name: x.session for x in registry.classes}
    labels_by_session = defaultdict(set)
    for label in set(true_labels):
        labels_by_session[session_by_name.get(matching.label_mapping.get(label))].add(label)
    return [
        SessionAccuracy(session, len(labels), matching.compute_accuracy(labels))
        for session in (*range(registry.session_count), None)
        if (labels := labels_by_session.get(session))
    ]


def compute_confusion_matrix(
    matching: HungarianMatching, true_labels: Sequence[Label], predicted_labels: Sequence[Label]
) -> ConfusionMatrix:
    """Count each pair of a true and a predicted label, with classes ordered by `matching`."""
    mapping = matching.label_mapping
    row_labels = sorted(encode_labels(true_labels)[0], key=lambda label: label not in mapping)
    matched_labels = [mapping[label] for label in row_labels if label in mapping]
    column_labels = list(dict.fromkeys(matched_labels + encode_labels(predicted_labels)[0]))
    row_by_label = {label: index for index, label in enumerate(row_labels)}
    column_by_label = {label: index for index, label in enumerate(column_labels)}
    class_sizes = Counter(true_labels)
    pair_counts = Counter(zip(true_labels, predicted_labels, strict=True))
    cells = [
        ConfusionCell(
            row=row_by_label[true_label],
            column=column_by_label[predicted_label],
            image_count=image_count,
            row_fraction=image_count / class_sizes[true_label],
        )
        for (true_label, predicted_label), image_count in pair_counts.items()
    ]
    return ConfusionMatrix(row_labels, column_labels, cells)


def compute_tsne(features: NDArray[np.float32]) -> NDArray[np.float32] | None:
    """Return (N, 2) t-SNE coordinates in [0, 1] of `features` (N, D), or None for too few."""
    if len(np.unique(features, axis=0)) < _MIN_TSNE_POINTS or features.shape[1] < 2:
        return None
    pca = PCA(min(_MAX_PCA_COMPONENTS, *features.shape), random_state=0)
    perplexity = min(_MAX_PERPLEXITY, (len(features) - 1) / 3)
    tsne = TSNE(perplexity=perplexity, max_iter=500, random_state=0)
    points = tsne.fit_transform(pca.fit_transform(features))
    scaled: NDArray[np.float32] = (points - points.min(0)) / np.ptp(points, axis=0).clip(1e-9)
    return scaled
