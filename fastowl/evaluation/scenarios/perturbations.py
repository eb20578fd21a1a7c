"""Near-duplicates, distribution shift and label noise, for embeddings and for images."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from PIL import Image, ImageEnhance

from fastowl.data.images import ImageSource, LazyImage, decode_image
from fastowl.data.samples import EmbeddingSet, ImageSet, Inputs
from fastowl.evaluation.scenarios.sampler import ScenarioSampler
from fastowl.utils.typing import Label

MAX_BURST_LENGTH = 6
# The noise within a burst of embeddings, relative to the within-class deviation.
BURST_NOISE_SCALE = 0.25
# The most that a burst frame crops from each side and changes in brightness, as a fraction.
BURST_JITTER = 0.04
# The opacity of the color overlay on images at drift strength 1.
MAX_DRIFT_OPACITY = 0.4
# Perturbed JPEG files are decoded at a reduced size, with at least this shorter side in pixels.
_MIN_DECODED_SIDE = 512

type _ImageTransform = Callable[[Image.Image], Image.Image]


def add_bursts(batch: Inputs, sampler: ScenarioSampler) -> Inputs:
    """Replace each sample with 1 to `MAX_BURST_LENGTH` consecutive near-duplicates."""
    lengths = sampler.rng.integers(1, MAX_BURST_LENGTH + 1, len(batch))
    repeated = batch.select(np.repeat(np.arange(len(batch)), lengths).tolist())
    if isinstance(repeated, EmbeddingSet):
        noise = BURST_NOISE_SCALE * sampler.sample_residuals(len(repeated))
        return replace(repeated, embeddings=repeated.embeddings + noise)
    margins = sampler.rng.uniform(0, BURST_JITTER, (len(repeated), 4)).tolist()
    brightnesses = sampler.rng.uniform(1 - BURST_JITTER, 1 + BURST_JITTER, len(repeated)).tolist()
    transforms = (
        partial(_jitter_image, margins=margin, brightness=brightness)
        for margin, brightness in zip(margins, brightnesses, strict=True)
    )
    return _transform_images(repeated, transforms)


def create_drift(sampler: ScenarioSampler) -> Callable[[Inputs, float], Inputs]:
    """Sample one distribution shift that applies to every class.

    Returns:
        A function of a batch and a strength in [0, 1]. At strength 1, it translates embeddings by
        one random within-class deviation, and overlays images with one random color.
    """
    color = tuple(sampler.rng.integers(256, size=3).tolist())
    offset = sampler.sample_residuals(1) if isinstance(sampler.dataset, EmbeddingSet) else 0.0

    def apply_drift(batch: Inputs, strength: float) -> Inputs:
        if isinstance(batch, EmbeddingSet):
            return replace(batch, embeddings=batch.embeddings + strength * offset)
        transform = partial(_overlay_color, color=color, opacity=strength * MAX_DRIFT_OPACITY)
        return _transform_images(batch, [transform] * len(batch))

    return apply_drift


def corrupt_labels(batch: Inputs, sampler: ScenarioSampler, fraction: float) -> Inputs:
    """Relabel `fraction` of the samples, each as another class of `batch` chosen uniformly."""
    labels: list[Label] = list(batch.labels or ())
    class_names = list(dict.fromkeys(labels))
    for index in sampler.rng.permutation(len(labels))[: round(fraction * len(labels))]:
        other_names = [name for name in class_names if name != labels[index]]
        labels[index] = other_names[sampler.rng.integers(len(other_names))]
    return replace(batch, labels=labels)


def _transform_images(images: ImageSet, transforms: Iterable[_ImageTransform]) -> ImageSet:
    """Apply one transform per image on access, so that no decoded image stays in memory."""
    sources = [
        LazyImage(name, partial(_load_transformed_image, source, transform))
        for name, source, transform in zip(images.names, images.sources, transforms, strict=True)
    ]
    return replace(images, sources=sources)


def _load_transformed_image(source: ImageSource, transform: _ImageTransform) -> Image.Image:
    return transform(decode_image(source, _MIN_DECODED_SIDE))


def _jitter_image(image: Image.Image, margins: Sequence[float], brightness: float) -> Image.Image:
    left, top, right, bottom = margins
    width, height = image.size
    box = (left * width, top * height, (1 - right) * width, (1 - bottom) * height)
    return ImageEnhance.Brightness(image.resize(image.size, box=box)).enhance(brightness)


def _overlay_color(image: Image.Image, color: tuple[int, ...], opacity: float) -> Image.Image:
    return Image.blend(image, Image.new("RGB", image.size, color), opacity)
