"""Two real processes on gloo give the result of one."""

from functools import partial

import numpy as np
import torch
import torch.distributed as dist

from fastowl import Backbone, EmbeddingCache
from fastowl.backbones.trunk import Trunk
from tests.factories import make_labeled_images
from tests.learners.cases import (
    KNOWN_COLORS,
    LEARNER_FACTORIES,
    add_new_classes,
    make_unlabeled_images,
)


def _run_worker(rank, directory, tmp_path):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (tmp_path / "group").as_uri(), rank=rank, world_size=2)
    local_backbone, distributed_backbone = (
        Backbone(directory, dtype=torch.float32, device="cpu", group=group)
        for group in (None, dist.group.WORLD)
    )
    batch_sizes = []
    distributed_backbone.trunk._embed_patches = lambda x: (
        batch_sizes.append(len(x)) or Trunk._embed_patches(distributed_backbone.trunk, x)
    )
    images = make_unlabeled_images()[:43]
    torch.testing.assert_close(
        distributed_backbone.embed(images), local_backbone.embed(images), atol=1e-5, rtol=0
    )
    assert sum(batch_sizes) == 22

    fresh = {"fresh": partial(LEARNER_FACTORIES["dmcl"], views="fresh")}
    for name, learner_factory in (LEARNER_FACTORIES | fresh).items():
        # Only one process has a cache, so the two must agree on what is missing.
        caches = EmbeddingCache(0), EmbeddingCache(rank * 2**30, tmp_path / "cache")
        learners = [
            add_new_classes(
                learner_factory(backbone, cache=cache).fit(*make_labeled_images(KNOWN_COLORS, 5))
            )
            for backbone, cache in zip((local_backbone, distributed_backbone), caches, strict=True)
        ]
        learners[1].predict(images[:9])
        expected, actual = (learner.predict(images) for learner in learners)
        assert actual.labels == expected.labels, name
        np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-3, err_msg=name)
        for local_item, distributed_item in zip(
            *(x.state.state_dict().items() for x in learners), strict=True
        ):
            if "shapes" not in local_item[0]:  # Their signs are arbitrary.
                local, distributed = local_item[1].float(), distributed_item[1].float()
                is_finite = distributed.isfinite()  # A sample with no neighbor is infinitely far.
                torch.testing.assert_close(
                    local[~is_finite], distributed[~is_finite], equal_nan=True
                )
                error = (local - distributed)[is_finite].norm()
                assert error <= 1e-2 * distributed[is_finite].norm() + 1e-5, (name, local_item[0])
    dist.destroy_process_group()


def test_two_processes_match_one(tiny_clip_directory, tmp_path):
    torch.multiprocessing.spawn(_run_worker, (tiny_clip_directory, tmp_path), nprocs=2)
