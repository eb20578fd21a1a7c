"""The output of predictions: a table, and optionally sorted directories. `teach` reads both."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import SupportsFloat

from fastowl.cli.context import CommandContext
from fastowl.cli.locking import lock_file
from fastowl.cli.output import (
    Row,
    format_count,
    format_label,
    is_json_output,
    round_score,
    write_table,
)
lazy from fastowl.data.readers.directory import SORT_RECORD_NAME
lazy from fastowl.data.samples import ImageSet, Inputs
lazy from fastowl.learners.outputs import Prediction
lazy from fastowl.reports.export import export_images
lazy from fastowl.utils.typing import Label


def write_predictions(context: CommandContext, inputs: Inputs, prediction: Prediction) -> None:
    """Write `prediction` to `--out` or standard output, and sort `inputs` into `--sort-into`.

    After sorting, a terminal gets the number of images per class instead of a row per image.
    """
    if not context.is_main_process:
        return
    arguments, input_names = context.arguments, prediction.inputs
    context.log_message(
        f"flagged {int(prediction.unknown.sum()):,} of {format_count(len(inputs), 'image')} "
        "as unknown"
    )
    if arguments.sort_into and isinstance(inputs, ImageSet):
        labels = [
            None if is_unknown else label
            for label, is_unknown in zip(prediction.labels, prediction.unknown, strict=True)
        ]
        input_names = _sort_images(context, inputs, labels)
        if sys.stdout.isatty() and not (arguments.out or arguments.format or arguments.top_k):
            for label, image_count in Counter(labels).most_common():
                print(f"{image_count:>7,}  {'(unknown)' if label is None else format_label(label)}")
            return
    is_json = is_json_output(arguments.out, arguments.format)
    top_labels, top_scores = prediction.top_labels, prediction.top_scores

    def generate_rows() -> Iterator[Row]:
        for index, name in enumerate(input_names):
            row: dict[str, object] = {
                "path": name,
                "label": prediction.labels[index],
                "score": round_score(prediction.scores[index]),
                "unknown": bool(prediction.unknown[index]),
            }
            if not is_json:
                row["predicted"] = row["label"]  # The reader detects an edited label by this copy.
            if inputs.groups:
                row["group"] = inputs.groups[index]
            if top_labels is not None and top_scores is not None:
                row |= _format_top_classes(top_labels[index], top_scores[index], is_json)
            yield row

    write_table(generate_rows(), arguments.out, arguments.format)


def _format_top_classes(
    labels: Sequence[Label], scores: Iterable[SupportsFloat], is_json: bool
) -> Row:
    """Return one input's top-k cells: two lists in JSON, and two columns per runner-up in CSV."""
    rounded_scores = list(map(round_score, scores))
    if is_json:
        return {"top_labels": labels, "top_scores": rounded_scores}
    cells: dict[str, object] = {}
    for index in range(1, len(labels)):
        cells |= {f"label_{index + 1}": labels[index], f"score_{index + 1}": rounded_scores[index]}
    return cells


def _sort_images(
    context: CommandContext, images: ImageSet, labels: Sequence[Label | None]
) -> Sequence[str]:
    """Export `images`, and return their paths, which change for inputs that were sorted copies."""
    directory = context.arguments.sort_into
    directory.mkdir(parents=True, exist_ok=True)
    with lock_file(directory / SORT_RECORD_NAME):
        result = export_images(directory, images, labels, link=context.arguments.link)
    details = [f"{result.added_count:,} added", f"{result.moved_count:,} moved"]
    if result.user_managed_count:
        details.append(f"{result.user_managed_count:,} left where you put them")
    context.log_message(
        f"sorted {format_count(len(images), 'image')} into {directory}: {', '.join(details)}"
    )
    return result.input_names
