"""The distillation losses, and the Sinkhorn targets, as modules."""

from torch import Tensor

from fastowl import ops
from fastowl.nn.base import GroupModule, Loss
from fastowl.ops.validation import Reduction, Temperature
from fastowl.utils.typing import Group


class _TeacherLoss(Loss):
    def __init__(
        self,
        student_temperature: Temperature = 0.1,
        teacher_temperature: Temperature = 0.05,
        *,
        reduction: Reduction = "mean",
        group: Group = None,
    ) -> None:
        super().__init__(reduction=reduction, group=group)
        self.student_temperature = student_temperature
        self.teacher_temperature = teacher_temperature


class SelfDistillation(_TeacherLoss):
    """`ops.self_distillation` as a module.

    Args:
        student_temperature: A positive number, or an `nn.Parameter` that trains with the module.
        teacher_temperature: The temperature of the targets. It receives no gradient.
        reduction: `"mean"`, `"sum"` or `"none"`.
        group: A process group whose batches are treated as one, or `None`.
    """

    def forward(self, view1: Tensor, view2: Tensor, prototypes: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the loss and the mean prediction.

        Args:
            view1: Unnormalized features of the first view, (B, D).
            view2: Unnormalized features of the second view, (B, D).
            prototypes: Unnormalized class prototypes, (K, D).

        Returns:
            The loss, a scalar or (2 B,) if unreduced, and the mean student probabilities (K,).

        Raises:
            TypeError: If an argument has the wrong type or dtype.
            ValueError: If a shape, device or setting is invalid; see `ops.self_distillation`.
        """
        temperatures = self.student_temperature, self.teacher_temperature
        return ops.self_distillation(view1, view2, prototypes, *temperatures, **self._options)


class PrototypeDistillation(_TeacherLoss):
    """`ops.prototype_distillation` as a module.

    Args:
        student_temperature: A positive number, or an `nn.Parameter` that trains with the module.
        teacher_temperature: The temperature of the targets. It receives no gradient.
        reduction: `"mean"`, `"sum"` or `"none"`.
        group: A process group whose batches are treated as one, or `None`.
    """

    def forward(
        self,
        features: Tensor,
        prototypes: Tensor,
        teacher_features: Tensor,
        teacher_prototypes: Tensor,
        center: Tensor | None = None,
    ) -> Tensor:
        """Compute the loss.

        Args:
            features: Unnormalized student features, (N, D).
            prototypes: Unnormalized student prototypes, (K, D).
            teacher_features: Unnormalized teacher features, (N, E).
            teacher_prototypes: Unnormalized teacher prototypes, (K, E).
            center: DINO's center, (K,), which is subtracted from the teacher's cosines.

        Returns:
            A scalar, or (N,) if unreduced.

        Raises:
            TypeError: If an argument has the wrong type or dtype.
            ValueError: If a shape, device or setting is invalid; see `ops.prototype_distillation`.
        """
        tensors = features, prototypes, teacher_features, teacher_prototypes
        temperatures = self.student_temperature, self.teacher_temperature
        return ops.prototype_distillation(*tensors, *temperatures, center=center, **self._options)


class FeatureDistillation(Loss):
    """`ops.feature_distillation` as a module.

    Args:
        reduction: `"mean"`, `"sum"` or `"none"`.
        group: A process group whose batches are treated as one, or `None`.
    """

    def forward(self, features: Tensor, old_features: Tensor) -> Tensor:
        """Compute the loss.

        Args:
            features: Unnormalized student features, (N, D).
            old_features: Unnormalized teacher features, (N, D).

        Returns:
            A scalar, or (N,) if unreduced.

        Raises:
            TypeError: If an argument has the wrong type or dtype.
            ValueError: If a shape, device or setting is invalid; see `ops.feature_distillation`.
        """
        return ops.feature_distillation(features, old_features, **self._options)


class Sinkhorn(GroupModule):
    """`ops.sinkhorn` as a module.

    Args:
        temperature: A positive number: SwAV's epsilon.
        iterations: The number of iterations.
        group: A process group whose batches are balanced as one, or `None`.
    """

    def __init__(
        self, temperature: Temperature = 0.05, iterations: int = 3, *, group: Group = None
    ) -> None:
        super().__init__(group=group)
        self.temperature, self.iterations = temperature, iterations

    def forward(self, features: Tensor, prototypes: Tensor) -> Tensor:
        """Compute the balanced assignments.

        Args:
            features: Unnormalized features, (N, D).
            prototypes: Unnormalized prototypes, (K, D).

        Returns:
            The probabilities (N, K), with no gradient.

        Raises:
            TypeError: If an argument has the wrong type or dtype.
            ValueError: If a shape, device or setting is invalid; see `ops.sinkhorn`.
        """
        settings = self.temperature, self.iterations
        return ops.sinkhorn(features, prototypes, *settings, group=self.group)
