"""The reader of precomputed embeddings, which a learner without a backbone takes."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from fastowl.data.samples import EmbeddingSet
from fastowl.ops.arrays import to_tensor

MAX_EMBEDDING_DIM = 16_384


def read_embeddings(data: Any) -> EmbeddingSet:
    """Read embeddings, without copying an array.

    Args:
        data: An (N, D) NumPy, torch or CuPy array, or the path of an `.npz` file.

    Raises:
        ValueError: If `data` is not a non-empty numeric matrix, or D exceeds `MAX_EMBEDDING_DIM`.
    """
    if isinstance(data, EmbeddingSet):
        return data
    if isinstance(data, str | os.PathLike) and Path(data).suffix.lower() == ".npz":
        return _read_npz(Path(data).expanduser())
    array = data if hasattr(data, "__dlpack__") else np.asarray(data)
    if isinstance(array, np.ndarray) and array.dtype.kind not in "fiub":
        raise ValueError(
            f"with no backbone, data must be an (N, D) array of numbers, got {type(data).__name__}"
        )
    embeddings = to_tensor("data", array).detach()
    shape = tuple(embeddings.shape)
    if len(shape) != 2 or not embeddings.numel():
        raise ValueError(f"data must be (N, D) embeddings and not empty, got {shape}")
    if shape[1] > MAX_EMBEDDING_DIM:
        raise ValueError(
            f"the embedding dimension must be at most {MAX_EMBEDDING_DIM:,}, got {shape[1]:,}"
        )
    return EmbeddingSet(embeddings)


def _read_npz(file: Path) -> EmbeddingSet:
    """Read `embeddings` or `codes * scale + offset`, and `labels`, which may index `names`."""
    with np.load(file) as archive:
        if "codes" in archive:
            array = archive["codes"].astype(np.float32) * archive["scale"] + archive["offset"]
        elif "embeddings" in archive:
            array = archive["embeddings"]
        else:
            raise ValueError(f"{file} has no array named 'embeddings'")
        labels = archive.get("labels")
        if labels is not None and "names" in archive:
            labels = archive["names"][labels]
    return EmbeddingSet(
        read_embeddings(array).embeddings, None if labels is None else labels.tolist()
    )
