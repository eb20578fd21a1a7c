"""Autograd for a loss whose operator computes its gradients in the forward pass.

The operator does so while each tile is in cache, and the backward pass only scales the result. An
unreduced loss's gradients depend on `grad_output` row by row, so its operator runs again instead.

An operator takes `(*tensors, *settings, dtype, weights, needs_grad, reduction)`. It returns the
loss, then the gradient of each tensor that is flagged in `needs_grad`, in `get_gradient_dtype`.
`weights` holds the gradient of each row's loss, and `None` means ones. The reference takes
`(*tensors, *settings, reduction)`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastowl.ops import custom_ops, fallback
from fastowl.ops.custom_ops import allocate_like
from fastowl.ops.validation import Reduction
from fastowl_kernels.common import get_accumulation_dtype, get_gradient_dtype
from fastowl_kernels.torch_private import is_graph_retained


class _Call(NamedTuple):
    operator: Callable[..., list[Tensor]]
    reference: Callable[..., Tensor]
    settings: tuple[Any, ...]
    dtype: torch.dtype
    needs_grad: list[bool]
    reduction: Reduction


def compute_fused_loss(
    operator: Callable[..., list[Tensor]],
    reference: Callable[..., Tensor],
    tensors: tuple[Tensor | None, ...],
    settings: tuple[Any, ...],
    dtype: torch.dtype,
    reduction: Reduction,
) -> Tensor:
    """Compute a differentiable loss of validated arguments, with matmuls in `dtype`."""
    if fallback.is_required():
        return fallback.run_reference(reference, *tensors, *settings, reduction)
    grad_enabled = torch.is_grad_enabled()
    needs_grad = [grad_enabled and x is not None and x.requires_grad for x in tensors]
    if not any(needs_grad):
        return operator(*tensors, *settings, dtype, None, needs_grad, reduction)[0]
    call = _Call(operator, reference, settings, dtype, needs_grad, reduction)
    loss: Tensor = _FusedLossFunction.apply(*tensors, call)
    return loss


def allocate_loss_outputs(*arguments: Any, row_count: int | None = None) -> list[Tensor]:
    """The fake kernel of an operator. By default, each row of its first tensor has a loss."""
    dtype, _, needs_grad, reduction = arguments[-4:]
    row_count = arguments[0].shape[0] if row_count is None else row_count
    shape = (row_count,) if reduction == "none" else ()
    inputs = [x for x, is_needed in zip(arguments, needs_grad, strict=False) if is_needed]
    loss = arguments[0].new_empty(shape, dtype=get_accumulation_dtype(dtype))
    return [loss, *(allocate_like(x, get_gradient_dtype(x.dtype)) for x in inputs)]


def select_outputs(
    loss: Tensor, gradients: tuple[Tensor | None, ...], needs_grad: list[bool]
) -> list[Tensor]:
    """Return an operator's result, from the `gradients` of its leading tensors."""
    pairs = zip(gradients, needs_grad, strict=False)
    return [loss, *[x for x, is_needed in pairs if is_needed and x is not None]]


def normalize_loss_weights(grad_losses: Tensor) -> tuple[Tensor, Tensor]:
    """Factor `grad_losses` into a scalar, and weights that cannot overflow half precision."""
    scale = grad_losses.abs().max().clamp_min(torch.finfo(grad_losses.dtype).tiny)
    return scale, grad_losses / scale


class _FusedLossFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        tensors, call = arguments[:-1], arguments[-1]
        fallback.retain_inputs(ctx, *tensors)
        ctx.call, ctx.dtypes = call, [None if x is None else x.dtype for x in tensors]
        is_reduced = call.reduction != "none"
        needs_grad = call.needs_grad if is_reduced else [False] * len(tensors)
        outputs: list[Tensor] = call.operator(
            *tensors, *call.settings, call.dtype, None, needs_grad, call.reduction
        )
        ctx.save_for_backward(*(outputs[1:] if is_reduced else tensors))
        # Autograd forbids in-place changes to an output that is a view.
        return outputs[0] if is_reduced else outputs[0].detach()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        operator, reference, settings, dtype, needs_grad, reduction = ctx.call
        if inputs := fallback.pop_inputs_if_required(ctx, grad_output):
            arguments = *inputs, *settings, reduction
            return fallback.differentiate_reference(ctx, reference, arguments, grad_output)
        scale, gradients = grad_output, ctx.saved_tensors
        if reduction == "none":
            scale, weights = normalize_loss_weights(grad_output)
            gradients = operator(*gradients, *settings, dtype, weights, needs_grad, "sum")[1:]
        # Buffers that no later backward pass reads are scaled in place.
        is_last_use = not torch.compiler.is_compiling() and not is_graph_retained()
        is_unscaled = is_last_use and scale.is_cpu and float(scale) == 1
        results: list[Tensor | None] = [None] * len(needs_grad)
        indices = [index for index, is_needed in enumerate(needs_grad) if is_needed]
        for index, grad in zip(indices, gradients, strict=True):
            if is_last_use and grad.dtype == ctx.dtypes[index]:
                results[index] = grad if is_unscaled else grad.mul_(scale)
            else:
                results[index] = custom_ops.scale_tensor(grad, scale, ctx.dtypes[index])
        return *results, None
