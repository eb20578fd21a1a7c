"""The constants of Owl's search for new classes."""

from dataclasses import dataclass, field
from typing import NamedTuple


class KnownClassTest(NamedTuple):
    """Log-odds weights for "this cluster is not part of its nearest known class"."""

    intercept: float = 6.0
    # The fraction of the members' nearest neighbors that lie outside the cluster, as a logarithm.
    log_conductance: float = -2.3
    # The members' mean p-value for belonging to a known class.
    p_value: float = -7.4
    log_size: float = 2.4
    # Among more points, more clusters arise by chance.
    log_point_count: float = -2.0
    # The cluster's share of the points that it and the known class have together.
    share: float = -4.7
    # Few samples of the known class may have missed one of its modes.
    inverse_rival_count: float = -11.0
    # The log-likelihood ratio of the known class's size in this batch, without and with the
    # cluster, under the spread of the known classes' sizes. It vanishes where those are uneven.
    size_anomaly: float = 0.8
    # As in a Chinese restaurant process, other new classes make one more likelier.
    log_other_classes: float = 1.5
    # How typical the cluster's size is of the classes that earlier calls found, if it is typical.
    size_likelihood: float = 1.5


class SiblingTest(NamedTuple):
    """Log-odds weights for "this cluster is not part of its nearest larger cluster"."""

    intercept: float = -0.6
    log_conductance: float = -2.0
    p_value: float = -3.2
    # The cosine between the two means, corrected for their sampling noise.
    correlation: float = -6.6
    # As above, for the two clusters' sizes under the spread of the sizes of all candidates and of
    # the classes that earlier calls found.
    size_anomaly: float = 1.0
    log_other_classes: float = 1.0


@dataclass(frozen=True)
class DiscoveryConfig:
    """Every quantity that these apply to is a rank, a count or a ratio measured on the user's data.

    The two tests are logistic regressions on simulated sessions; docs/owl.md has the method.
    """

    known_class_test: KnownClassTest = field(default_factory=KnownClassTest)
    sibling_test: SiblingTest = field(default_factory=SiblingTest)
    # The costs in log-odds per unit past these bounds act as vetoes. Means that correlate more
    # than this are one class,
    max_correlation: float = 0.93
    excess_correlation_weight: float = -100.0
    # and a cluster whose members' cosine to their mean is below this fraction of the usual one is a
    # collection of outliers.
    min_coherence: float = 0.65
    missing_coherence_weight: float = -60.0
    # Classes from earlier calls count toward `KnownClassTest.log_other_classes` up to this number.
    max_earlier_classes: int = 1
    # In responsibility, so a cluster needs 4 observations.
    min_cluster_size: float = 3.5
    # Conductance counts one neighbor per this many members of the cluster, within these bounds.
    members_per_neighbor: float = 2.5
    min_neighbors: int = 5
    max_neighbors: int = 10

    # Scales cosines, as fractions of the typical one, into logits.
    inverse_temperature: float = 40.0
    # A point whose cosines are all below this fraction of the typical one is an outlier.
    background_cosine: float = 0.35
    # So is one this many median absolute deviations below its component's usual cosine.
    max_deviations: float = 12.0
    # The exponent of the mixing proportions.
    prior_weight: float = 2.0
    # A known class's proportion is at least this fraction of the median one.
    known_size_floor: float = 1.0
    em_iterations: int = 4
    final_em_iterations: int = 5

    # A round proposes one cluster per this many points, within these bounds.
    points_per_proposal: int = 10
    min_proposals: int = 4
    max_proposals: int = 48
    # Another round follows if this fraction of the proposals, and `min_proposals`, became classes.
    min_round_yield: float = 0.25
    max_rounds: int = 8

    # A point joins a known class only with this p-value, and with at most this many of its
    # `min_neighbors` nearest neighbors in new classes.
    min_assignment_p_value: float = 0.02
    max_new_neighbors: int = 1
    # Without a store, a wrong assignment is final. A larger class loses more than it gains.
    max_folded_class_size: int = 200

    # The bounds on one search: samples of the batch, and earlier pending and assigned observations.
    max_searched_samples: int = 16_384
    max_revisited_observations: int = 2048
