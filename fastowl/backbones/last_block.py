"""The last block of a ViT, computed for the class token only."""

import copy

import torch
from torch import Tensor, nn

from fastowl import ops
from fastowl.backbones.weights import VisionWeights


class LastBlock(nn.Module):
    """A copy of the last block, the final norm and the projection of `weights`.

    With one query, the key projection folds into the query and the value projection moves after
    the weighted sum, so the only work over all tokens is one `attention_pool`. This is exact.
    """

    projection: Tensor | None

    def __init__(self, weights: VisionWeights) -> None:
        super().__init__()
        self.block = copy.deepcopy(weights.blocks[-1])
        self.final_norm = copy.deepcopy(weights.final_norm)
        self.register_buffer("projection", weights.projection)
        self.embed_dim = self.block.qkv.in_features

    def forward(self, activations: Tensor) -> Tensor:
        """Compute the class token after the final norm.

        Args:
            activations: (B, 1 + N, D), the output of `Trunk`.

        Returns:
            (B, D) features, before the projection.
        """
        block, norm = self.block, self.block.attention_norm
        class_token = activations[:, 0].to(norm.weight.dtype)
        qkv_shape = (3, block.head_count, -1)
        query_weight, key_weight, value_weight = block.qkv.weight.view(*qkv_shape, self.embed_dim)
        query_bias, _, value_bias = block.qkv.bias.view(qkv_shape)

        queries = torch.einsum("bd,hed->bhe", norm(class_token), query_weight) + query_bias
        # Softmax is invariant to the norm's shift and to the key bias, so both are omitted.
        scaled_queries = queries * queries.shape[-1] ** -0.5
        folded_queries = torch.einsum("bhe,hed->bhd", scaled_queries, key_weight)
        pooled = ops.attention_pool(activations[:, 1:], folded_queries * norm.weight)
        values = torch.einsum("bhd,hed->bhe", pooled * norm.weight + norm.bias, value_weight)
        output = block.apply_output_layers(class_token, (values + value_bias).flatten(1))
        features: Tensor = self.final_norm(output)
        return features

    def project_features(self, features: Tensor) -> Tensor:
        """Map (..., D) into CLIP's joint space, (..., E); the identity without a projection."""
        return features if self.projection is None else features @ self.projection
