"""The field scenarios, their sampler and their baselines, on synthetic data."""

import io
import json
from collections import Counter
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from fastowl import Owl
from fastowl.data.images import decode_image
from fastowl.data.samples import EmbeddingSet, ImageSet
from fastowl.datasets.splits import Splits
from fastowl.evaluation.scenarios.baselines import HDBSCANBaseline, KNNBaseline
from fastowl.evaluation.scenarios.definitions import SCENARIOS, Scenario, compute_class_accuracies
from fastowl.evaluation.scenarios.perturbations import add_bursts, corrupt_labels, create_drift
from fastowl.evaluation.scenarios.runner import run_scenarios
from fastowl.evaluation.scenarios.sampler import ScenarioSampler
from tests.evaluation.factories import make_fake_image_set
from tests.factories import COLORS, make_embeddings, make_labeled_images
from tests.learners.cases import LEARNER_FACTORIES

create_knn = partial(KNNBaseline, np.asarray)
create_hdbscan = partial(HDBSCANBaseline, np.asarray)


def make_embedding_set(classes, class_size, seed=0):
    embeddings, labels = make_embeddings(classes, class_size, seed, noise_std=0.3)
    return EmbeddingSet(torch.from_numpy(embeddings), labels.tolist())


@pytest.fixture(scope="module")
def dataset():
    return make_embedding_set(range(48), 60)


@pytest.fixture
def run(tmp_path):
    def run_to_completion(learners, splits, **options):
        output_options = {"output_directory": tmp_path / "out", "disk_budget_bytes": 2**28}
        return list(run_scenarios(learners, splits, **output_options, **options))

    return run_to_completion


@given(st.integers(0, 99), st.integers(20, 60), st.lists(st.integers(1, 20), max_size=5))
def test_batches_and_test_set_are_disjoint(seed, class_size, batch_sizes):
    sampler = ScenarioSampler(make_fake_image_set("image", 5, class_size), seed)
    (classes,) = sampler.select_classes(5)
    parts = [sampler.sample_batch(dict.fromkeys(classes, size)) for size in batch_sizes]
    sources = [
        source for part in (*parts, sampler.get_test_set(classes)) for source in part.sources
    ]
    assert len(set(sources)) == len(sources)
    assert len(sources) == 5 * min(class_size, sum(batch_sizes) + min(10, class_size // 4))


@given(st.integers(4, 50), st.sampled_from([(20, 5, 12), (10, 20), (20, 3), (20,)]))
def test_class_groups_shrink_to_fit_dataset(class_count, group_sizes):
    sampler = ScenarioSampler(make_fake_image_set("image", class_count, 20), 0)
    groups = sampler.select_classes(*group_sizes)
    names = [name for group in groups for name in group]
    assert len(set(names)) == len(names) == min(class_count, sum(group_sizes))
    assert len(groups[0]) >= 2
    assert all(1 <= len(group) <= size for group, size in zip(groups, group_sizes, strict=True))


def test_embedding_bursts_have_a_quarter_of_the_class_deviation(dataset):
    sampler = ScenarioSampler(dataset, 0)
    batch = sampler.sample_batch(dict.fromkeys(range(48), 1))
    bursts = add_bursts(batch, sampler)
    assert set(Counter(bursts.labels).values()) == set(range(1, 7))
    originals = batch.embeddings[[batch.labels.index(label) for label in bursts.labels]]
    assert (bursts.embeddings - originals).std() == pytest.approx(0.25 * 0.3, rel=0.05)


def test_embedding_drift_is_one_translation_proportional_to_strength(dataset):
    apply_drift, batch = create_drift(ScenarioSampler(dataset, 0)), dataset.select([0, 100, 200])
    half, full = (
        apply_drift(batch, strength).embeddings - batch.embeddings for strength in (0.5, 1)
    )
    torch.testing.assert_close(2 * half, full[:1].expand(3, -1))
    assert full.std() == pytest.approx(0.3, rel=0.3)


def test_image_perturbations_are_small_and_repeatable():
    sampler = ScenarioSampler(ImageSet(*make_labeled_images(COLORS, 20)), 0)
    batch = sampler.sample_batch({"red": 1})
    original = np.asarray(decode_image(batch.sources[0]), float)
    frames = add_bursts(batch.select([0, 0]), sampler).sources
    pixels = [np.asarray(decode_image(frame), float) for frame in frames]
    assert len({frame.tobytes() for frame in pixels}) == len(frames)
    assert np.array_equal(decode_image(frames[0]), pixels[0])
    assert np.abs(np.mean(np.array(pixels) - original, (1, 2))).max() < 0.05 * 255
    apply_drift = create_drift(sampler)
    half, full = (
        decode_image(apply_drift(batch, strength).sources[0]) - original for strength in (0.5, 1)
    )
    assert np.abs(full).mean() > 10
    np.testing.assert_allclose(2 * half, full, atol=2)


def test_label_noise_changes_the_requested_fraction(dataset):
    sampler = ScenarioSampler(dataset, 0)
    batch = sampler.sample_batch(dict.fromkeys(range(5), 10))
    noisy = corrupt_labels(batch, sampler, 0.2)
    assert np.not_equal(noisy.labels, batch.labels).sum() == 10
    assert set(noisy.labels) == set(range(5))


def test_labeled_classes_match_by_name_and_discovered_classes_one_to_one():
    true_labels = ["a", "a", "b", "b", "c", "c", "d", "d"]
    predicted_labels = ["b", "b", "b", "new-2", "new-1", "new-1", "new-1", "a"]
    learner = SimpleNamespace(predict=lambda _: SimpleNamespace(labels=predicted_labels))
    accuracies = compute_class_accuracies(learner, ImageSet([], true_labels), ["a", "b"])
    assert accuracies == {"a": 0, "b": 50, "c": 100, "d": 0}


@pytest.mark.parametrize(
    ("name", "expected_sizes", "expected_metrics"),
    [
        ("nothing_new", [100, 600], {"gap": 0, "accuracy_change": 0, "spurious_classes": 0}),
        ("few_labels", [200, 550], {"gap": 100 * 5 / 25, "count_error": 5}),
        ("label_noise", [200, 550], {"oracle": 100, "count_error": 5}),
        ("trickle", [300, *[29] * 10], {"gap": 100 * 3 / 23, "found_classes": 0}),
        ("long_tail", [300, 300 + 125 + 20], {"gap": 100 * 8 / 28, "new_classes": 8}),
        ("long_life", [150, *range(35, 55)], {"gap": 100 * 20 / 30, "count_error": 20}),
        ("drift", [300, *[60] * 8], {"gap": 0, "spurious_classes": 0}),
        ("unknown", [600, 25], {"true_positive_rate": 100, "auroc_after_teach": 100}),
        ("repeated_teach", [300, 300], {"changed_predictions": 0}),
    ],
)
def test_scenario_batches_and_metrics_without_discovery(
    dataset, name, expected_sizes, expected_metrics
):
    """k-NN is exact on these classes and discovers none, so a gap is the new-class fraction."""
    learners = []

    class RecordingBaseline(KNNBaseline):
        def __init__(self):
            super().__init__(np.asarray)
            self.batch_sizes = []
            learners.append(self)

        def teach(self, data):
            self.batch_sizes.append(len(data))
            return super().teach(data)

        def discover(self, data):
            assert isinstance(data, torch.Tensor)  # A tensor carries no labels.
            self.batch_sizes.append(len(data))

    metrics = SCENARIOS[name].run(RecordingBaseline, ScenarioSampler(dataset, 0))
    assert learners[0].batch_sizes == expected_sizes
    assert {key: metrics[key] for key in expected_metrics} == pytest.approx(expected_metrics)


def test_bursts_raise_knn_false_positive_rate(dataset):
    metrics = SCENARIOS["bursts"].run(create_knn, ScenarioSampler(dataset, 0))
    # Near-duplicates shrink k-NN's leave-one-out distances, so it flags most test samples.
    assert metrics["false_positive_rate"] > 50
    assert metrics["oracle"] == 100


def test_knn_flags_about_five_percent_of_known_samples():
    knn = create_knn().fit(make_embedding_set(range(10), 50))
    assert (
        0.02 < knn.predict(make_embedding_set(range(10), 100, 1).embeddings).unknown.mean() < 0.09
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("nothing_new", {"accuracy": 100, "spurious_classes": 0}),
        ("few_labels", {"accuracy": 100, "count_error": 0}),
        ("trickle", {"accuracy": 100, "found_classes": 1, "spurious_classes": 0}),
    ],
)
def test_hdbscan_solves_separable_classes(name, expected):
    sampler = ScenarioSampler(make_embedding_set(range(6), 60), 0)
    metrics = SCENARIOS[name].run(create_hdbscan, sampler)
    assert {key: metrics[key] for key in expected} == expected


def test_every_scenario_runs_on_the_smallest_dataset(run):
    results = run({"owl": Owl(None)}, Splits(make_embedding_set(range(4), 20), None))
    assert [result.scenario_name for result in results] == list(SCENARIOS)
    for result in results:
        means = result.compute_means()
        assert list(means) == ["owl", "hdbscan", "knn"]
        assert np.isfinite([list(metrics.values()) for metrics in means.values()]).all()


def test_runner_writes_json_resumes_and_prints_means(run, tmp_path, monkeypatch):
    calls = []

    def count_samples(create_learner, sampler):
        calls.append(create_learner())
        return {"sample_count": len(sampler.dataset), "random_value": sampler.rng.random()}

    monkeypatch.setitem(SCENARIOS, "count", Scenario(count_samples))
    splits = Splits(make_embedding_set(range(4), 20), make_embedding_set(range(4), 5, 1))
    run_count = partial(run, splits=splits, scenario_names=["count"], seeds=[3, 4])
    (result,) = run_count({"owl": Owl(None)})
    assert [learner.seed for learner in calls[:2]] == [3, 4]
    runs = result.runs_by_method["owl"]
    assert runs == result.runs_by_method["knn"]
    assert runs[0] != runs[1]
    (path,) = (tmp_path / "out").glob("owl-count-seed4-*.json")
    record = json.loads(path.read_text())
    assert (record["learner"], record["scored_on"], record["metrics"]) == ("Owl", "pooled", runs[1])

    assert run_count({"owl": Owl(None)}) == [result]
    assert len(calls) == 6
    run_count({"owl": Owl(None, false_alarms=0.1)})
    assert len(calls) == 8
    (validation,) = run_count({"owl": Owl(None)}, validate=True)
    assert validation.compute_means()["owl"]["sample_count"] == 80

    console = Console(file=io.StringIO(), record=True)
    console.print(result)
    (row,) = (line for line in console.export_text().splitlines() if "sample_count" in line)
    assert row.count("100.0") == 3


def test_image_learners_run_only_scenarios_of_their_methods(run, tiny_clip):
    learners = {name: LEARNER_FACTORIES[name](tiny_clip) for name in ("base-cgcd", "finefmpl")}
    splits = Splits(ImageSet(*make_labeled_images(list(COLORS)[:4], 20)), None)
    results = run(learners, splits, scenario_names=["bursts", "unknown"])
    bursts, unknown = (result.compute_means() for result in results)
    assert list(bursts) == ["base-cgcd", "hdbscan", "knn"]
    assert list(unknown) == ["finefmpl", "hdbscan", "knn"]
    assert (bursts["knn"]["accuracy"], bursts["base-cgcd"]["oracle"]) == (75, 100)
    assert unknown["knn"]["auroc"] == 100
    assert not any(learner.classes for learner in learners.values())


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"scenario_names": ["burst"]}, "one of.*bursts"),
        ({"seeds": []}, "must not be empty"),
        ({"learners": {"owl": Owl()}}, "data holds embeddings"),
        ({"splits": Splits(make_embedding_set(range(9), 19), None)}, "4 classes of at least 20"),
        ({"splits": Splits(EmbeddingSet(torch.ones(99, 2)), None)}, "unlabeled"),
    ],
)
def test_invalid_arguments_raise(run, dataset, overrides, expected_message):
    arguments = {"learners": {"owl": Owl(None)}, "splits": Splits(dataset, None)} | overrides
    with pytest.raises(ValueError, match=expected_message):
        run(**arguments)
