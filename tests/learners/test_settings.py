"""Validation of settings, and changes to them after `fit`."""

import math
import subprocess
import sys
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch

import fastowl
from fastowl import DMCL, Backbone, EmbeddingCache, FineFMPL, Happy, Owl, Schedule
from tests.factories import make_embeddings, make_labeled_images
from tests.learners.cases import KNOWN_COLORS, LEARNER_CLASSES, LEARNER_FACTORIES, add_new_classes


@pytest.mark.parametrize("learner_class", LEARNER_CLASSES)
def test_every_setting_rejects_a_wrong_type_before_any_work(learner_class):
    learner_class.create_paper_preset("cub200").validate_settings()
    for name in [*learner_class().settings, "cache", "store", "progress"]:
        for value in ("no", [], math.nan):
            with pytest.raises(ValueError, match=f"^{name} must be"):
                learner_class("missing-backbone", **{name: value}).fit("missing-directory")


@pytest.mark.parametrize(
    ("learner_class", "name", "value"),
    [
        (Owl, "false_alarms", 1),
        (Owl, "false_alarms", -0.1),
        (Owl, "seed", 1.5),
        (Owl, "seed", True),
        (Owl, "seed", 2**64),
        (Owl, "adapt", 1),
        (Owl, "backbone", 3),
        (Happy, "backbone", None),
        (Happy, "whiten", 0),
        (Happy, "views", 0),
        (Happy, "neighbours", -1),
        (Happy, "projector_width", 0),
        (Happy, "replay_weight", math.inf),
        (Happy, "teacher_temperature", (0.05, 0)),
        (Happy, "teacher_temperature", 0.05),
        (DMCL, "entropy_weight", -1),
        (FineFMPL, "views", "fresh"),
        (FineFMPL, "alpha", -1),
        (FineFMPL, "probe_images", -1),
    ],
)
def test_out_of_range_setting_is_rejected(learner_class, name, value):
    with pytest.raises(ValueError, match=f"^{name} must be") as error:
        learner_class(**{name: value}).validate_settings()
    assert str(error.value).endswith(f"got {value!r}")


def test_schedule_validates_every_field():
    for name in asdict(Happy.fitting):
        for value in ("no", -1, None):
            with pytest.raises(ValueError, match=f"^{name} must be"):
                replace(Happy.fitting, **{name: value})


def test_probe_depth_is_checked_against_the_backbone(tiny_clip):
    with pytest.raises(ValueError, match=r"probe_depth must be in \[-3, 3\), got 3"):
        FineFMPL(tiny_clip, probe_depth=3).fit(*make_labeled_images(KNOWN_COLORS, 1))


def test_numpy_scalars_are_valid_and_can_be_saved(tiny_clip, tmp_path):
    settings = {
        "seed": np.int64(2),
        "whiten": np.False_,
        "teacher_temperature": (np.float32(0.5), 0.25),
        "discovery": Schedule(np.int64(1), np.float32(0.03125), np.float64(0)),
    }
    learner = LEARNER_FACTORIES["happy"](tiny_clip, **settings).fit(
        *make_labeled_images(KNOWN_COLORS, 4)
    )
    add_new_classes(learner).save(tmp_path / "model.owl")
    assert fastowl.load(tmp_path / "model.owl").settings == learner.settings


def test_invalid_assignment_is_neither_used_nor_saved(tmp_path):
    embeddings, labels = make_embeddings(range(3), 5)
    owl = Owl(None).fit(embeddings, labels)
    owl.false_alarms = 5
    for call in (
        lambda: owl.save(tmp_path / "model.owl"),
        lambda: owl.predict(embeddings),
        lambda: owl.discover(embeddings),
        lambda: owl.teach(embeddings, labels),
    ):
        with pytest.raises(ValueError, match="false_alarms must be"):
            call()
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [("happy", "whiten", False), ("dmcl", "fusion", "average"), ("finefmpl", "probe_depth", 1)],
)
def test_architecture_change_requires_fit(tiny_clip, tmp_path, name, setting, value):
    learner = LEARNER_FACTORIES[name](tiny_clip).fit(*make_labeled_images(KNOWN_COLORS, 2))
    setattr(learner, setting, value)
    with pytest.raises(ValueError, match=f"{setting} is .* call fit again"):
        learner.save(tmp_path / "model.owl")
    learner.fit(*make_labeled_images(KNOWN_COLORS, 2)).save(tmp_path / "model.owl")
    assert fastowl.load(tmp_path / "model.owl").settings[setting] == value


def test_other_backbone_is_refused_until_fit(
    tiny_clip_directory, make_tiny_timm_directory, tmp_path
):
    (images, labels), other_directory = (
        make_labeled_images(KNOWN_COLORS, 4),
        make_tiny_timm_directory(),
    )
    owl = Owl(tiny_clip_directory).fit(images, labels)
    expected = owl.predict(images).scores
    owl.backbone = other_directory
    with pytest.raises(ValueError, match="no images"):
        owl.fit([])  # A failed fit must not bind the old state to the new backbone.
    for call in (owl.predict, owl.discover, lambda _: owl.save(tmp_path / "model.owl")):
        with pytest.raises(ValueError, match="has different weights"):
            call(images)
    owl.backbone = None
    with pytest.raises(ValueError, match="fitted on images"):
        owl.predict(make_embeddings([0], 1, feature_dim=48)[0])
    owl.backbone = tiny_clip_directory
    np.testing.assert_array_equal(owl.predict(images).scores, expected)

    owl.backbone = other_directory
    owl.fit(images, labels).save(tmp_path / "model.owl")
    expected = Owl(other_directory).fit(images, labels).predict(images).scores
    for learner in (owl, fastowl.load(tmp_path / "model.owl")):
        np.testing.assert_array_equal(learner.predict(images).scores, expected)


@pytest.mark.parametrize("name", LEARNER_FACTORIES)
def test_backbone_with_the_same_weights_takes_effect(tiny_clip_directory, name):
    first, second = (Backbone(tiny_clip_directory, dtype=torch.float32) for _ in range(2))
    images, labels = make_labeled_images(KNOWN_COLORS, 4)
    learner = LEARNER_FACTORIES[name](first, cache=EmbeddingCache(0)).fit(images, labels)
    expected = learner.predict(images).scores
    learner.backbone = second
    vars(first.trunk).clear()  # Any further use of the first backbone fails.
    np.testing.assert_array_equal(learner.predict(images).scores, expected)


def test_registry_does_not_import_torch():
    code = "import sys, fastowl.learners.registry; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
