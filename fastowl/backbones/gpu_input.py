"""The input pipeline of a CUDA backbone: threads decode, and one kernel renders the views."""

import math
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from fastowl.data.images import decode_to_tensor, preload_pixels
from fastowl.data.transforms import ImageTransform, View, ViewGeometry
from fastowl.utils.threads import MAX_THREADS, prefetch_map
from fastowl_kernels.inference import ResizeWindow, resize_images

# The GPU benchmark times both settings.
DECODES_LARGE_JPEG_ON_GPU = True
_DECODING_STREAM_COUNT = 8
_KERNEL_FILTERS = (Image.Resampling.BICUBIC, Image.Resampling.BILINEAR)
_MAX_SOURCES_PER_TASK = 16
# A larger image is resized by its thread, which bounds the pinned memory of pending tasks.
_MAX_UPLOADED_PIXELS = 2**21
_MAX_PENDING_BATCHES = 2


type _IndexedViews = list[tuple[int, View]]
"""The views of one image, each with its index in the batch."""


def render_batches(
    views: Sequence[View], transform: ImageTransform, device: torch.device, batch_size: int
) -> Iterator[Tensor]:
    """Yield the pixels of consecutive batches of `views`, (B, size, size, 3) uint8 on `device`.

    An image with several views in a batch is read and decoded once. Uploads and resizes run on a
    separate stream, so that they overlap with the caller's work on the previous batch.
    """
    stream, batches = (
        _get_stream(device, 0),
        decode_and_resize(views, transform, device, batch_size),
    )
    pending_events: deque[torch.cuda.Event] = deque()
    while True:
        with torch.cuda.stream(stream):
            batch = next(batches, None)
        if batch is None:
            return
        caller_stream = torch.cuda.current_stream(device)
        caller_stream.wait_stream(stream)
        batch.record_stream(caller_stream)
        yield batch
        # Without this, decoded batches would accumulate whenever the GPU is the slower side.
        pending_events.append(torch.cuda.Event(blocking=True))
        pending_events[-1].record(caller_stream)
        if len(pending_events) > _MAX_PENDING_BATCHES:
            pending_events.popleft().synchronize()


def decode_and_resize(
    views: Sequence[View], transform: ImageTransform, device: torch.device, batch_size: int
) -> Iterator[Tensor]:
    """Do the work of `render_batches` on the current stream."""
    tasks = prefetch_map(
        lambda task: _decode_task(task, transform, device),
        _create_tasks(views, batch_size),
        2 * MAX_THREADS,
    )
    for start in range(0, len(views), batch_size):
        view_count = min(batch_size, len(views) - start)
        shape = view_count, transform.size, transform.size, 3
        batch, rendered_count = torch.empty(shape, dtype=torch.uint8, device=device), 0
        while rendered_count < view_count:
            pixels, windows = next(tasks)
            pixels = pixels.to(device, non_blocking=True)
            _run_resize_kernel(pixels, windows, batch, transform)
            rendered_count += len(windows)
        yield batch


@cache
def _get_stream(device: torch.device, index: int) -> torch.cuda.Stream:
    """Return the same stream for all calls with `index`, as PyTorch caches memory by stream."""
    return torch.cuda.Stream(device)


def _get_decoding_stream(device: torch.device) -> torch.cuda.Stream | None:
    index = 1 + threading.get_native_id() % _DECODING_STREAM_COUNT
    return _get_stream(device, index) if device.type == "cuda" else None


def _create_tasks(views: Sequence[View], batch_size: int) -> Iterator[Sequence[_IndexedViews]]:
    """Group each batch's views by image, and divide the images among the threads."""
    for batch in batched(views, batch_size):
        views_by_source: dict[Path | int, _IndexedViews] = {}
        for index, view in enumerate(batch):
            key = view.source if isinstance(view.source, Path) else id(preload_pixels(view.source))
            views_by_source.setdefault(key, []).append((index, view))
        task_size = min(_MAX_SOURCES_PER_TASK, math.ceil(len(views_by_source) / MAX_THREADS))
        yield from batched(views_by_source.values(), task_size)


def _decode_task(
    task: Sequence[_IndexedViews], transform: ImageTransform, device: torch.device
) -> tuple[Tensor, list[ResizeWindow]]:
    """Decode images into one flat host buffer, and locate each view in it."""
    arrays: list[NDArray[np.uint8]] = []
    windows, byte_count, size = [], 0, transform.size
    identity = ViewGeometry((0, 0, size, size), (size, size), (0, 0))
    has_kernel = transform.resample in _KERNEL_FILTERS
    gpu = device if has_kernel and DECODES_LARGE_JPEG_ON_GPU else None
    with torch.cuda.stream(_get_decoding_stream(device)):
        for indexed_views in task:
            indices, views = zip(*indexed_views, strict=True)
            image = decode_to_tensor(views[0].source, transform.get_decode_side(views[0]), gpu)
            height, width, _ = image.shape
            geometries = [
                transform.compute_geometry((width, height), view.seed, view.random_resized_crop)
                for view in views
            ]
            if has_kernel and image.is_cpu and height * width <= _MAX_UPLOADED_PIXELS:
                for index, geometry in zip(indices, geometries, strict=True):
                    windows.append(_create_window(index, byte_count, (width, height), geometry))
                arrays.append(image.numpy())
                byte_count += arrays[-1].size
                continue
            for index, array in zip(
                indices, _render_to_host(image, geometries, transform), strict=True
            ):
                windows.append(_create_window(index, byte_count, (size, size), identity))
                arrays.append(array)
                byte_count += array.size
        pixels = torch.empty(byte_count, dtype=torch.uint8, pin_memory=device.type == "cuda")
    np.concatenate(arrays, axis=None, out=pixels.numpy())
    return pixels, windows


def _render_to_host(
    image: Tensor, geometries: list[ViewGeometry], transform: ImageTransform
) -> list[NDArray[np.uint8]]:
    """Render views of a large image where it was decoded, so that it can be freed at once."""
    if image.is_cpu:
        pillow_image = Image.fromarray(image.numpy())
        return [transform.render_geometry(pillow_image, geometry) for geometry in geometries]
    return list(resize_image(image, geometries, transform).cpu().numpy())


def resize_image(
    image: Tensor, geometries: list[ViewGeometry], transform: ImageTransform
) -> Tensor:
    """Render views of one (H, W, 3) uint8 image with the kernel, as (B, size, size, 3)."""
    height, width, _ = image.shape
    windows = [
        _create_window(index, 0, (width, height), geometry)
        for index, geometry in enumerate(geometries)
    ]
    output = image.new_empty(len(windows), transform.size, transform.size, 3)
    _run_resize_kernel(image.contiguous().flatten(), windows, output, transform)
    return output


def _run_resize_kernel(
    pixels: Tensor, windows: list[ResizeWindow], output: Tensor, transform: ImageTransform
) -> None:
    is_cubic = transform.resample == Image.Resampling.BICUBIC
    resize_images(pixels, windows, output, is_cubic, transform.padding_color)


def _create_window(
    index: int, byte_offset: int, image_size: tuple[int, int], geometry: ViewGeometry
) -> ResizeWindow:
    box, resized_size, crop_offset, flip = geometry
    return ResizeWindow(index, byte_offset, *image_size, *box, *resized_size, *crop_offset, flip)
