"""Owl: closed-form learning on frozen features, around a bounded store of samples."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fastowl.backbones.backbone import Backbone
from fastowl.backbones.last_block import LastBlock
from fastowl.cache.hashing import hash_sources
from fastowl.cache.views import Batch
from fastowl.data.labels import attach_groups
from fastowl.data.readers import Data, read_images
from fastowl.data.readers.embeddings import read_embeddings
from fastowl.data.samples import EmbeddingSet, ImageSet, Inputs, normalize_label
from fastowl.data.transforms import ResizeMode
from fastowl.learners import checkpoint, hashing
from fastowl.learners.base import Learner, validate_new_class_count
from fastowl.learners.class_registry import ClassRegistry
from fastowl.learners.model_file import compute_checksum
from fastowl.learners.outputs import Discovery, LabelErrors, SampleCounts
from fastowl.learners.owl import editing, finetuning, review, serialization
from fastowl.learners.owl.config import DiscoveryConfig
from fastowl.learners.owl.discovery import Discoverer
from fastowl.learners.owl.model import OwlModel
from fastowl.learners.owl.predictor import IGNORED
from fastowl.learners.owl.state import OwlState
from fastowl.learners.owl.store import Origin, SampleStore
from fastowl.training.precision import reset_torch_modes
from fastowl.utils.tensors import concatenate_batches
from fastowl.utils.typing import Label, PathLike, StateDict
from fastowl.utils.validation import Interval, validate_integer

type Groups = Iterable[Label | None] | None

_CHUNK_SIZE = 2**14


@dataclass(eq=False)
class Owl(Learner[OwlState]):
    """The default learner. It may start with `fit`, `teach` or `discover`. See also `Learner`.

    Args:
        backbone: With None, `data` is an (N, D) array of embeddings from any model.
        adapt: Fine-tune the last block on the first labeled set, and freeze it afterwards. "auto"
            does so for a large set, and keeps the result only if it improves held-out accuracy.
        max_samples: The number of embeddings that the learner keeps. Further samples are folded
            into per-class statistics; 0 keeps only those.
    """

    accepts_embeddings: ClassVar[bool] = True
    default_resize_mode: ClassVar[ResizeMode | None] = "squash"
    discovery_config: ClassVar[DiscoveryConfig] = DiscoveryConfig()

    backbone: Backbone | PathLike | None = "dinov2-b14"
    _: KW_ONLY
    adapt: bool | Literal["auto"] = "auto"
    max_samples: Annotated[int, Interval(0, 2**63)] = 100_000

    @property
    def sample_counts(self) -> SampleCounts:
        """The number of stored samples of each origin, and of folded ones."""
        if self.state is None:
            return SampleCounts()
        model = self.state.model
        is_ignored = F.pad(model.class_indices == IGNORED, (0, 1))[model.store.targets]
        kinds = model.store.origins.long().masked_fill(is_ignored, len(Origin))
        counts = torch.bincount(kinds, minlength=len(Origin) + 1).tolist()
        return SampleCounts._make([*counts, model.folded.observation_count])

    def fit(
        self, data: Data, labels: Iterable[Label] | None = None, *, groups: Groups = None
    ) -> Self:
        """Discard the current classes and samples, and then `teach`.

        Args:
            data: The samples.
            labels: One string or integer per sample. Defaults to the labels in `data`.
            groups: One sequence id per sample; see `teach`.

        Returns:
            The learner.

        Raises:
            ValueError: If a setting is invalid, or a sample is unreadable or has no label.
        """
        self.validate_settings()
        return super().fit(self._read_samples(data, groups), labels)

    @reset_torch_modes
    def teach(
        self, data: Data, labels: Iterable[Label] | None = None, *, groups: Groups = None
    ) -> Self:
        """Add classes from any number of labeled samples, or add samples to existing classes.

        A sample that the learner already has takes its new label, and is not counted again. A
        class that thereby loses all its samples is deleted.

        Args:
            data: The samples.
            labels: One string or integer per sample. Defaults to the labels in `data`.
            groups: One sequence id per sample, or None for a sample without one. Defaults to the
                groups in `data`. A class's samples with one id count as one, also across calls.

        Returns:
            The learner.

        Raises:
            ValueError: If a setting is invalid, or a sample is unreadable or has no label.
        """
        previous = self._get_current_state()
        inputs = self._read_samples(data, groups)
        self._commit_state(self._add_labeled_samples(previous, inputs, labels))
        return self

    @reset_torch_modes
    def discover(
        self,
        data: Data,
        new_classes: int | None = None,
        *,
        epochs: int | None = None,
        groups: Groups = None,
        dry_run: bool = False,
    ) -> Discovery:
        """Add the classes that are new in `data`, as `new-1`, `new-2` and so on.

        Samples of known classes join those classes. The rest wait in the store for later calls.

        Args:
            data: Samples of new and known classes. Their labels, if any, are not read.
            new_classes: The number of new classes. With None it is estimated. With a number,
                samples of `data` that an earlier call put in a still unnamed class are clustered
                again.
            epochs: Unused, because nothing is trained.
            groups: One sequence id per sample; see `teach`.
            dry_run: Return the same result, but leave the learner unchanged.

        Returns:
            The predictions for `data`, and the new classes.

        Raises:
            ValueError: If an argument or a sample is invalid, or the learner would have no class.
        """
        previous = self._get_current_state()
        original_inputs = self.read_inputs(data)
        inputs = self._read_samples(original_inputs, groups)
        validate_new_class_count(new_classes, inputs)
        block = previous.finetuned_block if previous else None
        features = concatenate_batches(
            self._extract_normalized_features(previous, inputs, block), len(inputs)
        )
        state, batch = self._prepare_update(previous, inputs, block, features)
        if new_classes:
            unnamed = [
                index for index, x in enumerate(state.class_registry.classes) if x.discovered
            ]
            state = state.replace_model(
                editing.release_samples(state.model, batch, unnamed, self.max_samples)
            )
        model, new_count = self._create_discoverer().add_unlabeled_samples(
            state.model, batch, new_classes
        )
        registry = state.class_registry.add_discovered_classes(new_count)
        state = state.replace_model(model, registry)
        if not state.class_registry:
            raise ValueError("found no class in data; pass new_classes, or more images")
        prediction = self.build_prediction(state, original_inputs, features.split(_CHUNK_SIZE))
        discovery = Discovery.from_prediction(
            prediction, registry.names[len(registry) - new_count :]
        )
        if not dry_run:
            self._commit_state(state)
        return discovery

    @reset_torch_modes
    def remove(self, data: Data, *, missing_ok: bool = False) -> Self:
        """Remove samples, as if they had never been given. A class without samples is deleted.

        Args:
            data: The samples, which are recognized by their content. Others are skipped.
            missing_ok: Also skip samples that may have been folded, and so cannot be removed.

        Returns:
            The learner, which is unfitted if no class remains.

        Raises:
            ValueError: If a sample is invalid, or may have been folded.
        """
        previous, inputs = self.get_fitted_state("remove"), self._read_samples(data)
        state, batch = self._prepare_update(previous, inputs, previous.finetuned_block)
        if not missing_ok and (
            missing_count := editing.count_irremovable_samples(state.model, batch)
        ):
            raise ValueError(
                f"{missing_count} of the {len(batch)} inputs are not in the sample store "
                f"(max_samples={self.max_samples}), and may be part of class statistics that they "
                "cannot be removed from; pass missing_ok=True to remove the others, or fit again"
            )
        return self._commit_model(
            state, editing.remove_samples(state.model, batch, self.max_samples)
        )

    @reset_torch_modes
    def merge(self, kept: Label, *others: Label) -> Self:
        """Merge classes, as if all their samples had been given under one name.

        Args:
            kept: The class whose name remains.
            *others: The classes to merge into it.

        Returns:
            The learner.

        Raises:
            ValueError: If the names are not those of two or more different classes.
        """
        state, names = self.get_fitted_state("merge"), [kept, *others]
        indices = _get_class_indices(state, names)
        if len(set(indices)) < max(2, len(indices)):
            raise ValueError(f"merge needs two or more different classes, got {names}")
        return self._commit_model(
            state, editing.merge_classes(state.model, indices, self.max_samples)
        )

    @reset_torch_modes
    def split(self, name: Label, count: int = 2) -> list[Label]:
        """Split a class by clustering its stored samples. Its folded samples are dropped.

        Args:
            name: The class. The part with the most labeled samples, or else the largest, keeps it.
            count: The number of parts, at least 2.

        Returns:
            `name`, followed by the `new-N` names of the other parts.

        Raises:
            ValueError: If the class does not exist, or has fewer than `count` stored samples.
        """
        state, count = self.get_fitted_state("split"), validate_integer("count", count, 2)
        (index,) = _get_class_indices(state, [name])
        model = self._create_discoverer().split_class(state.model, index, count)
        registry = state.class_registry.add_discovered_classes(count - 1)
        self.state = state.replace_model(model, registry)
        return [registry.names[index], *registry.names[len(state.class_registry) :]]

    @reset_torch_modes
    def forget(self, *classes: Label) -> Self:
        """Delete `classes` and their samples. If no class remains, the learner becomes unfitted.

        Args:
            *classes: The names of the classes.

        Returns:
            The learner.

        Raises:
            ValueError: If a class does not exist.
        """
        state = self.get_fitted_state("forget")
        indices = _get_class_indices(state, classes)
        return self._commit_model(
            state, editing.delete_classes(state.model, indices, self.max_samples)
        )

    @reset_torch_modes
    def ignore(self, *classes: Label) -> Self:
        """Remove `classes`, but keep their samples: similar inputs are unknown from now on.

        `discover` does not propose them again. `teach` on the samples makes them a class again.

        Args:
            *classes: The names of the classes.

        Returns:
            The learner.

        Raises:
            ValueError: If a class does not exist, or none would remain.
        """
        state = self.get_fitted_state("ignore")
        indices = _get_class_indices(state, classes)
        if len(set(indices)) == len(state.class_registry):
            raise ValueError(f"ignore must leave at least one class, but got all: {list(classes)}")
        return self._commit_model(
            state, editing.ignore_classes(state.model, indices, self.max_samples)
        )

    @reset_torch_modes
    def select_samples(self, data: Data, count: int) -> list[int]:
        """Choose the inputs whose labels would help most: uncertain or novel, and diverse.

        An unfitted learner chooses inputs that represent `data`.

        Args:
            data: The unlabeled inputs.
            count: The number of inputs to choose.

        Returns:
            Indices into `data`, most useful first. There are fewer than `count` if `data` has too
            few inputs that are neither labeled already nor near-duplicates of each other.

        Raises:
            ValueError: If `count` is negative, or an input is invalid.
        """
        previous, count = self._get_current_state(), validate_integer("count", count, 0)
        block = previous.finetuned_block if previous else None
        state, batch = self._prepare_update(previous, self._read_samples(data), block)
        predictor = previous.get_predictor(batch.hashes.device) if previous else None
        return review.select_informative_rows(
            state.model, predictor, batch, count, self._create_generator(0)
        ).tolist()

    @reset_torch_modes
    def find_label_errors(self) -> LabelErrors:
        """List the stored labeled samples that a model fitted without them puts in another class.

        Returns:
            The samples, likeliest error first. `teach` or `remove` corrects them.

        Raises:
            ValueError: If the learner is not fitted.
        """
        state = self.get_fitted_state("find_label_errors")
        store, names = state.model.store, state.class_registry.names
        suspects = review.find_suspect_rows(state.model)
        return LabelErrors(
            inputs=store.names[suspects.rows.cpu().numpy()].tolist(),
            labels=[names[index] for index in suspects.class_indices.tolist()],
            suggested_labels=[names[index] for index in suspects.suggested_indices.tolist()],
            scores=suspects.scores.cpu().numpy(),
            sessions=store.sessions[suspects.rows].tolist(),
        )

    def embed_images(
        self, images: ImageSet, finetuned_block: LastBlock | None = None
    ) -> Iterator[Tensor]:
        """Yield chunks of the backbone's features, before any projection, through the cache."""
        if finetuned_block is None:
            return self.pipeline.extract_pretrained_features(images.sources)

        def encode_batch(batch: Batch) -> Tensor:
            # The backbone is loaded only on a cache miss.
            pretrained_block = self.loaded_backbone.last_block
            return finetuning.build_concat_encoder(pretrained_block, finetuned_block)(batch)

        weights_hash = finetuning.hash_block(finetuned_block)
        return self.pipeline.extract_cached_features(images.sources, encode_batch, weights_hash)

    def get_protocol_settings(self) -> dict[str, Any]:
        return {"max_samples": 0}

    def read_inputs(self, data: Data) -> Inputs:
        return read_embeddings(data) if self.backbone is None else read_images(data)

    def extract_features(self, state: OwlState, inputs: Inputs) -> Iterator[Tensor]:
        return self._extract_normalized_features(state, inputs, state.finetuned_block)

    def get_embedding_dim(self, state: OwlState) -> int:
        return state.model.store.embeddings.shape[1]

    def load_state(self, class_registry: ClassRegistry, tensors: StateDict) -> OwlState:
        block = self._load_block(tensors)
        if serialization.is_format_1(tensors):
            detector = checkpoint.decode_detector(tensors)
            return OwlState(
                class_registry, serialization.migrate_format_1(tensors, detector), block, detector
            )
        model = serialization.decode_model(tensors, is_finetuned=block is not None)
        migrated_detector = (
            checkpoint.decode_detector(tensors) if checkpoint.has_detector(tensors) else None
        )
        return OwlState(class_registry, model, block, migrated_detector)

    def _fit_state(self, data: Data, labels: Iterable[Label] | None) -> OwlState:
        return self._add_labeled_samples(None, data, labels)

    def _read_samples(self, data: Data, groups: Groups = None) -> Inputs:
        """Read `data` with its `groups`. Images are hashed once, for the cache and the store."""
        inputs = attach_groups(self.read_inputs(data), groups)
        if isinstance(inputs, ImageSet):
            return replace(inputs, sources=hash_sources(inputs.sources))
        return inputs

    def _add_labeled_samples(
        self, previous: OwlState | None, data: Data, labels: Iterable[Label] | None
    ) -> OwlState:
        inputs, labels = self._read_labeled_inputs(data, labels)
        registry = (previous.class_registry if previous else ClassRegistry()).add_labeled_classes(
            labels
        )
        class_indices = torch.tensor(registry.get_indices(labels))
        block = (
            previous.finetuned_block if previous else self._finetune_block(inputs, class_indices)
        )
        state, batch = self._prepare_update(previous, inputs, block)
        new_class_count = len(registry) - len(state.class_registry)
        model = editing.add_labeled_samples(
            state.model,
            batch,
            class_indices.to(batch.hashes.device),
            new_class_count,
            self.max_samples,
        )
        return state.replace_model(model, registry)

    def _prepare_update(
        self,
        previous: OwlState | None,
        inputs: Inputs,
        block: LastBlock | None,
        features: Tensor | None = None,
    ) -> tuple[OwlState, SampleStore]:
        """Return `previous`, or an empty state, on the features' device; and the new samples."""
        if features is None:
            chunks = self._extract_normalized_features(previous, inputs, block)
            features = concatenate_batches((chunk.half() for chunk in chunks), len(inputs))
        if previous:
            state = replace(previous, model=previous.get_model(features.device))
        else:
            feature_dim = features.shape[1]
            model = OwlModel.create_empty(
                feature_dim, feature_dim // 2 if block else feature_dim, features.device
            )
            state = OwlState(ClassRegistry(), model, block)
        if isinstance(inputs, EmbeddingSet):
            hashes = hashing.hash_embeddings(inputs.embeddings)
        else:
            hashes = hashing.truncate_digests(hash_sources(inputs.sources).hashes)
        groups = (
            hashing.hash_groups(inputs.groups)
            if inputs.groups
            else torch.full_like(hashes, hashing.NO_GROUP)
        )
        names = np.array(list(inputs.names), dtype=object)
        return state, SampleStore.from_batch(
            features, hashes, groups, names, state.class_registry.session_count
        )

    def _commit_model(self, previous: OwlState, model: OwlModel) -> Self:
        state = previous.replace_model(model)
        self.state = state if state.class_registry else None
        return self

    def _create_discoverer(self) -> Discoverer:
        return Discoverer(self.max_samples, self._create_generator(0), self.discovery_config)

    def _extract_normalized_features(
        self, state: OwlState | None, inputs: Inputs, finetuned_block: LastBlock | None
    ) -> Iterator[Tensor]:
        if isinstance(inputs, ImageSet):
            return map(F.normalize, self.embed_images(inputs, finetuned_block))
        return self._normalize_embeddings(state, inputs)

    def _finetune_block(self, inputs: Inputs, targets: Tensor) -> LastBlock | None:
        """Return the fine-tuned last block if `adapt` calls for one. The outcome is cached."""
        use_validation = self.adapt == "auto"
        if isinstance(inputs, EmbeddingSet):
            if self.adapt and not use_validation:
                raise ValueError("adapt=True needs a backbone to adapt")
            return None
        split = finetuning.FinetuneSplit.from_targets(
            targets, int(self.seed), use_validation=use_validation
        )
        if not self.adapt or (use_validation and not split.has_enough_samples):
            return None
        if use_validation and not self.loaded_backbone.is_fused:
            return None
        pipeline = self.pipeline
        sources = hash_sources(inputs.sources).select(split.sample_indices.tolist())
        extractor = pipeline.create_trunk_extractor()
        if use_validation and not self.store.has_capacity(extractor, len(sources)):
            return None

        def compute_weights() -> StateDict:
            pipeline.get_execution_context().validate_images(inputs.sources)
            trainer = pipeline.create_trainer(sources, 1, self._create_generator(0))
            block, features = finetuning.finetune_and_validate(trainer, split)
            self.cache.put_embeddings(
                sources, pipeline.build_cache_namespace(finetuning.hash_block(block)), features
            )
            return finetuning.get_block_state(block)

        training_inputs = {
            "image_hashes": torch.frombuffer(
                bytearray(b"".join(sources.hashes)), dtype=torch.uint8
            ),
            "targets": split.targets,
            "validation_mask": split.validation_mask,
        }
        key = pipeline.build_cache_namespace(compute_checksum(f"seed {self.seed}", training_inputs))
        context = pipeline.get_execution_context()
        return self._load_block(self.cache.get_or_compute_weights(key, compute_weights, context))

    def _load_block(self, tensors: StateDict) -> LastBlock | None:
        if not finetuning.has_block_state(tensors):
            return None
        return finetuning.load_block(self.loaded_backbone.last_block, tensors)


def _get_class_indices(state: OwlState, names: Sequence[Label]) -> list[int]:
    return state.class_registry.get_indices(map(normalize_label, names))
