"""The trainable model of the CGCD learners."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastowl.backbones.last_block import LastBlock
from fastowl.learners.cgcd.fusion import FUSION_KEYS
from fastowl.learners.checkpoint import LAST_BLOCK_KEYS, WHITENING_KEYS, KeyMap, nest_keys
from fastowl.stats.class_statistics import compute_class_means
from fastowl.stats.whitening import Whitening
from fastowl.training.parameters import create_linear

STUDENT_TEMPERATURE = 0.1
_PROJECTION_DIM = 256
_PROJECTOR_INIT_STD = 0.02

MODEL_KEYS: KeyMap = {
    **nest_keys("last_block", "last_block", LAST_BLOCK_KEYS),
    **nest_keys("fusion", "fusion", FUSION_KEYS),
    **nest_keys("visual_whitening", "visual_whitening", WHITENING_KEYS),
    **nest_keys("fused_whitening", "fused_whitening", WHITENING_KEYS),
    "projector": "projector",
    "prototypes": "prototypes",
}


class CGCDModel(nn.Module):
    """The last block, an optional fusion with text, a projector, and the class prototypes.

    Args:
        last_block: The pretrained block, which is copied.
        fusion: Combines visual and text features; None for visual features only.
        whiten: Whiten the visual features, and also the fused ones.
        projector_width: The hidden size of the projector.
        generator: Initializes the projector.
    """

    def __init__(
        self,
        last_block: LastBlock,
        *,
        fusion: nn.Module | None,
        whiten: bool,
        projector_width: int,
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        self.last_block = copy.deepcopy(last_block)
        self.fusion = fusion
        example = torch.zeros(1, last_block.embed_dim)
        feature_dim = (example if fusion is None else fusion(example, example)).shape[1]
        self.visual_whitening = Whitening(last_block.embed_dim) if whiten else nn.Identity()
        self.fused_whitening = Whitening(feature_dim) if whiten and fusion else nn.Identity()
        self.projector = nn.Sequential(
            create_linear(feature_dim, projector_width, _PROJECTOR_INIT_STD, generator),
            nn.GELU(),
            create_linear(projector_width, projector_width, _PROJECTOR_INIT_STD, generator),
            nn.GELU(),
            create_linear(projector_width, _PROJECTION_DIM, _PROJECTOR_INIT_STD, generator),
        )
        self.prototypes = nn.Parameter(torch.empty(0, feature_dim))
        self.to(last_block.final_norm.weight.device)

    def forward(self, activations: Tensor, text_features: Tensor | None) -> Tensor:
        """Map trunk `activations` to the L2-normalized features (B, D) that are classified."""
        return self.forward_head(self.last_block(activations), text_features)

    def forward_head(self, visual_features: Tensor, text_features: Tensor | None) -> Tensor:
        """Apply the part of `forward` that follows the last block."""
        features = self.visual_whitening(visual_features)
        if self.fusion is not None:
            features = self.fused_whitening(self.fusion(_l2_normalize(features), text_features))
        return _l2_normalize(features)

    def initialize_from_features(
        self,
        visual_features: Tensor,
        text_features: Tensor | None,
        targets: Tensor,
        class_count: int,
    ) -> None:
        """Fit the whitening layers, and set the prototypes to the class means."""
        if isinstance(self.visual_whitening, Whitening):
            self.visual_whitening.fit(visual_features, targets, class_count)
        if isinstance(self.fused_whitening, Whitening) and self.fusion is not None:
            whitened = _l2_normalize(self.visual_whitening(visual_features))
            self.fused_whitening.fit(self.fusion(whitened, text_features), targets, class_count)
        features = self.forward_head(visual_features, text_features)
        class_means = compute_class_means(features, targets, class_count)
        self.prototypes = nn.Parameter(_l2_normalize(class_means))

    def project_features(self, features: Tensor) -> Tensor:
        """Map L2-normalized `features` (B, D) to the space (B, 256) of the contrastive losses."""
        # The projector expects the scale of a LayerNorm's output.
        projections: Tensor = self.projector(features * features.shape[1] ** 0.5)
        return projections


def _l2_normalize(features: Tensor) -> Tensor:
    return F.normalize(features.float(), dim=1)
