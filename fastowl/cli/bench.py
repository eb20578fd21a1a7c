"""The `bench` command."""

import math
from argparse import ArgumentTypeError, Namespace
from collections.abc import Iterable
from dataclasses import fields, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from fastowl.cli import bench_output, options
from fastowl.cli.context import load_backbone, validate_accepts_embeddings
from fastowl.cli.output import create_console
from fastowl.cli.settings import create_learners
from fastowl.evaluation.aggregation import ScoreRecord, list_score_records
from fastowl.evaluation.protocol import EvaluationProtocol
from fastowl.evaluation.registry import PROTOCOLS, resolve_protocol
from fastowl.learners.registry import get_learner_class, get_learner_names
from fastowl.utils.validation import validate_choice
lazy from fastowl.data.samples import EmbeddingSet
lazy from fastowl.datasets.registry import read_splits
lazy from fastowl.datasets.splits import Splits
lazy from fastowl.evaluation.oracle import OracleDMCL
lazy from fastowl.evaluation.published import PAPER_TABLES, TableRow
lazy from fastowl.evaluation.runner import BenchmarkRunner, Experiment
lazy from fastowl.evaluation.scenarios.runner import run_scenarios
lazy from fastowl.evaluation.tables import build_comparison_table, build_session_table
lazy from fastowl.learners.base import Learner, SupportsDiscover, SupportsTeach
lazy from fastowl.utils.files import GIB

_DEFAULT_PROTOCOL = "cifar100"
_ORACLE_NAME = "dmcl-oracle"
# The protocol field that each option overrides.
_FIELD_BY_OPTION = {
    "labelled": "base_class_count",
    "sessions": "session_count",
    "new": "classes_per_session",
    "new_images": "new_images_per_class",
    "known_images": "known_images_per_class",
    "shot_lists": "shot_list_directory",
    "estimate_count": "estimate_count",
}
# Each of these is None unless it is given.
_PROTOCOL_OPTIONS = (
    *("protocol", "tables", "per_class", "test_images", "shuffle_classes", "dry_run", "plot"),
    *_FIELD_BY_OPTION,
)


def add_parsers(subparsers: options.Subparsers) -> None:
    """Add this module's command to `subparsers`."""
    summary = "score learners under a paper's protocol, or in field scenarios"
    parser = options.add_command(subparsers, "bench", summary, _run_bench)
    add_option = parser.add_argument
    add_option(
        "data",
        type=options.parse_path,
        help="a paper's dataset, class directories, or train and test splits",
    )
    add_exclusive_option = parser.add_mutually_exclusive_group().add_argument
    add_exclusive_option(
        "--learners", nargs="+", choices=(*get_learner_names(), _ORACLE_NAME), default=["owl"]
    )
    add_exclusive_option(
        "--tables", nargs="*", metavar="NAME", help="the paper's tables: all, or those named"
    )
    add_option(
        "--scenarios",
        nargs="*",
        metavar="NAME",
        help="run field scenarios instead of a protocol: all, or those named",
    )
    add_option("--validate", action="store_true", help="score on held-out training images")
    add_option(
        "--seeds",
        nargs="+",
        type=options.parse_non_negative_int,
        default=[0],
        metavar="N",
        help="one run per seed",
    )
    options.add_settings_options(parser)
    add_option(
        "--out",
        type=options.parse_path,
        default=Path("runs"),
        metavar="DIRECTORY",
        help="for results and cached views (default: runs)",
    )
    add_option(
        "--disk", type=_parse_size, default=40, metavar="GIB", help="budget for views (default: 40)"
    )
    bench_output.add_output_options(parser)
    options.add_backbone_options(parser)

    add_option = parser.add_argument_group("protocol").add_argument
    add_flag = partial(add_option, action="store_true", default=None)
    add_count = partial(add_option, type=options.parse_positive_int, metavar="N")
    add_option("--protocol", choices=PROTOCOLS, help=f"default: {_DEFAULT_PROTOCOL}")
    add_count("--labelled", help="classes in the base session")
    add_count("--per-class", help="images per class in the base session")
    add_count("--sessions", help="incremental sessions")
    add_count("--new", help="new classes per incremental session")
    add_count("--new-images", help="images per new class")
    add_count(
        "--known-images",
        type=options.parse_non_negative_int,
        help="images per known class in an unlabeled session",
    )
    add_count("--test-images", help="score at most N images per class")
    add_option(
        "--shot-lists",
        type=options.parse_path,
        metavar="DIRECTORY",
        help="take the shots from session_2.txt and on",
    )
    add_flag("--shuffle-classes", help="shuffle the class order by the seed")
    add_flag("--estimate-count", help="withhold the number of new classes")
    add_flag("--dry-run", help="stop after the time estimate")


def _run_bench(arguments: Namespace) -> None:
    arguments.seeds = list(dict.fromkeys(arguments.seeds))
    arguments.learners = list(dict.fromkeys(arguments.learners))
    bench_output.validate_outputs(arguments)
    if arguments.scenarios is None:
        _run_protocol(arguments, arguments.protocol or _DEFAULT_PROTOCOL)
    else:
        _run_scenarios(arguments)


def _run_scenarios(arguments: Namespace) -> None:
    for name in _PROTOCOL_OPTIONS:
        if getattr(arguments, name) is not None:
            raise ValueError(f"{options.format_option(name)} does not apply to --scenarios")
    if _ORACLE_NAME in arguments.learners:
        raise ValueError(f"--learners {_ORACLE_NAME} does not apply to --scenarios")
    learners = _create_learners(arguments, arguments.learners, dataset=None)
    splits = read_splits(arguments.data)
    _attach_backbones(arguments, learners.values(), splits)
    records: list[ScoreRecord] = []
    for result in run_scenarios(
        learners,
        splits,
        output_directory=arguments.out,
        disk_budget_bytes=int(arguments.disk * GIB),
        scenario_names=arguments.scenarios,
        seeds=arguments.seeds,
        validate=arguments.validate,
    ):
        create_console().print(result)
        records += result.list_records()
    bench_output.write_outputs(arguments, records, "")


def _run_protocol(arguments: Namespace, protocol_name: str) -> None:
    dataset, update_method = (
        PROTOCOLS[protocol_name].dataset,
        PROTOCOLS[protocol_name].update_method,
    )
    tables = _select_tables(arguments.tables, update_method)
    rows = [row for table in tables.values() for row in table]
    rows = rows or [TableRow(label=name, learner_name=name) for name in arguments.learners]
    learners = _create_learners(arguments, [row.learner_name for row in rows], dataset)
    for name, learner in learners.items():
        overridden_names = dict(arguments.overrides)
        settings = learner.get_protocol_settings().items()
        learners[name] = replace(
            learner, **{k: x for k, x in settings if k not in overridden_names}
        )
        if not isinstance(learner, SupportsTeach if update_method == "teach" else SupportsDiscover):
            raise ValueError(f"protocol {protocol_name} needs {update_method}, which {name} lacks")
    protocol, splits = resolve_protocol(protocol_name, read_splits(arguments.data, dataset))
    protocol = _override_protocol(arguments, protocol, protocol_name)
    split_sessions = partial(
        protocol.split_sessions,
        *splits,
        shuffle_classes=bool(arguments.shuffle_classes),
        validate=arguments.validate,
        max_test_images=arguments.test_images,
    )
    sessions_by_seed = {seed: split_sessions(seed=seed) for seed in arguments.seeds}
    _attach_backbones(arguments, learners.values(), splits)
    split_name = "validation" if arguments.validate else "test"
    runner = BenchmarkRunner(
        sessions_by_seed=sessions_by_seed,
        split_name=split_name,
        output_directory=arguments.out,
        disk_budget_bytes=int(arguments.disk * GIB),
    )

    def create_experiment(row: TableRow) -> Experiment:
        learner = replace(learners[row.learner_name], **row.settings)
        changes: dict[str, Any] = {"estimate_count": True} if row.estimate_count else {}
        return Experiment(row.learner_name, learner, replace(protocol, **changes))

    console = create_console()
    console.print(runner.format_remaining_work(list(map(create_experiment, rows))))
    if arguments.dry_run:
        return
    subtitle = f"{split_name} images, seed {', '.join(map(str, sessions_by_seed))}"
    records: list[ScoreRecord] = []
    for table_name, table in tables.items():
        benchmark = f"{protocol_name}: {table_name}"
        results = [(row.label, runner.run_experiment(create_experiment(row))) for row in table]
        published_scores = [row.published_scores.get(protocol_name) for row in table]
        title = f"{benchmark}, {subtitle}"
        console.print(build_comparison_table(title, protocol, results, published_scores))
        for label, runs in results:
            records += list_score_records(benchmark, label, protocol, runs)
    results = []
    for row in [] if tables else rows:
        label = _describe_learner(row.learner_name, learners[row.learner_name])
        runs = runner.run_experiment(create_experiment(row))
        console.print(build_session_table(f"{label}, {subtitle}", protocol, runs))
        results.append((label, runs))
        records += list_score_records(protocol_name, label, protocol, runs)
    if len(results) > 1:
        console.print(build_comparison_table(f"{protocol_name}, {subtitle}", protocol, results))
    bench_output.write_outputs(arguments, records, subtitle)


def _override_protocol(
    arguments: Namespace, protocol: EvaluationProtocol, protocol_name: str
) -> EvaluationProtocol:
    if arguments.per_class:
        protocol = protocol.scale_sample_counts(arguments.per_class)
    changes = {}
    for option_name, field_name in _FIELD_BY_OPTION.items():
        if (value := getattr(arguments, option_name)) is None:
            continue
        if field_name not in (field.name for field in fields(protocol)):
            option = options.format_option(option_name)
            raise ValueError(f"{option} does not apply to protocol {protocol_name}")
        changes[field_name] = value
    return replace(protocol, **changes)


def _select_tables(table_names: list[str] | None, update_method: str) -> dict[str, list[TableRow]]:
    if table_names is None:
        return {}
    tables = PAPER_TABLES[update_method]
    return {
        name: tables[validate_choice("--tables", name, tables)] for name in table_names or tables
    }


def _create_learners(
    arguments: Namespace, names: Iterable[str], dataset: str | None
) -> dict[str, Learner[Any]]:
    learner_classes = {
        name: OracleDMCL if name == _ORACLE_NAME else get_learner_class(name) for name in names
    }
    return create_learners(
        learner_classes, arguments.overrides, use_paper_preset=arguments.paper, dataset=dataset
    )


def _attach_backbones(
    arguments: Namespace, learners: Iterable[Learner[Any]], splits: Splits
) -> None:
    """Assign each learner's backbone. Learners that name the same backbone share one instance."""
    load_shared_backbone = cache(partial(load_backbone, arguments))
    for learner in learners:
        if isinstance(splits.train, EmbeddingSet):
            validate_accepts_embeddings(learner, arguments.data)
            learner.backbone = None
        else:
            learner.backbone = load_shared_backbone(arguments.backbone or str(learner.backbone))


def _describe_learner(name: str, learner: Learner[Any]) -> str:
    prefix = "ORACLE, reads hidden labels: " if name == _ORACLE_NAME else ""
    return f"{prefix}{name} on {learner.loaded_backbone.name if learner.backbone else 'embeddings'}"


def _parse_size(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ArgumentTypeError(f"expected a finite size of at least 0, got {text!r}")
    return float(text)
