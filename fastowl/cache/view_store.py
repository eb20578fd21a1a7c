"""Computes the activations of each training view once, and stores them within a budget."""

import shutil
import tempfile
import warnings
import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fastowl.cache import tensor_file
from fastowl.cache.hashing import HashedSources, hash_sources
from fastowl.cache.tensor_file import PersistentTensorStore
from fastowl.cache.views import ActivationExtractor, CachedViews, OnlineViews, ViewSource
from fastowl.data.images import ImageSource
from fastowl.data.transforms import View
from fastowl.utils.distributed import all_reduce_max
from fastowl.utils.files import GIB, get_cache_directory
from fastowl.utils.progress import show_progress_bar
from fastowl.utils.tensors import concatenate_batches
from fastowl.utils.typing import PathLike

_DEFAULT_CPU_MEMORY_BYTES = 2 * GIB
_RESERVED_DISK_BYTES = 2 * GIB


@dataclass(frozen=True)
class ViewStore:
    """Storage for the frozen blocks' output for each view of an image, during training.

    Views are on the backbone's device if they fit in `memory`. Otherwise they are in an unnamed
    temporary file, which the operating system deletes even after a crash. If they fit in neither
    budget, fewer views per image are stored.

    Args:
        memory: The memory budget in bytes. Defaults to 2 GiB, or to half of a GPU's free memory.
        disk: The disk budget in bytes. The last 2 GiB of a disk are never used.
        folder: The directory of the file. Defaults to the user's cache directory.
        keep: Always store views in `folder`, and leave them there for later sessions and other
            learners. They are keyed by image content and backbone.
    """

    memory: int | None = None
    disk: int = 40 * GIB
    folder: PathLike | None = None
    keep: bool = False

    def open_views(
        self,
        extractor: ActivationExtractor,
        sources: Sequence[ImageSource],
        view_count: int,
        progress: bool | None,
    ) -> CachedViews:
        """Compute and store the activations of several views of each image.

        Args:
            extractor: Computes the activations.
            sources: The images.
            view_count: The number of views per image. A smaller number is used, with a
                `UserWarning`, if they exceed the budget.
            progress: Whether to show a progress bar. With None, only a terminal gets one.

        Returns:
            The stored views. View 0 of each image is its center crop.

        Raises:
            ValueError: If one view per image exceeds the budget.
            UnreadableImageError: If an image cannot be decoded.
        """
        backbone, sources = extractor.backbone, hash_sources(sources)
        row_bytes = tensor_file.get_row_bytes(extractor.shape)
        persistent_store = self._open_persistent_store(extractor)
        row_by_key: dict[bytes, int] = {}
        if persistent_store:
            persistent_store.discard_corrupt_rows(_iterate_keys(sources, view_count))
            row_by_key = persistent_store.read_index()

        def get_required_bytes(views_per_image: int) -> int:
            return row_bytes * _count_missing(sources, views_per_image, row_by_key)

        center_crops = _find_missing_views(extractor, sources, 1, row_by_key)
        backbone.execution_context.validate_images(view.source for view in center_crops.values())
        budget_bytes = memory_bytes = 0 if self.keep else self._get_memory_budget(backbone.device)
        if get_required_bytes(view_count) > memory_bytes:
            budget_bytes = max(memory_bytes, self._get_disk_budget(len(row_by_key) * row_bytes))
        budget_bytes = -all_reduce_max(backbone.group, [-budget_bytes], backbone.device)[0]
        view_count = _fit_view_count_to_budget(view_count, get_required_bytes, budget_bytes)

        missing = _find_missing_views(extractor, sources, view_count, row_by_key)
        # Processes may find different persistent views, so they cannot share that computation.
        batches = _compute_activations(extractor, missing, progress, local_only=self.keep)
        if persistent_store:
            for keys, batch in batches:
                persistent_store.put_rows(keys, batch)
            row_by_key, activations = persistent_store.read_index(), persistent_store.map_tensor()
        else:
            row_by_key = {key: row for row, key in enumerate(missing)}
            tensors = (batch for _, batch in batches)
            if len(missing) * row_bytes <= memory_bytes:
                activations = concatenate_batches(tensors, len(missing))
            else:
                activations = self._write_temporary_file(tensors, len(missing), extractor.shape)
        row_indices = torch.tensor([row_by_key[key] for key in _iterate_keys(sources, view_count)])
        return CachedViews(
            extractor, sources, progress, activations, row_indices.view(len(sources), view_count)
        )

    def open_center_crops(
        self, extractor: ActivationExtractor, sources: Sequence[ImageSource]
    ) -> ViewSource:
        """Return views for one pass over the center crops, which are stored only with `keep`."""
        if self.keep:
            return self.open_views(extractor, sources, 1, progress=False)
        return OnlineViews(extractor, sources, progress=False)

    def count_missing_views(
        self, extractor: ActivationExtractor, sources: Sequence[ImageSource], view_count: int
    ) -> int:
        """Return how many views `open_views` would compute, without verifying the stored ones."""
        persistent_store = self._open_persistent_store(extractor)
        row_by_key = persistent_store.read_index() if persistent_store else {}
        return _count_missing(hash_sources(sources), view_count, row_by_key)

    def has_capacity(self, extractor: ActivationExtractor, image_count: int) -> bool:
        """Return whether one view of `image_count` images fits in the budget of every process."""
        backbone = extractor.backbone
        budget_bytes = max(self._get_memory_budget(backbone.device), self._get_disk_budget(0))
        exceeds_budget = image_count * tensor_file.get_row_bytes(extractor.shape) > budget_bytes
        return not all_reduce_max(backbone.group, [exceeds_budget], backbone.device)[0]

    def _write_temporary_file(
        self, batches: Iterable[Tensor], row_count: int, row_shape: tuple[int, int]
    ) -> Tensor:
        with tempfile.TemporaryFile(dir=get_cache_directory(self.folder)) as file:
            for batch in batches:
                tensor_file.write_rows(file, batch)
            return tensor_file.map_rows(file, row_count, row_shape)

    def _open_persistent_store(
        self, extractor: ActivationExtractor
    ) -> PersistentTensorStore | None:
        if not self.keep:
            return None
        path_stem = get_cache_directory(self.folder) / extractor.fingerprint
        return PersistentTensorStore(path_stem, extractor.shape)

    def _get_memory_budget(self, device: torch.device) -> int:
        if self.memory is not None:
            return self.memory
        if device.type == "cuda":
            return torch.cuda.mem_get_info(device)[0] // 2
        return _DEFAULT_CPU_MEMORY_BYTES

    def _get_disk_budget(self, used_bytes: int) -> int:
        free_bytes = shutil.disk_usage(get_cache_directory(self.folder)).free
        return max(0, min(self.disk - used_bytes, free_bytes - _RESERVED_DISK_BYTES))


def _build_key(image_hash: bytes, view_index: int) -> bytes:
    return image_hash + view_index.to_bytes(tensor_file.KEY_BYTES - len(image_hash))


def _iterate_keys(sources: HashedSources, view_count: int) -> Iterator[bytes]:
    return (_build_key(x, view_index) for x in sources.hashes for view_index in range(view_count))


def _count_missing(sources: HashedSources, view_count: int, stored_keys: Container[bytes]) -> int:
    return len({key for key in _iterate_keys(sources, view_count) if key not in stored_keys})


def _find_missing_views(
    extractor: ActivationExtractor,
    sources: HashedSources,
    view_count: int,
    stored_keys: Container[bytes],
) -> dict[bytes, View]:
    """Seed each random crop by its key, so that it is the same in any store and any order."""
    return {
        key: View(source, zlib.crc32(key) if view_index else None, extractor.random_resized_crop)
        for source, image_hash in zip(sources, sources.hashes, strict=True)
        for view_index in range(view_count)
        if (key := _build_key(image_hash, view_index)) not in stored_keys
    }


def _fit_view_count_to_budget(
    requested_count: int, get_required_bytes: Callable[[int], int], budget_bytes: int
) -> int:
    """Return the largest view count up to `requested_count` that fits in `budget_bytes`."""
    for view_count in range(requested_count, 0, -1):
        if get_required_bytes(view_count) <= budget_bytes:
            if view_count < requested_count:
                warnings.warn(
                    f"the ViewStore budget of {budget_bytes / GIB:.3g} GiB holds only {view_count} "
                    f"of the {requested_count} requested views per image",
                    stacklevel=2,
                )
            return view_count
    raise ValueError(
        f"storing 1 view per image requires {get_required_bytes(1) / GIB:.3g} GiB, but the "
        f"ViewStore budget is {budget_bytes / GIB:.3g} GiB; free disk space, increase `memory` or "
        "`disk`, or set views='fresh', which stores nothing and is much slower"
    )


def _compute_activations(
    extractor: ActivationExtractor,
    view_by_key: dict[bytes, View],
    progress: bool | None,
    *,
    local_only: bool,
) -> Iterator[tuple[list[bytes], Tensor]]:
    """Yield batches of keys and their activations."""
    keys, views, offset = list(view_by_key), list(view_by_key.values()), 0
    with show_progress_bar("Embedding views", len(keys), progress) as advance_progress:
        for batch in extractor.backbone.run(extractor.extract, views, local_only=local_only):
            yield keys[offset : offset + len(batch)], batch.to(tensor_file.DTYPE)
            offset += len(batch)
            advance_progress(len(batch))
