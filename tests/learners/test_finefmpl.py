from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fastowl import Backbone, EmbeddingCache, FineFMPL, Schedule
from fastowl.backbones.text import TextEncoder
from fastowl.data.transforms import View
from fastowl.learners.finefmpl.pathways import PromptEncoder, tokenize_class_prompts
from fastowl.learners.finefmpl.probe import Probe, create_training_extractor
from fastowl.learners.finefmpl.training import PromptTraining
from fastowl.stats.whitening import fit_whitening
from tests.factories import make_labeled_images
from tests.learners.cases import KNOWN_COLORS, LEARNER_FACTORIES, NEW_COLORS

open_clip = pytest.importorskip("open_clip")


@pytest.fixture(scope="module")
def fp32_backbone(tiny_clip_directory):
    return Backbone(tiny_clip_directory, dtype=torch.float32, device="cpu")


@pytest.fixture(scope="module")
def reference_clip(tiny_clip_directory):
    return open_clip.create_model(f"local-dir:{tiny_clip_directory}").eval()


def compute_reference_features(visual, probe, pixels):
    """Section 3.1, on open_clip's own modules."""
    mean, std = (torch.tensor(visual.preprocess_cfg[name]) for name in ("mean", "std"))
    patches = visual.conv1(((pixels / 255 - mean) / std).permute(0, 3, 1, 2)).flatten(2).mT
    z = torch.cat([visual.class_embedding.expand(len(pixels), 1, -1), patches], 1)
    z = torch.cat([z + visual.positional_embedding, probe.token.expand(len(z), 1, -1)], 1)
    *blocks, last = visual.transformer.resblocks
    z = visual.ln_pre(z)
    for block in blocks:
        z = block(z)
    t = z * z[:, -1:]
    out = last(z + probe.scaling_mlp(t.sign() * (t.abs() + 1e-6).sqrt()))
    weights = (torch.cosine_similarity(out[:, 1:-1], out[:, -1:], dim=2) / 0.1).softmax(1)
    pooled = out[:, 0] + (weights[:, :, None] * out[:, 1:-1]).sum(1)
    return visual.ln_post(torch.stack([last(z)[:, 0], pooled], 1)) @ visual.proj


def test_probe_matches_reference_features_and_gradients(fp32_backbone, reference_clip):
    generator = torch.Generator().manual_seed(0)
    probe = Probe(fp32_backbone, 0, generator)
    for parameter in (probe.token, probe.scaling_mlp[2].weight):
        parameter.data.normal_(0, 0.3, generator=generator)
    views = [
        fp32_backbone.transform.transform_view(View(image))
        for image in make_labeled_images(KNOWN_COLORS, 1)[0]
    ]
    pixels = torch.tensor(np.stack(views))
    activations = create_training_extractor(fp32_backbone, 0).extract(pixels)
    actual, expected = (
        probe(activations),
        compute_reference_features(reference_clip.visual, probe, pixels),
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    with torch.no_grad():
        torch.testing.assert_close(probe(activations), expected, atol=1e-4, rtol=0)
    parameters = [probe.token, *probe.scaling_mlp.parameters()]
    grad_output = torch.randn(actual.shape, generator=generator)
    for actual_gradient, expected_gradient in zip(
        *(torch.autograd.grad(x, parameters, grad_output) for x in (actual, expected)), strict=True
    ):
        assert (actual_gradient - expected_gradient).norm() < 1e-3 * expected_gradient.norm()


def test_prompts_equal_open_clips_text_features(fp32_backbone, reference_clip):
    names = ["grand piano", "7", "cat", "a very small crab"]
    token_ids = tokenize_class_prompts(fp32_backbone.text_encoder, names)
    words = fp32_backbone.text_encoder.token_embedding(
        open_clip.tokenize(["big", "red"])[:, 1]
    ).expand(4, -1, -1)
    expected = reference_clip.encode_text(
        open_clip.tokenize([f"{x} {n}." for n in names for x in ("big", "red")])
    )
    torch.testing.assert_close(
        PromptEncoder(fp32_backbone.text_encoder, token_ids)(words).flatten(0, 1),
        expected,
        atol=1e-5,
        rtol=0,
    )


def test_chunked_gradients_match_one_backward_pass(fp32_backbone, monkeypatch):
    def compute_unchunked_loss(self, batch, context):
        text_prototypes = self._compute_text_prototypes(self.trainer.generator)
        visual_prototypes = self.classifier.compute_visual_prototypes()
        pathways = self.classifier.compute_pathway_logits(
            self.probe(batch.activations), text_prototypes, visual_prototypes
        )
        targets = self.targets[batch.sample_indices]
        return sum(weight * F.cross_entropy(logits, targets) for weight, logits in pathways)

    def record_gradients():
        """Return the second step's gradients; the first step leaves the zero initialization."""
        gradients = []

        def record_step(optimizer, args, kwargs):
            groups = optimizer.param_groups
            gradients[:] = [p.grad.clone() for group in groups for p in group["params"]]

        schedule = Schedule(epochs=2, rate=1e-3, block_rate=1e-3, split_small_sets=False)
        learner = FineFMPL(fp32_backbone, fitting=schedule, probe_images=None, alpha=0.5)
        with register_optimizer_step_pre_hook(record_step):
            state = learner.fit(*make_labeled_images(KNOWN_COLORS, 7)).state
        assert len(state.probe.split_batch(torch.empty(21))) > 1
        assert len(gradients) == 3 + sum(
            len([*x.parameters()]) for x in state.classifier.level_heads
        )
        return gradients

    chunked_gradients = record_gradients()
    monkeypatch.setattr(PromptTraining, "_compute_loss", compute_unchunked_loss)
    for actual, expected in zip(chunked_gradients, record_gradients(), strict=True):
        assert (actual - expected).norm() < 1e-3 * expected.norm()


def test_teaches_without_forgetting_or_moving_prototypes(tiny_clip, monkeypatch):
    learner = LEARNER_FACTORIES["finefmpl"](tiny_clip).fit(*make_labeled_images(KNOWN_COLORS, 12))
    before = learner.state.classifier.feature_sums.clone()
    learner.teach(*make_labeled_images(NEW_COLORS, 5))
    assert torch.equal(learner.state.classifier.feature_sums[:3], before)
    assert learner.classes == KNOWN_COLORS + NEW_COLORS
    monkeypatch.delattr(TextEncoder, "forward")  # Prediction needs no text encoder.
    assert learner.evaluate(*make_labeled_images(KNOWN_COLORS + NEW_COLORS, 6, seed=1)) == (
        100,
        100,
        100,
    )


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"levels": "global"}, [[1, 8], [0, 0]]),
        ({"levels": "object"}, [[0, 0], [1, 8]]),
        ({"pathways": "text"}, [[1, 0], [1, 0]]),
        ({"pathways": "visual"}, [[0, 1], [0, 1]]),
        *[({"probe_depth": depth}, [[1, 8], [1, 8]]) for depth in (1, -1)],
        *[({"probe_images": image_count}, [[1, 8], [1, 8]]) for image_count in (0, None)],
        ({"zero_shot": True}, [[1, 0], [0, 0]]),
        ({"alpha": 0.25}, [[1, 8], [0.25, 2]]),
    ],
    ids=str,
)
def test_setting_changes_the_predictions_as_specified(fp32_backbone, settings, weights):
    schedule = replace(FineFMPL.fitting, epochs=2)
    baseline = FineFMPL(
        fp32_backbone, beta=8, whitened_weight=0, fitting=schedule, cache=EmbeddingCache(0)
    )
    learner, (images, labels) = (
        replace(baseline, **settings),
        make_labeled_images(KNOWN_COLORS + NEW_COLORS, 2, seed=1),
    )
    default, actual = (
        candidate.fit(*make_labeled_images(KNOWN_COLORS, 4))
        .teach(*make_labeled_images(NEW_COLORS, 2))
        .predict(images)
        for candidate in (baseline, learner)
    )
    assert not np.array_equal(default.scores, actual.scores)
    expected = compute_reference_probabilities(learner, images, weights)
    np.testing.assert_allclose(actual.scores, expected.amax(1), atol=1e-4)
    assert actual.labels == [learner.classes[index] for index in expected.argmax(1)]
    if weights[0][1] or weights[1][1]:  # A random text encoder alone knows no colors.
        assert actual.labels == labels


@torch.no_grad()
def compute_reference_probabilities(learner, images, weights):
    """Section 3.4: the weighted mean of each level's text and visual softmax."""
    classifier = learner.state.classifier
    features = torch.cat([*learner.extract_features(learner.state, learner.read_inputs(images))])
    total = 0
    for level, (text_weight, visual_weight) in enumerate(weights):
        level_features = F.normalize(features.chunk(2, dim=1)[level])
        text_logits = 100 * level_features @ F.normalize(classifier.text_prototypes[:, level]).T
        queries, keys = (
            F.normalize(
                x + F.normalize(F.leaky_relu(classifier.level_heads[level].adapter(x), 0.2))
            )
            for x in (level_features, F.normalize(classifier.feature_sums[:, level]))
        )
        visual_logits = (queries @ keys.T - 1).exp() / 0.03
        total += text_weight * text_logits.softmax(1) + visual_weight * visual_logits.softmax(1)
    return total / np.sum(weights)


@pytest.mark.parametrize(("pathways", "expected_weight"), [("both", 0.5), ("text", 0)])
def test_whitened_cosines_are_added_to_log_probabilities(fp32_backbone, pathways, expected_weight):
    base_images, base_labels = make_labeled_images(KNOWN_COLORS, 4)
    new_images, new_labels = make_labeled_images(NEW_COLORS, 2)
    learner = FineFMPL(fp32_backbone, whitened_weight=0.5, pathways=pathways)
    learner.fit(base_images, base_labels).teach(new_images, new_labels)

    @torch.no_grad()
    def extract_global_features(images):
        chunks = learner.extract_features(learner.state, learner.read_inputs(images))
        return F.normalize(torch.cat([*chunks]).chunk(2, dim=1)[0])

    features = extract_global_features(base_images + new_images)
    targets = torch.tensor([learner.classes.index(x) for x in base_labels + new_labels])
    base_count = len(base_images)
    whiten = fit_whitening(features[:base_count], targets[:base_count], len(KNOWN_COLORS))
    class_means = torch.stack([features[targets == index].mean(0) for index in targets.unique()])
    images = make_labeled_images(KNOWN_COLORS + NEW_COLORS, 2, seed=1)[0]
    queries = F.normalize(whiten(extract_global_features(images)))
    cosines = queries @ F.normalize(whiten(class_means)).T
    ensemble = compute_reference_probabilities(learner, images, [[1, pathways == "both"]] * 2)
    expected = F.normalize(ensemble * (expected_weight * cosines).exp(), p=1)
    np.testing.assert_allclose(learner.predict(images).scores, expected.amax(1), atol=1e-4)


def test_zero_shot_matches_open_clip(fp32_backbone, reference_clip):
    images = make_labeled_images(KNOWN_COLORS, 2)[0]
    learner = FineFMPL(fp32_backbone, zero_shot=True).fit(images, ["sea_horse"] * 3 + [4] * 3)
    text = reference_clip.encode_text(
        open_clip.tokenize(["a photo of a 4.", "a photo of a sea horse."])
    )
    expected = (
        (100 * F.normalize(fp32_backbone.embed(images)) @ F.normalize(text).T).softmax(1).amax(1)
    )
    np.testing.assert_allclose(learner.predict(images).scores, expected.detach(), atol=1e-3)


def test_paper_presets():
    learner = FineFMPL.paper("cub200", seed=2)
    assert (learner.alpha, learner.beta, learner.fitting.epochs, learner.probe_depth) == (
        0.5,
        1.5,
        50,
        0,
    )
    assert learner.whitened_weight == 0
    assert FineFMPL.paper().fitting.get_batch_size(1000) == 256


@pytest.mark.parametrize("zero_shot", [False, True])
def test_rename_preserves_the_prompt(tiny_clip, zero_shot):
    learner = FineFMPL(tiny_clip, zero_shot=zero_shot).fit(*make_labeled_images(KNOWN_COLORS, 3))
    before = learner.state.classifier.text_prototypes
    learner.rename({"blue": "navy"}).teach(*make_labeled_images(NEW_COLORS, 2))
    assert torch.equal(learner.state.classifier.text_prototypes[:3], before)


def test_repeated_teach_keeps_the_unknown_threshold(tiny_clip):
    images, labels = make_labeled_images(KNOWN_COLORS, 6)
    learner = FineFMPL(tiny_clip).fit(images, labels)
    expected = learner.state.compute_threshold(0.05)
    assert np.isfinite(expected)
    assert learner.teach(images[::-1], labels[::-1]).state.compute_threshold(0.05) == expected
