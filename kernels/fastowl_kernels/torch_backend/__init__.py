"""Kernels in PyTorch operations: tuned for the CPU, and correct on any device."""

from fastowl_kernels.torch_backend.distillation import (
    DISTILLATION_MATRIX_COUNT,
    self_distillation_backward,
    self_distillation_forward,
)
from fastowl_kernels.torch_backend.normalize import l2_normalize_backward, l2_normalize_forward
from fastowl_kernels.torch_backend.pooling import attention_pool_backward, attention_pool_forward
from fastowl_kernels.torch_backend.rollout import rollout_step
from fastowl_kernels.torch_backend.row_cosine import cosine_distance_rows
from fastowl_kernels.torch_backend.row_losses import (
    cross_entropy_rows,
    queue_cross_entropy_rows,
    sigmoid_rows,
    soft_cross_entropy_rows,
)
from fastowl_kernels.torch_backend.similarity import contrastive_loss_forward
from fastowl_kernels.torch_backend.sinkhorn import balance_assignments

__all__ = [
    "DISTILLATION_MATRIX_COUNT",
    "attention_pool_backward",
    "attention_pool_forward",
    "balance_assignments",
    "contrastive_loss_forward",
    "cosine_distance_rows",
    "cross_entropy_rows",
    "l2_normalize_backward",
    "l2_normalize_forward",
    "queue_cross_entropy_rows",
    "rollout_step",
    "self_distillation_backward",
    "self_distillation_forward",
    "sigmoid_rows",
    "soft_cross_entropy_rows",
]
