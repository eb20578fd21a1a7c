"""The commands that learn from data: `fit`, `teach` and `discover`."""

import re
from collections import Counter
from typing import Any

from fastowl.cli import options
from fastowl.cli.context import CommandContext, add_learner_command
from fastowl.cli.output import format_count, format_label
from fastowl.cli.predictions import write_predictions
from fastowl.cli.settings import create_learners
from fastowl.learners.registry import get_learner_class, get_learner_names
from fastowl.utils.validation import validate_value
lazy from fastowl.data.samples import ImageSet, Inputs
lazy from fastowl.learners.base import FalsePositiveRate, Learner, SupportsDiscover, SupportsTeach
lazy from fastowl.learners.outputs import Prediction
lazy from fastowl.learners.owl import Owl
lazy from fastowl.reports.sort_record import list_rejected_files


def add_parsers(subparsers: options.Subparsers) -> None:
    """Add this module's commands to `subparsers`."""
    parser = add_learner_command(
        subparsers, "fit", "learn classes from labeled images, into a new file", _run_fit
    )
    parser.set_defaults(create=True)
    parser.add_argument("--learner", choices=get_learner_names(), default="owl")
    parser.add_argument(
        "--resize-mode",
        metavar="MODE",
        help="how images become square: squash, longest (pad) or shortest (crop) "
        "(default: the learner's)",
    )
    options.add_settings_options(parser)

    parser = add_learner_command(
        subparsers, "teach", "add classes, examples or corrections from labeled images", _run_teach
    )
    options.add_save_options(parser, can_create=True)

    parser = add_learner_command(
        subparsers, "discover", "find new classes in unlabeled images", _run_discover
    )
    parser.add_argument(
        "--new-classes",
        type=options.parse_non_negative_int,
        metavar="N",
        help="the number of new classes (default: estimated)",
    )
    options.add_save_options(parser, can_create=True, required=False)
    parser.add_argument("--dry-run", action="store_true", help="write the results, but no model")
    options.add_prediction_options(parser)
    options.add_vocabulary_options(parser)


def _run_fit(context: CommandContext) -> None:
    arguments = context.arguments
    (learner,) = create_learners(
        {arguments.learner: get_learner_class(arguments.learner)},
        arguments.overrides,
        use_paper_preset=arguments.paper,
    ).values()
    inputs = context.read_data()
    context.save_learner(context.configure_new_learner(learner).fit(inputs))


def _run_teach(context: CommandContext) -> None:
    inputs, learner = context.read_data(), context.load_learner()
    if not isinstance(learner, SupportsTeach):
        raise context.create_unsupported_error(learner)
    _reject_retired_labels(learner, inputs)
    learner.teach(inputs)
    if isinstance(learner, Owl) and (paths := list_rejected_files(context.arguments.data)):
        learner.remove(paths, missing_ok=True)
        context.log_message(
            f"removed {format_count(len(paths), 'image')} that you moved to unknown"
        )
    context.save_learner(learner)


def _run_discover(context: CommandContext) -> None:
    arguments = context.arguments
    if not (arguments.in_place or arguments.save_as or arguments.create or arguments.dry_run):
        arguments.parser.error("one of --in-place, --save-as, --create and --dry-run is required")
    validate_value("--false-alarms", arguments.false_alarms or 0, FalsePositiveRate)
    vocabulary, inputs = context.read_vocabulary(), context.read_data()
    learner = context.load_learner()
    if not isinstance(learner, SupportsDiscover):
        raise context.create_unsupported_error(learner)
    discovery = learner.discover(inputs, arguments.new_classes)
    suggested_names = (
        learner.suggest_names(inputs, vocabulary, clip=arguments.clip) if vocabulary else {}
    )
    prediction: Prediction = discovery
    if arguments.false_alarms is not None or arguments.top_k:
        prediction = learner.predict(
            inputs, false_alarms=arguments.false_alarms, top_k=arguments.top_k
        )
    context.log_message(
        f"found {format_count(len(discovery.new_classes), 'new class', 'new classes')}"
    )
    image_counts = Counter(discovery.labels)
    for name in discovery.new_classes:
        hint = f", perhaps {suggested_names[name]!r}" if name in suggested_names else ""
        context.log_message(
            f"  {format_label(name)}: {format_count(image_counts[name], 'image')}{hint}"
        )
    if arguments.dry_run:
        context.log_message(f"dry run: {arguments.model} was not written")
    context.save_learner(learner)
    write_predictions(context, inputs, prediction)


def _reject_retired_labels(learner: Learner[Any], inputs: Inputs) -> None:
    """Refuse an outdated table or sorted directory, which would undo a rename, merge or forget."""
    if learner.state is None or not isinstance(inputs, ImageSet):
        return
    # A learner never assigns the same `new-N` twice.
    last_number = learner.state.class_registry.last_new_number
    retired_labels = sorted(
        match[0]
        for label in set(inputs.labels or inputs.partial_labels or ()) - set(learner.classes)
        if (match := re.fullmatch(r"new-([1-9]\d*)", str(label))) and int(match[1]) <= last_number
    )
    if retired_labels:
        raise ValueError(
            f"data has labels that the learner has since renamed, merged or removed: "
            f"{', '.join(retired_labels)}; give those directories or rows a current class name, "
            "or sort a directory again, as in "
            f"`fastowl predict MODEL sorted/{retired_labels[0]} --sort-into sorted`"
        )
