import io
import json
import shutil
import tempfile
import zipfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastowl import read_images
from fastowl.reports.export import export_images
from tests.cli.helpers import read_images_in, read_tree
from tests.factories import make_color_images, write_class_directories


@pytest.fixture
def images(tmp_path, monkeypatch):
    """Four images, of which two are named 00.png and two 01.png."""
    monkeypatch.chdir(tmp_path)
    Path("sorted").mkdir()
    return read_images(write_class_directories(Path("data"), ["blue", "red"], 2))


def export_labels(images, labels, directory="sorted", **options):
    return export_images(Path(directory), images, list(labels), **options)


def find_directories(images, root="sorted"):
    """Return, for each image, the concatenated names of the directories that hold it."""
    files = read_images_in(root).items()
    return [
        "".join(sorted(path.split("/")[0] for path, data in files if data == source.read_bytes()))
        for source in images.sources
    ]


@pytest.mark.parametrize("link", [False, True])
def test_second_export_moves_stale_copies(images, link):
    export_labels(images, ["a", "a", "b", None], link=link)
    result = export_labels(images, "ccca", link=link)
    assert find_directories(images) == list("ccca")
    assert (result.added_count, result.moved_count) == (0, 4)
    assert {path.name for path in Path("sorted").iterdir()} == {".fastowl-sorted.json", "a", "c"}


def test_export_keeps_other_images_and_foreign_files(images):
    export_labels(images.select([0, 1]), "aa")
    Path("sorted/b").mkdir()
    Path("sorted/b/00.png").write_bytes(b"foreign")
    export_labels(images.select([0, 2]), "bb")
    assert find_directories(images) == ["b", "a", "b", ""]
    assert Path("sorted/b/00.png").read_bytes() == b"foreign"


@pytest.mark.parametrize("link", [False, True])
@pytest.mark.parametrize("new_path", ["b/00.png", "b/renamed.png", "b/nested/00.png", "a/x.png"])
def test_user_move_survives_later_exports(images, link, new_path):
    export_labels(images, "aacc", link=link)
    Path("sorted", new_path).parent.mkdir(parents=True, exist_ok=True)
    Path("sorted/a/00.png").rename(Path("sorted", new_path))
    for labels in ("aacc", "bbbb", "dddd"):
        assert export_labels(images, labels, link=link).user_managed_count == 1
        assert find_directories(images) == [new_path[0], *labels[1:]]


def test_swapped_files_of_one_name_stay_swapped(images):
    export_labels(images, "aabb")
    for old_path, new_path in (("a/00.png", "x"), ("b/00.png", "a/00.png"), ("x", "b/00.png")):
        Path("sorted", old_path).rename(Path("sorted", new_path))
    export_labels(images, "cccc")
    assert find_directories(images) == list("bcac")


@pytest.mark.parametrize("edited_path", ["a/00.png", "b/00.png"])
def test_edited_copy_is_neither_moved_nor_duplicated(images, edited_path):
    export_labels(images, "abcc")
    Path("sorted/a/00.png").rename(Path("sorted", edited_path)).write_bytes(b"rotated")
    for _ in range(2):
        export_labels(images, "dddd")
        assert find_directories(images) == ["", "d", "d", "d"]
        assert Path("sorted", edited_path).read_bytes() == b"rotated"


def test_deleted_copies_are_restored_beside_the_originals(images):
    export_labels(images, "aabb", ".")
    shutil.rmtree("a")
    assert export_labels(images, "aabb", ".").added_count == 2
    assert find_directories(images, ".") == ["adata", "adata", "bdata", "bdata"]


def test_copied_tree_is_still_managed(images):
    export_labels(images, "aabb")
    shutil.copytree("sorted", "copy")
    export_labels(images, "cccc", "copy")
    assert find_directories(images, "copy") == list("cccc")


def test_identical_file_of_the_user_is_never_moved(images):
    shutil.copytree("data/blue", "sorted/a")
    for labels in ("aabb", "cccc"):
        export_labels(images, labels)
        assert find_directories(images) == ["a", "a", *labels[2:]]


def test_export_without_link_turns_links_into_copies(images):
    export_labels(images, "aabb", link=True)
    export_labels(images, "abbb")
    expected = sorted(read_tree("data").values())
    shutil.rmtree("data")
    assert sorted(read_images_in("sorted").values()) == expected


def test_interrupted_export_stays_managed(images):
    Path("data/red/01.png").rename("elsewhere")
    with pytest.raises(FileNotFoundError):
        export_labels(images, "aaaa")
    Path("elsewhere").rename("data/red/01.png")
    export_labels(images, "bbbb")
    assert find_directories(images) == list("bbbb")


def test_embedded_images_keep_their_encoded_bytes(images):
    buffer = io.BytesIO()
    make_color_images("green", 1)[0].save(buffer, "jpeg")
    with zipfile.ZipFile("data.zip", "w") as archive:
        archive.writestr("x/bird.jpg", buffer.getvalue())
    export_labels(read_images("data.zip"), "a")
    export_labels(read_images([{"bytes": buffer.getvalue()}]), "b")
    assert read_images_in("sorted") == dict.fromkeys(["a/bird.jpg", "b/0.jpeg"], buffer.getvalue())


@pytest.mark.parametrize("content", ["{", '{"classes": {"../up": "a"}}', '{"files": [1]}'])
def test_corrupt_record_is_refused(images, content):
    Path("sorted/.fastowl-sorted.json").write_text(content)
    with pytest.raises(ValueError, match="corrupt"):
        export_labels(images, "aaaa")


def test_record_cannot_move_files_outside_the_directory(images):
    export_labels(images, "aabb")
    record_path = Path("sorted/.fastowl-sorted.json")
    record = json.loads(record_path.read_text())
    record["files"][0]["path"] = "../data/blue/00.png"
    record_path.write_text(json.dumps(record))
    with pytest.raises(ValueError, match="corrupt"):
        export_labels(images, "cccc")


UNSAFE_LABELS = ["unknown", "Unknown", "a/b", "..", "", "CON", "@eaDir", "é" * 200, "3", 3, None]
LABELS = st.sampled_from(UNSAFE_LABELS) | st.text(max_size=4)


@given(st.lists(st.lists(LABELS, min_size=4, max_size=4), min_size=1, max_size=3))
def test_reader_recovers_the_labels_of_the_last_export(images, label_lists):
    with tempfile.TemporaryDirectory() as directory:
        for labels in label_lists:
            export_labels(images, labels, directory)
        exported = read_images(directory)
        exported_labels = exported.labels or exported.partial_labels
        actual = dict(zip(map(Path.read_bytes, exported.sources), exported_labels, strict=True))
        assert len(exported) == len(images)
        assert [actual[source.read_bytes()] for source in images.sources] == label_lists[-1]
