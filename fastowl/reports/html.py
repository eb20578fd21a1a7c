"""A self-contained HTML page for reviewing a learner's predictions."""

import base64
import io
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from fastowl.backbones.backbone import Backbone
from fastowl.backbones.heat_map import render_heat_map
from fastowl.data.images import ImageSource, decode_image
from fastowl.data.labels import attach_labels
from fastowl.data.readers import Data
from fastowl.data.samples import ImageSet, Inputs
from fastowl.learners.base import Learner
from fastowl.learners.outputs import Prediction
from fastowl.reports import charts, galleries
from fastowl.training.precision import reset_torch_modes
from fastowl.utils.files import open_atomic
from fastowl.utils.threads import prefetch_map
from fastowl.utils.typing import Label, PathLike

_THUMBNAIL_SIZE = 144
_OVERLAY_SIZE = 224
_MAX_OVERLAYS = 12
_MAX_MAP_POINTS = 1500


class MapPoint(NamedTuple):
    """One input in the t-SNE plot, with coordinates in [0, 1]."""

    x: float
    y: float
    input_index: int


@reset_torch_modes
def report(
    learner: Learner[Any],
    data: Data,
    file: PathLike | None = None,
    *,
    labels: Iterable[Label] | None = None,
    vocabulary: Sequence[str] = (),
    clip: Backbone | PathLike = "clip-vit-b16",
) -> str:
    """Render an HTML page about the predictions of `learner` for `data`.

    The page has no scripts and makes no requests. It holds file paths, and thumbnails of some
    images without their metadata.

    Args:
        learner: A fitted learner.
        data: The inputs.
        file: If given, the page is written there, replacing any file atomically.
        labels: One true label per input, for the accuracy and the confusion matrix. Defaults to the
            labels in `data`, if any of them names a class.
        vocabulary: Names to suggest for the discovered classes.
        clip: The CLIP model that suggests them.

    Returns:
        The page.

    Raises:
        ValueError: If `learner` is not fitted, or an input or label is invalid.
        OSError: If `file` cannot be written.
    """
    state, inputs = learner.get_fitted_state("report"), learner.read_inputs(data)
    if labels is not None:
        inputs = attach_labels(inputs, labels)[0]
    stride, map_features = math.ceil(len(inputs) / _MAX_MAP_POINTS), list[Tensor]()
    features = _sample_features(learner.extract_features(state, inputs), stride, map_features)
    prediction = learner.build_prediction(state, inputs, features)

    registry = state.class_registry
    class_galleries = galleries.select_class_galleries(registry.classes, prediction)
    unknown_indices = galleries.select_unknown_indices(prediction)
    uncertain_indices = galleries.select_uncertain_indices(prediction)
    shown_indices = {*unknown_indices, *uncertain_indices}
    for gallery in class_galleries:
        shown_indices.update(gallery.typical_indices, gallery.atypical_indices)
    overlay_indices = [index for x in class_galleries for index in x.typical_indices[:1]]
    variables: dict[str, Any] = {
        "learner_name": type(learner).__name__,
        "class_count": len(registry),
        "prediction": prediction,
        "class_galleries": class_galleries,
        "unknown_indices": unknown_indices,
        "uncertain_indices": uncertain_indices,
        "suggested_names": (
            learner.suggest_names(inputs, vocabulary, clip=clip) if vocabulary else {}
        ),
        "thumbnails": _render_thumbnails(inputs, sorted(shown_indices)),
        "overlays": _render_overlays(learner, inputs, overlay_indices[:_MAX_OVERLAYS]),
        "points_by_class": _compute_map_points(prediction, torch.cat(map_features), stride),
        "confusion": None,
    }
    true_labels = inputs.labels
    if true_labels is not None and (labels is not None or set(true_labels) & set(learner.classes)):
        matching = learner.match_labels(true_labels, prediction.labels)
        variables |= {
            "accuracy": matching.compute_accuracy(set(true_labels)),
            "sessions": charts.compute_session_accuracies(registry, matching, true_labels),
            "confusion": charts.compute_confusion_matrix(matching, true_labels, prediction.labels),
        }
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fastowl.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    page = environment.get_template("report.html").render(variables)
    if file is not None:
        with open_atomic(file) as output:
            output.write(page.encode(errors="replace"))
    return page


def _sample_features(
    chunks: Iterable[Tensor], stride: int, samples: list[Tensor]
) -> Iterator[Tensor]:
    """Yield `chunks` unchanged, and append every `stride`-th row, normalized, to `samples`."""
    row_count = 0
    for chunk in chunks:
        samples.append(F.normalize(chunk[-row_count % stride :: stride], dim=1).cpu())
        row_count += len(chunk)
        yield chunk


def _render_thumbnails(inputs: Inputs, indices: list[int]) -> dict[int, str]:
    """Return a data URL for each of `indices`, or nothing for embeddings."""
    if not isinstance(inputs, ImageSet):
        return {}

    def render_thumbnail(source: ImageSource) -> str:
        image = decode_image(source, _THUMBNAIL_SIZE)
        return _encode_data_url(ImageOps.contain(image, (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE)))

    urls = prefetch_map(render_thumbnail, inputs.select(indices).sources)
    return dict(zip(indices, urls, strict=True))


def _render_overlays(learner: Learner[Any], inputs: Inputs, indices: list[int]) -> dict[int, str]:
    """Return the data URL of a patch-significance overlay for each of `indices`, for a ViT."""
    if not isinstance(inputs, ImageSet) or not indices or not learner.loaded_backbone.is_fused:
        return {}
    backbone, images = learner.loaded_backbone, inputs.select(indices)
    significance = backbone.attend(images, progress=False).significance

    def render_overlay(item: tuple[ImageSource, Tensor]) -> str:
        return _encode_data_url(render_heat_map(*item, backbone.transform, _OVERLAY_SIZE))

    urls = prefetch_map(render_overlay, zip(images.sources, significance, strict=True))
    return dict(zip(indices, urls, strict=True))


def _compute_map_points(
    prediction: Prediction, features: Tensor, stride: int
) -> dict[Label, list[MapPoint]]:
    """Return the points of `features`, those of every `stride`-th input, by predicted class."""
    points_by_class = defaultdict(list)
    coordinates = charts.compute_tsne(features.numpy())
    for row, (x, y) in enumerate([] if coordinates is None else coordinates.tolist()):
        points_by_class[prediction.labels[row * stride]].append(MapPoint(x, y, row * stride))
    return points_by_class


def _encode_data_url(image: Image.Image) -> str:
    buffer = io.BytesIO()
    # The round trip through an array drops the metadata.
    Image.fromarray(np.asarray(image)).save(buffer, "jpeg", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
