"""Each command's results, errors and exit codes."""

import inspect
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fastowl
from fastowl.cli.options import READ_OPTIONS
from tests.cli.helpers import parse_csv, read_tree
from tests.factories import make_labeled_images, write_class_directories
from tests.learners.cases import KNOWN_COLORS


def test_commands_learn_edit_and_describe_a_model(run_command, tiny_clip_directory):
    Path("words.txt").write_text("one\ntwo\n")
    output = run_command(
        "discover a.owl week --in-place --vocabulary words.txt --clip", tiny_clip_directory
    )
    assert "found 2 new classes" in output.err
    assert "12 images, perhaps" in output.err
    rows = parse_csv(output.out)
    run_command(f"rename a.owl {rows[0]['label']} purple {rows[-1]['label']} yellow --in-place")
    run_command("teach a.owl --save-as b.owl", write_class_directories(Path("shots"), ["white"], 5))
    assert json.loads(run_command("evaluate b.owl week --format json").out) == [
        {"all": 100, "known": 100, "novel": None}
    ]
    run_command("predict b.owl week --out predictions.csv")
    assert run_command("evaluate b.owl predictions.csv").out.split()[1] == "100.0,100.0,"
    run_command("merge b.owl red blue --in-place")
    run_command("forget b.owl green --in-place")
    assert sorted(fastowl.load("b.owl").classes) == ["purple", "red", "white", "yellow"]
    assert "'white'" in run_command("info b.owl").out
    assert len(json.loads(run_command("info a.owl --format json").out)["classes"]) == 5
    run_command("report a.owl week page.html")
    assert "Confusion matrix" in Path("page.html").read_text()


def test_resize_mode_defaults_to_that_of_the_python_learner(run_command, tiny_clip_directory):
    expected_spec = fastowl.Owl(tiny_clip_directory).fit("labeled").backbone_spec
    assert fastowl.load("a.owl").backbone_spec == expected_spec
    run_command("fit b.owl labeled --resize-mode longest --backbone", tiny_clip_directory)
    assert fastowl.load("b.owl").loaded_backbone.transform.resize_mode == "longest"


def test_invalid_label_type_is_reported_without_traceback(run_command):
    np.savez("e.npz", embeddings=np.eye(2), labels=[0.5, 1.5])
    assert "strings or integers" in run_command("fit e.owl e.npz", exit_code=1).err


def test_int8_is_saved_until_disabled(run_command):
    for option, expected_dtype in (("--int8", "int8"), ("", "int8"), ("--no-int8", None)):
        run_command(f"teach a.owl week --in-place {option}")
        assert fastowl.load("a.owl").backbone_spec.dtype == expected_dtype


def test_embed_output_is_valid_data(run_command, tiny_clip, tiny_clip_directory):
    run_command("embed labeled e.npz --backbone", tiny_clip_directory)
    expected = tiny_clip.embed("labeled").cpu()
    np.testing.assert_allclose(np.load("e.npz")["embeddings"], expected, atol=1e-5)
    run_command("teach e.owl e.npz --create")
    rows = json.loads(run_command("predict e.owl e.npz --format json").out)
    assert [row["label"] for row in rows] == make_labeled_images(KNOWN_COLORS, 12)[1]
    for line, expected_message in (
        ("predict e.owl week", "e.owl takes embeddings"),
        ("predict a.owl e.npz", "a.owl takes images"),
        ("predict e.owl e.npz --sort-into sorted", "--sort-into needs images"),
        ("predict e.owl e.npz --label-column x", "--label-column needs images"),
        ("fit f.owl e.npz --learner dmcl", "DMCL needs images"),
    ):
        assert expected_message in run_command(line, exit_code=1).err


def test_every_reader_option_has_a_flag():
    parameter_names = set(inspect.signature(fastowl.read_images).parameters)
    assert set(READ_OPTIONS) == parameter_names - {"data", "labels", "groups"}


def test_reader_options_reach_the_reader(run_command, tiny_clip_directory):
    lines = ["id;breed;burst", "purple/broken;żuraw;0"]
    lines += [f"purple/{index:02};żuraw;{index}" for index in range(3)]
    lines += [f"yellow/{index:02};łoś;{index + 3}" for index in range(3)]
    Path("list.csv").write_bytes("\n".join(lines).encode("cp1250"))
    Path("week/purple/broken.png").write_bytes(b"truncated")
    data = (
        "list.csv --encoding cp1250 --path-column id --label-column breed --group-column burst "
        "--image-directory week"
    )
    error = run_command(f"teach a.owl {data} --in-place", exit_code=1).err
    assert "--skip-unreadable" in error
    output = run_command(f"teach a.owl {data} --in-place --skip-unreadable --quiet")
    assert output.err == f"skipped {Path('week/purple/broken.png')}: not an image file\n"
    rows = parse_csv(run_command(f"predict a.owl {data} --skip-unreadable").out)
    assert [row["label"] for row in rows] == ["żuraw"] * 3 + ["łoś"] * 3
    assert [row["group"] for row in rows] == list("012345")


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("fit a.owl week", "a.owl exists"),
        ("teach a.owl week --create", "a.owl exists"),
        ("teach a.owl week --save-as a.owl", "a.owl exists"),
        ("discover a.owl week --in-place --out nowhere/b.csv", "directory is missing"),
        ("discover a.owl week --in-place --new-classes 99", "new_classes is 99"),
        ("discover a.owl week --in-place --false-alarms 5", "--false-alarms must be"),
        ("discover a.owl week --in-place --sort-into week/sorted", "lies inside"),
        ("discover a.owl week --in-place --sort-into a.owl/sorted", "not a directory"),
        ("discover a.owl week --in-place --link", "--link needs --sort-into"),
        ("teach nowhere/a.owl week --in-place", "no file nowhere/a.owl"),
        ("fit b.owl nowhere", "nowhere does not exist"),
        ("fit b.owl week --backbone nothing", "unknown backbone"),
        ("fit b.owl week --backbone nothing --set colour=red", "setting 'colour'"),
        ("fit b.owl week --backbone nothing --set seed=abc", "seed must be an integer"),
        ("fit b.owl week --resize-mode stretch", "resize_mode must be"),
        ("fit b.owl week --encoding cp1252", "does not apply"),
        ("predict b.owl week", "no file b.owl"),
        ("predict week/purple/00.png week", "not a fastowl file"),
        ("predict a.owl week --device cuda:99", "cannot use the device"),
        ("predict a.owl week --false-alarms 5", r"in [0, 1)"),
        ("rename a.owl red --in-place", "pairs"),
        ("forget a.owl mauve --in-place", "no class named"),
        ("forget a.owl red green blue --in-place", "no class would remain"),
    ],
)
def test_invalid_command_prints_cause_and_changes_no_file(run_command, line, expected_message):
    expected_files = read_tree(".")
    assert expected_message in run_command(line, exit_code=1).err
    assert read_tree(".") == expected_files


def test_unsupported_command_names_the_learner(run_command, tiny_clip_directory):
    run_command(
        "fit f.owl labeled --learner finefmpl --set zero_shot=yes --backbone", tiny_clip_directory
    )
    for line in ("discover f.owl week --in-place", "merge f.owl red blue --in-place"):
        assert f"FineFMPL cannot {line.split()[0]}" in run_command(line, exit_code=1).err


def test_type_error_is_not_reported_as_invalid_input(run_command, monkeypatch):
    monkeypatch.setattr(fastowl.Owl, "predict", lambda: None)
    with pytest.raises(TypeError):
        run_command("predict a.owl week")


def test_update_requires_a_save_option(run_command):
    with pytest.raises(SystemExit, match="2"):
        run_command("discover a.owl week")


@pytest.mark.parametrize("arguments", [["--help"], ["bench", "--help"]])
def test_help_imports_no_slow_module(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "fastowl", *arguments]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "protocol" in process.stdout
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "fastowl.cli" in imported_modules
    assert not imported_modules & {"torch", "numpy", "PIL", "rich", "filelock"}


def test_torchrun_output_equals_single_process_output(run_command):
    launcher = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command = f"{launcher} -m fastowl discover a.owl week --save-as b.owl --no-cache"
    process = subprocess.run([sys.executable, *command.split()], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    expected_lines = run_command("discover a.owl week --save-as c.owl").out.splitlines()
    actual_lines = [line for line in process.stdout.splitlines() if "," in line]
    assert [x.split(",")[:2] for x in actual_lines] == [x.split(",")[:2] for x in expected_lines]
    assert fastowl.load("b.owl").classes == fastowl.load("c.owl").classes


def test_dry_run_writes_the_same_predictions_and_no_model(run_command):
    expected_files = read_tree(".")
    outputs = [
        run_command(f"discover a.owl week --dry-run {option}").out
        for option in ("", "--in-place", "--save-as b.owl")
    ]
    assert read_tree(".") == expected_files
    assert outputs == [run_command("discover a.owl week --in-place").out] * 3
    assert "new-2" in outputs[0]


def test_sorting_prints_class_counts_on_a_terminal(run_command, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert run_command("predict a.owl week --sort-into sorted").out.split() == ["24", "(unknown)"]
    assert (
        len(parse_csv(run_command("predict a.owl week --sort-into sorted --format csv").out)) == 24
    )


def test_top_k_adds_the_runners_up(run_command):
    expected = fastowl.load("a.owl").predict("week", top_k=3)
    json_rows = json.loads(run_command("predict a.owl week --top-k 9 --format json").out)
    assert [row["top_labels"] for row in json_rows] == expected.top_labels
    actual_scores = [row["top_scores"] for row in json_rows]
    np.testing.assert_allclose(actual_scores, expected.top_scores, atol=1e-4)
    csv_rows = parse_csv(run_command("predict a.owl week --top-k 2").out)
    assert list(csv_rows[0])[-3:] == ["predicted", "label_2", "score_2"]
    for csv_row, json_row in zip(csv_rows, json_rows, strict=True):
        assert [csv_row["label"], csv_row["label_2"]] == json_row["top_labels"][:2]
        assert float(csv_row["score_2"]) == json_row["top_scores"][1]


def test_evaluate_writes_auroc_and_per_class_accuracy(run_command):
    write_class_directories(Path("test"), ["red", "yellow"], 5, seed=1)
    output = run_command("evaluate a.owl test --format json")
    assert json.loads(output.out) == [{"all": 50, "known": 100, "novel": 0, "auroc": 100}]
    assert output.err == "least accurate classes: yellow 0%\n"
    assert parse_csv(run_command("evaluate a.owl test --per-class").out) == [
        {"class": "red", "accuracy": "100.0"},
        {"class": "yellow", "accuracy": "0.0"},
    ]


def test_split_ignore_and_remove_edit_the_model(run_command):
    run_command("merge a.owl red blue --in-place")
    assert "added new-1" in run_command("split a.owl red --in-place").err
    owl = fastowl.load("a.owl")
    labels = {color: set(owl.predict(f"labeled/{color}").labels) for color in ("red", "blue")}
    assert sorted(map(sorted, labels.values())) == [["new-1"], ["red"]]

    run_command("ignore a.owl green --in-place")
    assert fastowl.load("a.owl").predict("labeled/green").unknown.all()
    assert "12 ignored" in run_command("info a.owl").out

    output = run_command("remove a.owl labeled/blue --in-place")
    assert "removed 12 of the learner's 36 samples" in output.err
    info = json.loads(run_command("info a.owl --format json").out)
    assert {entry["name"] for entry in info["classes"]} == labels["red"]
    assert sum(info["samples"].values()) == 24


def test_remove_from_folded_statistics_names_the_flag(run_command, tiny_clip_directory):
    shutil.copy(Path(__file__).parents[1] / "saved/1/owl.owl", "old.owl")
    line = f"remove old.owl week --in-place --backbone {shlex.quote(str(tiny_clip_directory))}"
    assert "--missing-ok" in run_command(line, exit_code=1).err
    assert "removed 0 of" in run_command(line, "--missing-ok").err


def test_info_needs_no_backbone(run_command, tiny_clip_directory):
    shutil.copytree(tiny_clip_directory, "clip")
    run_command("fit b.owl labeled --backbone clip --set adapt=true")
    shutil.rmtree("clip")
    assert "samples: 36 labeled\n" in run_command("info b.owl").out
