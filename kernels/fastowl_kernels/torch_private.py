"""Wrappers for every private PyTorch call of the ops and kernels.

These calls may change in any PyTorch release. `tests/kernels/test_torch_private.py` compares each
with its public equivalent, and `tests/ops/test_interoperability.py` covers those on autograd state.
"""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Literal

import torch
from torch import Tensor
from torch.autograd import forward_ad

type Epilogue = Literal["none", "gelu", "swish"]

# oneDNN's `algorithm` argument for each fused activation. "none" selects the exact GELU.
_EPILOGUE_ALGORITHMS = {"none": "", "gelu": "none", "swish": ""}
# The stride, padding, dilation and group count of a 1 x 1 convolution.
_POINTWISE = [1, 1], [0, 0], [1, 1], 1


def disable_autocast() -> AbstractContextManager[None]:
    """Return a context that disables autocast on all devices, without `torch.autocast`'s setup."""
    context: AbstractContextManager[None] = torch._C._DisableAutocast()
    return context


def assert_async(condition: Tensor, message: str) -> None:
    """Assert the scalar `condition` on its device, without synchronizing with the host."""
    torch._assert_async(condition, message)


def is_transforming() -> bool:
    """Return whether a `torch.func` transform, forward-mode AD or `torch.export` is active."""
    # On torch 2.11, `is_exporting()` is also true under `torch.compile`, but its flag is not.
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or (torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True))
    )


# These two are called in every backward pass, so they have no Python wrapper.
# False for a tensor with a hidden batch dimension, from `vmap` or `is_grads_batched=True`.
has_storage: Callable[[Tensor], bool] = torch._C._has_storage
# Whether the running backward pass has `retain_graph=True`.
is_graph_retained: Callable[[], bool] = torch._C._autograd._get_current_graph_task_keep_graph


def get_versions(values: Sequence[object]) -> list[int]:
    """Return the in-place modification count of each value, or 0 if it tracks none."""
    try:
        return [getattr(x, "_version", 0) for x in values]
    except RuntimeError:
        return [x._version if isinstance(x, Tensor) and not x.is_inference() else 0 for x in values]


@cache
def find_mkl_thread_setter() -> Callable[[int], int] | None:
    """Return MKL's setter of the calling thread's thread count, if PyTorch exports it."""
    # MKL is linked statically, so threadpoolctl does not find it.
    return getattr(ctypes.CDLL(torch._C.__file__), "MKL_Set_Num_Threads_Local", None)


def apply_gelu_inplace(x: Tensor) -> None:
    """Overwrite `x` with its exact GELU."""
    torch.ops.aten.gelu_(x)


def pack_linear_weight(weight: Tensor) -> Tensor:
    """Reorder `weight` (N, K) into oneDNN's blocked layout, for `apply_onednn_linear`."""
    packed_weight: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight)
    return packed_weight


def apply_onednn_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, epilogue: Epilogue = "none"
) -> Tensor:
    """Compute `epilogue(x @ weight.T + bias)` on the CPU, for a dense or packed `weight`."""
    output: Tensor = torch.ops.mkldnn._linear_pointwise.default(
        x, weight, bias, epilogue, [], _EPILOGUE_ALGORITHMS[epilogue]
    )
    return output


def pack_int8_weight(weight: Tensor) -> Tensor:
    """Reorder an int8 `weight` (N, K) into oneDNN's blocked layout, for `apply_int8_linear`."""
    packed_weight: Tensor = torch.ops.onednn.qlinear_prepack(weight, None)
    return packed_weight


def apply_int8_linear(
    x: tuple[Tensor, float, int],
    weight: tuple[Tensor, Tensor, Tensor],
    bias: Tensor | None,
    dtype: torch.dtype,
    epilogue: Epilogue,
) -> Tensor:
    """Compute `epilogue(x @ weight.T + bias)` in `dtype` from quantized operands.

    Each operand is (values, scale, zero point): uint8 values with scalars for `x`, and packed
    values with one scale and zero point per output channel for `weight`.
    """
    output: Tensor = torch.ops.onednn.qlinear_pointwise.default(
        *x, *weight, bias, 1.0, 0, dtype, epilogue, [], _EPILOGUE_ALGORITHMS[epilogue]
    )
    return output


def pack_int8_convolution_weight(
    weight: Tensor, scales: Tensor, scale: float, zero_point: int
) -> Tensor:
    """Reorder an int8 `weight` (N, K) with `scales` (N,), for an input's quantization."""
    packed_weight: Tensor = torch.ops.onednn.qconv_prepack(
        weight[:, :, None, None],
        scales,
        scale,
        zero_point,
        *_POINTWISE,
        [1, weight.shape[1], 1, 256],
    )
    return packed_weight


def apply_int8_convolution(
    x: tuple[Tensor, float, int], weight: tuple[Tensor, Tensor, Tensor], bias: Tensor | None
) -> Tensor:
    """Compute `apply_int8_linear` as a 1 x 1 convolution, in float32 and with no epilogue."""
    values, *quantization = x
    image = values.reshape(1, 1, -1, values.shape[-1]).permute(0, 3, 1, 2)
    output: Tensor = torch.ops.onednn.qconv_pointwise.default(
        image, *quantization, *weight, bias, *_POINTWISE, 1.0, 0, torch.float32, "none", [], ""
    )
    return output.permute(0, 2, 3, 1).reshape(*values.shape[:-1], -1)


def weight_norm_backward(
    grad_output: Tensor, directions: Tensor, gains: Tensor, norms: Tensor
) -> tuple[Tensor, Tensor]:
    """Differentiate `gains * directions / norms` in one fused kernel.

    `norms` (M, 1) are the row norms of `directions` (M, D), and `grad_output` is contiguous.
    Returns the gradients of `directions` and of `gains` (M, 1).
    """
    gradients: tuple[Tensor, Tensor] = torch.ops.aten._weight_norm_interface_backward.default(
        grad_output, directions, gains, norms, 0
    )
    return gradients
