"""Each private PyTorch call against its public equivalent, to detect changes in new releases."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from fastowl_kernels import has_onednn, torch_private

ROOT = Path(__file__).parents[2]
ACTIVATIONS = {"none": lambda x: x, "gelu": F.gelu, "swish": F.silu}


def make_tensors(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def test_disable_autocast_applies_only_inside_its_context():
    x = torch.ones(2, 2)
    with torch.autocast("cpu", torch.bfloat16):
        with torch_private.disable_autocast():
            assert (x @ x).dtype == torch.float32
        assert (x @ x).dtype == torch.bfloat16


def test_assert_async_raises_only_for_false():
    torch_private.assert_async(torch.tensor(True), "unused message")
    with pytest.raises(RuntimeError, match="expected message"):
        torch_private.assert_async(torch.tensor(False), "expected message")


def test_inplace_gelu_matches_gelu():
    (x,) = make_tensors((3, 5))
    expected = F.gelu(x)
    torch_private.apply_gelu_inplace(x)
    torch.testing.assert_close(x, expected)


@pytest.mark.skipif(not has_onednn(torch.float32), reason="needs oneDNN and AVX")
@pytest.mark.parametrize("epilogue", ACTIVATIONS)
@pytest.mark.parametrize("pack_weight", [False, True])
def test_onednn_linear_matches_linear(epilogue, pack_weight):
    x, weight, bias = make_tensors((2, 9, 24), (40, 24), (40,))
    expected = ACTIVATIONS[epilogue](F.linear(x, weight, bias))
    if pack_weight:
        weight = torch_private.pack_linear_weight(weight)
    torch.testing.assert_close(
        torch_private.apply_onednn_linear(x, weight, bias, epilogue), expected
    )


@pytest.mark.skipif(not has_onednn(torch.float32), reason="needs oneDNN and AVX")
@pytest.mark.parametrize("epilogue", ACTIVATIONS)
def test_int8_linear_matches_dequantized_linear(epilogue):
    generator = torch.Generator().manual_seed(0)
    # 7-bit inputs cannot saturate oneDNN's 16-bit partial sums on CPUs without VNNI.
    x = torch.randint(0, 128, (9, 24), generator=generator, dtype=torch.uint8)
    weight = torch.randint(-127, 128, (40, 24), generator=generator, dtype=torch.int8)
    weight_scales, (bias,) = torch.linspace(0.001, 0.004, 40), make_tensors((40,))
    actual = torch_private.apply_int8_linear(
        (x, 0.02, 60),
        (torch_private.pack_int8_weight(weight), weight_scales, torch.zeros(40, dtype=torch.int64)),
        bias,
        torch.float32,
        epilogue,
    )
    expected = F.linear(0.02 * (x.float() - 60), weight * weight_scales[:, None], bias)
    torch.testing.assert_close(actual, ACTIVATIONS[epilogue](expected))


def test_weight_norm_backward_matches_autograd():
    grad_output, directions, gains = make_tensors((5, 7), (5, 7), (5, 1))
    norms = directions.norm(dim=1, keepdim=True)
    actual = torch_private.weight_norm_backward(grad_output, directions, gains, norms)
    leaves = directions.requires_grad_(), gains.requires_grad_()
    expected = torch.autograd.grad(gains * F.normalize(directions, dim=1), leaves, grad_output)
    torch.testing.assert_close(actual, expected)


def test_other_op_and_kernel_modules_make_no_private_call():
    paths = [*ROOT.glob("fastowl/ops/*.py"), *ROOT.glob("kernels/fastowl_kernels/**/*.py")]
    pattern = re.compile(r"\btorch\.(_[A-Za-z]|ops\.(?!fastowl))")
    assert [path.name for path in paths if pattern.search(path.read_text())] == ["torch_private.py"]
