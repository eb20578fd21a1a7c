"""Terminal tables of scores, as the mean and the standard deviation over seeds."""

import math
from collections.abc import Mapping, Sequence

from rich import box
from rich.table import Column, Table
from rich.text import Text

from fastowl.evaluation.aggregation import (
    RunScores,
    SeedScores,
    aggregate_sessions,
    aggregate_summaries,
)
from fastowl.evaluation.protocol import EvaluationProtocol


def build_session_table(title: str, protocol: EvaluationProtocol, runs: RunScores) -> Table:
    """Build a table with one row per session, and the protocol's summary as its caption.

    Args:
        title: Plain text; markup is not interpreted.
        protocol: Provides the column headers and the summary.
        runs: The scores.
    """
    headers = ("Session", "Classes added", "All", *protocol.score_headers, "Seconds")
    summary = aggregate_summaries(protocol, runs)
    table = Table(
        *(Column(header, justify="right") for header in headers),
        title=Text(title),
        caption=", ".join(f"{name} {format_seed_scores(x)}" for name, x in summary.items()),
    )
    for index, metrics in enumerate(aggregate_sessions(runs)):
        table.add_row(
            str(index or "labelled"),
            f"{round(metrics['classes_added'].mean, 1):g}",
            *(format_seed_scores(metrics[name]) for name in ("all", "known", "novel")),
            format_score(metrics["seconds"].mean),
        )
    return table


def build_comparison_table(
    title: str,
    protocol: EvaluationProtocol,
    rows: Sequence[tuple[str, RunScores]],
    published_scores: Sequence[float | None] = (),
) -> Table:
    """Build a Markdown table with one row per method.

    Args:
        title: Plain text; markup is not interpreted.
        protocol: Provides the summary metrics.
        rows: Each method's label and scores.
        published_scores: If not empty, each method's published headline score or None.
    """
    table = Table("Method", "All, by session", title=Text(title), box=box.MARKDOWN)
    headers = list(aggregate_summaries(protocol, rows[0][1]))
    for header in headers + [f"published {headers[0]}, at full size"] * bool(published_scores):
        table.add_column(header[0].upper() + header[1:], justify="right", no_wrap=header in headers)
    for index, (label, runs) in enumerate(rows):
        accuracies = ", ".join(format_score(x["all"].mean) for x in aggregate_sessions(runs))
        cells = list(map(format_seed_scores, aggregate_summaries(protocol, runs).values()))
        if published_scores:
            cells.append(format_score(published_scores[index] or math.nan))
        table.add_row(Text(label), accuracies, *cells)
    return table


def build_metric_table(
    title: str, metrics_by_method: Mapping[str, Mapping[str, SeedScores]], caption: str = ""
) -> Table:
    """Build a table with one row per metric and one column per method.

    Args:
        title: Plain text; markup is not interpreted.
        metrics_by_method: The same metrics for each method.
        caption: Plain text below the table.
    """
    columns = (Column(Text(name), justify="right") for name in metrics_by_method)
    table = Table(
        Column("Metric", no_wrap=True), *columns, title=Text(title), caption=Text(caption)
    )
    for metric in next(iter(metrics_by_method.values())):
        cells = (format_seed_scores(metrics[metric]) for metrics in metrics_by_method.values())
        table.add_row(metric, *cells)
    return table


def format_seed_scores(scores: SeedScores) -> str:
    """Format the mean of `scores` and, for several seeds, their standard deviation."""
    suffix = "" if math.isnan(scores.std) else f" ± {scores.std:.1f}"
    return format_score(scores.mean) + suffix


def format_score(value: float) -> str:
    """Format `value` with one decimal, or as an empty string if it is NaN."""
    return "" if math.isnan(value) else f"{value:.1f}"
