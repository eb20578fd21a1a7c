"""The contrastive losses as modules."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fastowl import ops
from fastowl.nn.base import Loss, TemperatureLoss
from fastowl.ops.distributed import all_gather_rows
from fastowl.ops.validation import Reduction, Temperature
from fastowl.utils.typing import Group
from fastowl.utils.validation import validate_integer


class InfoNCE(TemperatureLoss):
    """`ops.info_nce` as a module, a replacement for lightly's `NTXentLoss`.

    Args:
        temperature: A positive number, or an `nn.Parameter` that trains with the module.
            The default is 0.5.
        reduction: `"mean"`, `"sum"` or `"none"`.
        group: A process group whose batches are treated as one, or `None`.
    """

    _default_temperature = 0.5

    def forward(self, view1: Tensor, view2: Tensor, negatives: Tensor | None = None) -> Tensor:
        """Compute the loss.

        Args:
            view1: Unnormalized features of the first view, (B, D).
            view2: Unnormalized features of the second view, (B, D).
            negatives: Unnormalized features that replace the batch's negatives, (M, D).

        Returns:
            A scalar, or if unreduced (2 B,), and (B,) with `negatives`.

        Raises:
            TypeError: If an argument has the wrong type or dtype.
            ValueError: If a shape, device or setting is invalid; see `ops.info_nce`.
        """
        return ops.info_nce(view1, view2, self.temperature, negatives, **self._options)


class MoCoLoss(Loss):
    """`ops.info_nce` against a queue of earlier keys: lightly's `NTXentLoss` with a memory bank.

    Args:
        feature_dim: The feature dimension.
        queue_size: The number of negatives.
        temperature: A positive number, or an `nn.Parameter` that trains with the module.
        reduction: `"mean"`, `"sum"` or `"none"`.
        group: A process group whose batches are treated as one, or `None`.

    Attributes:
        queue: The buffer (queue_size, feature_dim), which starts as random unit vectors. It is part
            of the state dict. With a `group`, it must start the same in every process: wrap the
            module in DDP, or construct it under one seed.
    """

    queue: Tensor
    queue_index: Tensor

    def __init__(
        self,
        feature_dim: int,
        queue_size: int = 65_536,
        temperature: Temperature = 0.07,
        *,
        reduction: Reduction = "mean",
        group: Group = None,
    ) -> None:
        super().__init__(reduction=reduction, group=group)
        shape = (
            validate_integer("queue_size", queue_size, minimum=1),
            validate_integer("feature_dim", feature_dim, minimum=1),
        )
        self.temperature = temperature
        self.register_buffer("queue", F.normalize(torch.randn(shape), dim=1))
        self.register_buffer("queue_index", torch.zeros((), dtype=torch.int64))

    def forward(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Compute the loss. In training mode, `keys` then replace the oldest rows of the queue.

        A key that is not finite, as after a float16 overflow, is not enqueued.

        Args:
            queries: Unnormalized anchors, (B, feature_dim).
            keys: Their unnormalized positives, (B, feature_dim).

        Returns:
            A scalar, or (B,) if unreduced.

        Raises:
            TypeError: If an argument has the wrong type or dtype.
            ValueError: If a shape, device or setting is invalid; see `ops.info_nce`.
        """
        # The backward pass may read the negatives after the queue has changed.
        negatives = self.queue.clone() if self.training else self.queue
        loss = ops.info_nce(queries, keys, self.temperature, negatives, **self._options)
        if self.training:
            self._enqueue_keys(*all_gather_rows(self.group, keys.detach()))
        return loss

    def _enqueue_keys(self, keys: Tensor) -> None:
        queue_size = self.queue.shape[0]
        keys = F.normalize(keys[-queue_size:].to(self.queue.dtype), dim=1)
        indices = (self.queue_index + torch.arange(keys.shape[0], device=keys.device)) % queue_size
        is_finite = keys.isfinite().all(1, keepdim=True)
        self.queue[indices] = torch.where(is_finite, keys, self.queue[indices])
        self.queue_index.copy_((indices[-1] + 1) % queue_size)


class SupCon(TemperatureLoss):
    """`ops.supcon` as a module, a replacement for pytorch-metric-learning's `SupConLoss`.

    Args:
        temperature: A positive number, or an `nn.Parameter` that trains with the module.
            The default is 0.1.
        reduction: `"mean"`, `"sum"` or `"none"`.
        group: A process group whose batches are treated as one, or `None`.
    """

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        """Compute the loss.

        Args:
            features: Unnormalized features, (N, D), or (N, V, D) for V views of each sample.
            labels: Integer class labels, (N,). Rows with a negative label are ignored.

        Returns:
            A scalar, or if unreduced (N,) or (N, V).

        Raises:
            TypeError: If an argument has the wrong type or dtype.
            ValueError: If a shape, device or setting is invalid; see `ops.supcon`.
        """
        return ops.supcon(features, labels, self.temperature, **self._options)


class AlignmentLoss(Loss):
    """`ops.alignment_loss` as a module, a replacement for open_clip's `ClipLoss`.

    Args:
        temperature: A positive number, or an `nn.Parameter` that trains with the module.
        symmetric: Whether to average the losses of both directions.
        reduction: `"mean"`, `"sum"` or `"none"`.
        group: A process group whose batches are treated as one, or `None`.
    """

    def __init__(
        self,
        temperature: Temperature = 0.07,
        symmetric: bool = True,
        *,
        reduction: Reduction = "mean",
        group: Group = None,
    ) -> None:
        super().__init__(reduction=reduction, group=group)
        self.temperature, self.symmetric = temperature, symmetric

    def forward(
        self,
        a: Tensor | None = None,
        b: Tensor | None = None,
        logit_scale: Temperature | None = None,
        logit_bias: float | Tensor | None = None,
        output_dict: bool = False,
        *,
        image_features: Tensor | None = None,
        text_features: Tensor | None = None,
    ) -> Tensor | dict[str, Tensor]:
        """Compute the loss. It accepts the arguments of `ClipLoss`, by position or by name.

        Args:
            a: Unnormalized anchors, (B, D).
            b: Unnormalized candidates, (B, D). Row i is the positive of row i of `a`.
            logit_scale: The inverse temperature. It overrides `temperature`.
            logit_bias: A scalar added to every logit. A softmax is invariant to it, so its
                gradient is 0.
            output_dict: Whether to return `{"contrastive_loss": loss}`.
            image_features: open_clip's name for `a`.
            text_features: open_clip's name for `b`.

        Returns:
            A scalar, or (B,) if unreduced; in a dictionary with `output_dict`.

        Raises:
            TypeError: If an input is missing or is passed under both names, or an argument has the
                wrong type or dtype.
            ValueError: If a shape, device or setting is invalid; see `ops.alignment_loss`.
        """
        a = _select_argument(a=a, image_features=image_features)
        b = _select_argument(b=b, text_features=text_features)
        temperature = self.temperature if logit_scale is None else 1 / logit_scale
        loss = ops.alignment_loss(a, b, temperature, self.symmetric, **self._options)
        if isinstance(logit_bias, Tensor):
            # DDP requires every parameter to receive a gradient.
            loss = loss + 0 * logit_bias.reshape(())
        return {"contrastive_loss": loss} if output_dict else loss


class SigmoidLoss(Loss):
    """`ops.sigmoid_loss` as a module, a replacement for open_clip's `SigLipLoss`.

    Args:
        temperature: A positive number, or an `nn.Parameter` that trains with the module.
        bias: A number added to every logit, or an `nn.Parameter` that trains with the module.
        reduction: `"mean"`, `"sum"` or `"none"`.
        group: A process group whose batches are treated as one, or `None`.
    """

    def __init__(
        self,
        temperature: Temperature = 0.1,
        bias: float | Tensor = -10.0,
        *,
        reduction: Reduction = "mean",
        group: Group = None,
    ) -> None:
        super().__init__(reduction=reduction, group=group)
        self.temperature, self.bias = temperature, bias

    def forward(
        self,
        image_features: Tensor,
        text_features: Tensor,
        logit_scale: Temperature | None = None,
        logit_bias: float | Tensor | None = None,
        output_dict: bool = False,
    ) -> Tensor | dict[str, Tensor]:
        """Compute the loss, with the arguments of `SigLipLoss`.

        Args:
            image_features: Unnormalized features, (B, D).
            text_features: Their unnormalized positives, (B, D).
            logit_scale: The inverse temperature. It overrides `temperature`.
            logit_bias: It overrides `bias`.
            output_dict: Whether to return `{"contrastive_loss": loss}`.

        Returns:
            A scalar, or (B,) if unreduced; in a dictionary with `output_dict`.

        Raises:
            TypeError: If an argument has the wrong type or dtype.
            ValueError: If a shape, device or setting is invalid; see `ops.sigmoid_loss`.
        """
        temperature = self.temperature if logit_scale is None else 1 / logit_scale
        bias = self.bias if logit_bias is None else logit_bias
        loss = ops.sigmoid_loss(image_features, text_features, temperature, bias, **self._options)
        return {"contrastive_loss": loss} if output_dict else loss


def _select_argument(**candidates: Tensor | None) -> Tensor:
    """Return the only value that is not None."""
    values = [value for value in candidates.values() if value is not None]
    if len(values) != 1:
        raise TypeError(f"pass exactly one of {' and '.join(candidates)}, got {len(values)}")
    return values[0]
