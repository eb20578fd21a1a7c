"""The commands that apply a learner without changing it: `predict`, `evaluate` and `report`."""

from fastowl.cli import options
from fastowl.cli.context import CommandContext, add_learner_command
from fastowl.cli.output import format_label, format_labels, write_table
from fastowl.cli.predictions import write_predictions
lazy from fastowl.reports.html import report


def add_parsers(subparsers: options.Subparsers) -> None:
    """Add this module's commands to `subparsers`."""
    parser = add_learner_command(
        subparsers, "predict", "classify images, and flag the unknown ones", _run_predict
    )
    options.add_prediction_options(parser)

    parser = add_learner_command(
        subparsers, "evaluate", "score the learner on labeled images", _run_evaluate
    )
    options.add_table_options(parser)
    parser.add_argument(
        "--per-class", action="store_true", help="write each true class's accuracy instead"
    )

    parser = add_learner_command(
        subparsers, "report", "write an HTML page for reviewing the predictions", _run_report
    )
    parser.add_argument("out", type=options.parse_path, help="the .html file to write")
    options.add_vocabulary_options(parser)


def _run_predict(context: CommandContext) -> None:
    arguments = context.arguments
    inputs, learner = context.read_data(), context.load_learner()
    prediction = learner.predict(inputs, false_alarms=arguments.false_alarms, top_k=arguments.top_k)
    write_predictions(context, inputs, prediction)


def _run_evaluate(context: CommandContext) -> None:
    arguments = context.arguments
    inputs, learner = context.read_data(), context.load_learner()
    scores = learner.evaluate(inputs)
    if not context.is_main_process:
        return
    rows: list[dict[str, object]]
    if arguments.per_class:
        rows = [{"class": name, "accuracy": round(x, 2)} for name, x in scores.per_class.items()]
    else:
        rows = [{name: round(value, 2) for name, value in scores._asdict().items()}]
        if scores.auroc is not None:
            rows[0]["auroc"] = round(scores.auroc, 2)
        ranking = sorted(scores.per_class.items(), key=lambda item: item[1])
        if entries := [f"{format_label(name)} {x:.0f}%" for name, x in ranking if x < 100]:
            context.log_message(f"least accurate classes: {format_labels(entries)}")
    write_table(rows, arguments.out, arguments.format)


def _run_report(context: CommandContext) -> None:
    arguments = context.arguments
    vocabulary, inputs = context.read_vocabulary(), context.read_data()
    output_path = arguments.out if context.is_main_process else None
    report(context.load_learner(), inputs, output_path, vocabulary=vocabulary, clip=arguments.clip)
    context.log_message(f"wrote {output_path}")
