"""Review through fastowl's own outputs: edit the table or move the files, then `teach`."""

from pathlib import Path

import pytest

import fastowl
from tests.cli.helpers import parse_csv, read_images_in, read_tree, write_csv
from tests.factories import write_class_directories
from tests.learners.cases import KNOWN_COLORS, NEW_COLORS


@pytest.fixture
def _mixed_directory(run_command):
    write_class_directories(Path("mixed"), [*KNOWN_COLORS, "yellow"], 6, seed=1)


@pytest.mark.usefixtures("_mixed_directory")
def test_teach_on_prediction_table_learns_only_edited_unknown_rows(run_command):
    Path("results").mkdir()
    run_command("predict a.owl mixed --false-alarms 0.001 --out results/all.csv")
    rows = parse_csv(Path("results/all.csv").read_text("utf-8"))
    assert list(rows[0]) == ["path", "label", "score", "unknown", "predicted"]
    yellow_rows = [row for row in rows if "yellow" in row["path"]]
    assert {row["unknown"] for row in yellow_rows} == {"True"}
    flagged_count = sum(row["unknown"] == "True" for row in rows)

    output = run_command("teach a.owl results/all.csv --save-as b.owl")
    assert f"left out {flagged_count} of 24 images" in output.err
    assert fastowl.load("b.owl").classes == KNOWN_COLORS
    assert fastowl.load("b.owl").predict("week/yellow").unknown.all()

    for row in yellow_rows:
        row["label"] = "yellow"
    write_csv("results/all.csv", rows)
    run_command("teach a.owl results/all.csv --in-place")
    assert set(fastowl.load("a.owl").predict("week/yellow").labels) == {"yellow"}


@pytest.mark.usefixtures("_mixed_directory")
@pytest.mark.parametrize("link_option", ["", "--link"])
def test_teach_on_sorted_directories_restores_labels_and_skips_unknown(run_command, link_option):
    names = ["../../up", "=cmd()", "Unknown"]
    run_command("rename a.owl --in-place red ../../up green =cmd() blue Unknown")
    originals = read_tree("mixed")
    for _ in range(2):
        output = run_command(
            f"predict a.owl mixed --false-alarms 0.001 --sort-into sorted {link_option}"
        )
    assert ",'=cmd()," in output.out
    assert "0 added, 0 moved" in output.err
    assert read_tree("mixed") == originals
    assert sorted(read_images_in("sorted").values()) == sorted(originals.values())
    assert Path("sorted/unknown/00.png").is_symlink() == bool(link_option)
    run_command("teach a.owl sorted --in-place")
    assert sorted(fastowl.load("a.owl").classes) == names


def test_discover_sorts_the_unknown_directory_in_place(run_command):
    run_command("predict a.owl week --sort-into sorted")
    output = run_command("discover a.owl sorted/unknown --in-place --sort-into sorted")
    rows = parse_csv(output.out)
    assert sorted(read_images_in("sorted").values()) == sorted(read_tree("week").values())
    assert {row["label"] for row in rows} == {"new-1", "new-2"}
    for row in rows:
        assert Path(row["path"]).is_file()
        expected_directory = "unknown" if row["unknown"] == "True" else row["label"]
        assert Path(row["path"]).parent.name == expected_directory


def test_outdated_output_cannot_undo_a_rename(run_command):
    run_command("discover a.owl week --in-place --sort-into sorted --out found.csv")
    run_command("rename a.owl new-1 wren --in-place")
    for data in ("sorted", "found.csv"):
        assert "removed: new-1;" in run_command(f"teach a.owl {data} --in-place", exit_code=1).err
    run_command("predict a.owl week --sort-into sorted")
    run_command("teach a.owl sorted --in-place")
    assert sorted(fastowl.load("a.owl").classes) == sorted([*KNOWN_COLORS, "new-2", "wren"])


def get_labels(run_command, data):
    """Return the distinct labels that `a.owl` predicts for `data`."""
    return {row["label"] for row in parse_csv(run_command("predict a.owl", data).out)}


def move_files(paths, directory):
    Path(directory).mkdir(exist_ok=True)
    for index, path in enumerate(list(paths)):
        path.rename(Path(directory, f"moved-{index}-{path.name}"))


def list_copies(original_directory):
    """Return the files under `sorted` that are copies of those in `original_directory`."""
    originals = set(read_tree(original_directory).values())
    return [Path("sorted", x) for x, data in read_images_in("sorted").items() if data in originals]


@pytest.mark.parametrize("link_option", ["", "--link"])
def test_moving_sorted_files_and_teaching_corrects_the_learner(run_command, link_option):
    write_class_directories(Path("test"), NEW_COLORS, 6, seed=2)
    sort_options = f"--sort-into sorted {link_option}"
    run_command(f"discover a.owl week --new-classes 1 --in-place {sort_options}")
    assert get_labels(run_command, "test") <= {*KNOWN_COLORS, "new-1"}
    sample_count = sum(fastowl.load("a.owl").sample_counts)

    for color in NEW_COLORS:
        move_files(list_copies(f"week/{color}"), f"sorted/{color}")
    expected_files = read_images_in("sorted")
    run_command(f"predict a.owl week {sort_options}")  # The learner still disagrees.
    assert read_images_in("sorted") == expected_files

    assert "added purple, yellow; removed new-1" in run_command("teach a.owl sorted --in-place").err
    for color in NEW_COLORS:
        assert get_labels(run_command, f"test/{color}") == {color}
    assert sum(fastowl.load("a.owl").sample_counts) == sample_count  # Relabeled, not added.


def test_moving_sorted_files_to_unknown_removes_their_samples(run_command):
    run_command("discover a.owl week --new-classes 2 --in-place --sort-into sorted")
    sample_count = sum(fastowl.load("a.owl").sample_counts)
    move_files(list_copies("week/yellow"), "sorted/unknown")
    assert "removed 12 images" in run_command("teach a.owl sorted --in-place").err
    owl = fastowl.load("a.owl")
    assert (len(owl.classes), sum(owl.sample_counts)) == (4, sample_count - 12)
    assert owl.predict("week/yellow").unknown.all()


def test_label_errors_are_listed_and_corrected_through_their_table(run_command):
    assert run_command("find-label-errors a.owl --format json").out.split() == ["[", "]"]
    assert run_command("find_label_errors a.owl").out.startswith("path,label,suggested_label,")
    write_class_directories(Path("more"), ["red"], 1, seed=1)
    Path("more/red").rename("more/blue")
    run_command("teach a.owl more --in-place")
    Path("results").mkdir()
    run_command("find-label-errors a.owl --out results/errors.csv")
    (row,) = parse_csv(Path("results/errors.csv").read_text("utf-8"))
    assert Path("results", row["path"]).samefile("more/blue/00.png")
    assert (row["label"], row["suggested_label"], row["session"]) == ("blue", "red", "1")
    write_csv("results/errors.csv", [row | {"label": "red"}])
    run_command("teach a.owl results/errors.csv --in-place")
    assert not parse_csv(run_command("find-label-errors a.owl").out)


@pytest.mark.usefixtures("_mixed_directory")
def test_select_samples_writes_and_sorts_only_the_selection(run_command):
    rows = parse_csv(run_command("select-samples a.owl mixed 3 --sort-into sorted").out)
    names = fastowl.read_images("mixed").names
    expected_paths = [names[index] for index in fastowl.load("a.owl").select_samples("mixed", 3)]
    assert [row["path"] for row in rows] == expected_paths
    assert any("yellow" in path for path in expected_paths)
    expected_contents = sorted(Path(path).read_bytes() for path in expected_paths)
    assert sorted(read_images_in("sorted").values()) == expected_contents
    assert "has a label already" in run_command("select-samples a.owl labeled 3", exit_code=1).err
