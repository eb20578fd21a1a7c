"""An `OwlModel` to and from the tensors of a model file (docs/format.md)."""

import json
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fastowl.learners.checkpoint import decode_attributes, encode_attributes
from fastowl.learners.owl.folded import FoldedRecords, FoldedSummary
from fastowl.learners.owl.model import OwlModel
from fastowl.learners.owl.observations import Observations
from fastowl.learners.owl.refit import build_calibration
from fastowl.learners.owl.store import Origin, SampleStore
from fastowl.stats.calibration import Calibration
from fastowl.stats.moments import ClassMoments
from fastowl.stats.ood import OODDetector
from fastowl.utils.typing import StateDict

_STORE_KEYS = {
    "embeddings": "samples.embeddings",
    "hashes": "samples.hashes",
    "groups": "samples.groups",
    "targets": "samples.targets",
    "origins": "samples.origins",
    "sessions": "samples.sessions",
    "parents": "samples.parents",
    "parent_distances": "samples.parent_distances",
}
_STORED_MOMENT_KEYS = {
    "means": "stored.means",
    "counts": "stored.counts",
    "scatter": "stored.scatter",
    "degrees_of_freedom": "stored.degrees_of_freedom",
}
_FOLDED_MOMENT_KEYS = {
    name: key.replace("stored", "folded") for name, key in _STORED_MOMENT_KEYS.items()
}
_RECORD_KEYS = {
    "hashes": "records.hashes",
    "targets": "records.targets",
    "origins": "records.origins",
    "is_removable": "records.is_removable",
    "scores": "records.scores",
    "class_counts": "records.class_counts",
}
_CALIBRATION_KEYS = {"scores": "calibration.scores", "weights": "calibration.weights"}
_OTHER_KEYS = {
    "names": "samples.names",
    "duplicate_threshold": "samples.duplicate_threshold",
    "stored_factors": "stored.factors",
    "folded_factors": "folded.factors",
    "class_indices": "components.class_indices",
}
_FORMAT_1_MOMENT_KEYS = {
    "means": "memory.means",
    "counts": "memory.counts",
    "scatter": "memory.scatter",
    "degrees_of_freedom": "memory.freedom",
}
_FORMAT_1_OTHER_KEYS = {"factors": "memory.shapes"}
# A format 1 z-score maps to the current detector's score by these multiples of its class's relative
# standard deviation, measured on CLIP, DINOv2 and ResNet embeddings.
_FORMAT_1_SCORE_OFFSET = -0.25
_FORMAT_1_SCORE_STD = 0.6


def encode_model(model: OwlModel) -> StateDict:
    """Return the tensors of `model` by file key. Factors of empty components are left out."""
    folded = model.folded
    names = json.dumps(model.store.names.tolist()).encode()
    others = {
        "names": torch.frombuffer(bytearray(names), dtype=torch.uint8),
        "duplicate_threshold": model.observations.duplicate_threshold,
        "stored_factors": model.factors[model.stored_moments.counts > 0],
        "folded_factors": folded.factors[folded.moments.counts > 0],
        "class_indices": model.class_indices,
    }
    return {
        **encode_attributes(model.store, _STORE_KEYS),
        **encode_attributes(model.stored_moments, _STORED_MOMENT_KEYS),
        **encode_attributes(folded.moments, _FOLDED_MOMENT_KEYS),
        **encode_attributes(folded.records, _RECORD_KEYS),
        **encode_attributes(model.calibration, _CALIBRATION_KEYS),
        **{key: others[name] for name, key in _OTHER_KEYS.items()},
    }


def decode_model(tensors: StateDict, *, is_finetuned: bool) -> OwlModel:
    """Invert `encode_model`. With `is_finetuned`, features have a pretrained and a tuned half."""
    others = decode_attributes(tensors, _OTHER_KEYS)
    names = np.array(json.loads(others["names"].cpu().numpy().tobytes()), dtype=object)
    store = SampleStore(**decode_attributes(tensors, _STORE_KEYS), names=names)
    stored_moments = ClassMoments(**decode_attributes(tensors, _STORED_MOMENT_KEYS))
    folded_moments = ClassMoments(**decode_attributes(tensors, _FOLDED_MOMENT_KEYS))
    feature_dim = store.embeddings.shape[1]
    folded = FoldedSummary.create_empty(len(folded_moments), feature_dim, store.hashes.device)
    if folded_moments.counts.any():
        factors = _fill_factors(folded.factors, folded_moments, others["folded_factors"])
        folded = FoldedSummary(
            folded_moments, factors, FoldedRecords(**decode_attributes(tensors, _RECORD_KEYS))
        )
    return OwlModel(
        observations=Observations(store, others["duplicate_threshold"]),
        stored_moments=stored_moments,
        folded=folded,
        moments=stored_moments.add_moments(folded_moments),
        factors=_fill_factors(folded.factors, stored_moments, others["stored_factors"]),
        class_indices=others["class_indices"],
        calibration=Calibration(**decode_attributes(tensors, _CALIBRATION_KEYS)),
        detector_dim=feature_dim // 2 if is_finetuned else feature_dim,
    )


def is_format_1(tensors: StateDict) -> bool:
    """Return whether `tensors` come from an Owl file of format 1."""
    return _FORMAT_1_MOMENT_KEYS["means"] in tensors


def migrate_format_1(tensors: StateDict, detector: OODDetector) -> OwlModel:
    """Convert format 1 statistics and `detector` to a model whose samples are all folded."""
    moments = ClassMoments(**decode_attributes(tensors, _FORMAT_1_MOMENT_KEYS))
    factors = decode_attributes(tensors, _FORMAT_1_OTHER_KEYS)["factors"]
    targets = detector.calibration_targets
    deviations = _FORMAT_1_SCORE_OFFSET + _FORMAT_1_SCORE_STD * detector.calibration_scores
    records = FoldedRecords(
        hashes=torch.zeros_like(targets),
        targets=targets,
        origins=torch.full_like(targets, Origin.LABELED, dtype=torch.int8),
        is_removable=torch.zeros_like(targets, dtype=torch.bool),
        scores=1 + deviations * detector.projection_relative_stds[targets],
        class_counts=torch.full_like(targets, len(moments)),
    )
    empty = OwlModel.create_empty(factors.shape[2], len(detector.center), factors.device)
    class_indices = torch.arange(len(moments), device=factors.device)
    return replace(
        empty,
        stored_moments=empty.moments.pad_classes(len(moments)),
        folded=FoldedSummary(moments, factors, records),
        moments=moments,
        factors=factors,
        class_indices=class_indices,
        calibration=build_calibration(records.scores[:0], targets[:0], records, class_indices >= 0),
    )


def _fill_factors(defaults: Tensor, moments: ClassMoments, saved: Tensor) -> Tensor:
    """Put the `saved` factors of the non-empty components of `moments` into `defaults`."""
    return defaults.index_copy(0, moments.counts.nonzero()[:, 0], saved) if len(saved) else defaults
