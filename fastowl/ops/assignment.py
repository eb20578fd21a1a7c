"""Balanced soft assignment of features to prototypes."""

import torch
import torch.distributed as dist
from torch import Tensor

from fastowl.ops import backend, fallback, reference, validation
from fastowl.ops.custom_ops import register_operator
from fastowl.ops.distributed import all_gather_rows
from fastowl.ops.validation import Temperature
from fastowl.utils.typing import Group
from fastowl.utils.validation import validate_integer
from fastowl_kernels import matmul


def sinkhorn(
    features: Tensor,
    prototypes: Tensor,
    temperature: Temperature = 0.05,
    iterations: int = 3,
    *,
    group: Group = None,
) -> Tensor:
    """Compute the Sinkhorn-Knopp assignments of SwAV and UNO, equal to lightly's `sinkhorn`.

    Each iteration normalizes the columns of exp(cosine / `temperature`), then its rows. So each row
    sums to 1, and each prototype's total approaches N / K.

    Args:
        features: Unnormalized features, (N, D).
        prototypes: Unnormalized prototypes, (K, D).
        temperature: A positive number or a one-element tensor: SwAV's epsilon.
        iterations: The number of iterations, at least 1.
        group: A process group whose batches are balanced as one, or `None`.

    Returns:
        The probabilities (N, K) of this process's rows, in float32 or wider and with no gradient.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If an input is empty, shapes or devices do not match, or `temperature` or
            `iterations` is not positive.
    """
    validation.validate_same_feature_dim("features", features, "prototypes", prototypes)
    iterations = validate_integer("iterations", iterations, minimum=1)
    dtype, device = backend.get_matmul_dtype(features, prototypes), features.device
    temperature = validation.validate_temperature("temperature", temperature, device, dtype)
    features = features.detach()
    if group is not None:
        ranks = torch.full((len(features),), dist.get_rank(group), device=device)
        features, ranks = all_gather_rows(group, features, ranks)
    arguments = features, prototypes.detach(), temperature.detach(), iterations
    if fallback.is_required():
        assignments = fallback.run_reference(reference.sinkhorn, *arguments)
    else:
        assignments = sinkhorn_forward(*arguments, dtype)
    return assignments if group is None else assignments[ranks == dist.get_rank(group)]


@register_operator(lambda a, b, temperature, *_: temperature.new_empty(a.shape[0], b.shape[0]))
def sinkhorn_forward(
    features: Tensor, prototypes: Tensor, temperature: Tensor, iterations: int, dtype: torch.dtype
) -> Tensor:
    kernels = backend.select_backend(features.device, dtype)
    features, _ = kernels.l2_normalize_forward(features, dtype)
    prototypes, _ = kernels.l2_normalize_forward(prototypes, dtype)
    return kernels.balance_assignments(matmul(features, prototypes.T), temperature, iterations)
