"""The losses that are a softmax cross-entropy over cosine similarities.

With a process `group`, each loss covers the rows of all ranks as one batch, and DDP's averaging
yields the gradients of one process on that batch.
"""

from typing import Any

import torch
from torch import Tensor

from fastowl.ops import backend, contrastive_triton, fallback, reference, validation
from fastowl.ops.contrastive_reference import compute_reference_loss
from fastowl.ops.custom_ops import register_operator
from fastowl.ops.distributed import all_gather_rows
from fastowl.ops.fused_loss import allocate_loss_outputs, compute_fused_loss, select_outputs
from fastowl.ops.row_losses import queue_cross_entropy_forward
from fastowl.ops.validation import Reduction, Temperature
from fastowl.utils.typing import Group
from fastowl_kernels import torch_backend
from fastowl_kernels.common import (
    MIN_UNSHIFTED_TEMPERATURE,
    ContrastiveInputs,
    ContrastiveMode,
    GradientRequest,
)


def info_nce(
    view1: Tensor,
    view2: Tensor,
    temperature: Temperature = 0.5,
    negatives: Tensor | None = None,
    *,
    reduction: Reduction = "mean",
    group: Group = None,
) -> Tensor:
    """Compute SimCLR's or MoCo's loss, equal to lightly's `NTXentLoss`.

    Each of the 2 B rows is an anchor. Its positive is the sample's other view, and all remaining
    rows are negatives. With `negatives`, as in MoCo, only the rows of `view1` are anchors, and they
    have no other negatives.

    Args:
        view1: Unnormalized features of the first view, (B, D).
        view2: Unnormalized features of the second view, (B, D).
        temperature: A positive number, or a one-element tensor that may require grad.
        negatives: Unnormalized features, (M, D), such as a queue of earlier keys. With a `group`,
            they must be the same in every process.
        reduction: `"mean"`, `"sum"` or `"none"`.
        group: A process group whose batches are treated as one, or `None`.

    Returns:
        A scalar in float32 or wider. Unreduced, (2 B,): the rows of `view1`, then of `view2`.
        With `negatives`, (B,).

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If an input is empty, shapes or devices do not match, `temperature` is not
            positive, or `reduction` is unknown.
    """
    validation.validate_paired_batches("view1", view1, "view2", view2)
    view1, view2 = all_gather_rows(group, view1, view2)
    if negatives is not None:
        return _compute_queue_loss(view1, view2, negatives, temperature, reduction)
    mode = ContrastiveMode.SELF_SIMILARITY
    return compute_loss(view1, view2, None, temperature, mode, reduction)


def supcon(
    features: Tensor,
    labels: Tensor,
    temperature: Temperature = 0.1,
    *,
    reduction: Reduction = "mean",
    group: Group = None,
) -> Tensor:
    """Compute the supervised contrastive loss, equal to pytorch-metric-learning's `SupConLoss`.

    The only row of a class is a negative for the other rows, but is excluded from the mean.

    Args:
        features: Unnormalized features, (N, D), or (N, V, D) for V views of each sample. Each view
            is then a row with its sample's label.
        labels: Integer class labels, (N,). Rows with a negative label are ignored.
        temperature: A positive number, or a one-element tensor that may require grad.
        reduction: `"mean"`, `"sum"` or `"none"`.
        group: A process group whose batches are treated as one, or `None`.

    Returns:
        A scalar in float32 or wider. Unreduced, (N,) or (N, V), with 0 for rows that have no
        positive.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If `features` is empty, shapes or devices do not match, `temperature` is not
            positive, or `reduction` is unknown.
    """
    has_views = isinstance(features, Tensor) and features.ndim == 3
    validation.validate_float_tensor("features", features, 3 if has_views else 2)
    labels = validation.validate_labels(labels, features)
    features, labels = all_gather_rows(group, features, labels)
    mode = ContrastiveMode.SELF_SIMILARITY
    if not has_views:
        return compute_loss(features, None, labels, temperature, mode, reduction)
    shape = features.shape[:2]
    labels = labels[:, None].expand(shape).flatten()
    loss = compute_loss(features.flatten(0, 1), None, labels, temperature, mode, reduction)
    return loss.view(shape) if reduction == "none" else loss


def alignment_loss(
    a: Tensor,
    b: Tensor,
    temperature: Temperature = 0.07,
    symmetric: bool = True,
    *,
    reduction: Reduction = "mean",
    group: Group = None,
) -> Tensor:
    """Compute CLIP's loss, equal to open_clip's `ClipLoss` with `logit_scale = 1 / temperature`.

    Args:
        a: Unnormalized anchors, (B, D).
        b: Unnormalized candidates, (B, D). Row i is the positive of row i of `a`.
        temperature: A positive number, or a one-element tensor that may require grad.
        symmetric: Whether to average with the loss that has `b` as anchors and `a` as candidates.
        reduction: `"mean"`, `"sum"` or `"none"`.
        group: A process group whose batches are treated as one, or `None`.

    Returns:
        A scalar in float32 or wider. Unreduced, (B,).

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If `a` and `b` are empty or differ in shape or device, `temperature` is not
            positive, or `reduction` is unknown.
    """
    validation.validate_paired_batches("a", a, "b", b)
    a, b = all_gather_rows(group, a, b)
    mode = ContrastiveMode.BIDIRECTIONAL if symmetric else ContrastiveMode.ONE_WAY
    loss = compute_loss(a, b, None, temperature, mode, reduction)
    if not symmetric or reduction == "mean":
        return loss
    return loss / 2 if reduction == "sum" else loss.view(2, -1).mean(0)


def compute_loss(
    a: Tensor,
    b: Tensor | None,
    labels: Tensor | None,
    temperature: Temperature,
    mode: ContrastiveMode,
    reduction: Reduction,
) -> Tensor:
    """Compute the loss that these fields of `ContrastiveInputs` describe, for validated tensors."""
    validation.validate_reduction(reduction)
    dtype = backend.get_matmul_dtype(a, b)
    exponentials_fit = isinstance(temperature, float) and temperature >= MIN_UNSHIFTED_TEMPERATURE
    is_traced = fallback.is_required() or torch.compiler.is_compiling()
    kernels = None if is_traced else backend.select_backend(a.device, dtype)
    if kernels is not None and kernels is not torch_backend:
        if not (isinstance(temperature, float) and temperature > 0):
            temperature = validation.validate_temperature(
                "temperature", temperature, a.device, dtype
            )
        return contrastive_triton.compute_loss(
            kernels, (a, b, labels), temperature, dtype, mode, reduction, exponentials_fit
        )
    # The Triton kernels make this assertion themselves.
    if labels is not None and b is not None:
        validation.assert_labels_in_range(labels, b)
    temperature = validation.validate_temperature("temperature", temperature, a.device, dtype)
    return compute_fused_loss(
        *(contrastive_loss_forward, _compute_reference_loss, (a, b, temperature, labels)),
        *((mode.value, exponentials_fit), dtype, reduction),
    )


def _compute_queue_loss(
    queries: Tensor, keys: Tensor, negatives: Tensor, temperature: Temperature, reduction: Reduction
) -> Tensor:
    validation.validate_same_feature_dim("view1", queries, "negatives", negatives)
    validation.validate_reduction(reduction)
    dtype = backend.get_matmul_dtype(queries, negatives)
    temperature = validation.validate_temperature("temperature", temperature, keys.device, dtype)
    tensors = queries, negatives, temperature, keys
    return compute_fused_loss(
        queue_cross_entropy_forward, _compute_reference_queue_loss, tensors, (), dtype, reduction
    )


def _compute_reference_queue_loss(
    queries: Tensor, negatives: Tensor, temperature: Tensor, keys: Tensor, reduction: Reduction
) -> Tensor:
    return reference.info_nce(queries, keys, temperature, negatives, reduction)


def _compute_reference_loss(*arguments: Any) -> Tensor:
    a, b, temperature, labels, mode, _, reduction = arguments
    return compute_reference_loss(a, b, temperature, labels, ContrastiveMode(mode), reduction)


def _allocate_loss_outputs(*arguments: Any) -> list[Tensor]:
    a, b, temperature, labels, mode, _, dtype = arguments[:7]
    inputs = ContrastiveInputs(a, b, labels, temperature, dtype, ContrastiveMode(mode))
    return allocate_loss_outputs(*arguments, row_count=inputs.anchor_count)


@register_operator(_allocate_loss_outputs)
def contrastive_loss_forward(
    a: Tensor,
    b: Tensor | None,
    temperature: Tensor,
    labels: Tensor | None,
    mode: str,
    exponentials_fit: bool,
    dtype: torch.dtype,
    weights: Tensor | None,
    needs_grad: list[bool],
    reduction: str,
) -> list[Tensor]:
    inputs = ContrastiveInputs(
        a, b, labels, temperature, dtype, ContrastiveMode(mode), exponentials_fit
    )
    # The temperature's gradient is derived from the radial gradient of `a`.
    needs_grad_a = needs_grad[0] or needs_grad[2]
    request = GradientRequest(needs_grad_a, needs_grad[1], weights, reduction == "mean")
    outputs = backend.select_backend(a.device, dtype).contrastive_loss_forward(inputs, request)
    grad_temperature = None
    if needs_grad[2] and outputs.radial_grad is not None:
        grad_temperature = contrastive_triton.compute_temperature_grad(
            outputs.radial_grad, temperature, inputs.is_self_similarity
        )
    loss = outputs.losses if reduction == "none" else outputs.total
    return select_outputs(loss, (outputs.grad_a, outputs.grad_b, grad_temperature), needs_grad)
