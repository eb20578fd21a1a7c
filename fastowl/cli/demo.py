"""The `demo` command: learn six handwritten digits, then discover the other four."""

from argparse import Namespace

lazy import numpy as np
lazy from PIL import Image
lazy from sklearn.datasets import load_digits

from fastowl.cli import options
from fastowl.cli.output import create_console
from fastowl.evaluation.discovery import DiscoveryProtocol
lazy from fastowl.data.samples import ImageSet
lazy from fastowl.evaluation.tables import build_session_table
lazy from fastowl.learners.owl import Owl

_PROTOCOL = DiscoveryProtocol(
    base_class_count=6,
    base_images_per_class=40,
    session_count=2,
    classes_per_session=2,
    new_images_per_class=40,
    known_images_per_class=3,
    reserve_images_per_class=6,
)
_TEST_IMAGES_PER_CLASS = 15
_MAX_PIXEL_VALUE = 16


def add_parsers(subparsers: options.Subparsers) -> None:
    """Add this module's command to `subparsers`."""
    summary = "learn six digits, then discover the other four"
    parser = options.add_command(subparsers, "demo", summary, _run_demo)
    parser.add_argument("--backbone", help="a model name or directory")


def _run_demo(arguments: Namespace) -> None:
    owl, console = Owl(arguments.backbone or Owl.backbone, progress=True), create_console()
    console.print(
        f"Owl on {owl.backbone} learns six digits from labeled images, then twice finds two more "
        "among unlabeled ones.\nImages: the UCI handwritten digits (Alpaydin and Kaynak, 1998)."
    )
    digits = load_digits()
    pixels = (255 - digits.images * 255 / _MAX_PIXEL_VALUE).astype(np.uint8)
    images = ImageSet(list(map(Image.fromarray, pixels)), digits.target.tolist())
    sessions = _PROTOCOL.split_sessions(images, None, max_test_images=_TEST_IMAGES_PER_CLASS)
    scores = list(_PROTOCOL.run_sessions(owl, sessions))
    console.print(build_session_table("Accuracy on unseen images, in percent", _PROTOCOL, [scores]))
