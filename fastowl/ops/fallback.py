"""The ops' fallback to `reference`, for the uses of PyTorch that cannot see into a kernel.

An op computes its result with the reference if `is_required()`. The backward pass of its autograd
function differentiates the reference if `is_required_in_backward(...)`, or, if it does not save its
inputs, if `pop_inputs_if_required(...)` returns them.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from fastowl_kernels import torch_private
from fastowl_kernels.common import get_accumulation_dtype

# Whether `torch.func`, forward-mode AD or `torch.export` is active.
is_required = torch_private.is_transforming


def is_required_in_backward(grad_output: Tensor) -> bool:
    """Return whether the backward pass has `create_graph=True`, or is batched by `vmap`."""
    return not torch.compiler.is_compiling() and (
        torch.is_grad_enabled() or not torch_private.has_storage(grad_output)
    )


def run_reference[R](function: Callable[..., R], *arguments: Any) -> R:
    """Call `function` in float32 or wider and without autocast, which is how kernels accumulate."""
    tensors = [x for x in arguments if _is_float_tensor(x)]
    dtype = get_accumulation_dtype(tensors[0].dtype)
    for tensor in tensors:
        dtype = torch.promote_types(dtype, tensor.dtype)
    device_type = tensors[0].device.type
    # An unconditional context would appear in exported graphs.
    is_autocast = torch.is_autocast_enabled(device_type)
    with torch.autocast(device_type, enabled=False) if is_autocast else nullcontext():
        return function(*[x.to(dtype) if _is_float_tensor(x) else x for x in arguments])


def retain_inputs(ctx: Any, *inputs: Any) -> None:
    """Keep references to the leading `inputs` of a forward pass, for `pop_inputs_if_required`.

    Unlike `save_for_backward`, this leaves a first-order backward pass valid if an input is an
    inference tensor or is later modified in place, as a memory bank is.
    """
    if not torch.compiler.is_compiling():
        ctx.retained_inputs = inputs, torch_private.get_versions(inputs)


def pop_inputs_if_required(ctx: Any, *grad_outputs: Tensor) -> tuple[Any, ...] | None:
    """Return the `inputs` of `retain_inputs` if this backward pass needs the reference, else None.

    In both cases, the references are dropped unless the graph is retained.

    Raises:
        RuntimeError: If the inputs are needed, but were dropped or modified in place.
    """
    if torch.compiler.is_compiling():
        return None
    retained = ctx.retained_inputs
    if not torch_private.is_graph_retained():
        ctx.retained_inputs = None
    if not torch.is_grad_enabled() and all(map(torch_private.has_storage, grad_outputs)):
        return None
    if retained is None:
        raise RuntimeError(
            "trying to backward through the graph a second time; pass retain_graph=True to the "
            "first call"
        )
    inputs, versions = retained
    if versions != torch_private.get_versions(inputs):
        raise RuntimeError(
            "an input of a fastowl op was modified by an inplace operation, but a backward pass "
            "with create_graph=True or batched gradients needs its original value; pass a clone"
        )
    return tuple(inputs)


def differentiate_reference(
    ctx: Any, function: Callable[..., Any], arguments: Sequence[Any], *grad_outputs: Tensor
) -> tuple[Tensor | None, ...]:
    """Compute the result of an autograd function's `backward`, differentiably in grad mode.

    Args:
        ctx: The context of the autograd function.
        function: Computes the outputs of its `forward` in plain PyTorch.
        arguments: Those of `function`. Each that needs a gradient has its index in `forward`.
        *grad_outputs: The gradient of each output.
    """
    create_graph = torch.is_grad_enabled()
    indices = [index for index, needs_grad in enumerate(ctx.needs_input_grad) if needs_grad]
    with torch.enable_grad():
        # Aliases give partial derivatives even if one input is, or depends on, another.
        aliases = [x.view_as(x) if i in indices else x for i, x in enumerate(arguments)]
        outputs = run_reference(function, *aliases)
    with torch_private.disable_autocast():
        gradients = torch.autograd.grad(
            outputs, [aliases[i] for i in indices], grad_outputs, create_graph=create_graph
        )
    gradient_by_index = dict(zip(indices, gradients, strict=True))
    return tuple(gradient_by_index.get(index) for index in range(len(ctx.needs_input_grad)))


def _is_float_tensor(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()
