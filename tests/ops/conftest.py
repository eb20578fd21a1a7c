import sys
from functools import partial
from importlib import import_module
from typing import NamedTuple

import numpy as np
import pytest
import torch

from fastowl_kernels import buffers, has_onednn
from fastowl_kernels.common import MIN_UNSHIFTED_TEMPERATURE
from tests.kernels.interpreter import use_interpreter
from tests.ops.cases import CONTRASTIVE_CASES


class BackendConfig(NamedTuple):
    name: str
    device: str
    dtypes: tuple


HALF_DTYPES = (torch.float16, torch.bfloat16)
BACKENDS = [
    BackendConfig("torch_backend", "cpu", (torch.float32, torch.float64, *HALF_DTYPES)),
    BackendConfig("torch_backend_tiled", "cpu", (torch.float32, torch.float64, torch.bfloat16)),
    BackendConfig("interpreter", "cpu", (torch.float32, *HALF_DTYPES)),
    BackendConfig("gpu", "cuda", (torch.float32, *HALF_DTYPES)),
]
# The contrastive losses' paths for large inputs, in Triton. They are tested on those losses alone.
LARGE_INPUT_BACKENDS = [
    config._replace(name=f"{config.name}_{path}")
    for config in BACKENDS[2:]
    for path in ("stored", "linear_memory")
]
TRITON = "fastowl_kernels.triton_backend"
SIMILARITY = f"{TRITON}.similarity"

# Constants by backend and module. Small limits send small inputs through the large-input paths.
CONSTANT_OVERRIDES = {
    # Between them, the two PyTorch configurations cover both matmul libraries on any CPU.
    "torch_backend": {
        "fastowl_kernels.matmul": {"is_onednn_faster": lambda: False},
        "fastowl_kernels.torch_backend.rollout": {"is_onednn_faster": lambda: False},
    },
    "torch_backend_tiled": {
        "fastowl.ops.chunked_cosines": {"_MAX_CHUNK_ROWS": 32, "_ALIASING_COLUMNS": 3},
        "fastowl.ops.distillation": {
            "_COSINE_CHUNK_ELEMENTS": 20_000,
            "_COSINE_CHUNK_INPUT_RATIO": 0,
        },
        "fastowl_kernels.buffers": {"_MIN_HUGE_PAGE_BYTES": 1024},
        "fastowl_kernels.matmul": {
            "_BLOCK_SIZE": 96,
            "_ONEDNN_MIN_MULTIPLICATIONS": 0,
            "is_onednn_faster": partial(has_onednn, torch.float32),
        },
        "fastowl_kernels.torch_backend.small_softmax": {"MAX_ENTRY_COUNT": 0},
        "fastowl_kernels.torch_backend.normalize": {"_CPU_BLOCK_ELEMENTS": 4096},
        "fastowl_kernels.torch_backend.pooling": {"_CPU_CHUNK_BYTES": 40_000},
        "fastowl_kernels.torch_backend.rollout": {
            "_CPU_TILE_ELEMENTS": 2500,
            "is_onednn_faster": partial(has_onednn, torch.float32),
        },
        "fastowl_kernels.torch_backend.tiled_softmax": {
            "TILE_SIZE": 64,
            "_TILE_CACHE_BYTES": 30_000,
            "_TILE_CACHE_INPUT_RATIO": 0,
        },
    },
    # The interpreter's time is proportional to the number of programs.
    "interpreter": {
        "fastowl.ops.chunked_cosines": {"_MAX_CHUNK_ROWS": 96},
        f"{TRITON}.row_losses": {"_TILE": {"BLOCK_M": 128, "BLOCK_N": 64}},
        f"{TRITON}.sinkhorn": {"_ROW_TILE": (64, 64), "_COLUMN_TILE": (64, 64)},
    },
    "stored": {
        f"{SIMILARITY}.tuning": {"SMALL_PRODUCT_COUNT": 0},
        f"{SIMILARITY}.plan": {"_MIN_TILES_PER_SPLIT": 1},
    },
    "linear_memory": {
        f"{SIMILARITY}.tuning": {"SMALL_PRODUCT_COUNT": 0, "MATRIX_MEMORY_FRACTION": 0}
    },
}


def pytest_collection_modifyitems(items):
    """Drop the combinations of a Triton backend and a test that add time but no coverage."""

    def is_redundant(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        config, case = parameters.get("backend"), parameters.get("case")
        is_slow = config is not None and config.name.startswith("interpreter")
        if is_slow and item.originalname == "test_low_temperatures":
            # Only stored exponentials have a bound. Below it, the lowest value is the hardest.
            is_at_bound = parameters["temperature"] == MIN_UNSHIFTED_TEMPERATURE
            if parameters["temperature"] == 0.01 or (is_at_bound and "stored" not in config.name):
                return True
        if is_slow and item.originalname == "test_values_and_gradients_match_baseline":
            return config in LARGE_INPUT_BACKENDS or parameters["temperature"] != 0.07
        # These tests cover autograd code that the backends share, and this kernel is the slowest.
        is_shared = item.path.name == "test_interoperability.py"
        if is_slow and is_shared and "self_distillation" in item.name:
            return True
        if config not in LARGE_INPUT_BACKENDS:
            return False
        if case is None:
            return not any(word in item.originalname for word in ("supcon", "positive"))
        # `one_way` runs the code of `cross_entropy`. Recomputing 4096 features takes minutes.
        if is_slow and (
            case.name == "one_way" or ("linear" in config.name and "4096" in item.name)
        ):
            return True
        return case.name not in CONTRASTIVE_CASES

    items[:] = [item for item in items if not is_redundant(item)]


def clear_cached_plans():
    if plan_module := sys.modules.get(f"{SIMILARITY}.plan"):
        plan_module.get_plan.cache_clear()


@pytest.fixture(params=BACKENDS + LARGE_INPUT_BACKENDS, ids=lambda config: config.name)
def backend(request, monkeypatch):
    config = request.param
    if config.device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if config.name.startswith("interpreter"):
        use_interpreter(monkeypatch)
        monkeypatch.setattr(import_module(f"{TRITON}.row_blocks").BLOCK_M, "value", 64)
    elif config.device == "cpu":  # As on a CPU with bfloat16 instructions.
        monkeypatch.setattr("fastowl.ops.backend._NATIVE_CPU_DTYPES", BACKENDS[1].dtypes)
    for suffix, modules in CONSTANT_OVERRIDES.items():
        for module_name, constants in modules.items() if config.name.endswith(suffix) else ():
            for name, value in constants.items():
                monkeypatch.setattr(import_module(module_name), name, value)
    clear_cached_plans()
    yield config
    clear_cached_plans()


@pytest.fixture(autouse=True)
def _fill_new_buffers_with_nan(monkeypatch):
    """Make reads of uninitialized output visible."""

    class NanFillingNumPy:
        uint8 = np.uint8
        empty = staticmethod(lambda size, dtype: np.full(size, 255, dtype))

    monkeypatch.setattr(buffers, "np", NanFillingNumPy)
    torch.set_deterministic_debug_mode("warn")  # `torch.empty` then fills with NaN.
    yield
    torch.set_deterministic_debug_mode("default")
