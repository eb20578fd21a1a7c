"""Views, label smoothing, soft labels, margins, teachers and biases, beyond the shared contract."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fastowl import ops
from tests.ops.cases import assert_matches_reference, get_case, run_forward_backward


def bind_head_settings(*settings):
    def call_op(module, tensors, labels, temperature, **options):
        return module.cosine_cross_entropy(*tensors, labels, temperature, *settings, **options)

    return get_case("margins")._replace(call=call_op)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_supcon_views(backend, reduction):
    (rows,), labels = get_case("supcon").make_inputs(36, device=backend.device)
    views, labels = rows.view(3, 12, -1).transpose(0, 1), labels[:12] - 1
    loss, _ = assert_matches_reference(get_case("supcon"), [views], labels, reduction=reduction)
    expected = ops.supcon(rows, labels.repeat(3), reduction=reduction)
    assert_close(loss, expected.view(3, 12).T if reduction == "none" else expected)


@pytest.mark.parametrize("settings", [(0.3, 0, 0), (1, 0, 0), (0, 0.35, 0), (0, 0, 1.5)], ids=str)
def test_each_head_setting_alone(backend, settings):
    case = bind_head_settings(*settings)
    tensors, labels = case.make_inputs(device=backend.device)
    assert_matches_reference(case, tensors, labels, torch.tensor(0.1, device=backend.device))


def test_margin_keeps_a_loss_that_rounds_to_zero_without_it(backend):
    case = bind_head_settings(0, 0, 0.9)
    (prototypes, noise), _ = case.make_inputs(20, 20, 64, device=backend.device)
    tensors, labels = [prototypes + noise / 2, prototypes], torch.arange(20, device=backend.device)
    assert ops.cosine_cross_entropy(*tensors, labels, 1 / 64) < 1e-6
    assert assert_matches_reference(case, tensors, labels, 1 / 64)[0] > 0.1


@pytest.mark.parametrize("sign", [1, -1])
def test_angular_margin_is_finite_at_angles_of_zero_and_pi(backend, sign):
    prototypes = torch.eye(4, device=backend.device)
    labels = torch.arange(4, device=backend.device)
    assert_matches_reference(bind_head_settings(0, 0, 0.5), [sign * prototypes, prototypes], labels)


@pytest.mark.parametrize("label_smoothing", [0.0, 0.2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_one_hot_labels_equal_class_indices(backend, label_smoothing, dtype):
    case = bind_head_settings(label_smoothing)
    tensors, labels = case.make_inputs(device=backend.device)
    probabilities = F.one_hot(labels, 21).to(dtype).T.contiguous().T
    actual, expected = (
        run_forward_backward(lambda x, t, y=y: case.call(ops, x, y, t), tensors, 0.1)
        for y in (probabilities, labels)
    )
    assert_close(actual, expected)
    assert torch.equal(probabilities, F.one_hot(labels, 21).to(dtype))


def test_soft_labels_receive_their_gradient():
    (features, prototypes), _ = get_case("soft_labels").make_inputs()
    probabilities = torch.full((37, 21), 1 / 21, requires_grad=True)
    ops.cosine_cross_entropy(features, prototypes, probabilities, 0.1).backward()
    log_probabilities = ops.cosine_logits(features, prototypes, 0.1).log_softmax(1)
    assert_close(probabilities.grad, -log_probabilities / 37)


@pytest.mark.parametrize("teacher_temperature", [0.04, 0.001])
def test_teacher_gets_no_gradient_and_may_be_the_student(backend, teacher_temperature):
    def call_op(module, tensors, labels, temperature):
        return module.prototype_distillation(*tensors, *tensors, temperature, teacher_temperature)

    case = get_case("teacher")._replace(call=call_op)
    tensors, labels = case.make_inputs(device=backend.device)
    assert_matches_reference(case, tensors, labels)
    teacher = [x.clone().requires_grad_() for x in tensors]
    assert not ops.prototype_distillation(*tensors, *teacher).requires_grad


@pytest.mark.parametrize("bias", [-30.0, 0.0, 200.0])
def test_only_bias_requires_grad(backend, bias):
    def call_op(module, tensors, labels, bias):
        return module.sigmoid_loss(*tensors, 0.1, bias)

    tensors, labels = get_case("sigmoid").make_inputs(device=backend.device)
    bias = torch.tensor([bias], device=backend.device)
    case = get_case("sigmoid")._replace(call=call_op, has_temperature=False)
    expected = assert_matches_reference(case, tensors, labels, bias)[-1]
    ops.sigmoid_loss(*tensors, 0.1, bias.requires_grad_()).backward()
    assert_close(bias.grad / 2, expected)


X, W, LABELS = torch.ones(4, 3), torch.ones(5, 3), torch.arange(4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.cosine_cross_entropy(X, W, LABELS, 0.1, 1.5), "label_smoothing must be in"),
        (lambda: ops.cosine_cross_entropy(X, W, LABELS, cosine_margin=-1), "cosine_margin must"),
        (lambda: ops.cosine_cross_entropy(X, W, LABELS, angular_margin=28.6), "angular_margin"),
        (lambda: ops.cosine_cross_entropy(X, W, LABELS + 2, 0.1, 0.1), "below the number"),
        (lambda: ops.cosine_cross_entropy(X, W, torch.ones(4, 4)), r"\(4, 5\) as probabilities"),
        (lambda: ops.cosine_cross_entropy(X, W, X @ W.T, cosine_margin=0.1), "class indices"),
        (lambda: ops.info_nce(X, X, negatives=W.T), "negatives must have the feature dimension"),
        (lambda: ops.info_nce(X, X, negatives=W[:0]), "negatives must not be empty"),
        (lambda: ops.prototype_distillation(X, W, X[1:], W), "teacher_features must have the len"),
        (lambda: ops.prototype_distillation(X, W, X, W[1:]), "teacher_prototypes must have the l"),
        (lambda: ops.prototype_distillation(X, W, X, W, center=X[0]), "center must have the len"),
        (lambda: ops.prototype_distillation(X, W, X, W, 0.1, 0), "teacher_temperature must be"),
        (lambda: ops.sigmoid_loss(X, X, bias=X[0]), "bias must have one element"),
        (lambda: ops.sigmoid_loss(X, X, bias=math.nan), "bias must be finite"),
    ],
)
def test_invalid_options_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()
