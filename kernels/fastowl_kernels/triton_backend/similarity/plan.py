"""The buffers and launches of a similarity loss, worked out once for each input signature."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from fastowl_kernels.triton_backend import runtime
from fastowl_kernels.triton_backend.runtime import BoundKernel
from fastowl_kernels.triton_backend.similarity import gradients, layout, statistics, tuning
from fastowl_kernels.triton_backend.similarity.normalization import stack_normalized_rows
from fastowl_kernels.triton_backend.similarity.tuning import Path, Tile

_REGISTERS_PER_MULTIPROCESSOR = 2**16
_FINISH_ROWS = 128
_SMALL_FINISH_ROWS = 256
_STREAMED_ELEMENTS = 2048
_MIN_TILES_PER_SPLIT = 4


class Operand(NamedTuple):
    """What Triton specializes on for `a` or `b`, and the dtype of its gradient if it needs one."""

    shape: tuple[int, ...]
    stride: int
    dtype: torch.dtype
    misalignment: int
    grad_dtype: torch.dtype | None


class Signature(NamedTuple):
    """Everything but tensor values and a numeric temperature that the launches depend on."""

    a: Operand
    b: Operand | None
    has_labels: bool
    is_self_similarity: bool
    is_bidirectional: bool
    returns_losses: bool
    average: bool
    has_weights: bool
    has_tensor_temperature: bool
    needs_radial_grad: bool
    exponentials_fit: bool
    dtype: torch.dtype
    precision: str
    device: torch.device


class Buffers(NamedTuple):
    """What the forward pass leaves for the backward pass."""

    normalized: Tensor
    workspace: Tensor
    matrix: Tensor | None


class Plan:
    """Runs one signature's forward and backward passes."""

    def __init__(self, signature: Signature) -> None:
        self.signature, self.hardware = signature, runtime.get_hardware(signature.device)
        self.a_count, self.dim = signature.a.shape
        self.b_count = signature.b.shape[0] if signature.b else 0
        self.needs_grad = bool(signature.a.grad_dtype or (signature.b and signature.b.grad_dtype))
        self.padded_dim = max(64, triton.next_power_of_2(self.dim))
        if self.dim > tuning.MAX_RESIDENT_DIM:
            self.padded_dim = _round_up(self.dim, 128)
        self.path = self._select_path()
        forward_tile, backward_tile = tuning.select_tiles(
            self.path, signature.dtype, self.padded_dim, self.hardware
        )
        alignment = max(*forward_tile[:2], *backward_tile[:2])
        self.b_start = _round_up(self.a_count, alignment)
        self.padded_count = self.b_start + _round_up(self.b_count, alignment)
        self.matrix_shape = (self.b_start, self.padded_count - self.b_start)
        if signature.is_self_similarity:
            self.matrix_shape = (self.padded_count, self.padded_count)
        storage, self.matrix_dtype = self._select_storage()
        self.has_b_anchors = signature.is_self_similarity or signature.is_bidirectional
        self.sizes = {
            "a_count": self.a_count,
            "b_start": self.b_start,
            "b_count": self.b_count,
            "padded_count": self.padded_count,
        }
        self.form = {
            "SELF_SIMILARITY": signature.is_self_similarity,
            "BIDIRECTIONAL": signature.is_bidirectional,
            "STORAGE": storage,
        }
        block_d = min(1024, triton.next_power_of_2(self.padded_dim))
        self.streaming = {
            "DIM": self.dim,
            "PADDED_DIM": self.padded_dim,
            "BLOCK_M": min(16, _STREAMED_ELEMENTS // block_d),
            "BLOCK_D": block_d,
        }
        self._plan_forward(forward_tile)
        if self.needs_grad:
            self._plan_backward(backward_tile)

    def run_forward(
        self, a: Tensor, b: Tensor | None, labels: Tensor | None, temperature: float | Tensor
    ) -> tuple[Tensor, Tensor | None, Buffers]:
        """Return the total, each anchor's loss if unreduced, and the input of `run_backward`."""
        signature = self.signature
        workspace = a.new_empty(self.workspace_size, dtype=torch.float32)
        normalized = a.new_empty((self.padded_count, self.padded_dim), dtype=signature.dtype)
        with runtime.use_device(a):
            # The GPU starts on this while the host allocates the outputs.
            self.normalize(a, b, labels, normalized, workspace)
            total, losses, matrix = workspace.new_empty(()), None, None
            if signature.returns_losses:
                losses = workspace.new_empty(self.a_count + self.b_count * self.has_b_anchors)
            if self.matrix_dtype:
                matrix = a.new_empty(self.matrix_shape, dtype=self.matrix_dtype)
            arguments = workspace, total, losses, *_split_temperature(temperature)
            self.accumulate_statistics(normalized, *arguments, labels, matrix)
            if self.finish_statistics:
                self.finish_statistics(*arguments)
        return total, losses, Buffers(normalized, workspace, matrix)

    def run_backward(
        self,
        buffers: Sequence[Any],
        labels: Tensor | None,
        temperature: float | Tensor,
        grad_output: Tensor,
        weights: Tensor | None,
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """Return the gradients of `a` and `b`, and `ContrastiveOutputs.radial_grad`.

        They are those of the scalar `grad_output` times the reduced loss or, if that is unreduced,
        times the anchors' losses summed with `weights`.
        """
        normalized, workspace, matrix = buffers
        a, b = self.signature.a, self.signature.b
        grad_a = grad_b = radial = None
        if a.grad_dtype:
            grad_a = workspace.new_empty(a.shape, dtype=a.grad_dtype)
        if b and b.grad_dtype:
            grad_b = workspace.new_empty(b.shape, dtype=b.grad_dtype)
        if self.signature.needs_radial_grad:
            radial = workspace.new_empty(self.padded_count)
        if weights is not None:
            a_weights, b_weights = weights[: self.a_count], weights[self.a_count :]
            weights = workspace.new_zeros(self.padded_count)
            weights[: self.a_count] = a_weights
            weights[self.b_start : self.b_start + len(b_weights)] = b_weights
        partials = workspace.new_empty(self.partials_size, dtype=self.partials_dtype)
        arguments = (
            *(normalized, workspace, partials, grad_output, grad_a, grad_b, radial),
            *_split_temperature(temperature),
        )
        with runtime.use_device(workspace):
            self.accumulate_gradients(*arguments, labels, matrix, weights)
            if self.finish_gradients:
                self.finish_gradients(*arguments)
        if radial is None:
            return grad_a, grad_b, None
        radial_a = radial[: self.a_count, None]
        if b and self.signature.is_self_similarity:
            radial_a = radial_a + radial[self.b_start : self.b_start + self.b_count, None]
        return grad_a, grad_b, radial_a

    def _select_path(self) -> Path:
        signature, row_count = self.signature, self.a_count + self.b_count
        entry_count = row_count**2 if signature.is_self_similarity else self.a_count * self.b_count
        is_small = entry_count * self.padded_dim <= tuning.SMALL_PRODUCT_COUNT
        if is_small and row_count <= tuning.SMALL_ROW_COUNT:
            return Path.SMALL
        budget_bytes = self.hardware.memory_bytes * tuning.MATRIX_MEMORY_FRACTION
        if entry_count * signature.dtype.itemsize > budget_bytes:
            return Path.LINEAR_MEMORY
        if signature.exponentials_fit and signature.dtype != torch.float16:
            return Path.EXPONENTIALS
        return Path.COSINES

    def _select_storage(self) -> tuple[int, torch.dtype | None]:
        """Return the kernels' `STORAGE`, and the dtype of the matrix if one is stored."""
        dtype = self.signature.dtype
        if self.path is Path.EXPONENTIALS:
            return layout.STORE_EXPONENTIALS.value, dtype if self.needs_grad else None
        if self.path is Path.LINEAR_MEMORY or not self.needs_grad:
            return layout.STORE_NOTHING.value, None
        # For a cosine, float16 is more precise than bfloat16.
        is_float32 = self.path is Path.SMALL or dtype == torch.float32
        return layout.STORE_COSINES.value, torch.float32 if is_float32 else torch.float16

    def _count_splits(self, tile: Tile, tile_count: int, column_count: int) -> int:
        """Split the columns so that `tile_count` tiles in all occupy every multiprocessor."""
        program_count = self.hardware.multiprocessor_count * tile.occupancy
        min_tiles = 1 if self.path is Path.SMALL else _MIN_TILES_PER_SPLIT
        tiles_per_program = max(min_tiles, tile_count / program_count)
        return max(1, int(column_count // tile.columns / tiles_per_program))

    def _plan_forward(self, tile: Tile) -> None:
        signature, (row_count, column_count) = self.signature, self.matrix_shape
        has_column_sums = signature.is_bidirectional and self.path is Path.EXPONENTIALS
        side_count = 2 if signature.is_bidirectional and not has_column_sums else 1
        row_block_count = row_count // tile.rows
        tile_count = side_count * row_block_count * (column_count // tile.columns)
        split_count = self._count_splits(tile, tile_count, column_count)
        field_count = layout.PARTIALS.value + layout.PARTIAL_FIELD_COUNT.value * split_count
        self.workspace_size = self.padded_count * (field_count + has_column_sums * row_block_count)
        self.normalize = BoundKernel(
            stack_normalized_rows,
            (self.padded_count // self.streaming["BLOCK_M"],),
            a_stride=signature.a.stride,
            b_stride=signature.b.stride if signature.b else 0,
            **self.sizes,
            **self.streaming,
            debug=True,  # Enables the assertion on the labels.
            sanitize_overflow=False,
        )
        shared: dict[str, Any] = {
            **self.sizes,
            **self.form,
            "average": int(signature.average),
        }
        self.accumulate_statistics = BoundKernel(
            statistics.accumulate_statistics,
            (row_block_count, split_count, side_count),
            **shared,
            **self._get_tile_constants(tile),
            RESIDENT=self.padded_dim <= tuning.MAX_RESIDENT_DIM and signature.dtype.itemsize == 2,
            FINISH_BLOCK=_SMALL_FINISH_ROWS if self.path is Path.SMALL else 0,
        )
        self.finish_statistics = None
        if self.path is not Path.SMALL:
            anchor_end = self.padded_count if self.has_b_anchors else self.b_start
            self.finish_statistics = BoundKernel(
                statistics.finish_statistics,
                (triton.cdiv(anchor_end, _FINISH_ROWS),),
                **shared,
                split_count=split_count,
                row_block_count=row_block_count,
                BLOCK_M=_FINISH_ROWS,
            )

    def _plan_backward(self, tile: Tile) -> None:
        signature = self.signature
        block_d = math.gcd(self.padded_dim, tile.max_dim)
        a_rows, b_rows = self.b_start, self.padded_count - self.b_start
        a_columns, b_columns = (
            (self.padded_count,) * 2 if signature.is_self_similarity else (b_rows, a_rows)
        )
        a_rows *= bool(signature.a.grad_dtype)
        b_rows *= bool(signature.b and signature.b.grad_dtype)
        dim_block_count = self.padded_dim // block_d
        entry_count = dim_block_count * (a_rows * a_columns + b_rows * b_columns)
        tile_count = entry_count // (tile.rows * tile.columns)
        a_split_count = a_rows and self._count_splits(tile, tile_count, a_columns)
        b_split_count = b_rows and self._count_splits(tile, tile_count, b_columns)
        partial_row_count = a_split_count * a_rows + b_split_count * b_rows
        self.partials_size = partial_row_count * self.padded_dim
        # A sum over many rows could overflow float16.
        is_float16 = signature.dtype == torch.float16
        self.partials_dtype = torch.float32 if is_float16 else signature.dtype
        shared = {**self.sizes, "a_split_count": a_split_count, "b_split_count": b_split_count}
        self.accumulate_gradients = BoundKernel(
            gradients.accumulate_gradients,
            (partial_row_count // tile.rows * dim_block_count,),
            **shared,
            **self.form,
            **self._get_tile_constants(tile),
            DIM=self.dim,
            BLOCK_D=block_d,
            FINISH_BLOCK_D=block_d if self.path is Path.SMALL else 0,
        )
        self.finish_gradients = None
        if self.path is not Path.SMALL:
            grid = ((a_rows + b_rows) // self.streaming["BLOCK_M"],)
            self.finish_gradients = BoundKernel(
                gradients.finish_gradients, grid, **shared, **self.streaming
            )

    def _get_tile_constants(self, tile: Tile) -> dict[str, Any]:
        return {
            "PADDED_DIM": self.padded_dim,
            "PRECISION": self.signature.precision,
            "BLOCK_M": tile.rows,
            "BLOCK_N": tile.columns,
            "num_warps": tile.warps,
            "num_stages": tile.stages,
            # Without a limit, the assembler spills a few registers to reach a round number.
            "maxnreg": min(255, _REGISTERS_PER_MULTIPROCESSOR // (32 * tile.warps)),
        }


@lru_cache(maxsize=256)
def get_plan(a: tuple[Any, ...], b: tuple[Any, ...] | None, *other_fields: Any) -> Plan:
    """Return the plan for the fields of a `Signature`. Plain tuples are faster to build."""
    return Plan(Signature(Operand(*a), Operand(*b) if b else None, *other_fields))


def _round_up(value: int, multiple: int) -> int:
    block_count: int = triton.cdiv(value, multiple)
    return block_count * multiple


def _split_temperature(temperature: float | Tensor) -> tuple[float, Tensor | None]:
    return (temperature, None) if isinstance(temperature, float) else (1.0, temperature)
