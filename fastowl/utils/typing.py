"""Type aliases that several packages share."""

__lazy_modules__ = ["torch", "torch.distributed"]

import os

from torch import Tensor
from torch.distributed import ProcessGroup

PathLike = str | os.PathLike[str]
Label = str | int
type StateDict = dict[str, Tensor]
type Group = ProcessGroup | None
