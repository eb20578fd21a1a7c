"""Sinkhorn-Knopp normalization of a matrix of cosines."""

import torch
from torch import Tensor

from fastowl_kernels.common import LOG2_E

# The scaling factors stay within exp(±3 / temperature), which fits in float32 from here up.
_MIN_LINEAR_TEMPERATURE = 0.04


def balance_assignments(cosines: Tensor, temperature: Tensor, iteration_count: int) -> Tensor:
    """Normalize the columns, then the rows, of `exp(cosines / temperature)` (N, K), repeatedly.

    `cosines` may be overwritten. The result has the dtype of `temperature`.
    """
    matrix, scale = cosines.to(temperature.dtype), 1 / float(temperature)
    if scale > 1 / _MIN_LINEAR_TEMPERATURE:
        matrix.mul_(scale)
        for _ in range(iteration_count):
            matrix = matrix.log_softmax(0).log_softmax(1)
        return matrix.exp_()
    # Only the scaling factors are updated, so an iteration reads the matrix and does not write it.
    row_count, column_count = matrix.shape
    column_sums = matrix.mul_(scale * LOG2_E).exp2_().sum(0)
    for iteration in range(1, iteration_count + 1):
        column_factors = column_sums.reciprocal_()
        row_factors = torch.mv(matrix, column_factors).reciprocal_()
        if iteration < iteration_count:
            # Without this ratio, the factors would drift by it in each iteration.
            column_sums.addmv_(matrix.T, row_factors, beta=0, alpha=column_count / row_count)
    return matrix.mul_(column_factors).mul_(row_factors.unsqueeze(1))
