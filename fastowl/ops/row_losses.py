"""The operators of the losses that run a row kernel on `ChunkedCosines`.

`fused_loss.py` describes their common arguments and results.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastowl.ops.chunked_cosines import ChunkedCosines
from fastowl.ops.custom_ops import register_operator
from fastowl.ops.fused_loss import allocate_loss_outputs, select_outputs
from fastowl_kernels.common import Margins, get_gradient_dtype, select_rows


@register_operator(allocate_loss_outputs)
def margin_cross_entropy_forward(
    features: Tensor,
    prototypes: Tensor,
    temperature: Tensor,
    labels: Tensor,
    label_smoothing: float,
    cosine_margin: float,
    angular_margin: float,
    dtype: torch.dtype,
    weights: Tensor | None,
    needs_grad: list[bool],
    reduction: str,
) -> list[Tensor]:
    valid_count: Tensor | int = labels.shape[0]
    is_ignored = None
    if not labels.is_cpu or int(labels.min()) < 0:
        is_ignored = labels < 0
        features, labels = features.masked_fill(is_ignored[:, None], 0), labels.clamp_min(0)
        valid_count = (~is_ignored).sum().clamp_min(1).to(temperature.dtype)
        weights = (~is_ignored).to(temperature.dtype) if weights is None else weights * ~is_ignored
    matrix = _create_matrix(features, prototypes, dtype, needs_grad)
    settings = label_smoothing, Margins(cosine_margin, angular_margin)
    blocks = [
        matrix.kernels.cross_entropy_rows(
            *(cosines, temperature, select_rows(labels, rows), *settings),
            *(select_rows(weights, rows), any(needs_grad)),
        )
        for rows, cosines in matrix.iterate_blocks()
    ]
    losses, corrections = map(_concatenate, zip(*blocks, strict=True))
    if is_ignored is not None:
        losses = losses.masked_fill(is_ignored, 0)
    loss, scale = _reduce_losses(losses, temperature, reduction, valid_count)
    gradients = matrix.compute_gradients(scale, temperature if needs_grad[2] else None)
    if (grad_temperature := gradients[2]) is not None:
        grad_temperature -= corrections.sum() * scale / temperature
    return select_outputs(loss, gradients, needs_grad)


@register_operator(allocate_loss_outputs)
def soft_cross_entropy_forward(
    features: Tensor,
    prototypes: Tensor,
    temperature: Tensor,
    probabilities: Tensor,
    label_smoothing: float,
    dtype: torch.dtype,
    weights: Tensor | None,
    needs_grad: list[bool],
    reduction: str,
) -> list[Tensor]:
    matrix = _create_matrix(features, prototypes, dtype, needs_grad)
    blocks = [
        matrix.kernels.soft_cross_entropy_rows(
            *(cosines, temperature, select_rows(probabilities, rows), None, label_smoothing),
            *(select_rows(weights, rows), any(needs_grad)),
        )
        for rows, cosines in matrix.iterate_blocks()
    ]
    loss, scale = _reduce_losses(_concatenate(blocks), temperature, reduction)
    gradients = matrix.compute_gradients(scale, temperature if needs_grad[2] else None)
    return select_outputs(loss, gradients, needs_grad)


@register_operator(allocate_loss_outputs)
def prototype_distillation_forward(
    features: Tensor,
    prototypes: Tensor,
    temperature: Tensor,
    teacher_features: Tensor,
    teacher_prototypes: Tensor,
    teacher_temperature: Tensor,
    center: Tensor | None,
    dtype: torch.dtype,
    weights: Tensor | None,
    needs_grad: list[bool],
    reduction: str,
) -> list[Tensor]:
    matrix = _create_matrix(features, prototypes, dtype, needs_grad)
    teacher_matrix = ChunkedCosines(teacher_features, teacher_prototypes, dtype, False, False)
    teacher_blocks = teacher_matrix.iterate_blocks(matrix.get_chunk_size())
    teacher = teacher_temperature, None if center is None else center.to(temperature).contiguous()
    blocks = [
        matrix.kernels.soft_cross_entropy_rows(
            cosines, temperature, targets, teacher, 0.0, select_rows(weights, rows), any(needs_grad)
        )
        for (rows, cosines), (_, targets) in zip(
            matrix.iterate_blocks(), teacher_blocks, strict=True
        )
    ]
    loss, scale = _reduce_losses(_concatenate(blocks), temperature, reduction)
    gradients = matrix.compute_gradients(scale, temperature if needs_grad[2] else None)
    return select_outputs(loss, gradients, needs_grad)


@register_operator(allocate_loss_outputs)
def queue_cross_entropy_forward(
    queries: Tensor,
    negatives: Tensor,
    temperature: Tensor,
    keys: Tensor,
    dtype: torch.dtype,
    weights: Tensor | None,
    needs_grad: list[bool],
    reduction: str,
) -> list[Tensor]:
    matrix = _create_matrix(queries, negatives, dtype, needs_grad)
    normalized_keys, key_norms = matrix.kernels.l2_normalize_forward(keys, dtype)
    positives = torch.linalg.vecdot(matrix.a.to(temperature), normalized_keys.to(temperature))
    blocks = [
        matrix.kernels.queue_cross_entropy_rows(
            *(cosines, temperature, select_rows(positives, rows)),
            *(select_rows(weights, rows), any(needs_grad)),
        )
        for rows, cosines in matrix.iterate_blocks()
    ]
    losses, grad_positives = map(_concatenate, zip(*blocks, strict=True))
    loss, scale = _reduce_losses(losses, temperature, reduction)
    grad_keys = None
    if matrix.grad_a is not None:
        matrix.grad_a.addcmul_(normalized_keys, grad_positives.unsqueeze(1))
    if needs_grad[3]:
        grad_keys, _ = matrix.kernels.l2_normalize_backward(
            *(normalized_keys, key_norms, matrix.a * grad_positives.unsqueeze(1)),
            *(scale, get_gradient_dtype(keys.dtype)),
        )
    gradients = matrix.compute_gradients(scale, temperature if needs_grad[2] else None)
    return select_outputs(loss, (*gradients, grad_keys), needs_grad)


@register_operator(allocate_loss_outputs)
def sigmoid_loss_forward(
    a: Tensor,
    b: Tensor,
    temperature: Tensor,
    bias: Tensor,
    dtype: torch.dtype,
    weights: Tensor | None,
    needs_grad: list[bool],
    reduction: str,
) -> list[Tensor]:
    matrix = _create_matrix(a, b, dtype, needs_grad)
    blocks = [
        matrix.kernels.sigmoid_rows(
            cosines, temperature, bias, rows.start, select_rows(weights, rows), any(needs_grad)
        )
        for rows, cosines in matrix.iterate_blocks()
    ]
    losses, bias_grads = map(_concatenate, zip(*blocks, strict=True))
    loss, scale = _reduce_losses(losses, temperature, reduction)
    grad_bias = bias_grads.sum() * scale * temperature if needs_grad[3] else None
    gradients = matrix.compute_gradients(scale, temperature if needs_grad[2] else None)
    return select_outputs(loss, (*gradients, grad_bias), needs_grad)


def _create_matrix(
    a: Tensor, b: Tensor, dtype: torch.dtype, needs_grad: list[bool]
) -> ChunkedCosines:
    """`needs_grad` starts with the flags of `a`, `b` and the temperature."""
    return ChunkedCosines(a, b, dtype, needs_grad[0] or needs_grad[2], needs_grad[1])


def _concatenate(blocks: Sequence[Tensor]) -> Tensor:
    return blocks[0] if len(blocks) == 1 else torch.cat(list(blocks))


def _reduce_losses(
    losses: Tensor, temperature: Tensor, reduction: str, valid_count: Tensor | int | None = None
) -> tuple[Tensor, Tensor]:
    """Return the loss, and the `scale` of `ChunkedCosines.compute_gradients`."""
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum(), temperature.reciprocal()
    divisor = losses.shape[0] if valid_count is None else valid_count
    return losses.sum().div_(divisor), (temperature * divisor).reciprocal_()
