"""Sources of training views: cached activations, or new crops at every step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fastowl.backbones.backbone import Backbone
from fastowl.backbones.batching import ACCELERATOR_BATCH_SIZE, BatchFunction
from fastowl.data.images import ImageSource
from fastowl.data.transforms import View
from fastowl.utils.tensors import concatenate_batches, copy_to_device

_CPU_BATCH_SIZE = 64


@dataclass(frozen=True)
class ActivationExtractor:
    """The activations that a learner takes from each pass through the frozen blocks.

    Attributes:
        backbone: Renders the views and runs `extract`.
        name: Identifies `extract` in cache keys.
        shape: (T, D), the shape of one view's activations.
        extract: Maps (B, H, W, 3) uint8 pixels to (B, T, D) activations.
        random_resized_crop: Whether the area and aspect ratio of random crops vary.
    """

    backbone: Backbone
    name: str
    shape: tuple[int, int]
    extract: BatchFunction
    random_resized_crop: bool = False

    @staticmethod
    def create_for_last_block(backbone: Backbone) -> "ActivationExtractor":
        """Return the extractor of the input of `backbone.encode_activations`."""
        return ActivationExtractor(
            backbone, "trunk", backbone.activation_shape, backbone.compute_activations
        )

    @property
    def fingerprint(self) -> str:
        """A cache key for the backbone and `name`."""
        return f"{self.backbone.execution_context.fingerprint}-{self.name}"


@dataclass
class Batch:
    """B views, with tensors on the backbone's device.

    Attributes:
        sources: All images of the view source.
        sample_indices: (B,), the index in `sources` of each view's image.
        view_indices: (B,), each view's index among all cached views, or None if none are cached.
        read_activations: Computes `activations`.
    """

    sources: Sequence[ImageSource]
    sample_indices: Tensor
    view_indices: Tensor | None
    read_activations: Callable[[], Tensor]

    @cached_property
    def activations(self) -> Tensor:
        """(B, T, D), read on first use, as a step with only memoized encoders needs none."""
        return self.read_activations()


type BatchEncoder = Callable[[Batch], Tensor]


class ViewSource(ABC):
    """Batches of views of N images. A batch is valid until the next one is read.

    Args:
        extractor: Computes the activations.
        sources: The N images.
        progress: Whether to show progress bars. With None, only a terminal gets them.
    """

    def __init__(
        self, extractor: ActivationExtractor, sources: Sequence[ImageSource], progress: bool | None
    ) -> None:
        self.extractor, self.sources, self.progress = extractor, sources, progress
        self.device = extractor.backbone.device

    def __len__(self) -> int:
        return len(self.sources)

    def encode_center_crops(self, encode: BatchEncoder) -> Tensor:
        """Apply `encode` to each image's center crop, without gradients, and return (N, ...)."""
        outputs = map(encode, self.iterate_center_crop_batches())
        return concatenate_batches(outputs, len(self), "Encoding", self.progress)

    @property
    def is_on_device(self) -> bool:
        """Whether `get_batch` accepts a tensor on the device, and runs without the host."""
        return False

    @abstractmethod
    def iterate_center_crop_batches(self) -> Iterator[Batch]:
        """Yield each image's center crop, in order."""

    @abstractmethod
    def sample_views(
        self, sample_indices: Tensor, views_per_image: int, shard: slice, generator: torch.Generator
    ) -> Tensor:
        """Select random views for a training step.

        Args:
            sample_indices: The images of the step, in all processes. Random numbers are drawn for
                all of them, so the views do not depend on the number of processes.
            views_per_image: 1 or 2.
            shard: This process's part of `sample_indices`.
            generator: A CPU generator.

        Returns:
            The argument of `get_batch`: one view of each image in `shard`, then any second views.
        """

    @abstractmethod
    def get_batch(self, sampled_views: Tensor) -> Batch:
        """Return the batch for a result of `sample_views`."""

    @abstractmethod
    def memoize_encoder(self, encode: BatchEncoder) -> BatchEncoder:
        """Return an equivalent of a frozen `encode` that runs only once for each cached view."""


class CachedViews(ViewSource):
    """V stored views of each image. View 0 is the center crop.

    Args:
        activations: (R, T, D), on the backbone's device or the CPU.
        row_indices: (N, V), the row of `activations` for each view of each image.
    """

    def __init__(
        self,
        extractor: ActivationExtractor,
        sources: Sequence[ImageSource],
        progress: bool | None,
        activations: Tensor,
        row_indices: Tensor,
    ) -> None:
        super().__init__(extractor, sources, progress)
        self.activations, self.view_count = activations, row_indices.shape[1]
        self._row_indices = row_indices.flatten().to(activations.device)
        self._buffer = activations.new_empty(0, *activations.shape[1:])

    @property
    def is_on_device(self) -> bool:
        return self.activations.device == self.device

    def iterate_center_crop_batches(self) -> Iterator[Batch]:
        return self._iterate_batches(torch.arange(len(self)) * self.view_count)

    def sample_views(
        self, sample_indices: Tensor, views_per_image: int, shard: slice, generator: torch.Generator
    ) -> Tensor:
        view_count, shape = self.view_count, sample_indices.shape
        first_views = torch.randint(view_count, shape, generator=generator)
        offsets = torch.randint(1, max(view_count, 2), shape, generator=generator)
        views = torch.stack([first_views, (first_views + offsets) % view_count])
        return (sample_indices * view_count + views)[:views_per_image, shard].flatten()

    def get_batch(self, sampled_views: Tensor) -> Batch:
        view_indices = copy_to_device(sampled_views, self.device)
        read_indices = view_indices if self.is_on_device else sampled_views
        return Batch(
            self.sources,
            view_indices // self.view_count,
            view_indices,
            lambda: self._read_activations(read_indices),
        )

    def memoize_encoder(self, encode: BatchEncoder) -> BatchEncoder:
        outputs = self.encode_all_views(encode).flatten(0, 1)
        return lambda batch: outputs[batch.view_indices]

    def encode_all_views(self, encode: BatchEncoder) -> Tensor:
        """Apply `encode` to every view, without gradients, and return (N, V, ...)."""
        total_count = len(self._row_indices)
        batches = self._iterate_batches(torch.arange(total_count))
        outputs = concatenate_batches(map(encode, batches), total_count, "Encoding", self.progress)
        return outputs.view(len(self), self.view_count, *outputs.shape[1:])

    def _iterate_batches(self, view_indices: Tensor) -> Iterator[Batch]:
        batch_size = _CPU_BATCH_SIZE if self.device.type == "cpu" else ACCELERATOR_BATCH_SIZE
        return map(self.get_batch, view_indices.split(batch_size))

    def _read_activations(self, view_indices: Tensor) -> Tensor:
        # Reusing the buffer avoids page faults on tens of megabytes per step.
        batch_size = len(view_indices)
        if len(self._buffer) < batch_size:
            self._buffer = self.activations.new_empty(batch_size, *self.activations.shape[1:])
        row_indices, output = self._row_indices[view_indices], self._buffer[:batch_size]
        torch.index_select(self.activations, 0, row_indices, out=output)
        return copy_to_device(output, self.device)


class OnlineViews(ViewSource):
    """New crops at every step, as in the papers: no storage, and one trunk pass per view."""

    def iterate_center_crop_batches(self) -> Iterator[Batch]:
        views, offset = [View(source) for source in self.sources], 0
        for activations in self.extractor.backbone.run(self.extractor.extract, views):
            sample_indices = torch.arange(offset, offset + len(activations), device=self.device)
            offset += len(activations)
            # The batch is valid only during this iteration.
            yield Batch(self.sources, sample_indices, None, lambda: activations)  # noqa: B023

    def sample_views(
        self, sample_indices: Tensor, views_per_image: int, shard: slice, generator: torch.Generator
    ) -> Tensor:
        seeds = torch.randint(2**62, (views_per_image, len(sample_indices)), generator=generator)
        local_indices = sample_indices[shard].repeat(views_per_image)
        return torch.stack([local_indices, seeds[:, shard].flatten()], dim=1)

    def get_batch(self, sampled_views: Tensor) -> Batch:
        views = [
            View(self.sources[sample_index], seed, self.extractor.random_resized_crop)
            for sample_index, seed in sampled_views.tolist()
        ]
        outputs = self.extractor.backbone.run(self.extractor.extract, views, local_only=True)
        sample_indices = copy_to_device(sampled_views[:, 0], self.device)
        return Batch(self.sources, sample_indices, None, lambda: torch.cat(list(outputs)))

    def memoize_encoder(self, encode: BatchEncoder) -> BatchEncoder:
        return torch.no_grad()(encode)
