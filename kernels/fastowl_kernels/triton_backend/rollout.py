"""One step of attention rollout. It uses no atomics, so the result is reproducible.

If a head's keys fit on chip, one launch computes each score once. Otherwise a first launch finds
each query's softmax denominator, and a second recomputes the scores and sums over the queries.
"""

from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastowl_kernels.common import LOG2_E
from fastowl_kernels.triton_backend import runtime

_BLOCK = tl.constexpr(64)
_RESIDENT_KEY_COUNT = tl.constexpr(256)
_RESIDENT_QUERY_BLOCK = 32
_RESIDENT_WARP_COUNT = 4
_MAX_RESIDENT_HEAD_DIM = 64
_UNSPECIALIZED = ("head_count", "query_count", "key_count")


@runtime.jit()
def _locate_head(x: tl.tensor, strides: tl.tuple, head_count: int) -> tl.tensor:
    head = tl.program_id(0).to(tl.int64)
    return x + head // head_count * strides[0] + head % head_count * strides[1]


@runtime.jit()
def _load_tokens(
    head: tl.tensor, stride: int, indices: tl.tensor, count: int, dims: tl.tensor, head_dim: int
) -> tl.tensor:
    mask = (indices[:, None] < count) & (dims[None, :] < head_dim)
    return tl.load(head + indices[:, None].to(tl.int64) * stride + dims[None, :], mask, 0.0)


@runtime.jit(*_UNSPECIALIZED)
def _resident_rollout_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    weights: tl.tensor,
    result: tl.tensor,
    scale: float,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    head_count: int,
    query_count: int,
    key_count: int,
    HEAD_DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Process one head. Keys are a tile's rows, so the sum over queries stays within a warp."""
    head = tl.program_id(0).to(tl.int64)
    queries = _locate_head(queries, query_strides, head_count)
    keys = _locate_head(keys, key_strides, head_count)
    dims, key_indices = tl.arange(0, BLOCK_D), tl.arange(0, _RESIDENT_KEY_COUNT)
    key_tile = _load_tokens(keys, key_strides[2], key_indices, key_count, dims, HEAD_DIM)
    biases = tl.where(key_indices < key_count, 0.0, -float("inf"))
    total = tl.zeros((_RESIDENT_KEY_COUNT,), tl.float32)
    for start in range(0, query_count, BLOCK_QUERIES):
        indices = start + tl.arange(0, BLOCK_QUERIES)
        query_tile = _load_tokens(queries, query_strides[2], indices, query_count, dims, HEAD_DIM)
        query_weights = tl.load(weights + head * query_count + indices, indices < query_count, 0.0)
        scores = tl.dot(key_tile, tl.trans(query_tile)) * scale + biases[:, None]
        exponentials = tl.exp2(scores - tl.max(scores, 0)[None, :])
        total += tl.sum(exponentials * (query_weights / tl.sum(exponentials, 0))[None, :], 1)
    tl.store(result + head * key_count + key_indices, total, key_indices < key_count)


@runtime.jit(*_UNSPECIALIZED)
def _tiled_rollout_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    weights: tl.tensor,
    maxima: tl.tensor,
    factors: tl.tensor,
    result: tl.tensor,
    scale: float,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    head_count: int,
    query_count: int,
    key_count: int,
    head_dim: int,
    SUM_QUERIES: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Write each query's maximum and its weight over its denominator or, from those, `result`."""
    head = tl.program_id(0).to(tl.int64)
    queries = _locate_head(queries, query_strides, head_count)
    keys = _locate_head(keys, key_strides, head_count)
    indices = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    maximum = tl.full((_BLOCK,), -float("inf"), tl.float32)
    total = tl.zeros((_BLOCK,), tl.float32)
    for start in range(0, query_count if SUM_QUERIES else key_count, _BLOCK):
        others = start + tl.arange(0, _BLOCK)
        rows, columns = (others, indices) if SUM_QUERIES else (indices, others)
        scores = tl.zeros((_BLOCK, _BLOCK), tl.float32)
        for dim_start in range(0, head_dim, BLOCK_D):
            dims = dim_start + tl.arange(0, BLOCK_D)
            left = _load_tokens(queries, query_strides[2], rows, query_count, dims, head_dim)
            right = _load_tokens(keys, key_strides[2], columns, key_count, dims, head_dim)
            scores = tl.dot(left, tl.trans(right), scores, input_precision=PRECISION)
        scores = tl.where(columns[None, :] < key_count, scores * scale, -float("inf"))
        if SUM_QUERIES:
            offsets, mask = head * query_count + rows, rows < query_count
            exponentials = tl.exp2(scores - tl.load(maxima + offsets, mask, 0.0)[:, None])
            total += tl.sum(exponentials * tl.load(factors + offsets, mask, 0.0)[:, None], 0)
        else:
            new_maximum = tl.maximum(maximum, tl.max(scores, 1))
            total *= tl.exp2(maximum - new_maximum)
            total += tl.sum(tl.exp2(scores - new_maximum[:, None]), 1)
            maximum = new_maximum
    if SUM_QUERIES:
        tl.store(result + head * key_count + indices, total, indices < key_count)
    else:
        offsets, mask = head * query_count + indices, indices < query_count
        tl.store(maxima + offsets, maximum, mask)
        tl.store(factors + offsets, tl.load(weights + offsets, mask, 0.0) / total, mask)


def rollout_step(weights: Tensor, queries: Tensor, keys: Tensor, scale: float, /) -> Tensor:
    queries, keys, weights = _align_rows(queries), _align_rows(keys), weights.contiguous()
    batch_size, head_count, query_count, head_dim = queries.shape
    key_count, is_float32 = keys.shape[2], keys.dtype == torch.float32
    result = weights.new_empty(batch_size, head_count, key_count)
    layout = queries.stride()[:3], keys.stride()[:3], head_count, query_count, key_count
    fits_on_chip = key_count <= _RESIDENT_KEY_COUNT.value and head_dim <= _MAX_RESIDENT_HEAD_DIM
    if fits_on_chip and not is_float32:
        kernel = _bind_resident_kernel(keys.device, keys.dtype, batch_size, head_dim, *layout)
        with runtime.use_device(keys):
            kernel(queries, keys, weights, result, scale * LOG2_E)
        return result
    maxima, factors = torch.empty_like(weights), torch.empty_like(weights)
    for sum_queries, count in ((False, query_count), (True, key_count)):
        runtime.launch_kernel(
            _tiled_rollout_kernel,
            (batch_size * head_count, triton.cdiv(count, _BLOCK.value)),
            *(queries, keys, weights, maxima, factors, result, scale * LOG2_E, *layout, head_dim),
            SUM_QUERIES=sum_queries,
            BLOCK_D=32 if is_float32 else 64,
            PRECISION=runtime.get_dot_precision(keys.dtype),
            num_warps=8 if is_float32 else 4,
            num_stages=2,
        )
    return result


@lru_cache(maxsize=64)
def _bind_resident_kernel(
    device: torch.device,
    dtype: torch.dtype,
    batch_size: int,
    head_dim: int,
    query_strides: tuple[int, ...],
    key_strides: tuple[int, ...],
    head_count: int,
    query_count: int,
    key_count: int,
) -> runtime.BoundKernel:
    """Bind the kernel. `device` and `dtype` only distinguish its compilations."""
    return runtime.BoundKernel(
        _resident_rollout_kernel,
        (batch_size * head_count,),
        query_strides=query_strides,
        key_strides=key_strides,
        head_count=head_count,
        query_count=query_count,
        key_count=key_count,
        HEAD_DIM=head_dim,
        BLOCK_D=triton.next_power_of_2(head_dim),
        BLOCK_QUERIES=_RESIDENT_QUERY_BLOCK,
        num_warps=_RESIDENT_WARP_COUNT,
        num_stages=2,
    )


def _align_rows(x: Tensor) -> Tensor:
    """Pad rows that cannot be loaded as vectors, which would spill registers."""
    strides, head_dim = x.stride(), x.shape[3]
    if (
        strides[3] == 1
        and not (head_dim | x.data_ptr() | strides[0] | strides[1] | strides[2]) % 16
    ):
        return x
    padded = x.new_zeros(*x.shape[:3], triton.cdiv(head_dim, 16) * 16)
    padded[..., :head_dim] = x
    return padded
