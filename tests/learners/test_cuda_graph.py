"""A captured training step must produce the same weights as an eager one."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fastowl import Backbone, EmbeddingCache
from fastowl.training import cuda_graph, trainer
from tests.factories import make_labeled_images
from tests.learners.cases import KNOWN_COLORS, LEARNER_FACTORIES, make_unlabeled_images

SYNCHRONIZING_OPS = (
    "_local_scalar_dense",
    "nonzero",
    "unique",
    "bincount",
    "masked_select",
    "lift_fresh",
)


class FakeCUDAGraph(TorchDispatchMode):
    """Emulates a CUDA graph: it replays the recorded operators, and no Python code."""

    replay_count = 0

    def __init__(self, device):
        super().__init__()
        self.calls, self.done_in_capture = [], True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert not any(name in operator.name() for name in SYNCHRONIZING_OPS), (
            f"{operator} would synchronize"
        )
        result = operator(*args, **(kwargs or {}))
        if operator.namespace != "profiler":
            self.calls.append((operator, (args, kwargs or {}), result))
        return result

    def warm_up(self, function):
        function()

    def capture(self, function):
        # The kernels then show as single operators, without the insides of their CPU versions.
        with pytest.MonkeyPatch.context() as patch, self:
            patch.setattr(torch.compiler, "is_compiling", lambda: True)
            function()

    @torch.no_grad()
    def replay(self):
        if self.done_in_capture:
            self.done_in_capture = False
            return
        FakeCUDAGraph.replay_count += 1
        outputs = {}
        substitute_outputs = partial(
            tree_map_only, torch.Tensor, lambda x: outputs.get(get_storage_key(x), x)
        )
        for operator, arguments, recorded in self.calls:
            args, kwargs = substitute_outputs(arguments)
            pairs = zip(tree_leaves(recorded), tree_leaves(operator(*args, **kwargs)), strict=True)
            outputs |= {
                get_storage_key(old): new for old, new in pairs if isinstance(old, torch.Tensor)
            }


def get_storage_key(x):
    return x.data_ptr(), x.shape, x.stride(), x.dtype


@pytest.mark.parametrize("learner_name", ["adapted-owl", "base-cgcd", "happy", "dmcl"])
def test_captured_steps_match_eager_steps(
    request, make_tiny_timm_directory, monkeypatch, learner_name
):
    backbone = (
        request.getfixturevalue("tiny_clip")
        if learner_name == "dmcl"
        else Backbone(make_tiny_timm_directory())
    )

    def train_weights(captured):
        monkeypatch.setattr(trainer.CUDAGraphRunner, "is_supported", lambda device: captured)
        learner = LEARNER_FACTORIES[learner_name](backbone, cache=EmbeddingCache(0)).fit(
            *make_labeled_images(KNOWN_COLORS, 40)
        )
        learner.discover(make_unlabeled_images(), 2, epochs=4)
        return learner.state.state_dict()

    on_gpu = backbone.device.type == "cuda"
    if not on_gpu:
        monkeypatch.setattr(cuda_graph, "CUDAGraphRunner", FakeCUDAGraph)
        monkeypatch.setattr(FakeCUDAGraph, "replay_count", 0)
    torch.testing.assert_close(
        train_weights(True), train_weights(False), atol=2e-3 * on_gpu, rtol=0
    )
    assert on_gpu or FakeCUDAGraph.replay_count > 2
