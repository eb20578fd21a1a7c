"""The contrastive losses and their gradients, in tiles that fit in the CPU cache."""

from contextlib import suppress

import torch
from torch import Tensor

from fastowl_kernels.common import (
    LOG2_E,
    ContrastiveInputs,
    ContrastiveMode,
    ContrastiveOutputs,
    GradientRequest,
    convert_dtype,
    get_accumulation_dtype,
    get_gradient_dtype,
)
from fastowl_kernels.torch_backend import small_softmax, tiled_softmax
from fastowl_kernels.torch_backend.normalize import l2_normalize_backward, l2_normalize_forward
from fastowl_kernels.torch_backend.positives import (
    DiagonalPositives,
    Positives,
    SameClassPositives,
    TargetPositives,
)
from fastowl_kernels.torch_backend.tiled_softmax import (
    SharedShiftError,
    SoftmaxOutputs,
    TiledSoftmax,
)


def contrastive_loss_forward(
    inputs: ContrastiveInputs, request: GradientRequest
) -> ContrastiveOutputs:
    """Compute the loss that `inputs` describes, and the gradients in `request`."""
    labels = inputs.labels
    if labels is None:
        return _compute_all_rows(inputs, request)
    sort_by_class = inputs.b is None and labels.shape[0] > tiled_softmax.TILE_SIZE
    if not sort_by_class and int(labels.min()) >= 0:
        return _compute_all_rows(inputs, request)
    indices = (labels >= 0).nonzero()[:, 0]
    if sort_by_class:
        indices = indices[labels[indices].argsort()]
    return _compute_selected_rows(inputs, request, labels, indices)


def _compute_selected_rows(
    inputs: ContrastiveInputs, request: GradientRequest, labels: Tensor, indices: Tensor
) -> ContrastiveOutputs:
    """Compute the loss on `inputs.a[indices]`; the outputs of the other rows are 0."""
    weights = None if request.weights is None else request.weights[indices]
    subset = inputs._replace(a=inputs.a.index_select(0, indices), labels=labels[indices])
    if not len(indices):
        # One row of weight 0 yields zero gradients of the correct shapes.
        subset = inputs._replace(a=torch.zeros_like(inputs.a[:1]), labels=labels.new_zeros(1))
        weights = inputs.temperature.new_zeros(1)
    outputs = _compute_all_rows(subset, request._replace(weights=weights))

    def scatter_rows(values: Tensor) -> Tensor:
        all_rows = values.new_zeros(labels.shape[0], *values.shape[1:])
        return all_rows.index_copy_(0, indices, values[: len(indices)])

    outputs = outputs._replace(
        losses=scatter_rows(outputs.losses), total=outputs.total * bool(len(indices))
    )
    return outputs._replace(grad_a=None if outputs.grad_a is None else scatter_rows(outputs.grad_a))


def _compute_all_rows(inputs: ContrastiveInputs, request: GradientRequest) -> ContrastiveOutputs:
    """Compute the loss for `inputs` that have no negative label."""
    a, b, is_self_similarity = inputs.a, inputs.b, inputs.is_self_similarity
    left_rows = torch.cat([a, b]) if is_self_similarity and b is not None else a
    left, left_norms = l2_normalize_forward(left_rows, inputs.dtype)
    right, right_norms = left, left_norms
    if b is not None and not is_self_similarity:
        right, right_norms = l2_normalize_forward(b, inputs.dtype)
    needs_grad = request.needs_grad_a, request.needs_grad_b
    if is_self_similarity:
        needs_grad = any(needs_grad), False

    (losses, grad_left, grad_right), anchor_count = _compute_softmax(
        inputs, left, right, request.weights, *needs_grad
    )
    divisor = max(1, anchor_count) if request.average else 1
    total = losses.mean() if divisor == losses.shape[0] else losses.sum() / divisor
    grad_a = grad_b = radial_grad = None
    grad_scale = 1 / (divisor * float(inputs.temperature))
    if grad_left is not None:
        grad_a, radial_grad = l2_normalize_backward(
            left, left_norms, grad_left, grad_scale, get_gradient_dtype(left_rows.dtype)
        )
        if is_self_similarity and b is not None:
            grad_a, grad_b = (
                convert_dtype(grad, get_gradient_dtype(x.dtype))
                for grad, x in zip(grad_a.chunk(2), (a, b), strict=True)
            )
    if grad_right is not None and b is not None:
        grad_b, _ = l2_normalize_backward(
            right, right_norms, grad_right, grad_scale, get_gradient_dtype(b.dtype)
        )
    return ContrastiveOutputs(losses, total, grad_a, grad_b, radial_grad)


def _compute_softmax(
    inputs: ContrastiveInputs,
    left: Tensor,
    right: Tensor,
    weights: Tensor | None,
    *needs_grad: bool,
) -> tuple[SoftmaxOutputs, int]:
    """Try the fastest method first. Also return the number of anchors that have a positive."""
    scale, column_count = LOG2_E / float(inputs.temperature), right.shape[0]
    is_small = left.shape[0] * column_count <= small_softmax.MAX_ENTRY_COUNT
    if is_small and column_count > 1 and weights is None:
        with suppress(SharedShiftError):
            return small_softmax.compute_small_softmax(inputs, left, right, scale, *needs_grad)
    positives = _create_positives(inputs)
    symmetric = inputs.mode is not ContrastiveMode.ONE_WAY
    softmax = TiledSoftmax(left, right, scale, positives, symmetric=symmetric, shift_per_row=False)
    try:
        outputs = softmax.compute_outputs(weights, *needs_grad)
    except SharedShiftError:
        outputs = _compute_with_row_shifts(inputs, left, right, weights, *needs_grad)
    if isinstance(positives, SameClassPositives):
        return outputs, int(positives.positive_counts.count_nonzero())
    return outputs, outputs.losses.shape[0]


def _create_positives(inputs: ContrastiveInputs) -> Positives:
    logits = inputs.a.new_zeros(inputs.anchor_count, dtype=get_accumulation_dtype(inputs.dtype))
    if inputs.labels is None:
        row_count = inputs.a.shape[0]
        offsets = (row_count, -row_count) if inputs.is_self_similarity else (0,)
        return DiagonalPositives(logits, offsets)
    if inputs.b is None:
        return SameClassPositives(logits, inputs.labels)
    return TargetPositives(logits, inputs.labels, inputs.b.shape[0])


def _compute_with_row_shifts(
    inputs: ContrastiveInputs,
    left: Tensor,
    right: Tensor,
    weights: Tensor | None,
    needs_grad_left: bool,
    needs_grad_right: bool,
) -> SoftmaxOutputs:
    """Compute each direction separately, for logits whose range is too wide for a shared shift."""
    scale = LOG2_E / float(inputs.temperature)

    def compute_direction(
        anchors: Tensor, candidates: Tensor, weights: Tensor | None, *needs_grad: bool
    ) -> SoftmaxOutputs:
        positives = _create_positives(inputs)
        return TiledSoftmax(
            anchors, candidates, scale, positives, symmetric=False, shift_per_row=True
        ).compute_outputs(weights, *needs_grad)

    if inputs.is_self_similarity:
        outputs = compute_direction(left, left, weights, needs_grad_left, needs_grad_left)
        grad = _add_gradients(outputs.grad_left, outputs.grad_right)
        return SoftmaxOutputs(outputs.losses, grad, None)
    if not inputs.is_bidirectional:
        return compute_direction(left, right, weights, needs_grad_left, needs_grad_right)
    a_weights, b_weights = (None, None) if weights is None else weights.chunk(2)
    a_to_b = compute_direction(left, right, a_weights, needs_grad_left, needs_grad_right)
    b_to_a = compute_direction(right, left, b_weights, needs_grad_right, needs_grad_left)
    return SoftmaxOutputs(
        torch.cat([a_to_b.losses, b_to_a.losses]),
        _add_gradients(a_to_b.grad_left, b_to_a.grad_right),
        _add_gradients(a_to_b.grad_right, b_to_a.grad_left),
    )


def _add_gradients(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return None if first is None or second is None else first + second
