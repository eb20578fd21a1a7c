"""Types, dtype rules and helpers that both backends share."""

import math
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

NORM_EPSILON = 1e-12  # The default `eps` of torch.nn.functional.normalize.
LOG2_E = math.log2(math.e)
# From here up, exp(cosine / temperature) is within 2^±97, so sums and reciprocals fit in float32.
MIN_UNSHIFTED_TEMPERATURE = 0.015
# ArcFace's derivative is infinite at an angle of 0. This bound is an angle of 0.11 degrees.
MIN_SQUARED_SINE = 2.0**-18


class Margins(NamedTuple):
    """The target class's cosine becomes cos(angle + `angular`) - `cosine`."""

    cosine: float = 0.0
    angular: float = 0.0

    def get_angular_terms(self) -> tuple[float, float, float]:
        """Return the cosine and sine of `angular`, and the cosine margin that applies past pi."""
        return math.cos(self.angular), math.sin(self.angular), self.angular * math.sin(self.angular)


class ContrastiveMode(Enum):
    """Which rows are anchors, and which rows each anchor is scored against."""

    ONE_WAY = "one_way"
    """The rows of `a` against the rows of `b`."""
    BIDIRECTIONAL = "bidirectional"
    """The rows of `a` against the rows of `b`, and the rows of `b` against the rows of `a`."""
    SELF_SIMILARITY = "self_similarity"
    """Each row of `a` and `b` against all other rows of both."""


class ContrastiveInputs(NamedTuple):
    """A softmax cross-entropy over cosine similarities, the form of every contrastive loss.

    Attributes:
        a: Unnormalized anchors, (M, D).
        b: Unnormalized candidates, (N, D). If `None`, `mode` is `SELF_SIMILARITY` and rows of `a`
            with equal labels are positives.
        labels: The index in `b` of each anchor's positive, or without `b` its class, (M,). A
            negative label excludes the row. If `None`, rows i of `a` and `b` are positives.
        temperature: A scalar in the accumulation dtype.
        dtype: The dtype of the matmul operands.
        mode: The set of anchors and their candidates.
        exponentials_fit: Whether the temperature is known, without reading it from the device, to
            be at least `MIN_UNSHIFTED_TEMPERATURE`.
    """

    a: Tensor
    b: Tensor | None
    labels: Tensor | None
    temperature: Tensor
    dtype: torch.dtype
    mode: ContrastiveMode
    exponentials_fit: bool = False

    @property
    def is_bidirectional(self) -> bool:
        return self.mode is ContrastiveMode.BIDIRECTIONAL

    @property
    def is_self_similarity(self) -> bool:
        return self.mode is ContrastiveMode.SELF_SIMILARITY

    @property
    def anchor_count(self) -> int:
        b_has_anchors = self.b is not None and self.mode is not ContrastiveMode.ONE_WAY
        return self.a.shape[0] * (2 if b_has_anchors else 1)


class GradientRequest(NamedTuple):
    """The gradients to compute with a contrastive loss.

    Attributes:
        needs_grad_a: Whether to compute `grad_a` and `radial_grad`.
        needs_grad_b: Whether to compute `grad_b`.
        weights: The gradient of each anchor's loss, (anchor_count,). `None` means ones.
        average: Whether to divide the total and the gradients by the number of valid anchors.
    """

    needs_grad_a: bool
    needs_grad_b: bool
    weights: Tensor | None
    average: bool


class ContrastiveOutputs(NamedTuple):
    """A contrastive loss and its gradients. Gradients that were not requested may be `None`.

    Attributes:
        losses: Each anchor's loss, or 0 if it has no positive, (anchor_count,).
        total: The sum or mean of `losses`.
        grad_a: (M, D).
        grad_b: (N, D).
        radial_grad: The component of each normalized row's gradient along that row, for the rows of
            `a`, and of `b` in a self-similarity. Only its sum is defined, from which the
            temperature's gradient is derived.
    """

    losses: Tensor
    total: Tensor
    grad_a: Tensor | None
    grad_b: Tensor | None
    radial_grad: Tensor | None


def get_accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which values of `dtype` are summed."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def get_gradient_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of a gradient stored before loss scaling, where float16 would underflow."""
    return torch.float32 if dtype == torch.float16 else dtype


def convert_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `x.to(dtype)`. Even as a no-op, that call is measurable on a small batch."""
    return x if x.dtype is dtype else x.to(dtype)


def is_in_safe_range(exp_sums: Tensor, limit: float) -> bool:
    """Return whether all sums of unshifted exponentials lie in (1 / `limit`, `limit`)."""
    minimum, maximum = exp_sums.aminmax()
    return 1 / limit < float(minimum) <= float(maximum) < limit


def split_range(length: int, max_size: int) -> list[slice]:
    """Split `range(length)` into the fewest slices of nearly equal size.

    Args:
        length: The number of indices.
        max_size: The maximum slice size; values below 1 count as 1. If it is a multiple of 32,
            every slice starts at a multiple of 32.

    Returns:
        Consecutive non-empty slices that cover the range.
    """
    if 0 < length <= max_size:
        return [slice(0, length)]
    slice_count = max(1, -(-length // max(1, max_size)))
    step = -(-length // slice_count)
    if slice_count > 1 and max_size % 32 == 0:
        step += -step % 32
    return [slice(start, min(start + step, length)) for start in range(0, length, step or 1)]


def select_rows[T: (Tensor, Tensor | None)](x: T, row_slice: slice) -> T:
    """Return `x[row_slice]`, without a dispatch if that is all of `x`."""
    return x if x is None or row_slice.stop - row_slice.start == x.shape[0] else x[row_slice]
