"""The arguments and options that several commands share."""

import argparse
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path

type Subparsers = argparse._SubParsersAction[ArgumentParser]

# The keyword arguments of `read_images` that `add_data_arguments` declares.
READ_OPTIONS = (
    "encoding",
    "path_column",
    "label_column",
    "group_column",
    "image_directory",
    "skip_unreadable",
)


def add_command(
    subparsers: Subparsers, name: str, summary: str, run_command: Callable[[Namespace], None]
) -> ArgumentParser:
    """Add the command `name`, which calls `run_command` with the parsed arguments."""
    parser = subparsers.add_parser(
        name,
        aliases=[name.replace("-", "_")] if "-" in name else [],  # As the method is spelled.
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
    )
    parser.set_defaults(run_command=run_command, parser=parser)
    return parser


def add_model_argument(parser: ArgumentParser) -> None:
    """Add the positional argument MODEL."""
    parser.add_argument("model", type=parse_path, help="the learner's file, such as birds.owl")


def add_data_arguments(parser: ArgumentParser) -> None:
    """Add the positional argument DATA, and one option for each of `READ_OPTIONS`."""
    parser.add_argument(
        "data",
        type=parse_path,
        help="a directory, zip archive, image, CSV manifest, Parquet file, or .npz of embeddings",
    )
    add_option = parser.add_argument_group("reading data").add_argument
    add_option("--encoding", metavar="CODEC", help="of a manifest or zip archive (default: UTF-8)")
    add_option("--path-column", metavar="NAME", help="a table's column of paths, ids or images")
    add_option("--label-column", metavar="NAME", help="a table's column of labels")
    add_option("--group-column", metavar="NAME", help="a table's column of sequence ids")
    add_option(
        "--image-directory",
        type=parse_path,
        metavar="DIRECTORY",
        help="the base of a table's paths (default: the table's directory)",
    )
    add_option("--skip-unreadable", action="store_true", help="skip and list unreadable images")


def add_backbone_options(parser: ArgumentParser) -> None:
    """Add `--backbone`, `--device` and `--int8`."""
    add_option = parser.add_argument_group("backbone").add_argument
    add_option(
        "--backbone",
        help="a built-in, timm or open_clip name, a Hugging Face repository, or a directory "
        "(default: the learner's)",
    )
    add_option("--device", help="such as cpu, cuda:1 or mps (default: the GPU if there is one)")
    add_option(
        "--int8",
        action=argparse.BooleanOptionalAction,
        help="use 8-bit matmuls: faster on a CPU, and less exact (default: as the learner did)",
    )


def add_runtime_options(parser: ArgumentParser) -> None:
    """Add the options that `CommandContext` requires."""
    add_backbone_options(parser)
    parser.add_argument("--no-cache", action="store_true", help="disable the embedding cache")
    parser.add_argument("--quiet", action="store_true", help="no progress bars or status messages")
    parser.add_argument("--force", action="store_true", help="replace existing output files")


def add_save_options(
    parser: ArgumentParser, *, can_create: bool = False, required: bool = True
) -> None:
    """Add the choice of `--in-place`, `--save-as` and, if `can_create`, `--create`."""
    add_option = parser.add_mutually_exclusive_group(required=required).add_argument
    add_option("--in-place", action="store_true", help="update the model file")
    add_option("--save-as", type=parse_path, metavar="FILE", help="write the result to a new file")
    if can_create:
        add_option("--create", action="store_true", help="start a new Owl in the model file")


def add_table_options(parser: ArgumentParser) -> None:
    """Add `--out` and `--format`."""
    parser.add_argument("--out", type=parse_path, metavar="FILE", help="default: standard output")
    parser.add_argument("--format", choices=("csv", "json"), help="default: by --out, or csv")


def add_prediction_options(parser: ArgumentParser) -> None:
    """Add the options that `write_predictions` requires, and those of `Learner.predict`."""
    add_table_options(parser)
    parser.add_argument(
        "--false-alarms",
        type=float,
        metavar="RATE",
        help="the fraction of known-class images to flag as unknown (default: the learner's, 0.05)",
    )
    parser.add_argument(
        "--top-k", type=parse_positive_int, metavar="K", help="also write the K best classes"
    )
    parser.add_argument(
        "--sort-into",
        type=parse_path,
        metavar="DIRECTORY",
        help="copy the images into one subdirectory per class",
    )
    parser.add_argument("--link", action="store_true", help="with --sort-into, link and not copy")


def add_vocabulary_options(parser: ArgumentParser) -> None:
    """Add `--vocabulary` and `--clip`."""
    parser.add_argument(
        "--vocabulary", type=parse_path, metavar="FILE", help="class names to suggest, one per line"
    )
    parser.add_argument("--clip", default="clip-vit-b16", help="the model that suggests them")


def add_settings_options(parser: ArgumentParser) -> None:
    """Add `--paper` and `--set`."""
    parser.add_argument("--paper", action="store_true", help="start from the paper's settings")
    parser.add_argument(
        "--set",
        type=_parse_override,
        action="append",
        default=[],
        dest="overrides",
        metavar="NAME=VALUE",
        help="a learner's setting, such as adapt=true or discovery.epochs=30",
    )


def format_option(name: str) -> str:
    """Return the command-line spelling of the argparse destination `name`."""
    return f"--{name.replace('_', '-')}"


def parse_path(text: str) -> Path:
    """Convert an argument to a path. A shell does not expand the `~` of `--out=~/a.csv`."""
    path = Path(text)
    return path.expanduser() if path.parts[:1] == ("~",) else path


def parse_non_negative_int(text: str) -> int:
    """Convert an argument to an integer >= 0."""
    if not text.isdecimal():
        raise ArgumentTypeError(f"expected a non-negative integer, got {text!r}")
    return int(text)


def parse_positive_int(text: str) -> int:
    """Convert an argument to an integer >= 1."""
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _parse_override(text: str) -> tuple[str, str]:
    name, separator, value = text.partition("=")
    if not separator:
        raise ArgumentTypeError(f"expected NAME=VALUE, got {text!r}")
    return name.strip(), value.strip()
