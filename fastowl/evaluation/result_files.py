"""JSON result files, named by a hash of their inputs so that an interrupted benchmark resumes."""

import hashlib
import json
import math
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fastowl import __version__
from fastowl.data.samples import Inputs
from fastowl.learners.base import Learner
from fastowl.utils.files import open_atomic

_KEY_LENGTH = 12


def describe_learner(learner: Learner[Any]) -> dict[str, Any]:
    """Return the learner's class name, backbone name and settings, for a result file."""
    return {
        "learner": type(learner).__name__,
        "backbone": learner.backbone and learner.loaded_backbone.name,
        "settings": {name: repr(value) for name, value in learner.settings.items()},
    }


def compute_result_key(learner: Learner[Any], metadata: object, inputs: Iterable[Inputs]) -> str:
    """Hash everything that determines a result.

    Args:
        learner: The learner whose class, settings and backbone enter the key. So does the
            source file of a third-party class, so that an edited method runs again.
        metadata: Other determinants of the result, with a stable `repr`.
        inputs: The datasets whose contents and labels enter the key.

    Returns:
        A hexadecimal key, which also depends on the library version.
    """
    fingerprint = learner.backbone and learner.loaded_backbone.execution_context.fingerprint
    key_fields = (__version__, type(learner).__name__, learner.settings, fingerprint, metadata)
    hasher = hashlib.sha256(repr(key_fields).encode())
    for path in _list_third_party_sources(type(learner)):
        hasher.update(path.read_bytes())
    for dataset in inputs:
        hasher.update(dataset.content_hash)
    return hasher.hexdigest()[:_KEY_LENGTH]


def encode_scores(scores: Mapping[str, float]) -> dict[str, float | None]:
    """Replace NaN, which JSON cannot represent, with None."""
    return {name: None if math.isnan(value) else value for name, value in scores.items()}


def decode_scores(scores: Mapping[str, float | None]) -> dict[str, float]:
    """Invert `encode_scores`."""
    return {name: math.nan if value is None else value for name, value in scores.items()}


def write_result(path: Path, result: Mapping[str, Any]) -> None:
    """Write `result` to `path` as JSON, atomically, and create missing parent directories."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_atomic(path) as file:
        file.write(json.dumps(result, indent=1).encode())


def _list_third_party_sources(learner_class: type) -> list[Path]:
    """Return the files outside fastowl that define `learner_class` and its base classes."""
    excluded_packages = {"fastowl", *sys.stdlib_module_names}
    paths = (
        Path(getattr(sys.modules.get(base.__module__), "__file__", None) or "")
        for base in learner_class.__mro__
        if base.__module__.partition(".")[0] not in excluded_packages
    )
    return list(filter(Path.is_file, paths))
