"""Seeded, resumable runs of learners and baselines through the field scenarios."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import sklearn
import torch
from numpy.typing import NDArray
from rich.table import Table

from fastowl.data.samples import EmbeddingSet, Inputs
from fastowl.datasets.splits import Splits
from fastowl.evaluation.aggregation import ScoreRecord, aggregate_metrics
from fastowl.evaluation.result_files import compute_result_key, describe_learner, write_result
from fastowl.evaluation.runner import redirect_caches
from fastowl.evaluation.scenarios.baselines import BASELINES
from fastowl.evaluation.scenarios.definitions import SCENARIOS, LearnerFactory, Metrics
from fastowl.evaluation.scenarios.sampler import ScenarioSampler, concatenate_inputs
from fastowl.evaluation.tables import build_metric_table
from fastowl.learners.base import Learner
from fastowl.learners.owl import Owl
from fastowl.utils.validation import validate_choice


@dataclass(frozen=True)
class ScenarioResult:
    """One scenario's metrics. A rich console prints it as a table.

    Attributes:
        scenario_name: A key of `SCENARIOS`.
        seeds: The seeds that were run.
        runs_by_method: The metrics at each seed, by learner or baseline name.
        skipped_names: The learners that lack the scenario's update method.
    """

    scenario_name: str
    seeds: Sequence[int]
    runs_by_method: Mapping[str, Sequence[Metrics]]
    skipped_names: Sequence[str] = ()

    def compute_means(self) -> dict[str, Metrics]:
        """Return each method's metrics, averaged over the seeds."""
        return {
            method_name: {metric: x.mean for metric, x in aggregate_metrics(runs).items()}
            for method_name, runs in self.runs_by_method.items()
        }

    def list_records(self) -> list[ScoreRecord]:
        """Return one record per method and metric."""
        return [
            ScoreRecord(self.scenario_name, method_name, None, metric, scores)
            for method_name, runs in self.runs_by_method.items()
            for metric, scores in aggregate_metrics(runs).items()
        ]

    def __rich__(self) -> Table:
        title = f"{self.scenario_name}, seed {', '.join(map(str, self.seeds))}"
        metrics = {name: aggregate_metrics(runs) for name, runs in self.runs_by_method.items()}
        update_method = SCENARIOS[self.scenario_name].update_method
        caption = f"skipped for lack of {update_method}: {', '.join(self.skipped_names)}"
        return build_metric_table(title, metrics, caption if self.skipped_names else "")


class _Method(NamedTuple):
    """A learner, or a baseline on the pretrained embeddings of `learner`."""

    name: str
    learner: Learner[Any]
    baseline_name: str | None = None


def run_scenarios(
    learners: Mapping[str, Learner[Any]],
    splits: Splits,
    *,
    output_directory: Path,
    disk_budget_bytes: int,
    scenario_names: Sequence[str] | None = None,
    seeds: Sequence[int] = (0,),
    validate: bool = False,
) -> Iterator[ScenarioResult]:
    """Run learners through the field scenarios, beside HDBSCAN and k-nearest neighbors.

    The baselines run once per backbone. At one seed, every method gets the same samples.

    Args:
        learners: Unfitted learners by name. Only copies are fitted. For embeddings, each must have
            `backbone=None`. A learner is omitted from a scenario whose update method it lacks.
        splits: Labeled images or embeddings. The splits are pooled, and each seed samples its own
            classes and test samples from the pool.
        output_directory: Holds one JSON file per scenario, method and seed, and the caches. A run
            whose file exists is not repeated.
        disk_budget_bytes: The disk budget of each backbone's cached views.
        scenario_names: Keys of `SCENARIOS`. None or an empty sequence selects all.
        seeds: One run per seed.
        validate: Exclude the test split from the pool, for selecting settings.

    Returns:
        An iterator that runs one scenario per step and yields its result.

    Raises:
        ValueError: If `learners` or `seeds` is empty, a scenario name is unknown, a learner's
            backbone does not match the data, or the data is unlabeled or too small.
    """
    if not learners or not seeds:
        raise ValueError(f"learners and seeds must not be empty, got {[*learners]} and {[*seeds]}")
    names = [validate_choice("scenario", name, SCENARIOS) for name in scenario_names or SCENARIOS]
    train, test, _ = splits
    dataset = concatenate_inputs([train] if validate or test is None else [train, test])
    ScenarioSampler(dataset, seed=0)  # Validates the class sizes before any backbone is loaded.
    methods = _create_methods(learners, dataset, output_directory, disk_budget_bytes)
    split_name = "validation" if validate else "pooled"

    def run_scenario(name: str) -> ScenarioResult:
        runs_by_method = {
            method.name: [
                _load_or_compute_metrics(name, method, dataset, seed, split_name, output_directory)
                for seed in seeds
            ]
            for method in methods
            if method.baseline_name or getattr(method.learner, SCENARIOS[name].update_method, None)
        }
        skipped_names = [x for x in learners if x not in runs_by_method]
        return ScenarioResult(name, seeds, runs_by_method, skipped_names)

    return map(run_scenario, names)


def _create_methods(
    learners: Mapping[str, Learner[Any]],
    dataset: Inputs,
    output_directory: Path,
    disk_budget_bytes: int,
) -> list[_Method]:
    """Return the learners, then both baselines for each distinct backbone."""
    has_embeddings = isinstance(dataset, EmbeddingSet)
    methods, encoder_by_fingerprint = [], {}
    for name, learner in learners.items():
        if has_embeddings != (learner.backbone is None):
            raise ValueError(
                f"learner {name!r} has backbone={learner.backbone!r}, but the data holds "
                f"{'embeddings' if has_embeddings else 'images'}"
            )
        # Copies of the learner share the loaded backbone.
        backbone = None if has_embeddings else learner.loaded_backbone
        learner = replace(learner, backbone=backbone)
        learner = redirect_caches(learner, output_directory, disk_budget_bytes)
        methods.append(_Method(name, learner))
        encoder = Owl(backbone, store=learner.store, cache=learner.cache, progress=learner.progress)
        encoder_by_fingerprint[backbone and backbone.execution_context.fingerprint] = encoder
    for encoder in encoder_by_fingerprint.values():
        suffix = f" on {encoder.loaded_backbone.name}" if len(encoder_by_fingerprint) > 1 else ""
        for name in BASELINES:
            prefix = "baseline " if name + suffix in learners else ""
            methods.append(_Method(prefix + name + suffix, encoder, name))
    return methods


def _load_or_compute_metrics(
    scenario_name: str,
    method: _Method,
    dataset: Inputs,
    seed: int,
    split_name: str,
    output_directory: Path,
) -> Metrics:
    metadata = describe_learner(method.learner)
    create_learner: LearnerFactory = partial(replace, method.learner, seed=seed)
    if method.baseline_name:
        baseline_class = BASELINES[method.baseline_name]
        create_learner = partial(baseline_class, partial(_embed_samples, method.learner))
        settings = {"scikit-learn": sklearn.__version__}
        metadata |= {"learner": baseline_class.__name__, "settings": settings}
    else:
        metadata["settings"]["seed"] = repr(seed)
    metadata |= {"seed": seed, "scored_on": split_name, "scenario": scenario_name}
    key = compute_result_key(method.learner, metadata, [dataset])
    prefix = f"{method.baseline_name or method.name}-{scenario_name}"
    path = output_directory / f"{prefix}-seed{seed}-{key}.json"
    if not path.exists():
        metrics = SCENARIOS[scenario_name].run(create_learner, ScenarioSampler(dataset, seed))
        write_result(path, {**metadata, "metrics": metrics})
    return dict(json.loads(path.read_bytes())["metrics"])


def _embed_samples(encoder: Any, data: Any) -> NDArray[np.float32]:
    """Return the (N, D) pretrained embeddings that the `Owl` `encoder` would classify."""
    inputs = encoder.read_inputs(data)
    if isinstance(inputs, EmbeddingSet):
        return torch.cat(list(inputs.iterate_normalized_chunks())).cpu().numpy()
    return torch.cat(list(encoder.embed_images(inputs))).float().cpu().numpy()
