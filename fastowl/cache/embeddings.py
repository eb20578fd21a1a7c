"""The on-disk cache of embeddings, keyed by image content and by the model that computed them."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor

from fastowl.backbones.backbone import ExecutionContext
from fastowl.cache.database import CacheDatabase
from fastowl.cache.hashing import HashedSources, hash_sources
from fastowl.data.images import ImageSource
from fastowl.utils.distributed import all_reduce_max
from fastowl.utils.files import GIB
from fastowl.utils.progress import show_progress_bar
from fastowl.utils.typing import PathLike, StateDict

# An interruption loses at most one chunk of images.
_CPU_CHUNK_SIZE = 256
_ACCELERATOR_CHUNK_SIZE = 16_384

type EmbeddingFunction = Callable[[Sequence[ImageSource]], Iterable[Tensor]]


@dataclass(frozen=True)
class EmbeddingCache:
    """A cache of each image's embedding, which any number of processes may share.

    Args:
        size: The limit in bytes, above which the least recently used entries are evicted. 0
            disables the cache.
        folder: The directory of the cache file. Defaults to the user's cache directory.
    """

    size: int = 2 * GIB
    folder: PathLike | None = None

    def get_or_compute(
        self,
        sources: Sequence[ImageSource],
        namespace: str,
        compute_embeddings: EmbeddingFunction,
        context: ExecutionContext,
        progress: bool | None,
    ) -> Iterator[Tensor]:
        """Read each image's embedding from the cache, or compute and store it.

        Args:
            sources: The images.
            namespace: Identifies everything that the result of `compute_embeddings` depends on.
            compute_embeddings: Maps the uncached images to batches of (B, D) embeddings.
            context: The device, and the process group whose members all make this call.
            progress: Whether to show a progress bar. With None, only a terminal gets one.

        Yields:
            (B, D) float32 chunks on `context.device`, in the order of `sources`.

        Raises:
            UnreadableImageError: If an image cannot be read, or an uncached one cannot be decoded.
        """
        chunk_size = _CPU_CHUNK_SIZE if context.device.type == "cpu" else _ACCELERATOR_CHUNK_SIZE
        sources = hash_sources(sources)
        keys = [_build_key(namespace, image_hash) for image_hash in sources.hashes]
        context.validate_images(self._iterate_uncached(sources, keys))
        with show_progress_bar("Embedding", len(sources), progress) as advance_progress:
            for start in range(0, len(keys), chunk_size):
                chunk_keys = keys[start : start + chunk_size]
                values = self._database.read_values(chunk_keys)
                # The processes share the computation, so a miss in one is a miss in all.
                miss_flags = [int(key not in values) for key in chunk_keys]
                miss_flags = all_reduce_max(context.group, miss_flags, context.device)
                missing = {keys[i]: i for i, is_miss in enumerate(miss_flags, start) if is_miss}
                advance_progress(len(chunk_keys) - len(missing))
                if missing:
                    uncached = sources.select(list(missing.values()))
                    computed: list[bytes] = []
                    for batch in compute_embeddings(uncached):
                        computed += _serialize_rows(batch)
                        advance_progress(len(batch))
                    values |= zip(missing, computed, strict=True)
                    self._write_embeddings(uncached, namespace, computed)
                chunk = np.stack([np.frombuffer(values[key], np.float32) for key in chunk_keys])
                yield torch.from_numpy(chunk).to(context.device)

    def put_embeddings(
        self, sources: Sequence[ImageSource], namespace: str, embeddings: Tensor
    ) -> None:
        """Store embeddings that were computed elsewhere.

        Args:
            sources: N images. Pass the result of `hash_sources` from before the computation, so
                that they are not hashed again and those that changed since are left out.
            namespace: As in `get_or_compute`.
            embeddings: (N, D).
        """
        sources = hash_sources(sources)
        for indices in batched(range(len(sources)), _CPU_CHUNK_SIZE):
            values = _serialize_rows(embeddings[indices[0] : indices[-1] + 1])
            self._write_embeddings(sources.select(indices), namespace, values)

    def get_or_compute_weights(
        self, namespace: str, compute_weights: Callable[[], StateDict], context: ExecutionContext
    ) -> StateDict:
        """Read trained weights from the cache, or compute and store them.

        Args:
            namespace: Identifies everything that the result of `compute_weights` depends on.
            compute_weights: Trains the weights.
            context: The process group whose members all make this call.

        Returns:
            The weights, which are on the CPU after a cache hit.
        """
        key = _build_key(namespace, b"")
        values = self._database.read_values([key])
        if not all_reduce_max(context.group, [int(key not in values)], context.device)[0]:
            return load(values[key])
        weights = {name: tensor.cpu() for name, tensor in compute_weights().items()}
        self._database.write_values({key: save(weights)})
        return weights

    @property
    def _database(self) -> CacheDatabase:
        return CacheDatabase(self.size, self.folder)

    def _iterate_uncached(self, sources: HashedSources, keys: list[bytes]) -> Iterator[ImageSource]:
        for chunk in batched(zip(sources, keys, strict=True), _ACCELERATOR_CHUNK_SIZE):
            present_keys = self._database.find_keys([key for _, key in chunk])
            yield from (source for source, key in chunk if key not in present_keys)

    def _write_embeddings(
        self, sources: HashedSources, namespace: str, values: list[bytes]
    ) -> None:
        """Skip any image that changed after hashing, as its key describes the old content."""
        if self.size:
            self._database.write_values(
                {
                    _build_key(namespace, sources.hashes[index]): value
                    for index, value in enumerate(values)
                    if sources.is_unchanged(index)
                }
            )


def _serialize_rows(embeddings: Tensor) -> list[bytes]:
    return [row.tobytes() for row in embeddings.float().cpu().numpy()]


def _build_key(namespace: str, image_hash: bytes) -> bytes:
    return hashlib.sha256(namespace.encode() + image_hash).digest()[:16]
