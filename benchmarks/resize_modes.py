"""`python -m benchmarks.resize_modes DATA --per-class N`: few-shot accuracy by resize mode.

Each photograph is embedded as it is, and inside a 16:9 frame, at the center or at an edge.
"""

import argparse
import random
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from fastowl import Backbone
from fastowl.data.images import decode_image
from fastowl.data.readers import read_images

RESIZE_MODES = ("shortest", "squash", "longest")
LAYOUTS = ("original", "center", "edge")
FRAME_WIDTH, FRAME_HEIGHT = 768, 432
DRAW_COUNT = 1000


def compose_frame(subject, background, layout, rng):
    """Paste `subject` into a third of a wide frame, over the enlarged corner of `background`."""
    corner = background.crop((0, 0, background.width // 4, background.height // 4))
    frame = ImageOps.fit(corner, (FRAME_WIDTH, FRAME_HEIGHT))
    subject = ImageOps.contain(subject, (FRAME_WIDTH // 3, FRAME_HEIGHT), Image.Resampling.LANCZOS)
    margin = FRAME_WIDTH - subject.width
    edge_offset = rng.choice((0, margin))
    left = edge_offset if layout == "edge" else margin // 2
    frame.paste(subject, (left, (FRAME_HEIGHT - subject.height) // 2))
    return frame


def create_images(sources, layout):
    """Return an image in `layout` for each source. Both wide layouts have the same backgrounds."""
    if layout == "original":
        return sources
    rng = random.Random(0)
    images = [decode_image(source, FRAME_WIDTH) for source in sources]
    return [compose_frame(image, rng.choice(images), layout, rng) for image in images]


def compute_accuracies(embeddings, shot_count):
    """Return each class's accuracy in percent, from (classes, images per class, D) embeddings.

    Each draw labels `shot_count` images of each class, and assigns the others to the nearest mean.
    """
    embeddings = embeddings / np.linalg.norm(embeddings, axis=2, keepdims=True)
    class_count, image_count, _ = embeddings.shape
    labels, rng = np.arange(class_count)[:, None], np.random.default_rng(0)
    accuracies = []
    for _ in range(DRAW_COUNT):
        shuffled = embeddings[labels, rng.random((class_count, image_count)).argsort(1)]
        means = shuffled[:, :shot_count].mean(1)
        means /= np.linalg.norm(means, axis=1, keepdims=True)
        accuracies.append(((shuffled[:, shot_count:] @ means.T).argmax(2) == labels).mean(1))
    return 100 * np.mean(accuracies, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="training images, in a directory for each class")
    parser.add_argument("--per-class", type=int, default=12)
    parser.add_argument("--shots", type=int, default=1)
    parser.add_argument("--backbone", default="dinov2-s14")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument("--cache", type=Path, required=True, help="a directory for the embeddings")
    arguments = parser.parse_args()
    images, sources_by_label = read_images(arguments.data), defaultdict(list)
    for source, label in zip(images.sources, images.labels, strict=True):
        sources_by_label[label].append(source)
    sources = [
        source
        for class_sources in sources_by_label.values()
        for source in sorted(class_sources, key=str)[: arguments.per_class]
    ]
    arguments.cache.mkdir(parents=True, exist_ok=True)
    run_name = f"{arguments.data.name}-{arguments.per_class}-{arguments.backbone}"
    for layout in arguments.layouts:
        accuracies = {}
        for mode in RESIZE_MODES:
            path = arguments.cache / f"{run_name}-{layout}-{mode}.npy"
            if not path.exists():
                backbone = Backbone(arguments.backbone, resize_mode=mode)
                np.save(path, backbone.embed(create_images(sources, layout)).cpu().numpy())
            embeddings = np.load(path).reshape(len(sources_by_label), arguments.per_class, -1)
            accuracies[mode] = compute_accuracies(embeddings, arguments.shots)
            differences = accuracies[mode] - accuracies["shortest"]
            standard_error = differences.std(ddof=1) / len(differences) ** 0.5
            print(
                f"{run_name}, {layout}, {mode}: {accuracies[mode].mean():.1f} "
                f"({differences.mean():+.1f} +- {standard_error:.1f})",
                flush=True,
            )


if __name__ == "__main__":
    main()
