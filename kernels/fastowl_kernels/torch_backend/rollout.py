"""One step of attention rollout: a vector times an attention matrix that is never materialized."""

import torch
from torch import Tensor

from fastowl_kernels.common import LOG2_E, get_accumulation_dtype, is_in_safe_range, split_range
from fastowl_kernels.matmul import is_onednn_faster

# oneDNN's tiles are twice this size, to amortize its setup.
_CPU_TILE_ELEMENTS = 2**19
_ACCELERATOR_TILE_ELEMENTS = 2**26
_MAX_SAFE_EXP_SUM = 2.0**60
# With fewer queries, packing the keys for oneDNN costs more than its kernel saves.
_ONEDNN_MIN_QUERIES = 32


def rollout_step(weights: Tensor, queries: Tensor, keys: Tensor, scale: float) -> Tensor:
    """Compute `weights @ softmax(scale * queries @ keys.mT)`, (B, H, N).

    `weights` is (B, H, Q), `queries` is (B, H, Q, d) and `keys` is (B, H, N, d).
    """
    batch_size, head_count, query_count, head_dim = queries.shape
    key_count, dtype = keys.shape[2], get_accumulation_dtype(keys.dtype)
    tile_elements = _ACCELERATOR_TILE_ELEMENTS
    if keys.is_cpu:
        tile_elements = _CPU_TILE_ELEMENTS * (2 if is_onednn_faster() else 1)
    output = weights.new_zeros(batch_size * head_count, 1, key_count)
    weights, queries, keys = (tensor.flatten(0, 1) for tensor in (weights, queries, keys))
    heads_per_tile = tile_elements // (key_count * max(query_count, head_dim))
    for head_slice in split_range(batch_size * head_count, heads_per_tile):
        tile_keys, tile_output = keys[head_slice].to(dtype), output[head_slice]
        for row_slice in split_range(query_count, tile_elements // (len(tile_keys) * key_count)):
            tile_queries = queries[head_slice, row_slice].to(dtype)
            exp_scores, row_sums = _compute_exp_scores(tile_queries, tile_keys, scale * LOG2_E)
            row_weights = weights[head_slice, row_slice] / row_sums
            tile_output += torch.bmm(row_weights[:, None], exp_scores)
    return output.view(batch_size, head_count, key_count)


def _compute_exp_scores(queries: Tensor, keys: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Return the numerators and denominators of each row's base-2 softmax."""
    if queries.is_cpu:
        # Most tiles need no max subtraction, which saves two passes over them.
        exp_scores = _compute_scores(queries, keys, scale).exp2_()
        row_sums = exp_scores.sum(2)
        if is_in_safe_range(row_sums, _MAX_SAFE_EXP_SUM):
            return exp_scores, row_sums
    scores = _compute_scores(queries, keys, scale)
    exp_scores = scores.sub_(scores.amax(2, keepdim=True)).exp2_()
    return exp_scores, exp_scores.sum(2)


def _compute_scores(queries: Tensor, keys: Tensor, scale: float) -> Tensor:
    head_count, query_count, head_dim = queries.shape
    is_supported = queries.is_cpu and queries.dtype == torch.float32
    if not (is_supported and query_count >= _ONEDNN_MIN_QUERIES and is_onednn_faster()):
        scores = queries.new_empty(head_count, query_count, keys.shape[1])
        return scores.baddbmm_(queries, keys.mT, beta=0, alpha=scale)
    # PyTorch exposes oneDNN's batched float32 matmul only as a grouped 1x1 convolution.
    # `matmul.py` explains why oneDNN is preferred.
    conv_input = queries.new_empty(query_count, head_count, head_dim)
    torch.mul(queries.transpose(0, 1), scale, out=conv_input)
    conv_input = conv_input.view(1, query_count, 1, -1).permute(0, 3, 1, 2)
    scores = torch.conv2d(conv_input, keys.reshape(-1, head_dim, 1, 1), groups=head_count)
    return scores.permute(0, 2, 3, 1).reshape(query_count, head_count, -1).transpose(0, 1)
