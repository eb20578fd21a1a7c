"""The ops with `torch.compile`, process groups, CUDA streams and CUDA graphs."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend

from fastowl import nn, ops
from fastowl_kernels.common import ContrastiveMode
from tests.ops.cases import (
    CASES,
    as_tuple,
    assert_matches_reference,
    compute_weighted_sum,
    get_case,
    parametrize_cases,
    run_forward_backward,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")


def test_ops_import_no_heavy_modules():
    heavy_modules = {
        "triton",
        "faiss",
        "timm",
        "open_clip",
        "scipy",
        "PIL",
        "pyarrow",
        "torch._dynamo",
    }
    code = (
        "import sys, torch; before = set(sys.modules); from fastowl import ops, nn;"
        "x = torch.randn(4, 3, requires_grad=True); ops.info_nce(x, x, 0.1).backward();"
        f"print(sorted((set(sys.modules) - before) & {heavy_modules}))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@parametrize_cases()
def test_fullgraph_compilation_matches_reference(case):
    torch.compiler.reset()
    tensors, labels = case.make_inputs(device=DEVICE)
    compiled = torch.compile(lambda x, t: case.call(ops, x, labels, t), fullgraph=True)
    temperature = torch.tensor(0.1, device=DEVICE) if case.has_temperature else 0.1
    assert_matches_reference(case, tensors, labels, temperature, function=compiled)


@parametrize_cases()
def test_compiles_once_for_changing_sizes_and_temperatures(case):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    options = {"reduction": "none"} if case.is_loss else {}
    compiled = torch.compile(
        lambda x, y, t: case.call(ops, x, y, t, **options), fullgraph=True, backend=counter
    )
    frame_counts = []
    for step in range(4):
        tensors, labels = case.make_inputs(30 + step, 9 + step, device=DEVICE)
        run_compiled = lambda x, t, y=labels: compiled(x, y, t)  # noqa: E731
        assert_matches_reference(
            case,
            tensors,
            labels,
            0.1 + step / 50,
            function=run_compiled,
            autocast=torch.bfloat16,
            **options,
        )
        frame_counts.append(counter.frame_count)
    assert frame_counts[1] == frame_counts[-1]  # The second call makes the changed values symbolic.


def test_topk_compiles():
    (a, b), _ = get_case("logits").make_inputs(device=DEVICE)
    compiled = torch.compile(ops.cosine_topk, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(a, b, 3), ops.cosine_topk(a, b, 3))


@pytest.mark.parametrize("mode", ContrastiveMode, ids=lambda mode: mode.value)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_contrastive_operator_passes_opcheck(mode, dtype):
    (a, b), _ = get_case("alignment").make_inputs(dtype=dtype, device=DEVICE)
    tensors = a, b, torch.tensor(0.1, device=DEVICE), None
    results = torch.library.opcheck(
        torch.ops.fastowl.contrastive_loss_forward.default,
        (*tensors, mode.value, True, torch.float32, None, [True, True, True, False], "mean"),
        test_utils=("test_schema", "test_faketensor"),
    )
    assert set(results.values()) == {"SUCCESS"}


class Encoder(torch.nn.Module):
    """A linear feature encoder with trainable prototypes and temperature."""

    def __init__(self, case):
        super().__init__()
        torch.manual_seed(0)
        self.case, self.layer = case, torch.nn.Linear(24, 8)
        has_prototypes = "prototypes" in case.input_types
        self.prototypes = torch.nn.Parameter(torch.randn(21, 8)) if has_prototypes else None
        self.temperature = torch.nn.Parameter(torch.tensor(0.2)) if case.has_temperature else None

    def forward(self, tensors, labels, **options):
        typed_tensors = zip(self.case.input_types, tensors, strict=True)
        inputs = [
            self.layer(x) if input_type == "features" else self.prototypes
            for input_type, x in typed_tensors
        ]
        return compute_weighted_sum(
            as_tuple(self.case.call(ops, inputs, labels, self.temperature, **options))
        )


def run_rank(rank, init_method):
    dist.init_process_group("gloo", init_method=init_method, rank=rank, world_size=2)
    local_rows = [slice(0, 11), slice(11, None)][rank]
    for case in (case for case in CASES if case.is_loss):
        tensors, labels = case.make_inputs()
        labels[::5] = -1
        single_process_model, ddp_model = (
            Encoder(case),
            torch.nn.parallel.DistributedDataParallel(Encoder(case)),
        )
        expected = single_process_model(tensors, labels)
        value = ddp_model(
            [x[local_rows] for x in tensors], labels[local_rows], group=dist.group.WORLD
        )
        (expected + value).backward()
        torch.testing.assert_close(value, expected, rtol=1e-5, atol=0)
        for ddp_parameter, expected_parameter in zip(
            ddp_model.parameters(), single_process_model.parameters(), strict=True
        ):
            torch.testing.assert_close(
                ddp_parameter.grad, expected_parameter.grad, rtol=1e-4, atol=1e-6
            )
    (features, prototypes), _ = get_case("logits").make_inputs()
    assignments = ops.sinkhorn(features[local_rows], prototypes, group=dist.group.WORLD)
    torch.testing.assert_close(assignments, ops.sinkhorn(features, prototypes)[local_rows])
    moco = nn.MoCoLoss(24, queue_size=37, group=dist.group.WORLD)
    moco(features[local_rows], features[local_rows])
    torch.testing.assert_close(moco.queue, torch.nn.functional.normalize(features))
    dist.destroy_process_group()


def test_two_processes_with_uneven_batches_match_one(tmp_path):
    torch.multiprocessing.spawn(run_rank, ((tmp_path / "group").as_uri(),), nprocs=2)


@needs_gpu
@parametrize_cases()
def test_cuda_graph_on_a_side_stream(case):
    tensors, labels = case.make_inputs(device="cuda")
    leaves = [x.requires_grad_() for x in tensors]

    def run_step():
        outputs = as_tuple(case.call(ops, leaves, labels, 0.1))
        return [*outputs, *torch.autograd.grad(compute_weighted_sum(outputs), leaves)]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run_step()
    with torch.cuda.graph(graph, stream=stream):  # Capture fails at any host synchronization.
        captured = run_step()
    new_inputs, _ = case.make_inputs(device="cuda", seed=1)
    for leaf, values in zip(leaves, new_inputs, strict=True):
        leaf.detach().copy_(values)
    graph.replay()
    torch.testing.assert_close(
        captured, run_forward_backward(lambda x, t: case.call(ops, x, labels, t), new_inputs, 0.1)
    )


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@parametrize_cases()
def test_second_gpu(case):
    assert assert_matches_reference(case, *case.make_inputs(device="cuda:1"))[0].device.index == 1


@needs_gpu
@pytest.mark.parametrize(
    ("row_count", "class_count", "feature_dim"), [(2**21 + 64, 8, 1024), (50_000, 50_000, 64)]
)
def test_more_than_2_to_the_31_elements(row_count, class_count, feature_dim):
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB on the GPU")
    x = torch.randn(row_count, feature_dim, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    prototypes = torch.randn(class_count, feature_dim, device="cuda", dtype=torch.bfloat16)
    labels = torch.randint(class_count, (row_count,), device="cuda")
    ops.cosine_cross_entropy(x, prototypes, labels, 0.1, reduction="sum").backward()
    last_rows = x[-64:].detach().requires_grad_()
    ops.cosine_cross_entropy(last_rows, prototypes, labels[-64:], 0.1, reduction="sum").backward()
    assert (x.grad[-64:] - last_rows.grad).float().norm() < 0.02 * last_rows.grad.float().norm()


@needs_gpu
def test_out_of_range_label_asserts_on_device():
    code = (
        "import torch; from fastowl import ops; x = torch.ones(2, 4).cuda();"
        "ops.cosine_cross_entropy(x, x, torch.tensor([0, 2]).cuda(), 0.1).item()"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.returncode
    assert "assert" in process.stderr.lower()
