import numpy as np

from tests.factories import make_embeddings


def concatenate_embeddings(*batches):
    return np.concatenate([embeddings for embeddings, _ in batches])


def add_bursts(embeddings, labels, seed=0, noise_std=0.1):
    """Repeat each row 1 to 6 times, with noise."""
    rng = np.random.default_rng(seed)
    rows = np.repeat(np.arange(len(labels)), rng.integers(1, 7, len(labels)))
    noise = rng.normal(0, noise_std, embeddings[rows].shape).astype(np.float32)
    return embeddings[rows] + noise, labels[rows]


def assert_same_predictions(actual_owl, expected_owl, atol=1e-3):
    feature_dim = expected_owl.state.model.store.embeddings.shape[1]
    queries = make_embeddings(range(30), 3, seed=99, feature_dim=feature_dim)[0]
    actual, expected = actual_owl.predict(queries), expected_owl.predict(queries)
    assert set(actual_owl.classes) == set(expected_owl.classes)
    assert actual.labels == expected.labels
    assert actual.unknown.tolist() == expected.unknown.tolist()
    np.testing.assert_allclose(actual.scores, expected.scores, atol=atol)
    np.testing.assert_allclose(actual.familiarity, expected.familiarity, atol=10 * atol, rtol=atol)
