"""Attention rollout: the class token's attention to each input token, through all layers."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from fastowl.ops import backend, fallback, reference, validation
from fastowl.ops.custom_ops import register_operator
from fastowl_kernels.common import get_accumulation_dtype


def attention_rollout(
    queries: Sequence[Tensor],
    keys: Sequence[Tensor],
    residual: float = 0.0,
    *,
    scale: float | None = None,
) -> Tensor:
    """Compute row 0 of A(L) ... A(1) for each head, without materializing an attention matrix.

    For each layer, A = (1 - residual) softmax(scale q k^T) + residual I.

    Args:
        queries: One (B, H, N, d) tensor per layer, first layer first.
        keys: One tensor per layer, with the shape and dtype of the queries.
        residual: The weight of the identity matrix, in [0, 1].
        scale: The multiplier of the scores. The default is 1 / sqrt(d).

    Returns:
        The attention weights (B, H, N), in float32 or wider and with no gradient.

    Raises:
        TypeError: If a layer is not a floating-point tensor.
        ValueError: If there is no layer, the layer counts, shapes, dtypes or devices differ, or
            `residual` is out of range.
    """
    _validate_arguments(queries, keys, residual)
    batch_size, head_count, token_count, head_dim = queries[0].shape
    scale = head_dim**-0.5 if scale is None else scale
    if fallback.is_required():
        layers = [layer.detach() for layer in (*queries, *keys)]
        return fallback.run_reference(_compute_reference_rollout, residual, scale, *layers)
    dtype = get_accumulation_dtype(queries[0].dtype)
    weights = queries[0].new_ones(batch_size, head_count, 1, dtype=dtype)
    for layer_queries, layer_keys in zip(reversed(queries), reversed(keys), strict=True):
        # In the last layer only the class token has nonzero weight, so only its query is read.
        query_count = weights.shape[2]
        new_weights = rollout_step(
            weights, layer_queries.detach()[:, :, :query_count], layer_keys.detach(), scale
        )
        if residual:
            new_weights = new_weights.lerp(F.pad(weights, (0, token_count - query_count)), residual)
        weights = new_weights
    return weights


def _compute_reference_rollout(residual: float, scale: float, *layers: Tensor) -> Tensor:
    """Compute the rollout of `layers`: every layer's queries, then every layer's keys."""
    layer_count, head_dim = len(layers) // 2, layers[0].shape[-1]
    # The reference divides the scores by sqrt(d).
    queries = [layer * (scale * head_dim**0.5) for layer in layers[:layer_count]]
    return reference.attention_rollout(queries, layers[layer_count:], residual)


@register_operator(lambda weights, queries, keys, scale: weights.new_empty(keys.shape[:3]))
def rollout_step(weights: Tensor, queries: Tensor, keys: Tensor, scale: float) -> Tensor:
    kernels = backend.select_backend(keys.device, keys.dtype)
    return kernels.rollout_step(weights, queries, keys, scale)


def _validate_arguments(queries: Sequence[Tensor], keys: Sequence[Tensor], residual: float) -> None:
    if len(queries) != len(keys) or not len(queries):
        raise ValueError(
            f"queries and keys must have one tensor per layer, got {len(queries)} and {len(keys)}"
        )
    first_layer = queries[0]
    for name, layers in (("queries", queries), ("keys", keys)):
        for index, layer in enumerate(layers):
            validation.validate_same_feature_dim(
                "queries[0]", first_layer, f"{name}[{index}]", layer, ndim=4
            )
            if layer.shape != first_layer.shape or layer.dtype != first_layer.dtype:
                raise ValueError(
                    f"{name}[{index}] must have the shape and dtype of queries[0], "
                    f"{tuple(first_layer.shape)} and {first_layer.dtype}, "
                    f"got {tuple(layer.shape)} and {layer.dtype}"
                )
    if not 0 <= residual <= 1:
        raise ValueError(f"residual must be in [0, 1], got {residual}")
