"""The argument and the result of `Learner.estimate_cost`."""

from typing import NamedTuple

from fastowl.cache.views import ActivationExtractor


class SessionSize(NamedTuple):
    """The number of training images and of new classes in one session."""

    image_count: int
    class_count: int


class CostEstimate(NamedTuple):
    """The work of a sequence of sessions.

    Attributes:
        training_cost: The cost of the training steps, in trunk passes of one image.
        view_counts: The number of stored views per image, for each session.
        training_extractor: Computes the stored views.
        inference_extractor: Computes the activations that `predict` needs.
    """

    training_cost: float
    view_counts: list[int]
    training_extractor: ActivationExtractor
    inference_extractor: ActivationExtractor
