import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastowl import Owl
from fastowl.learners.owl.config import DiscoveryConfig
from tests.factories import make_embeddings
from tests.learners.owl.helpers import add_bursts, concatenate_embeddings


@pytest.mark.parametrize("new", [0, 1, 3, 40])
def test_counts_new_classes_among_known_samples_and_outliers(owl, new):
    outliers = make_embeddings(range(100, 160), 1, seed=2)
    batch = (
        concatenate_embeddings(
            make_embeddings(range(20, 20 + new), 50),
            make_embeddings(range(20), 100, seed=1),
            outliers,
        )
        if new
        else concatenate_embeddings(make_embeddings(range(20), 100, seed=1), outliers)
    )
    discovery = owl.discover(batch)
    assert len(discovery.new_classes) == new
    assert discovery.unknown[-60:].mean() > 0.9
    assert owl.evaluate(*make_embeddings(range(20 + new), 10, seed=3)).all == 100


def test_batch_larger_than_the_search_limit(owl, monkeypatch):
    monkeypatch.setattr(Owl, "discovery_config", DiscoveryConfig(max_searched_samples=400))
    discovery = owl.discover(
        concatenate_embeddings(
            make_embeddings([20, 21], 300),
            make_embeddings([22], 30),
            make_embeddings(range(20), 100, seed=1),
        )
    )
    assert sorted(map(discovery.labels.count, discovery.new_classes)) == [30, 300, 300]
    assert sorted(owl.state.model.moments.counts[20:].tolist()) == pytest.approx(
        [30, 300, 300], rel=0.05
    )


def test_may_start_with_discover():
    owl = Owl(None)
    discovery = owl.discover(make_embeddings(range(6), 30)[0])
    assert len(discovery.new_classes) == 6
    owl.teach(make_embeddings([0], 5, seed=1)[0], discovery.labels[:1] * 5).teach(
        *make_embeddings([7], 5)
    )
    assert owl.predict(make_embeddings([0, 7], 1, seed=2)[0]).labels == [discovery.labels[0], 7]


@given(st.integers(1, 30), st.integers(1, 30), st.integers(1, 9), st.booleans())
def test_returns_the_requested_class_count(rows, count, width, identical):
    embeddings = make_embeddings(range(rows), 1, feature_dim=width)[0][
        [0] * rows if identical else ...
    ]
    for owl in (Owl(None), Owl(None).fit(*make_embeddings(range(3), 4, feature_dim=width))):
        discovery = owl.discover(embeddings, min(count, rows))
        assert len(discovery.new_classes) == min(count, rows)
        assert np.isfinite([discovery.scores, discovery.familiarity]).all()


@pytest.mark.parametrize("max_samples", [0, 100_000])
def test_known_classes_improve_and_are_not_rediscovered(max_samples):
    test_set = make_embeddings(range(20), 30, seed=9, noise_std=1.8)
    owl = Owl(None, max_samples=max_samples).fit(*make_embeddings(range(20), 5, noise_std=1.8))
    accuracy_before = owl.evaluate(*test_set).all
    assert owl.discover(make_embeddings(range(20), 30, seed=1, noise_std=1.8)[0]).new_classes == []
    assert owl.evaluate(*test_set).all > accuracy_before + 3


@pytest.mark.parametrize("max_samples", [0, 100_000])
def test_bursts_of_outliers_are_not_classes(max_samples):
    owl = Owl(None, max_samples=max_samples).fit(*make_embeddings(range(10), 20))
    embeddings, labels = add_bursts(
        *make_embeddings([*range(10), *[20] * 15, *range(100, 120)], 1, seed=1)
    )
    discovery = owl.discover(embeddings)
    assert discovery.new_classes == ["new-1"]
    assert discovery.unknown[labels >= 100].all()


def test_grouped_samples_are_one_observation(owl):
    embeddings = make_embeddings([20], 20)[0]
    assert owl.discover(embeddings, dry_run=True).new_classes == ["new-1"]
    assert owl.discover(embeddings, groups=["a"] * 10 + ["b"] * 10).new_classes == []


def test_pending_samples_form_a_class_across_batches(owl):
    batches = [make_embeddings([*range(20), 30, 30], 1, seed)[0] for seed in range(1, 6)]
    assert owl.discover(batches[0]).new_classes == []
    assert owl.sample_counts.pending >= 2
    assert [name for batch in batches[1:] for name in owl.discover(batch).new_classes] == ["new-1"]
    assert set(owl.predict(make_embeddings([30], 10, seed=9)[0]).labels) == {"new-1"}


def test_slow_drift_is_followed():
    owl = Owl(None).fit(*make_embeddings(range(10), 20))
    offset = np.random.default_rng(0).normal(0, 0.8, 64).astype(np.float32)
    shifted = make_embeddings(range(10), 20, seed=99)[0] + offset
    assert owl.predict(shifted).unknown.mean() > 0.5
    for step in range(1, 13):
        batch = make_embeddings(range(10), 4, seed=step)[0] + offset * step / 12
        assert owl.discover(batch).new_classes == []
    assert owl.predict(shifted).unknown.mean() < 0.2


@pytest.mark.parametrize("max_samples", [0, 100_000])
def test_repeated_batch_adds_no_class(max_samples):
    owl = Owl(None, max_samples=max_samples).fit(*make_embeddings(range(10), 20))
    embeddings = concatenate_embeddings(
        make_embeddings(range(12), 20, seed=1), make_embeddings(range(100, 130), 1)
    )
    assert len(owl.discover(embeddings).new_classes) == 2
    assert owl.discover(embeddings).new_classes == []
    assert sum(owl.sample_counts) <= 200 + len(embeddings)


@pytest.mark.parametrize("max_samples", [0, 100_000])
def test_new_count_replaces_the_unnamed_classes_of_the_same_batch(max_samples):
    owl = Owl(None, max_samples=max_samples).fit(*make_embeddings(range(5), 20))
    embeddings, labels = make_embeddings(range(5, 8), 20)
    owl.discover(embeddings, 2)
    assert owl.discover(embeddings, 3).new_classes == ["new-3", "new-4", "new-5"]
    assert len(owl.classes) == 8
    assert owl.evaluate(embeddings, labels).all == 100


def test_dry_run_returns_the_same_result_and_changes_nothing(owl):
    embeddings, state = make_embeddings(range(15, 23), 15, seed=1)[0], owl.state
    preview = owl.discover(embeddings, dry_run=True)
    assert owl.state is state
    discovery = owl.discover(embeddings)
    assert preview.new_classes == discovery.new_classes == ["new-1", "new-2", "new-3"]
    assert (preview.labels, preview.typical) == (discovery.labels, discovery.typical)
    np.testing.assert_array_equal(preview.familiarity, discovery.familiarity)


@pytest.mark.parametrize(("max_samples", "is_assigned"), [(0, False), (1000, True)])
def test_large_class_takes_samples_only_if_they_can_be_revised(max_samples, is_assigned):
    owl = Owl(None, max_samples=max_samples).fit(*make_embeddings([*[0] * 50, *range(1, 6)], 5))
    owl.discover(make_embeddings(range(6), 10, seed=1)[0])
    counts = owl.state.model.moments.counts
    assert bool(counts[0] > 250) == is_assigned
    assert (counts[1:] > 5).all()


def test_discovers_beside_one_shot_classes():
    owl = Owl(None).fit(*make_embeddings(range(10), 1))
    assert len(owl.discover(make_embeddings(range(12), 20, seed=1)[0]).new_classes) == 2
    assert owl.evaluate(*make_embeddings(range(12), 5, seed=2)).all == 100
