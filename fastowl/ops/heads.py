"""Cosine scores of features against prototypes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fastowl_kernels
from fastowl.ops import backend, custom_ops, fallback, reference, validation
from fastowl.ops.arrays import convert_like, to_tensor
from fastowl.ops.custom_ops import register_operator
from fastowl.ops.validation import Temperature
from fastowl.utils.validation import validate_integer
from fastowl_kernels.common import NORM_EPSILON, convert_dtype, get_accumulation_dtype


def cosine_logits[Array](
    features: Array, prototypes: Array, temperature: Temperature = 0.1
) -> Array:
    """Compute the cosine similarity of each feature to each prototype, divided by `temperature`.

    Args:
        features: An unnormalized tensor, NumPy array or CuPy array, (N, D).
        prototypes: Unnormalized class prototypes, (K, D).
        temperature: A positive number, or a one-element tensor that may require grad.

    Returns:
        The logits (N, K), in the array library of `features`.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If an input is empty, shapes or devices do not match, or `temperature` is not
            positive.
    """
    a, b = validate_head_inputs(features, prototypes)
    dtype = backend.get_matmul_dtype(a, b)
    temperature = validation.validate_temperature("temperature", temperature, a.device, dtype)
    if fallback.is_required():
        logits = fallback.run_reference(reference.cosine_logits, a, b, temperature)
    else:
        logits = _CosineLogitsFunction.apply(a, b, temperature, dtype)
    return convert_like(convert_dtype(logits, backend.get_result_dtype(a, b)), features)


def cosine_topk[Array](features: Array, prototypes: Array, k: int) -> tuple[Array, Array]:
    """Find each feature's `k` most similar prototypes without materializing the (N, K) cosines.

    Args:
        features: An unnormalized tensor, NumPy array or CuPy array, (N, D).
        prototypes: Unnormalized class prototypes, (K, D).
        k: The number of prototypes per feature, from 1 to K.

    Returns:
        The differentiable cosines (N, k) in descending order and the prototype indices (N, k), in
        the array library of `features`.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If an input is empty, shapes or devices do not match, or `k` is out of range.
    """
    a, b = validate_head_inputs(features, prototypes)
    k = validate_integer("k", k, minimum=1)
    if k > b.shape[0]:
        raise ValueError(f"k must be at most the number of prototypes, {b.shape[0]}, got {k}")
    if fallback.is_required():
        cosines, indices = fallback.run_reference(reference.cosine_topk, a, b, k)
    else:
        cosines, indices = _compute_topk(a, b, k)
    cosines = convert_dtype(cosines, backend.get_result_dtype(a, b))
    return convert_like(cosines, features), convert_like(indices, features)


def _compute_topk(a: Tensor, b: Tensor, k: int) -> tuple[Tensor, Tensor]:
    dtype = backend.get_matmul_dtype(a, b)
    accumulation_dtype = get_accumulation_dtype(dtype)
    # A feature's norm does not affect the ranking, so only its k scores are divided by it.
    rows = a.detach()
    normalized_b, _ = custom_ops.l2_normalize_forward(b.detach(), dtype)
    norms = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    dot_products, indices = matmul_topk(convert_dtype(rows, dtype), normalized_b, k)
    cosines = dot_products / convert_dtype(norms, accumulation_dtype).clamp_min_(NORM_EPSILON)
    if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad):
        selected = F.normalize(b.to(accumulation_dtype), dim=1)[indices]
        recomputed = (F.normalize(a.to(accumulation_dtype), dim=1)[:, None] * selected).sum(2)
        # This attaches the gradient and leaves the sorted values unchanged.
        cosines = cosines + (recomputed - recomputed.detach())
    return cosines, indices


def validate_head_inputs(features: object, prototypes: object) -> tuple[Tensor, Tensor]:
    """Convert `features` (N, D) and `prototypes` (K, D) to tensors, and validate them."""
    a, b = to_tensor("features", features), to_tensor("prototypes", prototypes)
    validation.validate_same_feature_dim("features", a, "prototypes", b)
    return a, b


@register_operator(
    lambda a, b, k: (a.new_empty(len(a), k), a.new_empty(len(a), k, dtype=torch.int64))
)
def matmul_topk(a: Tensor, b: Tensor, k: int) -> tuple[Tensor, Tensor]:
    return fastowl_kernels.matmul_topk(a, b, k)


class _CosineLogitsFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, temperature: Tensor, dtype: torch.dtype) -> Tensor:
        fallback.retain_inputs(ctx, a, b, temperature)
        ctx.a_dtype, ctx.b_dtype = a.dtype, b.dtype
        a, a_norms = custom_ops.l2_normalize_forward(a, dtype)
        b, b_norms = custom_ops.l2_normalize_forward(b, dtype)
        scale = temperature.reciprocal()
        ctx.save_for_backward(a, a_norms, b, b_norms, scale)
        # Scaling the smaller operand is cheaper than scaling the logits.
        if a.shape[0] <= b.shape[0]:
            return custom_ops.matmul(custom_ops.scale_tensor(a, scale, dtype), b.T)
        return custom_ops.matmul(a, custom_ops.scale_tensor(b, scale, dtype).T)

    @staticmethod
    def backward(ctx: Any, grad_logits: Tensor) -> tuple[Tensor | None, ...]:
        if inputs := fallback.pop_inputs_if_required(ctx, grad_logits):
            return fallback.differentiate_reference(
                ctx, reference.cosine_logits, inputs, grad_logits
            )
        a, a_norms, b, b_norms, scale = ctx.saved_tensors
        needs_grad_a, needs_grad_b, needs_grad_temperature, _ = ctx.needs_input_grad
        grad_a = grad_b = grad_temperature = None
        if needs_grad_a or needs_grad_temperature:
            grad_a, radial_grad = custom_ops.l2_normalize_backward(
                a, a_norms, custom_ops.matmul(grad_logits, b), scale, ctx.a_dtype
            )
            grad_temperature = -radial_grad.sum() * scale if needs_grad_temperature else None
        if needs_grad_b:
            grad_b, _ = custom_ops.l2_normalize_backward(
                b, b_norms, custom_ops.matmul(grad_logits.T, a), scale, ctx.b_dtype
            )
        return grad_a if needs_grad_a else None, grad_b, grad_temperature, None
