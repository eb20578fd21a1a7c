"""The ops contract for `sinkhorn`, which has no gradient."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from fastowl import ops
from fastowl.ops import reference
from tests.ops.cases import MAX_ERROR_RATIO, get_case
from tests.ops.test_contract import SIZES
from tests.ops.test_interoperability import FunctionModule, assert_standard_operators


def make_inputs(*size, **options):
    return get_case("logits").make_inputs(*size, **options)[0]


def assert_matches_reference(features, prototypes, temperature=0.05, iterations=3):
    inputs = features.clone(), prototypes.clone()
    actual = ops.sinkhorn(features, prototypes, temperature, iterations)
    expected = reference.sinkhorn(features.double(), prototypes.double(), temperature, iterations)
    baseline = reference.sinkhorn(features, prototypes, temperature, iterations)
    assert actual.dtype == torch.promote_types(features.dtype, torch.float32)
    assert actual.shape == expected.shape
    logit_error = torch.finfo(actual.dtype).eps / temperature * expected.norm()
    bound = MAX_ERROR_RATIO * max((baseline - expected).norm(), logit_error)
    assert (actual - expected).norm() <= bound
    assert all(map(torch.equal, inputs, (features, prototypes)))


@pytest.mark.parametrize("size", SIZES, ids=str)
def test_sizes(backend, size):
    assert_matches_reference(*make_inputs(*size, device=backend.device))


def test_dtypes_strides_and_zero_vectors(backend):
    for dtype in backend.dtypes:
        features, prototypes = make_inputs(dtype=dtype, device=backend.device)
        if dtype != torch.float16:  # There, `F.normalize` returns NaN.
            features[1] = prototypes[2] = 0
        assert_matches_reference(features.T.contiguous().T[:, ::2], prototypes[:, 12:])


@pytest.mark.parametrize("temperature", [0.04, 0.01, 0.001])
@pytest.mark.parametrize("geometry", ["equal", "antipodal", "outliers"])
def test_low_temperatures(backend, temperature, geometry):
    features, prototypes = (1 + 0.1 * x for x in make_inputs(device=backend.device))
    if geometry == "equal":
        features, prototypes = torch.ones_like(features), torch.ones_like(prototypes)
    elif geometry == "antipodal":
        prototypes *= -1
    else:
        features[:3] *= -1
        prototypes[:9] *= -1
    assert_matches_reference(features, prototypes, temperature)


@given(row_count=st.integers(1, 200), class_count=st.integers(1, 200))
def test_many_iterations_balance_rows_and_columns(row_count, class_count):
    assignments = ops.sinkhorn(*make_inputs(row_count, class_count), 0.2, 100)
    assert_close(assignments.sum(1), torch.ones(row_count))
    expected_totals = torch.full((class_count,), row_count / class_count)
    assert_close(assignments.sum(0), expected_totals, rtol=1e-4, atol=0)


@pytest.mark.parametrize("temperature", [0.05, 0.01])
def test_nan_propagates(backend, temperature):
    features, prototypes = make_inputs(device=backend.device)
    features[2, 3] = torch.nan
    assert ops.sinkhorn(features, prototypes, temperature).isnan().all()


def test_autocast_gives_float32_without_gradient(backend):
    features, prototypes = make_inputs(device=backend.device)
    temperature = torch.tensor(0.5, device=backend.device, requires_grad=True)
    with torch.autocast(backend.device, torch.bfloat16):
        actual = ops.sinkhorn(features.bfloat16(), prototypes.requires_grad_(), temperature)
    assert not actual.requires_grad
    assert_close(actual, reference.sinkhorn(features, prototypes, 0.5), rtol=0.02, atol=0)


def test_compile_vmap_and_export():
    features, prototypes = make_inputs()
    expected = ops.sinkhorn(features, prototypes)
    compiled = torch.compile(ops.sinkhorn, fullgraph=True, backend="aot_eager")
    assert_close(compiled(features, prototypes), expected)
    assert_close(torch.func.vmap(ops.sinkhorn)(features[None], prototypes[None])[0], expected)
    program = torch.export.export(
        FunctionModule(lambda x: ops.sinkhorn(*x)), ([features, prototypes],)
    )
    assert_standard_operators(program)
    assert_close(program.module()([features, prototypes]), expected)


def test_invalid_arguments_raise():
    features, prototypes = make_inputs()
    with pytest.raises(ValueError, match="iterations must be at least 1"):
        ops.sinkhorn(features, prototypes, iterations=0)
    with pytest.raises(ValueError, match="temperature must be positive"):
        ops.sinkhorn(features, prototypes, 0)
    with pytest.raises(ValueError, match="feature dimension"):
        ops.sinkhorn(features, prototypes.T)
