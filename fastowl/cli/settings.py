"""Unfitted learners from `--paper` and `--set`."""

import ast
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from typing import Any

from fastowl.utils.validation import get_field_annotations, validate_value
lazy from fastowl.learners.base import Learner

_VALUE_BY_KEYWORD = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
    **dict.fromkeys(("none", "null"), None),
}


def create_learners(
    learner_classes: Mapping[str, type[Learner[Any]]],
    overrides: Iterable[tuple[str, str]],
    *,
    use_paper_preset: bool,
    dataset: str | None = None,
) -> dict[str, Learner[Any]]:
    """Create one learner of each class, with validated settings. No backbone is loaded.

    Args:
        learner_classes: The classes by name.
        overrides: Pairs of a setting's name and its value as text. Each applies to the learners
            that have the setting. A name such as `discovery.epochs` selects a schedule's field.
        use_paper_preset: Start from the paper's settings instead of the defaults.
        dataset: The dataset that selects the paper's settings.

    Returns:
        The learners by name.

    Raises:
        ValueError: If no learner has a setting, or a value has the wrong type or range.
    """
    learners = {
        name: learner_class.create_paper_preset(dataset) if use_paper_preset else learner_class()
        for name, learner_class in learner_classes.items()
    }
    for key, text in dict(overrides).items():
        owner_names = [name for name in learners if key.split(".")[0] in learners[name].settings]
        if not owner_names:
            setting_names = {name for learner in learners.values() for name in learner.settings}
            raise ValueError(
                f"unknown setting {key!r}; expected one of {', '.join(sorted(setting_names))}"
            )
        for name in owner_names:
            learners[name] = _apply_override(learners[name], key, text)
    for learner in learners.values():
        learner.validate_settings()
    return learners


def parse_setting(name: str, text: str, annotation: Any) -> Any:
    """Convert `text` to the first of its interpretations that satisfies `annotation`.

    They are a keyword such as `no` or `none`, a Python literal, and the text itself.

    Raises:
        ValueError: If none does. The message calls the setting `name`.
    """
    literal: Any = text
    with suppress(SyntaxError, TypeError, ValueError):
        literal = ast.literal_eval(text)
    literal = tuple(literal) if isinstance(literal, list) else literal
    for candidate in (_VALUE_BY_KEYWORD.get(text.lower(), literal), text):
        with suppress(ValueError):
            validate_value(name, candidate, annotation)
            return candidate
    validate_value(name, literal, annotation)
    return literal


def _apply_override(learner: Learner[Any], key: str, text: str) -> Learner[Any]:
    """Return a copy of `learner` in which the setting or schedule field `key` is `text`."""
    setting_name, _, field_name = key.partition(".")
    value: Any = getattr(learner, setting_name)
    valid_keys = [setting_name]
    if is_dataclass(type(value)):
        valid_keys = [f"{setting_name}.{field.name}" for field in fields(value)]
    if key not in valid_keys:
        raise ValueError(f"unknown setting {key!r}; expected one of {', '.join(valid_keys)}")
    if field_name:
        schedule_class: type = type(value)
        annotation = get_field_annotations(schedule_class)[field_name]
        value = replace(value, **{field_name: parse_setting(key, text, annotation)})
    else:
        value = parse_setting(key, text, get_field_annotations(type(learner))[key])
    return replace(learner, **{setting_name: value})
