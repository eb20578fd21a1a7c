"""The base classes of the modules."""

import copy
from typing import Any, Self

from torch import nn

from fastowl.ops.validation import Reduction, Temperature
from fastowl.utils.typing import Group


class GroupModule(nn.Module):
    """A module with a process group, which `copy.deepcopy` shares."""

    def __init__(self, *, group: Group = None) -> None:
        super().__init__()
        self.group = group

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # A process group cannot be copied, so the copy shares it.
        memo[id(self.group)] = self.group
        module = memo[id(self)] = type(self).__new__(type(self))
        state = copy.deepcopy(self.__getstate__(), memo)  # type: ignore[no-untyped-call]
        module.__setstate__(state)  # type: ignore[no-untyped-call]
        return module


class Loss(GroupModule):
    """Stores the options that every loss accepts."""

    def __init__(self, *, reduction: Reduction = "mean", group: Group = None) -> None:
        super().__init__(group=group)
        self.reduction = reduction

    @property
    def _options(self) -> dict[str, Any]:
        return {"reduction": self.reduction, "group": self.group}


class TemperatureLoss(Loss):
    """A loss with one temperature, whose default a subclass may override."""

    _default_temperature = 0.1

    def __init__(
        self,
        temperature: Temperature | None = None,
        *,
        reduction: Reduction = "mean",
        group: Group = None,
    ) -> None:
        super().__init__(reduction=reduction, group=group)
        self.temperature = self._default_temperature if temperature is None else temperature
