"""Behavior that is specific to DMCL and its baselines."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fastowl import DMCL, Backbone, BaseCGCD, Happy, Schedule
from fastowl.data.transforms import View
from tests.factories import make_labeled_images
from tests.learners.cases import FAST_CGCD_SETTINGS, KNOWN_COLORS, NEW_COLORS, make_unlabeled_images


@pytest.mark.parametrize(
    "settings",
    [
        *[{"fusion": name} for name in ("average", "adaptive", "concatenation")],
        *[{"prompt": name} for name in ("fixed", "none")],
        {"dual_modal": False},
        {"views": 1},
        {"views": "fresh"},
        {"whiten": False, "anchored": False, "neighbours": 0},
    ],
    ids=str,
)
def test_setting_changes_scores_and_keeps_accuracy(tiny_clip, settings):
    learners = [
        DMCL(tiny_clip, **FAST_CGCD_SETTINGS, **x).fit(*make_labeled_images(KNOWN_COLORS, 12))
        for x in ({}, settings)
    ]
    default, changed = (learner.discover(make_unlabeled_images(), 2) for learner in learners)
    assert not np.array_equal(default.scores, changed.scores)
    assert (
        learners[1].evaluate(*make_labeled_images(KNOWN_COLORS + NEW_COLORS, 4, seed=2)).all == 100
    )


def test_distillation_reduces_feature_drift(tiny_clip):
    def measure_drift(weight):
        schedule = Schedule(30, 0.03, 0.03)
        learner = BaseCGCD.paper(
            backbone=tiny_clip,
            fitting=FAST_CGCD_SETTINGS["fitting"],
            discovery=schedule,
            distillation_weight=weight,
        )
        previous_model = learner.fit(*make_labeled_images(KNOWN_COLORS, 12)).state.model
        learner.discover(make_unlabeled_images(), 2)
        trunk = next(tiny_clip.run(tiny_clip.trunk, list(map(View, make_unlabeled_images()))))
        with torch.no_grad():
            return (previous_model(trunk, None) - learner.state.model(trunk, None)).norm()

    assert 0 < measure_drift(30) < measure_drift(0) / 2


def test_paper_presets():
    assert DMCL.paper().discovery == Schedule(30, 0.1, 0.1)
    assert Happy.paper(seed=3).discovery.rate == 0.01
    assert (BaseCGCD.paper().backbone, DMCL.paper().backbone) == ("dino-vit-b16", "clip-vit-b16")


def test_dmcl_needs_text_but_the_others_do_not(make_tiny_timm_directory):
    backbone, labeled = Backbone(make_tiny_timm_directory()), make_labeled_images(KNOWN_COLORS, 8)
    with pytest.raises(ValueError, match="has no text tower"):
        DMCL(backbone).fit(*labeled)
    assert Happy(backbone, **FAST_CGCD_SETTINGS).fit(*labeled).evaluate(*labeled).all == 100


def test_discover_anchors_small_classes_at_their_means(tiny_clip):
    small_images, small_labels = make_labeled_images(KNOWN_COLORS[:2], 12)
    large_images, large_labels = make_labeled_images(KNOWN_COLORS[2:], 64)
    learner = DMCL(tiny_clip, prompt="none", whiten=False, **FAST_CGCD_SETTINGS)
    state = learner.fit(small_images + large_images, small_labels + large_labels).state
    trained, means = F.normalize(state.model.prototypes.detach()), F.normalize(state.class_means)
    assert ((trained - means).norm(dim=1) > 1e-3).all()
    learner.discover(make_unlabeled_images(), 2, epochs=0)
    is_large = torch.tensor([name == KNOWN_COLORS[2] for name in learner.classes[:3]])
    expected = torch.where(is_large[:, None], trained, means)
    torch.testing.assert_close(learner.state.model.prototypes[:3].detach(), expected)
