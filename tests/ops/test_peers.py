"""Agreement of the losses with the libraries that they replace."""

import pytest
import torch

from fastowl import nn, ops
from fastowl.ops.reference import l2_normalize
from tests.ops.cases import get_case, run_forward_backward


def create_ntxent_losses(temperature, labels):
    return pytest.importorskip("lightly.loss").NTXentLoss(temperature), nn.InfoNCE(temperature)


def create_supcon_losses(temperature, labels):
    baseline = pytest.importorskip("pytorch_metric_learning.losses").SupConLoss(temperature)
    return lambda x: baseline(x, labels), lambda x: nn.SupCon(temperature)(x, labels)


def create_clip_losses(temperature, labels):
    baseline = pytest.importorskip("open_clip.loss").ClipLoss()
    return (
        lambda a, b: baseline(l2_normalize(a), l2_normalize(b), 1 / temperature),
        lambda a, b: nn.AlignmentLoss()(a, b, 1 / temperature),
    )


def create_moco_losses(temperature, labels):
    def compute_baseline(queries, keys, negatives):
        loss = pytest.importorskip("lightly.loss").NTXentLoss(temperature, negatives.shape)
        # Its own memory bank would detach the negatives.
        loss.memory_bank.forward = lambda keys, update: (keys, l2_normalize(negatives).T)
        return loss(queries, keys)

    return compute_baseline, nn.InfoNCE(temperature)


def create_multi_view_losses(temperature, labels):
    baseline = pytest.importorskip("pytorch_metric_learning.losses").SupConLoss(temperature)
    return (
        lambda a, b: baseline(torch.cat([a, b]), labels.repeat(2)),
        lambda a, b: nn.SupCon(temperature)(torch.stack([a, b], dim=1), labels),
    )


def create_margin_losses(class_name, parameter_name):
    def create_losses(temperature, labels):
        loss_class = getattr(pytest.importorskip("pytorch_metric_learning.losses"), class_name)
        # At this margin, some angles pass pi.
        baseline = loss_class(21, 48, margin=1.4, scale=1 / temperature)
        loss = nn.CosineCrossEntropy(temperature, **{parameter_name: 1.4})
        return (
            lambda x, w: torch.func.functional_call(baseline, {"weight": w}, (x, labels)),
            lambda x, w: loss(x, w, labels),
        )

    return create_losses


def create_smoothing_losses(temperature, labels):
    baseline = torch.nn.CrossEntropyLoss(label_smoothing=0.1)
    return (
        lambda x, w: baseline(compute_cosines(x, w) / temperature, labels),
        lambda x, w: nn.CosineCrossEntropy(temperature, 0.1)(x, w, labels),
    )


def create_siglip_losses(temperature, labels):
    baseline = pytest.importorskip("open_clip.loss").SigLipLoss()
    return (
        lambda a, b: baseline(l2_normalize(a), l2_normalize(b), 1 / temperature, a[0, 0] - 5),
        lambda a, b: nn.SigmoidLoss()(a, b, 1 / temperature, a[0, 0] - 5),
    )


def create_dino_losses(temperature, labels):
    center = torch.linspace(-0.1, 0.1, 21, device=labels.device)
    baseline = pytest.importorskip("lightly.loss").DINOLoss(21, student_temp=temperature)
    baseline.center = center.view(1, 1, -1).clone()

    def compute_baseline(view1, view2, prototypes):
        students = [compute_cosines(x, prototypes) for x in (view1, view2)]
        teachers = [compute_cosines(x.sin(), prototypes.cos()).detach() for x in (view1, view2)]
        return baseline(teachers, students, teacher_temp=0.04)

    def compute_loss(view1, view2, prototypes):
        teacher = torch.cat([view2, view1]).sin(), prototypes.cos()
        loss = nn.PrototypeDistillation(temperature, 0.04)
        return loss(torch.cat([view1, view2]), prototypes, *teacher, center)

    return compute_baseline, compute_loss


def create_swav_losses(temperature, labels):
    baseline = pytest.importorskip("lightly.loss").SwaVLoss(temperature)

    def compute_loss(view1, view2, prototypes):
        targets = torch.cat([nn.Sinkhorn()(x, prototypes) for x in (view2, view1)])
        return ops.cosine_cross_entropy(torch.cat([view1, view2]), prototypes, targets, temperature)

    return (
        lambda a, b, w: baseline([compute_cosines(a, w), compute_cosines(b, w)], [])[0],
        compute_loss,
    )


def compute_cosines(features, prototypes):
    return l2_normalize(features) @ l2_normalize(prototypes).T


@pytest.mark.parametrize("temperature", [1.0, 0.07, 0.01])
@pytest.mark.parametrize(
    ("name", "create_losses"),
    [
        ("info_nce", create_ntxent_losses),
        ("supcon", create_supcon_losses),
        ("alignment", create_clip_losses),
        ("queue", create_moco_losses),
        ("info_nce", create_multi_view_losses),
        pytest.param("margins", create_margin_losses("CosFaceLoss", "cosine_margin"), id="CosFace"),
        pytest.param(
            "margins", create_margin_losses("ArcFaceLoss", "angular_margin"), id="ArcFace"
        ),
        ("margins", create_smoothing_losses),
        ("sigmoid", create_siglip_losses),
        ("self_distillation", create_dino_losses),
        ("self_distillation", create_swav_losses),
    ],
)
def test_values_and_gradients_match_baseline(backend, name, create_losses, temperature):
    tensors, labels = get_case(name).make_inputs(130, feature_dim=48, device=backend.device)
    expected_results, actual_results = (
        run_forward_backward(lambda x, t, loss=loss: loss(*x), tensors, 0)
        for loss in create_losses(temperature, labels)
    )
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert (actual - expected).abs().max() <= 2e-4 * min(1, expected.abs().max())


def test_moco_queue_matches_lightly_over_several_steps():
    baseline = pytest.importorskip("lightly.loss").NTXentLoss(0.07, memory_bank_size=(24, 5))
    loss = nn.MoCoLoss(5, queue_size=24)
    loss.queue.copy_(baseline.memory_bank.bank)
    for batch in torch.randn(5, 2, 8, 5, generator=torch.Generator().manual_seed(0)):
        expected, actual = (
            run_forward_backward(lambda x, t, module=module: module(*x), batch, 0)
            for module in (baseline, loss)
        )
        torch.testing.assert_close(actual, expected)
