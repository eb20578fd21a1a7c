import json
import shutil
import zipfile

import pytest

from fastowl.data.readers import archive, read_images
from fastowl.data.readers.directory import SORT_RECORD_NAME
from tests.data.helpers import decode_pixels, read_labeled, write_images


def test_first_level_names_the_class(tmp_path):
    write_images(tmp_path, "blue/0.png", "red/été 1/A.PNG", "red/1.png", ".thumbnails/x/0.png")
    (tmp_path / "annotations").mkdir()
    for name in (".DS_Store", "red/Thumbs.db", "red/._1.png", "notes.txt", "annotations/0.xml"):
        (tmp_path / name).write_text("x")
    (tmp_path / "blue/loop").symlink_to(tmp_path)
    assert read_labeled(str(tmp_path))[1] == ["blue", "red", "red"]


def test_working_directory_is_readable(tmp_path, monkeypatch):
    monkeypatch.chdir(write_images(tmp_path, "red/0.png", "red/1.png"))
    assert read_images(".").labels == ["red", "red"]


def test_class_names_are_unicode_normalized(tmp_path):
    write_images(tmp_path, "cafe\u0301/a.png", "鳥 1/a.png")
    assert read_images(tmp_path).labels == ["caf\u00e9", "鳥 1"]


def test_image_in_root_leaves_directory_unlabeled(tmp_path):
    assert len(read_images(write_images(tmp_path, "red/0.png", "root.png"))) == 2
    with pytest.raises(ValueError, match=r"not every image has a label: .*root\.png"):
        read_labeled(tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        *("#recycle", "#snapshot", "@eaDir", "@Recycle", "@Recently-Snapshot", "$RECYCLE.BIN"),
        *("RECYCLER", "System Volume Information", "__MACOSX", "lost+found", ".Trash-1000"),
    ],
)
def test_system_directories_are_ignored(tmp_path, name):
    classes = ["#1", "recycled", "trash"]
    write_images(tmp_path, *(f"{x}/0.png" for x in (*classes, name, f"trash/{name}/0.png")))
    assert read_images(tmp_path).labels == classes


@pytest.mark.parametrize(
    "directories",
    [
        ["train/a", "test/a"],
        ["Training/a", "Validation/a", "extra"],
        ["seg_train/a", "seg_test/a", "seg_pred"],
        ["train2017", "val2017"],
        ["training_set/a", "training_set/b"],
    ],
)
def test_splits_are_not_classes(tmp_path, directories):
    write_images(tmp_path, *(f"{name}/0.png" for name in directories))
    assert len(read_images(tmp_path)) == len(directories)
    with pytest.raises(ValueError, match=f"splits {directories[0].split('/')[0]}"):
        read_labeled(tmp_path)


@pytest.mark.parametrize(
    "directories",
    [["train"], ["car", "train/2026"], ["invalid", "valid"], ["freight train", "test tube"]],
)
def test_class_may_be_named_like_a_split(tmp_path, directories):
    write_images(tmp_path, *(f"{name}/0.png" for name in directories))
    assert read_images(tmp_path).labels == [name.split("/")[0] for name in directories]


@pytest.mark.parametrize("name", ["0.CR2", "2026/0.nef", "0.jxl", "0.mp4", "0.pdf", "no-extension"])
def test_class_without_supported_images_is_reported(tmp_path, name):
    write_images(tmp_path, "crow/0.png", f"heron/{name}")
    with pytest.warns(UserWarning, match="heron"), pytest.raises(ValueError, match=": heron;"):
        read_labeled(tmp_path)
    images = read_images(tmp_path, skip_unreadable=True)
    assert images.labels == ["crow"]
    assert images.skipped == ((str(tmp_path / "heron" / name), "unsupported format"),)


def test_only_raw_files_without_a_jpeg_pair_are_reported(tmp_path):
    write_images(tmp_path, "crow/0.JPG", "crow/0.CR2", "crow/1.CR2", "crow/2.mov")
    with pytest.warns(UserWarning, match=r"1\.CR2 \(unsupported format\)$"):
        assert read_images(tmp_path).labels == ["crow"]


def test_sorted_directory_restores_labels_and_drops_flagged_images(tmp_path):
    write_images(tmp_path, "3/0.png", "a%2Fb/1.png", "unknown/2.png", "unknown/3.png")
    assert read_images(tmp_path).labels == ["3", "a%2Fb", "unknown", "unknown"]
    record = {"classes": {"3": 3, "a%2Fb": "a/b", "unknown": None}}
    (tmp_path / SORT_RECORD_NAME).write_text(json.dumps(record))
    (tmp_path / "unknown/3.png").rename(tmp_path / "3/3.png")
    assert len(read_images(tmp_path)) == 4
    with pytest.warns(UserWarning, match="left out 1 of 4"):
        images, labels = read_labeled(tmp_path)
    assert labels == [3, 3, "a/b"]
    assert [path.name for path in images.sources] == ["0.png", "3.png", "1.png"]
    (tmp_path / "unknown").rename(tmp_path / "heron")
    assert read_labeled(tmp_path)[1] == [3, 3, "a/b", "heron"]


def test_inapplicable_option_raises(tmp_path):
    with pytest.raises(ValueError, match="label_column='breed' does not apply to a directory"):
        read_images(write_images(tmp_path, "a/0.png"), label_column="breed")


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_zip_archive_equals_its_directory(tmp_path, is_wrapped):
    root = write_images(tmp_path / "pets", "猫/0.png", "dog/b/1.png", "__MACOSX/dog/1.png")
    arguments = (tmp_path, "pets") if is_wrapped else (root,)
    actual = read_images(shutil.make_archive(tmp_path / "archive", "zip", *arguments))
    assert actual.labels == ["dog", "猫"]
    assert decode_pixels(actual) == decode_pixels(read_images(root))


def test_invalid_zip_archive_raises(tmp_path, monkeypatch):
    (tmp_path / "corrupt.zip").write_text("corrupt")
    with pytest.raises(ValueError, match="as a zip archive"):
        read_images(tmp_path / "corrupt.zip")
    with zipfile.ZipFile(tmp_path / "large.zip", "w") as zip_file:
        zip_file.writestr("a.png", bytes(101))
    monkeypatch.setattr(archive, "MAX_MEMBER_BYTES", 100)
    with pytest.raises(ValueError, match="more than 100 bytes"):
        decode_pixels(read_images(tmp_path / "large.zip"))
