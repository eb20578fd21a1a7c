"""Selection of the kernel backend and of the matmul dtype."""

from functools import cache
from importlib import import_module
from typing import Protocol, cast

import torch
from torch import Tensor

from fastowl_kernels import get_fastest_dtype, has_triton, torch_backend
from fastowl_kernels.common import ContrastiveInputs, ContrastiveOutputs, GradientRequest, Margins

_NATIVE_CPU_DTYPES = (torch.float32, torch.float64, get_fastest_dtype(torch.device("cpu")))


class Backend(Protocol):
    """The kernels that `torch_backend` documents and `triton_backend` implements in Triton."""

    DISTILLATION_MATRIX_COUNT: int

    def contrastive_loss_forward(
        self, inputs: ContrastiveInputs, request: GradientRequest, /
    ) -> ContrastiveOutputs: ...
    def l2_normalize_forward(self, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]: ...
    def l2_normalize_backward(
        self,
        normalized: Tensor,
        norms: Tensor,
        grad_output: Tensor,
        scale: Tensor,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]: ...
    def self_distillation_forward(
        self, state: Tensor, student_temperature: Tensor, teacher_temperature: Tensor
    ) -> tuple[Tensor, Tensor]: ...
    def self_distillation_backward(
        self,
        state: Tensor,
        student_temperature: Tensor,
        teacher_temperature: Tensor,
        grad_losses: Tensor,
        grad_probability_sums: Tensor,
    ) -> Tensor: ...
    def cosine_distance_rows(
        self, a: Tensor, b: Tensor, weights: Tensor | None, scale: float, needs_grad: list[bool]
    ) -> tuple[Tensor, Tensor | None, Tensor | None]: ...
    def cross_entropy_rows(
        self,
        cosines: Tensor,
        temperature: Tensor,
        labels: Tensor,
        label_smoothing: float,
        margins: Margins,
        weights: Tensor | None,
        needs_grad: bool,
    ) -> tuple[Tensor, Tensor]: ...
    def queue_cross_entropy_rows(
        self,
        cosines: Tensor,
        temperature: Tensor,
        positives: Tensor,
        weights: Tensor | None,
        needs_grad: bool,
    ) -> tuple[Tensor, Tensor]: ...
    def soft_cross_entropy_rows(
        self,
        cosines: Tensor,
        temperature: Tensor,
        targets: Tensor,
        teacher: tuple[Tensor, Tensor | None] | None,
        label_smoothing: float,
        weights: Tensor | None,
        needs_grad: bool,
    ) -> Tensor: ...
    def sigmoid_rows(
        self,
        cosines: Tensor,
        temperature: Tensor,
        bias: Tensor,
        first_row: int,
        weights: Tensor | None,
        needs_grad: bool,
    ) -> tuple[Tensor, Tensor]: ...
    def balance_assignments(
        self, cosines: Tensor, temperature: Tensor, iteration_count: int
    ) -> Tensor: ...
    def attention_pool_forward(self, tokens: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]: ...
    def attention_pool_backward(
        self, tokens: Tensor, weights: Tensor, grad_pooled: Tensor
    ) -> tuple[Tensor, Tensor]: ...
    def rollout_step(
        self, weights: Tensor, queries: Tensor, keys: Tensor, scale: float, /
    ) -> Tensor: ...


def select_backend(device: torch.device, dtype: torch.dtype) -> Backend:
    """Return the Triton backend if it supports `device` and `dtype`, else the PyTorch backend."""
    return (
        _load_triton_backend() if has_triton(device) and dtype != torch.float64 else torch_backend
    )


@cache
def _load_triton_backend() -> Backend:
    return cast(Backend, import_module("fastowl_kernels.triton_backend"))


def get_result_dtype(a: Tensor, b: Tensor | None) -> torch.dtype:
    """Return the dtype of `a @ b.T` under type promotion and the current autocast state."""
    dtype = a.dtype if b is None or b.dtype == a.dtype else torch.promote_types(a.dtype, b.dtype)
    # `device.type` builds a string, which is slow enough to measure in a small call.
    device_type = "cuda" if a.is_cuda else "cpu" if a.is_cpu else a.device.type
    if dtype != torch.float64 and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return dtype


def get_matmul_dtype(a: Tensor, b: Tensor | None) -> torch.dtype:
    """Return `get_result_dtype(a, b)`, or float32 if the CPU would emulate that dtype."""
    dtype = get_result_dtype(a, b)
    return torch.float32 if a.is_cpu and dtype not in _NATIVE_CPU_DTYPES else dtype
