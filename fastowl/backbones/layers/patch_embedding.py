"""From pixels to the tokens that enter the first block."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastowl.backbones.layers.frozen_block import get_bias
from fastowl_kernels.inference import FrozenLinear, uses_triton

# With pixels divided by this, the weights are in the normal range of float16.
_HALF_PIXEL_SCALE = 64
_HALF_ALIGNMENT = 64


class PatchEmbedding:
    """The patch projection, with the pixel normalization folded into its weights.

    Rounding this layer to bfloat16 costs more accuracy than rounding all later ones. So it runs in
    float32 or, if blocks of `dtype` run on Triton, with float16 weights and exact float16 inputs.
    """

    def __init__(
        self,
        convolution: nn.Conv2d,
        normalization: tuple[tuple[float, ...], tuple[float, ...]],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        mean, std = (255 * torch.tensor(values) for values in normalization)
        weight, bias = convolution.weight.permute(0, 2, 3, 1) / std, get_bias(convolution)
        self.patch_size, self.is_half = convolution.kernel_size[0], uses_triton(device, dtype)
        if not self.is_half:
            self.mean = mean.to(device)
            self.linear = FrozenLinear(weight.flatten(1).to(device), bias.to(device))
            return
        # Only the whole part of the mean is subtracted from the pixels, which keeps them exact.
        bias = bias - (weight * mean.frac()).sum((1, 2, 3))
        self.offset = (-mean.trunc() / _HALF_PIXEL_SCALE).to(device)
        weight = weight.flatten(1) * _HALF_PIXEL_SCALE
        weight = F.pad(weight, (0, -weight.shape[1] % _HALF_ALIGNMENT)).to(device, torch.float16)
        self.linear = FrozenLinear(weight, bias.to(device), output_dtype=torch.float32)

    def __call__(self, pixels: Tensor) -> Tensor:
        """Map (B, H, W, 3) uint8 pixels to (B, P, D) float32 patch tokens."""
        size = self.patch_size
        grid = pixels.shape[1] // size, size
        length = grid[0] * size
        patches = pixels[:, :length, :length].unflatten(2, grid).unflatten(1, grid).transpose(2, 3)
        if not self.is_half:
            return self.linear((patches.contiguous() - self.mean).flatten(3).flatten(1, 2))
        value_count, padded_count = 3 * size * size, self.linear.weight.shape[1]
        inputs = pixels.new_empty(*patches.shape[:3], padded_count, dtype=torch.float16)
        inputs[..., value_count:] = 0
        values = inputs[..., :value_count].view(patches.shape)
        torch.add(self.offset, patches, alpha=1 / _HALF_PIXEL_SCALE, out=values)
        return self.linear(inputs.flatten(1, 2))
