"""FineFMPL: few-shot classes from a visual probe and prompts generated from prototypes."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fastowl.backbones.backbone import Backbone
from fastowl.cache.hashing import hash_sources
from fastowl.cache.views import CachedViews
from fastowl.data.readers import Data
from fastowl.data.samples import ImageSet
from fastowl.learners import checkpoint
from fastowl.learners.base import Learner
from fastowl.learners.class_registry import ClassRegistry
from fastowl.learners.cost import CostEstimate, SessionSize
from fastowl.learners.finefmpl.classifier import (
    CLASSIFIER_KEYS,
    GLOBAL_LEVEL,
    LEVEL_COUNT,
    LEVEL_PREFIXES,
    PROBE_PREFIX,
    FineFMPLState,
    PrototypeClassifier,
)
from fastowl.learners.finefmpl.modes import Mode, PromptLearningMode, ZeroShotMode
from fastowl.learners.finefmpl.pathways import LEVEL_HEAD_KEYS, LevelHead, tokenize_class_prompts
from fastowl.learners.finefmpl.probe import (
    PROBE_KEYS,
    Probe,
    create_inference_extractor,
    create_training_extractor,
    get_prototype_tokens,
)
from fastowl.learners.hashing import truncate_digests
from fastowl.stats.class_statistics import compute_class_sums
from fastowl.stats.ood import OODDetector
from fastowl.training.config import Schedule
from fastowl.training.precision import reset_torch_modes
from fastowl.training.trainer import Trainer
from fastowl.utils.typing import Label, PathLike, StateDict
from fastowl.utils.validation import (
    Interval,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    validate_choice,
)

PAPER_PRESETS: dict[str, dict[str, Any]] = {
    "cifar100": {"alpha": 2.0, "beta": 1.0, "epochs": 30},
    "cub200": {"alpha": 0.5, "beta": 1.5, "epochs": 50},
    "mini-imagenet": {"alpha": 0.5, "beta": 0.5, "epochs": 30},
}


@dataclass(eq=False)
class FineFMPL(Learner[FineFMPLState]):
    """Learns classes from labeled images, then others from a few images each. CLIP stays frozen.

    The defaults were selected on held-out training images; `paper` gives the published settings.
    See also `Learner`.

    Args:
        fitting: The schedule of `fit`. Its `block_rate` applies to the class tokens.
        teaching: The schedule of `teach`. With `rate=0`, only the taught classes' tokens train.
        alpha: Weight of the object level, relative to the global level.
        beta: Weight of the visual pathway, relative to the text pathway.
        whitened_weight: Weight of the whitened cosine to each class's mean global feature, which
            is added to the ensemble's log-probabilities. It applies only with the global level's
            visual pathway. The paper has no such term.
        probe_depth: The index of the first block that sees the probe. The paper uses 0; -1, the
            last block, trains much faster.
        probe_images: The probe trains on up to this many images of `fit`, once each. It is then
            frozen, so that its features are computed once. With None it always trains.
        levels: The levels to use (table 3).
        pathways: The pathways to use (table 3).
        zero_shot: Train nothing, and predict as CLIP does with "a photo of a [class]."
        views: The maximum number of stored views per image. Classes of 50 or more images get one.
    """

    architecture_settings: ClassVar[tuple[str, ...]] = (
        "probe_depth",
        "zero_shot",
        "whitened_weight",
    )

    backbone: Backbone | PathLike = "clip-vit-b16"
    _: KW_ONLY
    fitting: Schedule = Schedule(
        epochs=4, rate=1e-3, block_rate=1e-3, batch_size=32, optimiser="adamw", epsilon=1e-4
    )
    teaching: Schedule = Schedule(
        epochs=10,
        rate=0.0,
        block_rate=1e-3,
        batch_size=256,
        optimiser="adamw",
        epsilon=1e-4,
        split_small_sets=False,
    )
    alpha: NonNegativeFloat = 1.0
    beta: NonNegativeFloat = 1.0
    whitened_weight: NonNegativeFloat = 10.0
    probe_depth: int = 0
    probe_images: NonNegativeInt | None = 3200
    levels: Literal["both", "global", "object"] = "both"
    pathways: Literal["both", "text", "visual"] = "both"
    zero_shot: bool = False
    views: PositiveInt = 1

    @classmethod
    def paper(cls, dataset: str = "cifar100", **settings: Any) -> Self:
        """Return a learner with the paper's settings.

        Args:
            dataset: "cifar100", "cub200" or "mini-imagenet".
            **settings: Override the paper's settings.

        Returns:
            An unfitted learner.

        Raises:
            ValueError: If the paper has no settings for `dataset`.
        """
        preset = PAPER_PRESETS[validate_choice("dataset", dataset, PAPER_PRESETS)]
        paper_settings = {
            "fitting": replace(cls.teaching, epochs=preset["epochs"], rate=1e-3),
            "teaching": replace(cls.teaching, rate=1e-4),
            "alpha": preset["alpha"],
            "beta": preset["beta"],
            "whitened_weight": 0.0,
            "probe_images": None,
            "views": 10,
        }
        return cls(**paper_settings | settings)

    @classmethod
    def create_paper_preset(cls, dataset: str | None = None) -> Self:
        return cls.paper(dataset) if dataset in PAPER_PRESETS else cls.paper()

    @classmethod
    def from_record(
        cls, record: Mapping[str, Any], backbone: Backbone | PathLike | None, **options: Any
    ) -> Self:
        # A file without `whitened_weight` was saved without that term, and keeps its predictions.
        settings = {"whitened_weight": 0.0, **record["settings"]}
        return super().from_record({**record, "settings": settings}, backbone, **options)

    @reset_torch_modes
    def teach(self, data: Data, labels: Iterable[Label] | None = None) -> Self:
        """Add classes from a few labeled images each, or add images to existing classes.

        Args:
            data: The images.
            labels: One string or integer per image. Defaults to the labels in `data`.

        Returns:
            The learner.

        Raises:
            ValueError: If the learner is not fitted, or an image is unreadable or has no label.
        """
        self._commit_state(self._run_session(self.get_fitted_state("teach"), data, labels))
        return self

    def extract_features(self, state: FineFMPLState, inputs: ImageSet) -> Iterator[Tensor]:
        mode = self._create_mode()
        encode = mode.build_encoder(state.probe)
        return self.pipeline.extract_cached_features(
            inputs.sources,
            lambda batch: encode(batch).flatten(1),
            mode.hash_weights(state.probe),
            create_inference_extractor(self.loaded_backbone, state.probe.depth),
        )

    def load_state(self, class_registry: ClassRegistry, tensors: StateDict) -> FineFMPLState:
        generator, device = torch.Generator(), self.loaded_backbone.device
        probe, level_heads = self._create_modules(self._create_mode().probe_depth, generator)
        checkpoint.load_module_state(probe, PROBE_KEYS, PROBE_PREFIX, tensors)
        for head, prefix in zip(level_heads, LEVEL_PREFIXES, strict=True):
            head.add_classes(len(class_registry), generator)
            checkpoint.load_module_state(head, LEVEL_HEAD_KEYS, prefix, tensors)
        attributes = checkpoint.decode_attributes(tensors, CLASSIFIER_KEYS)
        attributes = {name: tensor.to(device) for name, tensor in attributes.items()}
        classifier = PrototypeClassifier(level_heads=level_heads, **attributes)
        ood_detector = checkpoint.decode_detector(tensors)
        return FineFMPLState(class_registry, ood_detector, probe, classifier, self.whitened_weight)

    def estimate_cost(self, sessions: Sequence[SessionSize]) -> CostEstimate:
        self.validate_settings()
        mode = self._create_mode()
        return CostEstimate(
            training_cost=mode.estimate_training_cost(sessions),
            view_counts=[mode.get_view_count(x.image_count // x.class_count) for x in sessions],
            training_extractor=create_training_extractor(self.loaded_backbone, mode.probe_depth),
            inference_extractor=create_inference_extractor(self.loaded_backbone, mode.probe_depth),
        )

    def _fit_state(self, data: Data, labels: Iterable[Label] | None) -> FineFMPLState:
        return self._run_session(None, data, labels)

    def _run_session(
        self, previous: FineFMPLState | None, data: Data, labels: Iterable[Label] | None
    ) -> FineFMPLState:
        """Return the state after a labeled session. `previous` is not modified."""
        images, labels = self._read_labeled_inputs(data, labels)
        mode, backbone = self._create_mode(), self.loaded_backbone
        registry = previous.class_registry if previous else ClassRegistry()
        generator = self._create_generator(registry.session_count)
        registry = registry.add_labeled_classes(labels)
        targets = torch.tensor(registry.get_indices(labels), device=backbone.device)
        view_count = mode.get_view_count(int(targets.unique(return_counts=True)[1].median()))
        extractor = create_training_extractor(backbone, mode.probe_depth)
        sources = hash_sources(images.sources)
        views = self.store.open_views(extractor, sources, view_count, self.progress)

        if previous:
            probe = previous.probe.copy_trainable()
            level_heads = copy.deepcopy(previous.classifier.level_heads)
        else:
            probe, level_heads = self._create_modules(mode.probe_depth, generator)
        for head in level_heads:
            head.add_classes(len(registry), generator)
        classifier = PrototypeClassifier(
            level_heads=level_heads,
            feature_sums=self._compute_feature_sums(views, targets, len(registry)),
            token_ids=tokenize_class_prompts(self.pipeline.load_text_encoder(), registry.names),
            text_prototypes=mode.initialize_text_prototypes(registry.names),
            ensemble_weights=mode.ensemble_weights.to(backbone.device),
        )
        if previous:
            _merge_previous_classes(classifier, previous.classifier)

        trainer = Trainer(views, generator, self.progress)
        encode, classifier = mode.train_session(
            trainer, probe, classifier, targets, is_first_session=previous is None
        )
        global_features = views.encode_center_crops(encode)[:, GLOBAL_LEVEL]
        previous_detector = previous.ood_detector if previous else None
        detector = OODDetector.fit(
            previous_detector,
            global_features,
            targets,
            len(registry),
            truncate_digests(sources.hashes),
        )
        return FineFMPLState(registry, detector, probe, classifier, self.whitened_weight)

    def _compute_feature_sums(
        self, views: CachedViews, targets: Tensor, class_count: int
    ) -> Tensor:
        """Return section 3.2's visual prototypes (K, 2, E), before their normalization."""
        tokens = views.encode_all_views(get_prototype_tokens).mean(1)
        features = F.normalize(self.loaded_backbone.last_block.project_features(tokens), dim=2)
        sums, _ = compute_class_sums(features.flatten(1), targets, class_count)
        return sums.view(class_count, LEVEL_COUNT, -1)

    def _create_modules(
        self, probe_depth: int, generator: torch.Generator
    ) -> tuple[Probe, list[LevelHead]]:
        backbone = self.loaded_backbone
        token_dim, embed_dim = self.pipeline.load_text_encoder().projection.shape
        level_heads = [LevelHead(embed_dim, token_dim, generator) for _ in range(LEVEL_COUNT)]
        probe = Probe(backbone, probe_depth, generator)
        return probe, [head.to(backbone.device) for head in level_heads]

    def _create_mode(self) -> Mode:
        backbone, text_encoder = self.loaded_backbone, self.pipeline.load_text_encoder()
        block_count = len(backbone.trunk.blocks)
        if self.probe_depth not in (valid_depths := Interval(-block_count, block_count)):
            raise ValueError(f"probe_depth must be {valid_depths}, got {self.probe_depth}")
        if self.zero_shot:
            return ZeroShotMode(backbone, text_encoder)
        level_weights = {"both": [1, self.alpha], "global": [1, 0], "object": [0, 1]}
        pathway_weights = {"both": [1, self.beta], "text": [1, 0], "visual": [0, 1]}
        return PromptLearningMode(
            backbone=backbone,
            text_encoder=text_encoder,
            probe_depth=int(self.probe_depth) % block_count,
            ensemble_weights=torch.outer(
                torch.tensor(level_weights[self.levels], dtype=torch.float32),
                torch.tensor(pathway_weights[self.pathways], dtype=torch.float32),
            ),
            fitting=self.fitting,
            teaching=self.teaching,
            probe_images=self.probe_images,
            max_view_count=int(self.views),
        )


def _merge_previous_classes(classifier: PrototypeClassifier, previous: PrototypeClassifier) -> None:
    """Add the earlier sessions' sums in place, and keep their prompts, even after a rename."""
    known_count = len(previous.feature_sums)
    classifier.feature_sums[:known_count] += previous.feature_sums
    classifier.token_ids[:known_count] = previous.token_ids
    classifier.text_prototypes[:known_count] = previous.text_prototypes
