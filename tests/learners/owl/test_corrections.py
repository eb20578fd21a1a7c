import numpy as np
import pytest
import torch

from fastowl import Owl
from tests.factories import make_embeddings
from tests.learners.owl.helpers import add_bursts, assert_same_predictions


@pytest.mark.parametrize("max_samples", [0, 100_000])
def test_merge_equals_one_name_from_the_start(max_samples):
    embeddings, labels = make_embeddings(range(20), 40)
    merged = Owl(None, max_samples=max_samples).fit(embeddings, labels).merge(7, 2, 11)
    expected = Owl(None).fit(embeddings, np.where(np.isin(labels, [2, 11]), 7, labels))
    for name in ("means", "counts", "scatter", "degrees_of_freedom"):
        actual_value, expected_value = (
            getattr(x.state.model.moments, name) for x in (merged, expected)
        )
        torch.testing.assert_close(actual_value, expected_value, atol=1e-4, rtol=1e-4)
    prediction = merged.predict(make_embeddings([2, 7, 11], 50, seed=1)[0])
    assert set(prediction.labels) == {7}
    assert prediction.unknown.mean() < 0.25


@pytest.mark.parametrize("max_samples", [400, 100_000])
def test_split_undoes_a_merge(max_samples):
    owl = Owl(None, max_samples=max_samples).fit(*make_embeddings(range(20), 40))
    names = owl.teach(*make_embeddings([2], 9, seed=2)).merge(7, 2, 11).split(7, 3)
    assert names == [7, "new-1", "new-2"]
    predicted = np.array(
        owl.predict(make_embeddings([2, 7, 11], 20, seed=1)[0]).labels, dtype=object
    ).reshape(3, 20)
    assert (predicted == predicted[:, :1]).all()
    assert set(predicted[:, 0]) == set(names)


def test_split_leaves_the_name_with_the_labeled_samples():
    owl = Owl(None).fit(*make_embeddings(range(5), 5))
    owl.discover(make_embeddings([9], 30)[0], 1)
    assert owl.merge(0, "new-1").split(0) == [0, "new-2"]
    assert owl.predict(make_embeddings([0, 9], 1, seed=1)[0]).labels == [0, "new-2"]


@pytest.mark.parametrize("max_samples", [0, 100_000])
def test_ignored_class_is_unknown_and_not_proposed_again(max_samples):
    owl = Owl(None, max_samples=max_samples).fit(*make_embeddings(range(10), 20))
    junk = make_embeddings([20], 20)[0]
    assert owl.ignore(*owl.discover(junk).new_classes, 3).classes == [0, 1, 2, *range(4, 10)]
    embeddings, labels = make_embeddings([3, 4, 20, 21], 20, seed=1)
    discovery = owl.discover(embeddings)
    assert discovery.new_classes == ["new-2"]
    assert discovery.unknown[np.isin(labels, [3, 20])].all()
    assert {*discovery.labels[20:40], *discovery.labels[60:]} == {4, "new-2"}
    assert set(discovery.labels) <= set(owl.classes)


def test_teach_restores_ignored_samples(owl):
    embeddings, labels = make_embeddings(range(20), 40)
    assert owl.ignore(3).sample_counts.ignored == 40
    assert_same_predictions(
        owl.teach(embeddings[120:160], [3] * 40), Owl(None).fit(embeddings, labels)
    )


def test_forget_leaves_no_trace_of_stored_samples(owl):
    embeddings, labels = make_embeddings(range(20), 40)
    assert_same_predictions(owl.forget(0, 19), Owl(None).fit(embeddings[40:-40], labels[40:-40]))


def test_assigned_samples_do_not_outlive_their_class(owl):
    owl.discover(make_embeddings([0], 10, seed=1)[0])
    assert owl.sample_counts.assigned > 0
    assert 0 not in owl.remove(make_embeddings([0], 40)[0]).classes
    assert owl.sample_counts.pending == 10


def test_find_label_errors_lists_the_wrong_labels():
    embeddings, labels = make_embeddings(range(10), 20)
    wrong_labels, rows = labels.copy(), [3, 45, 110, 199]
    wrong_labels[rows] = [5, 0, 9, 2]
    owl = Owl(None).fit(*make_embeddings([50], 1)).teach(embeddings, wrong_labels)
    errors = owl.find_label_errors()
    assert sorted(errors.inputs) == rows
    assert errors.labels == wrong_labels[errors.inputs].tolist()
    assert errors.suggested_labels == labels[errors.inputs].tolist()
    assert errors.sessions == [1] * 4
    assert errors.scores.tolist() == sorted(errors.scores, reverse=True)
    assert (
        len(owl.teach(embeddings[errors.inputs], errors.suggested_labels).find_label_errors()) == 0
    )


def test_select_samples_covers_the_new_classes_without_duplicates(owl):
    embeddings, labels = add_bursts(*make_embeddings(range(24), 6, seed=1))
    assert sorted(labels[owl.select_samples(embeddings, 4)]) == [20, 21, 22, 23]
    assert len(owl.select_samples(embeddings, 1000)) == 24 * 6
    assert sorted(labels[Owl(None).select_samples(embeddings, 24)]) == list(range(24))
    assert owl.select_samples(make_embeddings(range(20), 40)[0], 5) == []


@pytest.mark.parametrize(
    ("call", "expected_message"),
    [
        (lambda owl: owl.split(99), "no class named 99"),
        (lambda owl: owl.split(1, 1), "count must be at least 2"),
        (lambda owl: owl.split(1, 41), "has 40 distinct samples"),
        (lambda owl: owl.ignore(*range(20)), "at least one class"),
        (lambda owl: owl.select_samples(np.ones((2, 64)), -1), "count must be at least 0"),
        (lambda owl: owl.remove(np.ones((2, 3))), "width 64"),
        (lambda owl: owl.teach(np.ones((2, 64)), [0, 1], groups=[1]), "groups"),
        (lambda owl: owl.predict(np.ones((2, 64)), top_k=0), "top_k must be at least 1"),
    ],
)
def test_invalid_argument_raises(owl, call, expected_message):
    state = owl.state
    with pytest.raises(ValueError, match=expected_message):
        call(owl)
    assert owl.state is state


@pytest.mark.parametrize("top_k", [1, 3, 12, 50])
def test_top_k_ranks_distinct_classes(owl, top_k):
    embeddings = make_embeddings(range(25), 2, seed=1, noise_std=2)[0]
    prediction, expected = owl.predict(embeddings, top_k=top_k), owl.predict(embeddings)
    assert expected.top_labels is expected.top_scores is None
    assert [row[0] for row in prediction.top_labels] == expected.labels
    assert {len(set(row)) for row in prediction.top_labels} == {min(top_k, 20)}
    np.testing.assert_array_equal(prediction.top_scores[:, 0], expected.scores)
    assert (np.diff(prediction.top_scores) <= 0).all()
    assert (prediction.top_scores.sum(1) <= 1 + 1e-6).all()


def test_evaluate_reports_per_class_accuracy_and_auroc(owl):
    embeddings, labels = make_embeddings([0, 1, 30], 10, seed=1)
    labels[:2] = 1
    scores = owl.evaluate(embeddings, labels)
    assert scores.per_class == pytest.approx({0: 100, 1: 100 * 10 / 12, 30: 0})
    assert scores.auroc == 100
    assert owl.evaluate(embeddings[:20], labels[:20]).auroc is None
