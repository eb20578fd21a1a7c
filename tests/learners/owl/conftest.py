import pytest

from fastowl import Owl
from tests.factories import make_embeddings


@pytest.fixture
def owl():
    return Owl(None).fit(*make_embeddings(range(20), 40))
