"""Declaration and launch of Triton kernels."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

type Kernel = Any  # Triton's compiled functions have no static type.

# Unless this is set, Triton 3.9 warns and Triton 3.10 stops emitting fused multiply-adds.
COMPILER_OPTIONS = {"enable_fp_fusion": True}
_NO_CONTEXT = nullcontext()


class Hardware(NamedTuple):
    """The device properties that select tiles. Shared memory is the limit for one program."""

    multiprocessor_count: int
    memory_bytes: int
    shared_memory_bytes: int

    @property
    def has_hopper_shared_memory(self) -> bool:
        return self.shared_memory_bytes >= 227 * 1024


@cache
def get_hardware(device: torch.device) -> Hardware:
    properties = torch.cuda.get_device_properties(device)
    shared_memory_bytes = properties.shared_memory_per_block_optin
    return Hardware(properties.multi_processor_count, properties.total_memory, shared_memory_bytes)


def jit(*unspecialized_parameters: str) -> Callable[[Callable[..., Any]], Kernel]:
    """Return `triton.jit`, set not to recompile for new values of `unspecialized_parameters`."""
    decorator: Callable[[Callable[..., Any]], Kernel] = triton.jit(
        do_not_specialize=unspecialized_parameters
    )
    return decorator


def use_device(x: Tensor) -> AbstractContextManager[Any]:
    """Return a context in which kernels launch on the device of `x`."""
    index = x.get_device()
    return (
        _NO_CONTEXT
        if index < 0 or index == torch.cuda.current_device()
        else torch.cuda.device(index)
    )


def launch_kernel(kernel: Kernel, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> Any:
    """Launch `kernel` in the current stream of the device of its first argument.

    Returns the compiled kernel, or `None` in the interpreter.
    """
    with use_device(arguments[0]):
        return kernel[grid](*arguments, **COMPILER_OPTIONS, **constants)


class BoundKernel:
    """A kernel with a fixed grid and fixed trailing arguments, which skips Triton's dispatch.

    Every call must be on the same device, made current, and pass leading arguments of the same
    types and alignments.
    """

    def __init__(self, kernel: Kernel, grid: tuple[int, ...], **fixed: Any) -> None:
        self.kernel, self.grid, self.fixed = kernel, (*grid, 1, 1)[:3], fixed
        self.trailing = [fixed[name] for name in kernel.arg_names if name in fixed]
        self.runner: Callable[..., None] | None = None

    def __call__(self, *leading: Any) -> None:
        if self.runner:
            self.runner(*leading, *self.trailing)
        elif compiled := launch_kernel(self.kernel, self.grid, *leading, **self.fixed):
            self.runner = compiled[self.grid]


def get_dot_precision(dtype: torch.dtype) -> str:
    """Return `input_precision` for `tl.dot`: TF32 only if PyTorch's matmuls may use it."""
    allows_tf32 = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allows_tf32 else "ieee"


def ensure_contiguous_rows(x: Tensor) -> Tensor:
    """Copy `x` unless its last stride is 1. The kernels accept any other strides."""
    return x if x.stride(-1) == 1 else x.contiguous()
