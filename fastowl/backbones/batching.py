"""Batched inference over views, with decoding in parallel."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import batched, pairwise
from typing import Any

import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from fastowl.backbones.gpu_input import render_batches
from fastowl.data.transforms import ImageTransform, View
from fastowl.utils.tensors import copy_to_device
from fastowl.utils.threads import MAX_THREADS, prefetch_map
from fastowl_kernels import has_triton
from fastowl_kernels.hardware import limit_mkl_threads

# Enough tokens to amortize reading the weights, and few enough to stay in one core's cache.
_CPU_TOKENS_PER_BATCH = 1100
_CPU_CHUNK_SIZE = 64
ACCELERATOR_BATCH_SIZE = 256

type BatchFunction = Callable[[Tensor], Tensor]
"""Maps (B, H, W, 3) uint8 pixels to a tensor with one row per image."""


def run_batches(
    batch_function: BatchFunction,
    views: Sequence[View],
    transform: ImageTransform,
    tokens_per_image: int,
    device: torch.device,
) -> Iterator[Tensor]:
    """Render `views` with `transform`, and apply `batch_function` to them on `device`.

    Args:
        batch_function: The model to run.
        views: The views, in output order.
        transform: The resize and crop of each view.
        tokens_per_image: The model's sequence length, which sets the batch size on the CPU.
        device: The device of the pixels that `batch_function` receives.

    Returns:
        The outputs, in chunks. Chunk sizes depend only on the device type, so the processes of a
        group can gather them.
    """
    if device.type == "cpu":
        max_batch_size = max(1, _CPU_TOKENS_PER_BATCH // tokens_per_image)
        return _run_cpu_workers(batch_function, views, transform, max_batch_size)
    if has_triton(device):
        return map(batch_function, render_batches(views, transform, device, ACCELERATOR_BATCH_SIZE))
    return (
        batch_function(copy_to_device(pixels, device))
        for pixels in _load_with_threads(views, transform)
    )


def _run_cpu_workers(
    batch_function: BatchFunction,
    views: Sequence[View],
    transform: ImageTransform,
    max_batch_size: int,
) -> Iterator[Tensor]:
    """Decode and run separate batches on each core, which avoids a barrier in every layer.

    The workers are idle while the caller processes a chunk, so that it can use every core.
    """
    core_count = torch.get_num_threads()
    worker_count = max(1, min(core_count, MAX_THREADS, len(views)))

    def run_batch(batch: Sequence[View]) -> Tensor:
        with torch.no_grad():
            return batch_function(transform.transform_batch(batch))

    with ThreadPoolExecutor(
        worker_count, initializer=_limit_openmp_threads, initargs=(core_count // worker_count,)
    ) as pool:
        map_batches = pool.map if worker_count > 1 else map
        for chunk in batched(views, _CPU_CHUNK_SIZE):
            # Every worker gets the same number of batches, so that all finish together.
            batches_per_worker = math.ceil(len(chunk) / (worker_count * max_batch_size))
            batch_count = min(len(chunk), worker_count * batches_per_worker)
            bounds = (len(chunk) * index // batch_count for index in range(batch_count + 1))
            batches = (chunk[start:stop] for start, stop in pairwise(bounds))
            yield torch.cat(list(map_batches(run_batch, batches)))


def _limit_openmp_threads(thread_count: int) -> None:
    """Limit the calling thread only; `torch.set_num_threads` would affect the whole process."""
    torch.get_num_threads()  # PyTorch initializes a thread on its first call, resetting the limit.
    _get_openmp_controller().limit(limits=thread_count)
    limit_mkl_threads(thread_count)


@cache
def _get_openmp_controller() -> Any:
    return ThreadpoolController().select(prefix=["libgomp", "libiomp", "libomp"])


def _load_with_threads(views: Sequence[View], transform: ImageTransform) -> Iterator[Tensor]:
    """Submit one task per image, so that all threads share even a single batch."""
    images = prefetch_map(
        lambda view: transform.transform_batch([view]), views, 2 * ACCELERATOR_BATCH_SIZE
    )
    return map(torch.cat, batched(images, ACCELERATOR_BATCH_SIZE))
