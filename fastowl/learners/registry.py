"""The learner classes, by the name that model files and the command line use.

Importing this module does not import torch.
"""

import inspect
import os
import pkgutil
import sys
from collections.abc import Callable
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastowl.utils.validation import validate_choice

if TYPE_CHECKING:
    from fastowl.learners.base import Learner

_CLASS_PATHS = {
    "owl": "fastowl.learners.owl.learner:Owl",
    "base-cgcd": "fastowl.learners.cgcd.base_cgcd:BaseCGCD",
    "happy": "fastowl.learners.cgcd.happy:Happy",
    "dmcl": "fastowl.learners.cgcd.dmcl:DMCL",
    "finefmpl": "fastowl.learners.finefmpl.learner:FineFMPL",
    "ncm": "fastowl.learners.baselines.ncm:NCM",
    "fecam": "fastowl.learners.baselines.fecam:FeCAM",
    "ranpac": "fastowl.learners.baselines.ranpac:RanPAC",
}
_ENTRY_POINT_GROUP = "fastowl.learners"
_FILES_VARIABLE = "FASTOWL_LEARNERS"
_registered_classes: "dict[str, type[Learner[Any]]]" = {}


def register_learner[T: "Learner[Any]"](name: str) -> Callable[[type[T]], type[T]]:
    """Return a class decorator that registers a `Learner` subclass, for `save` and `load`.

    Args:
        name: The name in model files. Redefining a class, as in a notebook, replaces it.

    Raises:
        TypeError: If `name` is not a string, or the class is not a `Learner` subclass, or it
            declares settings without being a dataclass.
        ValueError: If `name` is registered for another class.
    """
    if not isinstance(name, str):
        raise TypeError(f'name must be a string, as in @register_learner("my-method"): {name!r}')

    def register_class(learner_class: type[T]) -> type[T]:
        _validate_learner_class(name, learner_class)
        existing_path = _get_class_paths().get(name)
        if existing_path not in (None, _format_class_path(learner_class)):
            raise ValueError(f"learner name {name!r} is already registered for {existing_path}")
        _registered_classes[name] = learner_class
        return learner_class

    return register_class


def get_learner_names() -> list[str]:
    """Return the registered names, starting with that of the default learner.

    The Python files that the environment variable `FASTOWL_LEARNERS` lists are imported first.

    Raises:
        ValueError: If one of those is not a `.py` file, or has the name of another module.
    """
    for entry in filter(None, os.environ.get(_FILES_VARIABLE, "").split(os.pathsep)):
        _import_file(Path(entry).expanduser())
    return list(_CLASS_PATHS | _get_entry_point_paths() | _registered_classes)


def get_learner_class(name: str) -> "type[Learner[Any]]":
    """Import and return the learner class that is registered as `name`.

    Raises:
        TypeError: If the entry point `name` is not a `Learner` subclass.
        ValueError: If `name` is not registered.
    """
    validate_choice("learner", name, get_learner_names())
    if name in _registered_classes:
        return _registered_classes[name]
    class_path = _CLASS_PATHS.get(name) or _get_entry_point_paths()[name]
    learner_class: type[Learner[Any]] = pkgutil.resolve_name(class_path)
    _validate_learner_class(name, learner_class)
    return learner_class


def get_learner_name(learner_class: type) -> str:
    """Return the name of `learner_class`. A subclass does not inherit the name of its base class.

    Raises:
        ValueError: If the class is not registered.
    """
    class_path = _format_class_path(learner_class)
    for name, path in _get_class_paths().items():
        if path == class_path:
            return name
    # An entry point may refer to a re-export of the class.
    for name, path in _get_entry_point_paths().items():
        is_same_package = path.split(":")[0].split(".")[0] == learner_class.__module__.split(".")[0]
        if is_same_package and get_learner_class(name) is learner_class:
            return name
    raise ValueError(
        f"{learner_class.__name__} is not a registered learner class; call "
        f'fastowl.register_learner("my-method")({learner_class.__name__}) before saving'
    )


def _import_file(path: Path) -> None:
    """Import `path` as the module that its stem names, unless it is imported already."""
    spec = spec_from_file_location(path.stem, path.resolve())
    if not (path.is_file() and spec and spec.loader):
        raise ValueError(f"{_FILES_VARIABLE} must list existing .py files, got {str(path)!r}")
    if module := sys.modules.get(spec.name):
        if Path(getattr(module, "__file__", None) or "").resolve() != path.resolve():
            raise ValueError(f"{path} in {_FILES_VARIABLE} has the name of another module")
        return
    sys.modules[spec.name] = module = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[spec.name]
        raise


def _get_entry_point_paths() -> dict[str, str]:
    return {x.name: x.value for x in entry_points(group=_ENTRY_POINT_GROUP)}


def _get_class_paths() -> dict[str, str]:
    """Return the defining module and class of each built-in or decorated learner, by name."""
    return _CLASS_PATHS | {name: _format_class_path(x) for name, x in _registered_classes.items()}


def _format_class_path(learner_class: type) -> str:
    return f"{learner_class.__module__}:{learner_class.__qualname__}"


def _validate_learner_class(name: str, value: object) -> None:
    from fastowl.learners.base import Learner  # Imports torch and this module.

    if not (isinstance(value, type) and issubclass(value, Learner)):
        raise TypeError(f"learner {name!r} must be a subclass of fastowl.Learner, got {value!r}")
    annotations = inspect.get_annotations(value)
    setting_names = [key for key in annotations if "ClassVar" not in str(annotations[key])]
    if setting_names and "__dataclass_fields__" not in vars(value):
        raise TypeError(
            f"{value.__name__} declares the settings {setting_names}, so it needs "
            "@dataclass(eq=False, kw_only=True) directly above its class statement"
        )
