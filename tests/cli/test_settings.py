import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastowl.cli.settings import create_learners, parse_setting
from fastowl.learners.registry import get_learner_class


def create_learner(name, override):
    overrides = [override.split("=")]
    return create_learners({name: get_learner_class(name)}, overrides, use_paper_preset=False)[name]


@pytest.mark.parametrize(
    ("learner_name", "override", "expected"),
    [
        *(("dmcl", f"whiten={text}", False) for text in ("no", "No", "false", "False", "off", "0")),
        *(("owl", f"adapt={text}", True) for text in ("yes", "TRUE", "on", "1")),
        ("owl", "adapt=auto", "auto"),
        ("owl", "seed=1", 1),
        ("owl", "false_alarms=1e-2", 0.01),
        ("dmcl", "prompt=none", "none"),
        ("dmcl", "views=fresh", "fresh"),
        ("dmcl", "views='fresh'", "fresh"),
        ("dmcl", "views=1", 1),
        ("dmcl", "teacher_temperature=0.04,0.07", (0.04, 0.07)),
        ("dmcl", "teacher_temperature=[0.04, 0.07]", (0.04, 0.07)),
        ("dmcl", "discovery.epochs=0", 0),
        ("dmcl", "discovery.split_small_sets=no", False),
        ("finefmpl", "probe_images=none", None),
    ],
)
def test_override_is_converted_by_field_type(learner_name, override, expected):
    actual = create_learner(learner_name, override)
    for attribute_name in override.partition("=")[0].split("."):
        actual = getattr(actual, attribute_name)
    assert (actual, type(actual)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("whiten=maybe", "whiten must be True or False, got 'maybe'"),
        ("whiten=2", "whiten must be True or False, got 2"),
        ("neighbours=yes", "neighbours must be an integer"),
        ("neighbours=1.5", "neighbours must be an integer"),
        ("false_alarms=5", "in [0, 1), got 5"),
        ("entropy_weight=nan", "finite number"),
        ("seed={[]}", "seed must be an integer"),
        ("discovery.epochs=-1", "discovery.epochs must be"),
        ("discovery=3", "expected one of discovery.epochs"),
        ("seed.value=3", "expected one of seed"),
        ("backbone=x", "unknown setting 'backbone'"),
    ],
)
def test_invalid_override_names_the_setting(override, expected_message):
    with pytest.raises(ValueError, match=re.escape(expected_message)):
        create_learner("dmcl", override)


@given(st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.none())
def test_printed_value_round_trips(value):
    actual = parse_setting("name", str(value), type(value))
    assert (actual, type(actual)) == (value, type(value))
