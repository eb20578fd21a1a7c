"""The losses of `fastowl.ops` as modules, and an expandable cosine classifier."""

from fastowl.nn.contrastive import AlignmentLoss, InfoNCE, MoCoLoss, SigmoidLoss, SupCon
from fastowl.nn.distillation import (
    FeatureDistillation,
    PrototypeDistillation,
    SelfDistillation,
    Sinkhorn,
)
from fastowl.nn.head import CosineCrossEntropy, CosineHead

__all__ = [
    "AlignmentLoss",
    "CosineCrossEntropy",
    "CosineHead",
    "FeatureDistillation",
    "InfoNCE",
    "MoCoLoss",
    "PrototypeDistillation",
    "SelfDistillation",
    "SigmoidLoss",
    "Sinkhorn",
    "SupCon",
]
