"""The `export` command."""

from fastowl.cli import options
from fastowl.cli.context import CommandContext, add_learner_command


def add_parsers(subparsers: options.Subparsers) -> None:
    """Add this module's command to `subparsers`."""
    summary = "write the learner as a model that runs without fastowl"
    parser = add_learner_command(subparsers, "export", summary, _run_export, has_data=False)
    parser.add_argument("out", type=options.parse_path, help="the .onnx or .pt2 file to write")
    parser.add_argument(
        "--false-alarms", type=float, metavar="RATE", help="as in predict, for the threshold"
    )


def _run_export(context: CommandContext) -> None:
    arguments, learner = context.arguments, context.load_learner()
    if context.is_main_process:
        learner.export(arguments.out, false_alarms=arguments.false_alarms)
    context.log_message(f"wrote {arguments.out}")
