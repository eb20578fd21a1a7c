"""A pretrained image encoder, from image files to embeddings."""

import copy
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn

from fastowl.backbones.batching import ACCELERATOR_BATCH_SIZE, BatchFunction, run_batches
from fastowl.backbones.heat_map import render_heat_map
from fastowl.backbones.last_block import LastBlock
from fastowl.backbones.layers.block import Activation
from fastowl.backbones.library_model import (
    MODULE_NAME_PREFIX,
    LibraryEncoder,
    LibraryModel,
    hash_tensor,
    wrap_module,
)
from fastowl.backbones.loading import Model, load_pretrained
from fastowl.backbones.registry import PRETRAINED_CONFIGS
from fastowl.backbones.text import TextEncoder
from fastowl.backbones.trunk import Trunk
from fastowl.backbones.weights import VisionWeights
from fastowl.data.custom_transform import TransformFunction
from fastowl.data.images import ImageSource, UnreadableImageError, validate_readable
from fastowl.data.readers import Data, read_images
from fastowl.data.transforms import ImageTransform, ResizeMode, View
from fastowl.utils.distributed import (
    all_gather_interleaved,
    get_rank_and_world_size,
)
from fastowl.utils.tensors import concatenate_batches
from fastowl.utils.typing import Group, PathLike
from fastowl_kernels import get_fastest_dtype, has_onednn, has_triton

# Capturing the trunk takes as long as a few batches.
_MIN_BATCHES_FOR_GRAPH = 8


class ExecutionContext(NamedTuple):
    """Where and how a backbone runs.

    Attributes:
        fingerprint: A cache key, which changes whenever the embedding of some image would.
        device: The device of the weights.
        group: The process group that shares the work, or None.
    """

    fingerprint: str
    device: torch.device
    group: Group

    def validate_images(self, sources: Iterable[ImageSource]) -> None:
        """Raise `UnreadableImageError` before long work, if that is much faster than the work.

        On a single GPU this would double the decoding, so there `Backbone.run` raises the same
        error when it meets the first unreadable image.
        """
        if self.group is not None or not has_triton(self.device):
            validate_readable(sources)


@dataclass(frozen=True)
class BackboneSpec:
    """The arguments that reload a backbone, and the digest that its weights must have."""

    name: str
    weights: str | None
    size: int
    dtype: str | None
    digest: str

    def get_execution_context(self) -> ExecutionContext:
        """Return the context of the backbone that this describes, without loading it."""
        device = _resolve_device(None)
        matmul_dtype = _resolve_matmul_dtype(device, self._torch_dtype)
        return ExecutionContext(_format_fingerprint(self.digest, matmul_dtype), device, None)

    def load_backbone(self, name: PathLike | None = None, **options: Any) -> "Backbone":
        """Load the backbone, with the activation and resize mode that `digest` was computed for.

        Args:
            name: A name or directory to load in place of the recorded one.
            options: `device` and `group` as in `Backbone`, and the `resize_mode` to try first.

        Returns:
            The backbone. Its digest differs from `digest` if the weights do.
        """
        name = os.fspath(name or self.name)
        return Backbone(
            name,
            weights=self.weights if name == self.name else None,
            size=self.size,
            dtype=self._torch_dtype,
            digest=self.digest,
            **options,
        )

    @property
    def _torch_dtype(self) -> torch.dtype | None:
        return getattr(torch, self.dtype) if self.dtype else None


class AttentionOutput(NamedTuple):
    """The result of `Backbone.attend`.

    Attributes:
        embeddings: (N, D).
        significance: (N, h, w), one weight per patch. Each image's weights sum to 1.
    """

    embeddings: Tensor
    significance: Tensor


class _FusedEncoder(NamedTuple):
    """A plain ViT on fastowl's kernels."""

    weights: VisionWeights
    trunk: Trunk
    last_block: LastBlock


class Backbone:
    """A frozen image encoder.

    A plain ViT with a class token, from timm or open_clip, runs on fused kernels. Any other model
    runs through its own library, and has no attention maps, text encoder or trainable block.

    Args:
        name: `clip-vit-b16`, `dino-vit-b16`, `dinov2-s14`, `dinov2-b14`, the name of a model in
            timm or open_clip, a Hugging Face repository or a directory with a timm, open_clip or
            transformers model, or an `nn.Module` that maps (B, 3, H, W) to (B, D), which is copied.
        transform: For an `nn.Module`, a deterministic function from a PIL image to (3, H, W).
        weights: A local checkpoint file for `name`, or an open_clip tag such as `openai`.
        size: The input resolution in pixels. The four built-in names default to 224.
        resize_mode: How an image becomes square: `squash` resizes both sides, `longest` pads it,
            and `shortest` crops its center. Defaults to the model's published transform.
        device: Defaults to the GPU if there is one.
        dtype: The matmul dtype of the frozen blocks. Defaults to bfloat16 where the hardware
            supports it. `torch.int8` is faster and less exact on a CPU with AVX2, and selects the
            default elsewhere. A model that is not fused defaults to float32, and has no int8.
        group: A process group whose members all make the same calls and share the work.
        activation: `gelu` or `quick_gelu`. Defaults to the one that the weights were trained with.
            It is required for a CLIP checkpoint file whose name and content do not determine it.
        digest: The weight digest from a saved learner, passed by `fastowl.load`. It selects the
            activation and resize mode with which that learner was fitted.

    Raises:
        ValueError: If `name` is unknown, an argument does not apply to the model, `device` is
            unavailable, or the activation is ambiguous.
        OSError: If the weights cannot be downloaded or read.
    """

    def __init__(
        self,
        name: PathLike | nn.Module = "clip-vit-b16",
        *,
        transform: TransformFunction | None = None,
        weights: PathLike | None = None,
        size: int | None = None,
        resize_mode: ResizeMode | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        group: Group = None,
        activation: Activation | None = None,
        digest: str | None = None,
    ) -> None:
        self.group, self.device = group, _resolve_device(device)
        checkpoint = os.fspath(weights) if weights else None
        model: Model
        if isinstance(name, nn.Module):
            if transform is None:
                raise ValueError("an nn.Module needs transform, from a PIL image to (3, H, W)")
            if any((weights, size, resize_mode, activation)):
                raise ValueError(
                    "weights, size, resize_mode and activation do not apply to an nn.Module; "
                    "its transform sets the input"
                )
            self.name = MODULE_NAME_PREFIX + type(name).__name__
            model = wrap_module(name, transform)
        elif transform is not None:
            raise ValueError(f"transform applies only to an nn.Module, got the name {name}")
        else:
            self.name = os.fspath(name)
            model = load_pretrained(self.name, checkpoint, size, activation, resize_mode, digest)
        if isinstance(model, LibraryModel) and dtype in (None, torch.int8):
            dtype = torch.float32
        self.matmul_dtype = _resolve_matmul_dtype(self.device, dtype)
        self._resolved_name = (
            self.name if self.name in PRETRAINED_CONFIGS else _resolve_path(self.name)
        )
        self._resolved_checkpoint = checkpoint and _resolve_path(checkpoint)
        self._requested_dtype = _get_dtype_name(dtype) if dtype else None
        self._set_model(model)

    def __repr__(self) -> str:
        return f"Backbone({self.name!r}, size={self.size}, device='{self.device}')"

    @property
    def is_fused(self) -> bool:
        """Whether the model is a plain ViT that runs on fastowl's kernels."""
        return isinstance(self._encoder, _FusedEncoder)

    @property
    def size(self) -> int:
        """The input resolution in pixels."""
        return self._model.transform.size

    @property
    def transform(self) -> ImageTransform:
        """The resize and crop. Raises `ValueError` for a transformers model or an `nn.Module`."""
        if not isinstance(transform := self._model.transform, ImageTransform):
            raise ValueError(f"{self.name} is preprocessed by a function, not an ImageTransform")
        return transform

    @property
    def weights(self) -> VisionWeights:
        """The converted weights. Raises `ValueError` unless `is_fused`."""
        return self._get_fused_encoder("access to the blocks").weights

    @property
    def trunk(self) -> Trunk:
        """All blocks but the last. Raises `ValueError` unless `is_fused`."""
        return self._get_fused_encoder("access to the blocks").trunk

    @property
    def last_block(self) -> LastBlock:
        """The block that learners train a copy of. Raises `ValueError` unless `is_fused`."""
        return self._get_fused_encoder("training the last block").last_block

    @property
    def activation_shape(self) -> tuple[int, int]:
        """The shape of each image's row in the output of `compute_activations`."""
        if isinstance(self._encoder, LibraryEncoder):
            return 1, len(self._encoder.probe_embedding)
        token_count, embed_dim = self.trunk.token_shape
        return 1 + token_count, embed_dim

    @property
    def compute_activations(self) -> BatchFunction:
        """The part that no learner trains, for `run`: the trunk if `is_fused`, or else all."""
        if isinstance(encoder := self._encoder, LibraryEncoder):
            return lambda inputs: encoder(inputs)[:, None]
        return encoder.trunk

    def encode_activations(self, activations: Tensor) -> Tensor:
        """Map the output of `compute_activations` to (B, D) float32 pretrained features."""
        return self.last_block(activations) if self.is_fused else activations[:, 0].float()

    def project_features(self, features: Tensor) -> Tensor:
        """Map (..., D) features to embeddings. Only a fused CLIP model has a projection left."""
        return self.last_block.project_features(features) if self.is_fused else features

    def validate_fused(self, feature: str) -> None:
        """Raise `ValueError`, which names the `feature` that needs a ViT, unless `is_fused`."""
        self._get_fused_encoder(feature)

    def embed(self, images: Data, *, progress: bool | None = None) -> Tensor:
        """Compute the embedding of each image, without the cache.

        Args:
            images: Any image input that a learner accepts.
            progress: Whether to show a progress bar. By default only a terminal gets one.

        Returns:
            (N, D) float32 embeddings on the backbone's device, not normalized.

        Raises:
            UnreadableImageError: If an image cannot be decoded.
        """
        views = self._read_views(images)
        features = map(self.encode_activations, self.run(self.compute_activations, views))
        return concatenate_batches(
            map(self.project_features, features), len(views), "Embedding", progress
        )

    def attend(
        self, images: Data, *, paper: bool = False, progress: bool | None = None
    ) -> AttentionOutput:
        """Compute embeddings and the attention rollout of the class token in one pass.

        Args:
            images: Any image input that a learner accepts.
            paper: Use FineFMPL's rollout, which localizes the object less well.
            progress: Whether to show a progress bar. By default only a terminal gets one.

        Returns:
            Embeddings (N, D), and the significance of each patch of the model's input, (N, h, w).

        Raises:
            UnreadableImageError: If an image cannot be decoded.
            ValueError: Unless `is_fused`.
        """
        self.validate_fused("an attention map")

        def compute_outputs(pixels: Tensor) -> Tensor:
            output = self.trunk.forward_with_rollout(pixels, paper=paper)
            features = self.last_block.final_norm(output.final_tokens[:, 0])
            # One tensor per batch, so that a process group gathers it in one collective.
            return torch.cat(
                [self.last_block.project_features(features), output.significance], dim=1
            )

        views, patch_count = self._read_views(images), len(self.weights.position_embedding)
        outputs = concatenate_batches(
            self.run(compute_outputs, views), len(views), "Embedding", progress
        )
        embeddings, significance = outputs.tensor_split([-patch_count], dim=1)
        return AttentionOutput(embeddings, significance.unflatten(1, (math.isqrt(patch_count), -1)))

    def heat_map(
        self, image: PathLike | ImageSource, file: PathLike | None = None, *, size: int = 640
    ) -> Image.Image:
        """Render the significance of each patch over an image.

        Args:
            image: A path or an image.
            file: A path to save the result to, in the format of its extension.
            size: The length of the result's longer side, in pixels.

        Returns:
            An RGB image with the aspect ratio of `image`.

        Raises:
            UnreadableImageError: If `image` cannot be decoded.
            ValueError: Unless `is_fused`.
        """
        images = read_images([image])
        significance = self.attend(images, progress=False).significance[0]
        heat_map = render_heat_map(images.sources[0], significance, self.transform, size)
        if file is not None:
            heat_map.save(file)
        return heat_map

    def run(
        self, batch_function: BatchFunction, views: Sequence[View], *, local_only: bool = False
    ) -> Iterator[Tensor]:
        """Apply a function to the pixels of each view.

        Args:
            batch_function: Maps (B, H, W, 3) uint8 pixels to one row per image. For a
                transformers model or an `nn.Module`, it receives the (B, 3, H, W) model input.
            views: The views, in output order.
            local_only: Compute every view in this process, instead of sharing them within `group`.

        Yields:
            Consecutive chunks of the output rows.
        """
        group = None if local_only else self.group
        rank, world_size = get_rank_and_world_size(group)
        # The last view is repeated as padding, so that every process has the same number of views.
        local_views = [
            views[min(start + rank, len(views) - 1)] for start in range(0, len(views), world_size)
        ]
        remaining_count = len(views)
        try:
            for chunk in self._run_batches(batch_function, local_views):
                outputs = all_gather_interleaved(group, chunk)[:remaining_count]
                remaining_count -= len(outputs)
                yield outputs
        except UnreadableImageError:
            validate_readable(view.source for view in views[-remaining_count:])  # Names them all.
            raise

    def match_digest(self, digest: str) -> "Backbone":
        """Return a backbone with the activation and resize mode that `digest` was computed for.

        Args:
            digest: The weight digest from a saved learner.

        Returns:
            A reconfigured copy. It is `self` if that already matches, or if the weights differ.
        """
        variant = self._model.find_variant(digest)
        if variant is None or variant is self._model:
            return self
        backbone = copy.copy(self)
        backbone._set_model(variant)
        return backbone

    @property
    def spec(self) -> BackboneSpec:
        """The record from which a saved learner reloads this backbone."""
        return BackboneSpec(
            name=self._resolved_name,
            weights=self._resolved_checkpoint,
            size=self.size,
            dtype=self._requested_dtype,
            digest=self._model.digest,
        )

    @property
    def execution_context(self) -> ExecutionContext:
        """The cache fingerprint, the device and the process group."""
        fingerprint = _format_fingerprint(self._model.digest, self.matmul_dtype)
        if isinstance(self._encoder, LibraryEncoder) and self.name.startswith(MODULE_NAME_PREFIX):
            # The digest does not cover the code of `forward`, so add an output of that code.
            fingerprint += f"-{hash_tensor(self._encoder.probe_embedding)}"
        return ExecutionContext(fingerprint, self.device, self.group)

    def _read_views(self, images: Data) -> list[View]:
        sources = read_images(images).sources
        ExecutionContext("", self.device, self.group).validate_images(sources)
        return [View(source) for source in sources]

    def _capture_trunk(self, batch_function: BatchFunction, view_count: int) -> None:
        """Capture a full batch before the decoding threads start, if there are enough batches."""
        is_long = view_count >= _MIN_BATCHES_FOR_GRAPH * ACCELERATOR_BATCH_SIZE
        if is_long and batch_function is self.trunk and self.device.type == "cuda":
            shape = ACCELERATOR_BATCH_SIZE, self.transform.size, self.transform.size, 3
            self.trunk.capture_graph(torch.zeros(shape, dtype=torch.uint8, device=self.device))

    def _run_batches(self, function: BatchFunction, views: Sequence[View]) -> Iterator[Tensor]:
        if isinstance(self._encoder, LibraryEncoder):
            return self._encoder.run_batches(function, views)
        self._capture_trunk(function, len(views))
        return run_batches(function, views, self.transform, self.trunk.token_shape[0], self.device)

    def _get_fused_encoder(self, feature: str) -> _FusedEncoder:
        if not isinstance(self._encoder, _FusedEncoder):
            raise ValueError(
                f"{feature} needs a plain ViT with a class token from timm or open_clip, such as "
                f"dinov2-b14 or clip-vit-b16, but the backbone is {self.name}"
            )
        return self._encoder

    def _set_model(self, model: Model) -> None:
        self._model = model
        self._encoder: _FusedEncoder | LibraryEncoder
        self.text_encoder: TextEncoder | None = None
        if isinstance(model, LibraryModel):
            self._encoder = LibraryEncoder(model, self.device, self.matmul_dtype)
            self.dtype = self.matmul_dtype
            return
        trunk = Trunk(model.vision, self.device, self.matmul_dtype)
        self._encoder = _FusedEncoder(model.vision, trunk, LastBlock(model.vision).to(self.device))
        self.dtype = trunk.dtype
        if model.text is not None:
            self.text_encoder = model.text.to(self.device)


def _resolve_matmul_dtype(device: torch.device, requested_dtype: torch.dtype | None) -> torch.dtype:
    if requested_dtype == torch.int8 and not (device.type == "cpu" and has_onednn(torch.int8)):
        return get_fastest_dtype(device)
    return requested_dtype or get_fastest_dtype(device)


def _format_fingerprint(digest: str, matmul_dtype: torch.dtype) -> str:
    return f"{digest}-{_get_dtype_name(matmul_dtype)}"


def _get_dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _resolve_device(device: torch.device | str | None) -> torch.device:
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError) as error:  # The type depends on the backend.
        raise ValueError(f"cannot use the device {device}: {str(error).splitlines()[0]}") from error


def _resolve_path(name_or_path: str) -> str:
    return str(Path(name_or_path).resolve()) if Path(name_or_path).exists() else name_or_path
