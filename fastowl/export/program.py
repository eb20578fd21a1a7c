"""Tracing a tensor function into a program that holds only the constants which meet its input."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram

type TensorFunction = Callable[[Tensor], tuple[Tensor, ...]]


class _FunctionModule(nn.Module):
    def __init__(self, function: TensorFunction) -> None:
        super().__init__()
        self.function = function

    def forward(self, inputs: Tensor) -> tuple[Tensor, ...]:
        return self.function(inputs)


def trace_function(
    function: TensorFunction, example: Tensor, has_dynamic_size: bool = False
) -> ExportedProgram:
    """Trace `function` with a dynamic batch size, and fold its constants.

    Args:
        function: Maps one tensor to a tuple of tensors. It may read any other tensor on the CPU.
        example: An input with a batch size of at least 2.
        has_dynamic_size: Whether dimensions 2 and 3 of the input may vary too.

    Returns:
        A functional program of ATen operators, without example inputs or source locations.

    Raises:
        Exception: Whatever `torch.export` raises for a function that it cannot trace.
    """
    dims: dict[int, Any] = {0: Dim.DYNAMIC}
    if has_dynamic_size:
        dims |= {2: Dim.AUTO, 3: Dim.AUTO}

    def export_module(module: nn.Module) -> ExportedProgram:
        return torch.export.export(module, (example,), dynamic_shapes=(dims,), strict=False)

    # An empty table decomposes nothing, but removes mutation, which folding requires.
    program = export_module(_FunctionModule(function)).run_decompositions({})
    program = export_module(_fold_constants(program))
    program.example_inputs = None
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    return program


def _fold_constants(program: ExportedProgram) -> fx.GraphModule:
    """Evaluate every node that does not depend on the input, and keep the results that are used.

    A function that selects from or reduces a large tensor then carries only the result.
    """
    signature, root, graph = program.graph_signature, nn.Module(), fx.Graph()
    tensors = program.state_dict | program.constants
    constants: dict[fx.Node, Any] = {}
    copies: dict[fx.Node, fx.Node] = {}
    attributes: dict[object, fx.Node] = {}
    targets: Mapping[str, str | None] = {x.arg.name: x.target for x in signature.input_specs}

    def convert_argument(node: fx.Node) -> Any:
        if node in copies:
            return copies[node]
        if not isinstance(value := constants[node], Tensor | nn.Module):
            return value
        key: object = value
        if isinstance(value, Tensor):
            key = value.data_ptr(), value.shape, value.stride(), value.dtype
        if key not in attributes:
            name = f"constant_{len(attributes)}"
            if isinstance(value, Tensor):
                # A view would be saved with the whole of its storage.
                root.register_buffer(
                    name, value.detach().clone(memory_format=torch.contiguous_format)
                )
            else:
                root.add_module(name, value)
            attributes[key] = graph.get_attr(name)
        return attributes[key]

    for node in program.graph.nodes:
        if node.op == "placeholder" and (target := targets[node.name]) is not None:
            constants[node] = tensors[target]
        elif node.op == "get_attr":
            constants[node] = program.graph_module.get_submodule(node.target)
        elif node.op == "call_function" and all(x in constants for x in node.all_input_nodes):
            arguments, keywords = fx.map_arg((node.args, node.kwargs), constants.__getitem__)
            constants[node] = node.target(*arguments, **keywords)
        elif node.target is not torch.ops.aten._assert_tensor_metadata.default:
            copies[node] = graph.node_copy(node, convert_argument)
            copies[node].meta = {}
    return fx.GraphModule(root, graph)
