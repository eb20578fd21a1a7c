"""The code in the docs, run on color images with a tiny CLIP in place of each built-in backbone."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

import fastowl
from fastowl.backbones.loading import load_pretrained
from fastowl.backbones.registry import PRETRAINED_CONFIGS
from fastowl.cli import main
from fastowl.learners import registry
from tests.factories import make_color_images, write_class_directories
from tests.learners.cases import KNOWN_COLORS, NEW_COLORS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
IMAGES_PER_CLASS = 12


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def run_python_blocks(page):
    """Execute the blocks of `page` in order, and return their shared namespace."""
    namespace = {}
    for block in read_code_blocks(page, "python"):
        exec(compile(block, page.name, "exec"), namespace)
    return namespace


@pytest.fixture
def _example_directory(tiny_clip_directory, tmp_path, monkeypatch):
    def load_tiny_clip(name, weights, *args):
        assert name in PRETRAINED_CONFIGS, f"{name} is not a built-in backbone"
        return load_pretrained(str(tiny_clip_directory))

    monkeypatch.setattr("fastowl.backbones.backbone.load_pretrained", load_tiny_clip)
    monkeypatch.setattr(registry, "_registered_classes", {})
    monkeypatch.chdir(tmp_path)
    colors_by_directory = {
        "labelled": KNOWN_COLORS,
        "week-1": NEW_COLORS,
        "five-of-each": ["white"],
        "test": KNOWN_COLORS,
        "today": KNOWN_COLORS + NEW_COLORS,
    }
    for seed, (directory, colors) in enumerate(colors_by_directory.items()):
        write_class_directories(Path("birds", directory), colors, IMAGES_PER_CLASS, seed)
    make_color_images("red", 1)[0].save("birds/wren.jpg")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_python_block_is_collected(page):
    opening_fences = re.findall(r"(?im)^[ \t>]*(?:```|~~~)+ *py", page.read_text("utf-8"))
    assert len(read_code_blocks(page, "python")) == len(opening_fences)


@pytest.mark.usefixtures("_example_directory")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if read_code_blocks(page, "python")], ids=lambda page: page.name
)
def test_python_blocks_run_and_write_their_files(page):
    run_python_blocks(page)
    code = "".join(read_code_blocks(page, "python"))
    for path in map(Path, re.findall(r'"([^"\s]+\.(?:owl|html|png))"', code)):
        assert path.stat().st_size > 0
        if path.suffix == ".owl":
            assert fastowl.load(path).classes


@pytest.mark.usefixtures("_example_directory")
def test_readme_example_learns_discovers_and_saves():
    namespace = run_python_blocks(ROOT / "README.md")
    learner, prediction = namespace["owl"], namespace["prediction"]
    new_classes = set(learner.classes) - {*KNOWN_COLORS, "white"}
    assert {*KNOWN_COLORS, "white", "wren"} <= set(learner.classes)
    assert len(new_classes) == len(NEW_COLORS)
    for path, label in zip(prediction.inputs, prediction.labels, strict=True):
        color = Path(path).parent.name
        assert label == color if color in KNOWN_COLORS else label in new_classes
    assert fastowl.load("birds.owl").predict("birds/today").labels == prediction.labels


@pytest.mark.usefixtures("_example_directory")
def test_backbone_examples_have_the_documented_results():
    namespace = run_python_blocks(ROOT / "docs/backbones.md")
    image_count = IMAGES_PER_CLASS * len(KNOWN_COLORS + NEW_COLORS)
    assert namespace["embeddings"].shape == (image_count, 32)
    assert namespace["significance"].shape == (image_count, 4, 4)
    torch.testing.assert_close(namespace["significance"].sum((1, 2)).cpu(), torch.ones(image_count))
    with Image.open("wren-heat.png") as heat_map:
        assert heat_map.width == 640


@pytest.mark.usefixtures("_example_directory")
@pytest.mark.parametrize("name", ["tutorial.md", "cli.md"])
def test_commands_succeed(name):
    lines = "".join(read_code_blocks(ROOT / "docs" / name, "sh")).splitlines()
    assert lines
    for line in lines:
        assert main(shlex.split(line)[1:]) == 0, line


@pytest.mark.usefixtures("_example_directory")
def test_example_method_learns_and_runs_from_the_command_line(monkeypatch):
    page = ROOT / "docs/methods.md"
    learner = run_python_blocks(page)["learner"]
    assert (learner.evaluate("birds/today").all, len(learner.classes)) == (100, 6)
    registry._registered_classes.clear()
    Path("lda.py").write_text(read_code_blocks(page, "python")[0])
    export, *commands = map(shlex.split, read_code_blocks(page, "sh")[0].splitlines())
    monkeypatch.setenv(*export[1].split("="))
    try:
        assert [main(command[1:]) for command in commands] == [0, 0]
        assert fastowl.load("birds.owl").shrinkage == 0.5
    finally:
        sys.modules.pop("lda", None)
    assert Path("accuracy.png").stat().st_size > 0


def test_api_reference_is_current():
    pytest.importorskip("griffe")
    from docs import generate_api

    page = generate_api.OUTPUT_PATH.read_text("utf-8")
    is_current = page == generate_api.render_page()
    assert is_current, "docs/api.md is stale; run `python -m docs.generate_api`"
    for module in (fastowl, fastowl.ops, fastowl.nn):
        names = [name for name in module.__all__ if callable(getattr(module, name))]
        assert [name for name in names if f"### `{name}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
