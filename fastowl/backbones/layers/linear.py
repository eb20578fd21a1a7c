"""A frozen linear layer that propagates gradients to its input."""

from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

from fastowl_kernels.inference import FrozenLinear


class InputGradLinear(nn.Module):
    """A frozen copy of `layer` that is differentiable with respect to its input only.

    The weight is cast to `dtype` and packed once per direction, on first use.
    """

    def __init__(self, layer: nn.Linear, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight.detach(), layer.bias.detach()
        self.device, self.dtype = device, dtype

    def forward(self, x: Tensor) -> Tensor:
        """Map (..., in_features) to (..., out_features), in `dtype`."""
        output: Tensor = _InputGradLinearFunction.apply(x.to(self.dtype), self)
        return output

    @cached_property
    def forward_layer(self) -> FrozenLinear:
        """The packed weight and bias."""
        weight, bias = (x.to(self.device, self.dtype) for x in (self.weight, self.bias))
        return FrozenLinear(weight, bias)

    @cached_property
    def backward_layer(self) -> FrozenLinear:
        """The packed transposed weight, which maps output gradients to input gradients."""
        weight = self.weight.T.contiguous().to(self.device, self.dtype)
        return FrozenLinear(weight, weight.new_zeros(len(weight)))

    def __deepcopy__(self, memo: object) -> Self:
        return self  # The layer is immutable, and packed oneDNN tensors cannot be copied.


class _InputGradLinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: InputGradLinear) -> Tensor:
        ctx.layer = layer
        with torch.autocast(x.device.type, enabled=False):
            return layer.forward_layer(x.contiguous())

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.backward_layer(grad_output.contiguous()), None
