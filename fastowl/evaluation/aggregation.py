"""Means and standard deviations of benchmark scores over seeds."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from fastowl.evaluation.protocol import EvaluationProtocol, SessionScores

# Indexed by seed and then by session.
type RunScores = Sequence[Sequence[SessionScores]]


class SeedScores(NamedTuple):
    """The `values` of one metric, in seed order."""

    values: tuple[float, ...]

    @property
    def mean(self) -> float:
        """The mean, or NaN if a value is NaN."""
        return fmean(self.values)

    @property
    def std(self) -> float:
        """The sample standard deviation, or NaN for one seed or if a value is NaN."""
        return stdev(self.values) if self.values[1:] and math.isfinite(self.mean) else math.nan


class ScoreRecord(NamedTuple):
    """One metric of one method. `session` is None for a metric of a whole run."""

    benchmark: str
    method: str
    session: int | None
    metric: str
    scores: SeedScores


def aggregate_metrics(runs: Sequence[Mapping[str, float]]) -> dict[str, SeedScores]:
    """Group the metrics of `runs`, which has one entry per seed, by name."""
    return {name: SeedScores(tuple(run[name] for run in runs)) for name in runs[0]}


def aggregate_sessions(runs: RunScores) -> list[dict[str, SeedScores]]:
    """Return the fields of `SessionScores` for each session."""
    return [
        aggregate_metrics([scores._asdict() for scores in session_scores])
        for session_scores in zip(*runs, strict=True)
    ]


def aggregate_summaries(protocol: EvaluationProtocol, runs: RunScores) -> dict[str, SeedScores]:
    """Return the protocol's summary metrics, the headline metric first."""
    return aggregate_metrics(list(map(protocol.summarize_scores, runs)))


def list_score_records(
    benchmark: str, method: str, protocol: EvaluationProtocol, runs: RunScores
) -> Iterator[ScoreRecord]:
    """Yield the summary metrics of `runs`, and then the metrics of each session."""
    groups: Iterable[tuple[int | None, dict[str, SeedScores]]] = [
        (None, aggregate_summaries(protocol, runs)),
        *enumerate(aggregate_sessions(runs)),
    ]
    for session, metrics in groups:
        for metric, scores in metrics.items():
            yield ScoreRecord(benchmark, method, session, metric, scores)
