"""The cross-entropy of a cosine head, with label smoothing, soft labels and margins."""

import math

import torch
from torch import Tensor

from fastowl.ops import backend, contrastive, fallback, reference, validation
from fastowl.ops.contrastive_reference import compute_reference_cross_entropy
from fastowl.ops.distributed import all_gather_rows
from fastowl.ops.fused_loss import compute_fused_loss
from fastowl.ops.row_losses import margin_cross_entropy_forward, soft_cross_entropy_forward
from fastowl.ops.validation import Reduction, Temperature
from fastowl.utils.typing import Group
from fastowl_kernels.common import ContrastiveMode


def cosine_cross_entropy(
    features: Tensor,
    prototypes: Tensor,
    labels: Tensor,
    temperature: Temperature = 0.1,
    label_smoothing: float = 0.0,
    cosine_margin: float = 0.0,
    angular_margin: float = 0.0,
    *,
    reduction: Reduction = "mean",
    group: Group = None,
) -> Tensor:
    """Compute the cross-entropy of `cosine_logits` without materializing the (N, K) logits.

    With margins, the labeled class's cosine becomes cos(angle + `angular_margin`) -
    `cosine_margin`. This equals pytorch-metric-learning's `CosFaceLoss` and `ArcFaceLoss` with
    `scale = 1 / temperature`.

    Args:
        features: Unnormalized features, (N, D).
        prototypes: Unnormalized class prototypes, (K, D).
        labels: Integer class indices below K, (N,), where rows with a negative label are ignored.
            Or floating-point class probabilities, (N, K), as from mixup or `sinkhorn`.
        temperature: A positive number, or a one-element tensor that may require grad.
        label_smoothing: The weight of the uniform distribution in the targets, in [0, 1].
        cosine_margin: CosFace's margin, in [0, 2]. It requires class indices.
        angular_margin: ArcFace's margin in radians, in [0, pi / 2]. It requires class indices.
        reduction: `"mean"`, `"sum"` or `"none"`.
        group: A process group whose batches are treated as one, or `None`.

    Returns:
        A scalar in float32 or wider. Unreduced, (N,), with 0 for ignored rows.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If an input is empty, shapes or devices do not match, a setting is out of range,
            probabilities come with a margin, `reduction` is unknown, or a label is K or more. On a
            GPU, the last is a device-side assertion.
    """
    validation.validate_same_feature_dim("features", features, "prototypes", prototypes)
    settings = (
        validation.validate_in_range("label_smoothing", label_smoothing, 1),
        validation.validate_in_range("cosine_margin", cosine_margin, 2),
        validation.validate_in_range("angular_margin", angular_margin, math.pi / 2),
    )
    has_probabilities = isinstance(labels, Tensor) and labels.ndim == 2
    if has_probabilities:
        _validate_probabilities(labels, features, prototypes, cosine_margin or angular_margin)
    else:
        labels = validation.validate_labels(labels, features)
    features, labels = all_gather_rows(group, features, labels)
    if not has_probabilities and settings == (0, 0, 0):
        mode = ContrastiveMode.ONE_WAY
        return contrastive.compute_loss(features, prototypes, labels, temperature, mode, reduction)

    validation.validate_reduction(reduction)
    dtype = backend.get_matmul_dtype(features, prototypes)
    temperature = validation.validate_temperature("temperature", temperature, labels.device, dtype)
    tensors = features, prototypes, temperature, labels
    if not has_probabilities:
        validation.assert_labels_in_range(labels, prototypes)
        return compute_fused_loss(
            margin_cross_entropy_forward,
            compute_reference_cross_entropy,
            tensors,
            settings,
            dtype,
            reduction,
        )
    if labels.requires_grad and torch.is_grad_enabled():
        # The gradient of the probabilities is as large as the logits.
        return fallback.run_reference(_compute_reference_loss, *tensors, settings[0], reduction)
    return compute_fused_loss(
        soft_cross_entropy_forward, _compute_reference_loss, tensors, settings[:1], dtype, reduction
    )


def _compute_reference_loss(
    features: Tensor,
    prototypes: Tensor,
    temperature: Tensor,
    probabilities: Tensor,
    label_smoothing: float,
    reduction: Reduction,
) -> Tensor:
    return reference.cosine_cross_entropy(
        features, prototypes, probabilities, temperature, label_smoothing, reduction=reduction
    )


def _validate_probabilities(
    labels: Tensor, features: Tensor, prototypes: Tensor, margin: float
) -> None:
    shape = features.shape[0], prototypes.shape[0]
    if labels.shape != shape:
        raise ValueError(
            f"labels must have shape ({shape[0]},) as class indices, or {shape} as probabilities, "
            f"got {tuple(labels.shape)}"
        )
    validation.validate_float_tensor("labels of shape (N, K)", labels)
    validation.validate_same_device("features", features, "labels", labels)
    if margin:
        raise ValueError(
            "cosine_margin and angular_margin require labels to be class indices, "
            f"got probabilities of shape {shape}"
        )
