"""Each example's loss curve is the same with fastowl as with the code that it replaces."""

from importlib import import_module
from pathlib import Path

import pytest

EXAMPLE_PATHS = sorted((Path(__file__).parents[1] / "docs/examples").glob("*.py"))
REQUIRED_MODULES = {
    "simclr": ["lightly"],
    "clip": ["open_clip"],
    "simgcd": ["lightly", "pytorch_metric_learning"],
    "class_incremental": [],
}


@pytest.mark.parametrize("path", EXAMPLE_PATHS, ids=lambda path: path.stem)
def test_loss_curve_matches_reference(path):
    for module_name in REQUIRED_MODULES[path.stem]:
        pytest.importorskip(module_name)
    train_model = import_module(f"docs.examples.{path.stem}").train_model
    expected, actual = train_model(use_fastowl=False), train_model(use_fastowl=True)
    assert actual == pytest.approx(expected, rel=1e-3)
    assert actual[-1] < 0.95 * max(actual)
