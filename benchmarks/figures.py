"""`python -m benchmarks.figures`: DMCL's figures 4 and 5, from CIFAR-100 in FASTOWL_DATA.

It shares cached views and base-session checkpoints with `fastowl bench`.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from benchmarks import inputs
from benchmarks.report import ROOT
from fastowl import DMCL, Backbone, BaseCGCD
from fastowl.datasets.registry import read_splits
from fastowl.evaluation.registry import PROTOCOLS
from fastowl.evaluation.runner import BenchmarkRunner, Experiment
from fastowl.evaluation.splitting import strip_labels
from fastowl.reports import charts
from fastowl.stats.metrics import HungarianMatching, encode_labels
from fastowl.utils.files import GIB

MAX_TSNE_POINTS = 1500


def plot_confusion_matrix(axes, session, predicted_labels):
    """Plot classes in the protocol's order, so that the session's new classes are last."""
    true_labels = session.test.labels
    class_names, targets = encode_labels(true_labels)
    label_mapping = HungarianMatching(true_labels, predicted_labels).label_mapping
    column_by_prediction = {
        predicted: class_names.index(label) for label, predicted in label_mapping.items()
    }
    counts = np.zeros((len(class_names), len(class_names)))
    for target, predicted in zip(targets, predicted_labels, strict=True):
        if predicted in column_by_prediction:
            counts[target, column_by_prediction[predicted]] += 1
    known_count = len(class_names) - len(session.class_names)
    axes.imshow(np.sqrt(counts), cmap="Blues")
    axes.axvline(known_count - 0.5, color="crimson", linewidth=0.6)
    error_rate = counts[:known_count, known_count:].sum() / counts[:known_count].sum()
    axes.set_xlabel(f"{error_rate:.1%} of known taken as new")


@torch.no_grad()
def plot_tsne(axes, session, learner):
    """Plot the trained features, with known classes in gray and one color per new class."""
    stride = math.ceil(len(session.test) / MAX_TSNE_POINTS)
    subset = session.test.select(range(0, len(session.test), stride))
    features = torch.cat(list(learner.extract_features(learner.state, subset)))
    points = charts.compute_tsne(features[:, : learner.state.class_means.shape[1]].cpu().numpy())
    color_by_class = {name: f"C{index}" for index, name in enumerate(session.class_names)}
    axes.scatter(*points.T, s=4, c=[color_by_class.get(label, "0.8") for label in subset.labels])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--per-class", type=int, default=50)
    parser.add_argument("--out", type=Path, default=Path("runs"))
    arguments = parser.parse_args()
    protocol = PROTOCOLS["cifar100"].scale_sample_counts(arguments.per_class)
    splits = read_splits(inputs.get_data_path("cifar100"))
    sessions = protocol.split_sessions(*splits, max_test_images=arguments.per_class)
    runner = BenchmarkRunner(
        sessions_by_seed={0: sessions},
        split_name="test",
        output_directory=arguments.out,
        disk_budget_bytes=40 * GIB,
    )
    backbone = Backbone("clip-vit-b16")
    figures = {name: Figure((9, 6.4), layout="constrained") for name in ("confusion", "t-sne")}
    no_ticks = {"xticks": [], "yticks": []}
    grids = [figure.subplots(2, 3, subplot_kw=no_ticks) for figure in figures.values()]
    for row, learner_class in enumerate((BaseCGCD, DMCL)):
        name = learner_class.__name__
        experiment = Experiment(name, learner_class(backbone, views=1), protocol)
        learner = runner.configure_learner(experiment, seed=0)
        runner.fit_base_session(learner, sessions[0].train)
        for column, session in enumerate(sessions[1:]):
            learner.discover(strip_labels(session.train), len(session.class_names))
            confusion_axes, tsne_axes = (grid[row, column] for grid in grids)
            predicted_labels = learner.predict(strip_labels(session.test)).labels
            plot_confusion_matrix(confusion_axes, session, predicted_labels)
            plot_tsne(tsne_axes, session, learner)
            for axes in (confusion_axes, tsne_axes):
                axes.set_title(f"{name}, session {column + 1}")
        element_count = sum(tensor.numel() for tensor in learner.state.state_dict().values())
        print(f"{name} has {element_count / 1e6:.1f} million learned parameters")
    for name, figure in figures.items():
        figure.savefig(ROOT / "docs" / f"cifar100-{name}.png", dpi=90)


if __name__ == "__main__":
    main()
