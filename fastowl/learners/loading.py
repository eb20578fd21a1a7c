"""Loading a learner from a model file."""

from typing import Any

from fastowl.backbones.backbone import Backbone
from fastowl.learners.base import Learner, LearnerState
from fastowl.learners.checkpoint import decode_class_registry
from fastowl.learners.model_file import Checkpoint, ModelFileError, read_model
from fastowl.learners.registry import get_learner_class, get_learner_names
from fastowl.training.precision import reset_torch_modes
from fastowl.utils.typing import PathLike


def load(path: PathLike, *, backbone: Backbone | PathLike | None = None, **options: Any) -> Any:
    """Load a learner that `Learner.save` wrote. Nothing in the file is executed.

    Args:
        path: The model file.
        backbone: Replaces the saved backbone name, for weights that have moved or for another
            device. The weights must be the same.
        **options: `store`, `cache` and `progress`, which a file does not hold.

    Returns:
        A fitted learner of the saved class.

    Raises:
        FileNotFoundError: If `path` is not a file.
        ValueError: If the file is truncated, corrupt, foreign or too new, or `backbone` has
            different weights. `Owl` checks the weights when it first needs them.
    """
    return restore_learner(read_model(path), backbone, **options)


def restore_learner(
    checkpoint: Checkpoint, backbone: Backbone | PathLike | None, **options: Any
) -> Learner[Any]:
    """Do the work of `load` on the result of `read_model`."""
    name = checkpoint.record["learner"]
    if name not in get_learner_names():
        raise ModelFileError(
            f"this release has no learner {name!r}; upgrade fastowl, or install or import the "
            "package that registers it"
        )
    learner = get_learner_class(name).from_record(checkpoint.record, backbone, **options)
    learner.state = restore_state(learner, checkpoint)
    return learner


@reset_torch_modes
def restore_state[S: LearnerState](learner: Learner[S], checkpoint: Checkpoint) -> S:
    """Return the state in `checkpoint`, for a `learner` that has the saved settings."""
    class_registry = decode_class_registry(checkpoint.record)
    return learner.load_state(class_registry, checkpoint.tensors)
