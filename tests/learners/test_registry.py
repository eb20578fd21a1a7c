"""Registration of third-party learners, by decorator and by entry point."""

from dataclasses import dataclass

import pytest
import torch

import fastowl
from fastowl.learners import registry


@dataclass(eq=False, kw_only=True)
class CustomOwl(fastowl.Owl):
    margin: int = 1


@pytest.fixture
def learner(monkeypatch):
    monkeypatch.setattr(registry, "_registered_classes", {})
    embeddings = torch.randn(20, 8, generator=torch.Generator().manual_seed(0))
    return CustomOwl(None, margin=3).fit(embeddings, ["a", "b"] * 10)


@pytest.mark.parametrize("mechanism", ["decorator", "entry_point"])
def test_registered_subclass_round_trips(learner, mechanism, tmp_path, monkeypatch):
    if mechanism == "decorator":
        fastowl.register_learner("custom")(CustomOwl)
    else:
        metadata_directory = tmp_path / "custom-1.0.dist-info"
        metadata_directory.mkdir()
        (metadata_directory / "METADATA").write_text("Name: custom\nVersion: 1.0\n")
        (metadata_directory / "entry_points.txt").write_text(
            f"[fastowl.learners]\ncustom = {__name__}:CustomOwl\n"
        )
        monkeypatch.syspath_prepend(tmp_path)
    learner.save(tmp_path / "model.owl")
    loaded = fastowl.load(tmp_path / "model.owl")
    assert (type(loaded), loaded.margin, loaded.classes) == (CustomOwl, 3, ["a", "b"])


def test_unregistered_subclass_is_neither_saved_nor_loaded(learner, tmp_path):
    path = tmp_path / "model.owl"
    with pytest.raises(ValueError, match="register_learner"):
        learner.save(path)
    fastowl.register_learner("custom")(CustomOwl)
    learner.save(path)
    registry._registered_classes.clear()
    with pytest.raises(ValueError, match="no learner 'custom'"):
        fastowl.load(path)


def test_invalid_registration_is_rejected():
    with pytest.raises(ValueError, match="already registered"):
        fastowl.register_learner("owl")(CustomOwl)
    with pytest.raises(TypeError, match="subclass"):
        fastowl.register_learner("custom")(dict)


def test_settings_without_a_dataclass_are_rejected():
    class UndecoratedOwl(fastowl.Owl):
        margin: int = 1

    with pytest.raises(TypeError, match=r"settings \['margin'\], so it needs @dataclass"):
        fastowl.register_learner("undecorated")(UndecoratedOwl)


def test_invalid_learner_file_is_rejected(tmp_path, monkeypatch):
    (tmp_path / "json.py").touch()
    for name, expected_message in (("absent.py", "existing .py"), ("json.py", "another module")):
        monkeypatch.setenv("FASTOWL_LEARNERS", str(tmp_path / name))
        with pytest.raises(ValueError, match=expected_message):
            registry.get_learner_names()
