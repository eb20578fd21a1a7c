"""CUB-200-2011: `images/`, and text files that map each image ID to its class and split."""

import re
import warnings
from dataclasses import replace
from pathlib import Path

from fastowl.data.samples import EmbeddingSet, ImageSet, Inputs
from fastowl.datasets.splits import Splits
from fastowl.utils.typing import Label

_COARSE_LABEL = "bird"
_NUMBERED_NAME = re.compile(r"(?P<class_id>\d+)[._ -]+(?P<name>.+)")


def read_cub200(root: Path) -> Splits:
    """Read CUB-200-2011.

    Args:
        root: The `CUB_200_2011` directory.

    Returns:
        Both splits, and the classes in ID order. Class names have no numeric prefix.

    Raises:
        FileNotFoundError: If an annotation file is missing.
    """
    path_by_image_id = _read_mapping(root / "images.txt")
    class_id_by_image_id = _read_mapping(root / "image_class_labels.txt")
    train_flag_by_image_id = _read_mapping(root / "train_test_split.txt")
    name_by_class_id = _read_mapping(root / "classes.txt")

    def read_split(train_flag: str) -> ImageSet:
        image_ids = [key for key in path_by_image_id if train_flag_by_image_id[key] == train_flag]
        labels = [name_by_class_id[class_id_by_image_id[image_id]] for image_id in image_ids]
        sources = [root / "images" / path_by_image_id[image_id] for image_id in image_ids]
        return ImageSet(sources, labels)

    return normalize_cub200(Splits(read_split("1"), read_split("0")))


def normalize_cub200(splits: Splits) -> Splits:
    """Order classes by the ID in labels such as "001.Black_footed_Albatross", and remove it.

    Class names enter text prompts, as does the coarse label "bird" that images get here.

    Args:
        splits: CUB-200-2011 as images or embeddings.

    Returns:
        The relabeled splits. If a label has no ID prefix, `splits` unchanged, with a
        `UserWarning` unless the labels are integers, which sort in ID order.
    """
    labels = dict.fromkeys(splits.train.labels or ())
    matches = {label: match for label in labels if (match := _NUMBERED_NAME.fullmatch(str(label)))}
    if not matches or len(matches) < len(labels):
        if unnumbered := [x for x in labels if x not in matches and not str(x).isdecimal()]:
            warnings.warn(
                f"label {unnumbered[0]!r} has no CUB-200 class ID prefix such as '001.'; classes "
                "are sorted by name, so the class split differs from the published one",
                stacklevel=2,
            )
        return splits
    ordered_labels = sorted(matches, key=lambda label: int(matches[label]["class_id"]))
    names: dict[Label, Label] = {label: matches[label]["name"] for label in ordered_labels}

    def rename_classes(inputs: Inputs) -> Inputs:
        new_labels = inputs.labels and [names.get(label, label) for label in inputs.labels]
        if isinstance(inputs, EmbeddingSet):
            return replace(inputs, labels=new_labels)
        coarse_labels = dict.fromkeys(names.values(), _COARSE_LABEL)
        return replace(inputs, labels=new_labels, coarse_labels=coarse_labels)

    test = None if splits.test is None else rename_classes(splits.test)
    return Splits(rename_classes(splits.train), test, list(names.values()))


def _read_mapping(path: Path) -> dict[str, str]:
    """Parse lines of the form `key value`."""
    return dict(line.split(maxsplit=1) for line in path.read_text("utf-8-sig").splitlines() if line)
