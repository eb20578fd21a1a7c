"""The model file container: safetensors with a JSON record in its header (docs/format.md)."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from fastowl.utils.files import open_atomic
from fastowl.utils.typing import PathLike, StateDict

VERSION = 2


class ModelFileError(ValueError):
    """A model file is truncated, corrupt, foreign, or too new for this release."""


class Checkpoint(NamedTuple):
    """The contents of a model file: its JSON record and its tensors."""

    record: dict[str, Any]
    tensors: StateDict


def write_model(path: PathLike, checkpoint: Checkpoint) -> None:
    """Write `checkpoint` to `path` atomically."""
    tensors = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in checkpoint.tensors.items()
    }
    record = json.dumps(checkpoint.record)
    header = {
        "fastowl": str(VERSION),
        "record": record,
        "sha256": compute_checksum(record, tensors),
    }
    with open_atomic(path) as file:
        file.write(save(tensors, header))


def read_model(path: PathLike) -> Checkpoint:
    """Read and verify the model file at `path`.

    Raises:
        FileNotFoundError: If `path` is not a file.
        ModelFileError: If the file is truncated, corrupt, foreign or of a newer format version.
    """
    file = Path(path).expanduser()
    if not file.is_file():
        raise FileNotFoundError(f"there is no file {file}")
    try:
        with safe_open(file, "pt") as opened:
            header = opened.metadata() or {}
            _validate_version(header.get("fastowl", ""), file)
            # Copy out of the memory map, so that the file can be replaced afterwards.
            names = opened.keys()
            tensors = {name: opened.get_tensor(name).clone() for name in names}
    except SafetensorError as error:
        raise ModelFileError(f"{file} is truncated, or is not a fastowl file ({error})") from error
    if compute_checksum(header.get("record", ""), tensors) != header.get("sha256"):
        raise ModelFileError(f"{file} is corrupt: its contents do not match its checksum")
    return Checkpoint(json.loads(header["record"]), tensors)


def _validate_version(version: str, file: Path) -> None:
    if not version.isdecimal():
        raise ModelFileError(f"{file} is a safetensors file, but not a fastowl learner")
    if int(version) > VERSION:
        raise ModelFileError(
            f"{file} has format version {version}, which is newer than this release's {VERSION}; "
            "upgrade fastowl"
        )


def compute_checksum(text: str, tensors: StateDict) -> str:
    """Return the SHA-256 of `text`, followed by each tensor's name and bytes in name order."""
    digest = hashlib.sha256(text.encode())
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
