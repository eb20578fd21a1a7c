"""The contrastive losses' fallback, with the arguments and results of their autograd functions."""

import torch
from torch import Tensor

from fastowl.ops import reference
from fastowl.ops.validation import Reduction, Temperature
from fastowl_kernels.common import ContrastiveMode


def compute_reference_loss(
    a: Tensor,
    b: Tensor | None,
    temperature: Temperature,
    labels: Tensor | None,
    mode: ContrastiveMode,
    reduction: Reduction,
) -> Tensor:
    """Compute the loss of `ContrastiveInputs` with the reference op that `mode` and `b` select."""
    if b is None:
        assert labels is not None
        # The reference masks its logits in place, so under `vmap` they need the labels' batching.
        a = a + torch.zeros_like(labels)[:, None]
        return reference.supcon(a, labels, temperature, reduction)
    if mode is ContrastiveMode.SELF_SIMILARITY:
        return reference.info_nce(a, b, temperature, None, reduction)
    if labels is not None:
        return compute_reference_cross_entropy(a, b, temperature, labels, 0.0, 0.0, 0.0, reduction)
    operand_pairs = [(a, b), (b, a)] if mode is ContrastiveMode.BIDIRECTIONAL else [(a, b)]
    losses = [reference.alignment_loss(x, y, temperature, False, "none") for x, y in operand_pairs]
    return reference.reduce_losses(torch.cat(losses), reduction)


def compute_reference_cross_entropy(
    features: Tensor,
    prototypes: Tensor,
    temperature: Temperature,
    labels: Tensor,
    label_smoothing: float,
    cosine_margin: float,
    angular_margin: float,
    reduction: Reduction,
) -> Tensor:
    """Compute the reference cross-entropy to class indices, with a mean of 0 if all are ignored."""
    settings = temperature, label_smoothing, cosine_margin, angular_margin
    losses = reference.cosine_cross_entropy(features, prototypes, labels, *settings, "none")
    if reduction != "mean":
        return reference.reduce_losses(losses, reduction)
    return losses.sum() / (labels >= 0).sum().clamp_min(1)
