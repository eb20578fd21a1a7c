"""Resize, crop and flip a batch of images of unequal sizes, in one launch.

It follows Pillow: an antialiased filter, one axis at a time, with rounding to 8 bits after each
pass. Each pass is a product with a banded matrix of filter weights, which is built on the fly.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastowl_kernels.triton_backend import runtime

_BLOCK = tl.constexpr(32)
# Weights are split into two float16 terms, scaled so that the second is not subnormal.
_WEIGHT_SCALE = tl.constexpr(1024.0)


@runtime.jit()
def _locate_taps(
    fields: tl.tensor, outputs: tl.tensor, CUBIC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Map output pixels to the source along one axis, whose `fields` are two apart.

    Returns the range of source pixels, the outputs' centers within it, the filter's scale, and
    which outputs are not padding.
    """
    length, box_start, box_end = tl.load(fields), tl.load(fields + 2), tl.load(fields + 4)
    resized_length, positions = tl.load(fields + 6), outputs + tl.load(fields + 8)
    step = (box_end - box_start) / resized_length
    filter_scale = tl.maximum(step, 1.0)
    support = filter_scale * (2.0 if CUBIC else 1.0)
    centers = box_start + (positions + 0.5) * step
    start = tl.maximum(tl.min(centers, 0) - support + 0.5, 0.0).to(tl.int32)
    end = tl.minimum(tl.max(centers, 0) + support + 0.5, length).to(tl.int32)
    is_image = (positions >= 0) & (positions < resized_length)
    offsets = (centers - 0.5 - start).to(tl.float32)
    return start, end, offsets, (1 / filter_scale).to(tl.float32), is_image


@runtime.jit()
def _compute_weights(
    distances: tl.tensor, mask: tl.tensor, CUBIC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the filter's weights, and two float16 terms that add up to them."""
    x = tl.abs(distances)
    if CUBIC:
        outer = tl.where(x < 2, ((2.5 - 0.5 * x) * x - 4) * x + 2, 0.0)
        weights = tl.where(x < 1, (1.5 * x - 2.5) * x * x + 1, outer)
    else:
        weights = tl.maximum(1 - x, 0.0)
    weights = tl.where(mask, weights * _WEIGHT_SCALE, 0.0)
    high = weights.to(tl.float16)
    return weights, high, (weights - high.to(tl.float32)).to(tl.float16)


@runtime.jit()
def _round_to_byte(values: tl.tensor, weight_sums: tl.tensor) -> tl.tensor:
    # An output outside the image has no weights.
    quotients = tl.div_rn(values, tl.broadcast_to(tl.maximum(weight_sums, 1.0), values.shape))
    return tl.minimum(tl.maximum(tl.floor(quotients + 0.5), 0.0), 255.0)


@runtime.jit("size", "padding_color")
def _resize_kernel(
    output: tl.tensor,
    source: tl.tensor,
    windows: tl.tensor,
    size: int,
    padding_color: int,
    FIELD_COUNT: tl.constexpr,
    CUBIC: tl.constexpr,
) -> None:
    """Render one channel of one tile. The grid is (window, tile, channel).

    Columns and x are along the axis that is resized first, which may be the image's vertical one.
    """
    fields, channel = windows + tl.program_id(0) * FIELD_COUNT, tl.program_id(2)
    source += tl.load(fields + 1).to(tl.int64) + channel
    width = tl.load(fields + 2).to(tl.int32)
    # Pillow resizes vertically first if that removes over twice as many rows as columns.
    removed_rows = tl.load(fields + 3) - tl.load(fields + 9)
    is_transposed = (removed_rows > 0) & (removed_rows > 2 * (width - tl.load(fields + 8)))
    x_fields, y_fields = (
        fields + tl.where(is_transposed, 3, 2),
        fields + tl.where(is_transposed, 2, 3),
    )
    row_stride, column_stride = tl.where(is_transposed, 1, width), tl.where(is_transposed, width, 1)
    offsets, tiles_per_row = tl.arange(0, _BLOCK), tl.cdiv(size, _BLOCK)
    output_rows = tl.program_id(1) // tiles_per_row * _BLOCK + offsets
    output_columns = tl.program_id(1) % tiles_per_row * _BLOCK + offsets
    left, right, x_centers, x_scale, x_is_image = _locate_taps(x_fields, output_columns, CUBIC)
    top, bottom, y_centers, y_scale, y_is_image = _locate_taps(y_fields, output_rows, CUBIC)
    result = tl.zeros((_BLOCK, _BLOCK), tl.float32)
    y_sums = tl.zeros((_BLOCK,), tl.float32)
    for row_start in range(top, bottom, _BLOCK):
        rows = row_start + offsets
        resized_rows, x_sums = tl.zeros_like(result), tl.zeros_like(y_sums)
        for column_start in range(left, right, _BLOCK):
            columns = column_start + offsets
            pointers = source + 3 * (rows[:, None] * row_stride + columns[None, :] * column_stride)
            in_bounds = (rows < bottom)[:, None] & (columns < right)[None, :]
            pixels = tl.load(pointers, in_bounds, 0).to(tl.float16)
            distances = ((columns - left)[:, None] - x_centers[None, :]) * x_scale
            weights, high, low = _compute_weights(distances, (columns < right)[:, None], CUBIC)
            resized_rows = tl.dot(pixels, high, tl.dot(pixels, low, resized_rows))
            x_sums += tl.sum(weights, 0)
        pixels = _round_to_byte(resized_rows, x_sums[None, :]).to(tl.float16)
        distances = ((rows - top)[None, :] - y_centers[:, None]) * y_scale
        weights, high, low = _compute_weights(distances, (rows < bottom)[None, :], CUBIC)
        result = tl.dot(high, pixels, tl.dot(low, pixels, result))
        y_sums += tl.sum(weights, 1)
    values = _round_to_byte(result, y_sums[:, None]).to(tl.int32)
    padding = (padding_color >> 8 * channel) & 255
    values = tl.where(y_is_image[:, None] & x_is_image[None, :], values, padding)
    in_bounds = (output_rows < size)[:, None] & (output_columns < size)[None, :]
    x = tl.where(is_transposed, output_rows[:, None], output_columns[None, :])
    y = tl.where(is_transposed, output_columns[None, :], output_rows[:, None])
    x = tl.where(tl.load(fields + FIELD_COUNT - 1) != 0, size - 1 - x, x)
    output += tl.load(fields).to(tl.int64) * size * size * 3 + channel
    tl.store(output + 3 * (y * size + x), values, in_bounds)


def resize_images(
    pixels: Tensor,
    windows: Sequence[tuple[float, ...]],
    output: Tensor,
    is_cubic: bool,
    padding_color: Sequence[int],
) -> None:
    """Implement `fastowl_kernels.inference.resize_images`."""
    table = torch.tensor(windows, dtype=torch.float64, pin_memory=output.is_cuda)
    size = output.shape[1]
    runtime.launch_kernel(
        _resize_kernel,
        (len(windows), triton.cdiv(size, _BLOCK.value) ** 2, 3),
        *(output, pixels, table.to(output.device, non_blocking=True), size),
        int.from_bytes(bytes(padding_color), "little"),
        FIELD_COUNT=table.shape[1],
        CUBIC=is_cubic,
        num_warps=2,
        num_stages=1,
    )
