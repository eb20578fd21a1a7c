"""The contrastive losses on a matrix so small that each dispatch costs as much as a pass over it.

This is `TiledSoftmax` for one tile and unit weights, in a third of its dispatches. Logits are in
base 2, and each function overwrites them with their gradient if `needs_grad` is set.
"""

import math

import torch
from torch import Tensor

from fastowl_kernels.common import LOG2_E, ContrastiveInputs, convert_dtype
from fastowl_kernels.matmul import matmul_tile
from fastowl_kernels.torch_backend.tiled_softmax import SharedShiftError, SoftmaxOutputs

MAX_ENTRY_COUNT = 2**19
# Up to this scale of the cosines, no ratio of two exponentials underflows.
_MAX_UNSHIFTED_SCALE = 50
_MIN_SAFE_EXPONENTIAL = 2.0**-100
_MAX_FLOAT32_INTEGER = 2**24


def compute_small_softmax(
    inputs: ContrastiveInputs,
    left: Tensor,
    right: Tensor,
    scale: float,
    needs_grad_left: bool,
    needs_grad_right: bool,
) -> tuple[SoftmaxOutputs, int]:
    """Return the outputs of `TiledSoftmax`, and the number of anchors that have a positive.

    `left` is contiguous, and `right` has at least two rows.

    Raises:
        SharedShiftError: If the logits are too far apart for one shift.
    """
    logits = convert_dtype(matmul_tile(left, right.T, scale), inputs.temperature.dtype)
    labels, needs_grad = inputs.labels, needs_grad_left or needs_grad_right
    is_shifted = scale > _MAX_UNSHIFTED_SCALE
    if labels is not None and left is right:
        losses, anchor_count = _contrast_classes(logits, labels, is_shifted, needs_grad)
    else:
        _exponentiate_logits(logits, is_shifted, masks_diagonal=left is right)
        if labels is None:
            probabilities = _contrast_pairs(logits, inputs, is_shifted, needs_grad)
        else:
            probabilities = _contrast_targets(logits, labels, is_shifted, needs_grad)
        losses, anchor_count = probabilities.reciprocal_().log_(), probabilities.shape[0]
    grad_logits = convert_dtype(logits, left.dtype) if needs_grad else logits
    grad_left = matmul_tile(grad_logits, right) if needs_grad_left else None
    grad_right = matmul_tile(grad_logits.T, left) if needs_grad_right else None
    return SoftmaxOutputs(losses, grad_left, grad_right), anchor_count


def _exponentiate_logits(logits: Tensor, is_shifted: bool, masks_diagonal: bool) -> None:
    if masks_diagonal:
        logits.fill_diagonal_(-math.inf)
    (logits.sub_(logits.max()) if is_shifted else logits).exp2_()


def _check_underflow(exponentials: Tensor, is_shifted: bool) -> None:
    if is_shifted and not float(exponentials.min()) > _MIN_SAFE_EXPONENTIAL:
        raise SharedShiftError


def _contrast_targets(
    exponentials: Tensor, labels: Tensor, is_shifted: bool, needs_grad: bool
) -> Tensor:
    """Return the probability of column `labels[i]` in each row i."""
    indices = labels.unsqueeze(1)
    if is_shifted:
        _check_underflow(exponentials.gather(1, indices), is_shifted)
    probabilities = exponentials.div_(exponentials.sum(1, keepdim=True)).gather(1, indices)
    if needs_grad:
        exponentials.scatter_(1, indices, probabilities - 1)
    return probabilities.view(-1)


def _contrast_pairs(
    exponentials: Tensor, inputs: ContrastiveInputs, is_shifted: bool, needs_grad: bool
) -> Tensor:
    """Return each anchor's probability of its pair, for paired rows of `a` and `b`."""
    sums = row_sums = exponentials.sum(1)
    if inputs.is_self_similarity:
        # The diagonals of the two off-diagonal blocks of the contiguous matrix.
        size, pair_count = exponentials.shape[0], inputs.a.shape[0]
        strides = pair_count * (size - 1), size + 1
        positives = exponentials.as_strided((2, pair_count), strides, pair_count)
        probabilities = positives / sums.view(2, -1)
    else:
        positives = exponentials.diagonal()
        if inputs.is_bidirectional:
            sums = torch.stack((row_sums, exponentials.sum(0)))
        probabilities = positives / sums
    _check_underflow(positives, is_shifted)
    if needs_grad:
        factors = sums.reciprocal_()
        if inputs.is_self_similarity or inputs.is_bidirectional:
            row_factors, column_factors = factors.unbind() if factors.ndim == 2 else (factors,) * 2
            exponentials.mul_(row_factors.unsqueeze(1) + column_factors)
            positives.copy_((probabilities - 1).sum(0))
        else:
            exponentials.mul_(factors.unsqueeze(1))
            torch.sub(probabilities, 1, out=positives)
    return probabilities.view(-1)


def _contrast_classes(
    logits: Tensor, labels: Tensor, is_shifted: bool, needs_grad: bool
) -> tuple[Tensor, int]:
    """Return SupCon's losses, and the number of anchors that have a positive."""
    if int(labels.max()) > _MAX_FLOAT32_INTEGER:
        labels = labels.unique(return_inverse=True)[1]
    # A comparison is vectorized only if its operands and result have one dtype.
    classes = labels.to(logits.dtype)
    targets = torch.eq(classes.unsqueeze(1), classes, out=torch.empty_like(logits))
    counts = targets.fill_diagonal_(0).sum(1, keepdim=True)
    is_anchor = counts.sign()
    # Rows of one class have equal counts, so `targets` stays symmetric.
    targets.div_(counts.clamp_min_(1))
    if is_shifted:
        logits.sub_(logits.fill_diagonal_(-math.inf).max()).fill_diagonal_(0)
    positive_logits = (targets * logits).sum(1, keepdim=True)
    sums = logits.exp2_().fill_diagonal_(0).sum(1, keepdim=True)
    _check_underflow(sums, is_shifted)
    if needs_grad:
        factors = is_anchor / sums
        logits.mul_(factors + factors.T).sub_(targets, alpha=2)
    losses = sums.log_().sub_(positive_logits, alpha=1 / LOG2_E).mul_(is_anchor)
    return losses.view(-1), int(is_anchor.sum())
