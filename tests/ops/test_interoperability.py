"""The ops under `torch.func`, forward-mode AD, higher-order gradients and export."""

import weakref

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.testing import assert_close

from fastowl import ops
from fastowl.ops import reference
from tests.ops.cases import (
    CASES,
    HEAD,
    TWO_VIEWS,
    Case,
    add_gradient_outputs,
    as_tuple,
    assert_matches_reference,
    compute_weighted_sum,
    get_case,
    parametrize_cases,
    run_forward_backward,
)

# On torch 2.11, the forward-mode decompositions use the deprecated JIT.
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")

TOPK = Case(
    "topk",
    HEAD,
    lambda module, tensors, *_: module.cosine_topk(*tensors, 3)[0],
    is_loss=False,
    has_temperature=False,
)
ALL_CASES = pytest.mark.parametrize("case", [*CASES, TOPK], ids=lambda case: case.name)


def bind_scalar_function(case, module, labels):
    def compute_scalar(*tensors):
        return compute_weighted_sum(as_tuple(case.call(module, tensors, labels, 0.2))).float()

    return compute_scalar


def compute_rollout(layers):
    return ops.attention_rollout(list(layers[:2]), list(layers[2:]), 0.3, scale=0.7)


@ALL_CASES
def test_functional_gradient_matches_autograd(backend, case):
    tensors, labels = case.make_inputs(device=backend.device)
    labels[::5] = -1
    temperature = torch.tensor(0.2, device=backend.device) if case.has_temperature else 0.2
    for reduction in ("mean", "sum", "none") if case.is_loss else (None,):
        options = {"reduction": reduction} if reduction else {}

        def call_op(tensors, temperature, options=options):
            return as_tuple(case.call(ops, tensors, labels, temperature, **options))

        def compute_total(*arguments):
            outputs = call_op(*arguments)
            return compute_weighted_sum(outputs), outputs

        argnums = (0, 1) if case.has_temperature else (0,)
        transformed = torch.func.grad(compute_total, argnums, has_aux=True)
        (gradients, *grad_temperature), outputs = transformed(tensors, temperature)
        expected = run_forward_backward(call_op, tensors, temperature)
        assert_close([*outputs, *gradients, *grad_temperature], expected, rtol=1e-4, atol=1e-4)


@ALL_CASES
@pytest.mark.parametrize("batched_argument", range(3), ids=["tensors", "labels", "temperature"])
def test_vmap_matches_a_loop(case, batched_argument):
    def call_op(tensors, labels, temperature):
        return as_tuple(case.call(ops, tensors, labels, temperature))

    samples = [(*case.make_inputs(seed=i), torch.tensor(0.2 + i)) for i in range(3)]
    values = [sample[batched_argument] for sample in samples]

    def call_with(value):
        return call_op(*samples[0][:batched_argument], value, *samples[0][batched_argument + 1 :])

    def stack_each(sequences):
        return [torch.stack(x) for x in zip(*sequences, strict=True)]

    batch = torch.stack(values) if batched_argument else stack_each(values)
    assert_close(list(torch.func.vmap(call_with)(batch)), stack_each(map(call_with, values)))


@ALL_CASES
def test_hessians_and_forward_mode_match_reference(case):
    (first, *others), labels = case.make_inputs(6, 4, 3)

    def compute_derivatives(module):
        def compute_scalar(x):
            return bind_scalar_function(case, module, labels)(x, *others)

        with forward_ad.dual_level():
            dual = compute_scalar(forward_ad.make_dual(first, first.flip(0)))
            tangent = forward_ad.unpack_dual(dual).tangent
        hessian = torch.autograd.functional.hessian(compute_scalar, first)
        return tangent, hessian, torch.func.hessian(compute_scalar)(first)

    assert_close(compute_derivatives(ops), compute_derivatives(reference), rtol=1e-4, atol=1e-4)


@parametrize_cases()
def test_batched_backward_matches_a_loop(backend, case):
    tensors, labels = case.make_inputs(device=backend.device)
    leaf = tensors[0].requires_grad_()
    output = as_tuple(case.call(ops, tensors, labels, 0.2))[-1]
    vectors = torch.randn(2, *output.shape, generator=torch.Generator().manual_seed(0)).to(output)

    def compute_gradient(vector, **options):
        return torch.autograd.grad(output, leaf, vector, retain_graph=True, **options)[0]

    expected = torch.stack([compute_gradient(vector) for vector in vectors])
    assert_close(compute_gradient(vectors, is_grads_batched=True), expected, rtol=1e-4, atol=1e-4)
    assert_close(torch.func.vmap(compute_gradient)(vectors), expected, rtol=1e-4, atol=1e-4)


@parametrize_cases()
def test_second_order_gradients_under_autocast(case):
    case = add_gradient_outputs(case)
    assert_matches_reference(case, *case.make_inputs(), 0.2, autocast=torch.bfloat16)


@parametrize_cases(lambda case: case.input_types in (TWO_VIEWS, HEAD))
def test_second_order_gradients_of_dependent_inputs(backend, case):
    def call_op(module, tensors, *arguments):
        return case.call(module, [tensors[0], tensors[0].sin()], *arguments)

    tensors, labels = case.make_inputs(device=backend.device)
    assert_matches_reference(add_gradient_outputs(case._replace(call=call_op)), tensors[:1], labels)


@parametrize_cases(lambda case: case.has_labels)
def test_unlabeled_batch_has_zero_functional_gradient(case):
    tensors, labels = case.make_inputs()
    compute_scalar = bind_scalar_function(case, ops, torch.full_like(labels, -1))
    gradient, value = torch.func.grad_and_value(compute_scalar)(*tensors)
    assert value == 0
    assert not gradient.any()


def test_vmap_validates_every_sample():
    (a, b), labels = get_case("cross_entropy").make_inputs()
    with pytest.raises(ValueError, match="temperature must be positive"):
        torch.func.vmap(lambda t: ops.cosine_logits(a, b, t))(torch.tensor([0.1, -0.1]))
    with pytest.raises(ValueError, match="labels must be below"):
        torch.func.vmap(lambda y: ops.cosine_cross_entropy(a, b, y))(
            torch.stack([labels, labels + 99])
        )


@pytest.mark.parametrize(
    "name", ["info_nce", "cross_entropy", "queue", "self_distillation", "logits"]
)
def test_first_order_backward_does_not_depend_on_its_inputs(backend, name):
    case = get_case(name)
    (leaf, *others, bank), labels = case.make_inputs(device=backend.device)
    compute_scalar = bind_scalar_function(case, ops, labels)
    (expected,) = torch.autograd.grad(compute_scalar(leaf.requires_grad_(), *others, bank), leaf)

    with torch.inference_mode():
        inference_bank = bank.clone()
    features = leaf.clone()
    features_reference, total = (
        weakref.ref(features),
        compute_scalar(features, *others, inference_bank),
    )
    del features
    assert_close(torch.autograd.grad(total, leaf)[0], expected)
    assert features_reference() is None  # `total` still holds the graph.

    total = compute_scalar(leaf, *others, bank)
    bank.zero_()
    assert_close(torch.autograd.grad(total, leaf, retain_graph=True)[0], expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(total, leaf, create_graph=True)


class FunctionModule(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


def assert_standard_operators(program):
    targets = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert {getattr(target, "namespace", "aten") for target in targets} == {"aten"}


@ALL_CASES
@pytest.mark.parametrize("strict", [False, True], ids=["nonstrict", "strict"])
def test_export_has_standard_operators_and_a_dynamic_batch(case, strict):
    def make_inputs(row_count):
        tensors, labels = case.make_inputs(row_count)
        return [*tensors, labels]

    module = FunctionModule(lambda x: case.call(ops, x[:-1], x[-1], 0.2))
    dynamic = torch.export.Dim.DYNAMIC
    dimensions = {"features": {0: dynamic}, "tokens": {1: dynamic}}
    shapes = [*map(dimensions.get, case.input_types), {0: dynamic}]
    program = torch.export.export(
        module, (make_inputs(37),), dynamic_shapes=(shapes,), strict=strict
    )
    assert_standard_operators(program)
    assert_close(program.module()(make_inputs(50)), module(make_inputs(50)))


def test_rollout_under_vmap_grad_and_export():
    batch = torch.randn(2, 4, 1, 2, 5, 8, generator=torch.Generator().manual_seed(0))
    expected = torch.stack([compute_rollout(layers) for layers in batch])
    assert_close(torch.func.vmap(compute_rollout)(batch), expected)
    assert not torch.func.grad(lambda x: compute_rollout(x).square().sum())(batch[0]).any()
    program = torch.export.export(FunctionModule(compute_rollout), (batch[0],))
    assert_standard_operators(program)
    assert_close(program.module()(batch[1]), expected[1])


@parametrize_cases()
@pytest.mark.filterwarnings("ignore:.*should not be instantiated")  # Dynamo does so on torch 2.11.
def test_compilation_keeps_the_fused_operators(case):
    graph_codes = []

    def record_graph(graph_module, _):
        graph_codes.append(graph_module.print_readable(print_output=False))
        return graph_module

    torch.compiler.reset()
    tensors, labels = case.make_inputs()
    compute_scalar = bind_scalar_function(case, ops, labels)
    torch.compile(compute_scalar, backend=record_graph, fullgraph=True)(
        *[x.requires_grad_() for x in tensors]
    )
    assert "torch.ops.fastowl" in graph_codes[0]


def run_rank(rank, init_method):
    dist.init_process_group("gloo", init_method=init_method, rank=rank, world_size=2)
    local_rows = [slice(0, 11), slice(11, None)][rank]
    for case in (case for case in CASES if case.is_loss):
        (features, *others), labels = case.make_inputs(dtype=torch.float64)

        def compute_loss(x, rows=slice(None), group=None, inputs=(case, others, labels)):
            case, others, labels = inputs
            typed_tensors = zip(case.input_types[1:], others, strict=True)
            tensors = [x, *(y[rows] if name == "features" else y for name, y in typed_tensors)]
            return as_tuple(case.call(ops, tensors, labels[rows], 0.2, group=group))[0]

        def compute_local_loss(x):
            # Gradients are summed over the two ranks.
            return compute_loss(x, local_rows, dist.group.WORLD) / 2

        vector = features.flip(0)
        _, expected = torch.autograd.functional.vhp(compute_loss, features, vector)
        _, actual = torch.autograd.functional.vhp(
            compute_local_loss, features[local_rows], vector[local_rows]
        )
        assert_close(actual, expected[local_rows])
        assert_close(
            torch.func.grad(compute_local_loss)(features[local_rows]),
            torch.func.grad(compute_loss)(features)[local_rows],
        )
    dist.destroy_process_group()


def test_higher_order_and_functional_gradients_across_processes(tmp_path):
    torch.multiprocessing.spawn(run_rank, ((tmp_path / "group").as_uri(),), nprocs=2)
