"""Allocation of large CPU tensors on huge pages."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_MIN_HUGE_PAGE_BYTES = 4 * 2**20
_CACHE_LINE_BYTES = 64


def allocate_tensor(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocate an uninitialized tensor, like `torch.empty`.

    NumPy requests huge pages from Linux and PyTorch does not, so the first write to a large NumPy
    array causes 512 times fewer page faults and takes a tenth of the time.
    """
    byte_count = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or byte_count < _MIN_HUGE_PAGE_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    buffer = np.empty(byte_count + _CACHE_LINE_BYTES, np.uint8)
    offset = -buffer.ctypes.data % _CACHE_LINE_BYTES
    return torch.frombuffer(buffer[offset : offset + byte_count], dtype=dtype).view(*shape).detach()
