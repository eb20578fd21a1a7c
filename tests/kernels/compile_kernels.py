"""Compile the kernels that the ops would launch, without a GPU.

`python -m tests.kernels.compile_kernels 90` runs the launchers on CPU tensors with each launch
replaced by a compilation for sm_90, so the kernels are specialized as in a real launch. It prints
one JSON line per distinct kernel.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from fastowl import ops
from fastowl.ops import backend
from fastowl_kernels import triton_backend
from fastowl_kernels.inference import ResizeWindow
from fastowl_kernels.triton_backend import resize, runtime, transformer
from fastowl_kernels.triton_backend.similarity import plan, tuning
from tests.ops.cases import CASES, CONTRASTIVE_CASES, ROW_LOSS_CASES, get_case, run_forward_backward

# One feature dimension per tile configuration, and one that prevents vectorized loads.
SETTINGS = [
    *[(torch.bfloat16, "ieee", feature_dim) for feature_dim in (128, 256, 768, 123)],
    *[(torch.float16, "ieee", feature_dim) for feature_dim in (128, 256, 768)],
    (torch.float32, "ieee", 256),
    (torch.float32, "tf32", 256),
]
# The contrastive losses have too many variants to compile them all. These cover every tile.
CONTRASTIVE_SETTINGS = [
    (torch.bfloat16, "ieee", 256, tuning.Path.SMALL, "mean"),
    (torch.bfloat16, "ieee", 256, tuning.Path.EXPONENTIALS, "mean"),
    (torch.bfloat16, "ieee", 256, tuning.Path.LINEAR_MEMORY, "mean"),
    (torch.float16, "ieee", 768, tuning.Path.COSINES, "none"),
    (torch.float32, "ieee", 123, tuning.Path.SMALL, "none"),
    (torch.float32, "tf32", 256, tuning.Path.EXPONENTIALS, "mean"),
]
# Only the first batch size, class count and temperature may trigger a compilation.
SIZES = [(64, 32), (37, 21), (1, 1), (300, 1100)]
SHARED_MEMORY_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}


class FakeDriver:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def get_resource_usage(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared": compiled.metadata.shared,
        "has_half_dot": bool(re.search(r"tt\.dot .*xb?f16> \*", compiled.asm["ttir"])),
        "instructions": sorted(
            set(re.findall(r"\b(wgmma|mma)\.(?:mma_async|sync)", compiled.asm["ptx"]))
        ),
    }


def main(capability):
    triton.runtime.driver.set_active(FakeDriver(capability))
    backend.select_backend = lambda *_: triton_backend
    backend._NATIVE_CPU_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
    runtime.get_hardware = lambda _: runtime.Hardware(100, 2**35, SHARED_MEMORY_BYTES[capability])
    compiled_hashes, context = set(), {}

    def compile_only(kernel, grid, *arguments, **constants):
        compiled = kernel.warmup(*arguments, grid=grid, **runtime.COMPILER_OPTIONS, **constants)
        if compiled.hash not in compiled_hashes:
            compiled_hashes.add(compiled.hash)
            name = f"{kernel.__module__.rpartition('.')[2]}.{kernel.__name__}"
            print(
                json.dumps({"kernel": name, **context, **get_resource_usage(compiled)}), flush=True
            )

    def run_case(case, dtype, precision, feature_dim, **options):
        torch.backends.cuda.matmul.fp32_precision = precision
        context.update(op=case.name, dtype=str(dtype), precision=precision, feature_dim=feature_dim)
        for size_index, size in enumerate(SIZES):
            context["recompiled"] = size_index > 0
            tensors, labels = case.make_inputs(*size, feature_dim, dtype=dtype)
            run_forward_backward(
                lambda x, t, labels=labels: case.call(ops, x, labels, t, **options),
                tensors,
                0.1 / (size_index + 1),
            )

    runtime.launch_kernel = compile_only
    for *setting, path, reduction in CONTRASTIVE_SETTINGS:
        context["path"] = path.name
        plan.Plan._select_path = lambda self, path=path: path
        plan.get_plan.cache_clear()
        for name in ("info_nce", "supcon", "alignment", "cross_entropy"):
            run_case(get_case(name), *setting, reduction=reduction)
    context["path"] = None
    for dtype, precision, feature_dim in SETTINGS:
        # The kernels on a matrix of cosines depend only on the size of its dtype.
        compiles_row_kernels = feature_dim == 256 and precision == "ieee" and dtype != torch.float16
        skipped_names = CONTRASTIVE_CASES + (() if compiles_row_kernels else ROW_LOSS_CASES)
        for case in (case for case in CASES if case.name not in skipped_names):
            for options in [{}, {"reduction": "none"}] if case.is_loss else [{}]:
                run_case(case, dtype, precision, feature_dim, **options)
        for size_index, size in enumerate(SIZES if compiles_row_kernels else ()):
            context.update(op="sinkhorn", recompiled=size_index > 0)
            ops.sinkhorn(*(torch.ones(count, feature_dim, dtype=dtype) for count in size))
        context.update(op="attention_rollout")
        for size_index, token_count in enumerate((64, 300, 37, 1, 1370)):
            context["recompiled"] = size_index > 1
            layer = torch.ones(2, token_count, 3, feature_dim // 4, dtype=dtype).transpose(1, 2)
            ops.attention_rollout([layer] * 2, [layer] * 2)
    for size_index, (row_count, _) in enumerate(SIZES):
        context.update(op="backbone", dtype="torch.bfloat16", recompiled=size_index > 0)
        launch_backbone_kernels(row_count)


def launch_backbone_kernels(row_count):
    x, weight = torch.ones(row_count, 768).bfloat16(), torch.ones(3072, 768).bfloat16()
    for update in (None, x):
        transformer.add_layer_norm(x.float(), update, 1e-6, x.dtype)
    for epilogue, dtype in (("gelu", x.dtype), ("swish", x.dtype), ("none", torch.float32)):
        transformer.apply_linear(x, weight, weight[:, 0].clone(), epilogue, dtype)
    pixels, window = (
        torch.ones(1, row_count, row_count, 3).byte(),
        (0.0,) * len(ResizeWindow._fields),
    )
    for is_cubic in (True, False):
        resize.resize_images(pixels.flatten(), [window], pixels, is_cubic, (row_count % 256, 0, 0))


if __name__ == "__main__":
    main(int(sys.argv[1]))
