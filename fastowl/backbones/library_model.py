"""Models that fastowl does not fuse: they run through their own `forward`."""

import copy
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched, groupby
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastowl.backbones.batching import BatchFunction, run_batches
from fastowl.data.custom_transform import (
    CustomTransform,
    TransformFunction,
    create_probe_image,
    describe_output,
    probe_transform,
)
from fastowl.data.transforms import RESIZE_MODES, ImageTransform, ResizeMode, View
from fastowl.utils.tensors import copy_to_device
from fastowl.utils.threads import prefetch_map

MODULE_NAME_PREFIX = "nn.Module:"
"""Starts the name of a backbone that was built from a user's module."""

_CHUNK_SIZE = 64
# These bound the memory of one forward pass, whatever the input size.
_CPU_PIXELS_PER_BATCH, _ACCELERATOR_PIXELS_PER_BATCH = 8 * 224**2, 128 * 224**2
_NOMINAL_PATCH_SIZE = 16
_MAX_RELATIVE_REPEAT_ERROR = 1e-3


@dataclass(frozen=True)
class LibraryModel:
    """A frozen module and its preprocessing.

    Attributes:
        module: Maps (B, 3, H, W) normalized pixels to (B, D) embeddings.
        weights_hash: Identifies the weights and the architecture; see `hash_weights`.
        create_transform: Returns the transform for a resize mode; the published one for None.
        normalization: The per-channel mean and standard deviation that follow an `ImageTransform`.
        resize_mode: The argument of `create_transform`.
        describe_function: Returns a `CustomTransform` as JSON values, given `resize_mode`.
    """

    module: nn.Module
    weights_hash: str
    create_transform: Callable[[ResizeMode | None], ImageTransform | CustomTransform]
    normalization: tuple[tuple[float, ...], ...] = ()
    resize_mode: ResizeMode | None = None
    describe_function: Callable[[ResizeMode | None], dict[str, Any]] = lambda _: {"type": "custom"}

    @cached_property
    def transform(self) -> ImageTransform | CustomTransform:
        """The transform in `resize_mode`."""
        return self.create_transform(self.resize_mode)

    @cached_property
    def digest(self) -> str:
        """A hash of the weights and the preprocessing. Saved learners store it."""
        identity = self.weights_hash, self.transform.description, self.normalization
        return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]

    def replace_resize_mode(self, resize_mode: ResizeMode | None) -> "LibraryModel":
        """Return a model that shares these weights. None selects the published transform."""
        return self if resize_mode == self.resize_mode else replace(self, resize_mode=resize_mode)

    def find_variant(self, digest: str) -> "LibraryModel | None":
        """Return the model in the resize mode that has `digest`, or None if there is none."""
        variants = map(self.replace_resize_mode, (self.resize_mode, None, *RESIZE_MODES))
        return next((variant for variant in variants if variant.digest == digest), None)


class LibraryEncoder:
    """A `LibraryModel` on `device`, which multiplies in `dtype`.

    Attributes:
        probe_embedding: (D,), the float32 embedding of a fixed image.

    Raises:
        ValueError: If the module fails, is random, or does not return one vector per image.
    """

    def __init__(self, model: LibraryModel, device: torch.device, dtype: torch.dtype) -> None:
        self.module, self.transform = model.module.to(device), model.transform
        self.device, self.dtype = device, dtype
        self._normalization = torch.tensor(model.normalization, device=device)
        self.probe_embedding = self._probe_module()

    def __call__(self, inputs: Tensor) -> Tensor:
        """Map a batch from `run_batches` to (B, D) float32 embeddings."""
        if torch.compiler.is_exporting():
            return self._embed_batch(inputs)
        is_cpu, pixel_count = self.device.type == "cpu", inputs[0].numel() // 3
        max_pixel_count = _CPU_PIXELS_PER_BATCH if is_cpu else _ACCELERATOR_PIXELS_PER_BATCH
        batches = inputs.split(max(1, max_pixel_count // pixel_count))
        is_autocast = self.dtype in (torch.bfloat16, torch.float16)
        dtype = self.dtype if is_autocast else None
        with torch.no_grad(), torch.autocast(self.device.type, dtype, enabled=is_autocast):
            return torch.cat([self._embed_batch(x) for x in batches])

    def run_batches(self, batch_function: BatchFunction, views: Sequence[View]) -> Iterator[Tensor]:
        """Apply `batch_function` to the transformed `views`, and yield chunks of its output.

        It receives (B, H, W, 3) uint8 pixels from an `ImageTransform`, and the (B, 3, H, W) output
        of a `CustomTransform`.
        """
        if isinstance(self.transform, ImageTransform):
            token_count = max(1, self.transform.size // _NOMINAL_PATCH_SIZE) ** 2
            yield from run_batches(batch_function, views, self.transform, token_count, self.device)
            return
        # Only decoding is parallel here, because an arbitrary module may not be thread-safe.
        inputs = prefetch_map(self.transform.transform_view, views, _CHUNK_SIZE)
        for chunk in batched(inputs, _CHUNK_SIZE):
            batches = (torch.stack(list(group)) for _, group in groupby(chunk, Tensor.size))
            yield torch.cat([batch_function(copy_to_device(x, self.device)) for x in batches])

    def _embed_batch(self, inputs: Tensor) -> Tensor:
        embeddings: Tensor = self.module(self._normalize(inputs)).flatten(1).float()
        return embeddings

    def _normalize(self, inputs: Tensor) -> Tensor:
        if isinstance(self.transform, CustomTransform):
            return inputs.float()
        mean, std = self._normalization
        pixels: Tensor = (inputs / 255 - mean) / std
        return pixels.permute(0, 3, 1, 2).contiguous()

    def _probe_module(self) -> Tensor:
        image = create_probe_image()
        views = [View(image), View(image.rotate(180)), View(image)]
        inputs = self.transform.transform_batch(views)
        inputs = self._normalize(inputs.to(self.device))
        requirement = f"the model must map a batch of shape {tuple(inputs.shape)} to (3, D)"
        try:
            with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                output = self.module(inputs)
        except Exception as error:  # The module is arbitrary code.
            raise ValueError(f"{requirement}, but raised {error!r}") from error
        # Trailing dimensions of length 1 are what a global pooling layer leaves.
        if not (
            isinstance(output, Tensor)
            and output.ndim >= 2
            and len(output) == len(inputs)
            and output.shape[2:].numel() == 1
        ):
            raise ValueError(f"{requirement}, got {describe_output(output)}")
        embeddings = output.flatten(1).float()
        max_error = _MAX_RELATIVE_REPEAT_ERROR * embeddings[0].norm()
        if (embeddings[0] - embeddings[2]).norm() > max_error:
            raise ValueError("the model must be deterministic, but one image got two embeddings")
        return embeddings[0]


def wrap_module(module: nn.Module, function: TransformFunction) -> LibraryModel:
    """Return a model that runs a frozen copy of `module`, on the output of `function`.

    Raises:
        ValueError: If `function` is random or does not return a (3, H, W) tensor.
    """
    output = probe_transform(function)
    # Coarse means, because the last bits of a resize depend on the platform.
    means = F.adaptive_avg_pool2d(output.double(), 4).mul(100).round().long().flatten().tolist()
    transform = CustomTransform(function, output.shape[1], (tuple(output.shape), means))
    with torch.inference_mode(False):
        module = copy.deepcopy(module).float().eval().requires_grad_(False)
    tensors = [value for value in module.state_dict().values() if isinstance(value, Tensor)]
    return LibraryModel(module, hash_weights(tensors), lambda resize_mode: transform)


def hash_weights(tensors: Iterable[Tensor], *architecture: object) -> str:
    """Hash `architecture` and `tensors`, whose names and order may change between releases."""
    hashes = sorted(map(hash_tensor, tensors))
    return hashlib.sha256(repr((architecture, hashes)).encode()).hexdigest()


def hash_tensor(tensor: Tensor) -> str:
    """Return a hash of the bytes of `tensor`, as 16 hexadecimal digits."""
    data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
    return hashlib.sha256(data).hexdigest()[:16]
