"""Base-CGCD: SimGCD with head expansion and feature distillation (DMCL, section 3.2)."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastowl import ops
from fastowl.backbones.backbone import Backbone
from fastowl.cache.views import Batch, BatchEncoder
from fastowl.data.readers import Data, read_images
from fastowl.data.samples import ImageSet
from fastowl.learners import checkpoint
from fastowl.learners.base import Learner, validate_new_class_count
from fastowl.learners.cgcd.class_count import estimate_new_class_count
from fastowl.learners.cgcd.head_expansion import (
    initialize_new_prototypes,
    reset_small_class_prototypes,
)
from fastowl.learners.cgcd.model import MODEL_KEYS, STUDENT_TEMPERATURE, CGCDModel
from fastowl.learners.cgcd.state import MODEL_PREFIX, STATISTICS_KEYS, CGCDFeatures, CGCDState
from fastowl.learners.cgcd.text_branch import TextBranch
from fastowl.learners.class_registry import ClassRegistry
from fastowl.learners.cost import CostEstimate, SessionSize
from fastowl.learners.outputs import Discovery
from fastowl.stats.class_statistics import compute_class_means
from fastowl.stats.ood import OODDetector
from fastowl.training.config import Schedule
from fastowl.training.precision import reset_torch_modes
from fastowl.training.trainer import LossFunction, StepContext, Trainer
from fastowl.utils.typing import Group, Label, PathLike, StateDict
from fastowl.utils.validation import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

_INFO_NCE_TEMPERATURE = 1.0
_SUPCON_TEMPERATURE = 0.07
_SUPCON_WEIGHT = 0.35
# The cost of training on one stored view, in trunk passes.
_VIEW_TRAINING_COST = 1 / 80


@dataclass(eq=False)
class BaseCGCD(Learner[CGCDState]):
    """Learns classes from labeled images, then discovers others in unlabeled images.

    Only the backbone's last block and the layers after it are trained. The defaults were selected
    on held-out training images; `paper` gives the published settings. See also `Learner`.

    Args:
        fitting: The schedule of `fit`.
        discovery: The schedule of `discover`.
        teacher_temperature: The self-distillation temperature at the start and end of a session.
        entropy_weight: Weight of the regularizer that maximizes the mean prediction's entropy.
        distillation_weight: Weight of feature distillation from the previous session (equation 5).
        whiten: Whiten features by the labeled classes' pooled covariance.
        anchored: Freeze the known prototypes in `discover`, and initialize new ones around them.
            A known class of fewer than 64 images gets its mean as its prototype. Otherwise all
            prototypes are trained, and equation 4 initializes the new ones.
        neighbours: The number of nearest neighbors that are averaged for that initialization.
        views: Stored views per image, or "fresh" for new crops at every step.
        projector_width: The hidden size of the contrastive losses' projector.
    """

    architecture_settings: ClassVar[tuple[str, ...]] = ("whiten", "projector_width")

    backbone: Backbone | PathLike = "dino-vit-b16"
    _: KW_ONLY
    fitting: Schedule = Schedule(epochs=4, rate=0.1, block_rate=0.003)
    discovery: Schedule = Schedule(epochs=5, rate=0.03, block_rate=0.001)
    teacher_temperature: tuple[PositiveFloat, PositiveFloat] = (0.07, 0.04)
    entropy_weight: NonNegativeFloat = 0.15
    distillation_weight: NonNegativeFloat = 10.0
    whiten: bool = True
    anchored: bool = True
    neighbours: NonNegativeInt = 10
    views: PositiveInt | Literal["fresh"] = 2
    projector_width: PositiveInt = 2048

    @classmethod
    def paper(cls, **settings: Any) -> Self:
        """Return a learner with the paper's schedules and without fastowl's additions.

        Args:
            **settings: Override the paper's settings.

        Returns:
            An unfitted learner.
        """
        return cls(**{**cls._get_paper_settings(), **settings})

    @classmethod
    def create_paper_preset(cls, dataset: str | None = None) -> Self:
        return cls.paper()

    @reset_torch_modes
    def discover(
        self, data: Data, new_classes: int | None = None, *, epochs: int | None = None
    ) -> Discovery:
        """Add the classes that are new in `data`, as `new-1`, `new-2` and so on.

        Args:
            data: Images of new and known classes. Their labels, if any, are not read.
            new_classes: The number of new classes. With None it is estimated.
            epochs: Overrides `discovery.epochs` for this call.

        Returns:
            The predictions for `data`, and the new classes.

        Raises:
            ValueError: If the learner is not fitted, or an argument or an image is invalid.
            FloatingPointError: If training diverges.
        """
        previous = self.get_fitted_state("discover")
        schedule = self.discovery if epochs is None else replace(self.discovery, epochs=epochs)
        images = read_images(data)
        validate_new_class_count(new_classes, images)
        generator = self._create_generator(previous.class_registry.session_count)
        trainer = self.pipeline.create_trainer(images.sources, self.views, generator)
        encode_text = _memoize_text_encoder(previous.text_branch, trainer)
        encode_teacher = trainer.views.memoize_encoder(_build_encoder(previous.model, encode_text))

        model = self._expand_model(
            previous, trainer.views.encode_center_crops(encode_teacher), new_classes
        )
        encode = _build_encoder(model, encode_text)
        trainer.train(
            "Discovering",
            schedule,
            model,
            self._build_discovery_loss(model, previous, encode, encode_teacher, trainer.group),
            block_parameters=model.last_block.parameters(),
            noise_shape=self._get_noise_shape(previous),
            capturable=True,
        )

        features = trainer.views.encode_center_crops(self._build_packed_encoder(encode))
        state = _add_discovered_classes(
            previous, model, CGCDFeatures.unpack_tensor(features, model)
        )
        prediction = self.build_prediction(state, images, [features])
        new_names = state.class_registry.names[len(previous.class_registry) :]
        discovery = Discovery.from_prediction(prediction, new_names)
        self._commit_state(state)
        return discovery

    def extract_features(self, state: CGCDState, inputs: ImageSet) -> Iterator[Tensor]:
        encode_text = state.text_branch.encode if state.text_branch else None
        encode = self._build_packed_encoder(_build_encoder(state.model, encode_text))
        return self.pipeline.extract_cached_features(inputs.sources, encode, state.hash_weights())

    def load_state(self, class_registry: ClassRegistry, tensors: StateDict) -> CGCDState:
        generator, device = torch.Generator(), self.loaded_backbone.device
        text_branch, model = self._create_text_branch(generator), self._create_model(generator)
        prototype_shape = len(class_registry), model.prototypes.shape[1]
        model.prototypes = nn.Parameter(model.prototypes.new_empty(prototype_shape))
        checkpoint.load_module_state(model, MODEL_KEYS, MODEL_PREFIX, tensors)
        if text_branch:
            text_branch.load_state_dict(tensors)
        statistics = checkpoint.decode_attributes(tensors, STATISTICS_KEYS)
        statistics = {name: tensor.to(device) for name, tensor in statistics.items()}
        ood_detector = checkpoint.decode_detector(tensors)
        return CGCDState(class_registry, ood_detector, model, text_branch, **statistics)

    def estimate_cost(self, sessions: Sequence[SessionSize]) -> CostEstimate:
        estimate = super().estimate_cost(sessions)
        sample_count = self._count_labeled_epochs() * sessions[0].image_count
        sample_count += self.discovery.epochs * sum(x.image_count for x in sessions[1:])
        view_count, trunk_passes_per_view = (1, 1) if self.views == "fresh" else (self.views, 0)
        return estimate._replace(
            training_cost=2 * sample_count * (_VIEW_TRAINING_COST + trunk_passes_per_view),
            view_counts=[view_count] * len(sessions),
        )

    def _fit_state(self, data: Data, labels: Iterable[Label] | None) -> CGCDState:
        images, labels = self._read_labeled_inputs(data, labels)
        registry, generator = ClassRegistry().add_labeled_classes(labels), self._create_generator(0)
        text_branch = self._create_text_branch(generator)
        trainer = self.pipeline.create_trainer(images.sources, self.views, generator)
        targets = torch.tensor(registry.get_indices(labels), device=trainer.backbone.device)
        if text_branch:
            text_branch.fit(trainer, images, registry.names, targets)

        encode_text = _memoize_text_encoder(text_branch, trainer)
        pretrained_features = trainer.views.encode_center_crops(self._encode_pretrained)
        text_features = trainer.views.encode_center_crops(encode_text) if encode_text else None
        model = self._create_model(generator)
        model.initialize_from_features(pretrained_features, text_features, targets, len(registry))
        encode = _build_encoder(model, encode_text)
        trainer.train(
            "Learning classes",
            self.fitting,
            model,
            _build_supervised_loss(model, encode, targets, trainer.group),
            block_parameters=model.last_block.parameters(),
            capturable=True,
        )

        features = trainer.views.encode_center_crops(encode)
        class_means = compute_class_means(features, targets, len(registry))
        return CGCDState(
            class_registry=registry,
            ood_detector=OODDetector.fit(None, pretrained_features, targets, len(registry)),
            model=model,
            text_branch=text_branch,
            class_means=class_means,
            feature_std=(features - class_means[targets]).square().mean().sqrt(),
        )

    # Extension points.

    @classmethod
    def _get_paper_settings(cls) -> dict[str, Any]:
        return {
            "fitting": Schedule(epochs=100, rate=0.1, block_rate=0.1),
            "discovery": Schedule(epochs=30, rate=0.1, block_rate=0.1),
            "entropy_weight": 1.0,
            "distillation_weight": 1.0,
            "whiten": False,
            "anchored": False,
            "neighbours": 0,
        }

    def _compute_regularization(
        self, mean_prediction: Tensor, prototypes: Tensor, previous: CGCDState, noise: Tensor
    ) -> Tensor:
        """Return the discovery loss's regularizer, given the batch's `mean_prediction` (K,)."""
        return self.entropy_weight * compute_negative_entropy(mean_prediction)

    def _get_noise_shape(self, previous: CGCDState) -> tuple[int, ...]:
        """Return the shape of the `noise` that `_compute_regularization` needs."""
        return (0,)

    def _create_text_branch(self, generator: torch.Generator) -> TextBranch | None:
        return None

    def _create_model(
        self, generator: torch.Generator, fusion: nn.Module | None = None
    ) -> CGCDModel:
        return CGCDModel(
            self.loaded_backbone.last_block,
            fusion=fusion,
            whiten=self.whiten,
            projector_width=self.projector_width,
            generator=generator,
        )

    def _count_labeled_epochs(self) -> int:
        return self.fitting.epochs

    # Steps of `discover`.

    def _expand_model(
        self, previous: CGCDState, features: Tensor, new_class_count: int | None
    ) -> CGCDModel:
        """Return a copy of the previous model with a prototype for each new class in `features`."""
        seed = int(self.seed)
        if new_class_count is None:
            new_class_count = estimate_new_class_count(features, previous.class_means, seed)
        new_prototypes = initialize_new_prototypes(
            features,
            F.normalize(previous.class_means, dim=1),
            new_class_count,
            neighbor_count=self.neighbours,
            anchored=self.anchored,
            seed=seed,
        )
        model = copy.deepcopy(previous.model)
        known_prototypes = F.normalize(previous.model.prototypes.detach(), dim=1)
        if self.anchored:
            known_prototypes = reset_small_class_prototypes(
                known_prototypes, previous.class_means, previous.ood_detector.counts
            )
        model.prototypes = nn.Parameter(torch.cat([known_prototypes, new_prototypes]))
        if self.anchored:
            # A few images of a known class would displace a prototype that was fitted to many.
            _mask_gradient_rows(model.prototypes, len(known_prototypes))
        return model

    def _build_discovery_loss(
        self,
        model: CGCDModel,
        previous: CGCDState,
        encode: BatchEncoder,
        encode_teacher: BatchEncoder,
        group: Group,
    ) -> LossFunction:
        """Return equation 6b."""
        initial_temperature, final_temperature = self.teacher_temperature

        def compute_loss(batch: Batch, context: StepContext) -> Tensor:
            features = encode(batch)
            view1, view2 = features.chunk(2)
            temperature_change = (final_temperature - initial_temperature) * context.progress
            temperatures = STUDENT_TEMPERATURE, initial_temperature + temperature_change
            consistency_loss, mean_prediction = ops.self_distillation(
                view1, view2, model.prototypes, *temperatures, group=group
            )
            distillation_loss = ops.feature_distillation(
                features, encode_teacher(batch), group=group
            )
            regularization = self._compute_regularization(
                mean_prediction, model.prototypes, previous, context.noise
            )
            return (
                consistency_loss
                + regularization
                + _compute_info_nce(model.project_features(features), group)
                + self.distillation_weight * distillation_loss
            )

        return compute_loss

    def _encode_pretrained(self, batch: Batch) -> Tensor:
        features: Tensor = self.loaded_backbone.last_block(batch.activations)
        return features

    def _build_packed_encoder(self, encode: BatchEncoder) -> BatchEncoder:
        return lambda batch: CGCDFeatures(
            encode(batch), self._encode_pretrained(batch)
        ).pack_tensor()


def compute_negative_entropy(probabilities: Tensor) -> Tensor:
    """Return the sum of p log p over `probabilities`."""
    return (probabilities * probabilities.clamp_min(1e-12).log()).sum()


def _build_supervised_loss(
    model: CGCDModel, encode: BatchEncoder, targets: Tensor, group: Group
) -> LossFunction:
    """Return equation 6a, for images with class indices `targets`."""

    def compute_loss(batch: Batch, context: StepContext) -> Tensor:
        features, batch_targets = encode(batch), targets[batch.sample_indices]
        projections = model.project_features(features)
        cross_entropy = ops.cosine_cross_entropy(
            features, model.prototypes, batch_targets, STUDENT_TEMPERATURE, group=group
        )
        info_nce = _compute_info_nce(projections, group)
        supcon = ops.supcon(projections, batch_targets, _SUPCON_TEMPERATURE, group=group)
        return cross_entropy + (1 - _SUPCON_WEIGHT) * info_nce + _SUPCON_WEIGHT * supcon

    return compute_loss


def _add_discovered_classes(
    previous: CGCDState, model: CGCDModel, features: CGCDFeatures
) -> CGCDState:
    """Return the state with `model`, whose new classes are calibrated on their pseudo-labels."""
    known_count, class_count = len(previous.class_registry), len(model.prototypes)
    assignments = ops.cosine_topk(features.trained, model.prototypes, 1)[1][:, 0]
    is_new = assignments >= known_count
    new_means = compute_class_means(features.trained, assignments, class_count)[known_count:]
    return replace(
        previous,
        class_registry=previous.class_registry.add_discovered_classes(class_count - known_count),
        ood_detector=OODDetector.fit(
            previous.ood_detector, features.pretrained[is_new], assignments[is_new], class_count
        ),
        model=model,
        class_means=torch.cat([previous.class_means, new_means]),
    )


def _mask_gradient_rows(parameter: nn.Parameter, frozen_row_count: int) -> None:
    """Zero the gradient of the first `frozen_row_count` rows in every backward pass."""
    mask = torch.arange(len(parameter), device=parameter.device)[:, None] >= frozen_row_count
    parameter.register_hook(lambda grad: grad * mask)


def _compute_info_nce(projections: Tensor, group: Group) -> Tensor:
    view1, view2 = projections.chunk(2)
    return ops.info_nce(view1, view2, _INFO_NCE_TEMPERATURE, group=group)


def _build_encoder(model: CGCDModel, encode_text: BatchEncoder | None) -> BatchEncoder:
    return lambda batch: model(batch.activations, encode_text(batch) if encode_text else None)


def _memoize_text_encoder(text_branch: TextBranch | None, trainer: Trainer) -> BatchEncoder | None:
    return trainer.views.memoize_encoder(text_branch.encode) if text_branch else None
