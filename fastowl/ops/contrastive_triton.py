"""The contrastive losses' eager path on Triton, which runs each pass when autograd asks for it.

At usual batch sizes Python and kernel launches are the whole cost, so this path issues no PyTorch
operator but allocations.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fastowl.ops import fallback
from fastowl.ops.contrastive_reference import compute_reference_loss
from fastowl.ops.fused_loss import normalize_loss_weights
from fastowl.ops.validation import Reduction
from fastowl_kernels.common import ContrastiveMode

if TYPE_CHECKING:
    from fastowl_kernels.triton_backend.similarity.plan import Plan


def compute_loss(
    kernels: Any,
    tensors: tuple[Tensor, Tensor | None, Tensor | None],
    temperature: float | Tensor,
    dtype: torch.dtype,
    mode: ContrastiveMode,
    reduction: Reduction,
    exponentials_fit: bool,
) -> Tensor:
    """Compute a loss of the validated `tensors` (a, b, labels) on the Triton backend `kernels`."""
    a, b, labels = kernels.ensure_contiguous_inputs(*tensors)
    grad_dtype_a = grad_dtype_b = None
    needs_radial_grad = False
    if torch.is_grad_enabled():
        needs_radial_grad = not isinstance(temperature, float) and temperature.requires_grad
        if a.requires_grad or needs_radial_grad:
            grad_dtype_a = a.dtype
        needs_radial_grad_b = needs_radial_grad and mode is ContrastiveMode.SELF_SIMILARITY
        if b is not None and (b.requires_grad or needs_radial_grad_b):
            grad_dtype_b = b.dtype
    plan = kernels.plan_contrastive_loss(
        *(a, b, labels, temperature, dtype, mode, exponentials_fit),
        grad_dtypes=(grad_dtype_a, grad_dtype_b),
        needs_radial_grad=needs_radial_grad,
        returns_losses=reduction == "none",
        average=reduction == "mean",
        has_weights=reduction == "none",
    )
    loss: Tensor = _PlannedLossFunction.apply(a, b, temperature, labels, (plan, mode, reduction))
    return loss


def compute_temperature_grad(
    radial_grad: Tensor, temperature: float | Tensor, is_self_similarity: bool
) -> Tensor:
    """Derive the temperature's gradient from `ContrastiveOutputs.radial_grad`.

    Dividing the temperature by c equals multiplying every anchor by c. In a self-similarity
    matrix each row is both an anchor and a candidate, so it counts twice.
    """
    return radial_grad.sum() / (temperature * (-2 if is_self_similarity else -1))


class _PlannedLossFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        a: Tensor,
        b: Tensor | None,
        temperature: float | Tensor,
        labels: Tensor | None,
        options: "tuple[Plan, ContrastiveMode, Reduction]",
    ) -> Tensor:
        total, losses, buffers = options[0].run_forward(a, b, labels, temperature)
        fallback.retain_inputs(ctx, a, b, temperature, labels)
        is_number = isinstance(temperature, float)
        ctx.options, ctx.temperature = options, temperature if is_number else None
        ctx.save_for_backward(None if is_number else temperature, labels, *buffers)
        return total if losses is None else losses

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        plan, mode, reduction = ctx.options
        if inputs := fallback.pop_inputs_if_required(ctx, grad_output):
            arguments = *inputs, mode, reduction
            return fallback.differentiate_reference(
                ctx, compute_reference_loss, arguments, grad_output
            )
        temperature, labels, *buffers = ctx.saved_tensors
        temperature = ctx.temperature or temperature
        weights = grad_temperature = None
        if plan.signature.has_weights:
            grad_output, weights = normalize_loss_weights(grad_output)
        grad_a, grad_b, radial_grad = plan.run_backward(
            buffers, labels, temperature, grad_output, weights
        )
        if radial_grad is not None:
            is_self_similarity = plan.signature.is_self_similarity
            grad_temperature = compute_temperature_grad(
                radial_grad, temperature, is_self_similarity
            )
        return grad_a, grad_b, grad_temperature, None, None
