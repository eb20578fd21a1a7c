"""Distillation losses on predictions and on features."""

from typing import Any

import torch
from torch import Tensor

from fastowl.ops import backend, custom_ops, fallback, reference, validation
from fastowl.ops.custom_ops import register_operator
from fastowl.ops.distributed import all_gather_rows
from fastowl.ops.fused_loss import allocate_loss_outputs, compute_fused_loss, select_outputs
from fastowl.ops.row_losses import prototype_distillation_forward
from fastowl.ops.validation import Reduction, Temperature
from fastowl.utils.typing import Group
from fastowl_kernels import matmul
from fastowl_kernels.buffers import allocate_tensor
from fastowl_kernels.common import select_rows, split_range

# A chunk of the cosine matrix has at most the larger of these two element counts.
_COSINE_CHUNK_ELEMENTS = 2**25
_COSINE_CHUNK_INPUT_RATIO = 2


def self_distillation(
    view1: Tensor,
    view2: Tensor,
    prototypes: Tensor,
    student_temperature: Temperature = 0.1,
    teacher_temperature: Temperature = 0.05,
    *,
    reduction: Reduction = "mean",
    group: Group = None,
) -> tuple[Tensor, Tensor]:
    """Compute SimGCD's loss: each view's cross-entropy to the other view's detached prediction.

    Args:
        view1: Unnormalized features of the first view, (B, D).
        view2: Unnormalized features of the second view, (B, D).
        prototypes: Unnormalized class prototypes, (K, D).
        student_temperature: A positive number, or a one-element tensor that may require grad.
        teacher_temperature: The temperature of the targets. It receives no gradient.
        reduction: `"mean"`, `"sum"` or `"none"`.
        group: A process group whose batches are treated as one, or `None`.

    Returns:
        The loss and the mean prediction, in float32 or wider. The loss is a scalar, or unreduced
        (2 B,): the rows of `view1`, then of `view2`. The mean prediction (K,) averages the
        student's probabilities over both views and is differentiable, for entropy regularizers.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If an input is empty, shapes or devices do not match, a temperature is not
            positive, or `reduction` is unknown.
    """
    validation.validate_paired_batches("view1", view1, "view2", view2)
    validation.validate_same_feature_dim("view1", view1, "prototypes", prototypes)
    validation.validate_reduction(reduction)
    view1, view2 = all_gather_rows(group, view1, view2)
    if view1.dtype != view2.dtype:
        view1 = view1.to(torch.promote_types(view1.dtype, view2.dtype))
    dtype = backend.get_matmul_dtype(view1, prototypes)
    temperatures = _validate_temperatures(
        student_temperature, teacher_temperature, view1.device, dtype
    )
    inputs = view1, view2, prototypes, *temperatures
    outputs: tuple[Tensor, Tensor]
    if fallback.is_required():
        outputs = fallback.run_reference(reference.self_distillation, *inputs, reduction)
    else:
        outputs = _SelfDistillationFunction.apply(*inputs, reduction, dtype)
    return outputs


def prototype_distillation(
    features: Tensor,
    prototypes: Tensor,
    teacher_features: Tensor,
    teacher_prototypes: Tensor,
    student_temperature: Temperature = 0.1,
    teacher_temperature: Temperature = 0.05,
    *,
    center: Tensor | None = None,
    reduction: Reduction = "mean",
    group: Group = None,
) -> Tensor:
    """Compute the cross-entropy of a cosine head to a separate teacher's, as in LwF and DINO.

    It equals one pair of views in lightly's `DINOLoss`. The teacher's arguments get no gradient.

    Args:
        features: Unnormalized student features, (N, D).
        prototypes: Unnormalized student prototypes, (K, D). For LwF, those of the old classes.
        teacher_features: Unnormalized teacher features, (N, E).
        teacher_prototypes: Unnormalized teacher prototypes, (K, E).
        student_temperature: A positive number, or a one-element tensor that may require grad.
        teacher_temperature: The temperature of the targets.
        center: DINO's center, (K,), which is subtracted from the teacher's cosines.
        reduction: `"mean"`, `"sum"` or `"none"`.
        group: A process group whose batches are treated as one, or `None`.

    Returns:
        A scalar in float32 or wider. Unreduced, (N,).

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If an input is empty, shapes or devices do not match, a temperature is not
            positive, or `reduction` is unknown.
    """
    validation.validate_same_feature_dim("features", features, "prototypes", prototypes)
    validation.validate_same_feature_dim(
        "teacher_features", teacher_features, "teacher_prototypes", teacher_prototypes
    )
    _validate_row_count("teacher_features", teacher_features, "features", features)
    _validate_row_count("teacher_prototypes", teacher_prototypes, "prototypes", prototypes)
    if center is not None:
        validation.validate_float_tensor("center", center, ndim=1)
        _validate_row_count("center", center, "prototypes", prototypes)
        center = center.detach()
    validation.validate_reduction(reduction)
    features, teacher_features = all_gather_rows(group, features, teacher_features.detach())
    dtype = backend.get_matmul_dtype(features, prototypes)
    student, teacher = _validate_temperatures(
        student_temperature, teacher_temperature, features.device, dtype
    )
    tensors = features, prototypes, student, teacher_features, teacher_prototypes.detach(), teacher
    operator, fallback_loss = prototype_distillation_forward, _compute_reference_prototype_loss
    return compute_fused_loss(operator, fallback_loss, (*tensors, center), (), dtype, reduction)


def feature_distillation(
    features: Tensor, old_features: Tensor, *, reduction: Reduction = "mean", group: Group = None
) -> Tensor:
    """Compute one minus the cosine similarity of corresponding rows.

    Args:
        features: Unnormalized student features, (N, D).
        old_features: Unnormalized teacher features, (N, D). They are not detached.
        reduction: `"mean"`, `"sum"` or `"none"`.
        group: A process group whose batches are treated as one, or `None`.

    Returns:
        A scalar in float32 or wider. Unreduced, (N,).

    Raises:
        TypeError: If an input is not a floating-point tensor.
        ValueError: If the inputs are empty or differ in shape or device, or `reduction` is unknown.
    """
    validation.validate_paired_batches("features", features, "old_features", old_features)
    validation.validate_reduction(reduction)
    dtype = torch.promote_types(features.dtype, old_features.dtype)
    loss = compute_fused_loss(
        *(cosine_distance_forward, reference.feature_distillation, (features, old_features)),
        *((), dtype, reduction if group is None else "none"),
    )
    return loss if group is None else _reduce_losses(all_gather_rows(group, loss)[0], reduction)


def _validate_row_count(name: str, x: Tensor, other_name: str, other: Tensor) -> None:
    validation.validate_same_device(other_name, other, name, x)
    if x.shape[0] != other.shape[0]:
        raise ValueError(
            f"{name} must have the length of {other_name}, {other.shape[0]}, got {x.shape[0]}"
        )


def _validate_temperatures(
    student: Temperature, teacher: Temperature, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    return (
        validation.validate_temperature("student_temperature", student, device, dtype),
        validation.validate_temperature("teacher_temperature", teacher, device, dtype).detach(),
    )


def _compute_reference_prototype_loss(*arguments: Any) -> Tensor:
    features, prototypes, student_temperature, teacher_features, teacher_prototypes = arguments[:5]
    tensors = features, prototypes, teacher_features, teacher_prototypes
    return reference.prototype_distillation(*tensors, student_temperature, *arguments[5:])


def _reduce_losses(losses: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()


def _split_batch(views: Tensor, prototypes: Tensor) -> list[tuple[slice, slice]]:
    """Return each chunk's slice of the samples and its slice of the interleaved `views`."""
    input_elements = views.numel() + prototypes.numel()
    max_elements = max(_COSINE_CHUNK_ELEMENTS, _COSINE_CHUNK_INPUT_RATIO * input_elements)
    if views.shape[0] * prototypes.shape[0] <= max_elements:
        return [(slice(0, views.shape[0] // 2), slice(0, views.shape[0]))]
    chunks = split_range(views.shape[0] // 2, max_elements // (2 * prototypes.shape[0]))
    return [(chunk, slice(2 * chunk.start, 2 * chunk.stop)) for chunk in chunks]


class _SelfDistillationFunction(torch.autograd.Function):
    """Saves the state of the last chunk, and recomputes the others in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        view1: Tensor,
        view2: Tensor,
        prototypes: Tensor,
        student_temperature: Tensor,
        teacher_temperature: Tensor,
        reduction: Reduction,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        temperatures = student_temperature, teacher_temperature
        fallback.retain_inputs(ctx, view1, view2, prototypes, *temperatures)
        ctx.reduction = reduction
        # The views are interleaved, so that a chunk of rows contains both views of its samples.
        views = torch.stack((view1, view2), dim=1).flatten(0, 1)
        ctx.views_dtype, ctx.prototypes_dtype = views.dtype, prototypes.dtype
        views, view_norms = custom_ops.l2_normalize_forward(views, dtype)
        prototypes, prototype_norms = custom_ops.l2_normalize_forward(prototypes, dtype)
        chunk_losses, chunk_sums = [], []
        for _, rows in _split_batch(views, prototypes):
            losses, probability_sums, state = self_distillation_forward(
                select_rows(views, rows), prototypes, *temperatures
            )
            chunk_losses.append(losses)
            chunk_sums.append(probability_sums)
        ctx.save_for_backward(views, view_norms, prototypes, prototype_norms, state, *temperatures)
        if len(chunk_losses) > 1:
            losses, probability_sums = torch.cat(chunk_losses), torch.stack(chunk_sums).sum(0)
        loss = (
            torch.cat(losses.unbind(1))
            if reduction == "none"
            else _reduce_losses(losses, reduction)
        )
        return loss, probability_sums / views.shape[0]

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor, grad_mean: Tensor) -> tuple[Tensor | None, ...]:
        if inputs := fallback.pop_inputs_if_required(ctx, grad_loss, grad_mean):
            return fallback.differentiate_reference(
                ctx, reference.self_distillation, (*inputs, ctx.reduction), grad_loss, grad_mean
            )
        views, view_norms, prototypes, prototype_norms, last_state, *temperatures = (
            ctx.saved_tensors
        )
        student_temperature, row_count = temperatures[0], views.shape[0]
        grad_probability_sums = grad_mean / row_count
        if ctx.reduction == "none":
            grad_losses = grad_loss.reshape(2, -1).T
        else:
            grad_losses = grad_loss / row_count if ctx.reduction == "mean" else grad_loss
            grad_losses = grad_losses.expand(row_count // 2, 2)
        needs_grad_views = ctx.needs_input_grad[0] or ctx.needs_input_grad[1]
        needs_grad_prototypes, needs_grad_temperature = ctx.needs_input_grad[2:4]
        chunks = _split_batch(views, prototypes)
        # The gradients of the normalized rows, before division by the temperature.
        grad_view_chunks, grad_prototypes = [], None
        for index, (samples, rows) in enumerate(chunks):
            chunk_views, state = select_rows(views, rows), last_state
            if index < len(chunks) - 1:
                state = self_distillation_forward(chunk_views, prototypes, *temperatures)[2]
            grad_logits = self_distillation_backward(
                state,
                student_temperature,
                temperatures[1],
                select_rows(grad_losses, samples),
                grad_probability_sums,
            )
            if needs_grad_views or needs_grad_temperature:
                grad_view_chunks.append(custom_ops.matmul(grad_logits, prototypes))
            if needs_grad_prototypes:
                term = custom_ops.matmul(grad_logits.T, chunk_views)
                if grad_prototypes is None:
                    accumulation_dtype = student_temperature.dtype
                    grad_prototypes = term if len(chunks) == 1 else term.to(accumulation_dtype)
                else:
                    grad_prototypes += term

        scale = student_temperature.reciprocal()
        grad_views = grad_temperature = None
        if grad_view_chunks:
            grad_views = grad_view_chunks[0] if len(chunks) == 1 else torch.cat(grad_view_chunks)
            grad_views, radial_grad = custom_ops.l2_normalize_backward(
                views, view_norms, grad_views, scale, ctx.views_dtype
            )
            grad_temperature = -radial_grad.sum() * scale if needs_grad_temperature else None
        if grad_prototypes is not None:
            grad_prototypes, _ = custom_ops.l2_normalize_backward(
                prototypes, prototype_norms, grad_prototypes, scale, ctx.prototypes_dtype
            )
        grad_view1 = grad_view2 = None
        if needs_grad_views and grad_views is not None:
            grad_view1, grad_view2 = grad_views[0::2], grad_views[1::2]
        return grad_view1, grad_view2, grad_prototypes, grad_temperature, None, None, None


def _get_state_shape(views: Tensor, prototypes: Tensor) -> tuple[int, int, int, int]:
    matrix_count = backend.select_backend(views.device, views.dtype).DISTILLATION_MATRIX_COUNT
    return matrix_count, views.shape[0] // 2, 2, prototypes.shape[0]


@register_operator(
    lambda views, prototypes, temperature, _: (
        temperature.new_empty(views.shape[0] // 2, 2),
        temperature.new_empty(prototypes.shape[0]),
        views.new_empty(_get_state_shape(views, prototypes)),
    )
)
def self_distillation_forward(
    views: Tensor, prototypes: Tensor, student_temperature: Tensor, teacher_temperature: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the losses (B, 2), the probability sums (K,) and the backward pass's state."""
    state = allocate_tensor(_get_state_shape(views, prototypes), views.dtype, views.device)
    matmul(views, prototypes.T, out=state[0].flatten(0, 1))
    kernels = backend.select_backend(views.device, views.dtype)
    return *kernels.self_distillation_forward(
        state, student_temperature, teacher_temperature
    ), state


@register_operator(lambda state, *_: state.new_empty(2 * state.shape[1], state.shape[3]))
def self_distillation_backward(
    state: Tensor,
    student_temperature: Tensor,
    teacher_temperature: Tensor,
    grad_losses: Tensor,
    grad_probability_sums: Tensor,
) -> Tensor:
    """Return the gradient (2 B, K) of the student's logits."""
    return (
        backend.select_backend(state.device, state.dtype)
        .self_distillation_backward(
            state, student_temperature, teacher_temperature, grad_losses, grad_probability_sums
        )
        .flatten(0, 1)
    )


@register_operator(allocate_loss_outputs)
def cosine_distance_forward(
    a: Tensor,
    b: Tensor,
    dtype: torch.dtype,
    weights: Tensor | None,
    needs_grad: list[bool],
    reduction: str,
) -> list[Tensor]:
    scale = 1 / a.shape[0] if reduction == "mean" else 1.0
    kernels = backend.select_backend(a.device, dtype)
    losses, grad_a, grad_b = kernels.cosine_distance_rows(a, b, weights, scale, needs_grad)
    return select_outputs(_reduce_losses(losses, reduction), (grad_a, grad_b), needs_grad)
