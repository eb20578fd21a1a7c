import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastowl import Owl
from fastowl.learners.owl.history import compute_size_likelihood, count_discovered_samples
from tests.factories import make_embeddings


def make_bimodal_class(class_index, mode_distance):
    embeddings = make_embeddings([class_index], 30)[0]
    offset = np.random.default_rng(class_index).normal(0, mode_distance / 2, 64).astype(np.float32)
    return embeddings + np.repeat([[1], [-1]], 15, axis=0) * offset


def test_earlier_class_sizes_keep_a_bimodal_class_whole():
    labeled = make_embeddings(range(10), 20)
    earlier = make_embeddings(range(10, 16), 30, seed=1)
    discovered, taught = Owl(None).fit(*labeled), Owl(None).fit(*labeled).teach(*earlier)
    assert len(discovered.discover(earlier[0]).new_classes) == 6
    batches = [make_bimodal_class(index, 0.7) for index in range(20, 26)]

    def count_classes(owl):
        return [len(owl.discover(batch, dry_run=True).new_classes) for batch in batches]

    assert count_classes(discovered) == [1] * 6
    assert sum(count_classes(taught)) > 6


def test_rare_class_is_found_after_common_ones(owl):
    owl.discover(make_embeddings(range(20, 30), 100)[0])
    assert (
        len(owl.discover(make_embeddings([*range(30), *[40] * 8], 1, seed=1)[0]).new_classes) == 1
    )


@pytest.mark.parametrize("max_samples", [0, 100_000])
def test_history_has_only_classes_that_are_still_discovered(max_samples):
    owl = Owl(None, max_samples=max_samples).fit(*make_embeddings(range(10), 20))
    embeddings, labels = make_embeddings([*[20] * 4, *[21] * 3, *[22] * 2], 10)
    owl.discover(embeddings)
    assert count_discovered_samples(owl.state.model).tolist() == [40, 30, 20]
    owl.ignore("new-1").teach(embeddings[labels == 21], labels[labels == 21])
    assert count_discovered_samples(owl.state.model).tolist() == [20]


@given(st.integers(4, 10_000), st.integers(1, 50))
def test_size_likelihood_favors_the_earlier_size(size, class_count):
    sizes = torch.tensor([size, size / 4, size * 4.0])
    assert not compute_size_likelihood(sizes, sizes[:0]).any()
    same, smaller, larger = compute_size_likelihood(sizes, sizes[:1].repeat(class_count))
    assert same > 0 > max(smaller, larger)
