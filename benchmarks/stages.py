"""`python -m benchmarks.stages`: the latency of each step inside the learner methods, on CLIP."""

import subprocess
import sys
import tempfile
from copy import copy
from functools import partial
from pathlib import Path
from statistics import median
from timeit import repeat

import torch

import fastowl
from benchmarks import inputs
from benchmarks.report import format_header, format_row
from fastowl.data.images import hash_image, validate_readable
from fastowl.data.transforms import View
from fastowl.learners.naming import build_zero_shot_prompts


def print_latency(name, function, item_count=1, repeat_count=3):
    """Print the median milliseconds per item as a table row."""
    milliseconds = 1000 * median(repeat(function, number=1, repeat=repeat_count)) / item_count
    print(format_row(name, f"{milliseconds:,.{0 if milliseconds > 10 else 2}f}"), flush=True)


def measure_startup():
    for name, code in (
        ("Python, importing torch", "import torch"),
        ("The same, with fastowl's learners", "import fastowl; fastowl.load"),
        (
            "The same, loading CLIP",
            "import fastowl; fastowl.load; fastowl.Backbone().execution_context",
        ),
    ):
        print_latency(name, partial(subprocess.run, [sys.executable, "-c", code], check=True))


def measure_decoding(description, paths, transform):
    augmented_views = [View(path, 1) for path in paths]
    steps = {
        f"Hash {description}": lambda: list(map(hash_image, paths)),
        f"Check that {description} is whole": lambda: validate_readable(paths),
        f"Decode and crop {description}, one core": lambda: transform.transform_batch(
            map(View, paths)
        ),
        f"Decode and augment {description}, one core": lambda: transform.transform_batch(
            augmented_views
        ),
    }
    for name, function in steps.items():
        print_latency(name, function, item_count=len(paths))


def measure_learners(backbone, directory):
    paths = sorted(directory.glob("*/*"))
    pixels = backbone.transform.transform_batch([View(paths[0])])
    print_latency("The trunk, one image alone", lambda: backbone.trunk(pixels), repeat_count=9)
    prompts = build_zero_shot_prompts(range(100))
    print_latency("The text encoder, 100 captions", lambda: backbone.text_encoder.encode(prompts))
    schedule = fastowl.Schedule(
        epochs=1, rate=0.01, block_rate=0.001, batch_size=128, split_small_sets=False
    )
    dmcl = fastowl.DMCL(
        backbone,
        fitting=schedule,
        discovery=schedule,
        views=1,
        cache=fastowl.EmbeddingCache(0),
        store=fastowl.ViewStore(folder=directory.parent, keep=True),
    ).fit(directory)

    def time_discover(epochs):
        return min(repeat(lambda: copy(dmcl).discover(paths, 2, epochs=epochs), number=1, repeat=2))

    # An epoch is one step here, and the difference cancels the setup time.
    one_step_seconds = time_discover(1)
    step_milliseconds = 1000 * (time_discover(21) - one_step_seconds) / 20
    print(
        format_row("A step of `DMCL.discover`, two views of 128 images", f"{step_milliseconds:.0f}")
    )
    model_path = directory.parent / "a.owl"
    print_latency("Save `DMCL`", lambda: dmcl.save(model_path))
    print_latency(
        "Load it, with the backbone at hand", lambda: fastowl.load(model_path, backbone=backbone)
    )
    dmcl.store = fastowl.ViewStore()
    print_latency("`DMCL.predict`, one image", lambda: dmcl.predict(paths[:1]), repeat_count=9)
    owl = fastowl.Owl(backbone, cache=dmcl.cache)
    owl.fit(paths[::8], [path.parent.name for path in paths[::8]])
    print_latency("`Owl.predict`, one image", lambda: owl.predict(paths[:1]), repeat_count=9)


@torch.no_grad()
def main():
    print(*format_header("Step", "Milliseconds"), sep="\n")
    measure_startup()
    backbone = fastowl.Backbone("clip-vit-b16")
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        small_directory = inputs.write_class_directories(root / "small", range(4), 128)
        large_directory = inputs.write_class_directories(
            root / "large", range(4), 8, full_size=True
        )
        for description, directory in (
            ("a thumbnail", small_directory),
            ("a 12-megapixel JPEG", large_directory),
        ):
            measure_decoding(description, sorted(directory.glob("*/*")), backbone.transform)
        measure_learners(backbone, small_directory)


if __name__ == "__main__":
    main()
