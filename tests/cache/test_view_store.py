import random

import pytest
import torch

from fastowl import EmbeddingCache, Owl, ViewStore
from fastowl.cache.tensor_file import DTYPE, KEY_BYTES, PersistentTensorStore, get_row_bytes
from fastowl.cache.views import ActivationExtractor, OnlineViews
from fastowl.data.images import UnreadableImageError
from tests.factories import make_color_images, write_class_directories

IMAGES = make_color_images("red", 20) + make_color_images("blue", 20)


@pytest.fixture
def computed_counts():
    """The size of each batch that `extractor` has computed."""
    return []


@pytest.fixture
def extractor(tiny_clip, computed_counts):
    def extract(pixels):
        computed_counts.append(len(pixels))
        return tiny_clip.trunk(pixels)

    shape = ActivationExtractor.create_for_last_block(tiny_clip).shape
    return ActivationExtractor(tiny_clip, "trunk", shape, extract)


def copy_activations(batch):
    return batch.activations.float().clone()


def read_all_views(store, extractor, view_count):
    return store.open_views(extractor, IMAGES, view_count, False).encode_all_views(copy_activations)


def get_required_bytes(extractor, view_count):
    return view_count * len(IMAGES) * get_row_bytes(extractor.shape)


def test_memory_disk_and_persistent_views_are_equal(extractor, tmp_path):
    expected = read_all_views(ViewStore(), extractor, 3)
    disk_store = ViewStore(memory=0, folder=tmp_path / "temporary")
    for store in (disk_store, ViewStore(folder=tmp_path / "persistent", keep=True)):
        assert torch.equal(read_all_views(store, extractor, 3), expected)
    assert not list(disk_store.folder.iterdir())
    online = OnlineViews(extractor, IMAGES, False).encode_center_crops(copy_activations)
    cached = disk_store.open_views(extractor, IMAGES, 3, False)
    actual = cached.encode_center_crops(copy_activations)
    torch.testing.assert_close(actual, online, atol=0.1, rtol=0.02)


@pytest.mark.parametrize("view_count", [1, 2, 5])
def test_sampled_pair_is_two_different_views_of_one_image(extractor, view_count):
    views = ViewStore().open_views(extractor, IMAGES, view_count, False)
    sample_indices, generator = torch.arange(40).flip(0), torch.Generator().manual_seed(0)
    batch = views.get_batch(views.sample_views(sample_indices, 2, slice(None), generator))
    assert torch.equal(batch.sample_indices.cpu(), sample_indices.repeat(2))
    first_views, second_views = batch.view_indices.chunk(2)
    assert ((first_views != second_views) == (view_count > 1)).all()
    assert torch.equal(views.memoize_encoder(copy_activations)(batch), copy_activations(batch))


def test_small_budget_reduces_the_view_count(extractor):
    store = ViewStore(memory=0, disk=get_required_bytes(extractor, 3) - 1)
    with pytest.warns(UserWarning, match="only 2 of the 4 requested views"):
        views = store.open_views(extractor, IMAGES, 4, False)
    assert views.activations.nbytes == get_required_bytes(extractor, 2)
    store = ViewStore(memory=0, disk=get_required_bytes(extractor, 1) - 1)
    with pytest.raises(ValueError, match=r"1 view per image.*views='fresh'"):
        store.open_views(extractor, IMAGES, 4, False)


def test_persistent_views_are_computed_once(extractor, computed_counts, tmp_path):
    store = ViewStore(folder=tmp_path, keep=True)
    assert torch.equal(read_all_views(store, extractor, 2), read_all_views(store, extractor, 2))
    assert sum(computed_counts) == 80
    assert store.count_missing_views(extractor, [image.copy() for image in IMAGES], 2) == 0
    assert store.count_missing_views(extractor, IMAGES + make_color_images("green", 1), 3) == 43


# Each function changes the content of a file of 80 records, and this many views become invalid.
CORRUPTIONS = {
    "truncated": (lambda content: content[: len(content) // 80 * 64 + 7], 16),
    "empty": (lambda content: b"", 80),
    "zeroed": (lambda content: bytes(len(content)), 80),
    "random": (lambda content: random.Random(0).randbytes(len(content)), 80),
    "flipped bit": (lambda content: content[:23] + bytes([content[23] ^ 1]) + content[24:], 1),
}


@pytest.mark.parametrize("suffix", ["keys", "rows"])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_views_are_rebuilt_within_the_budget(
    extractor, computed_counts, tmp_path, suffix, corruption
):
    store = ViewStore(disk=get_required_bytes(extractor, 2), folder=tmp_path, keep=True)
    expected = read_all_views(store, extractor, 2)
    corrupt, invalid_count = CORRUPTIONS[corruption]
    (path,) = tmp_path.glob(f"*.{suffix}")
    path.write_bytes(corrupt(path.read_bytes()))
    computed_counts.clear()
    for _ in range(2):
        actual = read_all_views(store, extractor, 2)
        # Another batch size may round to the adjacent bfloat16 value.
        torch.testing.assert_close(actual, expected, atol=0.1, rtol=0.02)
        assert sum(computed_counts) == invalid_count
    assert next(tmp_path.glob("*.rows")).stat().st_size == store.disk


def test_two_writers_do_not_reuse_the_same_free_row(tmp_path):
    stores = [PersistentTensorStore(tmp_path / "store", (1, 1)) for _ in range(2)]
    keys = [bytes([value]) * KEY_BYTES for value in range(2)]
    stores[0].put_rows(keys[:1], torch.zeros(1, 1, 1, dtype=DTYPE))
    (tmp_path / "store.rows").write_bytes(b"\xff\xff")
    stores[0].discard_corrupt_rows(keys)
    assert [store.read_index() for store in stores] == [{}, {}]
    for value, store in enumerate(stores):
        store.put_rows([keys[value]], torch.full((1, 1, 1), value, dtype=DTYPE))
    assert stores[0].read_index() == {keys[0]: 0, keys[1]: 1}
    assert stores[0].map_tensor().flatten().tolist() == [0, 1]


def test_images_are_validated_first_except_on_a_single_gpu(
    extractor, computed_counts, tmp_path, simulate_single_gpu
):
    if extractor.backbone.device.type != "cpu":
        pytest.skip("compares the CPU with a simulated GPU")
    (tmp_path / "bad.png").write_text("not an image")
    for starts_work in (False, True):
        with pytest.raises(UnreadableImageError, match=r"bad\.png"):
            ViewStore().open_views(extractor, [*IMAGES, tmp_path / "bad.png"], 2, False)
        assert bool(computed_counts) == starts_work
        simulate_single_gpu()


def test_persistent_store_reuses_the_hashes_of_the_embedding_cache(
    tiny_clip, tmp_path, hash_counts
):
    directory = write_class_directories(tmp_path / "images", ["red", "blue"], 2)
    owl = Owl(tiny_clip, adapt=False, cache=EmbeddingCache(), store=ViewStore(keep=True))
    owl.fit(directory)
    assert list(hash_counts.values()) == [1] * 4
