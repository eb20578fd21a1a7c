"""Export of a learner, by tracing its own `extract_features` and `classify`.

The learner gets a pipeline whose only batch is the traced input, so it needs no code for export.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from fastowl import __version__
from fastowl.backbones.portable import PortableBackbone, open_portable_backbone
from fastowl.cache.views import ActivationExtractor, Batch, BatchEncoder
from fastowl.data.images import ImageSource
from fastowl.data.samples import EmbeddingSet, ImageSet, Inputs
from fastowl.export.formats import get_format, write_program
from fastowl.export.program import TensorFunction, trace_function
from fastowl.learners.pipeline import FeaturePipeline
from fastowl.utils.files import open_atomic
from fastowl.utils.typing import PathLike

if TYPE_CHECKING:
    from fastowl.learners.base import Learner, LearnerState

_METADATA_FORMAT = 1
_OUTPUT_NAMES = ("probabilities", "unknown")
# `torch.export` specializes a dimension of size 0 or 1.
_EXAMPLE_BATCH_SIZE = 2


class _InputSlot:
    """Holds the function's input, which does not exist yet when `extract_features` is called."""

    tensor: Tensor


class _UnavailableSources(Sequence[ImageSource]):
    """Keeps a learner that decodes images itself from being traced on placeholder images."""

    def __len__(self) -> NoReturn:
        raise ValueError("it reads images without its pipeline, so they are not a tensor input")

    def __getitem__(self, index: object) -> NoReturn:
        self.__len__()


@dataclass(frozen=True, kw_only=True)
class _TracingPipeline(FeaturePipeline):
    slot: _InputSlot

    def extract_cached_features(
        self,
        sources: Sequence[ImageSource],
        encode: BatchEncoder,
        weights_hash: str,
        extractor: ActivationExtractor | None = None,
    ) -> Iterator[Tensor]:
        extract = (extractor or self.create_trunk_extractor()).extract
        backbone = cast(PortableBackbone, self.source)
        activations = extract(backbone.convert_model_input(self.slot.tensor))
        yield encode(Batch(sources, torch.arange(activations.shape[0]), None, lambda: activations))


@dataclass(frozen=True, kw_only=True)
class _TracingEmbeddingSet(EmbeddingSet):
    slot: _InputSlot

    def iterate_normalized_chunks(self) -> Iterator[Tensor]:
        embeddings = self.slot.tensor
        # As in `EmbeddingSet`, this keeps the squares from overflowing.
        yield F.normalize(embeddings / embeddings.abs().amax(1, keepdim=True))


def export_learner(learner: "Learner[Any]", path: PathLike, false_alarms: float) -> None:
    """Do the work of `Learner.export` for a fitted `learner` with valid settings."""
    file_format, name = get_format(path), type(learner).__name__
    # This loads the backbone outside the context, as the learner keeps it.
    source = None if learner.backbone is None else learner.loaded_backbone
    with open_atomic(path) as file, open_portable_backbone(source) as backbone:
        portable = replace(learner, backbone=backbone)
        fitted_state = learner.get_fitted_state("export")
        tensors = {key: tensor.cpu() for key, tensor in fitted_state.state_dict().items()}
        state = portable.load_state(fitted_state.class_registry, tensors)
        shape = backbone.input_shape if backbone else (portable.get_embedding_dim(state),)
        has_dynamic_size = backbone is not None and backbone.has_variable_input_size
        example = torch.rand(_EXAMPLE_BATCH_SIZE, *shape, generator=torch.Generator())
        create_function = _prepare_prediction(portable, state, example, false_alarms)
        try:
            # An eager call fills the state's caches, which would otherwise keep traced tensors.
            create_function()(example)
            program = trace_function(create_function(), example, has_dynamic_size)
        except Exception as error:  # The learner and the backbone may be arbitrary code.
            raise ValueError(
                f"cannot export {name}: its prediction must consist of tensor operations that "
                "torch.export can trace for any batch size, but tracing raised "
                f"{type(error).__name__}: {str(error).strip().partition('\n')[0]}"
            ) from error
        metadata = {
            "format": _METADATA_FORMAT,
            "fastowl_version": __version__,
            "learner": name,
            # A directory's location is of no use on another machine.
            "backbone": backbone and _strip_directory(backbone.name),
            "classes": learner.classes,
            "false_alarms": float(false_alarms),
            "input_shape": [shape[0], None, None] if has_dynamic_size else list(shape),
            "preprocessing": backbone and backbone.describe_preprocessing(),
        }
        input_name = "images" if backbone else "embeddings"
        write_program(file, file_format, program, (input_name, _OUTPUT_NAMES), metadata)


def _prepare_prediction(
    learner: "Learner[Any]", state: "LearnerState", example: Tensor, false_alarms: float
) -> Callable[[], TensorFunction]:
    """Give `learner` the tracing pipeline, and return a factory of single-use functions."""
    slot, learner_class = _InputSlot(), type(learner)
    pipeline = _TracingPipeline(**vars(learner.pipeline), slot=slot)
    learner.__class__ = type(learner_class.__name__, (learner_class,), {"pipeline": pipeline})
    inputs: Inputs = ImageSet(_UnavailableSources())
    if learner.backbone is None:
        inputs = _TracingEmbeddingSet(example, slot=slot)
    threshold, class_count = state.compute_threshold(false_alarms), len(state.class_registry)

    def create_function() -> TensorFunction:
        # This call hashes weights for the cache, which cannot be traced. Its iterator is lazy.
        slot.tensor = example
        chunks = learner.extract_features(state, inputs)
        del slot.tensor

        def predict_batch(batch: Tensor) -> tuple[Tensor, Tensor]:
            slot.tensor = batch
            (features,) = chunks
            if type(features.shape[0]) is not type(batch.shape[0]):
                raise ValueError("extract_features must yield lazily, and keep the batch size")
            result = state.classify(features, class_count)
            ranked = result.probabilities.float()
            probabilities = torch.zeros_like(ranked).scatter(1, result.class_indices, ranked)
            return probabilities, result.familiarity.float() < threshold

        return predict_batch

    return create_function


def _strip_directory(name: str) -> str:
    return Path(name).resolve().name if Path(name).exists() else name
