"""Zero-copy conversion of NumPy and CuPy arrays through DLPack."""

import sys
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack


def to_tensor(name: str, array: Any) -> Tensor:
    """Return a tensor that shares the memory of `array`, unless its strides require a copy.

    Raises:
        TypeError: If `array`, the parameter called `name`, does not support DLPack.
    """
    if isinstance(array, Tensor):
        return array
    if not hasattr(array, "__dlpack__"):
        raise TypeError(
            f"{name} must be a tensor, or a NumPy or CuPy array, got {type(array).__name__}"
        )
    if any(stride < 0 or stride % array.itemsize for stride in getattr(array, "strides", ())):
        array = array.copy()  # PyTorch has no such strides, and aborts on negative ones.
    return from_dlpack(array)


def convert_like[Array](tensor: Tensor, template: Array) -> Array:
    """Return `tensor` as an array of the library of `template`. bfloat16 arrays become float32."""
    if isinstance(template, Tensor):
        return cast("Array", tensor)
    # The last base class that exports DLPack is the library's own, even for a subclass.
    array_class = [base for base in type(template).__mro__ if hasattr(base, "__dlpack__")][-1]
    module = sys.modules[array_class.__module__.partition(".")[0]]
    exportable = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
    return cast("Array", module.from_dlpack(exportable.detach()))
