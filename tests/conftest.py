import os
from importlib.util import find_spec
from pathlib import Path

# The hub reads its cache location on import, which must precede the fixture that moves the caches.
import huggingface_hub.constants
import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.factories import write_tiny_clip, write_tiny_timm

if not torch.cuda.is_available():
    # Triton reads this when a kernel is defined. The compilation tests unset it in a subprocess.
    os.environ.setdefault("TRITON_INTERPRET", "1")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # There is already one worker per core.

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _isolate_cache(tmp_path_factory, monkeypatch):
    cache_directory = tmp_path_factory.mktemp("cache")
    if find_spec("platformdirs"):  # The tests of the ops run without it.
        monkeypatch.setattr("platformdirs.user_cache_path", lambda name: cache_directory)
    # Subprocesses get the temporary cache too, but keep the downloaded models.
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_directory))
    monkeypatch.setenv("HF_HUB_CACHE", huggingface_hub.constants.HF_HUB_CACHE)


@pytest.fixture(scope="session")
def real_data_directory():
    if "FASTOWL_DATA" not in os.environ:
        pytest.skip("set FASTOWL_DATA to run the tests on real images and pretrained weights")
    return Path(os.environ["FASTOWL_DATA"])


@pytest.fixture(scope="session")
def tiny_clip_directory(tmp_path_factory):
    return write_tiny_clip(tmp_path_factory.mktemp("tiny-clip"))


@pytest.fixture(scope="session")
def make_tiny_timm_directory(tmp_path_factory):
    """A function that calls `write_tiny_timm` on a new directory."""
    return lambda **overrides: write_tiny_timm(tmp_path_factory.mktemp("tiny-timm"), **overrides)


@pytest.fixture(scope="session")
def tiny_clip(tiny_clip_directory):
    from fastowl import Backbone

    return Backbone(tiny_clip_directory)
