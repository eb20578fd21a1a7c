"""The commands that edit a learner's classes and samples."""

from collections.abc import Iterable
from typing import Any

from fastowl.cli import options
from fastowl.cli.context import CommandContext, add_learner_command
from fastowl.cli.output import format_count
lazy from fastowl.learners.base import Learner
lazy from fastowl.utils.typing import Label


def add_parsers(subparsers: options.Subparsers) -> None:
    """Add this module's commands to `subparsers`."""
    for name, summary, metavar, run_command in (
        ("rename", "give classes new names", "OLD NEW", _run_rename),
        ("merge", "merge classes into the first one", "CLASS", _run_merge),
        ("forget", "delete classes and their samples", "CLASS", _run_forget),
        ("ignore", "treat classes as unknown, and never propose them again", "CLASS", _run_ignore),
    ):
        parser = add_learner_command(subparsers, name, summary, run_command, has_data=False)
        parser.add_argument("names", nargs="+", metavar=metavar)
        options.add_save_options(parser)

    summary = "split a class by clustering its samples"
    parser = add_learner_command(subparsers, "split", summary, _run_split, has_data=False)
    parser.add_argument("name", metavar="CLASS")
    parser.add_argument(
        "count",
        nargs="?",
        type=options.parse_positive_int,
        default=2,
        help="the number of parts (default: 2)",
    )
    options.add_save_options(parser)

    summary = "remove images, as if the learner had never seen them"
    parser = add_learner_command(subparsers, "remove", summary, _run_remove)
    parser.add_argument(
        "--missing-ok",
        action="store_true",
        help="skip images that may have been folded into class statistics",
    )
    options.add_save_options(parser)


def _run_rename(context: CommandContext) -> None:
    names = context.arguments.names
    if len(names) % 2:
        raise ValueError(f"rename takes pairs of names, OLD NEW; got {len(names)} names")
    learner = context.load_learner()
    old_names = _resolve_class_names(learner, names[::2])
    context.save_learner(learner.rename(dict(zip(old_names, names[1::2], strict=True))))


def _run_merge(context: CommandContext) -> None:
    owl = context.load_owl()
    context.save_learner(owl.merge(*_resolve_class_names(owl, context.arguments.names)))


def _run_forget(context: CommandContext) -> None:
    owl = context.load_owl()
    context.save_learner(owl.forget(*_resolve_class_names(owl, context.arguments.names)))


def _run_ignore(context: CommandContext) -> None:
    owl = context.load_owl()
    context.save_learner(owl.ignore(*_resolve_class_names(owl, context.arguments.names)))


def _run_split(context: CommandContext) -> None:
    owl = context.load_owl()
    (name,) = _resolve_class_names(owl, [context.arguments.name])
    owl.split(name, context.arguments.count)
    context.save_learner(owl)


def _run_remove(context: CommandContext) -> None:
    inputs, owl = context.read_data(), context.load_owl()
    previous_count = sum(owl.sample_counts)
    try:
        owl.remove(inputs, missing_ok=context.arguments.missing_ok)
    except ValueError as error:
        if "missing_ok" in str(error):
            error.add_note("On the command line, missing_ok=True is --missing-ok.")
        raise
    current_count = sum(owl.sample_counts)
    context.save_learner(owl)
    context.log_message(
        f"removed {previous_count - current_count:,} of the learner's "
        f"{format_count(previous_count, 'sample')}"
    )


def _resolve_class_names(learner: Learner[Any], texts: Iterable[str]) -> list[Label]:
    """Convert each of `texts` to an integer where that, and not the text, names a class."""
    class_names = set(learner.classes)
    name_by_text = {str(name): name for name in class_names if str(name) not in class_names}
    return [name_by_text.get(text, text) for text in texts]
