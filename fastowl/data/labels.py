"""Validation of per-sample labels and groups."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from fastowl.data.samples import EmbeddingSet, ImageSet, normalize_label
from fastowl.utils.typing import Label

_MISSING_LABELS_MESSAGE = (
    "not every image has a label: put each in a directory named after its class, "
    "give each row of a table a 'label', or pass labels="
)


def attach_labels[T: ImageSet | EmbeddingSet](
    inputs: T, labels: Iterable[Label] | None
) -> tuple[T, list[Label]]:
    """Give each input one label.

    Args:
        inputs: N images or embeddings.
        labels: N labels. With None, the labels of `inputs` are used, and the images that fastowl
            flagged as unknown are dropped with a warning.

    Returns:
        The labeled inputs, and their labels as `str` or `int`.

    Raises:
        ValueError: If a label is missing, or the number of labels is not N.
        TypeError: If a label is not a string or a whole number.
    """
    labeled: Any = inputs
    if labels is None:
        if isinstance(inputs, ImageSet) and inputs.labels is None:
            labeled = _drop_flagged_images(inputs)
        if (labels := labeled.labels) is None:
            raise ValueError("embeddings carry no labels: pass labels=")
    normalized_labels = [normalize_label(label) for label in _to_list("labels", labels, labeled)]
    return replace(labeled, labels=normalized_labels), normalized_labels


def attach_groups[T: ImageSet | EmbeddingSet](
    inputs: T, groups: Iterable[Label | None] | None
) -> T:
    """Give each input a sequence id.

    Args:
        inputs: N images or embeddings.
        groups: N ids, with None or NaN for an input in no group. With None, `inputs` keeps its own.

    Raises:
        ValueError: If the number of ids is not N.
        TypeError: If an id is not a string or a whole number.
    """
    if groups is None:
        return inputs
    group_ids = [
        None if is_missing(group) else normalize_label(group, "groups")
        for group in _to_list("groups", groups, inputs)
    ]
    return replace(inputs, groups=group_ids)


def is_missing(value: object) -> bool:
    """Return whether `value` is None, NaN or an empty string."""
    if isinstance(value, str):
        return not value
    return value is None or (isinstance(value, float) and math.isnan(value))


def _drop_flagged_images(images: ImageSet) -> ImageSet:
    """Return the images that have an entry in `partial_labels`."""
    if images.partial_labels is None:
        raise ValueError(images.label_error or _MISSING_LABELS_MESSAGE)
    label_by_index = {
        index: label for index, label in enumerate(images.partial_labels) if label is not None
    }
    hint = "to label one, edit its row's label or unknown cell, or move it to a class directory"
    if not label_by_index:
        raise ValueError(f"all {len(images)} images are flagged as unknown; {hint}")
    if flagged_count := len(images) - len(label_by_index):
        message = f"left out {flagged_count} of {len(images)} images, flagged as unknown; {hint}"
        warnings.warn(message, stacklevel=2)
    return replace(images.select(label_by_index), labels=list(label_by_index.values()))


def _to_list(parameter_name: str, values: Any, inputs: ImageSet | EmbeddingSet) -> list[Any]:
    """Convert `values` to a list with one element per input."""
    if isinstance(values, str):
        raise TypeError(f"{parameter_name} must have one value per input, not be a string")
    value_list = list(values.tolist() if hasattr(values, "tolist") else values)
    if len(value_list) != len(inputs):
        input_type = "images" if isinstance(inputs, ImageSet) else "embeddings"
        message = f"got {len(value_list)} {parameter_name} for {len(inputs)} {input_type}"
        if isinstance(inputs, ImageSet) and inputs.skipped:
            message += f"; {len(inputs.skipped)} were skipped, so pass them to read_images instead"
        raise ValueError(message)
    return value_list
