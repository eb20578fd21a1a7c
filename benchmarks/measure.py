"""Time and memory of one call, on a GPU or on the CPU under Linux."""

import ctypes
import gc
import os
import re
import resource
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter

import torch

from fastowl_kernels import get_fastest_dtype

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
HAS_BFLOAT16 = get_fastest_dtype(DEVICE) == torch.bfloat16


def make_synchronous(function):
    """Wrap `function` so that it returns only when the GPU has finished its work."""

    def call_and_synchronize():
        result = function()
        if HAS_GPU:
            torch.cuda.synchronize()
        return result

    return call_and_synchronize


def measure_call(function):
    """Return the seconds of one call, and the peak memory that it added in MiB."""
    gc.collect()
    if HAS_GPU:
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
    else:
        ctypes.CDLL(None).malloc_trim(0)  # Pages that malloc retains would hide new allocations.
        Path("/proc/self/clear_refs").write_text("5")
        initial_bytes = _read_memory_status("VmRSS")
    start_time = perf_counter()
    make_synchronous(function)()
    seconds = perf_counter() - start_time
    peak_bytes = torch.cuda.max_memory_allocated() if HAS_GPU else _read_memory_status("VmHWM")
    return seconds, max(0, peak_bytes - initial_bytes) / 2**20


def measure_command(arguments, directory, environment):
    """Return the seconds and peak MiB of a `fastowl` command. The peak is at least the caller's."""
    command, start_time = [sys.executable, "-m", "fastowl", *arguments.split()], perf_counter()
    process = subprocess.Popen(command, cwd=directory, env=environment, stdout=subprocess.DEVNULL)
    _, exit_status, usage = os.wait4(process.pid, 0)
    if exit_status:
        raise RuntimeError(f"fastowl {arguments} failed")
    return perf_counter() - start_time, usage.ru_maxrss / 1024


@contextmanager
def limit_memory(added_bytes):
    """Make allocations beyond `added_bytes` fail, so that the kernel does not kill the process."""
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    if not HAS_GPU:
        soft_limit = _read_memory_status("VmData") + added_bytes
        resource.setrlimit(resource.RLIMIT_DATA, (soft_limit, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def is_out_of_memory(error):
    is_memory_error = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return is_memory_error or "allocate memory" in str(error)


def _read_memory_status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])
