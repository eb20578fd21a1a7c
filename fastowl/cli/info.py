"""The `info` command, which loads no backbone."""

import json
from argparse import Namespace
from typing import cast

lazy from rich.table import Table

from fastowl.cli import options
from fastowl.cli.output import create_console, format_count
from fastowl.learners.registry import get_learner_name
lazy from fastowl.learners.loading import restore_learner
lazy from fastowl.learners.model_file import Checkpoint, read_model
lazy from fastowl.learners.owl import Owl
lazy from fastowl.learners.owl.finetuning import has_block_state


def add_parsers(subparsers: options.Subparsers) -> None:
    """Add this module's command to `subparsers`."""
    parser = options.add_command(subparsers, "info", "show what a model file holds", _run_info)
    options.add_model_argument(parser)
    parser.add_argument("--format", choices=("text", "json"), default="text")


def _run_info(arguments: Namespace) -> None:
    checkpoint = read_model(arguments.model)
    record, sample_counts = checkpoint.record, _count_samples(checkpoint)
    if arguments.format == "json":
        print(json.dumps(record | ({"samples": sample_counts} if sample_counts else {}), indent=1))
        return
    console = create_console()
    source = record["backbone"]["name"] if record["backbone"] else "embeddings"
    sessions = format_count(record["sessions"], "session")
    console.print(f"{record['learner']} on {source}, after {sessions}")
    if sample_counts:
        entries = (f"{count:,} {origin}" for origin, count in sample_counts.items() if count)
        console.print(f"samples: {', '.join(entries)}")
    caption = format_count(len(record["classes"]), "class", "classes")
    table = Table("Class", "Session", "Named", caption=caption)
    for info in record["classes"]:
        name = repr(info["name"])  # Distinguishes 3 from "3", and escapes control characters.
        table.add_row(name, str(info["session"]), "not yet" if info["discovered"] else "yes")
    console.print(table)


def _count_samples(checkpoint: Checkpoint) -> dict[str, int]:
    """Return an Owl's sample counts by origin, or nothing for another learner."""
    if checkpoint.record["learner"] != get_learner_name(Owl):
        return {}
    # Restoring a fine-tuned block would load the backbone, and the counts do not depend on it.
    tensors = {key: x for key, x in checkpoint.tensors.items() if not has_block_state({key: x})}
    owl = cast(Owl, restore_learner(checkpoint._replace(tensors=tensors), None))
    return owl.sample_counts._asdict()
