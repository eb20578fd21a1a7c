"""Fused losses and heads for any training loop. The tensors' device selects the backend."""

from fastowl.ops.assignment import sinkhorn
from fastowl.ops.clustering import expand_head, kmeans
from fastowl.ops.contrastive import alignment_loss, info_nce, supcon
from fastowl.ops.cross_entropy import cosine_cross_entropy
from fastowl.ops.distillation import feature_distillation, prototype_distillation, self_distillation
from fastowl.ops.heads import cosine_logits, cosine_topk
from fastowl.ops.pooling import attention_pool
from fastowl.ops.rollout import attention_rollout
from fastowl.ops.sigmoid import sigmoid_loss

__all__ = [
    "alignment_loss",
    "attention_pool",
    "attention_rollout",
    "cosine_cross_entropy",
    "cosine_logits",
    "cosine_topk",
    "expand_head",
    "feature_distillation",
    "info_nce",
    "kmeans",
    "prototype_distillation",
    "self_distillation",
    "sigmoid_loss",
    "sinkhorn",
    "supcon",
]
