"""The memory layout that the similarity kernels share.

The normalized rows of `a` and `b` are stacked in one zero-padded matrix, so that every loss is a
block of that matrix times its transpose and no tile needs a bounds check. `sizes` is the tuple
(a_count, b_start, b_count, padded_count). The float32 workspace is a sequence of fields with one
entry for each stacked row.
"""

import triton.language as tl

from fastowl_kernels.common import LOG2_E
from fastowl_kernels.triton_backend import runtime

LOG2E = tl.constexpr(LOG2_E)
BELOW_ANY_COSINE = tl.constexpr(-2.0)

# What the forward pass stores of each tile for the backward pass.
STORE_NOTHING = tl.constexpr(0)
STORE_COSINES = tl.constexpr(1)
STORE_EXPONENTIALS = tl.constexpr(2)

# Workspace fields. An anchor's logit gradient is its exponential times SOFTMAX_FACTORS or, at a
# positive, its exponential times POSITIVE_FACTORS minus TARGETS.
INVERSE_NORMS = tl.constexpr(0)
COUNTERS = tl.constexpr(1)
BLOCK_TOTALS = tl.constexpr(2)
MAXIMA = tl.constexpr(3)
SOFTMAX_FACTORS = tl.constexpr(4)
POSITIVE_FACTORS = tl.constexpr(5)
TARGETS = tl.constexpr(6)
# Then, for each split of the columns: maximum, sum of exponentials, sum and count of positives.
PARTIALS = tl.constexpr(7)
PARTIAL_FIELD_COUNT = tl.constexpr(4)

# A block of rows counts its finished gradient programs at its first row, which is never odd.
STATISTICS_COUNTER_INDEX = tl.constexpr(1)
# The last entry of BLOCK_TOTALS is the number by which the summed loss was divided.
DIVISOR_OFFSET = tl.constexpr(-1)


@runtime.jit()
def get_field(workspace: tl.tensor, field: int, sizes: tl.tuple) -> tl.tensor:
    return workspace + field * sizes[3].to(tl.int64)


@runtime.jit()
def get_temperature(value: float, pointer: tl.tensor) -> tl.tensor:
    return value if pointer is None else tl.load(pointer).to(tl.float32)


@runtime.jit()
def get_labels(
    labels: tl.tensor, indices: tl.tensor, sizes: tl.tuple, SELF_SIMILARITY: tl.constexpr
) -> tl.tensor:
    """Return labels that are equal for positive pairs, and negative for excluded rows.

    A row is labeled by its index within `a` or `b`, unless it is in `a` and `labels` is given.
    """
    a_count, b_start, b_count, _ = sizes
    in_a = indices < a_count
    if SELF_SIMILARITY and labels is not None:
        result = tl.load(labels + indices, in_a, -1)
    else:
        result = tl.where(indices < b_start + b_count, indices - b_start, -1)
        if labels is None:
            result = tl.where(in_a, indices, result)
        else:
            loaded = tl.maximum(tl.load(labels + indices, in_a, -1), -1).to(tl.int32)
            result = tl.where(in_a, loaded, result)
    return result


@runtime.jit()
def load_rows(
    normalized: tl.tensor,
    indices: tl.tensor,
    start: int,
    PADDED_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    offsets = indices[:, None].to(tl.int64) * PADDED_DIM + tl.arange(0, BLOCK_D)[None, :]
    return tl.load(normalized + start + offsets)


@runtime.jit()
def compute_cosines(
    normalized: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    PADDED_DIM: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Compute a tile whose rows are too long to stay in shared memory."""
    BLOCK_D: tl.constexpr = 32 if normalized.dtype.element_ty == tl.float32 else 64
    tile = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for start in range(0, PADDED_DIM, BLOCK_D):
        left = load_rows(normalized, rows, start, PADDED_DIM, BLOCK_D)
        right = load_rows(normalized, columns, start, PADDED_DIM, BLOCK_D)
        tile = tl.dot(left, tl.trans(right), tile, input_precision=PRECISION)
    return tile


@runtime.jit()
def is_last_to_finish(
    workspace: tl.tensor, index: int, program_count: int, sizes: tl.tuple
) -> tl.tensor:
    """Count this program as finished. The last one sees the others' stores, with `.cg` loads.

    It resets the counter, so that a backward pass can run again.
    """
    counter = (get_field(workspace, COUNTERS, sizes) + index).to(tl.pointer_type(tl.int32))
    tl.debug_barrier()
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == program_count - 1
    tl.store(counter, 0, is_last)
    return is_last
