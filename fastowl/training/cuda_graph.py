"""A training step as a CUDA graph. At the papers' sizes, kernel launches dominate its time."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastowl.utils.cuda_graph import CUDAGraphRunner
from fastowl.utils.tensors import copy_to_device

# Warm-up creates the optimizer state and compiles the kernels, neither of which can be captured.
_WARM_UP_STEPS = 3


class CUDAGraphStep:
    """Wraps `step`, a function of fixed-shape tensors, and replays it as a CUDA graph.

    The Python code of `step` does not run after the capture. Every value that changes between
    steps must therefore be in a tensor, and `step` must not synchronize with the host.
    """

    def __init__(self, step: Callable[..., None], device: torch.device) -> None:
        self.step, self.device, self.call_count = step, device, 0
        self.runner = CUDAGraphRunner(device)
        self.static_inputs: list[Tensor] = []

    def __call__(self, *inputs: Tensor) -> None:
        if not self.static_inputs:
            self.static_inputs = [torch.empty_like(x, device=self.device) for x in inputs]
        for static_input, value in zip(self.static_inputs, inputs, strict=True):
            static_input.copy_(copy_to_device(value, self.device))
        if self.call_count < _WARM_UP_STEPS:
            self.runner.warm_up(lambda: self.step(*self.static_inputs))
        else:
            if self.call_count == _WARM_UP_STEPS:
                self.runner.capture(lambda: self.step(*self.static_inputs))
            self.runner.replay()
        self.call_count += 1
