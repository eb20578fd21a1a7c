"""The hyperparameters of one training run."""

from dataclasses import dataclass
from typing import Annotated, Literal

from fastowl.utils.validation import Interval, NonNegativeFloat, NonNegativeInt, validate_fields

_MIN_BATCHES_PER_EPOCH = 8
_MIN_SPLIT_BATCH_SIZE = 16


@dataclass(frozen=True)
class Schedule:
    """Epochs, learning rates and optimizer. The rates decay along a cosine to 1/1000.

    Args:
        epochs: Passes over the images; 0 disables training.
        rate: Learning rate of the layers that the learner adds.
        block_rate: Learning rate of the pretrained last block, or of FineFMPL's class tokens.
        batch_size: Images per step.
        optimiser: SGD with momentum 0.9, or AdamW.
        epsilon: AdamW's `eps`.
        split_small_sets: Reduce the batch size of a dataset that fills fewer than 8 batches.
            With SGD, the learning rates are reduced in proportion.

    Raises:
        ValueError: If an argument has the wrong type or is out of range.
    """

    epochs: NonNegativeInt
    rate: NonNegativeFloat
    block_rate: NonNegativeFloat
    batch_size: Annotated[int, Interval(2)] = 128
    optimiser: Literal["sgd", "adamw"] = "sgd"
    epsilon: NonNegativeFloat = 1e-8
    split_small_sets: bool = True

    def __post_init__(self) -> None:
        validate_fields(Schedule, vars(self))

    def get_batch_size(self, image_count: int) -> int:
        """Return the batch size for a dataset of `image_count` images."""
        split_size = image_count // _MIN_BATCHES_PER_EPOCH if self.split_small_sets else image_count
        return min(int(self.batch_size), image_count, max(_MIN_SPLIT_BATCH_SIZE, split_size))
