"""Small dense factorizations in double precision, without synchronizing with the host."""

import torch
from torch import Tensor


def to_float64(tensor: Tensor) -> Tensor:
    """Convert `tensor` to float64 on its device, or on the CPU if that is MPS, which lacks it."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()


def invert_cholesky_factor(matrices: Tensor) -> Tensor:
    """Return the inverse of L, where L @ L.mT is each of the positive definite `matrices`."""
    identity = torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
    lower = torch.linalg.cholesky_ex(matrices).L
    inverse: Tensor = torch.linalg.solve_triangular(lower, identity, upper=False)
    return inverse
