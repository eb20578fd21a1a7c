"""Registration of kernels as `torch.ops.fastowl` operators, which are opaque to `torch.compile`.

This module holds the operators that several ops share. The others are registered beside their
autograd function.
"""

from collections.abc import Callable
from functools import wraps

import torch
from torch import Tensor

import fastowl_kernels
from fastowl.ops import backend
from fastowl_kernels.buffers import allocate_tensor
from fastowl_kernels.common import get_accumulation_dtype
from fastowl_kernels.torch_private import disable_autocast

_LIBRARY = torch.library.Library("fastowl", "DEF")


def register_operator[**P, R](
    fake_kernel: Callable[..., object],
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Return a decorator that registers a function as `torch.ops.fastowl.<its name>`.

    The schema is inferred from the function's annotations. The function runs with autocast
    disabled, and must not mutate or return its inputs. Outputs may share memory only if it returns
    them in a list.

    Args:
        fake_kernel: Takes the same arguments and returns uninitialized outputs of the correct
            shapes and dtypes, for tracing.
    """

    def register_kernel(kernel: Callable[P, R]) -> Callable[P, R]:
        def run_without_autocast(*args: P.args, **kwargs: P.kwargs) -> R:
            with disable_autocast():
                return kernel(*args, **kwargs)

        def run_without_aliases(*args: P.args, **kwargs: P.kwargs) -> object:
            outputs = run_without_autocast(*args, **kwargs)
            if isinstance(outputs, list):
                return [x.clone() if x.storage_offset() else x for x in outputs]
            return outputs

        name = kernel.__name__
        _LIBRARY.define(name + torch.library.infer_schema(kernel, mutates_args=()))
        _LIBRARY.impl(name, run_without_aliases, "CompositeExplicitAutograd")
        torch.library.register_fake(f"fastowl::{name}", fake_kernel, lib=_LIBRARY)
        operator: Callable[P, R] = getattr(torch.ops.fastowl, name).default

        @wraps(kernel)
        def call_operator(*args: P.args, **kwargs: P.kwargs) -> R:
            # Eager calls bypass the dispatcher, whose overhead is measurable on small batches.
            function = operator if torch.compiler.is_compiling() else run_without_autocast
            return function(*args, **kwargs)

        return call_operator

    return register_kernel


def allocate_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Allocate a fake kernel's output with the shape of `x`, contiguous whatever its strides."""
    return x.new_empty(x.shape, dtype=dtype)


def allocate_row_statistic(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Allocate a fake kernel's output (M, 1) for `x` (M, D), in the accumulation dtype."""
    return x.new_empty(x.shape[0], 1, dtype=get_accumulation_dtype(dtype))


@register_operator(lambda x, scale, dtype: allocate_like(x, dtype))
def scale_tensor(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.mul(x, scale, out=allocate_tensor(x.shape, dtype, x.device))


@register_operator(lambda x, dtype: (allocate_like(x, dtype), allocate_row_statistic(x, dtype)))
def l2_normalize_forward(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return backend.select_backend(x.device, dtype).l2_normalize_forward(x, dtype)


@register_operator(
    lambda x, norms, grad_output, scale, dtype: (allocate_like(x, dtype), allocate_like(norms))
)
def l2_normalize_backward(
    normalized: Tensor, norms: Tensor, grad_output: Tensor, scale: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    kernels = backend.select_backend(normalized.device, normalized.dtype)
    return kernels.l2_normalize_backward(normalized, norms, grad_output, scale, dtype)


@register_operator(lambda a, b: a.new_empty(a.shape[0], b.shape[1]))
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return fastowl_kernels.matmul(a, b)


@register_operator(lambda a, b: a.new_empty(*a.shape[:2], b.shape[2]))
def batched_matmul(a: Tensor, b: Tensor) -> Tensor:
    return torch.bmm(a, b, out=allocate_tensor((*a.shape[:2], b.shape[2]), a.dtype, a.device))
