"""The mapping between Python objects and the keys of a model file (docs/format.md).

Every key is spelled out in a `KeyMap` or in this module, so that renaming a Python attribute
cannot change the format. The exception is settings, whose keys are the public keyword arguments.
"""

import warnings
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from fastowl.backbones.backbone import BackboneSpec
from fastowl.learners.class_registry import ClassInfo, ClassRegistry
from fastowl.learners.model_file import ModelFileError, compute_checksum
from fastowl.stats.ood import OODDetector
from fastowl.training.config import Schedule
from fastowl.utils.typing import StateDict
from fastowl.utils.validation import get_field_annotations, validate_value

# Python attribute path -> file key. None excludes frozen backbone weights from the file.
type KeyMap = Mapping[str, str | None]


def nest_keys(attribute: str, file_prefix: str, keys: KeyMap) -> KeyMap:
    """Return the `keys` of the submodule `attribute`, for saving under `file_prefix`."""
    return {f"{attribute}.{path}": key and f"{file_prefix}.{key}" for path, key in keys.items()}


BLOCK_KEYS: KeyMap = {
    "attention_norm": "attention_norm",
    "qkv": "qkv",
    "attention_out": "attention_out",
    "attention_layer_scale": "attention_gain",
    "mlp_norm": "mlp_norm",
    "mlp_in": "mlp_in",
    "mlp_out": "mlp_out",
    "mlp_layer_scale": "mlp_gain",
}
LAST_BLOCK_KEYS: KeyMap = {
    **nest_keys("block", "block", BLOCK_KEYS),
    "final_norm": "final_norm",
    "projection": None,
}
WHITENING_KEYS: KeyMap = {"center": "centre", "matrix": "matrix"}
_DETECTOR_KEYS = {
    "center": "familiarity.centre",
    "matrix": "familiarity.matrix",
    "sums": "familiarity.sums",
    "counts": "familiarity.counts",
    "projection_means": "familiarity.levels",
    "projection_relative_stds": "familiarity.spreads",
    "calibration_scores": "familiarity.trials",
    "calibration_targets": "familiarity.owners",
    "sample_keys": "familiarity.sample_keys",
}
_BACKBONE_SPEC_KEYS = {
    "name": "name",
    "weights": "weights",
    "size": "size",
    "dtype": "dtype",
    "digest": "digest",
}
_CLASS_INFO_KEYS = {"name": "name", "session": "session", "discovered": "discovered"}

_MODULE_HASHES: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()


def encode_attributes(instance: object, keys: Mapping[str, str]) -> dict[str, Any]:
    """Return the attributes of `instance` that `keys` lists, by file key."""
    return {key: getattr(instance, attribute) for attribute, key in keys.items()}


def decode_attributes(saved: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    """Invert `encode_attributes`: return keyword arguments by attribute name.

    Raises:
        ModelFileError: If `saved` lacks one of the file keys.
    """
    if missing_keys := [key for key in keys.values() if key not in saved]:
        raise ModelFileError(f"the model file lacks the keys {missing_keys}")
    return {attribute: saved[key] for attribute, key in keys.items()}


def get_module_state(module: nn.Module, keys: KeyMap, prefix: str) -> StateDict:
    """Return the saved parameters and buffers of `module`, by file key under `prefix`.

    Raises:
        KeyError: If `keys` neither maps nor excludes one of the module's tensors.
    """
    state = {}
    for name, tensor in module.state_dict().items():
        path = next((path for path in keys if f"{name}.".startswith(f"{path}.")), None)
        if path is None:
            raise KeyError(f"{type(module).__name__}.{name} has no entry in its KeyMap")
        if (key := keys[path]) is not None:
            state[f"{prefix}.{key}{name.removeprefix(path)}"] = tensor
    return state


def load_module_state(module: nn.Module, keys: KeyMap, prefix: str, tensors: StateDict) -> None:
    """Copy those of `tensors` that are under `prefix` into `module`.

    Raises:
        ModelFileError: If a key is missing or unexpected, or a shape differs.
    """
    state = get_module_state(module, keys, prefix)
    expected = {key: tuple(tensor.shape) for key, tensor in state.items()}
    actual = {key: tuple(x.shape) for key, x in tensors.items() if key.startswith(f"{prefix}.")}
    for key in sorted(expected.keys() | actual.keys()):
        if expected.get(key) != actual.get(key):
            raise ModelFileError(
                f"the model file's tensor {key!r} has shape {actual.get(key)}, "
                f"but its settings require {expected.get(key)}"
            )
    for key, tensor in state.items():
        tensor.copy_(tensors[key])


def hash_module_state(module: nn.Module, keys: KeyMap) -> str:
    """Return a checksum of `get_module_state`, computed once per module.

    `module` must have finished training. Learners train only copies of fitted modules.
    """
    if module not in _MODULE_HASHES:
        _MODULE_HASHES[module] = compute_checksum("", get_module_state(module, keys, ""))
    return _MODULE_HASHES[module]


def encode_detector(detector: OODDetector) -> StateDict:
    """Return the tensors of `detector` by file key."""
    tensors = encode_attributes(detector, _DETECTOR_KEYS)
    if not len(detector.sample_keys):
        del tensors[_DETECTOR_KEYS["sample_keys"]]
    return tensors


def has_detector(tensors: StateDict) -> bool:
    """Return whether `tensors` include a result of `encode_detector`."""
    return _DETECTOR_KEYS["center"] in tensors


def decode_detector(tensors: StateDict) -> OODDetector:
    """Invert `encode_detector`."""
    defaults = {_DETECTOR_KEYS["sample_keys"]: torch.empty(0, dtype=torch.int64)}
    return OODDetector(**decode_attributes(defaults | tensors, _DETECTOR_KEYS))


def encode_backbone_spec(spec: BackboneSpec | None) -> dict[str, Any] | None:
    """Return the record's `backbone` value, which is None for a learner of embeddings."""
    return encode_attributes(spec, _BACKBONE_SPEC_KEYS) if spec else None


def decode_backbone_spec(saved: Mapping[str, Any] | None) -> BackboneSpec | None:
    """Invert `encode_backbone_spec`."""
    return BackboneSpec(**decode_attributes(saved, _BACKBONE_SPEC_KEYS)) if saved else None


def encode_class_registry(registry: ClassRegistry) -> dict[str, Any]:
    """Return the record entries that describe the classes."""
    return {
        "classes": [encode_attributes(info, _CLASS_INFO_KEYS) for info in registry.classes],
        "sessions": registry.session_count,
        "last_new_number": registry.last_new_number,
    }


def decode_class_registry(record: Mapping[str, Any]) -> ClassRegistry:
    """Invert `encode_class_registry`."""
    return ClassRegistry(
        classes=[ClassInfo(**decode_attributes(x, _CLASS_INFO_KEYS)) for x in record["classes"]],
        session_count=record["sessions"],
        last_new_number=record["last_new_number"],
    )


def encode_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` as JSON values."""
    return {name: _encode_setting(value) for name, value in settings.items()}


def decode_settings(
    saved: Mapping[str, Any], owner_class: type, defaults: Mapping[str, Any]
) -> dict[str, Any]:
    """Invert `encode_settings`, and migrate the invalid values that format 1 allowed.

    A value that acted as a bool or an integer is converted to it. Any other invalid value is
    replaced by its default, with a `UserWarning`.

    Args:
        saved: The record's settings.
        owner_class: The dataclass whose annotations constrain the settings.
        defaults: The default of every setting.

    Raises:
        ModelFileError: If `saved` has a setting that is not in `defaults`.
    """
    if unknown_names := sorted(saved.keys() - defaults.keys()):
        raise ModelFileError(
            f"the model file has settings {unknown_names} that {owner_class.__name__} lacks in "
            "this release; upgrade fastowl"
        )
    annotations = get_field_annotations(owner_class)
    return {
        name: _decode_setting(name, value, annotations[name], defaults[name])
        for name, value in saved.items()
    }


def _encode_setting(value: Any) -> Any:
    if isinstance(value, Schedule):
        return encode_settings(asdict(value))
    if isinstance(value, tuple | list):
        return [_encode_setting(item) for item in value]
    return value.item() if hasattr(value, "item") else value  # NumPy scalars


def _decode_setting(name: str, value: Any, annotation: Any, default: Any) -> Any:
    if annotation is bool:
        return bool(value)
    if isinstance(default, Schedule) and isinstance(value, dict):
        return Schedule(**decode_settings(value, Schedule, asdict(default)))
    candidates = [tuple(value) if isinstance(value, list) else value]
    if isinstance(value, int | float) and value % 1 == 0:
        candidates += [int(value), bool(value)]
    for candidate in candidates:
        try:
            validate_value(name, candidate, annotation)
        except ValueError:
            continue
        return candidate
    message = f"the model file's setting {name}={value!r} is invalid; using {default!r}"
    warnings.warn(message, stacklevel=2)
    return default
