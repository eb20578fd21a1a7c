"""The cosine matrix of two sets of rows in chunks, for losses that are a sum over its rows.

A row kernel overwrites each chunk with its gradient, which two matmuls then consume. So one buffer
is reused, memory stays linear, and no cosine is computed twice.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from fastowl.ops import backend
from fastowl_kernels import matmul, torch_backend
from fastowl_kernels.buffers import allocate_tensor
from fastowl_kernels.common import (
    get_accumulation_dtype,
    get_gradient_dtype,
    select_rows,
    split_range,
)
from fastowl_kernels.torch_backend.normalize import split_rows

# A chunk has at most the larger of these two element counts.
_MAX_CHUNK_ELEMENTS = 2**26
_MAX_CHUNK_INPUT_RATIO = 4
# On the CPU it fits in the cache, unless it would have too few rows for a fast matmul.
_CPU_CHUNK_ELEMENTS = 2**22
_CPU_MIN_CHUNK_ROWS = 256
# Rows of a multiple of this length share CPU cache sets, which slows a matmul, so they are padded.
_ALIASING_COLUMNS = 1024
_PADDING_COLUMNS = 32
# A sum over more rows could overflow float16.
_MAX_CHUNK_ROWS = 2**15


class ChunkedCosines:
    """Iterates over the cosines of `a` (M, D) and `b` (N, D), and accumulates their gradients.

    Args:
        a: Unnormalized rows.
        b: Unnormalized rows.
        dtype: The dtype of the matmul operands, and of the cosines.
        needs_grad_a: Whether to compute the gradients of `a` and of the temperature.
        needs_grad_b: Whether to compute the gradient of `b`.

    Attributes:
        a: The normalized rows of `a`.
        grad_a: Their gradient after the iteration, times the temperature, if it is needed.
    """

    def __init__(
        self, a: Tensor, b: Tensor, dtype: torch.dtype, needs_grad_a: bool, needs_grad_b: bool
    ) -> None:
        self.kernels = backend.select_backend(a.device, dtype)
        self.input_dtypes = a.dtype, b.dtype
        self.needs_grad_a, self.needs_grad_b = needs_grad_a, needs_grad_b
        self.a, self.a_norms = self.kernels.l2_normalize_forward(a, dtype)
        self.b, self.b_norms = self.kernels.l2_normalize_forward(b, dtype)
        self.grad_a: Tensor | None = None
        self.grad_b: Tensor | None = None

    def iterate_blocks(self, chunk_size: int | None = None) -> Iterator[tuple[slice, Tensor]]:
        """Yield row slices with their cosines, which the caller overwrites with the gradient."""
        a, b = self.a, self.b
        chunks = split_range(a.shape[0], chunk_size or self.get_chunk_size())
        buffer = self._allocate_buffer(chunks[0].stop)
        if self.needs_grad_a:
            self.grad_a = allocate_tensor(a.shape, a.dtype, a.device)
        for chunk in chunks:
            rows = select_rows(a, chunk)
            cosines = matmul(rows, b.T, out=select_rows(buffer, slice(0, rows.shape[0])))
            for block in split_rows(cosines):
                row_slice = slice(chunk.start + block.start, chunk.start + block.stop)
                yield row_slice, select_rows(cosines, block)
            if self.grad_a is not None:
                matmul(cosines, b, out=select_rows(self.grad_a, chunk))
            if self.needs_grad_b:
                term = matmul(cosines.T, rows)
                if self.grad_b is not None:
                    self.grad_b += term
                else:
                    is_only_term = len(chunks) == 1
                    self.grad_b = term if is_only_term else term.to(get_accumulation_dtype(a.dtype))

    def _allocate_buffer(self, row_count: int) -> Tensor:
        b, column_count = self.b, self.b.shape[0]
        if not (b.is_cpu and self.kernels is torch_backend) or column_count % _ALIASING_COLUMNS:
            return allocate_tensor((row_count, column_count), b.dtype, b.device)
        padded = allocate_tensor((row_count, column_count + _PADDING_COLUMNS), b.dtype, b.device)
        return padded[:, :column_count]

    def get_chunk_size(self) -> int:
        """Return the maximum row count of a chunk."""
        column_count = self.b.shape[0]
        input_limit = _MAX_CHUNK_INPUT_RATIO * (self.a.numel() + self.b.numel())
        row_count = min(_MAX_CHUNK_ROWS, max(_MAX_CHUNK_ELEMENTS, input_limit) // column_count)
        if self.a.is_cpu:
            return min(row_count, max(_CPU_MIN_CHUNK_ROWS, _CPU_CHUNK_ELEMENTS // column_count))
        return row_count

    def compute_gradients(
        self, scale: Tensor, temperature: Tensor | None
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """Return the gradients of `a`, `b` and `temperature`, if given, after the iteration.

        `scale` is the loss's factor divided by the temperature.
        """
        grad_a = grad_b = grad_temperature = None
        a_dtype, b_dtype = map(get_gradient_dtype, self.input_dtypes)
        backpropagate = self.kernels.l2_normalize_backward
        if self.grad_a is not None:
            grad_a, radial_grad = backpropagate(self.a, self.a_norms, self.grad_a, scale, a_dtype)
            if temperature is not None:
                # Dividing the temperature by c equals multiplying every normalized row by c.
                grad_temperature = -radial_grad.sum() / temperature
        if self.grad_b is not None:
            grad_b, _ = backpropagate(self.b, self.b_norms, self.grad_b, scale, b_dtype)
        return grad_a, grad_b, grad_temperature
