"""DMCL's four fusions of L2-normalized visual and text features, each (B, D) (table 4)."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fastowl import ops
from fastowl.learners.checkpoint import KeyMap

FUSION_KEYS: KeyMap = {"text_logit": "text_odds", "query_weight": "to_query"}


class AverageFusion(nn.Module):
    """The mean of the two features."""

    def forward(self, visual: Tensor, text: Tensor) -> Tensor:
        return (visual + text) / 2


class AdaptiveFusion(nn.Module):
    """A weighted mean, with one learned weight for all images."""

    def __init__(self) -> None:
        super().__init__()
        self.text_logit = nn.Parameter(torch.zeros(()))

    def forward(self, visual: Tensor, text: Tensor) -> Tensor:
        return torch.lerp(visual, text, self.text_logit.sigmoid())


class ConcatenationFusion(nn.Module):
    """The concatenation (B, 2 D) of the two features."""

    def forward(self, visual: Tensor, text: Tensor) -> Tensor:
        return torch.cat([visual, text], dim=1)


class CrossAttentionFusion(nn.Module):
    """Each modality attends to both, because attention over a single key is constant.

    The key projection is folded into the query projection. That is initialized to zero, so the
    fusion starts as the average.
    """

    def __init__(self, feature_dim: int) -> None:
        super().__init__()
        self.query_weight = nn.Parameter(torch.zeros(feature_dim, feature_dim))

    def forward(self, visual: Tensor, text: Tensor) -> Tensor:
        tokens = torch.stack([visual, text], dim=1)
        with torch.autocast(tokens.device.type, enabled=False):
            return ops.attention_pool(tokens, tokens @ self.query_weight).mean(1)


FUSION_FACTORIES: dict[str, Callable[[int], nn.Module]] = {
    "average": lambda feature_dim: AverageFusion(),
    "adaptive": lambda feature_dim: AdaptiveFusion(),
    "concatenation": lambda feature_dim: ConcatenationFusion(),
    "cross-attention": CrossAttentionFusion,
}
