"""Forward-only linear layers with int8 matmuls in oneDNN."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastowl_kernels.hardware import has_vnni, is_avx2_cpu
from fastowl_kernels.inference.layers import apply_epilogue
from fastowl_kernels.torch_private import (
    Epilogue,
    apply_int8_convolution,
    apply_int8_linear,
    pack_int8_convolution_weight,
    pack_int8_weight,
)

_INT8_MAX = 127
# Adding this to a float32 rounds it to an integer, which is then the low bits of the significand.
_ROUNDING_OFFSET = 1.5 * 2**23


class Int8Linear:
    """A linear layer with symmetric per-channel weight quantization.

    Args:
        weight: (out_features, in_features), float32.
        scale: The quantization scale. A uint8 input q represents `scale * (q - zero_point)`.
        zero_point: The input's zero point.
    """

    def __init__(self, weight: Tensor, scale: float = 1.0, zero_point: int = 128) -> None:
        weight_scales = _compute_weight_range(weight).clamp_min(1e-30) / _INT8_MAX
        values = (weight / weight_scales[:, None]).round_().to(torch.int8)
        # For such a CPU, oneDNN generates a kernel only for a convolution, not for a matmul.
        self.is_convolution = is_avx2_cpu() and not has_vnni()
        if self.is_convolution:
            packed_weight = pack_int8_convolution_weight(values, weight_scales, scale, zero_point)
        else:
            packed_weight = pack_int8_weight(values)
        weight_zero_points = torch.zeros(len(weight), dtype=torch.int64)
        self.quantized_weight = packed_weight, weight_scales, weight_zero_points
        self.scale, self.zero_point = scale, zero_point

    def __call__(
        self,
        scaled_input: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        epilogue: Epilogue = "none",
    ) -> Tensor:
        """Apply the layer.

        Args:
            scaled_input: The input divided by `scale`, (..., in_features). Its values must fit
                uint8 once the zero point is added. It is overwritten.
            bias: (out_features,), or `None`.
            dtype: The output dtype.
            epilogue: The activation applied to the output.

        Returns:
            (..., out_features).
        """
        quantized = _quantize_inplace(scaled_input, self.zero_point), self.scale, self.zero_point
        if self.is_convolution:
            output = apply_int8_convolution(quantized, self.quantized_weight, bias)
            return apply_epilogue(output, epilogue).to(dtype)
        return apply_int8_linear(quantized, self.quantized_weight, bias, dtype, epilogue)


def _quantize_inplace(x: Tensor, zero_point: int) -> Tensor:
    """Return `round(x) + zero_point` as uint8. A direct conversion is six times slower."""
    if x.dtype == torch.float32:
        return x.add_(_ROUNDING_OFFSET + zero_point).view(torch.int32).to(torch.uint8)
    return x.round_().to(torch.int16).to(torch.uint8).add_(zero_point)


def _compute_weight_range(weight: Tensor) -> Tensor:
    """Return the magnitude that maps to `_INT8_MAX` in each row of `weight`.

    Without VNNI, `vpmaddubsw` adds adjacent products in 16 bits, with saturation. That cannot
    occur if each pair of rounded weights sums to at most 128 in magnitude, as 255 * 128 < 2^15.
    """
    row_max = weight.abs().amax(1)
    if has_vnni():
        return row_max
    pair_sums = F.pad(weight, (0, weight.shape[1] % 2)).unflatten(1, (-1, 2)).sum(2)
    return row_max.maximum(pair_sums.abs().amax(1))


def compute_row_max(x: Tensor) -> Tensor:
    """Compute the maximum over the last dimension.

    Args:
        x: (..., D), in a 16- or 32-bit float dtype. Each row's maximum must be non-negative.

    Returns:
        (..., 1), float32.
    """
    # Non-negative floats sort like their bit patterns, and integer `amax` is eight times faster.
    bits = x.view(torch.int16 if x.itemsize == 2 else torch.int32)
    return bits.amax(-1, keepdim=True).view(x.dtype).float()
