"""Routes CPU tensors to the Triton kernels, which then run in Triton's interpreter."""

import os
from importlib import import_module

import numpy as np
import pytest
import torch


def convert_to_float32(handle):
    """The interpreter stores bfloat16 as uint16, and would multiply those integers."""
    if handle.dtype.scalar.is_bf16():
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data.astype(np.float32)


def compute_symmetric_dot(builder, a, b, accumulator, *_):
    """Sum in float64, so that entries (i, j) and (j, i) round to equal values, as on a GPU."""
    total = convert_to_float32(a).astype(np.float64) @ convert_to_float32(b) + accumulator.data
    return type(accumulator)(total.astype(np.float32), accumulator.dtype.scalar)


def truncate_float(builder, source, dtype):
    """Round to the nearest bfloat16, as a GPU does. The interpreter rounds toward zero."""
    if not dtype.scalar.is_bf16():
        return builder.cast_impl(source, dtype)
    rounded = torch.from_numpy(np.array(source.data)).bfloat16().view(torch.uint16)
    return type(source)(rounded.numpy(), dtype.scalar)


def extend_float(builder, source, dtype):
    """Convert with NumPy. The interpreter's bfloat16 conversion is a Python loop."""
    if not dtype.scalar.is_fp32():
        return builder.cast_impl(source, dtype)
    return type(source)(convert_to_float32(source), dtype.scalar)


def patch_language_once_per_launch(monkeypatch):
    """The interpreter otherwise spends half its time doing so at every device function call."""
    interpreter = import_module("triton.runtime.interpreter")
    run_kernel, patched_modules = interpreter.InterpretedFunction.run, set()

    def run_with_fresh_patches(*args, **kwargs):
        patched_modules.clear()
        return run_kernel(*args, **kwargs)

    def call_device_function(function, *args, **kwargs):
        if function.fn.__module__ not in patched_modules:
            patched_modules.add(function.fn.__module__)
            interpreter._patch_lang(function.fn)
        return function.rewrite()(*args, **kwargs)

    monkeypatch.setattr(interpreter.InterpretedFunction, "run", run_with_fresh_patches)
    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call_device_function)


def use_interpreter(monkeypatch):
    pytest.importorskip("triton")
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("the kernels run on the GPU instead")
    triton_backend = import_module("fastowl_kernels.triton_backend")
    runtime = triton_backend.runtime
    monkeypatch.setattr("fastowl.ops.backend.select_backend", lambda *_: triton_backend)
    dtypes = torch.float16, torch.bfloat16, torch.float32
    monkeypatch.setattr("fastowl.ops.backend._NATIVE_CPU_DTYPES", dtypes)
    patch_language_once_per_launch(monkeypatch)
    builder = "triton.runtime.interpreter.InterpreterBuilder"
    monkeypatch.setattr(f"{builder}.create_dot", compute_symmetric_dot)
    monkeypatch.setattr(f"{builder}.create_fp_trunc", truncate_float)
    monkeypatch.setattr(f"{builder}.create_fp_ext", extend_float)
    monkeypatch.setattr("fastowl_kernels.inference.layers.has_triton", lambda _: True)
    monkeypatch.setattr(runtime, "get_hardware", lambda _: runtime.Hardware(8, 2**33, 2**20))
