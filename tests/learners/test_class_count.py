import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from fastowl.learners.cgcd.class_count import estimate_new_class_count
from fastowl.stats.class_statistics import compute_class_means

KNOWN_COUNT = 12


def estimate_count(new_count, samples_per_class, seed, similarity=0.0):
    """A new_count class's center is a random vector plus `similarity` times a known center."""
    generator = torch.Generator().manual_seed(seed)
    centers = torch.randn(KNOWN_COUNT + new_count, 96, generator=generator)
    centers[KNOWN_COUNT:] += similarity * centers[:new_count]

    def sample_features(targets):
        return F.normalize(centers[targets] + torch.randn(len(targets), 96, generator=generator))

    labeled = torch.arange(KNOWN_COUNT).repeat(40)
    batch = torch.cat(
        [
            torch.arange(KNOWN_COUNT).repeat(5),
            KNOWN_COUNT + torch.arange(new_count).repeat(samples_per_class),
        ]
    )
    return estimate_new_class_count(
        sample_features(batch),
        compute_class_means(sample_features(labeled), labeled, KNOWN_COUNT),
        seed,
    )


@settings(max_examples=10)
@given(st.integers(0, 12), st.integers(10, 40), st.integers(0, 99))
def test_distinct_classes_are_counted(new_count, samples_per_class, seed):
    assert estimate_count(new_count, samples_per_class, seed) == new_count


@pytest.mark.parametrize("seed", range(3))
def test_classes_that_resemble_known_ones_are_counted(seed):
    assert estimate_count(12, 40, seed, similarity=1.5) == pytest.approx(12, abs=2)
