"""Reference implementations of the ops in PyTorch, for tests, benchmarks and `fallback`.

Each function has the arguments and results of the op with the same name, without validation. They
share no computation with the kernels, so that a defect cannot appear on both sides of a comparison.
"""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastowl.ops.validation import Reduction, Temperature
from fastowl_kernels.common import MIN_SQUARED_SINE


def l2_normalize(x: Tensor) -> Tensor:
    return F.normalize(x, dim=-1)


def cosine_logits(features: Tensor, prototypes: Tensor, temperature: Temperature) -> Tensor:
    return (l2_normalize(features) / temperature) @ l2_normalize(prototypes).T


def cosine_topk(features: Tensor, prototypes: Tensor, k: int) -> tuple[Tensor, Tensor]:
    cosines, indices = (l2_normalize(features) @ l2_normalize(prototypes).T).topk(k, dim=1)
    return cosines, indices


def cosine_cross_entropy(
    features: Tensor,
    prototypes: Tensor,
    labels: Tensor,
    temperature: Temperature,
    label_smoothing: float = 0.0,
    cosine_margin: float = 0.0,
    angular_margin: float = 0.0,
    reduction: Reduction = "mean",
) -> Tensor:
    logits = cosine_logits(features, prototypes, temperature)
    if labels.ndim == 2:
        probabilities = labels.to(torch.promote_types(labels.dtype, logits.dtype))
        return F.cross_entropy(
            logits, probabilities, reduction=reduction, label_smoothing=label_smoothing
        )
    if cosine_margin or angular_margin:
        indices = labels.clamp_min(0)[:, None]
        cosines = logits.gather(1, indices) * temperature
        cosines = _add_angular_margin(cosines, angular_margin) - cosine_margin
        logits = logits.scatter(1, indices, (cosines / temperature).to(logits.dtype))
    return F.cross_entropy(
        logits,
        labels.clamp_min(-1),
        ignore_index=-1,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )


def _add_angular_margin(cosines: Tensor, margin: float) -> Tensor:
    """Return cos(angle + `margin`), continued linearly where it would rise again."""
    sines = (1 - cosines.square()).clamp_min(MIN_SQUARED_SINE).sqrt()
    rotated = cosines * math.cos(margin) - sines * math.sin(margin)
    return torch.where(cosines < -math.cos(margin), cosines - margin * math.sin(margin), rotated)


def info_nce(
    view1: Tensor,
    view2: Tensor,
    temperature: Temperature,
    negatives: Tensor | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    if negatives is not None:
        queries = l2_normalize(view1) / temperature
        positives = (queries * l2_normalize(view2)).sum(1, keepdim=True)
        logits = torch.cat([positives, queries @ l2_normalize(negatives).T], dim=1)
        return reduce_losses(-logits.log_softmax(1)[:, 0], reduction)
    views = l2_normalize(torch.cat([view1, view2]))
    indices = torch.arange(views.shape[0], device=views.device)
    logits = ((views / temperature) @ views.T).masked_fill_(indices[:, None] == indices, -torch.inf)
    return F.cross_entropy(logits, indices.roll(view1.shape[0]), reduction=reduction)


def supcon(
    features: Tensor, labels: Tensor, temperature: Temperature, reduction: Reduction = "mean"
) -> Tensor:
    if features.ndim == 3:
        row_labels = labels.repeat_interleave(features.shape[1])
        loss = supcon(features.flatten(0, 1), row_labels, temperature, reduction)
        return loss.view(features.shape[:2]) if reduction == "none" else loss
    normalized, indices = (
        l2_normalize(features),
        torch.arange(features.shape[0], device=features.device),
    )
    candidate_mask = (indices[:, None] != indices) & (labels >= 0)
    positive_mask = candidate_mask & (labels[:, None] == labels)
    logits = (normalized / temperature) @ normalized.T
    logits = logits.masked_fill_(~candidate_mask, torch.finfo(logits.dtype).min / 2)
    positive_counts = positive_mask.sum(1)
    losses = -torch.where(positive_mask, logits.log_softmax(1), 0).sum(
        1
    ) / positive_counts.clamp_min(1)
    if reduction == "mean":
        return losses.sum() / (positive_counts > 0).sum().clamp_min(1)
    return reduce_losses(losses, reduction)


def alignment_loss(
    a: Tensor,
    b: Tensor,
    temperature: Temperature,
    symmetric: bool = True,
    reduction: Reduction = "mean",
) -> Tensor:
    logits = cosine_logits(a, b, temperature)
    indices = torch.arange(a.shape[0], device=a.device)
    a_to_b = F.cross_entropy(logits, indices, reduction=reduction)
    if not symmetric:
        return a_to_b
    return (a_to_b - reduce_losses(logits.log_softmax(0).diagonal(), reduction)) / 2


def sigmoid_loss(
    a: Tensor,
    b: Tensor,
    temperature: Temperature,
    bias: float | Tensor,
    reduction: Reduction = "mean",
) -> Tensor:
    logits = cosine_logits(a, b, temperature) + bias
    indices = torch.arange(a.shape[0], device=a.device)
    signed_logits = torch.where(indices[:, None] == indices, logits, -logits)
    return reduce_losses(-F.logsigmoid(signed_logits).sum(1), reduction)


def prototype_distillation(
    features: Tensor,
    prototypes: Tensor,
    teacher_features: Tensor,
    teacher_prototypes: Tensor,
    student_temperature: Temperature,
    teacher_temperature: Temperature,
    center: Tensor | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    teacher_logits = cosine_logits(teacher_features, teacher_prototypes, teacher_temperature)
    if center is not None:
        teacher_logits = teacher_logits - center / teacher_temperature
    logits = cosine_logits(features, prototypes, student_temperature)
    return F.cross_entropy(logits, teacher_logits.detach().softmax(1), reduction=reduction)


def sinkhorn(
    features: Tensor, prototypes: Tensor, temperature: Temperature, iterations: int = 3
) -> Tensor:
    logits = cosine_logits(features, prototypes, temperature).detach()
    for _ in range(iterations):
        logits = logits.log_softmax(0).log_softmax(1)
    return logits.exp()


def self_distillation(
    view1: Tensor,
    view2: Tensor,
    prototypes: Tensor,
    student_temperature: Temperature,
    teacher_temperature: Temperature,
    reduction: Reduction = "mean",
) -> tuple[Tensor, Tensor]:
    cosines = l2_normalize(torch.cat([view1, view2])) @ l2_normalize(prototypes).T
    targets = (cosines.detach() / teacher_temperature).softmax(1).roll(view1.shape[0], 0).detach()
    log_probabilities = (cosines / student_temperature).log_softmax(1)
    return reduce_losses(
        -(targets * log_probabilities).sum(1), reduction
    ), log_probabilities.exp().mean(0)


def feature_distillation(
    features: Tensor, old_features: Tensor, reduction: Reduction = "mean"
) -> Tensor:
    return reduce_losses(
        1 - (l2_normalize(features) * l2_normalize(old_features)).sum(1), reduction
    )


def attention_pool(tokens: Tensor, queries: Tensor) -> Tensor:
    return (queries @ tokens.mT).softmax(-1) @ tokens


def attention_rollout(
    queries: Sequence[Tensor], keys: Sequence[Tensor], residual: float = 0.0
) -> Tensor:
    rollout: Tensor | None = None
    for layer_queries, layer_keys in zip(queries, keys, strict=True):
        scale = layer_queries.shape[-1] ** -0.5
        attention = ((layer_queries * scale) @ layer_keys.mT).softmax(-1)
        if residual:
            attention = attention.lerp(torch.eye(layer_queries.shape[2]).to(attention), residual)
        rollout = attention if rollout is None else attention @ rollout
    assert rollout is not None
    return rollout[:, :, 0]


def reduce_losses(losses: Tensor, reduction: Reduction) -> Tensor:
    reducers: dict[str, Callable[[Tensor], Tensor]] = {
        "mean": torch.mean,
        "sum": torch.sum,
        "none": torch.clone,
    }
    return reducers[reduction](losses)
