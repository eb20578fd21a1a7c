"""The return type of dataset readers."""

from typing import NamedTuple

from fastowl.data.samples import EmbeddingSet, ImageSet
from fastowl.utils.typing import Label


class Splits(NamedTuple):
    """A labeled dataset.

    Attributes:
        train: The training split.
        test: The test split, or None if the dataset has none.
        class_order: The order in which protocols introduce classes. None sorts them by name.
    """

    train: ImageSet | EmbeddingSet
    test: ImageSet | EmbeddingSet | None
    class_order: list[Label] | None = None
