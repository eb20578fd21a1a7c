"""Host-to-device copies, and concatenation of lazy batches."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fastowl.utils.progress import show_progress_bar


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`, without blocking the host if that is a CUDA device."""
    if tensor.is_cpu and device.type == "cuda":
        # PyTorch keeps the pinned buffer alive until the copy has completed.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def concatenate_batches(
    batches: Iterable[Tensor], row_count: int, title: str = "", progress: bool | None = False
) -> Tensor:
    """Evaluate lazy `batches` without gradients, and concatenate them along dimension 0.

    The result is preallocated, as a list of batches would fragment the heap.

    Args:
        batches: Tensors that differ only in their first dimension.
        row_count: The total number of rows in `batches`.
        title: The label of the progress bar.
        progress: Whether to show a progress bar. With None, only a terminal gets one.

    Returns:
        (row_count, ...), or an empty tensor if there are no batches.
    """
    result, offset = torch.empty(0), 0
    with torch.no_grad(), show_progress_bar(title, row_count, progress) as advance_progress:
        for batch in batches:
            if offset == 0:
                result = batch.new_empty(row_count, *batch.shape[1:])
            result[offset : offset + len(batch)] = batch
            offset += len(batch)
            advance_progress(len(batch))
    return result
