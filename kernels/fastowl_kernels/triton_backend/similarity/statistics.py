"""The forward pass of the similarity losses: each anchor's softmax statistics, then its loss."""

import triton.language as tl

from fastowl_kernels.triton_backend import runtime
from fastowl_kernels.triton_backend.similarity.layout import (
    BELOW_ANY_COSINE,
    BLOCK_TOTALS,
    DIVISOR_OFFSET,
    LOG2E,
    MAXIMA,
    PARTIAL_FIELD_COUNT,
    PARTIALS,
    POSITIVE_FACTORS,
    SOFTMAX_FACTORS,
    STATISTICS_COUNTER_INDEX,
    STORE_COSINES,
    STORE_EXPONENTIALS,
    TARGETS,
    compute_cosines,
    get_field,
    get_labels,
    get_temperature,
    is_last_to_finish,
    load_rows,
)

_SPLITS_PER_LOAD = tl.constexpr(4)
_COLUMN_SUMS_PER_LOAD = tl.constexpr(32)


@runtime.jit()
def _finish_anchors(
    workspace: tl.tensor,
    losses: tl.tensor,
    rows: tl.tensor,
    temperature: tl.tensor,
    split_count: int,
    row_block_count: int,
    sizes: tl.tuple,
    STORAGE: tl.constexpr,
    BIDIRECTIONAL: tl.constexpr,
    B_ANCHORS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Merge the splits' statistics of `rows`, and return their total loss and anchor count.

    With stored exponentials and `BIDIRECTIONAL`, a row of `b` has the positive of its pair in `a`,
    and its sum is spread over `row_block_count` column sums.
    """
    a_count, b_start, b_count, padded_count = sizes
    in_b = rows >= b_start
    mask = rows < a_count
    if B_ANCHORS:
        mask |= in_b & (rows < b_start + b_count)
    sources = rows
    if BIDIRECTIONAL and STORAGE == STORE_EXPONENTIALS:
        sources = tl.where(in_b, rows - b_start, rows)
    scale = LOG2E / temperature
    maxima = tl.full(rows.shape, BELOW_ANY_COSINE, tl.float32)
    sums, positive_sums, counts = (
        tl.zeros_like(maxima),
        tl.zeros_like(maxima),
        tl.zeros_like(maxima),
    )
    for start in range(0, split_count, _SPLITS_PER_LOAD):
        splits = start + tl.arange(0, _SPLITS_PER_LOAD)[:, None]
        in_bounds = mask[None, :] & (splits < split_count)
        pointers = get_field(workspace, PARTIALS + PARTIAL_FIELD_COUNT * splits, sizes) + sources
        split_maxima = tl.load(pointers, in_bounds, BELOW_ANY_COSINE, cache_modifier=".cg")
        split_sums = tl.load(pointers + padded_count, in_bounds, 0.0, cache_modifier=".cg")
        split_positives = tl.load(pointers + 2 * padded_count, in_bounds, 0.0, cache_modifier=".cg")
        split_counts = tl.load(pointers + 3 * padded_count, in_bounds, 0.0, cache_modifier=".cg")
        new_maxima = tl.maximum(maxima, tl.max(split_maxima, 0))
        sums *= tl.exp2((maxima - new_maxima) * scale)
        sums += tl.sum(split_sums * tl.exp2((split_maxima - new_maxima[None, :]) * scale), 0)
        positive_sums += tl.sum(split_positives, 0)
        counts += tl.sum(split_counts, 0)
        maxima = new_maxima
    if BIDIRECTIONAL and STORAGE == STORE_EXPONENTIALS:
        sums = tl.where(in_b, 0.0, sums)
        first_field = PARTIALS + PARTIAL_FIELD_COUNT * split_count
        for start in range(0, row_block_count, _COLUMN_SUMS_PER_LOAD):
            blocks = start + tl.arange(0, _COLUMN_SUMS_PER_LOAD)[:, None]
            column_sums = get_field(workspace, first_field + blocks, sizes) + rows
            sums += tl.sum(tl.load(column_sums, in_b & mask & (blocks < row_block_count), 0.0), 0)

    is_anchor = counts > 0
    sums, counts = tl.where(is_anchor, sums, 1.0), tl.where(is_anchor, counts, 1.0)
    loss = (maxima - positive_sums / counts) / temperature + tl.log(sums)
    factors, targets = tl.where(is_anchor, 1 / sums, 0.0), tl.where(is_anchor, 1 / counts, 0.0)
    positive_factors = factors
    if STORAGE == STORE_EXPONENTIALS:
        # A stored exponential is too coarse for p - 1 when a single positive has p near 1.
        is_single = is_anchor & (counts == 1)
        probabilities = tl.exp2(positive_sums * scale) / sums
        is_confident = is_single & (probabilities > 0.5)
        loss = tl.where(is_confident, -tl.log(tl.where(is_confident, probabilities, 1.0)), loss)
        positive_factors = tl.where(is_single, 0.0, factors)
        targets = tl.where(is_single, 1 - probabilities, targets)
    loss = tl.where(is_anchor, loss, 0.0)
    in_bounds = rows < padded_count
    tl.store(get_field(workspace, MAXIMA, sizes) + rows, maxima, in_bounds)
    tl.store(get_field(workspace, SOFTMAX_FACTORS, sizes) + rows, factors, in_bounds)
    tl.store(get_field(workspace, POSITIVE_FACTORS, sizes) + rows, positive_factors, in_bounds)
    tl.store(get_field(workspace, TARGETS, sizes) + rows, targets, in_bounds)
    if losses is not None:
        tl.store(losses + tl.where(in_b, rows - b_start + a_count, rows), loss, mask)
    return tl.sum(loss, 0), tl.sum(is_anchor.to(tl.float32), 0)


@runtime.jit()
def _store_total(
    workspace: tl.tensor,
    total: tl.tensor,
    loss_sum: tl.tensor,
    anchor_count: tl.tensor,
    average: int,
    sizes: tl.tuple,
) -> None:
    divisor = tl.where(average != 0, tl.maximum(anchor_count, 1.0), 1.0)
    tl.store(get_field(workspace, BLOCK_TOTALS + 1, sizes) + DIVISOR_OFFSET, divisor)
    tl.store(total, loss_sum / divisor)


@runtime.jit("temperature_pointer", "labels", "a_count", "b_count", "average")
def accumulate_statistics(
    normalized: tl.tensor,
    workspace: tl.tensor,
    total: tl.tensor,
    losses: tl.tensor,
    temperature_value: float,
    temperature_pointer: tl.tensor,
    labels: tl.tensor,
    matrix: tl.tensor,
    a_count: int,
    b_start: int,
    b_count: int,
    padded_count: int,
    average: int,
    PADDED_DIM: tl.constexpr,
    SELF_SIMILARITY: tl.constexpr,
    BIDIRECTIONAL: tl.constexpr,
    STORAGE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    RESIDENT: tl.constexpr,
    FINISH_BLOCK: tl.constexpr,
) -> None:
    """Reduce a block of rows over a split of the columns. The grid is (block, split, side).

    Stored exponentials are not shifted, as cosines are bounded; their sign marks the positives.
    Otherwise the softmax is online. With a `FINISH_BLOCK`, the last program computes the losses.
    """
    sizes = a_count, b_start, b_count, padded_count
    split, split_count, is_b = tl.program_id(1), tl.num_programs(1), tl.program_id(2) == 1
    rows = tl.where(is_b, b_start, 0) + tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    column_start = 0 if SELF_SIMILARITY else tl.where(is_b, 0, b_start)
    column_end = tl.where(is_b, b_start, padded_count)
    row_labels = get_labels(labels, rows, sizes, SELF_SIMILARITY)
    temperature = get_temperature(temperature_value, temperature_pointer)
    scale = LOG2E / temperature
    if RESIDENT:
        left = load_rows(normalized, rows, 0, PADDED_DIM, PADDED_DIM)
    if matrix is not None:
        matrix_stride = padded_count if SELF_SIMILARITY else padded_count - b_start
        matrix_rows = matrix + rows[:, None].to(tl.int64) * matrix_stride
    column_sums = get_field(
        workspace, PARTIALS + PARTIAL_FIELD_COUNT * split_count + tl.program_id(0), sizes
    )

    maxima = tl.full(
        (BLOCK_M,), 0.0 if STORAGE == STORE_EXPONENTIALS else BELOW_ANY_COSINE, tl.float32
    )
    sums, positive_sums, counts = (
        tl.zeros_like(maxima),
        tl.zeros_like(maxima),
        tl.zeros_like(maxima),
    )
    for start in range(column_start + split * BLOCK_N, column_end, split_count * BLOCK_N):
        columns = tl.multiple_of(start, BLOCK_N) + tl.arange(0, BLOCK_N)
        if RESIDENT:
            right = load_rows(normalized, columns, 0, PADDED_DIM, PADDED_DIM)
            tile = tl.dot(left, tl.trans(right), input_precision=PRECISION)
        else:
            tile = compute_cosines(normalized, rows, columns, PADDED_DIM, PRECISION)
        if STORAGE == STORE_COSINES:
            stored = tile.to(matrix.dtype.element_ty)
            tl.store(matrix_rows + (columns - column_start)[None, :], stored, not is_b)
            tile = stored.to(tl.float32)  # The backward pass must see the same logits.
        column_labels = get_labels(
            labels if SELF_SIMILARITY else None, columns, sizes, SELF_SIMILARITY
        )
        is_positive = row_labels[:, None] == column_labels[None, :]
        # Adding the mask to a logit costs nothing, as it joins the multiplication.
        biases = tl.where(column_labels >= 0, 0.0, -float("inf"))[None, :]
        if SELF_SIMILARITY:
            is_self = rows[:, None] == columns[None, :]
            is_positive &= ~is_self
            biases = tl.where(is_self, -float("inf"), biases)
        positive_sums += tl.sum(tl.where(is_positive, tile, 0.0), 1)
        if SELF_SIMILARITY and labels is not None:
            # Deriving the ones from `tile` keeps this sum in its layout, which saves registers.
            counts += tl.sum(tl.where(is_positive, tile * 0 + 1, 0.0), 1)
        if STORAGE == STORE_EXPONENTIALS:
            if BIDIRECTIONAL:
                biases += tl.where(row_labels >= 0, 0.0, -float("inf"))[:, None]
            exponentials = tl.exp2(tile * scale + biases)
            sums += tl.sum(exponentials, 1)
            if BIDIRECTIONAL:
                tl.store(column_sums + columns, tl.sum(exponentials, 0))
            if matrix is not None:
                signed = tl.where(is_positive, -exponentials, exponentials)
                tl.store(matrix_rows + (columns - column_start)[None, :], signed)
        else:
            tile += biases
            new_maxima = tl.maximum(maxima, tl.max(tile, 1))
            sums *= tl.exp2((maxima - new_maxima) * scale)
            sums += tl.sum(tl.exp2((tile - new_maxima[:, None]) * scale), 1)
            maxima = new_maxima

    if not (SELF_SIMILARITY and labels is not None):
        counts += tl.where(split == 0, 1.0, 0.0)
    pointers = get_field(workspace, PARTIALS + PARTIAL_FIELD_COUNT * split, sizes) + rows
    tl.store(pointers, maxima)
    tl.store(pointers + padded_count, sums)
    tl.store(pointers + 2 * padded_count, positive_sums)
    tl.store(pointers + 3 * padded_count, tl.where(row_labels >= 0, counts, 0.0))

    if FINISH_BLOCK:
        program_count = tl.num_programs(0) * split_count * tl.num_programs(2)
        if is_last_to_finish(workspace, STATISTICS_COUNTER_INDEX, program_count, sizes):
            loss_sum, anchor_count = 0.0, 0.0
            for start in range(
                0, padded_count if SELF_SIMILARITY or BIDIRECTIONAL else b_start, FINISH_BLOCK
            ):
                block_loss, block_count = _finish_anchors(
                    workspace,
                    losses,
                    start + tl.arange(0, FINISH_BLOCK),
                    temperature,
                    split_count,
                    0,
                    sizes,
                    STORAGE,
                    BIDIRECTIONAL,
                    SELF_SIMILARITY or BIDIRECTIONAL,
                )
                loss_sum += block_loss
                anchor_count += block_count
            _store_total(workspace, total, loss_sum, anchor_count, average, sizes)


@runtime.jit(
    "temperature_pointer", "a_count", "b_count", "average", "split_count", "row_block_count"
)
def finish_statistics(
    workspace: tl.tensor,
    total: tl.tensor,
    losses: tl.tensor,
    temperature_value: float,
    temperature_pointer: tl.tensor,
    a_count: int,
    b_start: int,
    b_count: int,
    padded_count: int,
    average: int,
    split_count: int,
    row_block_count: int,
    SELF_SIMILARITY: tl.constexpr,
    BIDIRECTIONAL: tl.constexpr,
    STORAGE: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """Compute a block of losses. The last program adds the blocks in a reproducible order."""
    sizes = a_count, b_start, b_count, padded_count
    block, block_count = tl.program_id(0), tl.num_programs(0)
    block_loss, block_anchor_count = _finish_anchors(
        workspace,
        losses,
        block * BLOCK_M + tl.arange(0, BLOCK_M),
        get_temperature(temperature_value, temperature_pointer),
        split_count,
        row_block_count,
        sizes,
        STORAGE,
        BIDIRECTIONAL,
        SELF_SIMILARITY or BIDIRECTIONAL,
    )
    block_totals = get_field(workspace, BLOCK_TOTALS, sizes)
    tl.store(block_totals + 2 * block, block_loss)
    tl.store(block_totals + 2 * block + 1, block_anchor_count)
    if is_last_to_finish(workspace, STATISTICS_COUNTER_INDEX, block_count, sizes):
        loss_sums = tl.zeros((BLOCK_M,), tl.float32)
        anchor_counts = tl.zeros_like(loss_sums)
        for start in range(0, block_count, BLOCK_M):
            blocks = start + tl.arange(0, BLOCK_M)
            pointers, in_bounds = block_totals + 2 * blocks, blocks < block_count
            loss_sums += tl.load(pointers, in_bounds, 0.0, cache_modifier=".cg")
            anchor_counts += tl.load(pointers + 1, in_bounds, 0.0, cache_modifier=".cg")
        _store_total(
            workspace, total, tl.sum(loss_sums, 0), tl.sum(anchor_counts, 0), average, sizes
        )
