"""Happy's discovery loss against a plain transcription of its equations."""

import pytest
import torch
import torch.nn.functional as F

from fastowl import Backbone, Happy
from fastowl.training.trainer import StepContext, Trainer
from tests.factories import make_labeled_images
from tests.learners.cases import FAST_CGCD_SETTINGS, KNOWN_COLORS, make_unlabeled_images


def compute_entropy(probabilities):
    return -(probabilities * probabilities.log()).sum()


def compute_reference_loss(learner, previous, model, activations, noise):
    features = model(activations, None)
    prototypes, known_count = F.normalize(model.prototypes), len(previous.class_means)
    other_view = torch.arange(len(features)).roll(len(features) // 2)

    cosines = features @ prototypes.T
    teacher = (cosines / 0.05).softmax(1).detach()[other_view]
    self_distillation = F.cross_entropy(cosines / 0.1, teacher)

    mean_prediction = (cosines / 0.1).softmax(1).mean(0)
    known, new = mean_prediction[:known_count], mean_prediction[known_count:]
    entropy = compute_entropy(torch.stack([known.sum(), new.sum()]))
    entropy = entropy + compute_entropy(known / known.sum()) + compute_entropy(new / new.sum())

    projections = F.normalize(model.project_features(features))
    similarities = (projections @ projections.T).masked_fill(torch.eye(len(features)) > 0, -1e9)
    info_nce = F.cross_entropy(similarities, other_view)

    distillation = (1 - F.cosine_similarity(features, previous.model(activations, None))).mean()

    means = F.normalize(previous.class_means)
    hardness = (means @ means.T).fill_diagonal_(0).sum(1) / (known_count - 1)
    cdf = (hardness / 0.1).softmax(0).cumsum(0)
    targets = (torch.special.ndtr(noise[:, :1]) > cdf[:-1]).sum(1)
    samples = previous.class_means[targets] + previous.feature_std * noise[:, 1:]
    replay = F.cross_entropy(F.normalize(samples) @ prototypes.T / 0.1, targets)

    return (
        self_distillation
        - learner.entropy_weight * entropy
        + info_nce
        + learner.distillation_weight * distillation
        + learner.replay_weight * replay
    )


@pytest.fixture
def learner(make_tiny_timm_directory):
    backbone = Backbone(make_tiny_timm_directory(), dtype=torch.float32, device="cpu")
    weights = {"entropy_weight": 0.7, "distillation_weight": 3.0, "replay_weight": 1.9}
    # Without whitening the classes overlap, so no term of the loss is near zero.
    learner = Happy(backbone, whiten=False, anchored=False, **weights, **FAST_CGCD_SETTINGS)
    return learner.fit(*make_labeled_images(KNOWN_COLORS, 12))


def test_discovery_loss_and_gradients_match_the_equations(learner, monkeypatch):
    previous, results = learner.state, []

    @torch.enable_grad()
    def evaluate_losses(trainer, description, schedule, model, compute_loss, **options):
        generator = torch.Generator().manual_seed(0)
        for parameter in model.parameters():  # Move the student away from the teacher.
            parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)
        indices = torch.arange(len(trainer.views))
        batch = trainer.views.get_batch(
            trainer.views.sample_views(indices, 2, slice(None), generator)
        )
        noise = torch.randn(options["noise_shape"], generator=generator)
        assert len(noise) == 128
        for loss in (
            compute_loss(batch, StepContext(torch.tensor(0.5), noise)),
            compute_reference_loss(learner, previous, model, batch.activations, noise),
        ):
            results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])

    monkeypatch.setattr(Trainer, "train", evaluate_losses)
    learner.discover(make_unlabeled_images(), 2)
    actual, expected = results
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_replay_statistics_describe_the_labeled_features(learner):
    images = learner.read_inputs(make_labeled_images(KNOWN_COLORS, 12)[0])
    with torch.no_grad():
        packed = torch.cat(list(learner.extract_features(learner.state, images)))
    features = packed.chunk(2, dim=1)[0].unflatten(0, (len(KNOWN_COLORS), 12))
    torch.testing.assert_close(learner.state.class_means, features.mean(1), atol=1e-3, rtol=0)
    expected_std = features.var(1, correction=0).mean().sqrt()
    torch.testing.assert_close(learner.state.feature_std, expected_std, atol=0, rtol=1e-2)
