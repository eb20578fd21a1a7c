"""Self-distillation between two views, from their cosines. Each program takes one sample."""

import torch
import triton.language as tl
from torch import Tensor

from fastowl_kernels.triton_backend import runtime

DISTILLATION_MATRIX_COUNT = 1  # The state is the cosines.
_BLOCK_N = tl.constexpr(512)
_COSINE_LOWER_BOUND = tl.constexpr(-2.0)


@runtime.jit()
def _get_offsets(
    start: int, class_count: int, SWAP_VIEWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the offsets and mask (2, BLOCK_N) of this sample's two views, from class `start`."""
    views = 1 - tl.arange(0, 2) if SWAP_VIEWS else tl.arange(0, 2)
    columns = start + tl.arange(0, _BLOCK_N)[None, :]
    rows = 2 * tl.program_id(0).to(tl.int64) + views[:, None]
    return rows * class_count + columns, (columns < class_count) & (views[:, None] < 2)


@runtime.jit()
def _load_shifted_cosines(
    cosines: tl.tensor, row_max: tl.tensor, start: int, class_count: int, SWAP_VIEWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the cosines minus `row_max`, and their bounds mask."""
    offsets, mask = _get_offsets(start, class_count, SWAP_VIEWS)
    return tl.load(cosines + offsets, mask, 0.0).to(tl.float32) - row_max[:, None], mask


@runtime.jit()
def _compute_row_max(cosines: tl.tensor, class_count: int, SWAP_VIEWS: tl.constexpr) -> tl.tensor:
    row_max = tl.full((2, _BLOCK_N), _COSINE_LOWER_BOUND, tl.float32)
    for start in range(0, class_count, _BLOCK_N):
        offsets, mask = _get_offsets(start, class_count, SWAP_VIEWS)
        values = tl.load(cosines + offsets, mask, _COSINE_LOWER_BOUND).to(tl.float32)
        row_max = tl.maximum(row_max, values)
    return tl.max(row_max, 1)


@runtime.jit()
def _load_exp_logits(
    cosines: tl.tensor,
    row_max: tl.tensor,
    scale: tl.tensor,
    start: int,
    class_count: int,
    SWAP_VIEWS: tl.constexpr,
) -> tl.tensor:
    shifted_cosines, mask = _load_shifted_cosines(cosines, row_max, start, class_count, SWAP_VIEWS)
    return tl.where(mask, tl.exp(shifted_cosines * scale), 0.0)


@runtime.jit("class_count")
def _self_distillation_forward_kernel(
    cosines: tl.tensor,
    student_temperature: tl.tensor,
    teacher_temperature: tl.tensor,
    losses: tl.tensor,
    probability_sums: tl.tensor,
    class_count: int,
) -> None:
    student_scale = 1 / tl.load(student_temperature)
    teacher_scale = 1 / tl.load(teacher_temperature)
    row_max = _compute_row_max(cosines, class_count, False)
    teacher_row_max = _compute_row_max(cosines, class_count, True)
    student_sums = tl.zeros((2, _BLOCK_N), tl.float32)
    teacher_sums, target_cosine_sums = tl.zeros_like(student_sums), tl.zeros_like(student_sums)
    for start in range(0, class_count, _BLOCK_N):
        teacher_exp = _load_exp_logits(
            cosines, teacher_row_max, teacher_scale, start, class_count, True
        )
        shifted_cosines, _ = _load_shifted_cosines(cosines, row_max, start, class_count, False)
        student_sums += _load_exp_logits(cosines, row_max, student_scale, start, class_count, False)
        teacher_sums += teacher_exp
        target_cosine_sums += teacher_exp * shifted_cosines
    denominators = tl.sum(student_sums, 1)
    target_logits = student_scale * tl.sum(target_cosine_sums, 1) / tl.sum(teacher_sums, 1)
    loss = tl.log(denominators) - target_logits
    sample_index = tl.program_id(0).to(tl.int64)
    tl.store(losses + 2 * sample_index + tl.arange(0, 2), loss)
    for start in range(0, class_count, _BLOCK_N):
        student_exp = _load_exp_logits(cosines, row_max, student_scale, start, class_count, False)
        view_sum = tl.sum(student_exp / denominators[:, None], 0)
        columns = start + tl.arange(0, _BLOCK_N)
        pointers = probability_sums + sample_index * class_count + columns
        tl.store(pointers, view_sum, columns < class_count)


@runtime.jit("class_count")
def _self_distillation_backward_kernel(
    cosines: tl.tensor,
    student_temperature: tl.tensor,
    teacher_temperature: tl.tensor,
    grad_losses: tl.tensor,
    grad_probability_sums: tl.tensor,
    grad_logits: tl.tensor,
    class_count: int,
) -> None:
    student_scale = 1 / tl.load(student_temperature)
    teacher_scale = 1 / tl.load(teacher_temperature)
    row_max = _compute_row_max(cosines, class_count, False)
    teacher_row_max = _compute_row_max(cosines, class_count, True)
    student_sums = tl.zeros((2, _BLOCK_N), tl.float32)
    teacher_sums, weighted_grad_sums = tl.zeros_like(student_sums), tl.zeros_like(student_sums)
    for start in range(0, class_count, _BLOCK_N):
        columns = start + tl.arange(0, _BLOCK_N)[None, :]
        student_exp = _load_exp_logits(cosines, row_max, student_scale, start, class_count, False)
        student_sums += student_exp
        teacher_sums += _load_exp_logits(
            cosines, teacher_row_max, teacher_scale, start, class_count, True
        )
        grad_probabilities = tl.load(grad_probability_sums + columns, columns < class_count, 0.0)
        weighted_grad_sums += student_exp * grad_probabilities
    denominators = tl.sum(student_sums, 1)[:, None]
    sample_index = tl.program_id(0).to(tl.int64)
    loss_weights = tl.load(grad_losses + 2 * sample_index + tl.arange(0, 2))[:, None]
    row_terms = loss_weights - tl.sum(weighted_grad_sums, 1)[:, None] / denominators
    teacher_weights = loss_weights / tl.sum(teacher_sums, 1)[:, None]
    for start in range(0, class_count, _BLOCK_N):
        columns = start + tl.arange(0, _BLOCK_N)[None, :]
        grad_probabilities = tl.load(grad_probability_sums + columns, columns < class_count, 0.0)
        student_terms = row_terms + grad_probabilities
        student_exp = _load_exp_logits(cosines, row_max, student_scale, start, class_count, False)
        grad = student_exp / denominators * student_terms
        teacher_exp = _load_exp_logits(
            cosines, teacher_row_max, teacher_scale, start, class_count, True
        )
        grad -= teacher_exp * teacher_weights
        offsets, mask = _get_offsets(start, class_count, False)
        tl.store(grad_logits + offsets, grad, mask)


def self_distillation_forward(
    state: Tensor, student_temperature: Tensor, teacher_temperature: Tensor
) -> tuple[Tensor, Tensor]:
    cosines = state[0]
    batch_size, _, class_count = cosines.shape
    losses = student_temperature.new_empty(batch_size, 2)
    probability_sums = student_temperature.new_empty(batch_size, class_count)
    runtime.launch_kernel(
        _self_distillation_forward_kernel,
        (batch_size,),
        cosines,
        student_temperature,
        teacher_temperature,
        losses,
        probability_sums,
        class_count,
    )
    return losses, probability_sums.sum(0)


def self_distillation_backward(
    state: Tensor,
    student_temperature: Tensor,
    teacher_temperature: Tensor,
    grad_losses: Tensor,
    grad_probability_sums: Tensor,
) -> Tensor:
    cosines = state[0]
    batch_size, _, class_count = cosines.shape
    grad_logits = torch.empty_like(cosines)
    grad_outputs = grad_losses.contiguous(), grad_probability_sums.contiguous()
    runtime.launch_kernel(
        _self_distillation_backward_kernel,
        (batch_size,),
        cosines,
        student_temperature,
        teacher_temperature,
        *grad_outputs,
        grad_logits,
        class_count,
    )
    return grad_logits
