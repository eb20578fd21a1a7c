"""Clustering accuracy under one Hungarian matching, and AUROC."""

__lazy_modules__ = ["scipy.optimize", "scipy.stats", "scipy.stats.contingency"]

from collections import Counter
from collections.abc import Collection, Hashable, Sequence, Set
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from scipy.stats import rankdata
from scipy.stats.contingency import crosstab

from fastowl.utils.typing import Label


class _Accuracies(NamedTuple):
    all: float
    known: float
    novel: float


class Scores(_Accuracies):
    """Scores in percent, which unpack as the tuple `(all, known, novel)`.

    Attributes:
        all: The accuracy on all samples.
        known: The accuracy on the Known classes, or NaN if they have no samples.
        novel: Likewise for the Novel classes.
        per_class: The accuracy on each true class.
        auroc: How well familiarity separates the classes that the learner has from those that it
            lacks, or None if the data does not have both.
    """

    per_class: dict[Label, float]
    auroc: float | None = None


class HungarianMatching:
    """The one-to-one mapping of true to predicted labels that maximizes accuracy.

    Args:
        true_labels: One label per sample.
        predicted_labels: One label per sample.
        fixed_labels: Labels that map to themselves and take no part in the assignment.

    Attributes:
        label_mapping: The predicted label for each true label that has a match.
    """

    def __init__(
        self,
        true_labels: Sequence[Label],
        predicted_labels: Sequence[Label],
        fixed_labels: Set[Label] = frozenset(),
    ) -> None:
        pairs = list(zip(true_labels, predicted_labels, strict=True))
        self.label_mapping = {label: label for label in fixed_labels}
        if free_pairs := [pair for pair in pairs if fixed_labels.isdisjoint(pair)]:
            self.label_mapping |= _assign_labels(free_pairs)
        self._outcomes = [
            (true_label, self.label_mapping.get(true_label) == predicted_label)
            for true_label, predicted_label in pairs
        ]

    def compute_accuracy(self, classes: Collection[Hashable]) -> float:
        """Return the accuracy in percent on the samples whose true label is in `classes`."""
        correct_flags = [is_correct for label, is_correct in self._outcomes if label in classes]
        return 100 * sum(correct_flags) / len(correct_flags) if correct_flags else float("nan")

    def compute_scores(
        self, novel_classes: Collection[Label], familiarity: NDArray[np.float32] | None = None
    ) -> Scores:
        """Return the scores; true labels not in `novel_classes` are Known.

        The AUROC needs each sample's `familiarity`, and counts unmatched true labels as unknown.
        """
        sample_counts = Counter(label for label, _ in self._outcomes)
        correct_counts = Counter(label for label, is_correct in self._outcomes if is_correct)
        scores = Scores(
            all=self.compute_accuracy(sample_counts),
            known=self.compute_accuracy(sample_counts.keys() - set(novel_classes)),
            novel=self.compute_accuracy(set(novel_classes)),
        )
        class_names = encode_labels(list(sample_counts))[0]
        scores.per_class = {x: 100 * correct_counts[x] / sample_counts[x] for x in class_names}
        if familiarity is not None:
            is_matched = np.array([label in self.label_mapping for label, _ in self._outcomes])
            scores.auroc = compute_auroc(familiarity, is_matched)
        return scores


def compute_auroc(scores: NDArray[np.float32], is_positive: NDArray[np.bool_]) -> float | None:
    """Return the area under the ROC curve in percent, or None if a class has no samples."""
    positive_count, negative_count = int(is_positive.sum()), int((~is_positive).sum())
    if not positive_count or not negative_count:
        return None
    mean_rank = float(rankdata(scores.astype(np.float64))[is_positive].mean())
    return 100 * (mean_rank - (positive_count + 1) / 2) / negative_count


def encode_labels(labels: Sequence[Label]) -> tuple[list[Label], list[int]]:
    """Return the distinct labels, sorted with integers first, and each label's index in them."""
    class_names = sorted(set(labels), key=lambda label: (isinstance(label, str), label))
    index_by_name = {name: index for index, name in enumerate(class_names)}
    return class_names, [index_by_name[label] for label in labels]


def _assign_labels(pairs: Sequence[tuple[Label, Label]]) -> dict[Label, Label]:
    """Solve the assignment problem on the contingency table of (true, predicted) `pairs`."""
    true_classes, rows = encode_labels([true_label for true_label, _ in pairs])
    predicted_classes, columns = encode_labels([predicted_label for _, predicted_label in pairs])
    counts = crosstab(rows, columns).count
    return {
        true_classes[row]: predicted_classes[column]
        for row, column in zip(*linear_sum_assignment(counts, maximize=True), strict=True)
        if counts[row, column]
    }
