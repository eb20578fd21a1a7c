"""Differentiable all-gather for uneven batch sizes."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastowl.utils.typing import Group


def all_gather_rows(group: Group, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Concatenate each tensor's rows from all ranks of `group`, in rank order.

    The tensors of one rank have the same row count, which may differ between ranks. Without a
    `group`, they are returned unchanged.
    """
    if group is None:
        return tensors
    local_row_count = torch.tensor([tensors[0].shape[0]], device=tensors[0].device)
    gathered = [torch.empty_like(local_row_count) for _ in range(dist.get_world_size(group))]
    dist.all_gather(gathered, local_row_count, group)
    row_counts = torch.cat(gathered).tolist()
    return tuple(_AllGatherFunction.apply(tensor, row_counts, group) for tensor in tensors)


class _CollectiveFunction(torch.autograd.Function):
    """Separates `setup_context` from `forward`, as `torch.func` requires."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.row_counts, ctx.group = inputs


class _AllGatherFunction(_CollectiveFunction):
    """Sums the gradients over the ranks, which DDP's division by the world size cancels."""

    @staticmethod
    def forward(local_rows: Tensor, row_counts: list[int], group: Group) -> Tensor:
        padded = local_rows.new_zeros(max(row_counts), *local_rows.shape[1:])
        padded[: len(local_rows)] = local_rows
        gathered = [torch.empty_like(padded) for _ in row_counts]
        dist.all_gather(gathered, padded, group)
        return torch.cat(
            [rows[:row_count] for rows, row_count in zip(gathered, row_counts, strict=True)]
        )

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        return _ReduceScatterFunction.apply(grad_output, ctx.row_counts, ctx.group), None, None


class _ReduceScatterFunction(_CollectiveFunction):
    """The adjoint of `_AllGatherFunction`, so that each is differentiable to any order."""

    @staticmethod
    def forward(all_rows: Tensor, row_counts: list[int], group: Group) -> Tensor:
        total = all_rows.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        local_rows: Tensor = total.split(row_counts)[dist.get_rank(group)]
        return local_rows

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        return _AllGatherFunction.apply(grad_output, ctx.row_counts, ctx.group), None, None
