"""The behavior that every registered learner shares."""

import math

import numpy as np
import pytest
import torch

import fastowl
from fastowl import EmbeddingCache, Owl
from fastowl.backbones.trunk import Trunk
from fastowl.learners import checkpoint
from fastowl.learners.base import Learner, SupportsDiscover, SupportsTeach
from fastowl.learners.cost import SessionSize
from fastowl.stats.ood import OODDetector
from tests.factories import make_color_images, make_labeled_images, write_class_directories
from tests.learners.cases import (
    KNOWN_COLORS,
    LEARNER_CLASSES,
    LEARNER_FACTORIES,
    NEW_COLORS,
    add_new_classes,
    make_unlabeled_images,
)


@pytest.fixture(params=LEARNER_FACTORIES)
def learner_factory(request, tiny_clip):
    return lambda **settings: LEARNER_FACTORIES[request.param](tiny_clip, **settings)


@pytest.fixture
def fitted(learner_factory):
    return learner_factory().fit(*make_labeled_images(KNOWN_COLORS, 12))


@pytest.fixture
def discoverer(fitted):
    if not isinstance(fitted, SupportsDiscover):
        pytest.skip("the learner does not support discover")
    return fitted


def get_data_methods(learner):
    names = ("fit", "discover", "teach", "predict", "evaluate")
    return [getattr(learner, name) for name in names if hasattr(learner, name)]


@pytest.mark.parametrize(
    "learner_class", [x for x in LEARNER_CLASSES if issubclass(x, SupportsDiscover)]
)
def test_defaults_discover_new_classes_without_forgetting(learner_class, tiny_clip, tmp_path):
    learner = learner_class(tiny_clip)
    assert learner.fit(write_class_directories(tmp_path / "labelled", KNOWN_COLORS, 12)) is learner
    assert learner.classes == KNOWN_COLORS
    assert learner.predict(make_labeled_images(NEW_COLORS, 5)[0]).unknown.all()

    discovery = learner.discover(make_unlabeled_images(), 2)
    assert discovery.new_classes == ["new-1", "new-2"]
    assert discovery.labels[32:] == make_labeled_images(KNOWN_COLORS, 4)[1]
    assert {discovery.labels[index] for index in discovery.typical["new-1"]} == {"new-1"}
    learner.rename({discovery.labels[0]: "purple", discovery.labels[16]: "yellow"})
    assert learner.discover(
        make_color_images("white", 16), new_classes=1, epochs=1
    ).new_classes == ["new-3"]

    images, true_labels = make_labeled_images(KNOWN_COLORS + NEW_COLORS, 10, seed=2)
    prediction = learner.predict(images)
    assert prediction.labels == true_labels
    assert prediction.unknown.mean() < 0.3
    # The classes are well separated, so the true class outweighs the other five together.
    assert ((prediction.scores > 0.5) & (prediction.scores <= 1)).all()
    test = write_class_directories(
        tmp_path / "test", [*KNOWN_COLORS, *NEW_COLORS, "white"], 3, seed=3
    )
    assert learner.evaluate(test) == (100, 100, 100)
    assert math.isnan(
        learner.evaluate(images, true_labels).novel
    )  # Only "white" is of the last session.


def test_fit_resets_classes_and_preserves_label_types(fitted):
    images = make_labeled_images(NEW_COLORS, 10)[0]
    fitted.fit(images, np.array([7] * 10 + [-2] * 10))
    assert fitted.classes == [-2, 7]
    assert fitted.predict(images[:1]).labels == [7]
    assert fitted.evaluate(images, [-2] * 10 + [7] * 10).all == 0
    with pytest.raises(ValueError, match="differ in type"):
        fitted.evaluate(images, ["7"] * 20)


def test_prediction_lists_input_paths(fitted, tmp_path):
    prediction = fitted.predict(write_class_directories(tmp_path, KNOWN_COLORS, 2))
    assert list(prediction.inputs) == [str(file) for file in sorted(tmp_path.glob("*/*"))]
    assert prediction.labels == make_labeled_images(KNOWN_COLORS, 2)[1]


def test_estimates_the_number_of_new_classes(discoverer):
    assert discoverer.discover(make_labeled_images(KNOWN_COLORS, 12, seed=1)[0]).new_classes == []
    assert len(discoverer.discover(make_unlabeled_images()).new_classes) == 2


def test_discover_ignores_labels(discoverer, tmp_path):
    directory, state = write_class_directories(tmp_path, NEW_COLORS, 12), discoverer.state
    first = discoverer.discover(directory, 2)
    discoverer.state = state
    np.testing.assert_array_equal(first.scores, discoverer.discover(first.inputs, 2).scores)


def test_results_are_independent_of_global_rng_and_autocast(learner_factory, tiny_clip):
    def compute_scores():
        learner = learner_factory(cache=EmbeddingCache(0)).fit(
            *make_labeled_images(KNOWN_COLORS, 12)
        )
        return add_new_classes(learner).predict(make_unlabeled_images()).familiarity

    state, embedding = torch.get_rng_state(), tiny_clip.embed(make_unlabeled_images()[:2])
    expected = compute_scores()
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(embedding, tiny_clip.embed(make_unlabeled_images()[:2]))
    with torch.inference_mode(), torch.autocast(tiny_clip.device.type, torch.bfloat16):
        np.testing.assert_allclose(compute_scores(), expected, rtol=1e-5)


def test_invalid_input_raises_and_preserves_state(fitted, tmp_path):
    images, before = make_unlabeled_images(), fitted.state
    (tmp_path / "empty").mkdir()
    broken = write_class_directories(tmp_path / "broken", NEW_COLORS, 3)
    (broken / "purple/01.png").write_text("not an image")
    (broken / "yellow/02.png").write_bytes((broken / "yellow/02.png").read_bytes()[:900])
    for method in get_data_methods(fitted):
        for data, error, expected_message in [
            (tmp_path / "empty", ValueError, "empty holds no images"),
            ([], ValueError, "no images"),
            (tmp_path / "absent", FileNotFoundError, "absent does not exist"),
            (broken, ValueError, r"01\.png: not an image file\n.*02\.png.*truncated"),
            (np.ones((3, 4)), ValueError, r"Owl\(backbone=None\)"),
        ]:
            with pytest.raises(error, match=expected_message):
                method(data)
    invalid_calls = [
        (lambda: fitted.fit(images, [1, 2]), "2 labels for 44 images"),
        (lambda: fitted.predict(images, false_alarms=5), "false_alarms"),
        (lambda: fitted.rename({"mauve": "x"}), "no class named 'mauve'"),
        (lambda: fitted.rename({"red": "blue"}), "two classes would be named 'blue'"),
    ]
    if isinstance(fitted, SupportsDiscover):
        invalid_calls.append((lambda: fitted.discover(images, 45), "new_classes is 45"))
        invalid_calls.append(
            (lambda: fitted.discover(images, -1), "new_classes must be at least 0")
        )
    for call, expected_message in invalid_calls:
        with pytest.raises(ValueError, match=expected_message):
            call()
    assert fitted.state is before


def test_interrupt_after_training_preserves_state(learner_factory, monkeypatch):
    learner = learner_factory(cache=EmbeddingCache(0)).fit(*make_labeled_images(KNOWN_COLORS, 12))
    before = learner.predict(make_unlabeled_images())

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(OODDetector, "fit", raise_interrupt)
        patch.setattr("fastowl.learners.owl.refit.build_calibration", raise_interrupt)
        for call in (
            add_new_classes,
            lambda learner: learner.fit(*make_labeled_images(NEW_COLORS, 4)),
        ):
            with pytest.raises(KeyboardInterrupt):
                call(learner)
    assert learner.classes == KNOWN_COLORS
    np.testing.assert_array_equal(learner.predict(make_unlabeled_images()).scores, before.scores)


def test_repeated_prediction_uses_a_current_cache(fitted, monkeypatch):
    fitted.predict(make_unlabeled_images())
    after = add_new_classes(fitted).predict(make_unlabeled_images())
    with monkeypatch.context() as patch:
        patch.delattr(Trunk, "_embed_patches")
        patch.delattr(checkpoint, "compute_checksum")  # The weights are not hashed again.
        np.testing.assert_array_equal(fitted.predict(make_unlabeled_images()).scores, after.scores)
    fitted.cache = EmbeddingCache(0)
    np.testing.assert_allclose(
        fitted.predict(make_unlabeled_images()).familiarity, after.familiarity, atol=0.02
    )


def test_loaded_learner_predicts_and_trains_identically(learner_factory, tmp_path):
    learner = learner_factory(cache=EmbeddingCache(0), seed=3).fit(
        *make_labeled_images(KNOWN_COLORS, 12)
    )
    for step in (add_new_classes, lambda learner: learner):
        learner.save(tmp_path / "a.owl")
        loaded = fastowl.load(tmp_path / "a.owl", cache=learner.cache)
        assert (type(loaded), loaded.settings) == (type(learner), learner.settings)
        actual, expected = (
            step(candidate).predict(make_unlabeled_images()) for candidate in (learner, loaded)
        )
        np.testing.assert_equal(vars(actual), vars(expected))


@pytest.mark.parametrize("learner_class", LEARNER_CLASSES)
def test_unfitted_learner_raises(learner_class):
    learner = learner_class("missing-backbone")
    for method in get_data_methods(learner)[-2 if learner_class is Owl else 1 :]:
        with pytest.raises(ValueError, match=f"call fit .* before {method.__name__}"):
            method(make_unlabeled_images())


@pytest.mark.parametrize(
    ("colors", "images_per_class"), [(KNOWN_COLORS, 1), (["red"], 6), (["red"], 1)]
)
def test_single_image_per_class_or_single_class(learner_factory, colors, images_per_class):
    images, labels = make_labeled_images(colors, images_per_class)
    learner = learner_factory().fit(images, labels)
    prediction = learner.predict(images)
    assert prediction.labels == labels
    assert np.isfinite([prediction.scores, prediction.familiarity]).all()
    if isinstance(learner, SupportsDiscover):
        assert learner.discover(make_color_images("yellow", 1), 1).labels == ["new-1"]


def test_text_label_denotes_an_existing_integer_class(learner_factory, tmp_path):
    learner = learner_factory().fit(
        make_labeled_images(KNOWN_COLORS, 4)[0], [1] * 4 + [2] * 4 + [3] * 4
    )
    (write_class_directories(tmp_path, ["red"], 2, seed=1) / "red").rename(tmp_path / "3")
    assert learner.evaluate(tmp_path).all == 100
    if isinstance(learner, SupportsTeach):
        assert learner.teach(tmp_path).classes == [1, 2, 3]


@pytest.mark.parametrize(
    "learner_class",
    [x for x in LEARNER_CLASSES if x.estimate_cost is not Learner.estimate_cost and x is not Owl],
)
def test_estimated_training_cost_grows_with_sessions(learner_class, tiny_clip):
    sessions = [SessionSize(image_count=600, class_count=6), SessionSize(100, 2)]
    first, both = (learner_class(tiny_clip).estimate_cost(x) for x in (sessions[:1], sessions))
    assert 0 < first.training_cost < both.training_cost
    assert len(both.view_counts) == 2
