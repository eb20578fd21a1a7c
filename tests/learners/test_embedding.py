"""The contract between `EmbeddingLearner` and the hooks of a third-party method."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

import fastowl
from fastowl import NCM
from fastowl.learners import registry
from tests.factories import make_embeddings

UNLABELED = make_embeddings(range(5), 10, seed=1)[0]


@dataclass(eq=False, kw_only=True)
class LinearProbe(fastowl.EmbeddingLearner):
    step_count: int = 20

    def update_tensors(self, tensors, embeddings, targets, class_count):
        weight = torch.zeros(class_count, embeddings.shape[1], requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=1.0)
        with torch.enable_grad():
            for _ in range(self.step_count):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(embeddings @ weight.T, targets).backward()
                optimizer.step()
        return {"weight": weight, "familiarity.sums": torch.tensor(7)}

    def compute_logits(self, tensors, embeddings):
        return embeddings @ tensors["weight"].T


@pytest.fixture
def learner():
    return NCM(None).fit(*make_embeddings(range(3), 10))


def test_gradient_trained_method_round_trips(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_registered_classes", {})
    fastowl.register_learner("probe")(LinearProbe)
    probe = LinearProbe(None, step_count=5).fit(*make_embeddings(range(5), 10))
    probe.save(tmp_path / "probe.owl")
    loaded = fastowl.load(tmp_path / "probe.owl")
    assert (loaded.step_count, loaded.state.tensors["familiarity.sums"]) == (5, 7)
    np.testing.assert_equal(vars(loaded.predict(UNLABELED)), vars(probe.predict(UNLABELED)))
    assert loaded.evaluate(*make_embeddings(range(5), 4, seed=2)).all == 100


@pytest.mark.parametrize(
    ("result", "error", "expected_message"),
    [
        (None, TypeError, "must return a dict, got NoneType"),
        ({"sums": np.ones((5, 64))}, TypeError, "'sums': ndarray"),
        ({"sums": torch.ones(3, 64)}, ValueError, r"= \(2, 5\), got .*\[2, 3\]"),
        ({"sums": torch.full((5, 64), torch.nan)}, ValueError, "NaN"),
    ],
)
def test_invalid_update_in_place_changes_nothing(learner, result, error, expected_message):
    def update_tensors(tensors, *_):
        tensors.get("sums", torch.ones(1)).zero_()
        return result

    expected, batch = vars(learner.predict(UNLABELED)), make_embeddings(range(5), 10)
    learner.update_tensors = update_tensors
    for method, argument in (
        (learner.fit, batch[1]),
        (learner.teach, batch[1]),
        (learner.discover, 2),
    ):
        with pytest.raises(error, match=expected_message):
            method(batch[0], argument)
    np.testing.assert_equal(vars(learner.predict(UNLABELED)), expected)


def test_custom_clusters_are_renumbered_and_negative_ones_skipped(learner):
    learner.assign_clusters = lambda *_: np.repeat([0, -1, -5, 40, 7], 10)
    discovery = learner.discover(UNLABELED)
    assert discovery.labels[30:] == ["new-2"] * 10 + ["new-1"] * 10
    assert learner.state.ood_detector.counts.tolist() == [20, 10, 10, 10, 10]
    for clusters in (torch.zeros(50), torch.zeros(49, dtype=torch.long)):
        learner.assign_clusters = lambda *_, clusters=clusters: clusters
        with pytest.raises(ValueError, match=r"integers of shape \(50,\)"):
            learner.discover(UNLABELED)


@pytest.mark.parametrize("whiten_clustering", [False, True])
@pytest.mark.parametrize("update_known_classes", [False, True])
def test_default_discovery_estimates_the_count(learner, whiten_clustering, update_known_classes):
    learner.whiten_clustering = whiten_clustering
    learner.update_known_classes = update_known_classes
    previous_sums = learner.state.tensors["sums"]
    assert len(learner.discover(UNLABELED).new_classes) == 2
    assert learner.evaluate(*make_embeddings(range(5), 4, seed=2)).all == 100
    assert torch.equal(learner.state.tensors["sums"][:3], previous_sums) != update_known_classes


def test_assigned_setting_applies_to_the_next_prediction(learner):
    learner.temperature = 1e6
    np.testing.assert_allclose(learner.predict(UNLABELED).scores, 1 / 3, rtol=1e-4)


def test_other_embedding_width_is_rejected(learner):
    with pytest.raises(ValueError, match="width 64, got 8"):
        learner.teach(np.ones((1, 8)), ["a"])


def test_repeated_teach_keeps_the_unknown_threshold(learner, tmp_path):
    expected = learner.predict(UNLABELED)
    learner.save(tmp_path / "model.owl")
    embeddings, labels = make_embeddings(range(3), 10)
    loaded = fastowl.load(tmp_path / "model.owl").teach(embeddings[::-1].copy(), labels[::-1])
    assert loaded.state.compute_threshold(0.05) == learner.state.compute_threshold(0.05)
    np.testing.assert_array_equal(loaded.predict(UNLABELED).familiarity, expected.familiarity)
    loaded.teach(embeddings[:10], ["other"] * 10)
    assert loaded.state.ood_detector.counts.tolist() == [10, 10, 10, 10]
