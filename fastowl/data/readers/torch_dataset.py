"""torch datasets, with class indices resolved to names through any wrappers."""

import warnings
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from threading import Lock
from typing import Any, NamedTuple

from torch.utils.data import ChainDataset, ConcatDataset, Dataset, IterableDataset, Subset

from fastowl.data.images import ImageData, LazyImage
from fastowl.data.readers.hugging_face import (
    LABEL_COLUMNS,
    apply_class_names,
    is_hugging_face_data,
    read_hugging_face,
)
from fastowl.data.readers.items import load_image_data, read_items, split_item
from fastowl.data.readers.options import DEFAULT_OPTIONS
from fastowl.data.samples import (
    ImageSet,
    concatenate_image_sets,
    get_labels_if_complete,
    normalize_label,
    normalize_unicode,
)

_CLASS_NAME_ATTRIBUTES = ("classes", "class_names", "categories")
# Stands for the target of an item that fails to load, which is reported with the other images.
_UNREADABLE_TARGET = "<unreadable>"


class _Target(NamedTuple):
    """An item's target as the dataset yields it, and as a label."""

    value: Any
    label: Any


def is_torch_dataset(data: object) -> bool:
    """Return whether `data` is a torch dataset, or implements only the map-style protocol."""
    is_map_style = hasattr(data, "__getitem__") and hasattr(data, "__len__")
    return isinstance(data, Dataset) or (is_map_style and not isinstance(data, Iterable))


def read_torch_dataset(dataset: Any) -> ImageSet:
    """Read a dataset. A map-style one loads images on demand, so it may exceed the memory."""
    if is_hugging_face_data(dataset):
        return read_hugging_face(dataset, DEFAULT_OPTIONS)
    if isinstance(dataset, ChainDataset):
        return concatenate_image_sets([read_torch_dataset(part) for part in dataset.datasets])
    if isinstance(dataset, IterableDataset):
        images = read_items(dataset)
        if not images.labels:
            return images
        targets = _name_targets(dataset, images.labels, range(len(images)), len(images))
        return replace(images, labels=get_labels_if_complete([x.label for x in targets]))

    lock = Lock()  # A dataset need not be thread-safe.

    def load_item(index: int) -> ImageData:
        with lock:
            return load_image_data(split_item(dataset[index])[0])

    indices = range(len(dataset))
    sources = [LazyImage(f"item {index}", partial(load_item, index)) for index in indices]
    labels = [target.label for target in _read_targets(dataset, indices)]
    return ImageSet(sources, get_labels_if_complete(labels))


def _read_targets(dataset: Any, indices: Sequence[int]) -> list[_Target]:
    """Return the targets of a map-style dataset at `indices`."""
    if is_hugging_face_data(dataset):
        targets = _read_hugging_face_targets(dataset)
        return [targets[index] if targets else _Target(None, None) for index in indices]
    get_item = type(dataset).__getitem__
    if get_item is Subset.__getitem__:
        return _read_targets(dataset.dataset, [int(dataset.indices[index]) for index in indices])
    if get_item is ConcatDataset.__getitem__:
        return _read_concatenated_targets(dataset, indices)
    if getattr(get_item, "__module__", None) == "torchvision.datasets.folder":
        # `ImageFolder` lists its targets, so no image needs decoding.
        values = [dataset.samples[index][1] for index in indices]
        values = list(map(dataset.target_transform, values)) if dataset.target_transform else values
    else:
        values = [_load_target(dataset, index) for index in indices]
    return _name_targets(dataset, values, indices, len(dataset))


def _load_target(dataset: Any, index: int) -> Any:
    try:
        return split_item(dataset[index])[1]
    except OSError:
        return _UNREADABLE_TARGET


def _read_concatenated_targets(dataset: Any, indices: Sequence[int]) -> list[_Target]:
    """Read each part separately, as each has its own class names."""
    offsets = [0, *dataset.cumulative_sizes]
    indices_by_part = defaultdict(list)
    for index in indices:
        indices_by_part[bisect_right(offsets, index % offsets[-1]) - 1].append(index)
    target_by_index: dict[int, _Target] = {}
    for part, part_indices in indices_by_part.items():
        local_indices = [index % offsets[-1] - offsets[part] for index in part_indices]
        targets = _read_targets(dataset.datasets[part], local_indices)
        target_by_index.update(zip(part_indices, targets, strict=True))
    return [target_by_index[index] for index in indices]


def _read_hugging_face_targets(dataset: Any) -> list[_Target]:
    features = getattr(dataset, "features", None) or {}
    column_name = next((name for name in LABEL_COLUMNS if name in features), None)
    if column_name is None:
        return []
    rows = dataset.with_format(None).select_columns([column_name])
    values = [row[column_name] for row in rows]
    return list(map(_Target, values, apply_class_names(values, features[column_name])))


def _name_targets(
    dataset: Any, values: Sequence[Any], indices: Sequence[int], item_count: int
) -> list[_Target]:
    """Label class indices with the names that `dataset`, or the dataset that it wraps, declares."""
    unnamed_targets = list(map(_Target, values, values))
    class_indices = [_get_class_index(value) for value in values]
    readable_indices = {
        class_index
        for class_index, value in zip(class_indices, values, strict=True)
        if value is not _UNREADABLE_TARGET
    }
    if None in readable_indices or not readable_indices:
        return unnamed_targets
    name_by_index = _get_class_names(dataset)
    if name_by_index and readable_indices <= name_by_index.keys():
        return [
            _Target(value, value if class_index is None else name_by_index[class_index])
            for value, class_index in zip(values, class_indices, strict=True)
        ]
    wrapped_targets = _read_wrapped_targets(dataset, indices, item_count)
    if wrapped_targets is None:
        return unnamed_targets
    # The names apply only if the wrapper passes the class indices on unchanged.
    if len(wrapped_targets) == len(values) and all(
        class_index in (None, _get_class_index(target.value))
        for class_index, target in zip(class_indices, wrapped_targets, strict=True)
    ):
        return wrapped_targets
    warnings.warn(
        f"{type(dataset).__name__} yields other class indices than the dataset that it wraps, so "
        "the indices are the labels; give it a `classes` list, or pass labels=, to use names",
        stacklevel=1,
    )
    return unnamed_targets


def _read_wrapped_targets(
    wrapper: Any, indices: Sequence[int], item_count: int
) -> list[_Target] | None:
    """Return the wrapped dataset's targets: empty if items cannot be paired, None if it is none."""
    attributes = getattr(wrapper, "__dict__", {}).values()
    datasets = [x for x in attributes if isinstance(x, Dataset) or is_hugging_face_data(x)]
    if len(datasets) != 1:
        return None
    (dataset,) = datasets
    if is_hugging_face_data(dataset) and not hasattr(dataset, "__len__"):
        return _read_hugging_face_targets(dataset)
    if isinstance(dataset, IterableDataset):
        return None
    subset_indices = getattr(wrapper, "indices", None)
    if subset_indices is not None and len(subset_indices) == item_count:
        indices = [int(subset_indices[index]) for index in indices]
    elif item_count > len(dataset):
        return []
    return _read_targets(dataset, indices)


def _get_class_names(dataset: Any) -> dict[int, str]:
    """Return the distinct class names that `dataset` declares for the indices that it yields."""
    attributes: Sequence[str] = _CLASS_NAME_ATTRIBUTES
    if list(getattr(dataset, "_target_types", ())) == ["binary-category"]:  # Oxford-IIIT Pet
        attributes = ("bin_classes", *attributes)
    declared = next((getattr(dataset, x) for x in attributes if hasattr(dataset, x)), None)
    if not isinstance(declared, Iterable) or isinstance(declared, str | set | Mapping):
        return {}
    # ImageNet has a tuple of synonyms per class.
    names = [", ".join(map(str, name)) if isinstance(name, tuple) else name for name in declared]
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        return {}
    transform = getattr(dataset, "target_transform", None)
    try:
        is_remapped = transform and any(
            _get_class_index(transform(index)) != index for index in range(len(names))
        )
    except LookupError:
        is_remapped = True
    return {} if is_remapped else dict(enumerate(map(normalize_unicode, map(str, names))))


def _get_class_index(value: Any) -> int | None:
    try:
        label = normalize_label(value)
    except (TypeError, ValueError, RuntimeError):  # Not a scalar: a mask, a box or a second view.
        return None
    return label if isinstance(label, int) else None
