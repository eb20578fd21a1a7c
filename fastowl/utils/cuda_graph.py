"""Capture and replay of CUDA graphs."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class CUDAGraphRunner:
    """A CUDA graph and its capture stream."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.graph = device, torch.cuda.CUDAGraph()
        self.stream = torch.cuda.Stream(device)

    @staticmethod
    def is_supported(device: torch.device) -> bool:
        """Return whether `device` can run CUDA graphs."""
        return device.type == "cuda"

    def warm_up(self, function: Callable[[], object]) -> None:
        """Run `function` on the capture stream, to which autograd binds each parameter."""
        caller_stream = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(caller_stream)
        with torch.cuda.stream(self.stream):
            function()
        caller_stream.wait_stream(self.stream)

    def capture(self, function: Callable[[], object]) -> None:
        """Record `function` without executing it. Other threads may keep using the GPU."""
        capture_context = torch.cuda.graph(self.graph, None, self.stream, "thread_local")
        with torch.cuda.device(self.device), capture_context:
            function()

    def replay(self) -> None:
        """Execute the captured graph."""
        with torch.cuda.device(self.device):
            self.graph.replay()


class InferenceGraph:
    """A function of one tensor as a CUDA graph, for the input shape given to `capture`."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.runner: CUDAGraphRunner | None = None

    def capture(self, function: Callable[[Tensor], Tensor], example: Tensor) -> None:
        """Record `function` for inputs like `example`, unless a graph exists already."""
        with self.lock, torch.inference_mode(False):
            if self.runner is None:
                runner, outputs = CUDAGraphRunner(example.device), []
                self.static_input = example.clone()
                runner.warm_up(lambda: function(self.static_input))
                runner.capture(lambda: outputs.append(function(self.static_input)))
                self.static_output, self.replay_finished = outputs[0], torch.cuda.Event()
                self.runner = runner

    def replay(self, x: Tensor) -> Tensor | None:
        """Return the function's output, or `None` if there is no graph for the shape of `x`."""
        if self.runner is None or x.shape != self.static_input.shape:
            return None
        # Callers on other threads and streams share the static tensors.
        stream = torch.cuda.current_stream(self.runner.device)
        with self.lock:
            stream.wait_event(self.replay_finished)
            self.static_input.copy_(x)
            self.runner.replay()
            output = self.static_output.clone()
            self.replay_finished.record(stream)
        return output

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave out the graph and the lock, which cannot be copied."""
        return InferenceGraph, ()
