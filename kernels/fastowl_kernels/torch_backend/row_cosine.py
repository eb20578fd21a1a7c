"""Cosine distance between corresponding rows of two matrices."""

import torch
from torch import Tensor

from fastowl_kernels.buffers import allocate_tensor
from fastowl_kernels.common import NORM_EPSILON, get_accumulation_dtype, get_gradient_dtype
from fastowl_kernels.torch_backend.normalize import split_large_rows
from fastowl_kernels.torch_private import weight_norm_backward

type _Outputs = tuple[Tensor, Tensor | None, Tensor | None]


def cosine_distance_rows(
    a: Tensor, b: Tensor, weights: Tensor | None, scale: float, needs_grad: list[bool]
) -> _Outputs:
    """Return one minus the cosines (M,) of `a` and `b` (M, D), and the gradients in `needs_grad`.

    Those are of `scale` times the distances summed with `weights` (M,), in `get_gradient_dtype`.
    """
    row_slices = split_large_rows(a)
    if len(row_slices) == 1:
        return _compute_block(a, b, weights, scale, needs_grad)
    grad_a, grad_b = (
        allocate_tensor(x.shape, get_gradient_dtype(x.dtype), x.device) if is_needed else None
        for x, is_needed in zip((a, b), needs_grad, strict=True)
    )
    distances = []
    for rows in row_slices:
        block_weights = None if weights is None else weights[rows]
        block = _compute_block(a[rows], b[rows], block_weights, scale, needs_grad)
        distances.append(block[0])
        for grad, block_grad in ((grad_a, block[1]), (grad_b, block[2])):
            if grad is not None and block_grad is not None:
                grad[rows] = block_grad
    return torch.cat(distances), grad_a, grad_b


def _compute_block(
    a: Tensor, b: Tensor, weights: Tensor | None, scale: float, needs_grad: list[bool]
) -> _Outputs:
    dtype, input_dtypes = get_accumulation_dtype(a.dtype), (a.dtype, b.dtype)
    if a.dtype != dtype or b.dtype != dtype:
        dtype = torch.promote_types(dtype, b.dtype)
        a, b = a.to(dtype), b.to(dtype)
    rows = a.contiguous(), b.contiguous()
    norms = [
        torch.linalg.vector_norm(x, dim=1, keepdim=True).clamp_min_(NORM_EPSILON) for x in rows
    ]
    gradients: list[Tensor | None] = [None, None]
    cosines = None
    for index, other in ((0, 1), (1, 0)):
        if needs_grad[index]:
            inverse_norms = norms[other].reciprocal()
            gains = inverse_norms * (-scale if weights is None else weights.unsqueeze(1) * -scale)
            # This fused kernel returns the gradient, and the dot products over `norms[index]`.
            grad, projections = weight_norm_backward(rows[other], rows[index], gains, norms[index])
            gradients[index] = grad.to(get_gradient_dtype(input_dtypes[index]))
            cosines = projections.mul_(inverse_norms)
    if cosines is None:
        cosines = (a * b).sum(1, keepdim=True).div_(norms[0]).div_(norms[1])
    return torch.rsub(cosines, 1).squeeze(1), gradients[0], gradients[1]
