"""`python -m benchmarks.counts` counts an H100's work for each op, beside `torch.compile`'s.

It needs no GPU, and nothing is executed or timed. A kernel's bytes are those of its buffers, each
counted once. The peer is the reference after Inductor's fusion for Triton, with the forward and
backward passes in one graph, which favors it.
"""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

import torch
from torch._inductor.exc import InductorError
from torch._inductor.scheduler import NopKernelSchedulerNode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.report import format_header, format_row
from benchmarks.workloads import SIMILARITY_LOSSES, WORKLOADS
from fastowl import ops
from fastowl.ops import reference
from fastowl_kernels import triton_backend
from fastowl_kernels.triton_backend import rollout, runtime
from fastowl_kernels.triton_backend.similarity import layout

H100 = runtime.Hardware(132, 80 * 2**30, 227 * 1024)


@dataclass
class Counts:
    launch_count: int = 0
    flop_count: int = 0
    byte_count: int = 0

    def format_cells(self):
        return (
            str(self.launch_count),
            f"{self.flop_count / 1e9:,.2f}",
            f"{self.byte_count / 1e6:,.1f}",
        )


def make_inputs(op, size, device):
    tensors = [
        torch.empty(shape, dtype=torch.bfloat16, device=device, requires_grad=True)
        for shape in WORKLOADS[op].get_shapes(*size)
    ]
    return *tensors, torch.zeros(size[0], dtype=torch.int64, device=device)


def run_step(op, module, *inputs):
    output = WORKLOADS[op].call(module, *inputs)
    return (
        (output, *torch.autograd.grad(output, inputs[:-1])) if output.requires_grad else (output,)
    )


def count_kernel_flops(name, grid, arguments):
    """Count the matmul work of one launch, padding included."""
    if name == "_resident_rollout_kernel":
        block = arguments["BLOCK_QUERIES"]
        query_count = math.ceil(arguments["query_count"] / block) * block
        return 2 * grid[0] * query_count * rollout._RESIDENT_KEY_COUNT.value * arguments["BLOCK_D"]
    if not name.startswith("accumulate"):
        return 0
    a_count = arguments["b_start"]
    b_count = arguments["padded_count"] - a_count
    is_self_similarity = arguments["SELF_SIMILARITY"]
    entry_count = (a_count + b_count) ** 2 if is_self_similarity else a_count * b_count
    if name == "accumulate_statistics":
        product_count = grid[2]
    else:
        is_recomputed = arguments["STORAGE"] == layout.STORE_NOTHING.value
        recomputations = is_recomputed * arguments["PADDED_DIM"] // arguments["BLOCK_D"]
        product_count = (1 if is_self_similarity else 2) * (1 + recomputations)
    return 2 * product_count * entry_count * arguments["PADDED_DIM"]


def count_fastowl(op, size):
    counts = Counts()

    def record_launch(kernel, grid, *arguments, **constants):
        counts.launch_count += 1
        counts.flop_count += count_kernel_flops(kernel.__name__, grid, constants)
        counts.byte_count += sum(x.nbytes for x in arguments if isinstance(x, torch.Tensor))

    with (
        patch("fastowl.ops.backend.select_backend", lambda *_: triton_backend),
        patch("fastowl.ops.backend._NATIVE_CPU_DTYPES", (torch.bfloat16,)),
        patch.object(runtime, "get_hardware", lambda _: H100),
        patch.object(runtime, "launch_kernel", record_launch),
    ):
        run_step(op, ops, *make_inputs(op, size, "cpu"))
    return counts


def count_compiled_reference(op, size):
    counts, step = Counts(), partial(run_step, op, reference)
    with FlopCounterMode(display=False) as counter:
        step(*make_inputs(op, size, "meta"))
    counts.flop_count = counter.get_total_flops()

    def record_and_stop(nodes):
        kernels = [node for node in nodes if not isinstance(node, NopKernelSchedulerNode)]
        counts.launch_count = len(kernels)
        counts.byte_count = sum(node.get_read_write_buffers_sizes() for node in kernels)
        raise InterruptedError

    inputs = make_inputs(op, size, "cpu")
    graph = make_fx(lambda *x: [y.detach() for y in step(*x)], tracing_mode="fake")(*inputs)
    options = {"cpu_backend": "triton", "_post_fusion_custom_pass": record_and_stop}
    with torch.no_grad(), suppress(InterruptedError, InductorError):
        torch._inductor.compile(graph, [x.detach() for x in inputs], options)
    if not counts.launch_count:
        raise RuntimeError(f"Inductor did not schedule {op} at size {size}")
    return counts


def main():
    columns = [
        f"{column}, {name}"
        for name in ("fastowl", "compiled")
        for column in ("Launches", "GFLOP", "MB")
    ]
    print("\n".join(format_header("Op", "Size", *columns)))
    for op in (*SIMILARITY_LOSSES, "attention_rollout"):
        for size in WORKLOADS[op].gpu_sizes[:3]:
            cells = [
                *count_fastowl(op, size).format_cells(),
                *count_compiled_reference(op, size).format_cells(),
            ]
            print(format_row(f"`{op}`", " x ".join(f"{n:,}" for n in size), *cells), flush=True)


if __name__ == "__main__":
    main()
