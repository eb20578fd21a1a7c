"""Each dataset reader, on a small directory tree in the distributed layout."""

import pickle
from collections import Counter

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from fastowl.data.images import decode_image
from fastowl.datasets.registry import DATASETS, DatasetLayout, read_splits
from fastowl.datasets.splits import Splits
from fastowl.evaluation.registry import resolve_protocol
from tests.evaluation.factories import make_fake_image_set, make_few_shot_protocol

NAME_BY_WORDNET_ID = {
    "n03126707": "crane (n03126707)",
    "n01443537": "goldfish",
    "n02012849": "crane (n02012849)",
}
WORDNET_IDS = list(NAME_BY_WORDNET_ID)
CLASS_NAMES = list(NAME_BY_WORDNET_ID.values())
NAMES_IN_ID_ORDER = [NAME_BY_WORDNET_ID[wordnet_id] for wordnet_id in sorted(WORDNET_IDS)]


def write_image(path, target):
    """Write an image whose gray level encodes `target`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (8, 8), 100 * target).save(path, "JPEG")


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))


def assert_splits_match(splits, class_names, class_order, train_size, test_size):
    """Check the class order, the class sizes, and that each label matches its image's pixels."""
    assert splits.class_order == class_order
    for images, class_size in ((splits.train, train_size), (splits.test, test_size)):
        assert Counter(images.labels) == dict.fromkeys(class_names, class_size)
        targets = [
            round(decode_image(source).getpixel((0, 0))[0] / 100) for source in images.sources
        ]
        assert images.labels == [class_names[target] for target in targets]


def write_cifar(root):
    root.mkdir()
    names = {"fine_label_names": ["apple", "bear", "bed"], "coarse_label_names": ["big", "small"]}
    (root / "meta").write_bytes(pickle.dumps(names, 3))
    for split_name, targets in (("train", [2, 0, 1, 1, 0, 2]), ("test", [1, 2, 0])):
        pixels = np.full((len(targets), 3, 32, 32), 7, np.uint8)
        pixels[:, 0, 0] = 100 * np.array(targets)[:, None]  # The red channel's top row.
        record = {
            "fine_labels": targets,
            "coarse_labels": [int(target == 0) for target in targets],
            "data": pixels.reshape(len(targets), 3072),
        }
        (root / split_name).write_bytes(pickle.dumps(record, 3))


def test_cifar100_reads_from_root_or_parent(tmp_path):
    write_cifar(tmp_path / "cifar-100-python")
    for directory in (tmp_path, tmp_path / "cifar-100-python"):
        splits = read_splits(directory, "cifar100")
        assert_splits_match(splits, ["apple", "bear", "bed"], ["apple", "bear", "bed"], 2, 1)
    assert splits.train.coarse_labels == {"apple": "small", "bear": "big", "bed": "big"}
    assert decode_image(splits.train.sources[0]).getpixel((31, 0)) == (200, 7, 7)


def test_cifar100_pickle_executes_no_code(tmp_path):
    write_cifar(tmp_path / "data")
    (tmp_path / "data/meta").write_bytes(b"cos\nmkdir\n(V%b\ntR." % bytes(tmp_path / "executed"))
    with pytest.raises(ValueError, match=r"not a valid CIFAR-100 file.*os.mkdir"):
        read_splits(tmp_path / "data")
    assert not (tmp_path / "executed").exists()


def test_cub200_is_selected_by_name_and_keeps_class_order(tmp_path):
    root, names = tmp_path / "CUB_200_2011", ["Sooty_Albatross", "Bobolink", "Cardinal"]
    directories = [f"{class_id:03}.{name}" for class_id, name in enumerate(names, start=1)]
    rows = [(index + 1, index // 3, f"{directories[index // 3]}/{index}.jpg") for index in range(9)]
    for _, target, path in rows:
        write_image(root / "images" / path, target)
    write_lines(root / "classes.txt", (f"{key} {name}" for key, name in enumerate(directories, 1)))
    write_lines(root / "images.txt", (f"{key} {path}" for key, _, path in rows))
    write_lines(root / "image_class_labels.txt", (f"{key} {target + 1}" for key, target, _ in rows))
    write_lines(root / "train_test_split.txt", (f"{key} {int(key % 3 != 1)}" for key, _, _ in rows))
    write_cifar(tmp_path / "cifar-100-python")
    splits = read_splits(tmp_path, "cub200")
    assert_splits_match(splits, names, names, 2, 1)
    sessions = make_few_shot_protocol(base_class_count=1, session_count=2).split_sessions(*splits)
    assert [session.class_names for session in sessions] == [[name] for name in names]


@pytest.mark.parametrize("prefix_format", ["{:03}.", "{}_"])
def test_cub200_class_directories_are_ordered_by_id_and_renamed(tmp_path, prefix_format):
    names = ["Sooty_Albatross", "Bobolink", "Cardinal"]
    for target, (class_id, name) in enumerate(zip((2, 9, 10), names, strict=True)):
        for split_name in ("train", "test"):
            directory = tmp_path / split_name / (prefix_format.format(class_id) + name)
            write_image(directory / "0.jpg", target)
    splits = read_splits(tmp_path, "cub200")
    assert_splits_match(splits, names, names, 1, 1)
    assert splits.train.coarse_labels == dict.fromkeys(names, "bird")


def test_cub200_without_class_ids_warns(tmp_path):
    write_image(tmp_path / "train" / "Bobolink" / "0.jpg", 0)
    with pytest.warns(UserWarning, match="'Bobolink' has no CUB-200 class ID"):
        assert read_splits(tmp_path, "cub200").class_order is None


def test_tiny_imagenet_uses_val_as_test_split(tmp_path):
    root = tmp_path / "tiny-imagenet-200"
    write_lines(root / "wnids.txt", WORDNET_IDS)
    write_image(root / "test/images/test_0.JPEG", 0)
    annotations = []
    for target, wordnet_id in enumerate(WORDNET_IDS):
        write_lines(root / f"train/{wordnet_id}/{wordnet_id}_boxes.txt", ["boxes"])
        write_image(root / f"val/images/val_{target}.JPEG", target)
        annotations.append(f"val_{target}.JPEG\t{wordnet_id}\t0\t32\t44\t62")
        for index in range(2):
            write_image(root / f"train/{wordnet_id}/images/{wordnet_id}_{index}.JPEG", target)
    write_lines(root / "val/val_annotations.txt", annotations)
    assert_splits_match(read_splits(tmp_path), CLASS_NAMES, NAMES_IN_ID_ORDER, 2, 1)


def test_mini_imagenet_resolves_shot_list_paths(tmp_path):
    root = tmp_path / "miniimagenet"
    for split_name, image_ids in (("train", (1, 2)), ("test", (3,))):
        rows = [(f"{key}{image_id:08}.jpg", key) for key in WORDNET_IDS for image_id in image_ids]
        write_lines(root / f"split/{split_name}.csv", ["filename,label", *map(",".join, rows)])
        for file_name, wordnet_id in rows:
            write_image(root / "images" / file_name, WORDNET_IDS.index(wordnet_id))
    splits = read_splits(tmp_path, "mini-imagenet")
    assert_splits_match(splits, CLASS_NAMES, CLASS_NAMES, 2, 1)
    file_name = f"{WORDNET_IDS[2]}00000002.jpg"
    write_lines(tmp_path / "session_2.txt", [f"MINI-ImageNet/train/{WORDNET_IDS[2]}/{file_name}"])
    sessions = make_few_shot_protocol(shot_list_directory=tmp_path).split_sessions(*splits)
    assert sessions[1].train.sources == [root / "images" / file_name]


def test_imagenet100_labels_val_from_devkit(tmp_path):
    for target, wordnet_id in enumerate(WORDNET_IDS):
        write_image(tmp_path / f"train/{wordnet_id}/{wordnet_id}_1.JPEG", target)
        write_image(tmp_path / f"val/ILSVRC2012_val_{3 - target:08}.JPEG", target)
    with pytest.raises(FileNotFoundError, match="extract ILSVRC2012_devkit"):
        read_splits(tmp_path, "imagenet100")
    devkit_directory = tmp_path / "ILSVRC2012_devkit_t12/data"
    write_lines(devkit_directory / "ILSVRC2012_validation_ground_truth.txt", [3, 2, 1])
    dtype = [("ILSVRC2012_ID", object), ("WNID", object)]
    synsets = np.array(list(enumerate(WORDNET_IDS, 1)), dtype)[:, None]
    savemat(devkit_directory / "meta.mat", {"synsets": synsets})
    assert_splits_match(read_splits(tmp_path, "imagenet100"), CLASS_NAMES, NAMES_IN_ID_ORDER, 1, 1)


def test_custom_wordnet_directories_are_not_detected_as_imagenet(tmp_path):
    for split_name, class_size in (("train", 3), ("val", 2), ("test", 1)):
        for target, wordnet_id in enumerate(WORDNET_IDS):
            for index in range(class_size):
                write_image(tmp_path / f"{split_name}/{wordnet_id}/{index}.jpg", target)
    assert_splits_match(read_splits(tmp_path), WORDNET_IDS, None, 3, 1)


def test_imagenet100_selects_the_published_subset(tmp_path):
    for index in range(1000):
        for split_name in ("train", "val"):
            (tmp_path / f"{split_name}/n{index:08}").mkdir(parents=True)
    expected_indices = sorted(np.random.RandomState(0).permutation(1000)[:100])
    class_order = read_splits(tmp_path, "imagenet100").class_order
    assert class_order == [f"n{index:08}" for index in expected_indices]


def test_one_registry_entry_adds_a_dataset(tmp_path, monkeypatch):
    def read_flowers(root):
        class_order = [int(line) for line in (root / "classes.txt").read_text().split()]
        return Splits(make_fake_image_set("flower", 3, 10), None, class_order)

    layout = DatasetLayout(
        directory_name="flowers",
        marker_globs=("classes.txt",),
        reader=read_flowers,
        download_source="flowers.tar",
    )
    monkeypatch.setitem(DATASETS, "flowers", layout)
    write_lines(tmp_path / "flowers/classes.txt", [2, 0, 1])
    protocol, splits = resolve_protocol("any", read_splits(tmp_path))
    assert [session.class_names for session in protocol.split_sessions(*splits)] == [[2, 0], [1]]
