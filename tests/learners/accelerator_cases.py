"""The learners on a simulated accelerator. `test_accelerator.py` runs these in a subprocess."""

import pytest
import torch

import fastowl
from fastowl import Backbone, Owl, ops
from tests.factories import make_embeddings, make_labeled_images
from tests.learners.cases import KNOWN_COLORS, LEARNER_FACTORIES, NEW_COLORS, add_new_classes
from tests.simulated_accelerator import DEVICE, synchronization_counts


def make_device_embeddings(class_indices, samples_per_class, seed=0):
    embeddings, labels = make_embeddings(class_indices, samples_per_class, seed=seed)
    return torch.tensor(embeddings).to(DEVICE), labels


def count_synchronizations(function):
    synchronization_counts.clear()
    function()
    return synchronization_counts.total()


def test_the_device_refuses_cpu_operands_and_counts_reads():
    with pytest.raises(RuntimeError, match="mixes CPU and device"):
        torch.ones(2, device=DEVICE) + torch.ones(2)
    assert count_synchronizations(lambda: ops.kmeans(torch.eye(3, device=DEVICE), 2)) > 0


@pytest.mark.parametrize("name", LEARNER_FACTORIES)
def test_learner_runs_on_the_device(name, tiny_clip_directory, tmp_path):
    backbone = Backbone(tiny_clip_directory, device=DEVICE)
    learner = LEARNER_FACTORIES[name](backbone).fit(*make_labeled_images(KNOWN_COLORS, 12))
    learner.save(tmp_path / "learner.owl")
    learner = add_new_classes(fastowl.load(tmp_path / "learner.owl", backbone=backbone))
    images, labels = make_labeled_images(KNOWN_COLORS + NEW_COLORS, 2, seed=2)
    assert learner.predict(images).labels == labels


@pytest.mark.parametrize("max_samples", [0, 200, 100_000])
def test_owl_gives_the_cpus_result(max_samples):
    def run_cycle(device):
        known, labels = make_device_embeddings(range(12), 30)
        unlabeled = make_device_embeddings(range(16), 40, seed=1)[0].to(device)
        owl = Owl(None, max_samples=max_samples).fit(known.to(device), labels)
        assert len(owl.discover(unlabeled).new_classes) == 4
        owl.merge(0, 1).forget(2).ignore("new-2")
        return owl.predict(unlabeled).labels, len(owl.select_samples(unlabeled, 5))

    assert run_cycle(DEVICE) == run_cycle("cpu")


def test_synchronizations_do_not_grow_with_the_class_count():
    def count_for(class_count):
        owl = Owl(None).fit(*make_device_embeddings(range(class_count), 30))
        unlabeled = make_device_embeddings(range(2 * class_count), 20, seed=1)[0]
        return count_synchronizations(lambda: owl.discover(unlabeled))

    assert count_for(40) < 1.5 * count_for(5)


def test_kmeans_reads_nothing_for_each_restart_or_iteration():
    points = torch.randn(2000, 8, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    assert count_synchronizations(lambda: ops.kmeans(points, 30, restarts=8, iterations=50)) < 20


@pytest.mark.parametrize("spherical", [False, True])
def test_batched_kmeans_equals_the_cpus(spherical):
    points = make_device_embeddings(range(9), 25)[0]
    actual, expected = (
        ops.kmeans(x, 9, spherical=spherical, restarts=1) for x in (points, points.cpu())
    )
    torch.testing.assert_close([x.cpu() for x in actual], list(expected))


def test_batched_kmeans_leaves_no_cluster_empty():
    points = torch.eye(3).repeat(4, 1).to(DEVICE)
    assert len(set(ops.kmeans(points, 7, restarts=3)[1].tolist())) == 7
