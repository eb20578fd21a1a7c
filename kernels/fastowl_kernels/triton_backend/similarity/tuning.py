"""Which path and which tiles a similarity loss uses."""

from enum import Enum
from typing import NamedTuple

import torch

from fastowl_kernels.triton_backend.runtime import Hardware

# Up to this many products, launches cost more than arithmetic, so each pass is one kernel.
SMALL_PRODUCT_COUNT = 2**27
# In that case one program finishes every anchor, which bounds their number.
SMALL_ROW_COUNT = 2048
# The similarity matrix is stored if it takes no more than this fraction of the device's memory.
MATRIX_MEMORY_FRACTION = 1 / 16
MAX_RESIDENT_DIM = 256


class Path(Enum):
    SMALL = "store the cosines, in three launches"
    EXPONENTIALS = "store the exponentials"
    COSINES = "store the cosines, where exponentials could leave the range of their dtype"
    LINEAR_MEMORY = "recompute the tiles"


class Tile(NamedTuple):
    """A tile's shape, and how many programs should share a multiprocessor."""

    rows: int
    columns: int
    warps: int
    stages: int
    occupancy: int = 1
    max_dim: int = 256


def select_tiles(
    path: Path, dtype: torch.dtype, padded_dim: int, hardware: Hardware
) -> tuple[Tile, Tile]:
    """Return the tiles of the forward and backward pass.

    Those for devices with less than Hopper's shared memory fit in 99 KB.
    """
    is_resident = padded_dim <= MAX_RESIDENT_DIM
    if dtype == torch.float32:
        if path is Path.SMALL:
            return Tile(32, 32, 4, 2), Tile(32, 32, 4, 2, max_dim=64)
        return Tile(64, 64, 8, 2, 2), Tile(64, 32, 8, 2, 2, max_dim=128)
    if path is Path.SMALL:
        return Tile(32, 64, 4, 2), Tile(16, 64, 4, 2)
    if not hardware.has_hopper_shared_memory:
        forward = Tile(64, 32, 4, 3, 2) if is_resident else Tile(128, 64, 8, 3)
        return forward, Tile(64, 32, 8, 2, 2)
    forward = Tile(128, 64, 8, 3) if is_resident else Tile(128, 64, 8, 3, 2)
    return forward, Tile(128, 64, 8, 3) if path is Path.EXPONENTIALS else Tile(128, 32, 8, 3)
