"""Seeded, resumable runs of learners through a protocol."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fastowl.cache.embeddings import EmbeddingCache
from fastowl.cache.view_store import ViewStore
from fastowl.data.samples import Inputs
from fastowl.evaluation.oracle import OracleDMCL
from fastowl.evaluation.protocol import EvaluationProtocol, SessionData, SessionScores
from fastowl.evaluation.result_files import (
    compute_result_key,
    decode_scores,
    describe_learner,
    encode_scores,
    write_result,
)
from fastowl.evaluation.runtime_estimate import estimate_duration_seconds
from fastowl.learners.base import Learner
from fastowl.learners.checkpoint import encode_class_registry
from fastowl.learners.loading import restore_state
from fastowl.learners.model_file import Checkpoint, read_model, write_model

_CACHE_DIRECTORY_NAME = "views"
# The JSON key of each field of `SessionScores`, in field order.
_SESSION_KEYS = ("all", "known", "novel", "labelled", "classes_added", "seconds")


def redirect_caches(
    learner: Learner[Any], output_directory: Path, disk_budget_bytes: int
) -> Learner[Any]:
    """Return a copy of `learner` that keeps views and embeddings in `output_directory`."""
    cache_directory = output_directory / _CACHE_DIRECTORY_NAME
    return replace(
        learner,
        store=ViewStore(disk=disk_budget_bytes, folder=cache_directory, keep=True),
        cache=EmbeddingCache(folder=cache_directory),
    )


class Experiment(NamedTuple):
    """An unfitted `learner` under a `protocol`. `name` is the prefix of its result files."""

    name: str
    learner: Learner[Any]
    protocol: EvaluationProtocol


class _Run(NamedTuple):
    """An experiment at one seed."""

    learner: Learner[Any]
    protocol: EvaluationProtocol
    sessions: Sequence[SessionData]
    metadata: dict[str, Any]
    result_path: Path


@dataclass(frozen=True, kw_only=True)
class BenchmarkRunner:
    """Runs experiments, and skips each run whose result file exists.

    Attributes:
        sessions_by_seed: The result of `EvaluationProtocol.split_sessions` for each seed.
        split_name: "test" or "validation", for the result files.
        output_directory: Holds the result files. Its `views` subdirectory holds cached views,
            embeddings and base-session checkpoints.
        disk_budget_bytes: The disk budget of each backbone's cached views.
    """

    sessions_by_seed: Mapping[int, Sequence[SessionData]]
    split_name: str
    output_directory: Path
    disk_budget_bytes: int

    def format_remaining_work(self, experiments: Sequence[Experiment]) -> str:
        """Return a sentence with the number of pending runs and their estimated duration."""
        runs = {run.result_path: run for entry in experiments for run in self._create_runs(entry)}
        pending_runs = [run for path, run in runs.items() if not path.exists()]
        runs_by_backbone: dict[Any, list[Any]] = defaultdict(list)
        for run in pending_runs:
            if run.learner.backbone is not None:
                runs_by_backbone[run.learner.backbone].append((run.learner, run.sessions))
        seconds = sum(estimate_duration_seconds(*item) for item in runs_by_backbone.items())
        duration = f", in roughly {timedelta(seconds=round(seconds))}" if seconds else ""
        return f"{len(pending_runs)} of {len(runs)} runs to do{duration}."

    def run_experiment(self, experiment: Experiment) -> list[list[SessionScores]]:
        """Run `experiment` at every seed that has no result file.

        Returns:
            The scores, indexed by seed and then by session.
        """
        return [self._load_or_compute_scores(run) for run in self._create_runs(experiment)]

    def fit_base_session(self, learner: Learner[Any], images: Inputs) -> None:
        """Fit `learner` on `images`, or load the checkpoint of an identical earlier fit."""
        key = compute_result_key(learner, None, [images])
        path = self.output_directory / _CACHE_DIRECTORY_NAME / f"{key}.owl"
        if path.exists():
            learner.state = restore_state(learner, read_model(path))
        else:
            # The key covers the class and its settings, so the class need not be registered.
            state = learner.fit(images).get_fitted_state("fit_base_session")
            record = encode_class_registry(state.class_registry)
            path.parent.mkdir(parents=True, exist_ok=True)
            write_model(path, Checkpoint(record, state.state_dict()))

    def configure_learner(self, experiment: Experiment, seed: int) -> Learner[Any]:
        """Return a copy of the experiment's learner for `seed`, caching in `output_directory`."""
        learner = experiment.learner
        if isinstance(learner, OracleDMCL):
            ground_truth: Any = self._list_inputs(seed)
            learner = replace(learner, ground_truth=ground_truth)
        # A few-shot seed samples only the shots, so all seeds share one base checkpoint.
        learner = replace(
            learner, seed=seed if experiment.protocol.update_method == "discover" else 0
        )
        return redirect_caches(learner, self.output_directory, self.disk_budget_bytes)

    def _list_inputs(self, seed: int) -> list[Inputs]:
        """Return the training and test inputs of every session."""
        sessions = self.sessions_by_seed[seed]
        return [inputs for session in sessions for inputs in (session.train, session.test)]

    def _create_runs(self, experiment: Experiment) -> Iterator[_Run]:
        for seed, sessions in self.sessions_by_seed.items():
            learner = self.configure_learner(experiment, seed)
            metadata = {
                **describe_learner(learner),
                "seed": seed,
                "scored_on": self.split_name,
                "protocol": repr(experiment.protocol),
            }
            key = compute_result_key(learner, metadata, self._list_inputs(seed))
            result_path = self.output_directory / f"{experiment.name}-seed{seed}-{key}.json"
            yield _Run(learner, experiment.protocol, sessions, metadata, result_path)

    def _load_or_compute_scores(self, run: _Run) -> list[SessionScores]:
        if not run.result_path.exists():
            fit = partial(self.fit_base_session, run.learner)
            records = [
                encode_scores(dict(zip(_SESSION_KEYS, scores, strict=True)))
                for scores in run.protocol.run_sessions(run.learner, run.sessions, fit)
            ]
            write_result(run.result_path, {**run.metadata, "sessions": records})
        sessions = map(decode_scores, json.loads(run.result_path.read_bytes())["sessions"])
        return [SessionScores._make(scores[key] for key in _SESSION_KEYS) for scores in sessions]
