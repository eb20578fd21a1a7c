"""Properties of the sample store: repetition, order, removal, bounds, files and failures."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastowl
from fastowl import Owl
from fastowl.learners.owl import refit
from tests.factories import make_embeddings, write_class_directories
from tests.learners.owl.helpers import add_bursts, assert_same_predictions

seeds = st.integers(0, 999)
store_sizes = st.sampled_from([0, 25, 100_000])


def make_burst_batch(seed):
    return add_bursts(*make_embeddings(range(5), 8, seed), seed)


@pytest.mark.parametrize("recompute_limit", [0, 2048])
@given(seeds, st.lists(st.integers(1, 39), unique=True, max_size=3), st.booleans())
def test_order_of_labeled_calls_has_no_effect(monkeypatch, recompute_limit, seed, cuts, has_groups):
    monkeypatch.setattr(refit, "_MAX_RECOMPUTED_OBSERVATIONS", recompute_limit)
    embeddings, labels = make_burst_batch(seed)
    rng, incremental = np.random.default_rng(seed), Owl(None)
    groups = rng.integers(30, size=len(labels)) if has_groups else np.full(len(labels), None)
    for rows in np.split(rng.permutation(len(labels))[::-1], sorted(len(labels) - x for x in cuts)):
        incremental.teach(embeddings[rows], labels[rows], groups=groups[rows])
    assert_same_predictions(incremental, Owl(None).fit(embeddings, labels, groups=groups))


@given(seeds, store_sizes)
def test_repetition_has_no_effect(seed, max_samples):
    embeddings, labels = make_embeddings(range(5), 12, seed)
    rows = np.random.default_rng(seed).integers(60, size=40)
    repeated = Owl(None, max_samples=max_samples).fit(
        np.concatenate([embeddings, embeddings[rows]]), [*labels, *labels[rows]]
    )
    expected = Owl(None, max_samples=max_samples).fit(embeddings, labels)
    assert_same_predictions(repeated, expected)
    repeated.teach(embeddings[rows].astype(np.float64), labels[rows])
    assert repeated.sample_counts == expected.sample_counts
    torch.testing.assert_close(
        repeated.state.model.moments.means, expected.state.model.moments.means
    )


@pytest.mark.parametrize("recompute_limit", [0, 2048])
@given(seeds, st.floats(0.05, 0.6))
def test_remove_equals_never_having_given_the_samples(monkeypatch, recompute_limit, seed, fraction):
    monkeypatch.setattr(refit, "_MAX_RECOMPUTED_OBSERVATIONS", recompute_limit)
    embeddings, labels = make_burst_batch(seed)
    is_removed = (np.random.default_rng(seed).random(len(labels)) < fraction) | (labels == 1)
    owl = Owl(None).fit(embeddings, labels).remove(embeddings[is_removed])
    assert_same_predictions(owl, Owl(None).fit(embeddings[~is_removed], labels[~is_removed]))


@given(seeds)
def test_teach_relabels_stored_samples(seed):
    embeddings, labels = make_burst_batch(seed)
    wrong_labels = np.where(labels == 4, 7, np.minimum(labels, 2))
    is_wrong = labels != wrong_labels
    owl = Owl(None).fit(embeddings, wrong_labels).teach(embeddings[is_wrong], labels[is_wrong])
    assert_same_predictions(owl, Owl(None).fit(embeddings, labels))


def test_folded_samples_with_a_record_are_relabeled_and_removed():
    embeddings, labels = make_embeddings(range(6), 20)
    owl = Owl(None, max_samples=0).fit(embeddings, np.minimum(labels, 3))
    owl.teach(embeddings[labels == 4], [4] * 20).remove(embeddings[labels == 5])
    actual, expected = (
        owl.state.model.moments,
        Owl(None).fit(embeddings[:100], labels[:100]).state.model.moments,
    )
    torch.testing.assert_close(actual.means, expected.means)
    torch.testing.assert_close(actual.scatter, expected.scatter)


def test_remove_raises_for_samples_that_may_be_folded():
    embeddings, labels = make_embeddings(range(2), 600)
    owl = Owl(None, max_samples=10).fit(embeddings, labels)
    with pytest.raises(ValueError, match=r"166 of the 1200 inputs .* missing_ok=True"):
        owl.remove(embeddings)
    assert sum(owl.remove(embeddings, missing_ok=True).sample_counts) == 166


@given(seeds, st.integers(0, 80))
def test_store_is_bounded_and_loses_no_statistics(seed, max_samples):
    batches = make_embeddings(range(2), 40, seed), make_embeddings(range(2, 5), 4, seed + 1)
    bounded = Owl(None, max_samples=max_samples).fit(*batches[0]).teach(*batches[1])
    assert bounded.sample_counts == (max_samples, 0, 0, 0, 0, 92 - max_samples)
    if max_samples >= 20:
        assert bounded.state.model.stored_moments.counts[2:].tolist() == [4, 4, 4]
    actual, expected = (
        bounded.state.model.moments,
        Owl(None).fit(*batches[0]).teach(*batches[1]).state.model.moments,
    )
    torch.testing.assert_close(actual.means, expected.means)
    torch.testing.assert_close(actual.scatter, expected.scatter)
    bounded.discover(make_embeddings(range(100, 150), 1)[0])
    assert sum(bounded.sample_counts[:-1]) <= max_samples


@pytest.mark.parametrize("max_samples", [0, 100_000])
@pytest.mark.parametrize("use_groups", [False, True])
def test_bursts_keep_the_false_positive_rate(max_samples, use_groups):
    embeddings, labels = make_embeddings(range(20), 10)
    # Only `groups` can reveal sequences whose frames differ this much.
    embeddings, groups = add_bursts(
        embeddings, np.arange(200), noise_std=0.4 if use_groups else 0.1
    )
    owl = Owl(None, max_samples=max_samples).fit(
        embeddings, labels[groups], groups=groups if use_groups else None
    )
    assert owl.state.model.moments.counts.tolist() == [10] * 20
    assert owl.predict(make_embeddings(range(20), 50, seed=1)[0]).unknown.mean() < 0.09


@pytest.mark.parametrize("feature_dim", [4, 8, 64])
def test_independent_samples_are_not_near_duplicates(feature_dim):
    owl = Owl(None).fit(*make_embeddings(range(3), 300, feature_dim=feature_dim))
    assert owl.state.model.moments.counts.min() >= 295


def test_images_are_recognized_by_content(tiny_clip, tmp_path):
    write_class_directories(tmp_path / "photos", ["blue", "green", "red"], 4)
    owl = Owl(tiny_clip).fit(tmp_path / "photos")
    (tmp_path / "photos/red").rename(tmp_path / "photos/crimson")
    assert owl.teach(tmp_path / "photos").classes == ["blue", "green", "crimson"]
    assert owl.remove(tmp_path / "photos/blue").classes == ["green", "crimson"]
    assert owl.sample_counts.labeled == 8


OPERATIONS = {
    "teach": lambda owl, seed: owl.teach(*add_bursts(*make_embeddings([0, 10 + seed], 6, seed))),
    "discover": lambda owl, seed: owl.discover(make_embeddings([0, 1, 40 + seed], 8, seed + 50)[0]),
    "remove": lambda owl, seed: owl.remove(
        make_embeddings(range(6), 10)[0][seed::7], missing_ok=True
    ),
    "merge": lambda owl, _: owl.merge(*owl.classes[-2:]),
    "forget": lambda owl, _: owl.forget(owl.classes[-1]),
    "ignore": lambda owl, _: owl.ignore(owl.classes[1]),
}
operation_lists = st.lists(st.sampled_from(list(OPERATIONS)), min_size=1, max_size=4)


@given(operation_lists, store_sizes)
def test_saving_between_operations_has_no_effect(tmp_path, names, max_samples):
    expected = Owl(None, max_samples=max_samples).fit(*make_embeddings(range(6), 10))
    expected.save(tmp_path / "a.owl")
    for seed, name in enumerate(names):
        loaded = fastowl.load(tmp_path / "a.owl")
        for owl in (loaded, expected):
            OPERATIONS[name](owl, seed)
        loaded.save(tmp_path / "a.owl")
    loaded = fastowl.load(tmp_path / "a.owl")
    assert loaded.sample_counts == expected.sample_counts
    assert_same_predictions(loaded, expected, atol=1e-5)


@given(operation_lists, store_sizes)
def test_interrupted_operation_changes_nothing(monkeypatch, names, max_samples):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    owl = Owl(None, max_samples=max_samples).fit(*make_embeddings(range(6), 10))
    for seed, name in enumerate(names):
        classes, expected = (
            owl.classes,
            {key: x.clone() for key, x in owl.state.state_dict().items()},
        )
        with monkeypatch.context() as patch:
            patch.setattr(refit, "_update_factors", raise_interrupt)  # The last step of an update.
            with pytest.raises(KeyboardInterrupt):
                OPERATIONS[name](owl, seed)
        assert owl.classes == classes
        torch.testing.assert_close(owl.state.state_dict(), expected, atol=0, rtol=0, equal_nan=True)
        OPERATIONS[name](owl, seed)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("max_samples", [50, 100_000])
def test_cuda_embeddings_stay_on_the_device(max_samples):
    (labeled, labels), unlabeled = (
        make_embeddings(range(6), 20),
        make_embeddings(range(8), 20, 1)[0],
    )
    owls = [Owl(None, max_samples=max_samples) for _ in range(2)]
    for owl, device in zip(owls, ["cuda", "cpu"], strict=True):
        owl.fit(torch.tensor(labeled, device=device), labels)
        assert len(owl.discover(torch.tensor(unlabeled, device=device)).new_classes) == 2
        assert len(owl.select_samples(torch.tensor(unlabeled[:40] + 1, device=device), 3)) == 3
        assert len(owl.find_label_errors()) == 0
        owl.merge(0, 1).split(0)
        owl.forget(*owl.classes[5:]).ignore(2).remove(torch.tensor(labeled[-3:], device=device))
    assert all(x.is_cuda for key, x in owls[0].state.state_dict().items() if "names" not in key)
    assert owls[0].evaluate(labeled[60:], labels[60:]).all == 100
