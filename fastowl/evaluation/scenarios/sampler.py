"""Seeded sampling of classes and batches for the field scenarios."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from fastowl.data.samples import EmbeddingSet, ImageSet, Inputs
from fastowl.evaluation.splitting import group_indices_by_class
from fastowl.stats.metrics import encode_labels
from fastowl.utils.typing import Label

MIN_CLASS_COUNT = 4
MIN_CLASS_SIZE = 20
MAX_TEST_SAMPLES_PER_CLASS = 10
MAX_TEST_FRACTION = 0.25


def concatenate_inputs(parts: Sequence[Inputs]) -> Inputs:
    """Concatenate labeled image sets, or labeled embedding sets.

    Raises:
        ValueError: If a part is unlabeled, or `parts` mixes images and embeddings.
    """
    if any(part.labels is None for part in parts):
        raise ValueError("the scenarios require a label for every sample, but a split is unlabeled")
    labels = [label for part in parts for label in part.labels or ()]
    image_sets = [part for part in parts if isinstance(part, ImageSet)]
    embedding_sets = [part for part in parts if isinstance(part, EmbeddingSet)]
    if image_sets and embedding_sets:
        raise ValueError("the splits must be all images or all embeddings, but they are mixed")
    if embedding_sets:
        return EmbeddingSet(torch.cat([part.embeddings for part in embedding_sets]), labels)
    sources = [source for part in image_sets for source in part.sources]
    return replace(image_sets[0], sources=sources, labels=labels)


class ScenarioSampler:
    """Samples batches without replacement, disjoint from a fixed test set of each class.

    Classes with fewer than `MIN_CLASS_SIZE` samples are excluded.

    Args:
        dataset: Labeled images or embeddings.
        seed: Seeds the class order, the test sets and the batches.

    Raises:
        ValueError: If `dataset` is unlabeled, or fewer than `MIN_CLASS_COUNT` classes remain.
    """

    def __init__(self, dataset: Inputs, seed: int) -> None:
        indices_by_class = group_indices_by_class(dataset)
        sorted_names, _ = encode_labels(list(indices_by_class))
        names = [name for name in sorted_names if len(indices_by_class[name]) >= MIN_CLASS_SIZE]
        if len(names) < MIN_CLASS_COUNT:
            raise ValueError(
                f"the scenarios need at least {MIN_CLASS_COUNT} classes of at least "
                f"{MIN_CLASS_SIZE} samples, but the data has {len(names)}"
            )
        self.dataset = dataset
        self.rng = np.random.default_rng(seed)
        self._unselected_classes = [names[index] for index in self.rng.permutation(len(names))]
        self._test_indices: dict[Label, list[int]] = {}
        self._train_indices: dict[Label, list[int]] = {}
        for name in self._unselected_classes:
            indices = self.rng.permutation(indices_by_class[name]).tolist()
            test_count = min(MAX_TEST_SAMPLES_PER_CLASS, int(len(indices) * MAX_TEST_FRACTION))
            self._test_indices[name] = indices[:test_count]
            self._train_indices[name] = indices[test_count:]
        self._unused_indices = dict(self._train_indices)

    def select_classes(self, *group_sizes: int) -> list[list[Label]]:
        """Return one disjoint group of classes per entry of `group_sizes`.

        If too few classes are left, the groups shrink in proportion and use all of them. Every
        group after the first keeps at least 1 class.
        """
        available_count, requested_count = len(self._unselected_classes), sum(group_sizes)
        if available_count < requested_count:
            sizes = [max(1, size * available_count // requested_count) for size in group_sizes[1:]]
            group_sizes = (available_count - sum(sizes), *sizes)
        groups = []
        for size in group_sizes:
            groups.append(self._unselected_classes[:size])
            del self._unselected_classes[:size]
        return groups

    def sample_batch(self, sample_counts: Mapping[Label, int]) -> Inputs:
        """Return a shuffled, labeled batch with `sample_counts[name]` unused samples per class.

        A class with fewer unused samples contributes all of them, so the batch can be empty.
        """
        indices = []
        for name, sample_count in sample_counts.items():
            indices += self._unused_indices[name][:sample_count]
            self._unused_indices[name] = self._unused_indices[name][sample_count:]
        return self.shuffle_samples(self.dataset.select(indices))

    def shuffle_samples(self, inputs: Inputs) -> Inputs:
        """Return `inputs` in random order."""
        return inputs.select(self.rng.permutation(len(inputs)).tolist())

    def get_test_set(self, classes: Iterable[Label]) -> Inputs:
        """Return the labeled test samples of `classes`."""
        return self.dataset.select(index for name in classes for index in self._test_indices[name])

    def sample_residuals(self, sample_count: int) -> torch.Tensor:
        """Return (sample_count, D) deviations of random training embeddings from their class mean.

        The dataset must hold embeddings.
        """
        assert isinstance(self.dataset, EmbeddingSet)
        pools = list(self._train_indices.values())
        targets = self.rng.integers(len(pools), size=sample_count).tolist()
        indices = [pools[target][self.rng.integers(len(pools[target]))] for target in targets]
        return self.dataset.embeddings[indices].float() - self._class_means[targets]

    @cached_property
    def _class_means(self) -> torch.Tensor:
        assert isinstance(self.dataset, EmbeddingSet)
        embeddings = self.dataset.embeddings
        return torch.stack(
            [embeddings[indices].float().mean(0) for indices in self._train_indices.values()]
        )
