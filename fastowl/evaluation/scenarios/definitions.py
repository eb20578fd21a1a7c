"""The field scenarios: the calls that each makes on a learner, and the metrics that it reports.

Accuracies are percentages, averaged over classes. The oracle is a second instance of the same
learner, fitted once on the scenario's samples with their true labels.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from sklearn.metrics import roc_auc_score

from fastowl.data.samples import Inputs
from fastowl.evaluation.scenarios.perturbations import add_bursts, corrupt_labels, create_drift
from fastowl.evaluation.scenarios.sampler import ScenarioSampler, concatenate_inputs
from fastowl.evaluation.splitting import strip_labels
from fastowl.stats.metrics import HungarianMatching
from fastowl.utils.typing import Label

# A new class counts as found from this accuracy, in percent.
MIN_FOUND_ACCURACY = 50
LONG_TAIL_CLASS_SIZES = (30, 30, 20, 15, 10, 8, 6, 6)

# Returns an unfitted object with a learner's `fit`, `predict`, `classes`, `teach` and `discover`.
type LearnerFactory = Callable[[], Any]
type Metrics = dict[str, float]


class Scenario(NamedTuple):
    """A field scenario.

    Attributes:
        run: Computes the metrics of one learner at the sampler's seed.
        update_method: The learner method that the scenario calls besides `fit` and `predict`.
    """

    run: Callable[[LearnerFactory, ScenarioSampler], Metrics]
    update_method: str = "discover"


def run_nothing_new(create_learner: LearnerFactory, sampler: ScenarioSampler) -> Metrics:
    """Fit 20 classes of 5 labels, then discover in 30 more samples of each and no new class."""
    (known,) = sampler.select_classes(20)
    batches = [sampler.sample_batch(dict.fromkeys(known, size)) for size in (5, 30)]
    test = sampler.get_test_set(known)
    learner = create_learner().fit(batches[0])
    initial_accuracy = fmean(compute_class_accuracies(learner, test, known).values())
    discovered_count = _discover_batches(learner, batches[1:])
    accuracies = compute_class_accuracies(learner, test, known)
    metrics = _compare_with_oracle(accuracies, create_learner, batches, test)
    return metrics | {
        "accuracy_change": metrics["accuracy"] - initial_accuracy,
        "spurious_classes": discovered_count,
    }


def run_few_labels(
    create_learner: LearnerFactory,
    sampler: ScenarioSampler,
    *,
    bursts: bool = False,
    label_noise: float = 0.0,
) -> Metrics:
    """Fit 20 classes of 10 labels, then discover in 20 samples of each and 30 of 5 new classes.

    Args:
        create_learner: Returns an unfitted learner.
        sampler: Provides the data.
        bursts: Replace each sample with a burst of near-duplicates, except for the oracle.
        label_noise: The fraction of labels to corrupt, except for the oracle.
    """
    known, new = sampler.select_classes(20, 5)
    labeled = sampler.sample_batch(dict.fromkeys(known, 10))
    unlabeled = sampler.sample_batch(dict.fromkeys(known, 20) | dict.fromkeys(new, 30))
    clean_batches = [labeled, unlabeled]
    if bursts:
        labeled, unlabeled = add_bursts(labeled, sampler), add_bursts(unlabeled, sampler)
    if label_noise:
        labeled = corrupt_labels(labeled, sampler, label_noise)
    learner = create_learner().fit(labeled)
    false_positive_rate = _compute_unknown_rate(_predict(learner, sampler.get_test_set(known)))
    discovered_count = _discover_batches(learner, [unlabeled])
    test = sampler.get_test_set(known + new)
    accuracies = compute_class_accuracies(learner, test, known)
    return _compare_with_oracle(accuracies, create_learner, clean_batches, test) | {
        "count_error": abs(discovered_count - len(new)),
        "false_positive_rate": false_positive_rate,
    }


def run_trickle(create_learner: LearnerFactory, sampler: ScenarioSampler) -> Metrics:
    """Fit 20 classes of 15 labels, then 10 batches of 1 sample of each and 3 of 3 new classes."""
    known, new = sampler.select_classes(20, 3)
    batches = [sampler.sample_batch(dict.fromkeys(known, 15))]
    sample_counts = dict.fromkeys(known, 1) | dict.fromkeys(new, 3)
    batches += [sampler.sample_batch(sample_counts) for _ in range(10)]
    return _score_discovery(create_learner, sampler, batches, known, new)


def run_long_tail(create_learner: LearnerFactory, sampler: ScenarioSampler) -> Metrics:
    """Fit 20 classes of 15 labels, then discover 8 new classes of 30 to 6 samples.

    The unlabeled batch also has 15 samples per known class, and 1 outlier from each of up to 20
    other classes. The oracle is not given the outliers.
    """
    known, new = sampler.select_classes(20, len(LONG_TAIL_CLASS_SIZES))
    (outlier_classes,) = sampler.select_classes(20)
    new_counts = {
        name: LONG_TAIL_CLASS_SIZES[index * len(LONG_TAIL_CLASS_SIZES) // len(new)]
        for index, name in enumerate(new)
    }
    labeled = sampler.sample_batch(dict.fromkeys(known, 15))
    unlabeled = sampler.sample_batch(dict.fromkeys(known, 15) | new_counts)
    outliers = sampler.sample_batch(dict.fromkeys(outlier_classes, 1))
    batches = [labeled, sampler.shuffle_samples(concatenate_inputs([unlabeled, outliers]))]
    return _score_discovery(create_learner, sampler, batches, known, new, [labeled, unlabeled])


def run_long_life(create_learner: LearnerFactory, sampler: ScenarioSampler) -> Metrics:
    """Fit 10 classes of 15 labels, then 20 batches that each add 25 samples of 1 new class.

    Each batch also has 1 sample of every earlier class.
    """
    known, new = sampler.select_classes(10, 20)
    batches = [sampler.sample_batch(dict.fromkeys(known, 15))]
    for index, name in enumerate(new):
        batches.append(sampler.sample_batch(dict.fromkeys(known + new[:index], 1) | {name: 25}))
    return _score_discovery(create_learner, sampler, batches, known, new)


def run_unknown(create_learner: LearnerFactory, sampler: ScenarioSampler) -> Metrics:
    """Flag 12 unknown classes after fitting 20 of 30 labels, and after teaching 5 of 5 labels."""
    known, taught, unknown = sampler.select_classes(20, 5, 12)
    learner = create_learner().fit(sampler.sample_batch(dict.fromkeys(known, 30)))
    unknown_test = sampler.get_test_set(unknown)
    after_fit = _score_detection(learner, sampler.get_test_set(known), unknown_test)
    learner.teach(sampler.sample_batch(dict.fromkeys(taught, 5)))
    after_teach = _score_detection(learner, sampler.get_test_set(known + taught), unknown_test)
    return after_fit | {f"{name}_after_teach": value for name, value in after_teach.items()}


def run_drift(create_learner: LearnerFactory, sampler: ScenarioSampler) -> Metrics:
    """Fit 20 classes of 15 labels, then 8 batches of 3 samples of each under a growing shift.

    No class is new. The test set has the last batch's shift.
    """
    batch_count = 8
    (known,) = sampler.select_classes(20)
    apply_drift = create_drift(sampler)
    batches = [sampler.sample_batch(dict.fromkeys(known, 15))]
    for step in range(1, batch_count + 1):
        batch = sampler.sample_batch(dict.fromkeys(known, 3))
        batches.append(apply_drift(batch, step / batch_count))
    learner = create_learner().fit(batches[0])
    discovered_count = _discover_batches(learner, batches[1:])
    test = apply_drift(sampler.get_test_set(known), 1.0)
    accuracies = compute_class_accuracies(learner, test, known)
    return _compare_with_oracle(accuracies, create_learner, batches, test) | {
        "spurious_classes": discovered_count,
        "false_positive_rate": _compute_unknown_rate(_predict(learner, test)),
    }


def run_repeated_teach(create_learner: LearnerFactory, sampler: ScenarioSampler) -> Metrics:
    """Fit 20 classes of 15 labels, then teach the same samples again."""
    (known,) = sampler.select_classes(20)
    labeled, test = sampler.sample_batch(dict.fromkeys(known, 15)), sampler.get_test_set(known)
    learner = create_learner().fit(labeled)
    before = _predict(learner, test)
    learner.teach(labeled)
    after = _predict(learner, test)
    is_changed = [old != new for old, new in zip(before.labels, after.labels, strict=True)]
    return {
        "changed_predictions": 100 * fmean(is_changed),
        "false_positive_rate": _compute_unknown_rate(before),
        "false_positive_rate_after_teach": _compute_unknown_rate(after),
    }


SCENARIOS = {
    "nothing_new": Scenario(run_nothing_new),
    "few_labels": Scenario(run_few_labels),
    "bursts": Scenario(partial(run_few_labels, bursts=True)),
    "label_noise": Scenario(partial(run_few_labels, label_noise=0.2)),
    "trickle": Scenario(run_trickle),
    "long_tail": Scenario(run_long_tail),
    "long_life": Scenario(run_long_life),
    "drift": Scenario(run_drift),
    "unknown": Scenario(run_unknown, update_method="teach"),
    "repeated_teach": Scenario(run_repeated_teach, update_method="teach"),
}


def compute_class_accuracies(
    learner: Any, test: Inputs, labeled_classes: Sequence[Label]
) -> dict[Label, float]:
    """Compute the accuracy on each true class of `test`.

    Args:
        learner: A fitted learner.
        test: Labeled test samples.
        labeled_classes: The classes that are matched by name. The others are paired with
            discovered classes by one Hungarian matching.

    Returns:
        Percentages by true class.
    """
    true_labels = test.labels or ()
    matching = HungarianMatching(true_labels, _predict(learner, test).labels, set(labeled_classes))
    return {name: matching.compute_accuracy({name}) for name in dict.fromkeys(true_labels)}


def _predict(learner: Any, test: Inputs) -> Any:
    return learner.predict(strip_labels(test))


def _compute_unknown_rate(prediction: Any) -> float:
    """Return the percentage of samples flagged as unknown."""
    return 100 * float(np.mean(prediction.unknown))


def _discover_batches(learner: Any, batches: Sequence[Inputs]) -> int:
    """Call `discover` on each non-empty batch, and return the number of classes added."""
    initial_class_count = len(learner.classes)
    for batch in batches:
        if len(batch):
            learner.discover(strip_labels(batch))
    return len(learner.classes) - initial_class_count


def _compare_with_oracle(
    accuracies: Mapping[Label, float],
    create_learner: LearnerFactory,
    batches: Sequence[Inputs],
    test: Inputs,
) -> Metrics:
    """Compare the mean of `accuracies` with that of a learner fitted on all of `batches`."""
    oracle = create_learner().fit(concatenate_inputs(batches))
    oracle_accuracy = fmean(compute_class_accuracies(oracle, test, oracle.classes).values())
    accuracy = fmean(accuracies.values())
    return {"accuracy": accuracy, "oracle": oracle_accuracy, "gap": oracle_accuracy - accuracy}


def _score_discovery(
    create_learner: LearnerFactory,
    sampler: ScenarioSampler,
    batches: Sequence[Inputs],
    known: list[Label],
    new: list[Label],
    oracle_batches: Sequence[Inputs] | None = None,
) -> Metrics:
    """Fit on the first of `batches`, discover in the others, and count the classes found."""
    learner = create_learner().fit(batches[0])
    discovered_count = _discover_batches(learner, batches[1:])
    test = sampler.get_test_set(known + new)
    accuracies = compute_class_accuracies(learner, test, known)
    found_count = sum(accuracies[name] >= MIN_FOUND_ACCURACY for name in new)
    return _compare_with_oracle(accuracies, create_learner, oracle_batches or batches, test) | {
        "new_classes": len(new),
        "found_classes": found_count,
        "spurious_classes": discovered_count - found_count,
        "count_error": abs(discovered_count - len(new)),
    }


def _score_detection(learner: Any, known_test: Inputs, unknown_test: Inputs) -> Metrics:
    """Score unknown detection, with unknown samples as the positives."""
    known, unknown = _predict(learner, known_test), _predict(learner, unknown_test)
    is_unknown = [False] * len(known_test) + [True] * len(unknown_test)
    familiarity = np.concatenate([known.familiarity, unknown.familiarity])
    return {
        "true_positive_rate": _compute_unknown_rate(unknown),
        "false_positive_rate": _compute_unknown_rate(known),
        "auroc": 100 * float(roc_auc_score(is_unknown, -familiarity)),
    }
