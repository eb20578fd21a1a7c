"""Autocast and gradient modes of the learners' methods."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps

import torch

from fastowl.backbones.backbone import Backbone


def create_autocast_context(backbone: Backbone) -> torch.autocast:
    """Return a bfloat16 autocast context, which is enabled if `backbone` runs in bfloat16."""
    enabled = backbone.dtype == torch.bfloat16
    # Inside a caller's autocast region, the cache of cast weights would outlive an optimizer step.
    return torch.autocast(backbone.device.type, torch.bfloat16, enabled, cache_enabled=False)


def reset_torch_modes[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate `function` to run without gradients, autocast and inference mode."""

    @wraps(function)
    def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
        with torch.inference_mode(False), torch.no_grad(), ExitStack() as stack:
            for device_type in ("cpu", "cuda"):
                if torch.is_autocast_enabled(device_type):
                    stack.enter_context(torch.autocast(device_type, enabled=False))
            return function(*args, **kwargs)

    return call_function
