import pytest
import torch
from PIL import Image

import fastowl
from fastowl import DMCL, Backbone, BaseCGCD, FineFMPL, Happy, Owl
from fastowl.data.transforms import RESIZE_MODES, View
from tests.factories import COLORS, make_color_images, make_labeled_images, make_noise_image

IMAGES = [make_noise_image(90, 31, seed) for seed in range(3)]


@pytest.fixture(scope="module")
def model_directory(make_tiny_timm_directory):
    return make_tiny_timm_directory()  # Its published transform crops 90% of the shorter side.


def make_wide_frames(seed):
    """Return gray 4:1 frames with a colored subject at the left or right edge, and their labels."""
    frames, labels = [], []
    for color in ("red", "green", "blue"):
        for index, subject in enumerate(make_color_images(color, 6, seed)):
            frames.append(Image.new("RGB", (160, 40), "gray"))
            frames[-1].paste(subject, (index % 2 * (160 - subject.width), 0))
            labels.append(color)
    return frames, labels


@pytest.mark.parametrize("resize_mode", ["squash", "longest"])
def test_view_includes_every_corner(model_directory, resize_mode):
    image = Image.new("RGB", (128, 64))
    corner_colors = [COLORS[name] for name in ("red", "green", "blue", "yellow")]
    for color, (left, top) in zip(
        corner_colors, [(0, 0), (116, 0), (0, 52), (116, 52)], strict=True
    ):
        image.paste(color, (left, top, left + 12, top + 12))
    transform = Backbone(model_directory, resize_mode=resize_mode).transform
    assert transform.get_crop_box(*image.size)[::2] == (0, 128)
    pixels = transform.transform_batch([View(image)]).view(-1, 1, 3).int()
    assert (pixels - torch.tensor(corner_colors)).abs().amax(2).amin(0).max() < 16


def test_new_owl_classifies_a_subject_at_the_edge(model_directory, tmp_path):
    frames, labels = make_wide_frames(seed=1)
    # Both learners share the embedding cache. The center crop of every frame is plain gray.
    cropping_owl = Owl(Backbone(model_directory)).fit(*make_wide_frames(seed=0))
    assert len(set(cropping_owl.predict(frames).labels)) == 1
    Owl(model_directory).fit(*make_wide_frames(seed=0)).save(tmp_path / "model.owl")
    assert fastowl.load(tmp_path / "model.owl").predict(frames).labels == labels


@pytest.mark.parametrize("learner_class", [BaseCGCD, Happy, DMCL, FineFMPL])
def test_paper_learner_keeps_the_published_transform(model_directory, learner_class):
    expected = Backbone(model_directory).transform
    assert learner_class(model_directory).loaded_backbone.transform == expected


def test_fingerprint_depends_on_resize_mode(model_directory):
    fingerprints = {
        mode: Backbone(model_directory, resize_mode=mode).execution_context.fingerprint
        for mode in (None, *RESIZE_MODES)
    }
    assert fingerprints[None] == fingerprints["shortest"]
    assert len(set(fingerprints.values())) == len(RESIZE_MODES)


def test_invalid_resize_mode_raises(model_directory):
    with pytest.raises(ValueError, match=r"resize_mode must be .*'crop'"):
        Backbone(model_directory, resize_mode="crop")


@pytest.mark.parametrize("resize_mode", [None, "squash", "longest"])
def test_saved_learner_keeps_resize_mode(model_directory, tmp_path, resize_mode):
    backbone = Backbone(model_directory, resize_mode=resize_mode)
    learner = Owl(backbone).fit(*make_labeled_images(["red", "blue"], 6))
    assert learner.loaded_backbone is backbone
    learner.save(tmp_path / "model.owl")
    for replacement in (None, Backbone(model_directory, resize_mode="longest")):
        restored = fastowl.load(tmp_path / "model.owl", backbone=replacement)
        assert torch.equal(restored.loaded_backbone.embed(IMAGES), backbone.embed(IMAGES))
