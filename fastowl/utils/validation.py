"""Validation of settings against their type annotations."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    TypeAliasType,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

_TYPE_DESCRIPTIONS = {
    bool: "True or False",
    int: "an integer",
    float: "a finite number",
    str: "a string",
    NoneType: "None",
}


@dataclass(frozen=True)
class Interval:
    """`Annotated` metadata that restricts a number to [minimum, maximum)."""

    minimum: float
    maximum: float = math.inf
    include_minimum: bool = True

    def __contains__(self, value: float) -> bool:
        return self.minimum < value < self.maximum or (
            self.include_minimum and value == self.minimum
        )

    def __str__(self) -> str:
        if self.maximum == math.inf:
            return f"{'>=' if self.include_minimum else '>'} {self.minimum}"
        return f"in {'[' if self.include_minimum else '('}{self.minimum}, {self.maximum})"


NonNegativeInt = Annotated[int, Interval(0)]
PositiveInt = Annotated[int, Interval(1)]
NonNegativeFloat = Annotated[float, Interval(0)]
PositiveFloat = Annotated[float, Interval(0, include_minimum=False)]


def validate_choice(name: str, value: str, choices: Collection[str]) -> str:
    """Return `value`, the argument of the parameter `name`.

    Raises:
        ValueError: If `value` is not in `choices`.
    """
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}")
    return value


def validate_value(name: str, value: object, annotation: Any) -> None:
    """Check `value`, the argument of the parameter `name`, against a type annotation.

    NumPy scalars count as Python numbers, and lists as tuples. A bool is not a number.

    Args:
        annotation: A class, `Literal`, fixed-length `tuple`, `Annotated[number, Interval]`, or a
            union of those.

    Raises:
        ValueError: If `value` has another type, is not finite, or is out of range.
    """
    if not _matches_annotation(value, annotation):
        raise ValueError(f"{name} must be {_describe_annotation(annotation)}, got {value!r}")


def validate_fields(owner_class: type, values: Mapping[str, object]) -> None:
    """Apply `validate_value` to `values`, with the field annotations of `owner_class`."""
    annotations = get_field_annotations(owner_class)
    for name, value in values.items():
        validate_value(name, value, annotations[name])


@cache
def get_field_annotations(owner_class: type) -> dict[str, Any]:
    """Return the annotations of a class and its bases, including `Annotated` metadata."""
    return get_type_hints(owner_class, include_extras=True)


def _matches_annotation(value: Any, annotation: Any) -> bool:
    if isinstance(annotation, TypeAliasType):
        return _matches_annotation(value, annotation.__value__)
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return any(_matches_annotation(value, option) for option in arguments)
    if origin is Annotated:
        intervals = [metadata for metadata in arguments if isinstance(metadata, Interval)]
        return _matches_annotation(value, arguments[0]) and all(value in x for x in intervals)
    if origin is Literal:
        return any(isinstance(value, type(choice)) and value == choice for choice in arguments)
    if origin is tuple and ... not in arguments:
        has_length = isinstance(value, tuple | list) and len(value) == len(arguments)
        return has_length and all(map(_matches_annotation, value, arguments))
    is_bool = isinstance(value.item() if getattr(value, "ndim", None) == 0 else value, bool)
    if annotation is bool:
        return is_bool
    if annotation is int:
        return isinstance(value, Integral) and not is_bool
    if annotation is float:
        return isinstance(value, Real) and not is_bool and math.isfinite(value)
    return annotation is Any or isinstance(value, origin or annotation)


def _describe_annotation(annotation: Any) -> str:
    if isinstance(annotation, TypeAliasType):
        return _describe_annotation(annotation.__value__)
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return ", or ".join(map(_describe_annotation, arguments))
    if origin is Annotated:
        return " ".join([_describe_annotation(arguments[0]), *map(str, arguments[1:])])
    if origin is Literal:
        return ("one of " if arguments[1:] else "") + ", ".join(map(repr, arguments))
    if origin is tuple and ... not in arguments:
        return f"a tuple ({', '.join(map(_describe_annotation, arguments))})"
    return _TYPE_DESCRIPTIONS.get(annotation) or f"a {(origin or annotation).__name__} instance"


def validate_integer(name: str, value: int, minimum: int) -> int:
    """Require an integer of at least `minimum` that is not a `bool`, and return it as `int`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return int(value)
