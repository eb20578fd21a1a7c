"""Fast configurations of every registered learner, for images that differ in color."""

from functools import partial

from fastowl import Schedule
from fastowl.learners.base import SupportsDiscover
from fastowl.learners.registry import get_learner_class, get_learner_names
from tests.factories import make_labeled_images

KNOWN_COLORS, NEW_COLORS = ["blue", "green", "red"], ["purple", "yellow"]
FAST_CGCD_SETTINGS = {
    "fitting": Schedule(epochs=1, rate=0.03, block_rate=0.003),
    "discovery": Schedule(epochs=1, rate=0.03, block_rate=0.001),
    "projector_width": 16,
}
# A learner that is not listed here is tested with its defaults.
_TEST_SETTINGS = {
    **dict.fromkeys(["base-cgcd", "happy", "dmcl"], FAST_CGCD_SETTINGS),
    # A random text encoder knows no colors, so the visual pathway needs the larger weight.
    "finefmpl": {"beta": 8, "views": 2},
    "ranpac": {"projection_dim": 1000},
}


def create_learner(name, backbone, **settings):
    return get_learner_class(name)(backbone, **_TEST_SETTINGS.get(name, {}) | settings)


LEARNER_CLASSES = [get_learner_class(name) for name in get_learner_names()]
LEARNER_FACTORIES = {name: partial(create_learner, name) for name in get_learner_names()}
LEARNER_FACTORIES["adapted-owl"] = partial(create_learner, "owl", adapt=True)


def make_unlabeled_images():
    """Return 16 images of each new color, then 4 of each known color."""
    return make_labeled_images(NEW_COLORS, 16)[0] + make_labeled_images(KNOWN_COLORS, 4, seed=1)[0]


def add_new_classes(learner):
    """Add the new colors under their names, with the method that `learner` supports."""
    if not isinstance(learner, SupportsDiscover):
        return learner.teach(*make_labeled_images(NEW_COLORS, 5))
    discovery = learner.discover(make_unlabeled_images(), 2)
    return learner.rename({discovery.labels[0]: NEW_COLORS[0], discovery.labels[16]: NEW_COLORS[1]})
