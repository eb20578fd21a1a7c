"""The `--csv` and `--plot` files of the `bench` command."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from fastowl.cli import options, paths
from fastowl.cli.output import round_score, write_table
from fastowl.evaluation.aggregation import ScoreRecord
from fastowl.utils.validation import validate_choice
lazy from fastowl.reports.session_plot import draw_session_plot, write_figure

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def add_output_options(parser: ArgumentParser) -> None:
    """Add `--csv`, `--plot` and `--force`."""
    add_option = parser.add_argument_group("output files").add_argument
    add_option(
        "--csv", type=options.parse_path, metavar="FILE", help="write every score of every seed"
    )
    add_option(
        "--plot",
        type=options.parse_path,
        metavar="FILE",
        help=f"plot the accuracy by session, as {', '.join(_PLOT_SUFFIXES)}",
    )
    add_option("--force", action="store_true", help="replace existing output files")


def validate_outputs(arguments: Namespace) -> None:
    """Check `--csv` and `--plot` before the benchmark runs. Their directory may be a new `--out`.

    Raises:
        ValueError: If a file could replace an input, or the plot cannot be drawn.
        OSError: If a file exists without `--force`, or is not writable.
    """
    if arguments.plot:
        validate_choice("the suffix of --plot", arguments.plot.suffix.lower(), _PLOT_SUFFIXES)
        if not find_spec("matplotlib"):
            raise ValueError("--plot needs matplotlib; run `pip install 'fastowl[plot]'`")
        paths.validate_distinct_path(arguments.plot, filter(None, [arguments.csv]))
    output_path: Path
    for output_path in filter(None, (arguments.csv, arguments.plot)):
        paths.validate_distinct_path(output_path, paths.list_backbone_files(arguments.backbone))
        if output_path.resolve().is_relative_to(arguments.data.resolve()):
            raise ValueError(f"cannot write {output_path}: it would be part of {arguments.data}")
        if output_path.parent.resolve() == arguments.out.resolve():
            arguments.out.mkdir(parents=True, exist_ok=True)
    if arguments.csv:
        paths.validate_output_path(arguments.csv, force=arguments.force)
    if arguments.plot:
        _validate_plot_path(arguments.plot, force=arguments.force)


def write_outputs(arguments: Namespace, records: Sequence[ScoreRecord], subtitle: str) -> None:
    """Write `records` to `--csv` and `--plot`, where given. `subtitle` is for the plot."""
    if arguments.csv:
        rows = [_format_record(record, arguments.seeds) for record in records]
        write_table(rows, arguments.csv, "csv")
    if arguments.plot:
        write_figure(draw_session_plot(records, subtitle), arguments.plot)


def _validate_plot_path(path: Path, *, force: bool) -> None:
    """Stand in for `validate_output_path`, which refuses the name of an image."""
    if path.exists() and not (force and path.is_file()):
        raise FileExistsError(f"{path} exists; choose another name or, for a file, pass --force")
    if not os.access(path.resolve().parent, os.W_OK):
        raise PermissionError(f"the directory of --plot {path} is missing or read-only")


def _format_record(record: ScoreRecord, seeds: Sequence[int]) -> dict[str, object]:
    row = record._asdict()
    scores = row.pop("scores")
    values = {"mean": scores.mean, "std": scores.std}
    values |= {f"seed_{seed}": value for seed, value in zip(seeds, scores.values, strict=True)}
    return row | {name: round_score(value) for name, value in values.items()}
