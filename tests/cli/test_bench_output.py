"""Comparisons with `fastowl bench`: tables, CSV files, plots and third-party learners."""

import csv
import json
import sys

import numpy as np
import pytest
from PIL import Image

from fastowl.cli import main
from fastowl.evaluation.aggregation import ScoreRecord, SeedScores
from fastowl.learners import registry
from tests.factories import make_embeddings

LEARNER_SOURCE = """
import fastowl

@fastowl.register_learner("=[b]$x^$")
class Custom(fastowl.NCM):
    discover = None
"""
LEARNER_NAME = "=[b]$x^$"


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for seed, split_name in enumerate(("train", "test")):
        embeddings, labels = make_embeddings(range(20), 24, seed, noise_std=2)
        np.savez(f"data/{split_name}.npz", embeddings=embeddings, labels=labels)
    return ["bench", "data", "--seeds", "0", "1", "5"]


@pytest.fixture
def learner_file(tmp_path, monkeypatch):
    path = tmp_path / "custom_learner.py"
    path.write_text(LEARNER_SOURCE)
    monkeypatch.setattr(registry, "_registered_classes", {})
    monkeypatch.setenv("FASTOWL_LEARNERS", str(path))
    yield path
    sys.modules.pop(path.stem, None)


def read_rows(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


@pytest.mark.usefixtures("learner_file")
def test_table_csv_and_plot_agree_with_result_files(command, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    options = "--protocol small-few-shot --csv runs/scores.csv --plot plot.png --learners fecam"
    assert main([*command, *options.split(), LEARNER_NAME]) == 0
    paths = sorted(tmp_path.glob("runs/fecam-*.json"))
    accuracies = [[x["all"] for x in json.loads(path.read_text())["sessions"]] for path in paths]
    averages = np.mean(accuracies, 1)
    assert averages.std() > 0
    comparison = capsys.readouterr().out.partition("Method")[2]
    assert f"{averages.mean():.1f} ± {averages.std(ddof=1):.1f}" in comparison
    assert LEARNER_NAME in comparison

    rows = read_rows(tmp_path / "runs/scores.csv")
    assert {x["method"] for x in rows} == {"fecam on embeddings", f"'{LEARNER_NAME} on embeddings"}
    assert (rows[0]["metric"], rows[0]["session"]) == ("average", "")
    actual = [float(rows[0][key]) for key in ("mean", "std", "seed_0", "seed_1", "seed_5")]
    assert actual == pytest.approx([averages.mean(), averages.std(ddof=1), *averages], abs=1e-4)
    session_means = [float(row["mean"]) for row in rows if row["metric"] == "all"]
    assert session_means[:3] == pytest.approx(np.mean(accuracies, 0), abs=1e-4)
    with Image.open(tmp_path / "plot.png") as plot:
        assert plot.format == "PNG"


def test_plot_draws_means_and_standard_deviations():
    session_plot = pytest.importorskip("fastowl.reports.session_plot")
    records = [
        ScoreRecord("small", "_mine", session, metric, SeedScores((x - 2, x, x + 2)))
        for session, x in enumerate((90, 80))
        for metric in ("all", "novel")
    ]
    (axes,) = session_plot.draw_session_plot(records, "seed 0").axes
    assert axes.lines[0].get_xydata().tolist() == [[0, 90], [1, 80]]
    assert set(axes.collections[0].get_paths()[0].vertices[:, 1]) == {78, 82, 88, 92}
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["_mine"]


def test_edited_learner_runs_again(command, learner_file, capsys):
    command += ["--protocol", "small-few-shot", "--learners", LEARNER_NAME]
    for edit, pending_count in (("", 3), ("", 0), ("    unused = 1\n", 3)):
        learner_file.write_text(LEARNER_SOURCE + edit)
        assert main(command) == 0
        assert f"{pending_count} of 3 runs" in capsys.readouterr().out


@pytest.mark.usefixtures("learner_file")
def test_missing_capability_is_reported(command, tmp_path, capsys):
    command = ["bench", "data", "--learners", LEARNER_NAME]
    assert main([*command, "--protocol", "small"]) == 1
    assert "needs discover" in capsys.readouterr().err
    assert main([*command, "--csv", "a.csv", "--scenarios", "nothing_new", "repeated_teach"]) == 0
    assert capsys.readouterr().out.count("skipped for lack of discover") == 1
    rows = read_rows(tmp_path / "a.csv")
    assert {row["benchmark"] for row in rows if LEARNER_NAME in row["method"]} == {"repeated_teach"}
    assert {row["std"] for row in rows} == {""}


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--csv old.png --force", "name of an input format"),
        ("--csv data/train.npz --force", "part of data"),
        ("--plot data/new.png", "part of data"),
        ("--plot old.png", "--force"),
        ("--plot absent/a.png", "missing or read-only"),
        ("--plot a.txt", "one of .png"),
        ("--plot a.pdf --csv a.pdf", "already an input or an output"),
        ("--plot a.png --scenarios", "does not apply"),
    ],
)
def test_invalid_output_is_refused_before_any_run(
    command, tmp_path, capsys, options, expected_message
):
    pytest.importorskip("matplotlib")
    (tmp_path / "old.png").touch()
    assert main([*command, *options.split()]) == 1
    assert expected_message in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()
