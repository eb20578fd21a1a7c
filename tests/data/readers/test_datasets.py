import shutil

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from fastowl.data.readers import read_images
from tests.data.helpers import decode_pixels, write_images

NAMES = ["blue", "blue", "red", "red"]


class Wrapper(Dataset):
    def __init__(self, dataset, offset=0):
        self.wrapped, self.offset = dataset, offset

    def __len__(self):
        return len(self.wrapped)

    def __getitem__(self, index):
        item = self.wrapped[index]
        image, target = item.values() if isinstance(item, dict) else item
        return image, torch.tensor(target + self.offset)


class StreamWrapper(IterableDataset):
    def __init__(self, dataset):
        self.wrapped = dataset

    def __iter__(self):
        return iter(self.wrapped)


@pytest.fixture
def directory(tmp_path):
    return write_images(tmp_path / "data", "blue/0.png", "blue/1.png", "red/0.png", "red/1.png")


@pytest.fixture
def datasets():
    return pytest.importorskip("datasets")


@pytest.fixture
def hugging_face_dataset(datasets, directory):
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=["blue", "red"])}
    columns = {"image": read_images(directory).names, "label": [0, 0, 1, 1]}
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


@pytest.mark.parametrize(
    "transform", [None, transforms.ToTensor(), transforms.PILToTensor(), np.asarray]
)
def test_image_folder_equals_its_directory(directory, transform):
    images = read_images(ImageFolder(directory, transform))
    assert images.labels == NAMES
    assert decode_pixels(images) == decode_pixels(read_images(directory))


def test_normalized_tensors_and_data_loaders_raise(directory):
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.2)])
    with pytest.raises(ValueError, match="leave normalization to the backbone"):
        decode_pixels(read_images(ImageFolder(directory, transform)))
    with pytest.raises(TypeError, match=r"pass its \.dataset"):
        read_images(DataLoader(ImageFolder(directory)))


def test_class_names_pass_through_wrappers(directory, tmp_path):
    first, second = ImageFolder(directory), ImageFolder(write_images(tmp_path / "new", "owl/0.png"))
    nested = Subset(ConcatDataset([Subset(first, torch.tensor([3, 0])), second]), [-1, 0, 1])
    for dataset in (nested, Wrapper(nested), StreamWrapper(nested)):
        assert read_images(dataset).labels == ["owl", "red", "blue"]
    assert read_images(StreamWrapper(second) + StreamWrapper(first)).labels == ["owl", *NAMES]


def test_remapped_targets_get_no_class_names(directory):
    assert read_images(ImageFolder(directory, target_transform=torch.tensor)).labels == NAMES
    swapped = ImageFolder(directory, target_transform=lambda target: 1 - target)
    assert read_images(swapped).labels == [1, 1, 0, 0]
    with pytest.warns(UserWarning, match="other class indices"):
        assert read_images(Wrapper(ImageFolder(directory), offset=1)).labels == [1, 1, 2, 2]


def test_unreadable_item_is_skipped(directory):
    (directory / "blue/1.png").write_text("corrupt")
    images = read_images(Wrapper(ImageFolder(directory)), skip_unreadable=True)
    assert images.labels == ["blue", "red", "red"]
    assert images.skipped == (("item 1", "not an image file"),)


@pytest.mark.parametrize("module_name", ["datasets", "datasets.birds"])
def test_user_module_named_datasets_is_not_hugging_face(directory, module_name):
    dataset_class = type("Dataset", (Wrapper,), {"__module__": module_name})
    assert read_images(dataset_class(ImageFolder(directory))).labels == NAMES


def test_hugging_face_dataset_equals_its_directory(directory, hugging_face_dataset):
    dataset, expected = hugging_face_dataset, decode_pixels(read_images(directory))
    stream = dataset.to_iterable_dataset()
    wrappers = Subset(dataset, range(4)), Wrapper(dataset), StreamWrapper(stream)
    for data in (dataset, stream, stream.with_format("torch"), *wrappers):
        images = read_images(data)
        assert images.labels == NAMES
        assert decode_pixels(images) == expected
    for column in (dataset["image"], stream["image"]):
        assert decode_pixels(read_images(column)) == expected
    selected = read_images(dataset.select([3, 0]))
    assert (selected.labels, decode_pixels(selected)) == (["red", "blue"], expected[::-3])


def test_stream_applies_its_map_to_decoded_images(hugging_face_dataset):
    stream = hugging_face_dataset.to_iterable_dataset()
    mapped = stream.map(
        lambda row: {"image": row["image"].resize((2, 2))}, features=stream.features
    )
    images = read_images(mapped)
    assert images.labels == NAMES
    assert {len(pixels) for pixels in decode_pixels(images)} == {2 * 2 * 3}


def test_hugging_face_splits_raise(datasets, hugging_face_dataset):
    with pytest.raises(ValueError, match="splits train, test"):
        read_images(datasets.DatasetDict(train=hugging_face_dataset, test=hugging_face_dataset))


def test_hugging_face_paths_may_point_into_zip_archive(datasets, directory, tmp_path):
    archive = shutil.make_archive(tmp_path / "archive", "zip", directory)
    columns = {"image": [f"zip://red/1.png::{archive}"]}
    dataset = datasets.Dataset.from_dict(columns, datasets.Features(image=datasets.Image()))
    for data in (dataset, dataset.to_iterable_dataset()):
        assert decode_pixels(read_images(data)) == decode_pixels(read_images(directory))[3:]
