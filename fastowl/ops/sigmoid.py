"""SigLIP's pairwise sigmoid loss."""

from torch import Tensor

from fastowl.ops import backend, reference, validation
from fastowl.ops.distributed import all_gather_rows
from fastowl.ops.fused_loss import compute_fused_loss
from fastowl.ops.row_losses import sigmoid_loss_forward
from fastowl.ops.validation import Reduction, Temperature
from fastowl.utils.typing import Group


def sigmoid_loss(
    a: Tensor,
    b: Tensor,
    temperature: Temperature = 0.1,
    bias: float | Tensor = -10.0,
    *,
    reduction: Reduction = "mean",
    group: Group = None,
) -> Tensor:
    """Compute SigLIP's loss, equal to open_clip's `SigLipLoss` at `logit_scale = 1 / temperature`.

    Each pair of rows is a binary classification with the logit cosine / `temperature` + `bias`.
    The loss of a row of `a` is the sum over its B pairs.

    Args:
        a: Unnormalized features, (B, D).
        b: Unnormalized features, (B, D). Row i is the positive of row i of `a`.
        temperature: A positive number, or a one-element tensor that may require grad.
        bias: A finite number, or a one-element tensor that may require grad.
        reduction: `"mean"`, `"sum"` or `"none"`.
        group: A process group whose batches are treated as one, or `None`.

    Returns:
        A scalar in float32 or wider. Unreduced, (B,).

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If `a` and `b` are empty or differ in shape or device, `temperature` is not
            positive, `bias` is not a finite scalar, or `reduction` is unknown.
    """
    validation.validate_paired_batches("a", a, "b", b)
    validation.validate_reduction(reduction)
    dtype = backend.get_matmul_dtype(a, b)
    temperature = validation.validate_temperature("temperature", temperature, a.device, dtype)
    bias = validation.validate_scalar("bias", bias, a.device, dtype)
    tensors = *all_gather_rows(group, a, b), temperature, bias
    return compute_fused_loss(
        sigmoid_loss_forward, reference.sigmoid_loss, tensors, (), dtype, reduction
    )
