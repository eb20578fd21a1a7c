"""k-nearest neighbors and HDBSCAN from scikit-learn, behind the learner methods that scenarios use.

Both store every distinct sample, and select their hyperparameters on the labeled samples.
"""

from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.cluster import HDBSCAN
from sklearn.metrics import adjusted_rand_score, euclidean_distances
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import normalize

from fastowl.data.samples import Inputs
from fastowl.evaluation.splitting import strip_labels
from fastowl.utils.typing import Label

NEIGHBOR_COUNTS = (1, 3, 5, 10, 20)
FALSE_POSITIVE_RATE = 0.05

MIN_CLUSTER_SIZES = (4, 8, 16)
MIN_SAMPLES = (2, 5)
CLUSTER_SELECTION_METHODS = ("eom", "leaf")
# A cluster with this many samples of one existing class is not a new class.
MIN_KNOWN_SAMPLES = 2

# The target of a sample without a class, and HDBSCAN's label for noise.
_UNASSIGNED = -1

# Maps images or embeddings to (N, D) embeddings.
type Embedder = Callable[[Any], NDArray[np.float32]]


class BaselinePrediction(NamedTuple):
    """The fields of a learner's prediction that the scenarios read, one entry per sample."""

    labels: list[Label]
    unknown: NDArray[np.bool_]
    familiarity: NDArray[np.float32]


class KNNBaseline:
    """Distance-weighted k-nearest neighbors on L2-normalized embeddings. It discovers nothing.

    k is the entry of `NEIGHBOR_COUNTS` with the best leave-one-out accuracy. A sample is unknown if
    the distance to its nearest neighbor exceeds that of all but `FALSE_POSITIVE_RATE` of the
    training samples.

    Args:
        embed: Maps the `data` argument of each method, without labels, to (N, D) embeddings.
    """

    classes: list[Label]
    _targets: NDArray[np.int64]

    def __init__(self, embed: Embedder) -> None:
        self._embed_patches = embed
        self._reset_state()

    def fit(self, data: Inputs) -> Self:
        """Discard all samples and classes, then learn the labeled `data`."""
        self._reset_state()
        return self.teach(data)

    def teach(self, data: Inputs) -> Self:
        """Add the labeled `data`, and refit the classifier."""
        labels = data.labels or ()
        self.classes = list(dict.fromkeys([*self.classes, *labels]))
        self._add_samples(strip_labels(data), [self.classes.index(label) for label in labels])
        self._fit_classifier(self._targets)
        return self

    def discover(self, data: Any) -> None:
        """Ignore the unlabeled `data`."""

    def predict(self, data: Any) -> BaselinePrediction:
        """Classify `data`. Familiarity is the negative distance to the nearest training sample."""
        features = normalize(self._embed_patches(data))
        labels = [self.classes[target] for target in self._classifier.predict(features)]
        distances = self._classifier.kneighbors(features, n_neighbors=1)[0][:, 0]
        return BaselinePrediction(labels, distances > self._max_distance, -distances)

    def _reset_state(self) -> None:
        self.classes = []
        self._features = np.empty((0, 0), np.float32)
        self._targets = np.empty(0, np.int64)
        self._is_labeled = np.empty(0, np.bool_)

    def _add_samples(self, data: Any, targets: list[int]) -> None:
        """Append samples, and drop each exact copy of an earlier one."""
        new_features = normalize(self._embed_patches(data))
        features = np.concatenate([self._features.reshape(-1, new_features.shape[1]), new_features])
        indices = np.sort(np.unique(features, axis=0, return_index=True)[1])
        self._features = features[indices]
        self._targets = np.append(self._targets, targets)[indices]
        self._is_labeled = np.append(self._is_labeled, np.not_equal(targets, _UNASSIGNED))[indices]

    def _fit_classifier(self, targets: NDArray[np.int64]) -> None:
        """Fit on the stored samples whose entry of `targets` is assigned."""
        is_assigned = targets != _UNASSIGNED
        features, targets = self._features[is_assigned], targets[is_assigned]
        candidates = [
            KNeighborsClassifier(neighbor_count, weights="distance").fit(features, targets)
            for neighbor_count in NEIGHBOR_COUNTS
            if neighbor_count < len(targets)
        ]
        # With X=None, scikit-learn excludes each training sample from its own neighbors.
        self._classifier = max(candidates, key=lambda model: model.score(None, targets))
        distances, _ = self._classifier.kneighbors(n_neighbors=1)
        self._max_distance = np.quantile(distances, 1 - FALSE_POSITIVE_RATE)


class HDBSCANBaseline(KNNBaseline):
    """`KNNBaseline` that discovers classes with HDBSCAN.

    Each call clusters all samples so far, so noise can form a cluster with later batches. It uses
    the hyperparameters whose clusters have the best adjusted Rand index on the labeled samples.
    The members of a new cluster keep their class. Other pseudo-labels are recomputed by each call,
    because HDBSCAN attaches the first few samples of a new class to an existing cluster.
    """

    def discover(self, data: Any) -> None:
        """Assign the clustered samples of the unlabeled `data` to new or existing classes."""
        self._add_samples(data, [_UNASSIGNED] * len(data))
        cluster_ids = self._cluster_samples()
        self._fit_classifier(self._targets)
        has_pseudo_label = np.zeros(len(cluster_ids), np.bool_)
        for cluster_id in np.unique(cluster_ids[cluster_ids != _UNASSIGNED]):
            is_member = cluster_ids == cluster_id
            is_pending = is_member & (self._targets == _UNASSIGNED)
            class_sizes = np.bincount(self._targets[is_member & ~is_pending], minlength=1)
            if class_sizes.max() >= MIN_KNOWN_SAMPLES:
                has_pseudo_label |= is_pending
            elif is_pending.sum() >= min(MIN_CLUSTER_SIZES):
                self._targets[is_pending] = len(self.classes)
                self.classes.append(f"hdbscan-cluster-{len(self.classes)}")
        # A cluster can span several existing classes, so classify each of its members.
        pseudo_labels = self._classifier.predict(self._features)
        self._fit_classifier(np.where(has_pseudo_label, pseudo_labels, self._targets))

    def _cluster_samples(self) -> NDArray[np.int64]:
        """Return each stored sample's cluster ID under the best hyperparameters."""
        # No PCA: 16, 32 and 64 components were all less accurate on training splits.
        centered_features = normalize(self._features - self._features.mean(0))
        distances = euclidean_distances(centered_features.astype(np.float64))
        candidates: list[NDArray[np.int64]] = [
            HDBSCAN(
                min_cluster_size=min_cluster_size,
                min_samples=min_samples,
                cluster_selection_method=method,
                metric="precomputed",
                copy=True,
            ).fit_predict(distances)
            for min_cluster_size, min_samples, method in product(
                MIN_CLUSTER_SIZES, MIN_SAMPLES, CLUSTER_SELECTION_METHODS
            )
        ]
        return max(candidates, key=self._score_clustering)

    def _score_clustering(self, cluster_ids: NDArray[np.int64]) -> float:
        """Return the adjusted Rand index on the labeled samples, with noise as singletons."""
        singleton_ids = -1 - np.arange(len(cluster_ids))
        cluster_ids = np.where(cluster_ids == _UNASSIGNED, singleton_ids, cluster_ids)
        is_labeled = self._is_labeled
        return float(adjusted_rand_score(self._targets[is_labeled], cluster_ids[is_labeled]))


BASELINES = {"hdbscan": HDBSCANBaseline, "knn": KNNBaseline}
