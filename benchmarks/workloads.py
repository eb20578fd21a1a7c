"""The op benchmarks: each op's sizes, its inputs, and the implementations to compare."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from fastowl import ops
from fastowl.ops import reference
from fastowl.ops.reference import l2_normalize

TEMPERATURE = 0.07
ARCFACE_MARGIN, ARCFACE_SCALE = 0.5, 64
SIGLIP_BIAS = torch.tensor(-10.0)
ROLLOUT_LAYER_COUNT = 11
# (rows, feature dimension), and (rows, classes, feature dimension).
PAIR_SIZES = [(256, 256), (1500, 1024), (4096, 256), (10_000, 128), (65_536, 128)]
HEAD_SIZES = [(256, 100, 768), (4096, 5000, 256), (1000, 100_000, 128), (65_536, 100, 1024)]
GPU_PAIR_SIZES = [(256, 256), (4096, 256), (16_384, 256), (1500, 1024)]
GPU_HEAD_SIZES = [(256, 100, 768), (4096, 5000, 256), (16_384, 16_384, 256), (65_536, 100, 1024)]


class Workload(NamedTuple):
    """One op's benchmark.

    Attributes:
        sizes: The sizes to time on any device.
        gpu_sizes: The sizes to time on a GPU in a brief run.
        get_shapes: Maps a size to the shapes of the inputs that get gradients.
        call: `call(module, *inputs, labels)` runs the op of `ops` or of `reference`.
        count_flops: Maps a size to the work of the reference's forward and backward matmuls.
        peers: Functions that build other libraries' implementations, by name.
        gpu_peers: The same, for libraries that need a GPU.
    """

    sizes: list[tuple[int, ...]]
    gpu_sizes: list[tuple[int, ...]]
    get_shapes: Callable
    call: Callable
    count_flops: Callable = lambda *size: 0
    peers: tuple[tuple[str, Callable], ...] = ()
    gpu_peers: tuple[tuple[str, Callable], ...] = ()

    def get_builders(self, has_gpu):
        """Return a builder for each implementation. A missing library fails only its own."""
        eager = partial(self.call, reference)
        return {
            "fastowl": lambda: partial(self.call, ops),
            "eager": lambda: eager,
            "compiled": lambda: torch.compile(eager, dynamic=False),
            **dict(self.peers),
            **(dict(self.gpu_peers) if has_gpu else {}),
        }


def _build_lightly():
    from lightly.loss import NTXentLoss

    loss = NTXentLoss(TEMPERATURE)
    return lambda a, b, labels: loss(a, b)


def _build_metric_learning():
    from pytorch_metric_learning.losses import SupConLoss

    return SupConLoss(TEMPERATURE)


def _build_open_clip():
    from open_clip.loss import ClipLoss

    loss = ClipLoss(cache_labels=True)
    return lambda a, b, labels: loss(l2_normalize(a), l2_normalize(b), 1 / TEMPERATURE)


def _build_lightly_moco():
    from lightly.loss import NTXentLoss

    loss = NTXentLoss(TEMPERATURE)

    def compute_loss(queries, keys, queue, labels):
        # The benchmark's queue replaces the memory bank, so that no side pays for updating one.
        loss.memory_bank.forward = lambda keys, update: (keys, l2_normalize(queue.detach()).T)
        return loss(queries, keys.detach())

    return compute_loss


def _build_arcface():
    from pytorch_metric_learning.losses import ArcFaceLoss

    @cache
    def create_loss(shape, device):
        return ArcFaceLoss(*shape, margin=ARCFACE_MARGIN, scale=ARCFACE_SCALE).to(device)

    def compute_loss(x, w, labels):
        loss = create_loss(w.shape, w.device)
        return torch.func.functional_call(loss, {"weight": w}, (x, labels))

    return compute_loss


def _build_siglip():
    from open_clip.loss import SigLipLoss

    loss = SigLipLoss()
    return lambda a, b, labels: loss(l2_normalize(a), l2_normalize(b), 10.0, SIGLIP_BIAS)


def _build_lightly_sinkhorn():
    from lightly.loss.swav_loss import sinkhorn

    return lambda x, w, labels: sinkhorn(reference.cosine_logits(x.detach(), w.detach(), 1.0))


def _build_lightly_dino():
    from lightly.loss import DINOLoss

    @cache
    def create_loss(class_count, device):
        return DINOLoss(class_count, teacher_temp=0.05).to(device)

    def compute_loss(x, w, teacher_x, teacher_w, labels):
        # Each half of the batch is a view.
        teacher = reference.cosine_logits(teacher_x.detach(), teacher_w.detach(), 1.0).chunk(2)
        return create_loss(len(w), w.device)(teacher, reference.cosine_logits(x, w, 1.0).chunk(2))

    return compute_loss


def _build_inf_cl():
    from inf_cl import cal_inf_loss

    def compute_loss(a, b, labels):
        a, b, scale = l2_normalize(a), l2_normalize(b), 1 / TEMPERATURE
        return (cal_inf_loss(a, b, scale=scale).mean() + cal_inf_loss(b, a, scale=scale).mean()) / 2

    return compute_loss


def _build_liger():
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    loss = LigerFusedLinearCrossEntropyLoss()
    return lambda x, w, labels: loss(l2_normalize(w), l2_normalize(x) / TEMPERATURE, labels)


def _build_cut_cross_entropy():
    from cut_cross_entropy import linear_cross_entropy

    def compute_loss(x, w, labels):
        return linear_cross_entropy(l2_normalize(x) / TEMPERATURE, l2_normalize(w), labels)

    return compute_loss


def _build_fused_attention():
    def pool_tokens(tokens, queries, labels):
        tokens = tokens[:, None]
        return F.scaled_dot_product_attention(queries[:, None], tokens, tokens, scale=1.0)[:, 0]

    return pool_tokens


def _call_rollout(module, *inputs):
    with torch.no_grad():
        queries, keys = inputs[:ROLLOUT_LAYER_COUNT], inputs[ROLLOUT_LAYER_COUNT:-1]
        return module.attention_rollout(queries, keys)


def _define_pair_loss(get_shapes, call, **peers):
    return Workload(
        PAIR_SIZES, GPU_PAIR_SIZES, get_shapes, call, lambda n, d: 6 * n * n * d, **peers
    )


def _define_head(
    call, get_shapes=lambda n, k, d: [(n, d), (k, d)], matmul_count=3, gpu_size_count=2, **peers
):
    def count_flops(n, k, d):
        return 2 * matmul_count * n * k * d

    gpu_sizes = GPU_HEAD_SIZES[:gpu_size_count]
    return Workload(HEAD_SIZES, gpu_sizes, get_shapes, call, count_flops, **peers)


SIMILARITY_LOSSES = {
    "info_nce": _define_pair_loss(
        lambda n, d: [(n // 2, d)] * 2,
        lambda module, a, b, labels: module.info_nce(a, b, TEMPERATURE),
        peers=(("lightly", _build_lightly),),
    ),
    "supcon": _define_pair_loss(
        lambda n, d: [(n, d)],
        lambda module, x, labels: module.supcon(x, labels, TEMPERATURE),
        peers=(("pytorch-metric-learning", _build_metric_learning),),
    ),
    "alignment_loss": _define_pair_loss(
        lambda n, d: [(n, d)] * 2,
        lambda module, a, b, labels: module.alignment_loss(a, b, TEMPERATURE),
        peers=(("open_clip", _build_open_clip),),
        gpu_peers=(("Inf-CL", _build_inf_cl),),
    ),
    "cosine_cross_entropy": _define_head(
        lambda module, x, w, labels: module.cosine_cross_entropy(x, w, labels, TEMPERATURE),
        gpu_size_count=len(GPU_HEAD_SIZES),
        gpu_peers=(("Liger", _build_liger), ("cut-cross-entropy", _build_cut_cross_entropy)),
    ),
}
WORKLOADS = {
    **SIMILARITY_LOSSES,
    "info_nce with negatives": Workload(
        sizes=[(256, 4096, 128), (256, 65_536, 128), (4096, 4096, 128)],
        gpu_sizes=[(256, 65_536, 128)],
        get_shapes=lambda n, m, d: [(n, d), (n, d), (m, d)],
        call=lambda module, queries, keys, queue, labels: module.info_nce(
            queries, keys.detach(), TEMPERATURE, queue.detach()
        ),
        count_flops=lambda n, m, d: 4 * n * m * d,
        peers=(("lightly", _build_lightly_moco),),
    ),
    "sigmoid_loss": _define_pair_loss(
        lambda n, d: [(n, d)] * 2,
        lambda module, a, b, labels: module.sigmoid_loss(a, b, 0.1, -10.0),
        peers=(("open_clip", _build_siglip),),
    )._replace(gpu_sizes=GPU_PAIR_SIZES[:2]),
    "cosine_cross_entropy with smoothing": _define_head(
        lambda module, x, w, labels: module.cosine_cross_entropy(x, w, labels, TEMPERATURE, 0.1),
        gpu_size_count=0,
    ),
    "cosine_cross_entropy with ArcFace": _define_head(
        lambda module, x, w, labels: module.cosine_cross_entropy(
            x, w, labels, 1 / ARCFACE_SCALE, angular_margin=ARCFACE_MARGIN
        ),
        peers=(("pytorch-metric-learning", _build_arcface),),
    ),
    "cosine_cross_entropy with soft labels": _define_head(
        lambda module, x, w, targets, labels: module.cosine_cross_entropy(
            x, w, targets.detach(), TEMPERATURE
        ),
        lambda n, k, d: [(n, d), (k, d), (n, k)],
        gpu_size_count=0,
    ),
    "prototype_distillation": _define_head(
        lambda module, x, w, teacher_x, teacher_w, labels: module.prototype_distillation(
            x, w, teacher_x.detach(), teacher_w.detach(), 0.1, 0.05
        ),
        lambda n, k, d: [(n, d), (k, d)] * 2,
        matmul_count=4,
        peers=(("lightly", _build_lightly_dino),),
    ),
    "sinkhorn": _define_head(
        lambda module, x, w, labels: module.sinkhorn(x.detach(), w.detach(), 0.05),
        matmul_count=1,
        peers=(("lightly", _build_lightly_sinkhorn),),
    ),
    "self_distillation": _define_head(
        lambda module, a, b, w, labels: module.self_distillation(a, b, w, 0.1, 0.05),
        lambda n, k, d: [(n // 2, d), (n // 2, d), (k, d)],
    ),
    "cosine_logits": _define_head(
        lambda module, x, w, labels: module.cosine_logits(x, w, TEMPERATURE)
    ),
    "cosine_topk": _define_head(
        lambda module, x, w, labels: module.cosine_topk(x.detach(), w.detach(), 5)[0],
        matmul_count=1,
    ),
    "feature_distillation": Workload(
        sizes=[(256, 768), (4096, 256), (65_536, 1024)],
        gpu_sizes=[(256, 768)],
        get_shapes=lambda n, d: [(n, d)] * 2,
        call=lambda module, a, b, labels: module.feature_distillation(a, b.detach()),
    ),
    "attention_pool": Workload(
        sizes=[(256, 197, 12, 768), (32, 1370, 6, 384)],
        gpu_sizes=[(256, 197, 12, 768)],
        get_shapes=lambda b, n, q, d: [(b, n, d), (b, q, d)],
        call=lambda module, tokens, queries, labels: module.attention_pool(tokens, queries),
        peers=(("scaled_dot_product_attention", _build_fused_attention),),
    ),
    "attention_rollout": Workload(
        sizes=[
            (8, 12, 197, 64),
            (1, 12, 197, 64),
            (4, 12, 257, 64),
            (1, 12, 577, 64),
            (1, 6, 1370, 64),
        ],
        gpu_sizes=[(128, 12, 197, 64)],
        get_shapes=lambda *shape: [shape] * 2 * ROLLOUT_LAYER_COUNT,
        call=_call_rollout,
    ),
}
