"""The commands that choose what to review: `select-samples` and `find-label-errors`."""

import os
from dataclasses import replace
from pathlib import Path

from fastowl.cli import options
from fastowl.cli.context import CommandContext, add_learner_command
from fastowl.cli.output import format_count, round_score, write_table
from fastowl.cli.predictions import write_predictions

_LABEL_ERROR_COLUMNS = ("path", "label", "suggested_label", "score", "session")


def add_parsers(subparsers: options.Subparsers) -> None:
    """Add this module's commands to `subparsers`."""
    summary = "choose the images whose labels would help most"
    parser = add_learner_command(subparsers, "select-samples", summary, _run_select_samples)
    parser.add_argument("count", type=options.parse_positive_int, help="the number of images")
    options.add_prediction_options(parser)

    summary = "list the labeled images that seem to belong to another class"
    parser = add_learner_command(
        subparsers, "find-label-errors", summary, _run_find_label_errors, has_data=False
    )
    options.add_table_options(parser)


def _run_select_samples(context: CommandContext) -> None:
    arguments = context.arguments
    inputs, owl = context.read_data(), context.load_owl()
    if not (indices := owl.select_samples(inputs, arguments.count)):
        raise ValueError(f"every image in {arguments.data} has a label already")
    context.log_message(f"selected {len(indices):,} of {format_count(len(inputs), 'image')}")
    selection, names = inputs.select(indices), inputs.names
    prediction = owl.predict(selection, false_alarms=arguments.false_alarms, top_k=arguments.top_k)
    write_predictions(context, selection, replace(prediction, inputs=[names[x] for x in indices]))


def _run_find_label_errors(context: CommandContext) -> None:
    errors, output_path = context.load_owl().find_label_errors(), context.arguments.out
    context.log_message(f"found {format_count(len(errors), 'possible label error')}")
    columns = (
        [_rebase_path(name, output_path) for name in errors.inputs],
        errors.labels,
        errors.suggested_labels,
        map(round_score, errors.scores),
        errors.sessions,
    )
    rows = (dict(zip(_LABEL_ERROR_COLUMNS, x, strict=True)) for x in zip(*columns, strict=True))
    if context.is_main_process:
        write_table(rows, output_path, context.arguments.format, _LABEL_ERROR_COLUMNS)


def _rebase_path(name: str | int, table_path: Path | None) -> str | int:
    """Make a relative path relative to the directory of `table_path`, as `teach` will read it."""
    if isinstance(name, int) or table_path is None or Path(name).is_absolute():
        return name
    return os.path.relpath(name, table_path.parent.resolve()) if Path(name).exists() else name
