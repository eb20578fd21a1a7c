"""Each baseline against a direct computation of its published formula on all samples at once."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.special import softmax
from sklearn.linear_model import Ridge
from sklearn.preprocessing import normalize

from fastowl import NCM, FeCAM, RanPAC
from fastowl.learners.baselines.ranpac import select_ridge
from tests.factories import make_embeddings

FEATURE_DIM = 12
QUERIES = normalize(make_embeddings(range(4), 5, seed=9, feature_dim=FEATURE_DIM)[0].astype(float))


def make_batch(class_indices, samples_per_class, seed):
    embeddings, labels = make_embeddings(class_indices, samples_per_class, seed, FEATURE_DIM)
    return normalize(embeddings.astype(float)), labels


def learn_batches(learner, *batches):
    """Fit and teach `batches` in turn, and return their concatenation."""
    learner.fit(*batches[0])
    for batch in batches[1:]:
        learner.teach(*batch)
    return map(np.concatenate, zip(*batches, strict=True))


def assert_logits_match(learner, expected_logits):
    prediction = learner.predict(QUERIES, top_k=len(learner.classes))
    actual = np.take_along_axis(prediction.top_scores, np.argsort(prediction.top_labels), 1)
    np.testing.assert_allclose(actual, softmax(expected_logits, axis=1), atol=1e-4)


@given(st.integers(1, 30), st.integers(1, 30))
def test_ncm_is_the_cosine_to_class_means(first_size, second_size):
    learner = NCM(None, temperature=1.0)
    batches = make_batch(range(3), first_size, 0), make_batch([1, 3], second_size, 1)
    embeddings, labels = learn_batches(learner, *batches)
    means = [embeddings[labels == label].mean(0) for label in range(4)]
    assert_logits_match(learner, -cdist(QUERIES, means, "cosine"))


@given(st.integers(1, 30), st.integers(1, 30), st.sampled_from([0.1, 1.0, 100.0, "auto"]))
def test_fecam_is_the_mahalanobis_distance_under_correlations(first_size, second_size, shrinkage):
    learner = FeCAM(None, shrinkage=shrinkage, temperature=1.0)
    batches = make_batch(range(3), first_size, 0), make_batch([1, 3], second_size, 1)
    embeddings, labels = learn_batches(learner, *batches)
    if shrinkage == "auto":
        shrinkage = max(5, FEATURE_DIM / np.bincount(labels).min())
    distances = []
    for samples in (embeddings[labels == label] for label in range(4)):
        covariance = np.eye(FEATURE_DIM) if len(samples) == 1 else np.cov(samples.T)
        covariance += shrinkage * covariance.diagonal().mean() * np.eye(FEATURE_DIM)
        stds = np.sqrt(covariance.diagonal())
        precision = np.linalg.inv(covariance / np.outer(stds, stds))
        distances.append(cdist(QUERIES, [samples.mean(0)], "mahalanobis", VI=precision) ** 2)
    assert_logits_match(learner, -np.hstack(distances))


@pytest.mark.parametrize("balance_classes", [False, True])
@pytest.mark.parametrize("projection_dim", [20, 700])
def test_ranpac_is_ridge_regression_on_random_features(balance_classes, projection_dim):
    learner = RanPAC(
        None,
        projection_dim=projection_dim,
        ridge=30.0,
        balance_classes=balance_classes,
        temperature=1.0,
    )
    batches = make_batch(range(3), 700, 0), make_batch([3], 4, 1)
    embeddings, labels = learn_batches(learner, *batches)
    projection = learner.state.tensors["projection"].numpy()
    assert (projection.mean(), projection.std()) == pytest.approx((0, 1), abs=0.2)
    weights = 1 / np.bincount(labels)[labels] if balance_classes else None
    reference = Ridge(30.0, fit_intercept=False)
    reference.fit((embeddings @ projection).clip(0), np.eye(4)[labels], weights)
    assert_logits_match(learner, reference.predict((QUERIES @ projection).clip(0)))


@pytest.mark.parametrize("width", [30, 200])
def test_ridge_search_minimizes_the_held_out_error(width):
    hidden, labels = make_embeddings(range(5), 10, feature_dim=width, noise_std=3)
    hidden, outputs = hidden.astype(float), np.eye(5)[labels]
    train, test = np.split(torch.randperm(50, generator=torch.Generator()).numpy(), [40])

    def compute_error(ridge):
        model = Ridge(ridge, fit_intercept=False).fit(hidden[train], outputs[train])
        return np.square(model.predict(hidden[test]) - outputs[test]).mean()

    actual = select_ridge(torch.tensor(hidden), torch.tensor(outputs), torch.Generator())
    assert actual == min(10.0 ** np.arange(-8, 9), key=compute_error)


@pytest.mark.parametrize("ridge", ["auto", 1e-8])
def test_ranpac_solves_a_singular_gram_matrix(ridge):
    learner = RanPAC(None, projection_dim=600, ridge=ridge, balance_classes=False)
    batches = make_batch(range(3), 10, 0), make_batch([3], 1, 1)
    embeddings, labels = learn_batches(learner, *batches)
    assert learner.predict(embeddings).labels == labels.tolist()
