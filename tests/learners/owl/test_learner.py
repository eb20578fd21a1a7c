import numpy as np
import pytest
import torch

from fastowl import Backbone, Owl
from fastowl.backbones.trunk import Trunk
from fastowl.learners.owl import finetuning
from tests.factories import make_embeddings, make_labeled_images
from tests.learners.cases import KNOWN_COLORS


def test_a_forgotten_class_is_unknown_and_its_number_is_not_reused(owl):
    owl.discover(make_embeddings([30], 30)[0], 1)
    owl.forget(3, "new-1")
    assert owl.predict(make_embeddings([3, 30], 20, seed=1)[0]).unknown.all()
    assert owl.evaluate(*make_embeddings([2, 4, 19], 20, seed=1)).all == 100
    assert owl.discover(make_embeddings([31], 30)[0], 1).new_classes == ["new-2"]
    assert owl.forget(*owl.classes).classes == []


def test_more_images_improve_a_class():
    test, owl = make_embeddings(range(30), 30, seed=9, noise_std=2), Owl(None)
    few = owl.teach(*make_embeddings(range(30), 1, noise_std=2)).evaluate(*test).all
    assert (
        owl.teach(*make_embeddings(range(30), 30, seed=1, noise_std=2)).evaluate(*test).all
        > few + 20
    )


def test_few_shot_accuracy_with_imbalanced_classes():
    owl = Owl(None).fit(*make_embeddings(range(10), 500, noise_std=1.5))
    owl.teach(*make_embeddings(range(10, 20), 5, noise_std=1.5))
    scores = owl.evaluate(*make_embeddings(range(20), 50, seed=1, noise_std=1.5))
    assert min(scores.known, scores.novel) > 90


def test_the_shape_of_a_class_counts():
    def make_anisotropic_classes(seed):
        embeddings, rng = (
            make_embeddings([0], 2000, seed, noise_std=0.2)[0],
            np.random.default_rng(seed),
        )
        labels = np.arange(2000) % 6
        embeddings[np.arange(2000), labels] += rng.choice([-4, 4], 2000)
        return embeddings, labels

    assert (
        Owl(None).fit(*make_anisotropic_classes(0)).evaluate(*make_anisotropic_classes(1)).all > 90
    )  # Their means are all alike.


@pytest.mark.parametrize("rate", [0.01, 0.05, 0.2])
def test_false_alarms_follow_the_setting_also_for_five_shots(rate):
    groups, flagged = (range(40), range(40, 100)), []
    for draw in range(12):  # The rate holds on average over the images that are taught.
        owl = Owl(None, false_alarms=rate).fit(*make_embeddings(groups[0], 40, draw, noise_std=1))
        owl.teach(*make_embeddings(groups[1], 5, draw + 20, noise_std=1))
        flagged.append(
            [
                owl.predict(make_embeddings(x, 50, draw + 40, noise_std=1)[0]).unknown.mean()
                for x in groups
            ]
        )
    assert np.abs(np.mean(flagged, 0) - rate).max() < 0.03
    assert owl.predict(make_embeddings(range(200, 300), 2, noise_std=1)[0]).unknown.mean() > 0.7


def test_any_array_scale_or_dtype(owl):
    embeddings, _ = make_embeddings(range(20), 2, seed=1)
    expected = owl.predict(embeddings).labels
    wide, frozen = embeddings.astype(np.float64), embeddings.copy()
    frozen.flags.writeable = False
    tensor = torch.tensor(embeddings, requires_grad=True)
    for same in (
        wide * 1e200,
        embeddings * 1e-30,
        frozen,
        tensor,
        tensor.bfloat16(),
        wide.tolist(),
    ):
        assert owl.predict(same).labels == expected
    np.testing.assert_array_equal(tensor.detach(), embeddings)


def test_a_refused_call_changes_nothing(owl):
    before, (good, labels) = owl.state, make_embeddings([1], 8)
    holed = good.copy()
    holed[5, 3] = np.nan
    for data, expected_message in [
        (holed, "embedding 5 holds NaN"),
        (good * np.inf, "infinity"),
        (good * 0, "all zeros"),
        (good[:, :60], "width 64, got 60"),
        (good[:0], "not empty"),
        (good[0], r"\(N, D\)"),
        ("photographs", "array of numbers"),
    ]:
        for call in (owl.predict, owl.discover, lambda data: owl.teach(data, labels)):
            with pytest.raises(ValueError, match=expected_message):
                call(data)
    for call in (lambda: owl.merge(1, 1), lambda: owl.merge(1, 2, 99), lambda: owl.forget(1, 99)):
        with pytest.raises(ValueError, match=r"different classes|no class named 99"):
            call()
    assert owl.state is before


def test_adaptation_is_kept_only_where_it_helps(tiny_clip, monkeypatch):
    monkeypatch.setattr(finetuning, "_MIN_SAMPLES", 100)
    labeled = make_labeled_images(KNOWN_COLORS, 50)
    assert Owl(tiny_clip).fit(*labeled).state.finetuned_block is None  # Nothing beats no mistakes.
    monkeypatch.setattr(finetuning, "passes_sign_test", lambda *_: True)
    tuned = Owl(tiny_clip, seed=1).fit(*labeled).state.finetuned_block
    assert not torch.equal(tuned.block.mlp_in.weight, tiny_clip.last_block.block.mlp_in.weight)
    monkeypatch.delattr(
        Trunk, "_embed_patches"
    )  # A second run finds the block and its features cached.
    assert Owl(tiny_clip, seed=1).fit(*labeled).state.finetuned_block is not None


def test_sign_test_requires_a_significant_gain():
    informative, labels = map(torch.tensor, make_embeddings(range(5), 100))
    noise, trained = torch.randn(500, 64), torch.arange(500) % 5 > 0
    assert finetuning.passes_sign_test(torch.cat([noise, informative], 1), labels, trained)
    assert not finetuning.passes_sign_test(torch.cat([informative, noise], 1), labels, trained)


def test_clip_names_classes_that_another_backbone_found(real_data_directory):
    def list_images(*names):
        return [
            f
            for name in names
            for f in sorted((real_data_directory / "caltech50" / name).glob("*"))[:10]
        ]

    owl = Owl(Backbone("dinov2-s14")).fit(list_images("cup", "crab"), ["cup"] * 10 + ["crab"] * 10)
    batch = list_images("grand_piano", "panda")
    discovery = owl.discover(batch)
    names = owl.suggest_names(batch, ["panda", "violin", "cup", "grand_piano", "dog"])
    assert [names[label] for label in discovery.labels] == ["grand_piano"] * 10 + ["panda"] * 10
