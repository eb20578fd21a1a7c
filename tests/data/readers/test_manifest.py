import csv
import io
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastowl.data.readers import read_images
from fastowl.data.text import escape_csv_cell
from tests.data.helpers import decode_pixels, read_labeled, write_images


@pytest.fixture
def write_manifest(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "list.CSV").write_bytes(text.encode(encoding))
        return tmp_path / "list.CSV"

    return write


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('path,label\nred/0.png,café\nred/1.png,"a, b"\n', "utf-8"),
        ('Path,Label,Note\r\nred/0.png,café,5"\r\nred/1.png,"a, b" ,x\r\n,,\r\n', "utf-8-sig"),
        ("sep=;\r\nFile name;Class\r\nred\\0.png;café\r\nred\\1.png;a, b\r\n", "utf-8"),
        ('"sep=^"\npath^label\nred/0.png^café\nred/1.png^a, b', "utf-8"),
        ("label\tpath\r\ncafé\tred/0.png\r\na, b\tred/1.png\r\n", "utf-16"),
        ('path, label\rred/0.png, café \rred/1.png, "a, b"', "utf-32"),
        ("Birds, 2026;\nFile;list.xlsx\n;\npath;label\nred/0.png;café\nred/1.png;a, b", "utf-8"),
        ('"My\nnote",path,label\n"x,\ny, z",red/0.png,café\n,red/1.png,"a, b"', "utf-8"),
        ("path|label\nred/0.png|cafe\u0301\npath|label\nred/1.png|a, b\n", "utf-8"),
    ],
)
def test_spreadsheet_variants_are_equivalent(tmp_path, write_manifest, text, encoding):
    images = read_images(write_manifest(text, encoding))
    assert images.labels == ["café", "a, b"]
    assert list(images.sources) == [tmp_path / "red/0.png", tmp_path / "red/1.png"]


@given(
    labels=st.lists(st.text("猫✓éż'=+-@\",;ab", min_size=1), min_size=1),
    delimiter=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_escaped_labels_round_trip(write_manifest, labels, delimiter, encoding):
    rows = [("a.png", escape_csv_cell(label)) for label in labels]
    assert not any(cell.startswith(tuple("=+-@")) for _, cell in rows)
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("path", "label"), *rows])
    assert read_images(write_manifest(text.getvalue(), encoding)).labels == labels


@pytest.mark.parametrize(
    ("label", "encoding"), [("café", "cp1252"), ("łoś", "cp1250"), ("猫", "shift_jis")]
)
def test_legacy_encoding_must_be_named(write_manifest, label, encoding):
    file = write_manifest(f"path,label\na.png,{label}\n", encoding)
    with pytest.raises(ValueError, match=r"line 2 .* not valid utf-8.*encoding="):
        read_images(file)
    assert read_images(file, encoding=encoding).labels == [label]
    with pytest.raises(ValueError, match="encoding must name a text codec"):
        read_images(file, encoding="latin-0-1")


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "needs a header row"),
        ("red/0.png,red\n", "needs a header row"),
        ("path,label\nred/0.png,a, b\n", "line 2 .* more cells"),
        ("Title\n\npath,label\n,red\n", "line 4 .* no path"),
        ("path,label\na.png,red\nb.png\n", "line 3 .* has none"),
        ("path,species\na.png,red\n", "label_column="),
        ("path,label,Label\na.png,red,blue\n", "more than one column named 'label'"),
        ('path,label\na.png,x\nb.png,"y\nc.png,z\n', "line 3 .* unclosed quote"),
        ('path,label\na.png,x\nb.png,"y', "line 3 .* unclosed quote"),
        ('path,label\na.png,"x\nb.png,"y"\n', "line 2 .* unclosed quote"),
        ('path,label,note\na.png,x,"big\nb.png,y,5"\n', "line 2 .* unclosed quote"),
        pytest.param(
            'path,label\na.png,"x\n' + "b.png,y\n" * 20_000, "line 2 .* unclosed", id="long"
        ),
        ("path,label,score,unknown\na.png,x,1,maybe\n", "line 2 .* true or false"),
    ],
)
def test_malformed_manifest_raises(write_manifest, text, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        read_labeled(write_manifest(text))


def test_named_columns_and_ids_without_extension(tmp_path, write_manifest):
    directory = write_images(tmp_path / "train", "007.jpg", "1.2.PNG", "0070.jpg")
    file = write_manifest("ID,breed,burst\n007,pug,x\n1.2,boxer,\n")
    options = {"path_column": "id", "label_column": "breed", "image_directory": directory}
    images = read_images(file, group_column="burst", **options)
    assert list(images.sources) == [directory / "007.jpg", directory / "1.2.PNG"]
    assert (images.labels, images.groups) == (["pug", "boxer"], ["x", None])
    with pytest.raises(ValueError, match="no column 'trip'"):
        read_images(file, group_column="trip", **options)
    write_images(directory, "007.png")
    with pytest.raises(ValueError, match=r"line 2 .*007\.jpg and .*007\.png"):
        read_images(file, **options)


def test_group_column_is_optional(write_manifest):
    assert read_images(write_manifest("path,Group\na.png,1\nb.png,1\n")).groups == ["1", "1"]
    assert read_images(write_manifest("path\na.png\n")).groups is None


def test_flagged_predictions_are_learned_only_if_relabeled(write_manifest):
    file = write_manifest(
        "path,label,score,unknown,predicted\n"
        "kept.png,wren,0.9,False,wren\n"
        "flagged.png,wren,0.5,TRUE,wren\n"
        "cleared.png,,0.5,True,wren\n"
        "relabeled.png,heron,0.5,True,wren\n"
        "confirmed.png,unknown,0.5,,unknown\n"
    )
    assert len(read_images(file)) == 5
    assert read_labeled(file, range(5))[1] == [0, 1, 2, 3, 4]
    with pytest.warns(UserWarning, match="left out 2 of 5"):
        images, labels = read_labeled(file)
    assert [path.stem for path in images.sources] == ["kept", "relabeled", "confirmed"]
    assert labels == ["wren", "heron", "unknown"]
    with pytest.raises(ValueError, match="all 1 images are flagged"):
        read_labeled(write_manifest("path,label,score,unknown\na.png,wren,0.5,True\n"))
    assert read_labeled(write_manifest("path,label,unknown\na.png,unknown,True\n"))[1] == [
        "unknown"
    ]


def test_prediction_paths_may_start_from_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(write_images(tmp_path, "new/a.png", "results/b.png"))
    Path("results/new.csv").write_text("path,label,score,unknown\nnew/a.png,wren,0.9,False\n")
    assert read_images("results/new.csv").names == [str(Path("new/a.png"))]


def test_data_frame_is_a_manifest(tmp_path):
    pd = pytest.importorskip("pandas")
    expected = read_images(write_images(tmp_path, "1.png", "2.png"))
    columns = {"id": [1, 2], "Label": [3.0, 4.0], "group": pd.array([pd.NA, 8], "Int64")}
    frame = pd.DataFrame(columns, index=[9, 5])
    images = read_images(frame, path_column="id", image_directory=tmp_path)
    assert (images.names, images.labels, images.groups) == (expected.names, [3, 4], [None, 8])
    frame["group"] = pd.to_datetime(["2026-05-01", None])
    assert read_images(frame, path_column="id").groups == ["2026-05-01 00:00:00", None]
    cells = [{"bytes": path.read_bytes(), "path": None} for path in expected.sources]
    frame = pd.DataFrame({"image": cells, "label": ["a", None]})
    assert decode_pixels(read_images(frame)) == decode_pixels(expected)
    with pytest.raises(ValueError, match="row 1 of the data frame has none"):
        read_labeled(frame)
