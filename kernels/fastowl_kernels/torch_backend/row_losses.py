"""Losses of each row of a block of cosines (M, K), which is overwritten with its gradient.

That gradient is the one of the losses summed with `weights` (M,), times the temperature. `None`
weights are ones. Unless `needs_grad` is set, the block and any second result are left undefined.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fastowl_kernels.common import LOG2_E, MIN_SQUARED_SINE, MIN_UNSHIFTED_TEMPERATURE, Margins

# Above this logit, softplus is the identity and sigmoid is 1, even in float64.
_SATURATED_LOGIT = 40


def cross_entropy_rows(
    cosines: Tensor,
    temperature: Tensor,
    labels: Tensor,
    label_smoothing: float,
    margins: Margins,
    weights: Tensor | None,
    needs_grad: bool,
) -> tuple[Tensor, Tensor]:
    """Compute the cross-entropy to the class indices `labels` (M,), which must be in range.

    Returns the losses (M,), and the margins' correction (M,) to each row's dot product of gradient
    and cosines, from which the temperature's gradient is derived.
    """
    block, indices = cosines.to(temperature.dtype), labels.unsqueeze(1)
    class_count, scale = block.shape[1], 1 / float(temperature)
    target_cosines = block.gather(1, indices)
    positives, slopes = _apply_margins(target_cosines, margins)
    if label_smoothing:
        gaps = (positives * (class_count - 1) + target_cosines).sub_(block.sum(1, keepdim=True))
    block.scatter_(1, indices, -math.inf)
    losses, grads = _contrast_positives(block, positives, scale, weights, needs_grad)
    uniform_target = label_smoothing / class_count
    if label_smoothing:
        losses.add_(gaps, alpha=uniform_target * scale)
    if not needs_grad:
        return losses.squeeze(1), grads
    if label_smoothing:
        row_weights = 1.0 if weights is None else weights.unsqueeze(1)
        block.sub_(row_weights, alpha=uniform_target)
        grads.add_(row_weights, alpha=label_smoothing - uniform_target)
    target_grads = grads if slopes is None else grads * slopes
    cosines.copy_(block.scatter_(1, indices, target_grads))
    corrections = grads.mul(positives).addcmul_(target_grads, target_cosines, value=-1)
    return losses.squeeze(1), corrections.squeeze(1)


def queue_cross_entropy_rows(
    cosines: Tensor,
    temperature: Tensor,
    positives: Tensor,
    weights: Tensor | None,
    needs_grad: bool,
) -> tuple[Tensor, Tensor]:
    """Compute the cross-entropy to one more class, whose cosines are `positives` (M,).

    Returns the losses (M,) and the gradient of `positives`.
    """
    block, scale = cosines.to(temperature.dtype), 1 / float(temperature)
    losses, grads = _contrast_positives(block, positives.unsqueeze(1), scale, weights, needs_grad)
    if needs_grad:
        cosines.copy_(block)
    return losses.squeeze(1), grads.squeeze(1)


def soft_cross_entropy_rows(
    cosines: Tensor,
    temperature: Tensor,
    targets: Tensor,
    teacher: tuple[Tensor, Tensor | None] | None,
    label_smoothing: float,
    weights: Tensor | None,
    needs_grad: bool,
) -> Tensor:
    """Compute the cross-entropy (M,) to the probabilities `targets` (M, K).

    With `teacher`, a temperature and an optional center (K,), `targets` holds the teacher's cosines
    instead, and may be overwritten.
    """
    block, targets = cosines.to(temperature.dtype), targets.to(temperature.dtype)
    scale = 1 / float(temperature)
    if teacher is not None:
        teacher_temperature, center = teacher
        targets = targets if center is None else targets.sub_(center)
        targets = targets.mul_(1 / float(teacher_temperature)).softmax(1)
    elif label_smoothing:
        targets = targets.mul(1 - label_smoothing).add_(label_smoothing / block.shape[1])
    block.sub_(block.amax(1, keepdim=True))
    target_cosines, masses = torch.linalg.vecdot(block, targets), targets.sum(1)
    sums = block.mul_(scale * LOG2_E).exp2_().sum(1)
    if needs_grad:
        block.mul_((masses / sums).unsqueeze(1)).sub_(targets)
        cosines.copy_(block if weights is None else block.mul_(weights.unsqueeze(1)))
    return sums.log_().mul_(masses).sub_(target_cosines, alpha=scale)


def sigmoid_rows(
    cosines: Tensor,
    temperature: Tensor,
    bias: Tensor,
    first_row: int,
    weights: Tensor | None,
    needs_grad: bool,
) -> tuple[Tensor, Tensor]:
    """Sum each row's binary cross-entropies, where row i's positive is column `first_row` + i.

    Returns the losses (M,) and each row's gradient of `bias`.
    """
    block, scale = cosines.to(temperature.dtype), 1 / float(temperature)
    positives = torch.add(bias, block, alpha=scale, out=block).diagonal(first_row).neg_()
    # The loss and the gradient share one exponential, which is a third of their cost.
    if scale + abs(float(bias)) < 2 * _SATURATED_LOGIT:
        terms = block.exp_().log1p()
    else:
        terms = F.softplus(block, threshold=_SATURATED_LOGIT)
        block.clamp_max_(_SATURATED_LOGIT).exp_()
    losses = terms.sum(1)
    if not needs_grad:
        return losses, losses
    block.div_(torch.add(block, 1, out=terms))
    positives.neg_()
    cosines.copy_(block if weights is None else block.mul_(weights.unsqueeze(1)))
    return losses, block.sum(1)


def _apply_margins(cosines: Tensor, margins: Margins) -> tuple[Tensor, Tensor | None]:
    """Return the target cosines after the margins, and their derivatives unless those are 1."""
    slopes = None
    if margins.angular:
        margin_cosine, margin_sine, penalty = margins.get_angular_terms()
        squared_sines = 1 - cosines * cosines
        sines = squared_sines.clamp_min(MIN_SQUARED_SINE).sqrt_()
        is_past_pi = cosines < -margin_cosine
        slopes = (cosines / sines).masked_fill_(squared_sines < MIN_SQUARED_SINE, 0)
        slopes.mul_(margin_sine).add_(margin_cosine).masked_fill_(is_past_pi, 1)
        rotated = (cosines * margin_cosine).sub_(sines, alpha=margin_sine)
        cosines = torch.where(is_past_pi, cosines - penalty, rotated)
    return cosines - margins.cosine if margins.cosine else cosines, slopes


def _contrast_positives(
    negatives: Tensor, positives: Tensor, scale: float, weights: Tensor | None, needs_grad: bool
) -> tuple[Tensor, Tensor]:
    """Return the losses and the gradient of `positives` (M, 1); overwrite `negatives` with theirs.

    The positive stays out of the sum, so that a loss near 0 and its gradient keep their precision.
    """
    if scale > 1 / MIN_UNSHIFTED_TEMPERATURE:
        maxima = negatives.amax(1, keepdim=True).clamp_min_(-1)
        negatives.sub_(maxima)
        positives = positives - maxima
    sums = negatives.mul_(scale * LOG2_E).exp2_().sum(1, keepdim=True)
    log_odds = sums.log().sub_(positives, alpha=scale)
    losses = F.softplus(log_odds, threshold=_SATURATED_LOGIT)
    if not needs_grad:
        return losses, losses
    masses = log_odds.sigmoid_() if weights is None else log_odds.sigmoid_() * weights.unsqueeze(1)
    negatives.mul_(masses / sums.clamp_min_(torch.finfo(sums.dtype).tiny))
    return losses, masses.neg_()
