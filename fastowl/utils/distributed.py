"""Collectives over a `torch.distributed` group. A group of None means a single process."""

import torch
import torch.distributed as dist
from torch import Tensor

from fastowl.utils.typing import Group


def get_rank_and_world_size(group: Group) -> tuple[int, int]:
    """Return the rank of this process and the world size of `group`."""
    return (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))


def all_reduce_max(group: Group, values: list[int], device: torch.device) -> list[int]:
    """Return the elementwise maximum of `values` over `group`, reduced on `device`."""
    if group is None:
        return values
    maxima = torch.tensor(values, dtype=torch.int64, device=device)
    dist.all_reduce(maxima, dist.ReduceOp.MAX, group)
    return maxima.tolist()


def all_gather_interleaved(group: Group, tensor: Tensor) -> Tensor:
    """Gather a tensor from every process, in round-robin order.

    Args:
        group: The W processes.
        tensor: (N, ...), with the same shape in every process.

    Returns:
        (N W, ...): row 0 of every rank, then row 1 of every rank, and so on.
    """
    if group is None:
        return tensor
    tensors = [torch.empty_like(tensor) for _ in range(dist.get_world_size(group))]
    dist.all_gather(tensors, tensor.contiguous(), group)
    return torch.stack(tensors, dim=1).flatten(0, 1)
