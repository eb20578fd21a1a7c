"""A fused optimizer with cosine learning rate decay."""

import math
from typing import Any

import torch
from torch import nn

from fastowl.training.config import Schedule

_FINAL_LR_FACTOR = 1e-3
_WEIGHT_DECAY = 5e-5


class ScheduledOptimizer:
    """Holds its learning rates in tensors, so that a captured CUDA graph sees them change.

    Args:
        schedule: The optimizer type and the initial learning rates.
        model: Its parameters that require gradients are optimized.
        block_parameters: The parameters that use `schedule.block_rate`, and are frozen if it is 0.
        batch_fraction: Actual over nominal batch size; scales SGD's learning rates.
        device: The device of the parameters.
    """

    def __init__(
        self,
        schedule: Schedule,
        model: nn.Module,
        block_parameters: set[nn.Parameter],
        batch_fraction: float,
        device: torch.device,
    ) -> None:
        for parameter in block_parameters:
            parameter.requires_grad_(bool(schedule.block_rate > 0))
        is_cuda, is_sgd = device.type == "cuda", schedule.optimiser == "sgd"
        base_lrs = torch.tensor([schedule.block_rate, schedule.rate])
        base_lrs = base_lrs * (batch_fraction if is_sgd else 1.0)
        self.base_lrs = base_lrs.to(device if is_cuda else "cpu", torch.float32)
        self.lrs = [base_lr.clone() for base_lr in self.base_lrs]
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups: list[dict[str, Any]] = [
            {
                "params": [
                    parameter
                    for parameter in trainable
                    if (parameter in block_parameters, parameter.ndim > 1) == (in_block, is_matrix)
                ],
                "lr": lr,
                "weight_decay": _WEIGHT_DECAY if is_matrix else 0.0,
            }
            for in_block, lr in zip((True, False), self.lrs, strict=True)
            for is_matrix in (True, False)
        ]
        self.optimizer = (
            torch.optim.SGD(groups, momentum=0.9, fused=True)
            if is_sgd
            else torch.optim.AdamW(groups, eps=schedule.epsilon, fused=True, capturable=is_cuda)
        )

    def set_learning_rates(self, progress: float) -> None:
        """Set the learning rates for `progress`, the completed fraction of training."""
        decay = _FINAL_LR_FACTOR + (1 - _FINAL_LR_FACTOR) * (1 + math.cos(math.pi * progress)) / 2
        for lr, base_lr in zip(self.lrs, self.base_lrs, strict=True):
            torch.mul(base_lr, decay, out=lr)

    def step(self) -> None:
        """Update the parameters and clear their gradients."""
        self.optimizer.step()
        self.optimizer.zero_grad()
