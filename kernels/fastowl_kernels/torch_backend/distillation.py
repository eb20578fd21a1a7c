"""Self-distillation between two views, from their cosines to the prototypes.

The state (S, B, 2, K) starts with the cosines in its first matrix, and the forward pass leaves in
it what the backward pass reads. Here that is the student's and the teacher's probabilities, so
that no exponential is computed twice.
"""

import torch
from torch import Tensor

from fastowl_kernels.buffers import allocate_tensor
from fastowl_kernels.common import LOG2_E, convert_dtype, select_rows
from fastowl_kernels.torch_backend.normalize import split_rows

DISTILLATION_MATRIX_COUNT = 2


def self_distillation_forward(
    state: Tensor, student_temperature: Tensor, teacher_temperature: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the losses (B, 2) and the summed student probabilities (K,)."""
    (cosines, teacher), dtype = state.unbind(), student_temperature.dtype
    scale, losses, probability_sums = 1 / float(student_temperature), [], []
    for rows in split_rows(cosines):
        student = select_rows(cosines, rows)
        block = convert_dtype(student, dtype)
        block.sub_(block.amax(2, keepdim=True))
        # Each view's teacher is the other view.
        targets = block.flip(1).mul_(LOG2_E / float(teacher_temperature)).exp2_()
        target_sums = targets.sum(2, keepdim=True)
        torch.div(targets, target_sums, out=select_rows(teacher, rows))
        target_cosines = targets.mul_(block).sum(2, keepdim=True)
        sums = block.mul_(scale * LOG2_E).exp2_().sum(2, keepdim=True)
        probability_sums.append(block.div_(sums).sum((0, 1)))
        losses.append(sums.log_().addcdiv_(target_cosines, target_sums, value=-scale))
        if block is not student:
            student.copy_(block)
    if len(losses) == 1:
        return losses[0].squeeze(2), probability_sums[0]
    return torch.cat(losses).squeeze(2), torch.stack(probability_sums).sum(0)


def self_distillation_backward(
    state: Tensor,
    student_temperature: Tensor,
    teacher_temperature: Tensor,
    grad_losses: Tensor,
    grad_probability_sums: Tensor,
) -> Tensor:
    """Return the gradient (B, 2, K) of the student's logits, in the dtype of `state`."""
    student, teacher = state.unbind()
    grad_logits = allocate_tensor(student.shape, student.dtype, student.device)
    for rows in split_rows(student):
        probabilities = convert_dtype(select_rows(student, rows), student_temperature.dtype)
        weights = select_rows(grad_losses, rows).unsqueeze(2)
        terms = probabilities * grad_probability_sums
        terms.addcmul_(probabilities, weights - terms.sum(2, keepdim=True))
        targets, output = select_rows(teacher, rows), select_rows(grad_logits, rows)
        torch.addcmul(terms, targets, weights, value=-1, out=output)
    return grad_logits
