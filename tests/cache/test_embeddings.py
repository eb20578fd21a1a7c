import os
import random
import sqlite3
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from multiprocessing import get_context

import pytest
import torch
from PIL import Image

from fastowl import EmbeddingCache
from fastowl.backbones.backbone import ExecutionContext
from fastowl.cache import database
from fastowl.cache.hashing import hash_sources
from fastowl.data.images import LazyImage, UnreadableImageError

CONTEXT = ExecutionContext("", torch.device("cpu"), None)


@pytest.fixture
def cache(tmp_path):
    return EmbeddingCache(folder=tmp_path / "cache")


def get_database_path(cache):
    (path,) = cache.folder.glob("*.sqlite")
    return path


def write_images(directory, image_count):
    paths = [directory / f"{index}.bmp" for index in range(image_count)]
    for index, path in enumerate(paths):
        Image.new("RGB", (1, 1), (index % 256, index // 256, 0)).save(path)
    return paths


def edit_image(path):
    """Change the pixel, but neither the size nor the modification time of the file."""
    status = path.stat()
    edited_path = path.with_suffix(".edited")
    edited_path.write_bytes(path.read_bytes()[:-2] + b"\xff\x00")
    os.utime(edited_path, ns=(status.st_atime_ns, status.st_mtime_ns))
    edited_path.replace(path)


def compute_embedding(source):
    path = source.load_data() if isinstance(source, LazyImage) else source
    return torch.tensor(list(path.read_bytes()[-4:]) * 256, dtype=torch.float32)


def count_misses(cache, sources, namespace="model", before_compute=lambda source: None):
    """Embed `sources` through `cache`, check the result, and return how many were computed."""
    computed = []

    def compute_embeddings(uncached):
        for source in uncached:
            before_compute(source)
            computed.append(source)
            yield compute_embedding(source)[None]

    chunks = cache.get_or_compute(sources, namespace, compute_embeddings, CONTEXT, False)
    actual = torch.cat(list(chunks))
    assert torch.equal(actual, torch.stack([compute_embedding(source) for source in sources]))
    return len(computed)


def count_misses_without_warnings(cache, sources):
    with warnings.catch_warnings(action="error"):
        return count_misses(cache, sources)


def test_key_is_content_and_namespace(cache, tmp_path):
    sources = write_images(tmp_path, 5)
    assert count_misses(cache, [*sources, sources[0]]) == 5
    sources[1] = sources[1].rename(tmp_path / "moved.bmp")
    assert count_misses(cache, sources) == 0
    edit_image(sources[0])
    assert count_misses(cache, sources) == 1
    assert count_misses(cache, sources, "other model") == 5
    assert count_misses(EmbeddingCache(0, cache.folder), sources) == 5


def test_each_file_is_hashed_once_per_call(cache, tmp_path, hash_counts):
    sources = write_images(tmp_path, 3)
    for call_count in (1, 2):
        count_misses(cache, sources)
        assert hash_counts == dict.fromkeys(sources, call_count)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_image_that_changes_after_hashing_is_not_cached(cache, tmp_path, is_lazy):
    (path,) = write_images(tmp_path, 1)
    source = LazyImage("image", lambda: path) if is_lazy else path
    count_misses(cache, [source], before_compute=lambda _: edit_image(path))
    assert count_misses(cache, write_images(tmp_path, 1)) == 1


def test_put_embeddings_reuses_hashes_and_skips_changed_files(cache, tmp_path, hash_counts):
    sources = hash_sources(write_images(tmp_path, 300))
    edit_image(sources[280])
    cache.put_embeddings(sources, "model", torch.stack(list(map(compute_embedding, sources))))
    assert set(hash_counts.values()) == {1}
    assert count_misses(cache, write_images(tmp_path, 300)) == 1


def test_images_are_validated_first_except_on_a_single_gpu(cache, tmp_path, simulate_single_gpu):
    sources = write_images(tmp_path, 3)
    sources[2].write_text("not an image")
    with pytest.raises(UnreadableImageError, match=r"2\.bmp"):
        count_misses(cache, sources, before_compute=lambda _: pytest.fail("work has started"))
    simulate_single_gpu()
    assert count_misses(cache, sources) == 3


def test_interrupted_call_resumes(cache, tmp_path):
    def interrupt(source):
        if source == sources[290]:
            raise KeyboardInterrupt

    sources = write_images(tmp_path, 300)
    with pytest.raises(KeyboardInterrupt):
        count_misses(cache, sources, before_compute=interrupt)
    assert count_misses(cache, sources) == 300 - 256


def test_least_recently_used_entries_are_evicted(tmp_path):
    cache, sources = EmbeddingCache(2**20, tmp_path / "cache"), write_images(tmp_path, 400)
    for start in range(20, 400, 20):
        count_misses(cache, sources[:20])
        count_misses(cache, sources[start : start + 20])
    assert sum(path.stat().st_size for path in cache.folder.iterdir()) <= cache.size
    assert count_misses(cache, sources[:20]) == 0
    assert count_misses(cache, sources[20:40]) == 20


CORRUPTIONS = {
    "half": lambda content: content[: len(content) // 2],
    "partial header": lambda content: content[:50],
    "text": lambda content: b"not a database" * 100,
    "zeroed pages": lambda content: content[:16384].ljust(len(content), b"\0"),
    "write version": lambda content: content[:18] + b"\xff" + content[19:],
    "renamed column": lambda content: content.replace(b"vector BLOB", b"vectox BLOB"),
    "schema encoding": lambda content: content.replace(b"CREATE TABLE", b"CREATE T\xffBLE"),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_file_is_rebuilt(cache, tmp_path, corruption):
    sources = write_images(tmp_path, 20)
    count_misses(cache, sources)
    path = get_database_path(cache)
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    with pytest.warns(UserWarning, match="rebuilt the corrupt embedding cache"):
        assert count_misses(cache, sources) == 20
    assert count_misses_without_warnings(cache, sources) == 0
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA auto_vacuum").fetchone() == (1,)


@pytest.mark.filterwarnings("ignore:rebuilt the corrupt")
def test_random_corruption_never_changes_a_result(cache, tmp_path):
    sources, rng = write_images(tmp_path, 8), random.Random(0)
    count_misses(cache, sources)
    path = get_database_path(cache)
    original = path.read_bytes()
    offsets = [offset for offset, byte in enumerate(original) if byte]
    total_misses = 0
    for offset in [*range(16, 100, 2), *rng.sample(offsets, 40)]:
        path.write_bytes(original[:offset] + rng.randbytes(2) + original[offset + 2 :])
        total_misses += count_misses(cache, sources)
        assert count_misses_without_warnings(cache, sources) == 0, offset
    assert total_misses > 40


def test_corrupt_weights_are_computed_again(cache):
    def get_weights(value):
        weights = {"weight": torch.full((100,), value, dtype=torch.uint8)}
        return cache.get_or_compute_weights("model", lambda: weights, CONTEXT)["weight"].tolist()

    assert get_weights(1) == get_weights(2) == [1] * 100
    path = get_database_path(cache)
    path.write_bytes(path.read_bytes().replace(b"\x01" * 100, b"\x09" * 100))
    assert get_weights(3) == get_weights(4) == [3] * 100


def test_locked_file_is_not_rebuilt(cache, tmp_path, monkeypatch):
    sources = write_images(tmp_path, 3)
    count_misses(cache, sources)
    monkeypatch.setattr(database, "_LOCK_TIMEOUT_SECONDS", 0)
    with closing(sqlite3.connect(get_database_path(cache))) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        with pytest.warns(UserWarning, match="without the embedding cache"):
            assert count_misses(cache, sources) == 3
    assert count_misses_without_warnings(cache, sources) == 0


def test_unusable_directory_only_warns(cache, tmp_path):
    cache.folder.touch()
    with pytest.warns(UserWarning, match="without the embedding cache"):
        assert count_misses(cache, write_images(tmp_path, 3)) == 3


def embed_in_small_calls(cache, sources):
    for start in range(0, len(sources), 10):
        count_misses_without_warnings(cache, sources[start : start + 10])


def test_two_processes_share_a_cache(cache, tmp_path):
    sources = write_images(tmp_path, 600)
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        list(pool.map(embed_in_small_calls, [cache] * 2, [sources, sources[::-1]]))
    assert count_misses(cache, sources) == 0
