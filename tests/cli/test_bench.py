"""`fastowl bench` and `fastowl demo`, end to end."""

import json
import re

import numpy as np
import pytest

from fastowl import BaseCGCD, FineFMPL, Owl
from fastowl.cli import main
from fastowl.datasets.registry import DATASETS
from fastowl.evaluation.registry import PROTOCOLS
from tests.factories import COLORS, make_embeddings, write_class_directories


@pytest.fixture
def command(tiny_clip_directory, tmp_path):
    data_directory = write_class_directories(tmp_path / "data", COLORS, 20)
    options = "--protocol small --labelled 3 --sessions 2 --new 1 --per-class 8"
    return [
        *("bench", str(data_directory), "--backbone", str(tiny_clip_directory)),
        *("--out", str(tmp_path / "out"), "--set", "fitting.epochs=1", *options.split()),
    ]


def record_calls(monkeypatch, learner_class, method_name):
    """Return a list that receives the `data` argument and the result of each call."""
    calls, method = [], getattr(learner_class, method_name)

    def call_and_record(self, data, *arguments):
        result = method(self, data, *arguments)
        calls.append((data, result))
        return result

    monkeypatch.setattr(learner_class, method_name, call_and_record)
    return calls


def test_bench_estimates_runs_and_resumes(command, tmp_path, capsys, monkeypatch):
    discover_calls = record_calls(monkeypatch, BaseCGCD, "discover")
    assert main([*command, "--learners", "dmcl", "--dry-run"]) == 0
    assert "1 of 1 runs to do, in roughly" in capsys.readouterr().out
    assert not discover_calls

    assert main([*command, "--learners", "happy", "dmcl-oracle"]) == 0
    assert "ORACLE" in capsys.readouterr().out
    assert [type(data) for data, _ in discover_calls] == [list] * 4  # A list carries no labels.
    (result_path,) = (tmp_path / "out").glob("happy*.json")
    sessions = json.loads(result_path.read_text())["sessions"]
    assert [session["all"] for session in sessions] == [100] * 3
    assert (sessions[0]["labelled"], sessions[0]["novel"]) == (100, None)

    assert main([*command, "--learners", "happy", "--seeds", "0", "1"]) == 0
    assert re.search(r"(?s)1 of 2 runs to do.*mean All 100", capsys.readouterr().out)
    for change in (["--validate"], ["--set", "whiten=false"], ["--estimate-count"], ["--paper"]):
        assert main([*command, "--learners", "happy", "--dry-run", *change]) == 0
        assert "1 of 1 runs" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("invalid_arguments", "expected_message"),
    [
        ("--set colour=red", "'colour'"),
        ("--labelled 9", "needs 11 classes"),
        ("--set fusion=sum", "one of"),
        ("--learners finefmpl", "discover"),
        ("--shot-lists lists", "does not apply"),
        ("--scenarios", "--protocol does not apply to --scenarios"),
    ],
)
def test_invalid_arguments_exit_with_message(command, capsys, invalid_arguments, expected_message):
    assert main([*command, "--learners", "dmcl", *invalid_arguments.split()]) == 1
    assert expected_message in capsys.readouterr().err


@pytest.mark.parametrize("name", [name for name in PROTOCOLS if PROTOCOLS[name].dataset])
def test_missing_dataset_error_names_download_source(name, tmp_path, capsys):
    for directory in (tmp_path, tmp_path / "missing"):
        assert main(["bench", str(directory), "--protocol", name]) == 1
        assert DATASETS[PROTOCOLS[name].dataset].download_source in capsys.readouterr().err


def test_few_shot_seeds_share_one_base_fit(command, capsys, monkeypatch):
    fit_calls = record_calls(monkeypatch, FineFMPL, "fit")
    options = "--protocol small-few-shot --learners finefmpl owl --seeds 0 1"
    assert main([*command, *options.split()]) == 0
    assert re.search(r"(?s)finefmpl.*Base.*New.*average.*owl.*average 100", capsys.readouterr().out)
    assert len(fit_calls) == 1


@pytest.mark.parametrize(("options", "expected"), [([], 0), (["--set", "max_samples=50"], 50)])
def test_protocols_keep_no_samples_by_default(tmp_path, monkeypatch, options, expected):
    for seed, split_name in enumerate(("train", "test")):
        embeddings, labels = make_embeddings(range(14), 30, seed)
        np.savez(tmp_path / f"{split_name}.npz", embeddings=embeddings, labels=labels)
    store_sizes, fit = set(), Owl.fit
    monkeypatch.setattr(
        Owl, "fit", lambda owl, *x: store_sizes.add(owl.max_samples) or fit(owl, *x)
    )
    command = ["bench", str(tmp_path), "--protocol", "small", "--out", str(tmp_path / "out")]
    assert main([*command, *options]) == 0
    assert store_sizes == {expected}


def test_protocols_and_scenarios_run_on_embeddings(tmp_path, capsys):
    for seed, split_name in enumerate(("train", "test")):
        embeddings, labels = make_embeddings(range(14), 30, seed)
        np.savez(tmp_path / f"{split_name}.npz", embeddings=embeddings, labels=labels)
    options = ["--protocol", "small", "--estimate-count", "--out", str(tmp_path / "out")]
    assert main(["bench", str(tmp_path), *options]) == 0
    assert "mean All 100.0" in capsys.readouterr().out

    command = ["bench", str(tmp_path), "--out", str(tmp_path / "out"), "--scenarios"]
    assert main([*command, "few_labels", "--seeds", "3"]) == 0
    expected_pattern = r"(?s)few_labels, seed 3.*owl.*(knn|hdbscan).*oracle\W+100\.0"
    assert re.search(expected_pattern, capsys.readouterr().out)
    assert len(list((tmp_path / "out").glob("*-few_labels-seed3-*.json"))) == 3
    assert main([*command, "flood"]) == 1
    assert "trickle" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "run_count", "expected_pattern"),
    [
        ("cifar100 --new-images 8 --set projector_width=8", 14, r"(?s)Happy.*76\.0.*ORACLE.*67\.2"),
        ("cifar100-few-shot --new-images 2", 12, r"(?s)84\.2.*Zero-shot.*69\.1.*beta 2\.0"),
    ],
)
def test_tables_option_runs_every_table(command, capsys, options, run_count, expected_pattern):
    assert main([*command, "--tables", "--protocol", *options.split()]) == 0
    output = capsys.readouterr().out
    assert f"{run_count} of {run_count} runs to do" in output
    assert re.search(expected_pattern, output)


def test_demo_fits_six_digits_and_discovers_four(tiny_clip_directory, capsys, monkeypatch):
    discover_calls = record_calls(monkeypatch, Owl, "discover")
    assert main(["demo", "--backbone", str(tiny_clip_directory)]) == 0
    assert [len(discovery.new_classes) for _, discovery in discover_calls] == [2, 2]
    output = capsys.readouterr()
    assert "Embedding" in output.err
    rows = re.findall(r"(labelled|\d) +\W +(\d+) +\W +(\d+\.\d)", output.out)
    assert [row[:2] for row in rows] == [("labelled", "6"), ("1", "2"), ("2", "2")]
    # The backbone has random weights, so require only twice the accuracy of chance.
    for (*_, accuracy), class_count in zip(rows, (6, 8, 10), strict=True):
        assert float(accuracy) > 2 * 100 / class_count
