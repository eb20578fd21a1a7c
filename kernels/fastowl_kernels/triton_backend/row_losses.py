"""Losses of each row of a contiguous block of cosines, which is overwritten with its gradient.

One pass over a row reduces it, with an online softmax, and a second pass writes the gradient.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastowl_kernels.common import MIN_SQUARED_SINE, Margins
from fastowl_kernels.triton_backend import runtime

# Few rows per program, so that a batch of 256 rows occupies every multiprocessor.
_TILE = {"BLOCK_M": 2, "BLOCK_N": 1024}
_MIN_SQUARED_SINE = tl.constexpr(MIN_SQUARED_SINE)
_LOWEST = tl.constexpr(-1e30)


@runtime.jit()
def _get_rows(row_count: int, BLOCK_M: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    return rows, rows < row_count


@runtime.jit()
def _get_tile(
    rows: tl.tensor, row_mask: tl.tensor, start: int, column_count: int, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the column indices (1, BLOCK_N), offsets and bounds mask of a tile."""
    columns = start + tl.arange(0, BLOCK_N)[None, :]
    mask = row_mask[:, None] & (columns < column_count)
    return columns, rows[:, None] * column_count + columns, mask


@runtime.jit()
def _load_weights(weights: tl.tensor, rows: tl.tensor, row_mask: tl.tensor) -> tl.tensor:
    if weights is None:
        result = tl.full(rows.shape, 1.0, tl.float32)
    else:
        result = tl.load(weights + rows, row_mask, 0.0)
    return result


@runtime.jit()
def update_softmax(
    maxima: tl.tensor, sums: tl.tensor, values: tl.tensor, mask: tl.tensor, scale: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Add the `values` in `mask` to each row's maximum and sum of exp(scale (value - maximum))."""
    values = tl.where(mask, values, -float("inf"))
    new_maxima = tl.maximum(maxima, tl.max(values, 1))
    sums *= tl.exp((maxima - new_maxima) * scale)
    return new_maxima, sums + tl.sum(tl.exp((values - new_maxima[:, None]) * scale), 1)


@runtime.jit()
def _compute_softplus_and_sigmoid(logits: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    exponentials = tl.exp(-tl.abs(logits))
    sums = 1 + exponentials
    # This quotient cancels the rounding of `sums`, which makes it log1p.
    logarithms = tl.log(sums) * (exponentials / tl.where(sums == 1, 1.0, sums - 1))
    softplus = tl.where(logits < 0, 0.0, logits) + tl.where(sums == 1, exponentials, logarithms)
    return softplus, tl.where(logits < 0, exponentials, 1.0) / sums


@runtime.jit()
def _apply_margins(cosines: tl.tensor, margins: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """Return the target cosines after the margins, and their derivatives."""
    cosine_margin, margin_cosine, margin_sine, penalty = margins
    squared_sines = 1 - cosines * cosines
    sines = tl.sqrt_rn(tl.maximum(squared_sines, _MIN_SQUARED_SINE))
    cotangents = tl.where(squared_sines < _MIN_SQUARED_SINE, 0.0, cosines / sines)
    is_past_pi = cosines < -margin_cosine
    results = tl.where(is_past_pi, cosines - penalty, cosines * margin_cosine - sines * margin_sine)
    slopes = tl.where(is_past_pi, 1.0, margin_cosine + cotangents * margin_sine)
    return results - cosine_margin, slopes


@runtime.jit(
    *("temperature", "labels", "positives", "weights", "row_count", "column_count", "needs_grad")
)
def _cross_entropy_kernel(
    cosines: tl.tensor,
    temperature: tl.tensor,
    weights: tl.tensor,
    outputs: tl.tensor,
    row_count: int,
    column_count: int,
    needs_grad: int,
    labels: tl.tensor,
    positives: tl.tensor,
    label_smoothing: float,
    cosine_margin: float,
    margin_cosine: float,
    margin_sine: float,
    penalty: float,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Each row's positive is its column in `labels` or, without those, its entry of `positives`."""
    rows, row_mask = _get_rows(row_count, BLOCK_M)
    scale = 1 / tl.load(temperature)
    maxima, sums = tl.full((BLOCK_M,), -2.0, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    target_cosines, negative_sums = tl.zeros_like(sums), tl.zeros_like(sums)
    if labels is None:
        targets = tl.full((BLOCK_M, 1), -1, tl.int32)
        target_cosines = tl.load(positives + rows, row_mask, 0.0)
    else:
        targets = tl.load(labels + rows, row_mask, 0).to(tl.int32)[:, None]
    for start in range(0, column_count, BLOCK_N):
        columns, offsets, mask = _get_tile(rows, row_mask, start, column_count, BLOCK_N)
        tile = tl.load(cosines + offsets, mask, 0.0).to(tl.float32)
        maxima, sums = update_softmax(maxima, sums, tile, mask & (columns != targets), scale)
        if labels is not None:
            target_cosines += tl.sum(tl.where(columns == targets, tile, 0.0), 1)
            negative_sums += tl.sum(tl.where(columns == targets, 0.0, tile), 1)

    margins = cosine_margin, margin_cosine, margin_sine, penalty
    modified, slopes = _apply_margins(target_cosines, margins)
    has_no_negative = sums == 0
    sums = tl.where(has_no_negative, 1.0, sums)
    log_odds = tl.where(has_no_negative, _LOWEST, tl.log(sums)) + (maxima - modified) * scale
    losses, masses = _compute_softplus_and_sigmoid(log_odds)
    uniform_target = label_smoothing / column_count
    losses += (modified * (column_count - 1) - negative_sums) * (uniform_target * scale)
    tl.store(outputs + rows, losses, row_mask)

    if needs_grad:
        row_weights = _load_weights(weights, rows, row_mask)
        grads = (label_smoothing - uniform_target - masses) * row_weights
        row_terms = grads if labels is None else grads * (modified - slopes * target_cosines)
        tl.store(outputs + row_count + rows, row_terms, row_mask)
        for start in range(0, column_count, BLOCK_N):
            columns, offsets, mask = _get_tile(rows, row_mask, start, column_count, BLOCK_N)
            tile = tl.load(cosines + offsets, mask, 0.0).to(tl.float32)
            gaps = tl.minimum(tile - maxima[:, None], 0.0)
            tile = tl.exp(gaps * scale) * (masses / sums)[:, None] - uniform_target
            tile = tl.where(
                columns == targets, (grads * slopes)[:, None], tile * row_weights[:, None]
            )
            tl.store(cosines + offsets, tile, mask)


@runtime.jit()
def _load_targets(
    targets: tl.tensor, center: tl.tensor, columns: tl.tensor, offsets: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    tile = tl.load(targets + offsets, mask, 0.0).to(tl.float32)
    if center is not None:
        tile -= tl.load(center + tl.broadcast_to(columns, mask.shape), mask, 0.0)
    return tile


@runtime.jit(
    *("temperature", "targets", "teacher_temperature", "center", "weights"),
    *("row_count", "column_count", "needs_grad"),
)
def _soft_cross_entropy_kernel(
    cosines: tl.tensor,
    temperature: tl.tensor,
    weights: tl.tensor,
    outputs: tl.tensor,
    row_count: int,
    column_count: int,
    needs_grad: int,
    targets: tl.tensor,
    teacher_temperature: tl.tensor,
    center: tl.tensor,
    label_smoothing: float,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    rows, row_mask = _get_rows(row_count, BLOCK_M)
    scale = 1 / tl.load(temperature)
    maxima, sums = tl.full((BLOCK_M,), -2.0, tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    teacher_maxima, teacher_sums = tl.full((BLOCK_M,), _LOWEST, tl.float32), tl.zeros_like(sums)
    masses, target_cosines = tl.zeros_like(sums), tl.zeros_like(sums)
    teacher_scale = 1.0 if teacher_temperature is None else 1 / tl.load(teacher_temperature)
    for start in range(0, column_count, BLOCK_N):
        columns, offsets, mask = _get_tile(rows, row_mask, start, column_count, BLOCK_N)
        tile = tl.load(cosines + offsets, mask, 0.0).to(tl.float32)
        maxima, sums = update_softmax(maxima, sums, tile, mask, scale)
        if teacher_temperature is not None:
            tile = _load_targets(targets, center, columns, offsets, mask)
            teacher_maxima, teacher_sums = update_softmax(
                teacher_maxima, teacher_sums, tile, mask, teacher_scale
            )
        else:
            masses += tl.sum(_load_targets(targets, center, columns, offsets, mask), 1)

    sums, teacher_sums = tl.where(row_mask, sums, 1.0), tl.where(row_mask, teacher_sums, 1.0)
    if teacher_temperature is None:
        masses = masses * (1 - label_smoothing) + label_smoothing
    else:
        masses += 1
    row_weights = _load_weights(weights, rows, row_mask)[:, None]
    for start in range(0, column_count, BLOCK_N):
        columns, offsets, mask = _get_tile(rows, row_mask, start, column_count, BLOCK_N)
        gaps = tl.load(cosines + offsets, mask, -2.0).to(tl.float32) - maxima[:, None]
        probabilities = _load_targets(targets, center, columns, offsets, mask)
        if teacher_temperature is None:
            probabilities = probabilities * (1 - label_smoothing) + label_smoothing / column_count
        else:
            teacher_gaps = tl.where(mask, probabilities - teacher_maxima[:, None], 0.0)
            probabilities = tl.exp(teacher_gaps * teacher_scale) / teacher_sums[:, None]
        target_cosines += tl.sum(tl.where(mask, probabilities * gaps, 0.0), 1)
        if needs_grad:
            grads = tl.exp(gaps * scale) * (masses / sums)[:, None] - probabilities
            tl.store(cosines + offsets, grads * row_weights, mask)
    tl.store(outputs + rows, masses * tl.log(sums) - target_cosines * scale, row_mask)


@runtime.jit(
    *("temperature", "bias", "weights", "row_count", "column_count", "needs_grad", "first_row")
)
def _sigmoid_kernel(
    cosines: tl.tensor,
    temperature: tl.tensor,
    weights: tl.tensor,
    outputs: tl.tensor,
    row_count: int,
    column_count: int,
    needs_grad: int,
    bias: tl.tensor,
    first_row: int,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    rows, row_mask = _get_rows(row_count, BLOCK_M)
    scale, bias_value = 1 / tl.load(temperature), tl.load(bias)
    row_weights = _load_weights(weights, rows, row_mask)[:, None]
    losses, grad_sums = tl.zeros((BLOCK_M,), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    for start in range(0, column_count, BLOCK_N):
        columns, offsets, mask = _get_tile(rows, row_mask, start, column_count, BLOCK_N)
        logits = tl.load(cosines + offsets, mask, 0.0).to(tl.float32) * scale + bias_value
        signs = tl.where(columns == first_row + rows[:, None], -1.0, 1.0)
        terms, grads = _compute_softplus_and_sigmoid(signs * logits)
        grads *= signs * row_weights
        losses += tl.sum(tl.where(mask, terms, 0.0), 1)
        grad_sums += tl.sum(tl.where(mask, grads, 0.0), 1)
        if needs_grad:
            tl.store(cosines + offsets, grads, mask)
    tl.store(outputs + rows, losses, row_mask)
    tl.store(outputs + row_count + rows, grad_sums, row_mask)


def _launch_row_kernel(
    kernel: runtime.Kernel,
    cosines: Tensor,
    temperature: Tensor,
    weights: Tensor | None,
    needs_grad: bool,
    *arguments: Any,
) -> tuple[Tensor, Tensor]:
    row_count, column_count = cosines.shape
    outputs = cosines.new_empty(2, row_count, dtype=torch.float32)
    runtime.launch_kernel(
        kernel,
        (triton.cdiv(row_count, _TILE["BLOCK_M"]),),
        *(cosines, temperature, weights, outputs, row_count, column_count, int(needs_grad)),
        *arguments,
        **_TILE,
    )
    return outputs[0], outputs[1]


def cross_entropy_rows(
    cosines: Tensor,
    temperature: Tensor,
    labels: Tensor,
    label_smoothing: float,
    margins: Margins,
    weights: Tensor | None,
    needs_grad: bool,
) -> tuple[Tensor, Tensor]:
    return _launch_row_kernel(
        *(_cross_entropy_kernel, cosines, temperature, weights, needs_grad),
        *(labels.contiguous(), None, label_smoothing, margins.cosine, *margins.get_angular_terms()),
    )


def queue_cross_entropy_rows(
    cosines: Tensor,
    temperature: Tensor,
    positives: Tensor,
    weights: Tensor | None,
    needs_grad: bool,
) -> tuple[Tensor, Tensor]:
    return _launch_row_kernel(
        *(_cross_entropy_kernel, cosines, temperature, weights, needs_grad),
        *(None, positives, 0.0, 0.0, *Margins().get_angular_terms()),
    )


def soft_cross_entropy_rows(
    cosines: Tensor,
    temperature: Tensor,
    targets: Tensor,
    teacher: tuple[Tensor, Tensor | None] | None,
    label_smoothing: float,
    weights: Tensor | None,
    needs_grad: bool,
) -> Tensor:
    return _launch_row_kernel(
        *(_soft_cross_entropy_kernel, cosines, temperature, weights, needs_grad),
        *(targets.contiguous(), *(teacher or (None, None)), label_smoothing),
    )[0]


def sigmoid_rows(
    cosines: Tensor,
    temperature: Tensor,
    bias: Tensor,
    first_row: int,
    weights: Tensor | None,
    needs_grad: bool,
) -> tuple[Tensor, Tensor]:
    return _launch_row_kernel(
        _sigmoid_kernel, cosines, temperature, weights, needs_grad, bias, first_row
    )
