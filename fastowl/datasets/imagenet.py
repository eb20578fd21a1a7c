"""Three subsets of ImageNet. WordNet IDs are mapped to class names, which text prompts need."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from fastowl.data.readers.directory import read_directory
from fastowl.data.readers.manifest import read_manifest
from fastowl.data.samples import ImageSet
from fastowl.datasets.splits import Splits
from fastowl.utils.typing import Label

WORDNET_ID_GLOB = "n" + "[0-9]" * 8
_IMAGENET100_CLASS_COUNT = 100

# Pairs of an image path and its WordNet ID.
type _Samples = Iterable[tuple[Path, str]]


def read_tiny_imagenet(root: Path) -> Splits:
    """Read Tiny-ImageNet.

    Args:
        root: The `tiny-imagenet-200` directory.

    Returns:
        `train`, and `val` as the test split, because the labels of `test` are not public. Classes
        are in WordNet ID order.
    """
    wordnet_ids = sorted((root / "wnids.txt").read_text("utf-8-sig").split())
    annotations = (root / "val/val_annotations.txt").read_text("utf-8-sig").splitlines()
    test_samples = [
        (root / "val/images" / row[0], row[1]) for row in map(str.split, annotations) if row
    ]
    train_samples = _list_class_directories(root / "train", wordnet_ids)
    return _build_splits(wordnet_ids, train_samples, test_samples)


def read_imagenet100(root: Path) -> Splits:
    """Read ImageNet-100 from ILSVRC 2012, or from a directory with only its 100 classes.

    Args:
        root: A directory with `train/` and `val/`. Of more than 100 classes, the seeded subset
            that GCD and Happy use is selected.

    Returns:
        `train`, and `val` as the test split. Classes are in WordNet ID order.

    Raises:
        ValueError: If `train/` has no class directories.
        FileNotFoundError: If `val/` has no class directories and the development kit is missing.
    """
    wordnet_ids = sorted(directory.name for directory in (root / "train").glob(WORDNET_ID_GLOB))
    if not wordnet_ids:
        raise ValueError(
            f"{root / 'train'} has no class directories; extract each archive in it into a "
            "directory of the same name"
        )
    if len(wordnet_ids) > _IMAGENET100_CLASS_COUNT:
        rng = np.random.RandomState(0)
        indices = rng.choice(len(wordnet_ids), _IMAGENET100_CLASS_COUNT, replace=False)
        wordnet_ids = [wordnet_ids[index] for index in sorted(indices)]
    if (root / "val" / wordnet_ids[0]).is_dir():
        test_samples = _list_class_directories(root / "val", wordnet_ids)
    else:
        test_samples = _read_devkit_labels(root)
    train_samples = _list_class_directories(root / "train", wordnet_ids)
    return _build_splits(wordnet_ids, train_samples, test_samples)


def read_mini_imagenet(root: Path) -> Splits:
    """Read miniImageNet's few-shot class-incremental split, with every class in both splits.

    Args:
        root: The `miniimagenet` directory, with `images/` and `split/`.

    Returns:
        Both splits, and the classes in order of first occurrence in `train.csv`.
    """

    def read_samples(split_name: str) -> list[tuple[Path, str]]:
        manifest = read_manifest(root / "split" / f"{split_name}.csv")
        rows = zip(manifest.names, manifest.labels or (), strict=True)
        return [(root / "images" / Path(name).name, str(label)) for name, label in rows]

    train_samples = read_samples("train")
    wordnet_ids = list(dict.fromkeys(wordnet_id for _, wordnet_id in train_samples))
    return _build_splits(wordnet_ids, train_samples, read_samples("test"))


def _list_class_directories(parent: Path, wordnet_ids: Sequence[str]) -> _Samples:
    return (
        (Path(name), wordnet_id)
        for wordnet_id in wordnet_ids
        for name in read_directory(parent / wordnet_id).names
    )


def _read_devkit_labels(root: Path) -> _Samples:
    """Label the images of a flat `val/` directory from the development kit."""
    from scipy.io import loadmat  # slow to import

    devkit_directory = root / "ILSVRC2012_devkit_t12/data"
    if not devkit_directory.is_dir():
        raise FileNotFoundError(
            f"the images in {root / 'val'} have no labels: extract ILSVRC2012_devkit_t12.tar.gz "
            f"in {root}, or move them into class directories"
        )
    synsets = loadmat(devkit_directory / "meta.mat", squeeze_me=True)["synsets"]
    wordnet_id_by_target = dict(
        zip(synsets["ILSVRC2012_ID"].tolist(), synsets["WNID"].tolist(), strict=True)
    )
    targets_path = devkit_directory / "ILSVRC2012_validation_ground_truth.txt"
    return (
        (root / f"val/ILSVRC2012_val_{image_id:08}.JPEG", wordnet_id_by_target[int(target)])
        for image_id, target in enumerate(targets_path.read_text("utf-8-sig").split(), start=1)
    )


def _build_splits(
    wordnet_ids: Sequence[str], train_samples: _Samples, test_samples: _Samples
) -> Splits:
    """Keep the samples of `wordnet_ids`, and label each with its synset's first lemma."""
    from timm.data import ImageNetInfo  # slow to import

    descriptions = ImageNetInfo().label_descriptions(as_dict=True)
    lemma_by_id = {key: descriptions.get(key, key).split(",")[0] for key in wordnet_ids}
    # Lemmas are not unique: "crane" is both a bird and a machine.
    lemma_counts = Counter(lemma_by_id.values())
    name_by_id: dict[str, Label] = {
        wordnet_id: lemma if lemma_counts[lemma] == 1 else f"{lemma} ({wordnet_id})"
        for wordnet_id, lemma in lemma_by_id.items()
    }

    def build_split(samples: _Samples) -> ImageSet:
        selected = [(path, name_by_id[key]) for path, key in samples if key in name_by_id]
        return ImageSet([path for path, _ in selected], [name for _, name in selected])

    return Splits(build_split(train_samples), build_split(test_samples), list(name_by_id.values()))
