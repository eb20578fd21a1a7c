import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from fastowl import ops
from fastowl.ops.arrays import convert_like, to_tensor

pytest.importorskip("faiss")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


def make_clusters(sizes, feature_dim=16, noise_std=0.05, seed=0):
    generator = torch.Generator().manual_seed(seed)
    centers = F.normalize(torch.randn(len(sizes), feature_dim, generator=generator))
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return centers[labels] + noise_std * torch.randn(
        len(labels), feature_dim, generator=generator
    ), centers


@pytest.mark.parametrize("spherical", [False, True])
def test_kmeans_with_imbalanced_clusters(device, spherical, capfd):
    points, centers = make_clusters([900, 5, 40, 12], noise_std=0.01)
    centroids, assignments = ops.kmeans(points.to(device), 4, spherical=spherical)
    assert centroids.device.type == assignments.device.type == device
    assert torch.cdist(centers, centroids.cpu()).min(1).values.max() < 0.05
    assert sorted(assignments.bincount().tolist()) == [5, 12, 40, 900]
    assert capfd.readouterr() == ("", "")


@given(st.integers(1, 60), st.integers(1, 12), st.integers(1, 5), st.integers(0, 99))
def test_kmeans_reaches_a_fixed_point_with_no_empty_cluster(
    point_count, k, distinct_value_count, seed
):
    k = min(k, point_count)
    points = torch.randint(
        distinct_value_count, (point_count, 2), generator=torch.Generator().manual_seed(seed)
    ).float()
    centroids, assignments = ops.kmeans(points, k, seed=seed)
    assert assignments.bincount(minlength=k).min() >= 1
    distances = torch.cdist(points, centroids, compute_mode="donot_use_mm_for_euclid_dist")
    assert (distances.gather(1, assignments[:, None])[:, 0] <= distances.min(1).values + 1e-3).all()
    means = torch.stack([points[assignments == cluster].mean(0) for cluster in range(k)])
    torch.testing.assert_close(centroids, means, atol=1e-4, rtol=0)


def test_kmeans_uses_every_point(device):
    points, _ = make_clusters([200_000] * 10, feature_dim=4, noise_std=0.003)
    centroids, assignments = (x.cpu() for x in ops.kmeans(points.to(device), 10))
    means = torch.stack([points[assignments == cluster].double().mean(0) for cluster in range(10)])
    # The mean of a subsample of 256 points per cluster would have an error of about 2e-4.
    torch.testing.assert_close(centroids.double(), means, atol=1e-6, rtol=0)


def test_kmeans_far_from_the_origin():
    points, _ = make_clusters([30, 30, 30])
    assert ops.kmeans(points.double() + 1e6, 3)[1].bincount().tolist() == [30, 30, 30]


def test_seed_determines_result_without_global_rng():
    points, prototypes = torch.randn(300, 8), torch.randn(3, 8)
    rng_state, original_points = torch.get_rng_state(), points.clone()
    for run_clustering in (
        lambda seed: ops.kmeans(points, 9, seed=seed)[0],
        lambda seed: ops.expand_head(points, prototypes, 9, seed=seed),
    ):
        assert torch.equal(run_clustering(1), run_clustering(1))
        assert not torch.equal(run_clustering(1), run_clustering(2))
    assert torch.equal(rng_state, torch.get_rng_state())
    assert torch.equal(points, original_points)


@pytest.mark.parametrize("anchored", [True, False])
def test_expand_head_finds_the_new_classes(device, anchored):
    points, centers = make_clusters([60] * 5 + [25] * 3)
    new_prototypes = ops.expand_head(
        points.to(device), 7 * centers[:5].to(device), 3, anchored=anchored
    ).cpu()
    torch.testing.assert_close(new_prototypes.norm(dim=1), torch.ones(3))
    assert (centers[5:] @ new_prototypes.T).max(1).values.min() > 0.99


def test_expand_head_with_few_points_or_no_new_class():
    points, centers = make_clusters([1] * 12)
    assert ops.expand_head(points[10:], centers[:10], 0).shape == (0, 16)
    for anchored in (True, False):
        new_prototypes = ops.expand_head(points[10:], centers[:10], 2, anchored=anchored)
        assert (centers[10:] @ new_prototypes.T).max(1).values.min() > 0.9


def test_invalid_arguments_raise():
    points = torch.randn(5, 3)
    with pytest.raises(ValueError, match="k is 6, but features has only 5"):
        ops.kmeans(points, 6)
    with pytest.raises(ValueError, match="k must be at least 1"):
        ops.kmeans(points, 0)
    with pytest.raises(TypeError, match="k must be an integer"):
        ops.kmeans(points, 2.5)
    with pytest.raises(ValueError, match="features must be finite"):
        ops.kmeans(points.index_fill(0, torch.tensor(1), torch.nan), 2)
    with pytest.raises(ValueError, match="prototypes must have the feature dimension"):
        ops.expand_head(points, torch.randn(2, 4), 1)


@pytest.fixture(params=["numpy", "cupy"])
def xp(request):
    if request.param == "cupy" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return pytest.importorskip(request.param)


def test_output_array_library_matches_input(xp):
    points, centers = make_clusters([20] * 4)
    calls = [
        lambda x, w: (ops.cosine_logits(x, w, 0.1),),
        lambda x, w: ops.cosine_topk(x, w, 2),
        lambda x, w: ops.kmeans(x, 4),
        lambda x, w: (ops.expand_head(x, w[:3], 1),),
    ]
    arrays = xp.asarray(points.numpy()), xp.asarray(centers.numpy())
    for call in calls:
        for actual, expected in zip(
            call(*arrays), call(*map(torch.from_dlpack, arrays)), strict=True
        ):
            assert type(actual) is xp.ndarray
            torch.testing.assert_close(torch.from_dlpack(actual), expected)


def test_arrays_are_not_copied(xp):
    array = xp.zeros((4, 3), "float32")
    convert_like(to_tensor("array", array), array)[1, 1] = 5
    assert float(array[1, 1]) == 5


def test_reversed_read_only_and_mapped_arrays(tmp_path):
    array = np.random.default_rng(0).normal(size=(6, 4))
    expected = ops.cosine_logits(array, array, 1.0)
    np.testing.assert_allclose(ops.cosine_logits(array[::-1], array, 1.0)[::-1], expected)
    np.save(tmp_path / "array.npy", array)
    mapped = np.load(tmp_path / "array.npy", mmap_mode="r")
    np.testing.assert_allclose(ops.cosine_logits(mapped, mapped, 1.0), expected)
