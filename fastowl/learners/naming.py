"""Class name suggestions by zero-shot CLIP classification."""

__lazy_modules__ = ["scipy.optimize"]

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment

from fastowl import ops
from fastowl.backbones.backbone import Backbone
from fastowl.data.images import ImageSource
from fastowl.utils.typing import Label


def format_class_name(label: Label) -> str:
    """Return `label` as prompt text, with spaces for underscores."""
    return str(label).replace("_", " ")


def build_zero_shot_prompts(class_names: Sequence[Label]) -> list[str]:
    """Return CLIP's standard zero-shot prompt for each class."""
    return [f"a photo of a {format_class_name(name)}." for name in class_names]


def assign_class_names(
    images_by_class: Mapping[Label, Sequence[ImageSource]], names: Sequence[str], clip: Backbone
) -> dict[Label, str]:
    """Assign distinct `names` to classes, maximizing the total image-text cosine similarity.

    Raises:
        ValueError: If `clip` has no text encoder.
    """
    if clip.text_encoder is None:
        raise ValueError(f"clip must be a CLIP model, but {clip.name} has no text encoder")
    class_means = [
        F.normalize(clip.embed(images, progress=False)).mean(0)
        for images in images_by_class.values()
    ]
    text_features = clip.text_encoder.encode(build_zero_shot_prompts(names))
    cosines = ops.cosine_logits(torch.stack(class_means), text_features, 1.0)
    pairs = zip(*linear_sum_assignment(cosines.cpu().numpy(), maximize=True), strict=True)
    class_names = list(images_by_class)
    return {class_names[row]: names[column] for row, column in pairs}
