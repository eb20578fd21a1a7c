"""Argument validation that never synchronizes with a GPU. `name` is the parameter's name."""

import math
from numbers import Real
from typing import Literal

import torch
from torch import Tensor

from fastowl.utils.validation import validate_choice
from fastowl_kernels.common import get_accumulation_dtype
from fastowl_kernels.torch_private import assert_async, is_transforming

type Reduction = Literal["mean", "sum", "none"]
type Temperature = float | Tensor

_FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def validate_float_tensor(name: str, x: object, ndim: int = 2) -> None:
    """Require a non-empty floating-point tensor with `ndim` dimensions."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.dtype not in _FLOAT_DTYPES:
        raise TypeError(f"{name} must have a floating-point dtype, got {x.dtype}")
    if x.ndim != ndim:
        raise ValueError(f"{name} must have {ndim} dimensions, got shape {tuple(x.shape)}")
    if x.numel() == 0:
        raise ValueError(f"{name} must not be empty, got shape {tuple(x.shape)}")


def validate_same_feature_dim(
    name: str, x: Tensor, other_name: str, other: Tensor, ndim: int = 2
) -> None:
    """Require two floating-point tensors with the same device and last dimension."""
    validate_float_tensor(name, x, ndim)
    validate_float_tensor(other_name, other, ndim)
    validate_same_device(name, x, other_name, other)
    if x.shape[-1] != other.shape[-1]:
        raise ValueError(
            f"{other_name} must have the feature dimension of {name}, {x.shape[-1]}, "
            f"got {other.shape[-1]}"
        )


def validate_paired_batches(
    name: str, x: Tensor, other_name: str, other: Tensor, ndim: int = 2
) -> None:
    """Require two floating-point tensors with the same device, batch size and last dimension."""
    validate_float_tensor(name, x, ndim)
    # Validation is a measurable part of a small GPU call, so the usual case returns early.
    is_same_type = ndim == 2 and isinstance(other, Tensor) and other.dtype is x.dtype
    if is_same_type and other.shape == x.shape and other.device == x.device:
        return
    validate_same_feature_dim(name, x, other_name, other, ndim)
    if x.shape[0] != other.shape[0]:
        raise ValueError(
            f"{other_name} must have the batch size of {name}, {x.shape[0]}, got {other.shape[0]}"
        )


def validate_labels(labels: Tensor, features: Tensor) -> Tensor:
    """Require one integer label per row of `features`, and return the labels as int64."""
    if not isinstance(labels, Tensor):
        raise TypeError(f"labels must be a tensor, got {type(labels).__name__}")
    if labels.is_floating_point() or labels.is_complex():
        raise TypeError(f"labels must have an integer dtype, got {labels.dtype}")
    if labels.shape != features.shape[:1]:
        raise ValueError(
            f"labels must have shape ({features.shape[0]},), one for each row of features, "
            f"got {tuple(labels.shape)}"
        )
    validate_same_device("features", features, "labels", labels)
    return labels.long()


def assert_labels_in_range(labels: Tensor, prototypes: Tensor) -> None:
    """Require every label to be below the row count of `prototypes`, with `assert_false`."""
    message = "labels must be below the number of prototypes"
    assert_false(labels.max() >= prototypes.shape[0], message)


def validate_temperature(
    name: str, value: Temperature, device: torch.device, matmul_dtype: torch.dtype
) -> Tensor:
    """Require a positive scalar, and convert it as `validate_scalar` does."""
    if isinstance(value, Tensor):
        if value.numel() == 1:
            assert_false(value.detach() <= 0, f"{name} must be positive")
    elif isinstance(value, float | int | Real) and not value > 0:
        raise ValueError(f"{name} must be positive, got {value}")
    return validate_scalar(name, value, device, matmul_dtype)


def validate_scalar(
    name: str, value: float | Tensor, device: torch.device, matmul_dtype: torch.dtype
) -> Tensor:
    """Require a scalar, and return it as a tensor on `device` in the accumulation dtype.

    As a tensor, its value specializes no kernel or compiled graph.
    """
    dtype = get_accumulation_dtype(matmul_dtype)
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"{name} must have one element, got shape {tuple(value.shape)}")
        return value.reshape(()).to(device, dtype)
    if not isinstance(value, float | int | Real):
        raise TypeError(f"{name} must be a number or a tensor, got {type(value).__name__}")
    if torch.compiler.is_compiling():
        # Multiplication is one of the few uses of a Python float that the compiler keeps symbolic.
        return torch.ones((), dtype=dtype, device=device) * value
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")
    return torch.full((), value, dtype=dtype, device=device)


def validate_in_range(name: str, value: float, maximum: float) -> float:
    """Require a number from 0 to `maximum`, and return it as a float."""
    if not isinstance(value, float | int | Real):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not 0 <= value <= maximum:
        raise ValueError(f"{name} must be in [0, {maximum:.4g}], got {value}")
    return float(value)


def validate_reduction(reduction: str) -> None:
    """Require a value of `Reduction`."""
    if reduction != "mean":  # The default skips a call on the latency-critical path.
        validate_choice("reduction", reduction, ("mean", "sum", "none"))


def assert_false(condition: Tensor, message: str) -> None:
    """Raise `ValueError` if `condition` holds; on CUDA or when compiling, assert on the device."""
    if is_transforming() and not torch.compiler.is_compiling():
        # `vmap` cannot branch on a batched tensor, so the whole batch is checked at once.
        condition = torch.func.debug_unwrap(condition).any()
    if condition.is_cuda or torch.compiler.is_compiling():
        assert_async(~condition.reshape(()), message)
    elif condition:
        raise ValueError(message)


def validate_same_device(name: str, x: Tensor, other_name: str, other: Tensor) -> None:
    """Require two tensors on one device."""
    if x.device != other.device:
        raise ValueError(
            f"{other_name} must be on the device of {name}, {x.device}, got {other.device}"
        )
