"""Every kernel configuration, compiled for Ampere, Ada and Hopper."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

pytest.importorskip("triton")

ROOT = Path(__file__).parents[2]
CAPABILITIES = [80, 89, 90]
MAX_SHARED_MEMORY_BYTES = {80: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024}


def compile_kernels(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT / "kernels")}
    command = [
        sys.executable,
        "-W",
        "error",
        "-m",
        "tests.kernels.compile_kernels",
        str(capability),
    ]
    process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return [json.loads(line) for line in process.stdout.splitlines()]


@pytest.fixture(scope="module")
def kernels_by_capability():
    with ThreadPoolExecutor() as pool:
        return dict(zip(CAPABILITIES, pool.map(compile_kernels, CAPABILITIES), strict=True))


@pytest.fixture(params=CAPABILITIES, ids="sm_{}".format)
def kernels(request, kernels_by_capability):
    return kernels_by_capability[request.param]


def test_every_launched_kernel_is_compiled(kernels):
    # Only a kernel is named in a launch, or passed to a launcher, without being called.
    sources = [x.read_text() for x in (ROOT / "kernels/fastowl_kernels").rglob("*.py")]
    jit_names = re.findall(r"(?s)@runtime\.jit\(.*?\ndef (\w+)", "".join(sources))
    kernel_names = {x for x in jit_names if len(re.findall(rf"\b{x}\(", "".join(sources))) == 1}
    assert kernel_names
    assert kernel_names <= {kernel["kernel"].rpartition(".")[2] for kernel in kernels}


def test_no_register_spills(kernels):
    assert [kernel for kernel in kernels if kernel["stack"]] == []


@pytest.mark.parametrize(("capability", "limit"), MAX_SHARED_MEMORY_BYTES.items())
def test_shared_memory_fits(kernels_by_capability, capability, limit):
    assert [
        kernel for kernel in kernels_by_capability[capability] if kernel["shared"] > limit
    ] == []


def test_half_precision_dots_use_tensor_cores(kernels):
    dot_kernels = [kernel for kernel in kernels if kernel["has_half_dot"]]
    assert dot_kernels
    assert [kernel for kernel in dot_kernels if not kernel["instructions"]] == []


def test_float32_dots_follow_precision_setting(kernels):
    float32_kernels = [kernel for kernel in kernels if kernel["dtype"] == "torch.float32"]
    assert {kernel["precision"] for kernel in float32_kernels if kernel["instructions"]} == {"tf32"}


def test_hopper_similarity_kernels_use_wgmma(kernels_by_capability):
    similarity_kernels = [
        k
        for k in kernels_by_capability[90]
        if k["has_half_dot"] and k["path"] not in (None, "SMALL")
    ]
    assert similarity_kernels
    assert [kernel for kernel in similarity_kernels if "wgmma" not in kernel["instructions"]] == []


def test_new_sizes_and_temperatures_do_not_recompile(kernels):
    assert [kernel for kernel in kernels if kernel["recompiled"]] == []
