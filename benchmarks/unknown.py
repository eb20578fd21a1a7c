"""`python -m benchmarks.unknown DATA --per-class N`: `Owl`'s detection of unknown images.

Half the classes are fitted, a quarter are then taught from five images, and the rest stay unknown.
"""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from fastowl import Backbone, Owl, ViewStore
from fastowl.data.samples import EmbeddingSet
from fastowl.datasets.registry import read_splits
from fastowl.evaluation.few_shot import FewShotProtocol

SEED_COUNT = 3
METRIC_NAMES = ("FPR, fitted", "FPR, five-shot", "TPR", "AUROC")


def compute_metrics(owl, sessions, *, after_teach):
    """Return the values of `METRIC_NAMES` in percent, with unknown images as the positives."""
    test = sessions[-1].test
    prediction = owl.predict(test)
    is_fitted, is_taught, is_unknown = (
        np.isin(test.labels, entry.class_names) for entry in sessions
    )
    is_known = is_fitted | is_taught if after_teach else is_fitted
    is_scored = is_known | is_unknown
    return 100 * np.array(
        [
            prediction.unknown[is_fitted].mean(),
            prediction.unknown[is_taught].mean() if after_teach else np.nan,
            prediction.unknown[is_unknown].mean(),
            roc_auc_score(is_known[is_scored], prediction.familiarity[is_scored]),
        ]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--per-class", type=int, nargs="+", default=[20])
    parser.add_argument("--views", type=Path, help="reuse this views directory of `fastowl bench`")
    arguments = parser.parse_args()
    images, test, _ = read_splits(arguments.data)
    backbone = None if isinstance(images, EmbeddingSet) else Backbone(Owl.backbone)
    store = ViewStore(folder=arguments.views, keep=bool(arguments.views))
    class_sizes = Counter(images.labels)
    for images_per_class in arguments.per_class:
        # Without a test split, a class needs images beyond its training and validation ones.
        classes = {
            label for label, size in class_sizes.items() if test or size > 1.25 * images_per_class
        }
        train = images.select(
            index for index, label in enumerate(images.labels) if label in classes
        )
        protocol = FewShotProtocol(
            base_class_count=len(classes) // 2,
            base_images_per_class=images_per_class,
            session_count=2,
            classes_per_session=len(classes) // 4,
            new_images_per_class=5,
        )
        runs_by_method = {"fit": [], "teach": []}
        for seed in range(SEED_COUNT):
            sessions = protocol.split_sessions(train, test, seed=seed, shuffle_classes=True)
            # Unknown detection reads the pretrained feature, so fine-tuning cannot affect it.
            owl = Owl(backbone, adapt=False, store=store).fit(sessions[0].train)
            runs_by_method["fit"].append(compute_metrics(owl, sessions, after_teach=False))
            owl.teach(sessions[1].train)
            runs_by_method["teach"].append(compute_metrics(owl, sessions, after_teach=True))
        for method, runs in runs_by_method.items():
            means = zip(METRIC_NAMES, np.mean(runs, 0), strict=True)
            cells = "; ".join(f"{name} {value:.1f}" for name, value in means)
            print(f"{len(classes)} classes of {images_per_class} images, after {method}: {cells}")


if __name__ == "__main__":
    main()
