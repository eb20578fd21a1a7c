"""Triton kernels and their launchers. Each has the contract of its `torch_backend` counterpart."""

from fastowl_kernels.triton_backend.distillation import (
    DISTILLATION_MATRIX_COUNT,
    self_distillation_backward,
    self_distillation_forward,
)
from fastowl_kernels.triton_backend.normalize import l2_normalize_backward, l2_normalize_forward
from fastowl_kernels.triton_backend.pooling import attention_pool_backward, attention_pool_forward
from fastowl_kernels.triton_backend.rollout import rollout_step
from fastowl_kernels.triton_backend.row_cosine import cosine_distance_rows
from fastowl_kernels.triton_backend.row_losses import (
    cross_entropy_rows,
    queue_cross_entropy_rows,
    sigmoid_rows,
    soft_cross_entropy_rows,
)
from fastowl_kernels.triton_backend.similarity import (
    contrastive_loss_forward,
    ensure_contiguous_inputs,
    plan_contrastive_loss,
)
from fastowl_kernels.triton_backend.sinkhorn import balance_assignments

__all__ = [
    "DISTILLATION_MATRIX_COUNT",
    "attention_pool_backward",
    "attention_pool_forward",
    "balance_assignments",
    "contrastive_loss_forward",
    "cosine_distance_rows",
    "cross_entropy_rows",
    "ensure_contiguous_inputs",
    "l2_normalize_backward",
    "l2_normalize_forward",
    "plan_contrastive_loss",
    "queue_cross_entropy_rows",
    "rollout_step",
    "self_distillation_backward",
    "self_distillation_forward",
    "sigmoid_rows",
    "soft_cross_entropy_rows",
]
