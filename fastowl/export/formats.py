"""The file formats of an exported program, each with JSON metadata."""

import json
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.export import ExportedProgram

from fastowl.utils.typing import PathLike

METADATA_KEY = "fastowl.json"
_ONNX_OPSET = 20
# A protobuf message is limited to 2 GiB. The rest is reserved for the graph and the metadata.
_MAX_ONNX_TENSOR_BYTES = 2**31 - 2**24


def get_format(path: PathLike) -> str:
    """Return ".onnx" or ".pt2", by the extension of `path`.

    Raises:
        ValueError: If the extension is neither, or the format's packages are not installed.
    """
    suffix = Path(path).suffix.lower()
    if suffix not in (".onnx", ".pt2"):
        raise ValueError(f"path must end in .onnx or .pt2, got {path}")
    if suffix == ".onnx" and find_spec("onnxscript") is None:
        raise ValueError(f"writing {path} needs onnxscript: pip install 'fastowl[onnx]'")
    return suffix


def write_program(
    file: BinaryIO,
    file_format: str,
    program: ExportedProgram,
    names: tuple[str, Sequence[str]],
    metadata: Mapping[str, object],
) -> None:
    """Write `program` with `metadata` as JSON under `METADATA_KEY`.

    Args:
        file: A seekable binary file.
        file_format: The result of `get_format`.
        program: The result of `trace_function`.
        names: The names of the input and of the outputs. Only ONNX records them.
        metadata: JSON values by key.

    Raises:
        ValueError: If ONNX cannot hold the program's tensors, or lacks one of its operators.
    """
    text = json.dumps(metadata, allow_nan=False)
    if file_format == ".pt2":
        torch.export.save(program, file, extra_files={METADATA_KEY: text})
        return
    if (byte_count := sum(x.nbytes for x in program.state_dict.values())) > _MAX_ONNX_TENSOR_BYTES:
        raise ValueError(
            f"the model has {byte_count:,} bytes of weights, but one ONNX file holds at most "
            f"{_MAX_ONNX_TENSOR_BYTES:,}; export to .pt2"
        )
    try:
        onnx_program = torch.onnx.export(
            program,
            input_names=[names[0]],
            output_names=names[1],
            dynamic_shapes=({0: "batch"},),
            opset_version=_ONNX_OPSET,
            custom_translation_table={torch.ops.aten.sort.stable: _translate_stable_sort},
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise ValueError(
            f"the model cannot be converted to ONNX; export to .pt2. {error.__cause__ or error}"
        ) from error
    assert onnx_program is not None
    onnx_program.model.metadata_props[METADATA_KEY] = text
    for node in onnx_program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold source paths.
    file.write(onnx_program.model_proto.SerializeToString())


def _translate_stable_sort(
    x: Any, stable: bool = True, dim: int = -1, descending: bool = False
) -> Any:
    """Sort with ONNX's `TopK`, which is stable. PyTorch has no translation for this overload."""
    from onnxscript import opset20

    length = opset20.Shape(x, start=dim, end=dim + 1 or None)
    return opset20.TopK(x, length, axis=dim, largest=descending, sorted=True)
