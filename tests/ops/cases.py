"""Every differentiable op behind one calling convention, and the accuracy criterion."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

from fastowl import ops
from fastowl.ops import reference

# An op's error against float64 may be this many times that of PyTorch in the same dtype.
MAX_ERROR_RATIO = 4

TWO_VIEWS = ("features", "features")
HEAD = ("features", "prototypes")
POOLING = ("tokens", "queries")


class Case(NamedTuple):
    """An op under test.

    `input_types` names the role of each tensor input. `call(module, tensors, labels, temperature,
    **options)` runs the op from `module`, which is `ops` or `reference`.
    """

    name: str
    input_types: tuple[str, ...]
    call: Callable
    is_loss: bool = True
    has_temperature: bool = True
    has_labels: bool = False

    def make_inputs(
        self,
        row_count=37,
        class_count=21,
        feature_dim=24,
        *,
        dtype=torch.float32,
        device="cpu",
        seed=0,
    ):
        generator = torch.Generator().manual_seed(seed)
        shapes = {
            "features": (row_count, feature_dim),
            "prototypes": (class_count, feature_dim),
            "tokens": (3, row_count, feature_dim),
            "queries": (3, min(class_count, 19), feature_dim),
        }
        tensors = [torch.randn(shapes[name], generator=generator) for name in self.input_types]
        if self.input_types == POOLING:
            tensors[1] /= feature_dim**0.5
        if self.input_types == ("features",):  # Most rows then have a positive.
            class_count = min(class_count, max(1, row_count // 3))
        labels = torch.randint(class_count, (row_count,), generator=generator)
        return [tensor.to(device, dtype) for tensor in tensors], labels.to(device)


def define_case(name, op_name, input_types, *, extra_arguments=lambda temperature: (), **traits):
    """Return a case that calls `op_name(*tensors, labels, temperature, *extra_arguments)`."""

    def call_op(module, tensors, labels, temperature, **options):
        arguments = [*tensors]
        if case.has_labels:
            arguments.append(labels)
        if case.has_temperature:
            arguments += [temperature, *extra_arguments(temperature)]
        return getattr(module, op_name)(*arguments, **options)

    case = Case(name, input_types, call_op, **traits)
    return case


def create_table(indices, width):
    """Return a row of `width` values in [-1, 1] that depends on each index alone."""
    return ((indices[:, None] + 2.5) * torch.arange(1, width + 1, device=indices.device)).sin()


def call_with_queue(module, tensors, labels, temperature, **options):
    return module.info_nce(*tensors[:2], temperature, tensors[2], **options)


def call_with_soft_labels(module, tensors, labels, temperature, **options):
    # The rows do not sum to 1, which `F.cross_entropy` also permits.
    class_count = tensors[1].shape[0]
    probabilities = (1 + create_table(labels, class_count)) / class_count
    return module.cosine_cross_entropy(*tensors, probabilities, temperature, 0.1, **options)


def call_with_teacher(module, tensors, labels, temperature, **options):
    prototypes = tensors[1]
    table = create_table(torch.arange(prototypes.shape[0], device=labels.device), 8)
    teacher = [x.to(prototypes.dtype) for x in (create_table(labels, 7), table[:, 1:])]
    center = (table[:, 0] / 8).to(prototypes.dtype)
    return module.prototype_distillation(
        *tensors, *teacher, temperature, 0.125, center=center, **options
    )


CASES = [
    define_case("info_nce", "info_nce", TWO_VIEWS),
    define_case("supcon", "supcon", ("features",), has_labels=True),
    define_case("alignment", "alignment_loss", TWO_VIEWS),
    define_case("one_way", "alignment_loss", TWO_VIEWS, extra_arguments=lambda _: (False,)),
    define_case("cross_entropy", "cosine_cross_entropy", HEAD, has_labels=True),
    Case("queue", (*TWO_VIEWS, "prototypes"), call_with_queue),
    define_case(
        "margins",
        "cosine_cross_entropy",
        HEAD,
        extra_arguments=lambda _: (0.1, 0.2, 0.4),
        has_labels=True,
    ),
    Case("soft_labels", HEAD, call_with_soft_labels),
    Case("teacher", HEAD, call_with_teacher),
    # A tensor temperature makes the bias a tensor that requires grad.
    define_case("sigmoid", "sigmoid_loss", TWO_VIEWS, extra_arguments=lambda t: (9 * t - 4,)),
    define_case(
        "self_distillation",
        "self_distillation",
        (*TWO_VIEWS, "prototypes"),
        extra_arguments=lambda temperature: (temperature / 2,),
    ),
    define_case("feature_distillation", "feature_distillation", TWO_VIEWS, has_temperature=False),
    define_case("logits", "cosine_logits", HEAD, is_loss=False),
    define_case("pool", "attention_pool", POOLING, is_loss=False, has_temperature=False),
]
CONTRASTIVE_CASES = ("info_nce", "supcon", "alignment", "one_way", "cross_entropy")
ROW_LOSS_CASES = ("queue", "margins", "soft_labels", "teacher", "sigmoid")


def parametrize_cases(predicate=lambda case: True):
    selected_cases = [case for case in CASES if predicate(case)]
    return pytest.mark.parametrize("case", selected_cases, ids=lambda case: case.name)


def get_case(name):
    return next(case for case in CASES if case.name == name)


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


def compute_weighted_sum(outputs):
    """Reduce `outputs` to a scalar, with weights that differ between neighboring entries."""
    total = 0
    for output in outputs:
        weights = torch.arange(output.numel(), device=output.device) * 7 % 5 / 2 + 0.5
        total = total + (output.double() * weights.view(output.shape)).sum()
    return total


def add_gradient_outputs(case):
    """Return `case` with further outputs: its squared input gradients, as in a penalty."""

    def call_with_gradients(module, tensors, labels, temperature, **options):
        outputs = as_tuple(case.call(module, tensors, labels, temperature, **options))
        # Squaring makes the gradients of the outputs depend on the inputs too.
        total = compute_weighted_sum([output.square() for output in outputs])
        gradients = torch.autograd.grad(total, tensors, create_graph=True)
        return (*outputs, *(gradient.square() for gradient in gradients))

    return case._replace(call=call_with_gradients)


def run_forward_backward(function, tensors, temperature, autocast=None):
    """Return the outputs, then the gradients of `tensors` and of a tensor `temperature`."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    parameters = []
    if isinstance(temperature, torch.Tensor):
        temperature = temperature.detach().requires_grad_()
        parameters = [temperature]
    with torch.autocast(tensors[0].device.type, autocast, enabled=autocast is not None):
        outputs = as_tuple(function(leaves, temperature))
    return [*outputs, *torch.autograd.grad(compute_weighted_sum(outputs), leaves + parameters)]


def assert_matches_reference(
    case, tensors, labels, temperature=0.1, *, autocast=None, function=None, **options
):
    """Bound the error of outputs and gradients by `MAX_ERROR_RATIO` times that of PyTorch."""

    def bind_module(module):
        return lambda x, t: case.call(module, x, labels, t, **options)

    is_learned = isinstance(temperature, torch.Tensor)
    float64_reference = run_forward_backward(
        bind_module(reference),
        [tensor.double() for tensor in tensors],
        temperature.double() if is_learned else temperature,
    )
    same_dtype_reference = run_forward_backward(
        bind_module(reference), tensors, temperature, autocast
    )
    results = run_forward_backward(function or bind_module(ops), tensors, temperature, autocast)
    epsilon = torch.finfo(autocast or tensors[0].dtype).eps
    logit_scale = max(1, 1 / float(temperature)) if case.has_temperature else 1
    logit_error = max(torch.finfo(torch.float32).eps * (epsilon > 1e-10), 2.3e-16) * logit_scale
    output_count = len(results) - len(tensors) - is_learned
    comparisons = zip(results, same_dtype_reference, float64_reference, strict=True)
    for index, (actual, baseline, expected) in enumerate(comparisons):
        assert actual.shape == expected.shape
        assert actual.isfinite().all(), f"result {index} is not finite"
        error, baseline_error = (
            float((result.double() - expected).norm().detach()) for result in (actual, baseline)
        )
        # PyTorch's error can be 0 by chance, so it counts as at least one rounding error: of the
        # result, or of a float32 logit, which remains when the result cancels to 0.
        size_factor = expected.numel() ** 0.5 if index < output_count else 1
        min_error = epsilon * float(expected.norm().detach()) + logit_error * size_factor
        bound = MAX_ERROR_RATIO * max(baseline_error if baseline.isfinite().all() else 0, min_error)
        assert error <= bound, f"result {index}: error {error:.3g}, PyTorch's {baseline_error:.3g}"
    return results
