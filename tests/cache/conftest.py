from collections import Counter

import pytest

from fastowl.cache import hashing
from fastowl.data import images


@pytest.fixture
def hash_counts(monkeypatch):
    """How often each file has been hashed."""
    counts, hash_image = Counter(), images.hash_image

    def count_and_hash(source):
        counts[source] += 1
        return hash_image(source)

    for module in (images, hashing):
        monkeypatch.setattr(module, "hash_image", count_and_hash)
    return counts


@pytest.fixture
def simulate_single_gpu(monkeypatch):
    """A function that makes `ExecutionContext.validate_images` act as it does on one GPU."""
    return lambda: monkeypatch.setattr("fastowl.backbones.backbone.has_triton", lambda _: True)
