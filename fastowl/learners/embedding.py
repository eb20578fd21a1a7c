"""The public base class of methods on frozen embeddings (docs/methods.md)."""

import copy
import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fastowl import ops
from fastowl.backbones.backbone import Backbone
from fastowl.data.readers import Data, read_images
from fastowl.data.readers.embeddings import read_embeddings
from fastowl.data.samples import ImageSet, Inputs
from fastowl.data.transforms import ResizeMode
from fastowl.learners import checkpoint
from fastowl.learners.base import CalibratedState, Classification, Learner, validate_new_class_count
from fastowl.learners.cgcd.class_count import estimate_new_class_count
from fastowl.learners.class_registry import ClassRegistry
from fastowl.learners.hashing import hash_embeddings
from fastowl.learners.outputs import Discovery
from fastowl.stats.ood import OODDetector
from fastowl.stats.whitening import WhiteningTransform
from fastowl.training.precision import reset_torch_modes
from fastowl.utils.tensors import concatenate_batches
from fastowl.utils.typing import Label, PathLike, StateDict

_KEY_PREFIX = "method."
_CHUNK_SIZE = 2**12
_SKIPPED = -1
_OUTLIER_RATE = 0.05


@dataclass(frozen=True)
class EmbeddingState(CalibratedState):
    """The `tensors` of a method, and an unfitted copy of the `method` that interprets them."""

    tensors: StateDict
    method: "EmbeddingLearner"
    _tensors_by_device: dict[torch.device, StateDict] = field(default_factory=dict, init=False)

    def get_tensors(self, device: torch.device) -> StateDict:
        """Return `tensors` on `device`. They are transferred once."""
        if device not in self._tensors_by_device:
            self._tensors_by_device[device] = {k: x.to(device) for k, x in self.tensors.items()}
        return dict(self._tensors_by_device[device])

    def copy_tensors(self, device: torch.device) -> StateDict:
        """Return a copy of `tensors` on `device`, which a hook may modify in place."""
        return {key: tensor.to(device, copy=True) for key, tensor in self.tensors.items()}

    def state_dict(self) -> StateDict:
        return super().state_dict() | {_KEY_PREFIX + k: x for k, x in self.tensors.items()}

    def classify(self, features: Tensor, top_k: int = 1) -> Classification:
        logits = self.method.compute_logits(self.get_tensors(features.device), features)
        expected_shape = (features.shape[0], len(self.class_registry))
        if (actual := getattr(logits, "shape", type(logits).__name__)) != expected_shape:
            raise ValueError(
                f"{type(self.method).__name__}.compute_logits must return a tensor of shape "
                f"(samples, classes) = {expected_shape}, got {actual}"
            )
        familiarity = self.ood_detector.score_samples(features)
        return Classification.from_probabilities(logits.float().softmax(1), familiarity, top_k)


@dataclass(eq=False)
class EmbeddingLearner(Learner[EmbeddingState]):
    """A `Learner` on frozen embeddings, defined by `update_tensors` and `compute_logits`.

    This class provides `fit`, `teach`, `discover`, unknown detection and saving. The hooks receive
    L2-normalized float32 embeddings, and run without gradients. See docs/methods.md.

    Args:
        backbone: With None, `data` is an (N, D) array of embeddings from any model.
        whiten_clustering: Run the k-means of `discover` after whitening by the within-class
            covariance of the first session.
        update_known_classes: Let `discover` also learn from the samples that k-means assigns to
            existing classes.
    """

    accepts_embeddings: ClassVar[bool] = True
    default_resize_mode: ClassVar[ResizeMode | None] = "squash"

    backbone: Backbone | PathLike | None = "dinov2-b14"
    _: KW_ONLY
    whiten_clustering: bool = True
    update_known_classes: bool = True

    @abstractmethod
    def update_tensors(
        self, tensors: StateDict, embeddings: Tensor, targets: Tensor, class_count: int
    ) -> StateDict:
        """Learn from the samples of one `fit`, `teach` or `discover` call.

        Args:
            tensors: A copy of the previous result, which may be modified. It is empty in `fit`.
            embeddings: (N, D), with N >= 1.
            targets: (N,) class indices. New classes follow the existing ones, and each has a
                sample. An existing class may have none.
            class_count: The number of classes K, including the new ones.

        Returns:
            Everything that the method has learned, by name. `save` writes these tensors.
        """

    @abstractmethod
    def compute_logits(self, tensors: StateDict, embeddings: Tensor) -> Tensor:
        """Score every class.

        Args:
            tensors: The latest result of `update_tensors`, which must not be modified.
            embeddings: (N, D).

        Returns:
            (N, K) logits, whose softmax `predict` reports.
        """

    def assign_clusters(
        self, tensors: StateDict, embeddings: Tensor, class_count: int, new_classes: int | None
    ) -> Tensor:
        """Pseudo-label the samples of `discover`. Override it to replace the default.

        The default is spherical k-means, with the existing class means as fixed centroids.

        Args:
            tensors: A copy of the latest result of `update_tensors`. Changes are discarded.
            embeddings: (N, D).
            class_count: The number of existing classes.
            new_classes: The number of new classes, or None if it must be estimated.

        Returns:
            (N,) integer targets. One below `class_count` is an existing class, each distinct
            other value is a new class, and a negative one excludes the sample from the update.
        """
        detector = self.get_fitted_state("assign_clusters").ood_detector
        if new_classes is None and _lacks_outliers(detector, embeddings):
            new_classes = 0
        means = (detector.sums / detector.counts[:, None]).to(embeddings)
        if self.whiten_clustering:
            whiten = WhiteningTransform(detector.center.to(means), detector.matrix.to(means))
            embeddings, means = whiten(embeddings), whiten(means)
            # The count estimate needs means of unit vectors, whose norm is their mean cosine.
            cosines = detector.projection_means.to(means) / means.norm(dim=1)
            means = F.normalize(means) * cosines.clamp_max(1)[:, None]
        seed = self._create_generator(class_count).initial_seed()
        if new_classes is None:
            new_classes = estimate_new_class_count(embeddings, means, seed)
        centroids = torch.cat([means, ops.expand_head(embeddings, means, new_classes, seed=seed)])
        targets = ops.cosine_topk(embeddings, centroids, 1)[1][:, 0]
        if self.update_known_classes:
            return targets
        return targets.masked_fill(targets < class_count, _SKIPPED)

    @reset_torch_modes
    def teach(self, data: Data, labels: Iterable[Label] | None = None) -> Self:
        """Add classes, or add samples to existing classes.

        Args:
            data: The samples.
            labels: One string or integer per sample. Defaults to the labels in `data`.

        Returns:
            The learner.

        Raises:
            ValueError: If the learner is not fitted, or a sample is unreadable or has no label.
        """
        self._commit_state(self._add_labeled_samples(self.get_fitted_state("teach"), data, labels))
        return self

    @reset_torch_modes
    def discover(
        self, data: Data, new_classes: int | None = None, *, epochs: int | None = None
    ) -> Discovery:
        """Add the classes that `assign_clusters` finds in `data`, as `new-1`, `new-2` and so on.

        Args:
            data: Samples of new and known classes. Their labels, if any, are not read.
            new_classes: The number of new classes. With None it is estimated.
            epochs: Unused.

        Returns:
            The predictions for `data`, and the new classes.

        Raises:
            ValueError: If the learner is not fitted, or an argument or a sample is invalid.
        """
        previous, inputs = self.get_fitted_state("discover"), self.read_inputs(data)
        validate_new_class_count(new_classes, inputs)
        embeddings, known_count = self._embed_inputs(previous, inputs), len(previous.class_registry)
        tensors = previous.copy_tensors(embeddings.device)
        clusters = self.assign_clusters(tensors, embeddings.clone(), known_count, new_classes)
        targets = torch.as_tensor(clusters, device=embeddings.device)
        if targets.shape != (len(inputs),) or targets.is_floating_point():
            raise ValueError(
                f"{type(self).__name__}.assign_clusters must return integers of shape "
                f"({len(inputs)},), got {targets.dtype} of shape {tuple(targets.shape)}"
            )
        targets, is_new = targets.long(), targets >= known_count
        cluster_ids, new_indices = targets[is_new].unique(return_inverse=True)
        targets = targets.masked_scatter(is_new, known_count + new_indices)
        registry = previous.class_registry.add_discovered_classes(len(cluster_ids))
        if (is_assigned := targets >= 0).any():
            state = self._update_state(
                previous, registry, embeddings[is_assigned], targets[is_assigned]
            )
        else:
            state = replace(previous, class_registry=registry)
        prediction = self.build_prediction(state, inputs, embeddings.split(_CHUNK_SIZE))
        discovery = Discovery.from_prediction(prediction, registry.names[known_count:])
        self._commit_state(state)
        return discovery

    def read_inputs(self, data: Data) -> Inputs:
        return read_embeddings(data) if self.backbone is None else read_images(data)

    def get_embedding_dim(self, state: EmbeddingState) -> int:
        return len(state.ood_detector.center)

    def extract_features(self, state: EmbeddingState | None, inputs: Inputs) -> Iterator[Tensor]:
        if isinstance(inputs, ImageSet):
            chunks = self.pipeline.extract_pretrained_features(inputs.sources)
            return (F.normalize(chunk.float()) for chunk in chunks)
        return self._normalize_embeddings(state, inputs)

    def load_state(self, class_registry: ClassRegistry, tensors: StateDict) -> EmbeddingState:
        method_tensors = {
            key.removeprefix(_KEY_PREFIX): tensor
            for key, tensor in tensors.items()
            if key.startswith(_KEY_PREFIX)
        }
        detector = checkpoint.decode_detector(tensors)
        return EmbeddingState(class_registry, detector, method_tensors, self._copy_unfitted())

    def _fit_state(self, data: Data, labels: Iterable[Label] | None) -> EmbeddingState:
        return self._add_labeled_samples(None, data, labels)

    def _get_current_state(self) -> EmbeddingState | None:
        state = super()._get_current_state()
        if state and state.method.settings != self.settings:
            self.state = replace(state, method=self._copy_unfitted())
        return self.state

    def _copy_unfitted(self) -> Self:
        """Return a copy without state, so that a state and its learner form no reference cycle."""
        unfitted = copy.copy(self)
        unfitted.state = None
        return unfitted

    def _embed_inputs(self, state: EmbeddingState | None, inputs: Inputs) -> Tensor:
        return concatenate_batches(self.extract_features(state, inputs), len(inputs))

    def _add_labeled_samples(
        self, previous: EmbeddingState | None, data: Data, labels: Iterable[Label] | None
    ) -> EmbeddingState:
        inputs, labels = self._read_labeled_inputs(data, labels)
        registry = previous.class_registry if previous else ClassRegistry()
        registry = registry.add_labeled_classes(labels)
        embeddings = self._embed_inputs(previous, inputs)
        targets = torch.tensor(registry.get_indices(labels), device=embeddings.device)
        return self._update_state(
            previous, registry, embeddings, targets, hash_embeddings(embeddings)
        )

    def _update_state(
        self,
        previous: EmbeddingState | None,
        registry: ClassRegistry,
        embeddings: Tensor,
        targets: Tensor,
        hashes: Tensor | None = None,
    ) -> EmbeddingState:
        """Call `update_tensors`, and check that its result can be saved and can classify."""
        name, class_count, probe = type(self).__name__, len(registry), embeddings[:2].clone()
        previous_detector = previous.ood_detector if previous else None
        detector = OODDetector.fit(previous_detector, embeddings, targets, class_count, hashes)
        tensors = previous.copy_tensors(embeddings.device) if previous else {}
        tensors = self.update_tensors(tensors, embeddings, targets, class_count)
        if not isinstance(tensors, dict):
            raise TypeError(
                f"{name}.update_tensors must return a dict, got {type(tensors).__name__}"
            )
        for key, value in tensors.items():
            if not (isinstance(key, str) and isinstance(value, Tensor)):
                raise TypeError(
                    f"{name}.update_tensors must return tensors with string keys, got "
                    f"{key!r}: {type(value).__name__}"
                )
        # A loaded tensor is contiguous, and another layout would round differently.
        tensors = {key: tensor.detach().contiguous() for key, tensor in tensors.items()}
        state = EmbeddingState(registry, detector, tensors, self._copy_unfitted())
        if state.classify(probe).probabilities.isnan().any():
            raise ValueError(f"{name}.compute_logits returned NaN or infinity after the update")
        return state


def _lacks_outliers(detector: OODDetector, embeddings: Tensor) -> bool:
    """Return whether `embeddings` have no more outliers than samples of known classes would.

    The count estimate alone can mistake the structure within a known class for new classes.
    """
    threshold = detector.compute_threshold(_OUTLIER_RATE)
    outlier_count = int((detector.score_samples(embeddings) < threshold).sum())
    return math.isfinite(threshold) and outlier_count <= _OUTLIER_RATE * len(embeddings)
