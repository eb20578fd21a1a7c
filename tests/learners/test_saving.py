"""`tests/saved` holds files that each format version's release wrote. Never regenerate them."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import fastowl
from fastowl import Backbone, Owl, Schedule
from fastowl.learners import model_file
from tests.factories import make_embeddings, make_labeled_images
from tests.learners.cases import KNOWN_COLORS, NEW_COLORS, add_new_classes

SAVED = Path(__file__).parents[1] / "saved"
SAVED_PREDICTIONS = json.loads((SAVED / "1/answers.json").read_text())


@pytest.fixture
def file(tmp_path):
    Owl(None).fit(*make_embeddings(range(3), 5)).rename({0: "é <0>"}).save(tmp_path / "a.owl")
    return tmp_path / "a.owl"


@pytest.mark.parametrize("name", [name for name in SAVED_PREDICTIONS if "invalid" not in name])
def test_format_1_file_predicts_saves_and_trains(
    name, tiny_clip_directory, make_tiny_timm_directory, tmp_path
):
    path = SAVED / f"1/{name}.owl"
    learner = fastowl.load(
        path, backbone=make_tiny_timm_directory() if "layer-scale" in name else tiny_clip_directory
    )
    labels = assert_saved_predictions(learner, name)
    learner.save(tmp_path / "copy.owl")
    copy = fastowl.load(tmp_path / "copy.owl", backbone=learner.backbone)
    assert assert_saved_predictions(copy, name) == labels
    expected, actual = model_file.read_model(path), model_file.read_model(tmp_path / "copy.owl")
    if "owl" in name:
        assert actual.record["settings"].pop("max_samples") == 100_000
        assert torch.equal(actual.tensors["folded.factors"], expected.tensors["memory.shapes"])
    else:
        torch.testing.assert_close(actual.tensors, expected.tensors, atol=0, rtol=0)
    if "finefmpl" in name:
        assert actual.record["settings"].pop("whitened_weight") == 0
    for record in (actual.record, expected.record):
        del record["backbone"]["name"]  # The path of the test's backbone.
    assert actual.record == expected.record
    assert add_new_classes(learner).classes[:3] == KNOWN_COLORS
    if "zero-shot" not in name:  # A random text encoder knows no colors.
        assert labels[:6] == make_labeled_images(KNOWN_COLORS, 2)[1]
        assert (
            learner.evaluate(*make_labeled_images(KNOWN_COLORS + NEW_COLORS, 3, seed=6)).all == 100
        )


@pytest.mark.parametrize("name", ["owl", "adapted-owl", "migrated-owl"])
def test_format_2_file_predicts_and_recognizes_its_samples(name, tiny_clip_directory):
    learner = fastowl.load(SAVED / f"2/{name}.owl", backbone=tiny_clip_directory)
    assert_saved_predictions(learner, name, version=2)
    sample_count = sum(learner.sample_counts)
    learner.remove(make_labeled_images(["red"], 2, seed=7)[0])
    assert sum(learner.sample_counts) == sample_count - 2
    assert (
        add_new_classes(learner)
        .evaluate(*make_labeled_images(KNOWN_COLORS + NEW_COLORS, 3, seed=6))
        .all
        == 100
    )


def test_format_2_file_keeps_every_kind_of_sample():
    learner = fastowl.load(SAVED / "2/embedding-owl.owl")
    expected = json.loads((SAVED / "2/answers.json").read_text())["embedding-owl"]
    prediction = learner.predict(make_embeddings([0, 3, 6, 7, 30], 1, seed=9)[0])
    assert (prediction.labels[:3], prediction.unknown[3:].all()) == ([0, 3, "new-1"], True)
    np.testing.assert_allclose(
        [prediction.scores, prediction.familiarity], expected["predictions"], atol=2e-3, rtol=2e-3
    )
    assert list(learner.sample_counts) == expected["sample_counts"]
    assert min(learner.sample_counts) > 0
    # The saved hashes of embeddings and groups still match.
    observation_counts = learner.state.model.moments.counts.tolist()
    learner.teach(*make_embeddings(range(4), 30))
    learner.teach(*make_embeddings([4], 1, seed=8), groups=["burst"])
    assert learner.state.model.moments.counts.tolist() == observation_counts


@pytest.mark.parametrize("name", ["ncm", "fecam", "ranpac"])
def test_format_2_baseline_file_predicts_and_trains(name):
    learner = fastowl.load(SAVED / f"2/{name}.owl")
    expected = json.loads((SAVED / "2/answers.json").read_text())[name]
    prediction = learner.predict(make_embeddings([0, 2, 30], 1, seed=9, feature_dim=16)[0])
    np.testing.assert_allclose(
        [prediction.scores, prediction.familiarity], expected, atol=2e-3, rtol=2e-3
    )
    learner.teach(*make_embeddings([0, 3], 8, feature_dim=16))
    assert learner.state.ood_detector.counts.tolist() == [8, 8, 8, 8]
    assert learner.evaluate(*make_embeddings(range(4), 3, seed=6, feature_dim=16)).all == 100


def assert_saved_predictions(learner, name, version=1):
    prediction = learner.predict(
        make_labeled_images(KNOWN_COLORS, 2, seed=5)[0] + make_labeled_images(NEW_COLORS, 1)[0]
    )
    actual = [prediction.scores, prediction.familiarity]
    expected = json.loads((SAVED / f"{version}/answers.json").read_text())[name]
    np.testing.assert_allclose(actual, expected, atol=2e-3, rtol=2e-3)
    return prediction.labels


def test_invalid_format_1_settings_are_migrated(make_tiny_timm_directory):
    name = "happy-invalid-settings"
    with pytest.warns(UserWarning, match="is invalid; using") as caught:
        learner = fastowl.load(SAVED / f"1/{name}.owl", backbone=make_tiny_timm_directory())
    assert len(caught) == 3
    assert learner.whiten is True  # It was saved as "no", and trained as true.
    assert (learner.false_alarms, learner.neighbours) == (0.05, 10)
    assert learner.discovery == Schedule(epochs=1, rate=0.03, block_rate=0.001)
    assert_saved_predictions(learner, name)
    assert (
        add_new_classes(learner)
        .evaluate(*make_labeled_images(KNOWN_COLORS + NEW_COLORS, 3, seed=6))
        .all
        == 100
    )


@pytest.mark.parametrize(
    ("corrupt", "expected_message"),
    [
        (lambda saved: saved.record["settings"].update(future=1), "future.*upgrade fastowl"),
        (lambda saved: saved.record.update(learner="future"), "no learner 'future'"),
        (
            lambda saved: saved.record["settings"].update(whiten=False),
            "whitening.centre' has shape",
        ),
        (lambda saved: saved.tensors.pop("radius"), "lacks the keys.*radius"),
    ],
)
def test_inconsistent_file_raises(corrupt, expected_message, tiny_clip, tmp_path):
    saved = model_file.read_model(SAVED / "1/happy.owl")
    corrupt(saved)
    model_file.write_model(tmp_path / "a.owl", saved)
    with pytest.raises(model_file.ModelFileError, match=expected_message):
        fastowl.load(tmp_path / "a.owl", backbone=tiny_clip)


def test_embedding_learner_round_trip(file):
    loaded = fastowl.load(file)
    assert loaded.classes == ["é <0>", 1, 2]
    assert loaded.teach(*make_embeddings([7], 5)).predict(
        make_embeddings([0, 7], 1, seed=1)[0]
    ).labels == ["é <0>", 7]


def test_other_weights_are_refused(make_tiny_timm_directory):
    with pytest.raises(ValueError, match="has different weights"):
        fastowl.load(SAVED / "1/owl.owl", backbone=Backbone(make_tiny_timm_directory())).predict(
            make_labeled_images(KNOWN_COLORS, 1)[0]
        )


def test_renaming_needs_no_backbone(tmp_path):
    fastowl.load(SAVED / "1/owl.owl").rename({"red": "rouge"}).save(tmp_path / "b.owl")
    before, after = (model_file.read_model(f) for f in (SAVED / "1/owl.owl", tmp_path / "b.owl"))
    assert before.record["backbone"] == after.record["backbone"]


def test_cached_images_need_no_backbone(tiny_clip, tmp_path, monkeypatch):
    images, labels = make_labeled_images(KNOWN_COLORS, 3)
    Owl(tiny_clip).fit(images, labels).save(tmp_path / "a.owl")
    monkeypatch.delattr(Backbone, "__init__")
    assert fastowl.load(tmp_path / "a.owl").predict(images).labels == labels


def test_unreadable_file_raises(file, monkeypatch):
    contents, owl = file.read_bytes(), fastowl.load(file)
    for content, expected_message in [
        *[(contents[:length], "truncated") for length in (0, 5, 200, len(contents) - 1)],
        (contents[:-1] + bytes([contents[-1] ^ 1]), "corrupt"),
        (b"\x80\x04cos\nsystem\n." * 9, "not a fastowl file"),
    ]:
        file.write_bytes(content)
        with pytest.raises(ValueError, match=expected_message):
            fastowl.load(file)
    save_file({"weight": torch.ones(2)}, file)
    with pytest.raises(ValueError, match="not a fastowl learner"):
        fastowl.load(file)
    with monkeypatch.context() as patch:
        patch.setattr(model_file, "VERSION", model_file.VERSION + 1)
        owl.save(file)
    with pytest.raises(ValueError, match=r"newer.*upgrade fastowl"):
        fastowl.load(file)


def test_full_disk_preserves_the_old_file(file, monkeypatch):
    def raise_disk_full(_):
        raise OSError("No space left on device")

    before = file.read_bytes()
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        fastowl.load(file).forget(1).save(file)
    assert file.read_bytes() == before
    assert list(file.parent.iterdir()) == [file]


@pytest.mark.skipif(os.name != "posix", reason="needs signals and permissions")
def test_kill_preserves_the_old_file_and_save_preserves_permissions(file):
    before = file.read_bytes()
    code = (
        "import os, sys, fastowl; os.fsync = lambda _: os.kill(os.getpid(), 9);"
        "fastowl.load(sys.argv[1]).forget(1).save(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", code, file]).returncode == -signal.SIGKILL
    assert file.read_bytes() == before
    file.chmod(0o600)
    fastowl.load(file).save(file)
    assert file.stat().st_mode & 0o777 == 0o600
