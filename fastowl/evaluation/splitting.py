"""Per-class index splits of labeled inputs."""

from __future__ import annotations

from collections import defaultdict
from itertools import chain
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastowl.data.samples import Inputs
    from fastowl.utils.typing import Label

VALIDATION_FRACTION = 0.2

type IndicesByClass = dict[Label, list[int]]


def strip_labels(inputs: Inputs) -> Any:
    """Return the images or the (N, D) embeddings of `inputs`, without labels."""
    from fastowl.data.samples import EmbeddingSet  # The protocol registry must not import torch.

    return inputs.embeddings if isinstance(inputs, EmbeddingSet) else inputs.sources


def group_indices_by_class(inputs: Inputs) -> IndicesByClass:
    """Return each class's sample indices, in ascending order.

    Raises:
        ValueError: If `inputs` has no labels.
    """
    if inputs.labels is None:
        raise ValueError("evaluation requires a label for every sample, but the data is unlabeled")
    indices_by_class: IndicesByClass = defaultdict(list)
    for index, label in enumerate(inputs.labels):
        indices_by_class[label].append(index)
    return indices_by_class


def split_indices(
    indices_by_class: IndicesByClass, head_counts: dict[Label, int]
) -> tuple[IndicesByClass, IndicesByClass]:
    """Return the first `head_counts[label]` indices of each class, and the remaining ones."""
    return (
        {label: indices[: head_counts[label]] for label, indices in indices_by_class.items()},
        {label: indices[head_counts[label] :] for label, indices in indices_by_class.items()},
    )


def split_validation_indices(
    indices_by_class: IndicesByClass,
) -> tuple[IndicesByClass, IndicesByClass]:
    """Return each class's training indices, and its last `VALIDATION_FRACTION` for validation."""
    train_counts = {
        label: max(1, int(len(indices) * (1 - VALIDATION_FRACTION)))
        for label, indices in indices_by_class.items()
    }
    return split_indices(indices_by_class, train_counts)


def split_validation(inputs: Inputs) -> tuple[Inputs, Inputs]:
    """Return the training and validation subsets of `inputs`, each grouped by class.

    Raises:
        ValueError: If `inputs` has no labels.
    """
    train, validation = split_validation_indices(group_indices_by_class(inputs))
    return inputs.select(chain(*train.values())), inputs.select(chain(*validation.values()))
