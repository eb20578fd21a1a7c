import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastowl import ops
from fastowl.ops import reference
from tests.ops.cases import MAX_ERROR_RATIO


def make_layers(backend, shape, layer_count=3, dtype=torch.float32, std=1.5):
    generator = torch.Generator().manual_seed(0)
    tensors = std * torch.randn(2, layer_count, *shape, generator=generator)
    return [list(layers) for layers in tensors.to(backend.device, dtype)]


def assert_matches_reference(queries, keys, residual=0.0):
    float64_layers = [[layer.double() for layer in layers] for layers in (queries, keys)]
    expected = reference.attention_rollout(*float64_layers, residual)
    baseline = reference.attention_rollout(queries, keys, residual)
    actual = ops.attention_rollout(queries, keys, residual)
    assert actual.dtype == torch.promote_types(baseline.dtype, torch.float32)
    min_error = torch.finfo(baseline.dtype).eps * expected.norm()
    if baseline.dtype == torch.float64:
        # PyTorch is its own reference here, so its error counts as one rounding of a score.
        min_error *= (queries[0] @ keys[0].mT).abs().max().clamp_min(1) / keys[0].shape[3] ** 0.5
    assert (actual - expected).norm() <= MAX_ERROR_RATIO * max(
        (baseline - expected).norm(), min_error
    )
    assert (actual - expected).abs().max() < 1e-4


@pytest.mark.parametrize("residual", [0.0, 0.5])
@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 3, 17, 80), (1, 2, 129, 64)], ids=str)
def test_matches_dense_reference(backend, shape, residual):
    for dtype in backend.dtypes:
        assert_matches_reference(*make_layers(backend, shape, dtype=dtype), residual)


@pytest.mark.parametrize("token_count", [197, 257, 577, 1370])
def test_common_vit_token_counts(backend, token_count):
    if backend.name == "interpreter" and token_count > 257:
        pytest.skip("too slow in the interpreter")
    assert_matches_reference(*make_layers(backend, (1, 2, token_count, 64), layer_count=2))


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 70), st.integers(1, 40)),
    layer_count=st.integers(1, 3),
    residual=st.floats(0, 1),
)
def test_weights_of_each_head_sum_to_one(backend, shape, layer_count, residual):
    weights = ops.attention_rollout(*make_layers(backend, shape, layer_count), residual)
    assert weights.shape == shape[:3]
    assert weights.min() >= 0
    torch.testing.assert_close(weights.sum(2), torch.ones_like(weights[:, :, 0]))


def test_large_magnitude_scores(backend):
    queries, keys = make_layers(backend, (1, 2, 40, 16), std=8)
    assert_matches_reference(queries, keys)
    assert_matches_reference([layer.abs() for layer in queries], [-layer.abs() for layer in keys])


def test_slices_of_a_fused_projection_stay_unchanged(backend):
    fused = torch.randn(3, 2, 40, 3, 4, 16, device=backend.device).permute(3, 0, 1, 4, 2, 5)
    original = fused.clone()
    assert_matches_reference(list(fused[0]), list(fused[1]))
    assert_matches_reference(
        [fused[0, 0, :1].expand(2, -1, -1, -1)] * 2, [fused[1, 0].mT.contiguous().mT] * 2
    )
    assert torch.equal(fused, original)


def test_nan_propagates_and_output_is_detached(backend):
    queries, keys = make_layers(backend, (2, 1, 40, 8))
    keys[1][0, 0, 5, 0] = torch.nan
    weights = ops.attention_rollout([layer.requires_grad_() for layer in queries], keys)
    assert weights[0].isnan().all()
    assert weights[1].isfinite().all()
    assert not weights.requires_grad


def test_autocast_and_compile_match_eager():
    queries, keys = map(list, torch.randn(2, 3, 2, 2, 40, 8))
    expected = ops.attention_rollout(queries, keys, 0.5)
    compiled = torch.compile(ops.attention_rollout, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(ops.attention_rollout(queries, keys, 0.5), expected)
    torch.testing.assert_close(compiled(queries, keys, 0.5), expected)


def test_invalid_arguments_raise():
    layer = torch.ones(1, 2, 3, 4)
    for arguments, expected_message in [
        (([], []), "one tensor per layer"),
        (([layer], [layer, layer]), "got 1 and 2"),
        (([layer[0]], [layer[0]]), r"queries\[0\] must have 4 dimensions"),
        (([layer], [layer[:, :, :2]]), r"keys\[0\] must have the shape"),
        (([layer], [layer], 1.5), "residual"),
    ]:
        with pytest.raises(ValueError, match=expected_message):
            ops.attention_rollout(*arguments)
