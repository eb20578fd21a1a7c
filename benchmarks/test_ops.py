"""Forward plus backward time, and peak memory, of each op beside its peers."""

from functools import partial

import pytest
import torch

from benchmarks import measure
from benchmarks.measure import DEVICE, HAS_GPU
from benchmarks.workloads import SIMILARITY_LOSSES, WORKLOADS
from fastowl.ops import reference
from fastowl.utils.cuda_graph import CUDAGraphRunner
from fastowl_kernels import matmul

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
SECONDS_PER_CASE = 0.2 if HAS_GPU else 0.6
MAX_ROUNDS = 300
QUICK_ROW_COUNTS = (256, 4096)

# Inductor calls a function that torch has deprecated, which would fail a compiled peer.
pytestmark = pytest.mark.filterwarnings("ignore:`torch._prims_common.check`:FutureWarning")


def pytest_generate_tests(metafunc):
    if "case" not in metafunc.fixturenames:
        return
    is_brief, is_quick = map(metafunc.config.getoption, ("brief", "quick"))

    def select_sizes(workload):
        if is_quick:
            sizes = [size for size in workload.sizes if size[0] in QUICK_ROW_COUNTS]
            return sizes or workload.sizes[:1]
        return dict.fromkeys(workload.sizes * (not is_brief) + workload.gpu_sizes * HAS_GPU)

    cases = [
        {"op": op, "size": size, "dtype": dtype, "implementation": name}
        for op, workload in WORKLOADS.items()
        for size in select_sizes(workload)
        for dtype in (["bfloat16"] if is_brief else ["float32"] if is_quick else DTYPES)
        for name in workload.get_builders(HAS_GPU)
    ]
    ids = [
        "{op}-{0}-{dtype}-{implementation}".format("x".join(map(str, c["size"])), **c)
        for c in cases
    ]
    metafunc.parametrize("case", cases, ids=ids)


def make_step(op, size, dtype, function):
    """Return a function that runs the forward and backward pass on fixed random inputs."""
    generator = torch.Generator(DEVICE).manual_seed(0)
    inputs = [
        torch.randn(shape, generator=generator, device=DEVICE, dtype=dtype)
        .mul_(0.2)
        .requires_grad_()
        for shape in WORKLOADS[op].get_shapes(*size)
    ]
    class_count = size[1] if len(size) == 3 else 100
    labels = torch.randint(class_count, size[:1], generator=generator, device=DEVICE)
    grad_outputs = []

    def run_step():
        outputs = function(*inputs, labels)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        if outputs[0].requires_grad:
            if not grad_outputs:
                grad_outputs.extend(map(torch.ones_like, outputs))
            torch.autograd.grad(outputs, inputs, grad_outputs, allow_unused=True)

    return run_step


@pytest.fixture
def time_step(benchmark, record, pytestconfig):
    """Return a function that times a step, and records its median as the row `case`."""

    def time_and_record(step, case, warm_up_count=3):
        if pytestconfig.getoption("compile_only"):
            step()
            return
        for _ in range(warm_up_count):
            step()
        seconds, peak_mib = measure.measure_call(step)
        rounds = min(MAX_ROUNDS, max(warm_up_count, 1, int(SECONDS_PER_CASE / seconds)))
        benchmark.pedantic(measure.make_synchronous(step), rounds=rounds, warmup_rounds=rounds // 4)
        flop_count = WORKLOADS[case["op"].split(",")[0]].count_flops(*case["size"])
        record(
            **case, seconds=benchmark.stats["median"], peak_mib=round(peak_mib, 1), flop=flop_count
        )

    torch.compiler.reset()
    return time_and_record


def test_op(time_step, record, pytestconfig, case):
    op, size, dtype, name = case.values()
    workload = WORKLOADS[op]
    # A CPU call that takes seconds needs no warm-up, unless it compiles.
    is_slow = not HAS_GPU and name != "compiled" and workload.count_flops(*size) > 1e12
    try:
        step = make_step(op, size, DTYPES[dtype], workload.get_builders(HAS_GPU)[name]())
        with measure.limit_memory(int(pytestconfig.getoption("memory") * 2**30)):
            time_step(step, case, warm_up_count=0 if is_slow else 3)
    except Exception as error:
        if name == "fastowl":
            raise
        failure = "out of memory" if measure.is_out_of_memory(error) else type(error).__name__
        record(**case, failure="not installed" if isinstance(error, ImportError) else failure)
        pytest.skip(repr(error))


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
@pytest.mark.parametrize("name", ["fastowl", "reduce-overhead", "compiled"])
@pytest.mark.parametrize("op", SIMILARITY_LOSSES)
def test_op_under_cuda_graph(time_step, op, name):
    """`reduce-overhead` captures each pass itself. The others are captured as one whole step."""
    workload = WORKLOADS[op]
    size = workload.gpu_sizes[0]
    if name == "reduce-overhead":
        function = torch.compile(partial(workload.call, reference), dynamic=False, mode=name)
        step = make_step(op, size, torch.bfloat16, function)
    else:
        runner = CUDAGraphRunner(DEVICE)
        uncaptured_step = make_step(
            op, size, torch.bfloat16, workload.get_builders(HAS_GPU)[name]()
        )
        runner.warm_up(uncaptured_step)
        runner.capture(uncaptured_step)
        step = runner.graph.replay
    time_step(
        step, {"op": f"{op}, CUDA graph", "size": size, "dtype": "bfloat16", "implementation": name}
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_matmul_peak(benchmark, record, dtype):
    """Time the fastest square matmul on this machine, as the upper bound for the ops."""
    side = 8192 if HAS_GPU else 1024
    a, b = torch.randn(2, side, side, device=DEVICE).to(DTYPES[dtype])
    benchmark.pedantic(measure.make_synchronous(lambda: matmul(a, b)), rounds=30, warmup_rounds=5)
    row = {"op": "matmul", "size": [side], "dtype": dtype, "implementation": "fastowl"}
    record(**row, seconds=benchmark.stats["min"], flop=2 * side**3)


def test_info_nce_memory(record):
    size, dtype = ((262_144, 256), "bfloat16") if HAS_GPU else ((30_000, 128), "float32")
    function = WORKLOADS["info_nce"].get_builders(HAS_GPU)["fastowl"]()
    step = make_step("info_nce", size, DTYPES[dtype], function)
    if HAS_GPU:
        step()
    seconds, peak_mib = measure.measure_call(step)
    row = {"op": "info_nce memory", "size": size, "dtype": dtype, "implementation": "fastowl"}
    record(**row, seconds=seconds, peak_mib=round(peak_mib, 1))
