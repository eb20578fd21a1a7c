"""64-bit hashes that identify samples and groups. Saved files depend on their values."""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor

NO_GROUP = 0
_CHUNK_SIZE = 1024
# The SplitMix64 increment and multipliers as signed integers. int64 arithmetic wraps around.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)


def mix_bits(values: Tensor) -> Tensor:
    """Map int64 `values` to uniformly distributed int64 values, identically on every device."""
    values = (values + 1) * _INCREMENT
    for multiplier in _MULTIPLIERS:
        values = (values ^ ((values >> 32) & 0xFFFFFFFF)) * multiplier
    return values


def combine_hashes(hashes: Tensor, targets: Tensor) -> Tensor:
    """Return one hash for each pair of a hash and a class index."""
    return mix_bits(hashes + mix_bits(targets))


def hash_embeddings(embeddings: Tensor) -> Tensor:
    """Hash each row of (N, D) `embeddings`, independently of its dtype, device and batch."""
    multipliers = mix_bits(torch.arange(embeddings.shape[1], device=embeddings.device)) | 1
    hashes = []
    for chunk in embeddings.split(_CHUNK_SIZE):
        rows = chunk if chunk.dtype == torch.float64 else chunk.float()
        # Unlike a norm, a maximum and a division round alike everywhere. Adding 0 removes -0.0.
        scaled = (rows / rows.abs().amax(1, keepdim=True)).float() + 0.0
        hashes.append((scaled.view(torch.int32) * multipliers).sum(1))
    return mix_bits(torch.cat(hashes))


def truncate_digests(digests: Iterable[bytes]) -> Tensor:
    """Return the first 8 bytes of each digest as an int64."""
    values = [int.from_bytes(digest[:8], "little", signed=True) for digest in digests]
    return torch.tensor(values, dtype=torch.int64)


def hash_groups(groups: Iterable[str | int | None]) -> Tensor:
    """Hash each group identifier by its text, so that 3 equals "3". None gives `NO_GROUP`."""
    return truncate_digests(
        bytes(8) if group is None else hashlib.sha256(ascii(str(group)).encode()).digest()
        for group in groups
    )


def find_first_occurrences(keys: Tensor) -> Tensor:
    """Return, for each of (N,) `keys`, the lowest index that holds the same key."""
    _, inverse = keys.unique(return_inverse=True)
    indices = torch.arange(len(keys), device=keys.device)
    return indices.scatter_reduce(0, inverse, indices, "amin", include_self=False)[inverse]


def mask_first_occurrences(keys: Tensor) -> Tensor:
    """Return an (N,) mask that is false for each of `keys` that occurred before."""
    return find_first_occurrences(keys) == torch.arange(len(keys), device=keys.device)


def find_matches(queries: Tensor, keys: Tensor) -> Tensor:
    """Return, for each of (N,) `queries`, the first index at which `keys` has it, or -1."""
    indices = find_first_occurrences(torch.cat([keys, queries]))[len(keys) :]
    return indices.masked_fill(indices >= len(keys), -1)
