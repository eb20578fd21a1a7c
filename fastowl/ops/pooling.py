"""Attention pooling, in which the tokens are both keys and values."""

from typing import Any

import torch
from torch import Tensor

from fastowl.ops import backend, custom_ops, fallback, reference, validation
from fastowl.ops.custom_ops import allocate_like, register_operator
from fastowl_kernels.common import get_accumulation_dtype


def attention_pool(tokens: Tensor, queries: Tensor) -> Tensor:
    """Compute `softmax(queries @ tokens.mT) @ tokens`, optimized for a small number of queries.

    Args:
        tokens: (B, N, D).
        queries: (B, Q, D). The scores are not divided by sqrt(D), so fold any scale into these.

    Returns:
        The pooled tokens, (B, Q, D).

    Raises:
        TypeError: If an input is not a floating-point tensor.
        ValueError: If an input is empty or not 3-dimensional, or B, D or the devices differ.
    """
    validation.validate_paired_batches("tokens", tokens, "queries", queries, ndim=3)
    if fallback.is_required():
        pooled = fallback.run_reference(reference.attention_pool, tokens, queries)
    else:
        dtype = backend.get_matmul_dtype(tokens, queries)
        pooled = _AttentionPoolFunction.apply(tokens, queries.to(dtype))
    return pooled.to(backend.get_result_dtype(tokens, queries))


class _AttentionPoolFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, queries: Tensor) -> Tensor:
        pooled, weights = attention_pool_forward(tokens, queries)
        ctx.save_for_backward(tokens, queries, weights)
        return pooled

    @staticmethod
    def backward(ctx: Any, grad_pooled: Tensor) -> tuple[Tensor | None, ...]:
        tokens, queries, weights = ctx.saved_tensors
        if fallback.is_required_in_backward(grad_pooled):
            return fallback.differentiate_reference(
                ctx, reference.attention_pool, (tokens, queries), grad_pooled
            )
        needs_grad_tokens, needs_grad_queries = ctx.needs_input_grad
        grad_queries, grad_scores = attention_pool_backward(tokens, weights, grad_pooled)
        grad_tokens = None
        if needs_grad_tokens:
            # One matmul sums the value and key gradients, so the large result is written once.
            coefficients = torch.cat([weights.to(grad_pooled.dtype), grad_scores], dim=1)
            vectors = torch.cat([grad_pooled, queries], dim=1)
            grad_tokens = custom_ops.batched_matmul(coefficients.mT, vectors).to(tokens.dtype)
        return grad_tokens, grad_queries if needs_grad_queries else None


def _allocate_forward_outputs(tokens: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    dtype = get_accumulation_dtype(queries.dtype)
    weights = queries.new_empty(*queries.shape[:2], tokens.shape[1], dtype=dtype)
    return allocate_like(queries), weights


@register_operator(_allocate_forward_outputs)
def attention_pool_forward(tokens: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    kernels = backend.select_backend(tokens.device, queries.dtype)
    return kernels.attention_pool_forward(tokens, queries)


@register_operator(
    lambda tokens, weights, grad: (allocate_like(grad), allocate_like(weights, grad.dtype))
)
def attention_pool_backward(
    tokens: Tensor, weights: Tensor, grad_pooled: Tensor
) -> tuple[Tensor, Tensor]:
    kernels = backend.select_backend(tokens.device, grad_pooled.dtype)
    return kernels.attention_pool_backward(tokens, weights, grad_pooled)
