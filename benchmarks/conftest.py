"""Collects every benchmark's row into one results file, with the hardware and versions."""

import json
import os
import platform
from contextlib import suppress
from datetime import date
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import pytest
import torch
from cpuinfo import get_cpu_info

from benchmarks.measure import DEVICE, HAS_GPU

PACKAGES = [
    *("torch", "triton", "timm", "open_clip_torch", "lightly", "pytorch-metric-learning"),
    *("liger-kernel", "cut-cross-entropy", "inf-cl"),
]


def pytest_addoption(parser):
    default = Path(__file__).parent / "results" / f"{DEVICE.type}.json"
    parser.addoption("--results", type=Path, default=default, help="the file to write")
    # Not a power of two: a matrix that only just fits leaves oneDNN no scratch memory.
    parser.addoption("--memory", type=float, default=7.5, help="GiB that a call may add on the CPU")
    parser.addoption("--brief", action="store_true", help="only bfloat16, at the GPU sizes")
    parser.addoption("--quick", action="store_true", help="only float32, at 256 and 4,096 rows")
    parser.addoption("--compile-only", action="store_true", help="only fill the compilers' caches")


@pytest.fixture(scope="session")
def record(pytestconfig):
    """Return a function that adds a row. On the same machine, earlier runs' other rows stay."""
    file = pytestconfig.getoption("results")
    machine = describe_machine()
    previous_results = json.loads(file.read_text()) if file.exists() else {}
    rows = (
        {get_row_key(row): row for row in previous_results["rows"]}
        if previous_results.get("machine") == machine
        else {}
    )

    def add_row(**row):
        if pytestconfig.getoption("compile_only"):
            return
        rows[get_row_key(row)] = row
        header = json.dumps({"machine": machine, "date": str(date.today())})[:-1]
        body = ",\n".join(map(json.dumps, rows.values()))
        file.write_text(f'{header}, "rows": [\n{body}\n]}}\n')

    return add_row


def get_row_key(row):
    return row["op"], tuple(row["size"]), row["dtype"], row["implementation"]


def describe_machine():
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    processor = get_cpu_info()
    return {
        "device": torch.cuda.get_device_name() if HAS_GPU else processor["brand_raw"],
        "cpu_family": processor.get("family"),
        "threads": torch.get_num_threads(),
        "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30),
        "versions": versions,
    }
