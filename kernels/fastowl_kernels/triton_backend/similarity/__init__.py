"""The contrastive losses: normalization, softmax statistics, and gradients."""

import torch
from torch import Tensor

from fastowl_kernels.common import (
    ContrastiveInputs,
    ContrastiveMode,
    ContrastiveOutputs,
    GradientRequest,
    get_gradient_dtype,
)
from fastowl_kernels.triton_backend import runtime
from fastowl_kernels.triton_backend.similarity.plan import Plan, get_plan


def ensure_contiguous_inputs(
    a: Tensor, b: Tensor | None, labels: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Copy the inputs whose last stride is not 1."""
    return (
        runtime.ensure_contiguous_rows(a),
        None if b is None else runtime.ensure_contiguous_rows(b),
        None if labels is None else labels.contiguous(),
    )


def plan_contrastive_loss(
    a: Tensor,
    b: Tensor | None,
    labels: Tensor | None,
    temperature: float | Tensor,
    dtype: torch.dtype,
    mode: ContrastiveMode,
    exponentials_fit: bool,
    *,
    grad_dtypes: tuple[torch.dtype | None, torch.dtype | None],
    needs_radial_grad: bool,
    returns_losses: bool,
    average: bool,
    has_weights: bool,
) -> Plan:
    """Return the launches for the fields of `ContrastiveInputs`, whose rows must be contiguous.

    `grad_dtypes` has `None` for an input that needs no gradient. The radial gradient requires
    that of `a` and, for a self-similarity, that of `b`.
    """
    return get_plan(
        (a.shape, a.stride(0), a.dtype, a.data_ptr() % 16, grad_dtypes[0]),
        None if b is None else (b.shape, b.stride(0), b.dtype, b.data_ptr() % 16, grad_dtypes[1]),
        labels is not None,
        mode is ContrastiveMode.SELF_SIMILARITY,
        mode is ContrastiveMode.BIDIRECTIONAL,
        *(returns_losses, average, has_weights),
        not isinstance(temperature, float),
        *(needs_radial_grad, exponentials_fit),
        *(dtype, runtime.get_dot_precision(dtype), a.device),
    )


def contrastive_loss_forward(
    inputs: ContrastiveInputs, request: GradientRequest, /
) -> ContrastiveOutputs:
    """Run both passes at once, for a caller that scales the gradients later."""
    a, b, labels = ensure_contiguous_inputs(inputs.a, inputs.b, inputs.labels)
    needs_grad_b = request.needs_grad_b or (request.needs_grad_a and inputs.is_self_similarity)
    plan = plan_contrastive_loss(
        *(a, b, labels, inputs.temperature, inputs.dtype, inputs.mode, inputs.exponentials_fit),
        grad_dtypes=(
            get_gradient_dtype(a.dtype) if request.needs_grad_a else None,
            get_gradient_dtype(b.dtype) if needs_grad_b and b is not None else None,
        ),
        needs_radial_grad=request.needs_grad_a,
        returns_losses=True,
        average=request.average,
        has_weights=request.weights is not None,
    )
    total, losses, buffers = plan.run_forward(a, b, labels, inputs.temperature)
    gradients: tuple[Tensor | None, ...] = (None,) * 3
    if plan.needs_grad:
        grad_output = torch.ones_like(total)
        gradients = plan.run_backward(
            buffers, labels, inputs.temperature, grad_output, request.weights
        )
    assert losses is not None
    return ContrastiveOutputs(losses, total, *gradients)
