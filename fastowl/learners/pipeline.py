"""A learner's access to its backbone, embedding cache and view store."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fastowl import __version__
from fastowl.backbones.backbone import Backbone, BackboneSpec, ExecutionContext
from fastowl.backbones.text import TextEncoder
from fastowl.cache.embeddings import EmbeddingCache
from fastowl.cache.view_store import ViewStore
from fastowl.cache.views import ActivationExtractor, BatchEncoder, OnlineViews, ViewSource
from fastowl.data.images import ImageSource, validate_readable
from fastowl.data.transforms import ResizeMode
from fastowl.training.trainer import Trainer
from fastowl.utils.typing import PathLike


@dataclass(frozen=True, kw_only=True)
class FeaturePipeline:
    """Turns images into features and training views. A learner builds one per use.

    Attributes:
        learner_name: The learner's class name, for cache keys and error messages.
        source: The learner's `backbone` setting.
        spec: The backbone that the learner was fitted with, which `source` must match.
        resize_mode: The resize mode of a new learner whose `source` is a name. None selects the
            model's published transform.
        loaded_backbones: A one-entry memo of `load_backbone` by source, which the learner owns.
    """

    learner_name: str
    source: Backbone | PathLike | None
    spec: BackboneSpec | None
    resize_mode: ResizeMode | None
    loaded_backbones: dict[object, Backbone]
    store: ViewStore
    cache: EmbeddingCache
    show_progress: bool | None

    def load_backbone(self) -> Backbone:
        """Return the backbone, loading it on first use.

        Raises:
            ValueError: If `source` is None, or its weights differ from those of `spec`.
        """
        source, spec = self.source, self.spec
        if source is None:
            raise ValueError("backbone is None, so this learner cannot read images")
        backbone = self.loaded_backbones.get(self._source_key)
        if backbone is None:
            if isinstance(source, Backbone):
                backbone = source.match_digest(spec.digest) if spec else source
            elif spec:
                # The digest selects the transform. `resize_mode` is only the first candidate.
                backbone = spec.load_backbone(source, resize_mode=self.resize_mode)
            else:
                backbone = Backbone(source, resize_mode=self.resize_mode)
        if spec and backbone.spec.digest != spec.digest:
            raise ValueError(
                f"the learner was fitted with the backbone {spec.name} at {spec.size} pixels, and "
                f"{backbone} has different weights or preprocessing; pass the original as "
                "backbone, or fit a new learner"
            )
        self.loaded_backbones.clear()
        self.loaded_backbones[self._source_key] = backbone
        return backbone

    def load_text_encoder(self) -> TextEncoder:
        """Return the backbone's text tower.

        Raises:
            ValueError: If the backbone is not a CLIP model.
        """
        backbone = self.load_backbone()
        backbone.validate_fused(self.learner_name)
        if backbone.text_encoder is None:
            raise ValueError(
                f"{self.learner_name} needs a CLIP backbone, but {backbone.name} has no text "
                "tower; use Owl with this backbone"
            )
        return backbone.text_encoder

    def get_backbone_spec(self) -> BackboneSpec | None:
        """Return the spec to save. A backbone is loaded only if no spec is known."""
        if self.source is None:
            return None
        return self.spec if self.spec and not self._is_loaded else self.load_backbone().spec

    def get_execution_context(self) -> ExecutionContext:
        """Return the backbone's context, without loading it if `source` is the saved name."""
        if self.spec and self.source == self.spec.name and not self._is_loaded:
            return self.spec.get_execution_context()
        return self.load_backbone().execution_context

    def create_trunk_extractor(self) -> ActivationExtractor:
        """Return the extractor of the last block's input, or of an unfused model's embedding."""
        return ActivationExtractor.create_for_last_block(self.load_backbone())

    def create_trainer(
        self,
        sources: Sequence[ImageSource],
        view_count: int | Literal["fresh"],
        generator: torch.Generator,
    ) -> Trainer:
        """Return a trainer on the last block's input, for stored or "fresh" views of `sources`."""
        self.load_backbone().validate_fused("training the last block")
        extractor = self.create_trunk_extractor()
        views: ViewSource
        if view_count == "fresh":
            validate_readable(sources)
            views = OnlineViews(extractor, sources, self.show_progress)
        else:
            views = self.store.open_views(extractor, sources, int(view_count), self.show_progress)
        return Trainer(views, generator, self.show_progress)

    def extract_pretrained_features(self, sources: Sequence[ImageSource]) -> Iterator[Tensor]:
        """Yield (N, D) chunks of any backbone's features, through the cache.

        They are the embeddings before a fused CLIP model's projection. The backbone is loaded only
        on a cache miss.
        """
        return self.extract_cached_features(
            sources, lambda batch: self.load_backbone().encode_activations(batch.activations), ""
        )

    def extract_cached_features(
        self,
        sources: Sequence[ImageSource],
        encode: BatchEncoder,
        weights_hash: str,
        extractor: ActivationExtractor | None = None,
    ) -> Iterator[Tensor]:
        """Yield chunks of the features of each image's unaugmented view, through the cache.

        Args:
            sources: The images.
            encode: Maps a batch of activations to (B, D) features.
            weights_hash: Identifies the trained weights that `encode` uses.
            extractor: Computes the activations. Defaults to the last block's input.
        """

        def compute_features(uncached: Sequence[ImageSource]) -> Iterator[Tensor]:
            views = self.store.open_center_crops(
                extractor or self.create_trunk_extractor(), uncached
            )
            return map(encode, views.iterate_center_crop_batches())

        namespace = self.build_cache_namespace(weights_hash + (extractor.name if extractor else ""))
        context = self.get_execution_context()
        return self.cache.get_or_compute(
            sources, namespace, compute_features, context, self.show_progress
        )

    def build_cache_namespace(self, weights_hash: str) -> str:
        """Return a key for everything that a cached feature depends on, including the code."""
        fingerprint = self.get_execution_context().fingerprint
        return repr((__version__, self.learner_name, fingerprint, weights_hash))

    @property
    def _source_key(self) -> object:
        return os.fspath(self.source) if isinstance(self.source, os.PathLike) else self.source

    @property
    def _is_loaded(self) -> bool:
        return isinstance(self.source, Backbone) or self._source_key in self.loaded_backbones
