"""Attention pooling in batch chunks small enough for both matmuls to read the tokens from cache."""

import torch
from torch import Tensor

from fastowl_kernels.buffers import allocate_tensor
from fastowl_kernels.common import get_accumulation_dtype, split_range

_CPU_CHUNK_BYTES = 6 * 2**20


def attention_pool_forward(tokens: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    """Return the pooled tokens (B, Q, D) in the dtype of `queries`, and the weights (B, Q, N)."""
    pooled = allocate_tensor(queries.shape, queries.dtype, queries.device)
    weights_shape = (*queries.shape[:2], tokens.shape[1])
    weights = allocate_tensor(weights_shape, get_accumulation_dtype(queries.dtype), queries.device)
    for chunk in _split_batch(tokens, queries.dtype):
        chunk_tokens = tokens[chunk].to(queries.dtype)
        chunk_weights = _compute_scores(chunk_tokens, queries[chunk]).to(weights.dtype).softmax(2)
        weights[chunk] = chunk_weights
        torch.bmm(chunk_weights.to(queries.dtype), chunk_tokens, out=pooled[chunk])
    return pooled, weights


def attention_pool_backward(
    tokens: Tensor, weights: Tensor, grad_pooled: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the gradients of the queries and of the scores, in the dtype of `grad_pooled`."""
    dtype, device = grad_pooled.dtype, grad_pooled.device
    grad_queries = allocate_tensor(grad_pooled.shape, dtype, device)
    grad_scores = allocate_tensor(weights.shape, dtype, device)
    for chunk in _split_batch(tokens, dtype):
        chunk_tokens, chunk_weights = tokens[chunk].to(dtype), weights[chunk]
        weighted_grad = chunk_weights * _compute_scores(chunk_tokens, grad_pooled[chunk])
        row_sums = weighted_grad.sum(2, keepdim=True)
        grad_scores[chunk] = weighted_grad.addcmul_(chunk_weights, row_sums, value=-1)
        torch.bmm(grad_scores[chunk], chunk_tokens, out=grad_queries[chunk])
    return grad_queries, grad_scores


def _compute_scores(tokens: Tensor, queries: Tensor) -> Tensor:
    # As the left operand the tokens are read in place, and only the queries are repacked.
    return torch.bmm(tokens, queries.mT).mT


def _split_batch(tokens: Tensor, dtype: torch.dtype) -> list[slice]:
    batch_size, token_count, feature_dim = tokens.shape
    sample_bytes = token_count * feature_dim * dtype.itemsize
    chunk_size = _CPU_CHUNK_BYTES // sample_bytes if tokens.is_cpu else batch_size
    return split_range(batch_size, chunk_size)
