"""The registry of dataset layouts, and detection of the layout that a directory has."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fastowl.data.readers import read_images
from fastowl.data.readers.embeddings import read_embeddings
from fastowl.data.samples import EmbeddingSet, ImageSet
from fastowl.datasets import cifar, cub, imagenet
from fastowl.datasets.splits import Splits


@dataclass(frozen=True, kw_only=True)
class DatasetLayout:
    """How to detect and read one dataset.

    Attributes:
        directory_name: The directory that the download extracts to.
        marker_globs: Patterns that each match a path in that directory.
        reader: Reads the splits from that directory.
        download_source: What to download and from where, for error messages.
        auto_detect: False if other datasets can match `marker_globs` too. The layout is then used
            only when it is requested by name.
        normalize_splits: Gives a copy of the requested dataset in a custom layout the class names
            and the class order that `reader` returns.
    """

    directory_name: str
    marker_globs: tuple[str, ...]
    reader: Callable[[Path], Splits]
    download_source: str
    auto_detect: bool = True
    normalize_splits: Callable[[Splits], Splits] = lambda splits: splits


DATASETS = {
    "cifar100": DatasetLayout(
        directory_name="cifar-100-python",
        marker_globs=("meta", "train", "test"),
        reader=cifar.read_cifar100,
        download_source="cifar-100-python.tar.gz from https://www.cs.toronto.edu/~kriz/cifar.html",
    ),
    "cub200": DatasetLayout(
        directory_name="CUB_200_2011",
        marker_globs=("image_class_labels.txt", "train_test_split.txt"),
        reader=cub.read_cub200,
        download_source="CUB_200_2011.tgz from "
        "https://www.vision.caltech.edu/datasets/cub_200_2011/",
        normalize_splits=cub.normalize_cub200,
    ),
    "tiny-imagenet": DatasetLayout(
        directory_name="tiny-imagenet-200",
        marker_globs=("wnids.txt", "val/val_annotations.txt"),
        reader=imagenet.read_tiny_imagenet,
        download_source="https://cs231n.stanford.edu/tiny-imagenet-200.zip",
    ),
    "mini-imagenet": DatasetLayout(
        directory_name="miniimagenet",
        marker_globs=("images", "split/train.csv", "split/test.csv"),
        reader=imagenet.read_mini_imagenet,
        download_source="miniimagenet.tar from the link at https://github.com/icoz69/CEC-CVPR2021",
    ),
    "imagenet100": DatasetLayout(
        directory_name="imagenet",
        marker_globs=(f"train/{imagenet.WORDNET_ID_GLOB}*", "val"),
        reader=imagenet.read_imagenet100,
        download_source="ILSVRC 2012's training images (into train/), validation images (into "
        "val/) and development kit from https://image-net.org/download.php",
        auto_detect=False,
    ),
}


def read_splits(directory: Path, dataset_name: str | None = None) -> Splits:
    """Read a dataset in a registered layout, or else a custom one.

    A custom dataset has `train/`, `train.npz` or `train*.parquet`, and optionally the same for
    `test`. Any other directory of images is read as a training split.

    Args:
        directory: An extracted download, its parent directory, or a custom dataset.
        dataset_name: The key in `DATASETS` to try first. It selects among several downloads in
            `directory`, and adds the download source to errors.

    Returns:
        The dataset's splits.

    Raises:
        FileNotFoundError, ValueError: If `directory` holds no readable dataset.
    """
    requested_layout = DATASETS.get(dataset_name or "")
    detectable_layouts = [layout for layout in DATASETS.values() if layout.auto_detect]
    preferred_layouts = [requested_layout] if requested_layout else detectable_layouts
    candidates = [
        (layout, root)
        for layout in preferred_layouts
        for root in (directory / layout.directory_name, directory)
    ]
    candidates += [
        (layout, directory) for layout in detectable_layouts if layout not in preferred_layouts
    ]
    for layout, root in candidates:
        if all(any(root.glob(pattern)) for pattern in layout.marker_globs):
            return layout.reader(root)
    try:
        splits = _read_custom_splits(directory)
    except (FileNotFoundError, ValueError) as error:
        if requested_layout is None:
            raise
        raise ValueError(
            f"{error}\nFor {dataset_name}, download {requested_layout.download_source}, and "
            f"extract it in {directory}."
        ) from error
    return requested_layout.normalize_splits(splits) if requested_layout else splits


def _read_custom_splits(directory: Path) -> Splits:
    def read_split(split_name: str) -> ImageSet | EmbeddingSet | None:
        if (directory / split_name).is_dir():
            return read_images(directory / split_name)
        if (directory / f"{split_name}.npz").is_file():
            return read_embeddings(directory / f"{split_name}.npz")
        parquet_paths = sorted(directory.glob(f"{split_name}*.parquet"))
        return read_images(parquet_paths) if parquet_paths else None

    train = read_split("train")
    if train is None:
        return Splits(read_images(directory), None)
    return Splits(train, read_split("test"))
