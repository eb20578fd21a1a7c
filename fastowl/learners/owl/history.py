"""What earlier `discover` calls found, as a prior for the sizes of new classes."""

import math

import torch
from torch import Tensor

from fastowl.learners.owl.model import OwlModel
from fastowl.learners.owl.store import Origin

# A size is compared with the earlier ones by a Gaussian kernel on its logarithm.
_BANDWIDTH = 0.35
# The density is relative to a uniform one over this range of logarithms,
_UNIFORM_RANGE = 3.0
# and is mixed with that one as if it had this many samples.
_UNIFORM_PSEUDO_COUNT = 1.5


def count_discovered_samples(model: OwlModel) -> Tensor:
    """Return the (H,) sizes with which the discovered classes were found.

    They are read from the samples, so a class that was removed, ignored or labeled leaves no trace.
    """
    observations, records = model.observations, model.folded.records
    targets = torch.cat([observations.targets, records.targets])
    origins = torch.cat([observations.origins, records.origins])
    sizes = torch.bincount(targets[origins == Origin.DISCOVERED], minlength=model.component_count)
    sizes = sizes[model.class_components]
    return sizes[sizes > 0].float()


def compute_size_likelihood(sizes: Tensor, earlier_sizes: Tensor) -> Tensor:
    """Return the (C,) log-likelihood ratios of `sizes` under (H,) `earlier_sizes`, against none.

    They are 0 without earlier sizes, and near 0 if those are uneven.
    """
    offsets = (sizes.log1p()[:, None] - earlier_sizes.log1p()) / _BANDWIDTH
    peak = _UNIFORM_RANGE / (_BANDWIDTH * math.sqrt(2 * math.pi))
    totals = peak * (-0.5 * offsets.square()).exp().sum(1)
    return ((totals + _UNIFORM_PSEUDO_COUNT) / (len(earlier_sizes) + _UNIFORM_PSEUDO_COUNT)).log()
