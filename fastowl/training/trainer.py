"""The training loop."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastowl.backbones.backbone import Backbone
from fastowl.cache.views import Batch, ViewSource
from fastowl.training.config import Schedule
from fastowl.training.cuda_graph import CUDAGraphStep
from fastowl.training.optimizer import ScheduledOptimizer
from fastowl.training.precision import create_autocast_context
from fastowl.utils.cuda_graph import CUDAGraphRunner
from fastowl.utils.distributed import (
    get_rank_and_world_size,
)
from fastowl.utils.progress import show_progress_bar
from fastowl.utils.tensors import copy_to_device
from fastowl.utils.typing import Group


class StepContext(NamedTuple):
    """The per-step inputs of a loss function, as device tensors.

    Attributes:
        progress: Scalar; the completed fraction of training, in [0, 1).
        noise: Standard normal samples with the `noise_shape` given to `Trainer.train`.
    """

    progress: Tensor
    noise: Tensor


type LossFunction = Callable[[Batch, StepContext], Tensor]


@dataclass(frozen=True)
class Trainer:
    """The views and the random generator that all training stages of one session share."""

    views: ViewSource
    generator: torch.Generator
    show_progress: bool | None

    @property
    def backbone(self) -> Backbone:
        """The backbone that computes the views."""
        return self.views.extractor.backbone

    @property
    def group(self) -> Group:
        """The process group to pass to the losses; each process holds a shard of each batch."""
        return self.backbone.group

    def train(
        self,
        description: str,
        schedule: Schedule,
        model: nn.Module,
        compute_loss: LossFunction,
        *,
        block_parameters: Iterable[nn.Parameter] = (),
        views_per_image: int = 2,
        noise_shape: tuple[int, ...] = (0,),
        capturable: bool = False,
    ) -> None:
        """Train `model` in place.

        Args:
            description: The label of the progress bar.
            schedule: Epochs, learning rates and optimizer.
            model: Contains every parameter that `compute_loss` trains.
            compute_loss: Returns the scalar loss of a batch.
            block_parameters: The parameters that use `schedule.block_rate`.
            views_per_image: 1 or 2. A batch holds all first views, then all second views.
            noise_shape: The shape of `StepContext.noise`.
            capturable: Whether `compute_loss` meets the requirements of `CUDAGraphStep`.

        Raises:
            ValueError: If the batch size is less than the number of processes.
            FloatingPointError: If a parameter is not finite after training.
        """
        device = self.backbone.device
        batch_size = schedule.get_batch_size(len(self.views))
        step_count = int(schedule.epochs) * (len(self.views) // batch_size)
        rank, world_size = get_rank_and_world_size(self.group)
        if step_count and batch_size < world_size:
            raise ValueError(f"batch size {batch_size} is less than the {world_size} processes")
        optimizer = ScheduledOptimizer(
            schedule, model, set(block_parameters), batch_size / schedule.batch_size, device
        )
        if not step_count:
            return
        loss_module = self._wrap_loss(model, compute_loss)
        progress = torch.zeros((), device=device)

        def run_step(view_indices: Tensor, noise: Tensor) -> None:
            with create_autocast_context(self.backbone):
                batch = self.views.get_batch(view_indices)
                loss = loss_module(batch, StepContext(progress, copy_to_device(noise, device)))
            loss.backward()
            optimizer.step()

        capturable &= self.views.is_on_device and self.group is None
        use_graph = capturable and CUDAGraphRunner.is_supported(device)
        step = CUDAGraphStep(run_step, device) if use_graph else run_step
        shard = slice(rank, None, world_size)
        batches = self._sample_batches(schedule.epochs, batch_size)
        with (
            torch.enable_grad(),
            show_progress_bar(description, step_count, self.show_progress) as advance,
        ):
            for step_index, indices in enumerate(batches):
                progress.fill_(step_index / step_count)
                optimizer.set_learning_rates(step_index / step_count)
                view_indices = self.views.sample_views(
                    indices, views_per_image, shard, self.generator
                )
                step(view_indices, torch.randn(noise_shape, generator=self.generator))
                advance(1)
        if not all(parameter.isfinite().all() for parameter in model.parameters()):
            raise FloatingPointError(
                f"training diverged with rate={schedule.rate} and "
                f"block_rate={schedule.block_rate}; lower the learning rates"
            )

    def _sample_batches(self, epochs: int, batch_size: int) -> Iterator[Tensor]:
        """Yield the image indices of each step, dropping each epoch's incomplete batch."""
        image_count = len(self.views)
        for _ in range(epochs):
            permutation = torch.randperm(image_count, generator=self.generator)
            yield from permutation[: image_count - image_count % batch_size].split(batch_size)

    def _wrap_loss(self, model: nn.Module, compute_loss: LossFunction) -> nn.Module:
        loss_module = _LossModule(model, compute_loss)
        if self.group is None:
            return loss_module
        return nn.parallel.DistributedDataParallel(
            loss_module, process_group=self.group, find_unused_parameters=True, init_sync=False
        )


class _LossModule(nn.Module):
    """A loss function together with its model, which is the form that DDP wraps."""

    def __init__(self, model: nn.Module, compute_loss: LossFunction) -> None:
        super().__init__()
        self.model, self.compute_loss = model, compute_loss

    def forward(self, batch: Batch, context: StepContext) -> Tensor:
        return self.compute_loss(batch, context)
