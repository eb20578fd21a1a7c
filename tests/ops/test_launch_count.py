"""Kernel launches, which are most of the cost of a small batch on a GPU."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fastowl import ops
from tests.kernels.interpreter import use_interpreter
from tests.ops.cases import CONTRASTIVE_CASES, parametrize_cases

HAS_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if HAS_GPU else ("cpu", torch.float16)


class OperatorRecorder(TorchDispatchMode):
    """Records the PyTorch operators that would launch a kernel."""

    def __init__(self, names):
        super().__init__()
        self.names = names

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view and "empty" not in operator.__name__:
            self.names.append(operator.__name__)
        return operator(*args, **(kwargs or {}))


@pytest.fixture
def list_launches(monkeypatch):
    """Return a function that lists the kernels of a call: on a GPU, as its profiler sees them."""

    def list_profiled_launches(function):
        torch.set_deterministic_debug_mode("default")  # Otherwise each allocation is filled.
        function()
        activities = [torch.profiler.ProfilerActivity.CUDA]
        with torch.profiler.profile(activities=activities, acc_events=True) as profile:
            function()
            torch.cuda.synchronize()
        return [event.name for event in profile.events() if event.device_type.name == "CUDA"]

    def list_recorded_launches(function):
        names = []
        monkeypatch.setattr(
            "fastowl_kernels.triton_backend.runtime.launch_kernel",
            lambda kernel, *_, **__: names.append(kernel.__name__),
        )
        with OperatorRecorder(names):
            function()
        return names

    if not HAS_GPU:
        use_interpreter(monkeypatch)
    return list_profiled_launches if HAS_GPU else list_recorded_launches


@parametrize_cases(lambda case: case.name in CONTRASTIVE_CASES)
@pytest.mark.parametrize(("row_count", "expected_count"), [(256, 3), (4096, 5)])
def test_contrastive_loss_launch_count(list_launches, case, row_count, expected_count):
    tensors, labels = case.make_inputs(row_count, row_count, 256, dtype=DTYPE, device=DEVICE)
    leaves, grad_output = [x.requires_grad_() for x in tensors], torch.ones((), device=DEVICE)
    launches = list_launches(
        lambda: torch.autograd.grad(case.call(ops, leaves, labels, 0.07), leaves, grad_output)
    )
    assert len(launches) == expected_count, launches


def test_rollout_launches_one_kernel_per_layer(list_launches):
    layers = list(torch.ones(5, 2, 12, 197, 64, dtype=DTYPE, device=DEVICE))
    launches = list_launches(lambda: ops.attention_rollout(layers, layers))
    assert len(launches) == 1 + len(layers), launches
