"""CIFAR-100's Python version: the pickle files `train`, `test` and `meta`."""

import pickle
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fastowl.data.images import LazyImage
from fastowl.data.samples import ImageSet
from fastowl.datasets.splits import Splits

_ALLOWED_GLOBALS = {
    "_reconstruct": np.empty(0).__reduce__()[0],
    "ndarray": np.ndarray,
    "dtype": np.dtype,
}


def read_cifar100(root: Path) -> Splits:
    """Read CIFAR-100.

    Args:
        root: The `cifar-100-python` directory.

    Returns:
        Both splits with their coarse labels, and the classes in index order.

    Raises:
        ValueError: If a file is truncated or references a global other than NumPy's array types.
    """
    metadata = _load_pickle(root / "meta")
    class_names, coarse_names = metadata["fine_label_names"], metadata["coarse_label_names"]

    def read_split(path: Path) -> ImageSet:
        record = _load_pickle(path)
        images = record["data"].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        sources = [
            LazyImage(f"row {index} of {path}", partial(Image.fromarray, pixels))
            for index, pixels in enumerate(images)
        ]
        labels = [class_names[target] for target in record["fine_labels"]]
        coarse_labels = [coarse_names[target] for target in record["coarse_labels"]]
        return ImageSet(sources, labels, dict(zip(labels, coarse_labels, strict=True)))

    return Splits(read_split(root / "train"), read_split(root / "test"), class_names)


class _ArrayUnpickler(pickle.Unpickler):
    """Resolves only NumPy's array types, because any other global can execute code."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"global {module}.{name} is not allowed")
        return _ALLOWED_GLOBALS[name]


def _load_pickle(path: Path) -> Any:
    with path.open("rb") as file:
        try:
            return _ArrayUnpickler(file, encoding="latin1").load()
        except (EOFError, pickle.UnpicklingError) as error:
            raise ValueError(f"{path} is not a valid CIFAR-100 file: {error}") from error
