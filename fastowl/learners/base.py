"""The base class of all learners."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Annotated, Any, ClassVar, NamedTuple, Protocol, Self, runtime_checkable

import torch
from torch import Tensor

from fastowl.backbones.backbone import Backbone, BackboneSpec
from fastowl.cache.embeddings import EmbeddingCache
from fastowl.cache.view_store import ViewStore
from fastowl.data.labels import attach_labels
from fastowl.data.readers import Data, read_images
from fastowl.data.samples import EmbeddingSet, Inputs, normalize_label
from fastowl.data.transforms import ResizeMode
from fastowl.learners import checkpoint, tracing
from fastowl.learners.class_registry import ClassRegistry
from fastowl.learners.cost import CostEstimate, SessionSize
from fastowl.learners.model_file import Checkpoint, write_model
from fastowl.learners.naming import assign_class_names
from fastowl.learners.outputs import Discovery, Prediction
from fastowl.learners.pipeline import FeaturePipeline
from fastowl.learners.registry import get_learner_name
from fastowl.stats.metrics import HungarianMatching, Scores
from fastowl.stats.ood import OODDetector
from fastowl.training.precision import reset_torch_modes
from fastowl.utils.typing import Label, PathLike, StateDict
from fastowl.utils.validation import Interval, validate_fields, validate_integer, validate_value

FalsePositiveRate = Annotated[float, Interval(0, 1)]
# These describe the machine and not the model, so they are not saved.
_RUNTIME_OPTIONS = ("backbone", "store", "cache", "progress")


class Classification(NamedTuple):
    """Each sample's best classes and their probabilities, (N, k); and its OOD score, (N,)."""

    class_indices: Tensor
    probabilities: Tensor
    familiarity: Tensor

    @staticmethod
    def from_probabilities(
        probabilities: Tensor, familiarity: Tensor, top_k: int
    ) -> "Classification":
        """Keep the `top_k` largest of each sample's (N, K) `probabilities`."""
        top = probabilities.topk(top_k, dim=1)
        return Classification(top.indices, top.values, familiarity)


@dataclass(frozen=True)
class LearnerState(ABC):
    """Everything that a learner has learned.

    A method builds a new state and assigns it last, so a failure leaves the learner unchanged.
    """

    class_registry: ClassRegistry

    @abstractmethod
    def state_dict(self) -> StateDict:
        """Return the tensors to save, by file key."""

    @abstractmethod
    def classify(self, features: Tensor, top_k: int = 1) -> Classification:
        """Classify one (N, D) chunk from `Learner.extract_features`; `top_k` is at most K."""

    @abstractmethod
    def compute_threshold(self, false_positive_rate: float) -> float:
        """Return the familiarity that this fraction of known-class samples fall below."""


@dataclass(frozen=True)
class CalibratedState(LearnerState):
    """A state whose familiarity comes from an `OODDetector`."""

    ood_detector: OODDetector

    def state_dict(self) -> StateDict:
        return checkpoint.encode_detector(self.ood_detector)

    def compute_threshold(self, false_positive_rate: float) -> float:
        return self.ood_detector.compute_threshold(false_positive_rate)


@runtime_checkable
class SupportsDiscover(Protocol):
    """A learner that adds classes from unlabeled data."""

    def discover(
        self, data: Data, new_classes: int | None = None, *, epochs: int | None = None
    ) -> Discovery:
        """Add the classes that are new in `data`."""


@runtime_checkable
class SupportsTeach(Protocol):
    """A learner that adds classes from labeled data."""

    def teach(self, data: Data, labels: Iterable[Label] | None = None) -> Self:
        """Add classes, or add samples to existing classes."""


@dataclass(eq=False)
class Learner[S: LearnerState](ABC):
    """The settings and methods that all learners share.

    The constructor only stores settings. Every method checks them first, against their annotations.

    Args:
        backbone: A `Backbone`, or its name or directory.
        false_alarms: The fraction of known-class samples that `predict` flags as unknown.
        store: The memory and disk budget for views during training.
        cache: Keeps embeddings between calls.
        seed: Seeds all random draws.
        progress: Whether to show progress bars. With None, only on a terminal.
    """

    # Whether `backbone=None` makes the learner read embeddings in place of images.
    accepts_embeddings: ClassVar[bool] = False
    # The resize mode of a new learner whose `backbone` is a name. None is the published transform.
    default_resize_mode: ClassVar[ResizeMode | None] = None
    # Settings that determine the structure of the state. A change to one requires `fit`.
    architecture_settings: ClassVar[tuple[str, ...]] = ()

    backbone: Backbone | PathLike | None = None
    _: KW_ONLY
    false_alarms: FalsePositiveRate = 0.05
    store: ViewStore = field(default_factory=ViewStore)
    cache: EmbeddingCache = field(default_factory=EmbeddingCache)
    seed: Annotated[int, Interval(-(2**63), 2**64)] = 0
    progress: bool | None = None

    state: S | None = field(default=None, init=False, repr=False)
    # The backbone that `state` was fitted with.
    backbone_spec: BackboneSpec | None = field(default=None, init=False, repr=False)
    # The values of `backbone` and of the architecture settings when `state` was built.
    _fitted_settings: dict[str, Any] = field(default_factory=dict, init=False, repr=False)
    _loaded_backbones: dict[object, Backbone] = field(default_factory=dict, init=False, repr=False)

    @property
    def classes(self) -> list[Label]:
        """The class names in session order; within a labeled session, in sorted order."""
        return list(self.state.class_registry.names) if self.state else []

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that are saved with the learner."""
        names = [x.name for x in fields(self) if x.repr and x.name not in _RUNTIME_OPTIONS]
        return {name: getattr(self, name) for name in names}

    @property
    def pipeline(self) -> FeaturePipeline:
        """The feature pipeline for the current `backbone`, `store`, `cache` and `progress`."""
        is_bound = self.state is not None or not self._has_changed("backbone")
        return FeaturePipeline(
            learner_name=type(self).__name__,
            source=self.backbone,
            spec=self.backbone_spec if is_bound else None,
            loaded_backbones=self._loaded_backbones,
            resize_mode=self.default_resize_mode,
            store=self.store,
            cache=self.cache,
            show_progress=self.progress,
        )

    @property
    def loaded_backbone(self) -> Backbone:
        """`backbone` as a `Backbone`, which is loaded on first use."""
        return self.pipeline.load_backbone()

    @classmethod
    def create_paper_preset(cls, dataset: str | None = None) -> Self:
        """Return a learner with its paper's settings for `dataset`, or else with its defaults."""
        return cls()

    def get_protocol_settings(self) -> dict[str, Any]:
        """Return the settings that the papers' protocols require, which forbid stored samples.

        `bench` applies them, except for those that `--set` names.
        """
        return {}

    def validate_settings(self) -> None:
        """Check the type and range of every setting, without loading the backbone.

        Raises:
            ValueError: If a setting is invalid.
        """
        runtime_options = {name: getattr(self, name) for name in _RUNTIME_OPTIONS}
        validate_fields(type(self), self.settings | runtime_options)

    @reset_torch_modes
    def fit(self, data: Data, labels: Iterable[Label] | None = None) -> Self:
        """Discard the current classes, and learn those of labeled `data`.

        Args:
            data: The training samples; see docs/input.md.
            labels: One string or integer per sample. Defaults to the labels in `data`.

        Returns:
            The learner.

        Raises:
            ValueError: If a setting is invalid, or a sample is unreadable or has no label.
        """
        self.validate_settings()
        # A copy without state accepts a new backbone, and a failure leaves `self` unchanged.
        unfitted = copy.copy(self)
        unfitted.state = None
        self._commit_state(unfitted._fit_state(data, labels), unfitted.pipeline)
        return self

    @reset_torch_modes
    def predict(
        self, data: Data, *, false_alarms: float | None = None, top_k: int | None = None
    ) -> Prediction:
        """Classify each input, and flag those that belong to no known class.

        Args:
            data: The inputs. The files of a directory are sorted by path.
            false_alarms: Overrides the setting for this call.
            top_k: Also return this many best classes for each input, or all if there are fewer.

        Returns:
            The predictions, in input order.

        Raises:
            ValueError: If the learner is not fitted, or an argument or an input is invalid.
        """
        state = self.get_fitted_state("predict")
        if false_alarms is not None:
            validate_value("false_alarms", false_alarms, FalsePositiveRate)
        if top_k is not None:
            top_k = min(validate_integer("top_k", top_k, 1), len(state.class_registry))
        inputs = self.read_inputs(data)
        features = self.extract_features(state, inputs)
        return self.build_prediction(state, inputs, features, false_alarms, top_k)

    def evaluate(self, data: Data, labels: Iterable[Label] | None = None) -> Scores:
        """Compute All, Known, Novel and per-class accuracy, and the AUROC of unknown detection.

        Discovered classes are mapped to true classes by one Hungarian matching, and the others by
        name. A true class is Known if its match is from the first session or precedes the latest.

        Args:
            data: The test samples.
            labels: One true label per sample. Defaults to the labels in `data`.

        Returns:
            The scores in percent. For the AUROC, a true class without a match is unknown.

        Raises:
            ValueError: If the learner is not fitted, or a sample is unreadable or has no label.
        """
        registry = self.get_fitted_state("evaluate").class_registry
        inputs, true_labels = self._read_labeled_inputs(data, labels)
        prediction = self.predict(inputs)
        matching = self.match_labels(true_labels, prediction.labels)
        first_novel_session = max(1, registry.session_count - 1)
        known_classes = {x.name for x in registry.classes if x.session < first_novel_session}
        return matching.compute_scores(
            {x for x in set(true_labels) if matching.label_mapping.get(x) not in known_classes},
            prediction.familiarity,
        )

    def rename(self, names: Mapping[Label, Label]) -> Self:
        """Rename classes.

        Args:
            names: A mapping from current to new name, such as `{"new-1": "wren"}`.

        Returns:
            The learner.

        Raises:
            ValueError: If a class does not exist, or two classes would share a name.
        """
        state = self.get_fitted_state("rename")
        new_names = {normalize_label(old): normalize_label(new) for old, new in names.items()}
        self.state = replace(state, class_registry=state.class_registry.rename_classes(new_names))
        return self

    @reset_torch_modes
    def suggest_names(
        self,
        data: Data,
        vocabulary: Iterable[str],
        *,
        images: Data | None = None,
        clip: Backbone | PathLike = "clip-vit-b16",
    ) -> dict[Label, str]:
        """Choose a distinct name for each discovered class, from its typical images in `data`.

        Args:
            data: Inputs that include samples of the discovered classes.
            vocabulary: The candidate names. Those that already name a class are ignored.
            images: If `data` is embeddings, the images that they were computed from.
            clip: The CLIP model that compares the images with the names.

        Returns:
            A mapping for `rename`.

        Raises:
            ValueError: If `vocabulary` has no unused name, or `images` and `data` differ in length.
        """
        registry = self.get_fitted_state("suggest_names").class_registry
        candidates = [name for name in dict.fromkeys(vocabulary) if name not in registry.names]
        if isinstance(vocabulary, str) or not candidates:
            raise ValueError("vocabulary must be a list with at least one name that no class has")
        inputs = self.read_inputs(data)
        image_set = read_images(inputs if images is None else images)
        if len(image_set) != len(inputs):
            raise ValueError(f"got {len(image_set)} images for {len(inputs)} embeddings")
        discovered_names = [info.name for info in registry.classes if info.discovered]
        typical = self.predict(inputs).select_typical_indices(discovered_names)
        images_by_class = {
            name: image_set.select(indices).sources for name, indices in typical.items() if indices
        }
        if not images_by_class:
            return {}
        clip = clip if isinstance(clip, Backbone) else Backbone(clip)
        return assign_class_names(images_by_class, candidates, clip)

    def save(self, path: PathLike) -> None:
        """Write a model file for `fastowl.load`, replacing any file at `path` atomically.

        Args:
            path: The file to write.

        Raises:
            ValueError: If the learner is not fitted, or a setting is invalid.
            OSError: If the file cannot be written.
        """
        state = self.get_fitted_state("save")
        record = {
            "learner": get_learner_name(type(self)),
            "settings": checkpoint.encode_settings(self.settings),
            "backbone": checkpoint.encode_backbone_spec(self.pipeline.get_backbone_spec()),
            **checkpoint.encode_class_registry(state.class_registry),
        }
        write_model(path, Checkpoint(record, state.state_dict()))

    @reset_torch_modes
    def export(self, path: PathLike, *, false_alarms: float | None = None) -> None:
        """Write `predict` as a model that runs without fastowl; see docs/export.md.

        The model maps preprocessed images (B, 3, H, W), or embeddings (B, D) if there is no
        backbone, to `probabilities` (B, K) in the order of `classes` and `unknown` (B,).

        Args:
            path: An `.onnx` or `.pt2` file. Any existing file is replaced atomically.
            false_alarms: Overrides the setting for the exported threshold.

        Raises:
            ValueError: If the learner is not fitted, an argument is invalid, or the prediction is
                not a tensor function that the format can express.
            OSError: If the file cannot be written.
        """
        self.get_fitted_state("export")
        rate = self.false_alarms if false_alarms is None else false_alarms
        validate_value("false_alarms", rate, FalsePositiveRate)
        for name in ("predict", "build_prediction"):
            if getattr(type(self), name) is not getattr(Learner, name):
                raise ValueError(
                    f"cannot export {type(self).__name__}: it overrides {name}, but only "
                    "extract_features and the state's classify are traced"
                )
        tracing.export_learner(self, path, rate)

    # Methods that a subclass implements.

    @abstractmethod
    def _fit_state(self, data: Data, labels: Iterable[Label] | None) -> S:
        """Return the state after the first labeled session."""

    @abstractmethod
    def extract_features(self, state: S, inputs: Any) -> Iterator[Tensor]:
        """Yield the (N, D) chunks that `state.classify` takes, in the order of `inputs`."""

    @abstractmethod
    def load_state(self, class_registry: ClassRegistry, tensors: StateDict) -> S:
        """Invert `LearnerState.state_dict`, on the current backbone."""

    def get_embedding_dim(self, state: S) -> int:
        """Return the width of the inputs of a learner without a backbone, for `export`."""
        raise ValueError(
            f"cannot export {type(self).__name__} without a backbone: it does not implement "
            "get_embedding_dim"
        )

    def estimate_cost(self, sessions: Sequence[SessionSize]) -> CostEstimate:
        """Estimate the work of `fit` on `sessions[0]` and of one update per later session.

        The default is one trunk pass per image, and no training.
        """
        self.validate_settings()
        extractor = self.pipeline.create_trunk_extractor()
        return CostEstimate(
            training_cost=0.0,
            view_counts=[1] * len(sessions),
            training_extractor=extractor,
            inference_extractor=extractor,
        )

    # Steps of the public methods, which subclasses, reports and the loader also use.

    @classmethod
    def from_record(
        cls, record: Mapping[str, Any], backbone: Backbone | PathLike | None, **options: Any
    ) -> Self:
        """Return a learner with the settings and backbone of a model file, but no state yet."""
        spec = checkpoint.decode_backbone_spec(record["backbone"])
        if backbone is not None and spec is None:
            raise ValueError("this learner was fitted on embeddings, so it takes no backbone")
        settings = checkpoint.decode_settings(record["settings"], cls, cls().settings)
        learner = cls(backbone or (spec.name if spec else None), **settings, **options)
        learner.validate_settings()
        learner._bind_settings(spec)
        return learner

    def get_fitted_state(self, method_name: str) -> S:
        """Validate the settings and return the state.

        Raises:
            ValueError: If the learner is not fitted, or a setting is invalid or contradicts the
                state.
        """
        state = self._get_current_state()
        if state is None:
            raise ValueError(f"call fit on labeled images before {method_name}")
        return state

    def read_inputs(self, data: Data) -> Inputs:
        """Read `data` into the input type that this learner takes."""
        return read_images(data)

    @torch.no_grad()
    def build_prediction(
        self,
        state: S,
        inputs: Inputs,
        features: Iterable[Tensor],
        false_alarms: float | None = None,
        top_k: int | None = None,
    ) -> Prediction:
        """Classify `features`, the chunks that `extract_features` yields for `inputs`."""
        chunks = (state.classify(chunk, top_k or 1) for chunk in features)
        result, names = (
            _concatenate_classifications(chunks, len(inputs)),
            state.class_registry.names,
        )
        probabilities = result.probabilities.float().cpu().numpy()
        familiarity = result.familiarity.float().cpu().numpy()
        rate = self.false_alarms if false_alarms is None else false_alarms
        return Prediction(
            labels=[names[index] for index in result.class_indices[:, 0].tolist()],
            scores=probabilities[:, 0].copy(),
            unknown=familiarity < state.compute_threshold(rate),
            familiarity=familiarity,
            inputs=inputs.names,
            top_labels=[[names[index] for index in row] for row in result.class_indices.tolist()]
            if top_k
            else None,
            top_scores=probabilities if top_k else None,
        )

    def match_labels(
        self, true_labels: Sequence[Label], predicted_labels: Sequence[Label]
    ) -> HungarianMatching:
        """Match true labels to classes. A class that was labeled or renamed matches by name.

        Raises:
            ValueError: If the labels equal class names only after conversion to strings.
        """
        classes = self.get_fitted_state("evaluate").class_registry.classes
        fixed_labels, label_set = {x.name for x in classes if not x.discovered}, set(true_labels)
        if fixed_labels.isdisjoint(label_set) and {*map(str, fixed_labels)} & {
            *map(str, label_set)
        }:
            raise ValueError("the labels and the classes differ in type, as '1' and 1 do")
        return HungarianMatching(true_labels, predicted_labels, fixed_labels)

    def _normalize_embeddings(self, state: S | None, inputs: EmbeddingSet) -> Iterator[Tensor]:
        """Yield L2-normalized chunks of `inputs`, whose width must be that of any `state`."""
        actual_dim = inputs.embeddings.shape[1]
        if state and (expected_dim := self.get_embedding_dim(state)) != actual_dim:
            raise ValueError(f"embeddings must have width {expected_dim}, got {actual_dim}")
        return inputs.iterate_normalized_chunks()

    def _read_labeled_inputs(
        self, data: Data, labels: Iterable[Label] | None
    ) -> tuple[Any, list[Label]]:
        """Return the inputs of `data` and one label for each."""
        inputs, label_list = attach_labels(self.read_inputs(data), labels)
        if labels is None:
            # Manifests and directory names are text, so "3" there denotes an existing class 3.
            names = set(self.classes)
            name_by_text: dict[Label, Label] = {str(x): x for x in names if str(x) not in names}
            label_list = [name_by_text.get(label, label) for label in label_list]
        return inputs, label_list

    def _create_generator(self, session_index: int) -> torch.Generator:
        return torch.Generator().manual_seed((int(self.seed) * 1000 + session_index) % 2**64)

    @reset_torch_modes
    def _get_current_state(self) -> S | None:
        """Validate the settings, and return the state for the current `backbone`, if any."""
        self.validate_settings()
        if (state := self.state) is None:
            return None
        for name in filter(self._has_changed, self.architecture_settings):
            raise ValueError(
                f"{name} is {getattr(self, name)!r}, but the learner was fitted with "
                f"{self._fitted_settings[name]!r}; restore it, or call fit again"
            )
        if self._has_changed("backbone"):
            if (self.backbone is None) != (self.backbone_spec is None):
                raise ValueError(
                    f"backbone is {self.backbone!r}, but the learner was fitted on "
                    f"{'images' if self.backbone_spec else 'embeddings'}; restore it, or call fit "
                    "again"
                )
            # Loading checks the weights. The state is then rebuilt on the new device and dtype.
            self.pipeline.load_backbone()
            self._commit_state(self.load_state(state.class_registry, state.state_dict()))
        return self.state

    def _commit_state(self, state: S, pipeline: FeaturePipeline | None = None) -> None:
        """Assign `state`, which `pipeline` (by default, the current one) was used to build."""
        self._bind_settings((pipeline or self.pipeline).get_backbone_spec())
        self.state = state

    def _bind_settings(self, backbone_spec: BackboneSpec | None) -> None:
        names = ("backbone", *self.architecture_settings)
        self._fitted_settings = {name: getattr(self, name) for name in names}
        self.backbone_spec = backbone_spec

    def _has_changed(self, name: str) -> bool:
        """Return whether the setting `name` was assigned another value since the last session."""
        value = getattr(self, name)
        return bool(self._fitted_settings.get(name, value) != value)


def validate_new_class_count(new_classes: int | None, inputs: Inputs) -> None:
    """Check the `new_classes` argument of `discover`.

    Raises:
        TypeError: If it is neither None nor an integer.
        ValueError: If it is negative or exceeds the number of inputs.
    """
    if new_classes is not None and validate_integer("new_classes", new_classes, 0) > len(inputs):
        raise ValueError(f"new_classes is {new_classes}, but data has only {len(inputs)} inputs")


def _concatenate_classifications(chunks: Iterable[Classification], total: int) -> Classification:
    """Copy `chunks` into preallocated tensors; a list of small tensors would fragment the heap."""
    outputs: list[Tensor] = []
    start = 0
    for chunk in chunks:
        outputs = outputs or [values.new_empty(total, *values.shape[1:]) for values in chunk]
        for output, values in zip(outputs, chunk, strict=True):
            output[start : start + len(values)] = values
        start += len(chunk.class_indices)
    return Classification(*outputs)
