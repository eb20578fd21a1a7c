"""The cross-entropy of a cosine head as a module, and a head to which classes can be added."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastowl import ops
from fastowl.nn.base import TemperatureLoss
from fastowl.ops.validation import Reduction, Temperature
from fastowl.utils.typing import Group


class CosineCrossEntropy(TemperatureLoss):
    """`ops.cosine_cross_entropy` as a module.

    Args:
        temperature: A positive number, or an `nn.Parameter` that trains with the module.
            The default is 0.1.
        label_smoothing: The weight of the uniform distribution in the targets.
        cosine_margin: CosFace's margin.
        angular_margin: ArcFace's margin, in radians.
        reduction: `"mean"`, `"sum"` or `"none"`.
        group: A process group whose batches are treated as one, or `None`.
    """

    def __init__(
        self,
        temperature: Temperature | None = None,
        label_smoothing: float = 0.0,
        cosine_margin: float = 0.0,
        angular_margin: float = 0.0,
        *,
        reduction: Reduction = "mean",
        group: Group = None,
    ) -> None:
        super().__init__(temperature, reduction=reduction, group=group)
        self.label_smoothing = label_smoothing
        self.cosine_margin, self.angular_margin = cosine_margin, angular_margin

    def forward(self, features: Tensor, prototypes: Tensor, labels: Tensor) -> Tensor:
        """Compute the loss.

        Args:
            features: Unnormalized features, (N, D).
            prototypes: Unnormalized class prototypes, (K, D).
            labels: Integer class indices below K, (N,), or probabilities, (N, K). Rows with a
                negative index are ignored.

        Returns:
            A scalar, or (N,) if unreduced.

        Raises:
            TypeError: If an argument has the wrong type or dtype.
            ValueError: If a shape, device or setting is invalid; see `ops.cosine_cross_entropy`.
        """
        settings = self.temperature, self.label_smoothing, self.cosine_margin, self.angular_margin
        return ops.cosine_cross_entropy(features, prototypes, labels, *settings, **self._options)


class CosineHead(nn.Module):
    """A cosine classifier with one prototype per class, to which classes can be added.

    `load_state_dict` resizes the head to the saved class count.

    Args:
        in_features: The feature dimension.
        classes: The initial class count.
        temperature: A positive number, or an `nn.Parameter` that trains with the module.

    Attributes:
        prototypes: The parameter (classes, in_features), initialized with random unit vectors.
    """

    def __init__(self, in_features: int, classes: int = 0, temperature: Temperature = 0.1) -> None:
        super().__init__()
        self.in_features, self.temperature = in_features, temperature
        self.prototypes = nn.Parameter(F.normalize(torch.randn(classes, in_features), dim=1))

    @property
    def classes(self) -> int:
        """The current class count."""
        return self.prototypes.shape[0]

    def forward(self, features: Tensor) -> Tensor:
        """Compute the cosine similarities to the prototypes, divided by the temperature.

        Args:
            features: Unnormalized features, (N, in_features).

        Returns:
            The logits, (N, classes).

        Raises:
            TypeError: If an argument has the wrong type or dtype.
            ValueError: If a shape, device or setting is invalid; see `ops.cosine_logits`.
        """
        return ops.cosine_logits(features, self.prototypes, self.temperature)

    def loss(
        self,
        features: Tensor,
        labels: Tensor,
        label_smoothing: float = 0.0,
        cosine_margin: float = 0.0,
        angular_margin: float = 0.0,
    ) -> Tensor:
        """Compute the mean cross-entropy of `forward` without materializing the logits.

        Args:
            features: Unnormalized features, (N, in_features).
            labels: Integer class indices, (N,), or probabilities, (N, classes). Rows with a
                negative index are ignored.
            label_smoothing: The weight of the uniform distribution in the targets.
            cosine_margin: CosFace's margin.
            angular_margin: ArcFace's margin, in radians.

        Returns:
            A scalar.

        Raises:
            TypeError: If an argument has the wrong type or dtype.
            ValueError: If a shape, device or setting is invalid; see `ops.cosine_cross_entropy`.
        """
        settings = self.temperature, label_smoothing, cosine_margin, angular_margin
        return ops.cosine_cross_entropy(features, self.prototypes, labels, *settings)

    def expand(self, new: int | Tensor, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Append classes, replacing the `prototypes` parameter with a larger one.

        Args:
            new: The number of random prototypes, or the prototypes themselves, (n, in_features).
            optimizer: An optimizer to update to the new parameter. It keeps its state for the
                existing rows, and the new rows get its initial state. L-BFGS discards its history.
                Any other optimizer, and any DDP wrapper, must be recreated.

        Raises:
            ValueError: If `new` is negative or has the wrong shape, or `optimizer` does not train
                `prototypes`. The head is then unchanged.
        """
        if not isinstance(new, Tensor):
            if new < 0:
                raise ValueError(f"new must be at least 0, got {new}")
            new = F.normalize(torch.randn(new, self.in_features), dim=1)
        if new.ndim != 2 or new.shape[1] != self.in_features:
            raise ValueError(f"new must have shape (n, {self.in_features}), got {tuple(new.shape)}")
        old_prototypes = self.prototypes
        prototypes = nn.Parameter(
            torch.cat([old_prototypes, new.to(old_prototypes)]).detach(),
            old_prototypes.requires_grad,
        )
        if old_prototypes.grad is not None:
            prototypes.grad = F.pad(old_prototypes.grad, (0, 0, 0, len(new)))
        if optimizer is not None:
            _replace_parameter(optimizer, old_prototypes, prototypes)
        self.prototypes = prototypes

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, classes={self.classes}"

    def _load_from_state_dict(
        self, state_dict: Any, prefix: Any, *args: Any, **kwargs: Any
    ) -> None:
        saved_prototypes = state_dict.get(f"{prefix}prototypes", self.prototypes)
        if (
            saved_prototypes.shape[1:] == (self.in_features,)
            and len(saved_prototypes) != self.classes
        ):
            # In place, so that an optimizer created before loading still references it.
            resized = self.prototypes.new_empty(saved_prototypes.shape)
            torch.utils.swap_tensors(
                self.prototypes, nn.Parameter(resized, self.prototypes.requires_grad)
            )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _replace_parameter(optimizer: torch.optim.Optimizer, old: Tensor, new: Tensor) -> None:
    """Make `optimizer` train `new`, which is `old` with rows appended."""
    groups = [x for x in optimizer.param_groups if any(p is old for p in x["params"])]
    if not groups:
        raise ValueError("optimizer does not train this head's prototypes")
    for group in groups:
        group["params"][:] = [new if x is old else x for x in group["params"]]
    if isinstance(optimizer, torch.optim.LBFGS):
        # Its history consists of flat vectors over all parameters, whose total size it caches.
        optimizer.state.clear()
        vars(optimizer)["_numel_cache"] = None
    if old not in optimizer.state:
        return
    # The state that does not start at 0: Rprop's, Adagrad's, and ASGD's parameter average.
    initial_values = {
        "step_size": groups[0].get("lr", 0),
        "sum": groups[0].get("initial_accumulator_value", 0),
        "ax": new.detach()[len(old) :],
    }
    state = optimizer.state[new] = optimizer.state.pop(old)
    for name, value in state.items():
        # Adafactor's `col_var` is (1, D) for any class count.
        if isinstance(value, Tensor) and value.shape[:1] == old.shape[:1] and name != "col_var":
            state[name] = value.new_empty(len(new), *value.shape[1:])
            state[name][: len(old)] = value
            state[name][len(old) :] = initial_values.get(name, 0)
