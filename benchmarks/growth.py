"""`python -m benchmarks.growth [JOB ...]`: how `Owl`'s time and memory scale with its input.

The jobs `million` and `files` generate their input. `discover` reads it from FASTOWL_DATA.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks import inputs
from benchmarks.measure import measure_call, measure_command
from fastowl import Backbone, EmbeddingCache, Owl
from fastowl.datasets.registry import read_splits
from fastowl.evaluation.registry import PROTOCOLS


def print_measurement(name, function):
    seconds, peak_mib = measure_call(function)
    print(f"{name}: {seconds:.2f} s, {peak_mib:,.0f} MiB added", flush=True)


def measure_cifar100_discovery():
    sessions = PROTOCOLS["cifar100"].split_sessions(
        *read_splits(inputs.get_data_path("cifar100-clip"))
    )
    labeled, unlabeled = sessions[0].train, sessions[1].train
    owl = Owl(None)
    for new_class_count in (10, None):
        print_measurement(f"fit {len(labeled):,} embeddings", partial(owl.fit, labeled))
        print_measurement(
            f"discover among {len(unlabeled):,}, count {new_class_count}",
            partial(owl.discover, unlabeled, new_class_count),
        )


def measure_synthetic_embeddings():
    generator = torch.Generator().manual_seed(0)
    class_means = torch.randn(1000, 768, generator=generator)
    for row_count in (100_000, 1_000_000):
        embeddings = torch.randn(row_count, 768, generator=generator).mul_(1.5)
        embeddings.view(-1, 1000, 768).add_(class_means)
        measure_owl_methods(embeddings, torch.arange(row_count) % 1000)


def measure_owl_methods(embeddings, labels):
    owl, shape = Owl(None), f"{len(embeddings):,} x {embeddings.shape[1]}"
    print_measurement(f"fit {shape}, 1,000 classes", lambda: owl.fit(embeddings, labels))
    print_measurement(f"predict {shape}", lambda: owl.predict(embeddings))
    owl.forget(*range(900, 1000))
    print_measurement(
        f"discover 100 forgotten classes in {shape}", lambda: owl.discover(embeddings)
    )
    accuracy = owl.evaluate(embeddings[:20_000], labels[:20_000]).all
    print(f"found {len(owl.classes) - 900}; accuracy {accuracy:.1f}")


def measure_predict_command():
    """Measure `fastowl predict`, with DINOv2-S at 28 pixels to keep the run short."""
    images = np.random.default_rng(0).integers(256, size=(100_000, 8, 8, 3), dtype=np.uint8)
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        for index, pixels in enumerate(images):
            directory = root / "all" / str(index // 10_000)
            directory.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(directory / f"{index}.png")
        owl = Owl(Backbone("dinov2-s14", size=28), cache=EmbeddingCache(0))
        owl.fit(map(Image.fromarray, images[:100]), np.arange(100) % 10).save(root / "a.owl")
        for file_count, directory in ((10_000, "all/0"), (100_000, "all")):
            environment = inputs.make_cache_environment(root / f"cache{file_count}")
            command = f"predict a.owl {directory}"
            seconds, peak_mib = measure_command(command, root, environment)
            print(f"predict {file_count:,} files: {seconds:.0f} s, peak {peak_mib:,.0f} MiB")


JOBS = {
    "discover": measure_cifar100_discovery,
    "million": measure_synthetic_embeddings,
    "files": measure_predict_command,
}

if __name__ == "__main__":
    for job_name in sys.argv[1:] or JOBS:
        JOBS[job_name]()
