"""Edge cases on which published loss implementations have failed, on every backend."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from fastowl import ops
from fastowl.ops import reference
from fastowl_kernels import matmul_topk
from fastowl_kernels.common import MIN_UNSHIFTED_TEMPERATURE
from tests.ops.cases import (
    CONTRASTIVE_CASES,
    POOLING,
    TWO_VIEWS,
    add_gradient_outputs,
    as_tuple,
    assert_matches_reference,
    compute_weighted_sum,
    get_case,
    parametrize_cases,
    run_forward_backward,
)

SIZES = [
    (1, 1, 5),
    (2, 2, 2),
    (3, 3, 3),
    (127, 129, 16),
    (129, 127, 130),
    (252, 507, 123),
    (5, 3, 4096),
]


@parametrize_cases()
@pytest.mark.parametrize("size", SIZES, ids=str)
def test_sizes(backend, case, size):
    assert_matches_reference(case, *case.make_inputs(*size, device=backend.device))


@parametrize_cases()
@pytest.mark.parametrize("feature_dim", [40, 200, 300])
def test_dtypes(backend, case, feature_dim):
    for dtype in backend.dtypes:
        tensors, labels = case.make_inputs(70, 75, feature_dim, dtype=dtype, device=backend.device)
        value = assert_matches_reference(case, tensors, labels)[0]
        assert value.dtype == (torch.promote_types(dtype, torch.float32) if case.is_loss else dtype)


@parametrize_cases()
def test_autocast_with_float32_prototypes(backend, case):
    for half_dtype in set(backend.dtypes) - {torch.float32, torch.float64}:
        tensors, labels = case.make_inputs(device=backend.device)
        tensors[0] = tensors[0].to(half_dtype)
        value, *rest = assert_matches_reference(case, tensors, labels, autocast=half_dtype)
        assert value.dtype == (torch.float32 if case.is_loss else half_dtype)
        assert [grad.dtype for grad in rest[-len(tensors) :]] == [x.dtype for x in tensors]


@parametrize_cases(lambda case: case.is_loss)
def test_loss_scaling_prevents_float16_gradient_underflow(backend, case):
    tensors, labels = case.make_inputs(dtype=torch.float16, device=backend.device)
    tensors = [x * 4000 for x in tensors]

    def compute_gradient(module, inputs):
        call = lambda x, t: as_tuple(case.call(module, x, labels, t))[0] * 2.0**14  # noqa: E731
        return run_forward_backward(call, inputs, 1.0)[1].double()

    expected = compute_gradient(reference, [x.double() for x in tensors])
    assert (compute_gradient(ops, tensors) - expected).norm() < 0.01 * expected.norm()


@parametrize_cases()
@settings(max_examples=8)
@given(data=st.data())
def test_any_shape_layout_and_dtype(backend, case, data):
    size = [data.draw(st.integers(minimum, 90)) for minimum in (8, 8, 8)]
    dtype = data.draw(st.sampled_from(backend.dtypes))
    tensors, labels = case.make_inputs(*size, dtype=dtype, device=backend.device)
    layouts = [
        lambda x: x,
        lambda x: x.mT.contiguous().mT,
        lambda x: torch.cat([x, x], -1)[..., x.shape[-1] :],
        lambda x: x.repeat_interleave(2, -1)[..., ::2],
    ]
    tensors = [data.draw(st.sampled_from(layouts))(x) for x in tensors]
    labels = labels.repeat_interleave(2)[::2]
    assert_matches_reference(case, tensors, labels, data.draw(st.sampled_from([0.07, 0.5, 1.0])))


@parametrize_cases()
def test_expanded_input_and_stride_zero_grad_output(backend, case):
    tensors, labels = case.make_inputs(device=backend.device)
    if len(tensors) > 1:
        tensors[0] = tensors[0][:1].expand_as(tensors[0])
    options = {"reduction": "none"} if case.is_loss else {}

    def sum_outputs(module, x, y, t):
        return sum(output.sum() for output in as_tuple(case.call(module, x, y, t, **options)))

    assert_matches_reference(case._replace(call=sum_outputs), tensors, labels)


@parametrize_cases(lambda case: case.has_temperature)
@pytest.mark.parametrize("temperature", [MIN_UNSHIFTED_TEMPERATURE, 0.01, 0.001])
@pytest.mark.parametrize("geometry", ["random", "equal", "simplex", "antipodal", "mixed"])
def test_low_temperatures(backend, case, temperature, geometry):
    tensors, labels = case.make_inputs(70, 70, 140, device=backend.device)
    simplex_vertices = torch.eye(140, device=backend.device) - 1 / 140
    if geometry == "equal":
        tensors = [torch.ones_like(x) for x in tensors]
    elif geometry == "simplex":  # Every similarity is below 0, the value of a padded entry.
        tensors = [simplex_vertices[i % 2 :: 2] + 1e-3 * x for i, x in enumerate(tensors)]
    elif geometry == "antipodal":
        tensors = [(-1) ** i + 0.1 * x for i, x in enumerate(tensors)]
    elif geometry == "mixed":  # Only some rows have near-duplicates, so no shared shift is safe.
        for x in tensors:
            x[50:] = 1 + 0.05 * x[50:]
    assert_matches_reference(case, tensors, labels, temperature)


@parametrize_cases(
    lambda case: (
        case.name in ("info_nce", "alignment", "one_way", "cross_entropy", "margins", "sigmoid")
    )
)
def test_near_zero_loss(backend, case):
    for dtype in backend.dtypes:
        (a, b), _ = case.make_inputs(70, 70, 64, dtype=dtype, device=backend.device)
        assert_matches_reference(case, [a, a + 0.3 * b], torch.arange(70, device=a.device), 0.07)


@parametrize_cases(lambda case: case.has_temperature)
def test_learned_temperature(backend, case):
    temperature = torch.tensor([0.2], device=backend.device)
    assert_matches_reference(case, *case.make_inputs(device=backend.device), temperature)


@parametrize_cases(lambda case: case.name in CONTRASTIVE_CASES)
def test_operator_of_the_compiled_path(backend, case, monkeypatch):
    """Eager calls on Triton bypass the operator that `torch.compile` calls."""
    kernels = ops.backend.select_backend(torch.device(backend.device), torch.float32)
    monkeypatch.setattr("fastowl.ops.contrastive.torch_backend", kernels)
    temperature = torch.tensor(0.2, device=backend.device)
    assert_matches_reference(case, *case.make_inputs(device=backend.device), temperature)


@parametrize_cases(lambda case: case.has_temperature)
def test_only_temperature_requires_grad(backend, case):
    tensors, labels = case.make_inputs(device=backend.device)
    gradients = []
    for module in (ops, reference):
        temperature = torch.tensor(0.2, device=backend.device, requires_grad=True)
        compute_weighted_sum(as_tuple(case.call(module, tensors, labels, temperature))).backward()
        gradients.append(temperature.grad)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=0)


@parametrize_cases()
def test_zero_vector(backend, case):
    tensors, labels = case.make_inputs(device=backend.device)
    tensors[0][1] = tensors[-1][2] = 0
    assert_matches_reference(case, tensors, labels)


@parametrize_cases()
@pytest.mark.parametrize("temperature", [0.1, 0.01])
def test_nan_propagates(backend, case, temperature):
    for input_index in range(len(case.input_types)):
        tensors, labels = case.make_inputs(device=backend.device)
        tensors[input_index][2, 3] = torch.nan
        results = run_forward_backward(
            lambda x, t, y=labels: case.call(ops, x, y, t), tensors, temperature
        )
        assert results[0].isnan().any()
        assert results[-len(tensors)].isnan().any()


@pytest.mark.parametrize(
    "labels",
    [
        [0, 1, 1, 3],
        [5, 5, 5],
        [0, -1, 0, -1, 2, 2, -7],
        [10**12] * 40 + [10**12 + 2**32] * 2 + [*range(38)],
    ],
    ids=["singleton", "one-class", "unlabeled", "large-values"],
)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_supcon_labels(backend, labels, reduction):
    tensors, _ = get_case("supcon").make_inputs(len(labels), device=backend.device)
    labels = torch.tensor(labels, device=backend.device)
    assert_matches_reference(get_case("supcon"), tensors, labels, reduction=reduction)


@pytest.mark.parametrize(
    ("name", "labels"),
    [("supcon", [0, 1, 2]), *[(name, [-1] * 3) for name in ("supcon", "cross_entropy", "margins")]],
)
def test_no_positive_gives_differentiable_zero(backend, name, labels):
    tensors, _ = get_case(name).make_inputs(3, device=backend.device)
    labels = torch.tensor(labels, device=backend.device)
    results = run_forward_backward(
        lambda x, t: get_case(name).call(ops, x, labels, t), tensors, 0.1
    )
    assert all(not result.any() for result in results)


@parametrize_cases(lambda case: case.has_labels)
def test_unlabeled_rows_are_ignored(backend, case):
    tensors, labels = case.make_inputs(90, device=backend.device)
    labels[::3] = -1
    expected = assert_matches_reference(case, tensors, labels)
    tensors[0][::3] = torch.nan
    actual = run_forward_backward(lambda x, t: case.call(ops, x, labels, t), tensors, 0.1)
    torch.testing.assert_close(actual, expected)


@parametrize_cases(lambda case: case.is_loss)
@pytest.mark.parametrize("reduction", ["none", "sum"])
@pytest.mark.parametrize("temperature", [0.1, 0.002])
def test_reductions(backend, case, reduction, temperature):
    tensors, labels = case.make_inputs(70, 80, device=backend.device)
    assert_matches_reference(case, tensors, labels, temperature, reduction=reduction)


@parametrize_cases()
def test_some_or_no_inputs_require_grad(backend, case):
    tensors, labels = case.make_inputs(70, device=backend.device)
    results = run_forward_backward(lambda x, t: case.call(ops, x, labels, t), tensors, 0.1)
    for input_index, expected in enumerate(results[-len(tensors) :]):
        leaves = [x.detach().requires_grad_(i == input_index) for i, x in enumerate(tensors)]
        compute_weighted_sum(as_tuple(case.call(ops, leaves, labels, 0.1))).backward()
        torch.testing.assert_close(leaves[input_index].grad, expected)
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            value = as_tuple(case.call(ops, tensors, labels, 0.1))[0]
        assert not value.requires_grad
        torch.testing.assert_close(value, results[0].detach())


@parametrize_cases(lambda case: case.name not in ("info_nce", "supcon", "feature_distillation"))
def test_unrequested_gradients_run_no_matmul(case):
    def count_matmuls(grad_input_count):
        tensors, labels = case.make_inputs()
        for x in tensors[len(tensors) - grad_input_count :]:
            x.requires_grad_()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            value = compute_weighted_sum(as_tuple(case.call(ops, tensors, labels, 0.1)))
            if grad_input_count:
                value.backward()
        return sum(
            event.name in ("aten::mm", "aten::addmm", "aten::bmm") for event in profile.events()
        )

    assert count_matmuls(0) < count_matmuls(1) < count_matmuls(len(case.input_types))


@parametrize_cases()
def test_repeated_backward_has_no_side_effects(backend, case):
    tensors, labels = case.make_inputs(device=backend.device)
    copies = [x.clone() for x in (*tensors, labels)]
    rng_state = torch.get_rng_state()
    leaves = [x.requires_grad_() for x in tensors]
    total = compute_weighted_sum(as_tuple(case.call(ops, leaves, labels, 0.1)))
    first = torch.autograd.grad(total, leaves, retain_graph=True)
    expected_gradients = [grad.clone() for grad in first]
    for grad in first:
        grad.zero_()
    assert all(map(torch.equal, expected_gradients, torch.autograd.grad(total, leaves)))
    assert all(map(torch.equal, copies, (*tensors, labels)))
    assert torch.equal(rng_state, torch.get_rng_state())


@parametrize_cases()
def test_second_order_gradients(backend, case):
    tensors, labels = case.make_inputs(device=backend.device)
    labels[::5] = -1
    temperature = torch.tensor(0.2, device=backend.device) if case.has_temperature else 0.2
    for reduction in ("mean", "sum", "none") if case.is_loss else (None,):
        options = {"reduction": reduction} if reduction else {}
        assert_matches_reference(
            add_gradient_outputs(case), tensors, labels, temperature, **options
        )


@parametrize_cases(lambda case: case.is_loss)
def test_losses_support_inplace_modification(case):
    tensors, labels = case.make_inputs()
    for reduction in ("mean", "none"):
        leaf = tensors[0].detach().requires_grad_()
        outputs = case.call(ops, [leaf, *tensors[1:]], labels, 0.1, reduction=reduction)
        as_tuple(outputs)[0].mul_(0).sum().backward()
        assert not leaf.grad.any()


def test_logits_support_inplace_modification(backend):
    (a, b), _ = get_case("logits").make_inputs(70, 70, device=backend.device)
    ops.cosine_logits(a.requires_grad_(), b, 1.0).mul_(0).sum().backward()
    assert not a.grad.any()


@pytest.mark.parametrize(("size", "k"), [((1, 1, 4), 1), ((9, 40, 8), 40), ((130, 9001, 16), 5)])
def test_topk(backend, size, k):
    if backend.name == "interpreter":
        size = (size[0], min(size[1], 700), size[2])
    (a, b), _ = get_case("logits").make_inputs(*size, device=backend.device)
    a, b = a + 4, b - 4  # Every cosine is negative.
    scores, indices = ops.cosine_topk(a, b, k)
    torch.testing.assert_close(scores, reference.cosine_topk(a, b, k)[0])
    cosines = F.normalize(a) @ F.normalize(b).T
    torch.testing.assert_close(cosines.gather(1, indices), scores)
    assert all(len(set(row)) == k for row in indices.tolist())


@given(data=st.data(), k=st.integers(1, 9))
def test_matmul_topk_with_ties_and_infinities(data, k):
    values = st.sampled_from([-torch.inf, -1.0, 0.0, 1.0, torch.inf][data.draw(st.booleans()) :])
    b = torch.tensor(data.draw(st.lists(values, min_size=k, max_size=12)))[:, None]
    scores, indices = matmul_topk(torch.ones(2, 1), b, k)
    assert torch.equal(scores[0], b[:, 0].topk(k).values)
    assert torch.equal(scores, b[indices, 0])
    assert len(set(indices[0].tolist())) == k


def test_topk_gradients_and_nan(backend):
    case = get_case("logits")._replace(call=lambda module, x, y, t: module.cosine_topk(*x, 3)[0])
    tensors, labels = case.make_inputs(20, 300, device=backend.device)
    assert_matches_reference(case, tensors, labels)
    tensors[1][7, 0] = torch.nan
    assert ops.cosine_topk(*tensors, 3)[0].isnan().any(1).all()


@parametrize_cases()
def test_invalid_arguments_raise(case):
    tensors, labels = case.make_inputs()

    def assert_raises(error_type, expected_message, *, x=tensors, y=labels, t=0.1, **options):
        with pytest.raises(error_type, match=expected_message):
            case.call(ops, x, y, t, **options)

    first, *rest = tensors
    assert_raises(ValueError, r"^\w+ must have \d dimensions", x=[first[0], *rest])
    assert_raises(ValueError, "must not be empty", x=[first[:0], *rest])
    assert_raises(TypeError, "floating-point", x=[first.long(), *rest])
    assert_raises(TypeError, "must be a tensor", x=[first.tolist(), *rest])
    if rest:
        assert_raises(ValueError, "feature dimension", x=[first[..., 1:], *rest])
        assert_raises(ValueError, "device", x=[first.to("meta"), *rest])
    if case.input_types[:2] in (TWO_VIEWS, POOLING):
        assert_raises(ValueError, "batch size", x=[first[1:], *rest])
    if case.has_temperature:
        for temperature in (0, -1.0, float("nan"), torch.tensor(0.0)):
            assert_raises(ValueError, "temperature must be positive", t=temperature)
        assert_raises(ValueError, "one element", t=torch.ones(2))
    if case.has_labels:
        assert_raises(ValueError, "labels must have shape", y=labels[1:])
        assert_raises(TypeError, "labels must have an integer", y=labels.float())
    if case.is_loss:
        assert_raises(ValueError, "reduction", reduction="average")


def test_out_of_range_label_raises():
    with pytest.raises(ValueError, match="below the number of prototypes"):
        ops.cosine_cross_entropy(torch.ones(2, 4), torch.ones(3, 4), torch.tensor([0, 3]), 0.1)


@pytest.mark.parametrize("k", [0, 4])
def test_topk_rejects_out_of_range_k(k):
    with pytest.raises(ValueError, match="k must be"):
        ops.cosine_topk(torch.ones(2, 4), torch.ones(3, 4), k)
