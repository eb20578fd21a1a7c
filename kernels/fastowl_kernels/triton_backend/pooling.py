"""Attention pooling. Each program processes up to 16 queries of one sample.

The forward and backward passes share one kernel: score the tokens against one vector per query,
convert the scores to weights, and compute the weighted sum of the tokens. The second read of the
tokens hits the L2 cache.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastowl_kernels.triton_backend import runtime

_BLOCK_M = tl.constexpr(16)  # Queries.
_BLOCK_N = tl.constexpr(64)  # Tokens.
_BLOCK_K = tl.constexpr(64)  # Feature channels.


@runtime.jit()
def _load_tokens(
    tokens: tl.tensor, stride: int, token_start: int, token_count: int, start: int, feature_dim: int
) -> tl.tensor:
    rows = (token_start + tl.arange(0, _BLOCK_N)[:, None]).to(tl.int64)
    columns = start + tl.arange(0, _BLOCK_K)[None, :]
    mask = (rows < token_count) & (columns < feature_dim)
    return tl.load(tokens + rows * stride + columns, mask, 0.0)


@runtime.jit("rows_per_sample", "query_count", "token_count")
def _attention_pool_kernel(
    tokens: tl.tensor,
    vectors: tl.tensor,
    weights: tl.tensor,
    scores: tl.tensor,
    output: tl.tensor,
    rows_per_sample: int,
    token_stride: int,
    query_count: int,
    token_count: int,
    feature_dim: int,
    BACKWARD: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Write `output` (B, Q, D) and `scores` (B, Q, N).

    Forward, `vectors` are the queries and `scores` receives the attention weights. With `BACKWARD`,
    `vectors` are the pooled tokens' gradient and `scores` receives the scores' gradient.
    """
    sample_index = tl.program_id(0).to(tl.int64)
    tokens += sample_index * rows_per_sample * token_stride
    query_indices = tl.program_id(1) * _BLOCK_M + tl.arange(0, _BLOCK_M)[:, None]
    rows, row_mask = sample_index * query_count + query_indices, query_indices < query_count
    dtype = vectors.dtype.element_ty

    row_max = tl.full((_BLOCK_M,), -float("inf"), tl.float32)
    row_sums = tl.zeros((_BLOCK_M,), tl.float32)
    for token_start in range(0, token_count, _BLOCK_N):
        tile = tl.zeros((_BLOCK_M, _BLOCK_N), tl.float32)
        for start in range(0, feature_dim, _BLOCK_K):
            columns = start + tl.arange(0, _BLOCK_K)[None, :]
            vector_tile = tl.load(
                vectors + rows * feature_dim + columns, row_mask & (columns < feature_dim), 0.0
            )
            keys = _load_tokens(tokens, token_stride, token_start, token_count, start, feature_dim)
            tile = tl.dot(vector_tile, tl.trans(keys.to(dtype)), tile, input_precision=PRECISION)
        token_indices = token_start + tl.arange(0, _BLOCK_N)[None, :]
        mask = row_mask & (token_indices < token_count)
        tl.store(scores + rows * token_count + token_indices, tile, mask)
        if BACKWARD:
            weight_tile = tl.load(weights + rows * token_count + token_indices, mask, 0.0)
            row_sums += tl.sum(tile * weight_tile, 1)
        else:
            tile = tl.where(token_indices < token_count, tile, -float("inf"))
            new_row_max = tl.maximum(row_max, tl.max(tile, 1))
            row_sums *= tl.exp(row_max - new_row_max)
            row_sums += tl.sum(tl.exp(tile - new_row_max[:, None]), 1)
            row_max = new_row_max

    tl.debug_barrier()  # Threads now read scores that other threads wrote.
    for token_start in range(0, token_count, _BLOCK_N):
        token_indices = token_start + tl.arange(0, _BLOCK_N)[None, :]
        mask = row_mask & (token_indices < token_count)
        tile = tl.load(scores + rows * token_count + token_indices, mask, 0.0)
        if BACKWARD:
            weight_tile = tl.load(weights + rows * token_count + token_indices, mask, 0.0)
            tile = weight_tile * (tile - row_sums[:, None])
        else:
            tile = tl.exp(tl.where(mask, tile - row_max[:, None], 0.0)) / row_sums[:, None]
        tl.debug_barrier()
        tl.store(scores + rows * token_count + token_indices, tile, mask)

    tl.debug_barrier()
    for start in range(0, feature_dim, _BLOCK_K):
        accumulator = tl.zeros((_BLOCK_M, _BLOCK_K), tl.float32)
        for token_start in range(0, token_count, _BLOCK_N):
            token_indices = token_start + tl.arange(0, _BLOCK_N)[None, :]
            mask = row_mask & (token_indices < token_count)
            weight_tile = tl.load(scores + rows * token_count + token_indices, mask, 0.0)
            values = _load_tokens(
                tokens, token_stride, token_start, token_count, start, feature_dim
            )
            accumulator = tl.dot(
                weight_tile.to(dtype), values.to(dtype), accumulator, input_precision=PRECISION
            )
        columns = start + tl.arange(0, _BLOCK_K)[None, :]
        tl.store(
            output + rows * feature_dim + columns, accumulator, row_mask & (columns < feature_dim)
        )


def attention_pool_forward(tokens: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    return _launch_attention_pool(tokens, queries, None)


def attention_pool_backward(
    tokens: Tensor, weights: Tensor, grad_pooled: Tensor
) -> tuple[Tensor, Tensor]:
    grad_queries, grad_scores = _launch_attention_pool(tokens, grad_pooled, weights)
    return grad_queries, grad_scores.to(grad_pooled.dtype)


def _launch_attention_pool(
    tokens: Tensor, vectors: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    tokens, vectors = runtime.ensure_contiguous_rows(tokens), vectors.contiguous()
    if not tokens.stride(1) or tokens.stride(0) % tokens.stride(1):
        tokens = tokens.clone(memory_format=torch.contiguous_format)
    batch_size, query_count, _ = vectors.shape
    scores = vectors.new_empty(batch_size, query_count, tokens.shape[1], dtype=torch.float32)
    output = torch.empty_like(vectors)
    runtime.launch_kernel(
        _attention_pool_kernel,
        (batch_size, triton.cdiv(query_count, _BLOCK_M.value)),
        *(tokens, vectors, weights, scores, output),
        *(tokens.stride(0) // tokens.stride(1), tokens.stride(1), query_count, *tokens.shape[1:]),
        BACKWARD=weights is not None,
        PRECISION=runtime.get_dot_precision(vectors.dtype),
        num_warps=4 if vectors.dtype == torch.float32 else 8,
        num_stages=2,
    )
    return output, scores
