"""Backbone options on the command line."""

from pathlib import Path

import numpy as np
import pytest

import fastowl
from tests.backbones.test_library_models import write_timm_model
from tests.cli.helpers import parse_csv


@pytest.mark.parametrize("line", ["fit b.owl labeled", "teach b.owl labeled --create"])
def test_new_owl_keeps_the_whole_image(run_command, tiny_clip_directory, line):
    run_command(f"{line} --backbone", tiny_clip_directory)
    run_command("teach b.owl week --in-place --device cpu")
    assert fastowl.load("b.owl").loaded_backbone.transform.resize_mode == "squash"


def test_commands_run_on_a_resnet(run_command):
    Path("resnet").mkdir()
    backbone = fastowl.Backbone(write_timm_model(Path("resnet")))
    run_command("embed labeled e.npz --backbone resnet")
    expected = backbone.embed("labeled").cpu()
    np.testing.assert_allclose(np.load("e.npz")["embeddings"], expected, atol=1e-5)
    run_command("fit b.owl labeled --backbone resnet")
    rows = parse_csv(run_command("predict b.owl labeled").out)
    assert {row["label"] for row in rows} == set(fastowl.load("b.owl").classes)
    run_command("report b.owl labeled page.html")
    assert "Confusion matrix" in Path("page.html").read_text()
