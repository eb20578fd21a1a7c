"""The backward pass of the similarity losses: the logits' gradient times the normalized rows."""

import triton.language as tl

from fastowl_kernels.triton_backend import runtime
from fastowl_kernels.triton_backend.similarity.layout import (
    BLOCK_TOTALS,
    DIVISOR_OFFSET,
    LOG2E,
    MAXIMA,
    POSITIVE_FACTORS,
    SOFTMAX_FACTORS,
    STORE_EXPONENTIALS,
    STORE_NOTHING,
    TARGETS,
    compute_cosines,
    get_field,
    get_labels,
    get_temperature,
    is_last_to_finish,
    load_rows,
)
from fastowl_kernels.triton_backend.similarity.normalization import backpropagate_normalization


@runtime.jit()
def _load_terms(
    workspace: tl.tensor, weights: tl.tensor, indices: tl.tensor, sizes: tl.tuple
) -> tl.tuple:
    """Load the anchors' maxima, and their weighted softmax factors, positive factors, targets."""
    maxima = tl.load(get_field(workspace, MAXIMA, sizes) + indices)
    factors = tl.load(get_field(workspace, SOFTMAX_FACTORS, sizes) + indices)
    positive_factors = tl.load(get_field(workspace, POSITIVE_FACTORS, sizes) + indices)
    targets = tl.load(get_field(workspace, TARGETS, sizes) + indices)
    if weights is not None:
        weight = tl.load(weights + indices)
        factors, positive_factors, targets = (
            factors * weight,
            positive_factors * weight,
            targets * weight,
        )
    return maxima, factors, positive_factors, targets


@runtime.jit()
def _add_terms(
    row_term: tl.tensor, column_term: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Add a term of the rows and one of the columns, of those that are anchors."""
    if ROWS and COLUMNS:
        result = row_term[:, None] + column_term[None, :]
    else:
        result = row_term[:, None] if ROWS else column_term[None, :]
    return result


@runtime.jit()
def _accumulate_block(
    pointers: tl.tuple,
    scale: tl.tensor,
    rows: tl.tensor,
    dim_start: int,
    split: int,
    split_count: int,
    sizes: tl.tuple,
    labels: tl.tensor,
    matrix: tl.tensor,
    weights: tl.tensor,
    IS_B: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    SELF_SIMILARITY: tl.constexpr,
    BIDIRECTIONAL: tl.constexpr,
    STORAGE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """Sum the gradient of `rows` over a split of the columns. `IS_B` reads `matrix` transposed."""
    normalized, workspace = pointers
    _, b_start, _, padded_count = sizes
    ROW_ANCHORS: tl.constexpr = BIDIRECTIONAL or not IS_B
    COLUMN_ANCHORS: tl.constexpr = SELF_SIMILARITY or BIDIRECTIONAL or IS_B
    column_start = 0 if SELF_SIMILARITY or IS_B else b_start
    column_end = b_start if IS_B else padded_count
    matrix_stride = (padded_count if SELF_SIMILARITY else padded_count - b_start).to(tl.int64)
    row_labels = get_labels(labels, rows, sizes, SELF_SIMILARITY)
    row_maxima, row_factors, row_positive_factors, row_targets = _load_terms(
        workspace, weights, rows, sizes
    )
    if STORAGE == STORE_NOTHING and BLOCK_D == PADDED_DIM:
        left = load_rows(normalized, rows, 0, PADDED_DIM, BLOCK_D)

    total = tl.zeros((rows.shape[0], BLOCK_D), tl.float32)
    for start in range(column_start + split * BLOCK_N, column_end, split_count * BLOCK_N):
        columns = tl.multiple_of(start, BLOCK_N) + tl.arange(0, BLOCK_N)
        right = load_rows(normalized, columns, dim_start, PADDED_DIM, BLOCK_D)
        if STORAGE != STORE_NOTHING:
            if IS_B:
                offsets = (rows - b_start)[:, None] + columns[None, :] * matrix_stride
            else:
                offsets = rows[:, None] * matrix_stride + (columns - column_start)[None, :]
            tile = tl.load(matrix + offsets).to(tl.float32)
        elif BLOCK_D == PADDED_DIM:
            tile = tl.dot(left, tl.trans(right), input_precision=PRECISION)
        else:
            tile = compute_cosines(normalized, rows, columns, PADDED_DIM, PRECISION)
        maxima, factors, positive_factors, targets = _load_terms(workspace, weights, columns, sizes)
        targets = _add_terms(row_targets, targets, ROW_ANCHORS, COLUMN_ANCHORS)
        if STORAGE == STORE_EXPONENTIALS:
            if SELF_SIMILARITY and labels is not None:
                positive_factors = _add_terms(row_positive_factors, positive_factors, True, True)
                targets += tile * positive_factors
            factors = _add_terms(row_factors, factors, ROW_ANCHORS, COLUMN_ANCHORS)
            grad = tl.where(tile < 0, -targets, tile * factors)
        else:
            column_labels = get_labels(
                labels if SELF_SIMILARITY or IS_B else None, columns, sizes, SELF_SIMILARITY
            )
            grad = tl.where(row_labels[:, None] == column_labels[None, :], -targets, 0.0)
            # An excluded row is zero, so its logits need only stay finite.
            if ROW_ANCHORS:
                gaps = tl.minimum(tile - row_maxima[:, None], 0.0)
                grad += tl.exp2(gaps * scale) * row_factors[:, None]
            if COLUMN_ANCHORS:
                gaps = tl.minimum(tile - maxima[None, :], 0.0)
                grad += tl.exp2(gaps * scale) * factors[None, :]
            if SELF_SIMILARITY:
                grad = tl.where(rows[:, None] == columns[None, :], 0.0, grad)
        total = tl.dot(grad.to(right.dtype), right, total, input_precision=PRECISION)
    return total


@runtime.jit()
def _finish_rows(
    pointers: tl.tuple,
    grad_a: tl.tensor,
    grad_b: tl.tensor,
    radial: tl.tensor,
    temperature: tl.tensor,
    row_start: int,
    split_counts: tl.tuple,
    sizes: tl.tuple,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Turn the partial gradients of a block of stacked rows into the gradient of `a` or `b`."""
    normalized, workspace, partials, grad_output = pointers
    a_count, b_start, b_count, padded_count = sizes
    a_split_count, b_split_count = split_counts
    divisor = tl.load(get_field(workspace, BLOCK_TOTALS + 1, sizes) + DIVISOR_OFFSET)
    factor = tl.load(grad_output) / (temperature * divisor)
    rows = row_start + tl.arange(0, BLOCK_M)
    if row_start < b_start:
        if grad_a is not None:
            backpropagate_normalization(
                *(normalized, workspace, partials, grad_a, radial, factor, rows),
                (0, a_count, b_start, a_split_count),
                *(sizes, DIM, PADDED_DIM, BLOCK_D),
            )
    elif grad_b is not None:
        b_partials = partials + a_split_count.to(tl.int64) * b_start * PADDED_DIM
        backpropagate_normalization(
            *(normalized, workspace, b_partials, grad_b, radial, factor, rows - b_start),
            (b_start, b_count, padded_count - b_start, b_split_count),
            *(sizes, DIM, PADDED_DIM, BLOCK_D),
        )


_UNSPECIALIZED = (
    *("grad_output", "temperature_pointer", "a_count", "b_count", "a_split_count", "b_split_count"),
)


@runtime.jit(*_UNSPECIALIZED, "labels")
def accumulate_gradients(
    normalized: tl.tensor,
    workspace: tl.tensor,
    partials: tl.tensor,
    grad_output: tl.tensor,
    grad_a: tl.tensor,
    grad_b: tl.tensor,
    radial: tl.tensor,
    temperature_value: float,
    temperature_pointer: tl.tensor,
    labels: tl.tensor,
    matrix: tl.tensor,
    weights: tl.tensor,
    a_count: int,
    b_start: int,
    b_count: int,
    padded_count: int,
    a_split_count: int,
    b_split_count: int,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    SELF_SIMILARITY: tl.constexpr,
    BIDIRECTIONAL: tl.constexpr,
    STORAGE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    FINISH_BLOCK_D: tl.constexpr,
) -> None:
    """Fill `partials`: the splits of `a`, then those of `b`. An input without splits is skipped.

    With a `FINISH_BLOCK_D`, the last program of each block of rows computes their final gradient.
    """
    sizes = a_count, b_start, b_count, padded_count
    temperature = get_temperature(temperature_value, temperature_pointer)
    DIM_BLOCK_COUNT: tl.constexpr = PADDED_DIM // BLOCK_D
    dim_start = tl.program_id(0) % DIM_BLOCK_COUNT * BLOCK_D
    partial_block = tl.program_id(0) // DIM_BLOCK_COUNT
    a_block_count = a_split_count * (b_start // BLOCK_M)
    is_b = partial_block >= a_block_count
    side_block = tl.where(is_b, partial_block - a_block_count, partial_block)
    blocks_per_split = tl.where(is_b, padded_count - b_start, b_start) // BLOCK_M
    split, split_count = (
        side_block // blocks_per_split,
        tl.where(is_b, b_split_count, a_split_count),
    )
    row_start = tl.where(is_b, b_start, 0) + side_block % blocks_per_split * BLOCK_M
    rows = tl.multiple_of(row_start, BLOCK_M) + tl.arange(0, BLOCK_M)

    if not SELF_SIMILARITY and grad_b is not None and is_b:
        total = _accumulate_block(
            *((normalized, workspace), LOG2E / temperature, rows, dim_start, split, split_count),
            *(sizes, labels, matrix, weights, True),
            *(PADDED_DIM, SELF_SIMILARITY, BIDIRECTIONAL, STORAGE, PRECISION, BLOCK_N, BLOCK_D),
        )
    else:
        total = _accumulate_block(
            *((normalized, workspace), LOG2E / temperature, rows, dim_start, split, split_count),
            *(sizes, labels, matrix, weights, False),
            *(PADDED_DIM, SELF_SIMILARITY, BIDIRECTIONAL, STORAGE, PRECISION, BLOCK_N, BLOCK_D),
        )
    partial_rows = partial_block.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    offsets = partial_rows[:, None] * PADDED_DIM + tl.arange(0, BLOCK_D)[None, :]
    tl.store(partials + dim_start + offsets, total)

    if FINISH_BLOCK_D:  # noqa: SIM102  (the outer condition is resolved at compile time)
        if is_last_to_finish(workspace, row_start, split_count * DIM_BLOCK_COUNT, sizes):
            _finish_rows(
                *((normalized, workspace, partials, grad_output), grad_a, grad_b, radial),
                *(temperature, row_start, (a_split_count, b_split_count), sizes),
                *(DIM, PADDED_DIM, BLOCK_M, FINISH_BLOCK_D),
            )


@runtime.jit(*_UNSPECIALIZED)
def finish_gradients(
    normalized: tl.tensor,
    workspace: tl.tensor,
    partials: tl.tensor,
    grad_output: tl.tensor,
    grad_a: tl.tensor,
    grad_b: tl.tensor,
    radial: tl.tensor,
    temperature_value: float,
    temperature_pointer: tl.tensor,
    a_count: int,
    b_start: int,
    b_count: int,
    padded_count: int,
    a_split_count: int,
    b_split_count: int,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Compute the final gradient of a block of rows. The grid covers the inputs that need one."""
    _finish_rows(
        *((normalized, workspace, partials, grad_output), grad_a, grad_b, radial),
        get_temperature(temperature_value, temperature_pointer),
        tl.program_id(0) * BLOCK_M + (b_start if grad_a is None else 0),
        *((a_split_count, b_split_count), (a_count, b_start, b_count, padded_count)),
        *(DIM, PADDED_DIM, BLOCK_M, BLOCK_D),
    )
