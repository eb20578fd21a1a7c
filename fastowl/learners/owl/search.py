"""The search for new classes among whitened points: propose too many clusters, then prune them."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from fastowl.learners.owl.config import DiscoveryConfig
from fastowl.learners.owl.coverage import select_covering_rows
from fastowl.learners.owl.evidence import (
    PointEvidence,
    compute_class_logits,
    measure_clusters,
)
from fastowl.learners.owl.mixture import KnownClasses, Mixture
from fastowl_kernels import compute_fixed_distances, matmul, matmul_topk, run_lloyd, seed_centroids

# Proposals are chosen among this many neighborhoods, by how well they cover this many points.
_SEED_CANDIDATE_COUNT = 512
_SEED_POINT_COUNT = 2048
_SEED_NEIGHBORHOOD_SIZE = 5
# Keeps well-explained points in the samples above, with a lower probability.
_SAMPLING_OFFSET = 0.05
# One pruning step drops at most this fraction of the candidates, as each drop strengthens others.
_MAX_DROPPED_FRACTION = 1 / 3
_LLOYD_ITERATIONS = 10


@dataclass(frozen=True)
class ClusterSearch:
    """The inputs of one search.

    Attributes:
        points: (N, D) whitened observations.
        known: The K classes that the points may join.
        p_values: (N,) each point's p-value for belonging to a known class.
        sessions: (N,) the call that gave each point; the highest is the current batch.
        earlier_sizes: (H,) the sizes with which earlier calls found their classes.
        generator: A CPU generator.
        config: The constants.
    """

    points: Tensor
    known: KnownClasses
    p_values: Tensor
    sessions: Tensor
    earlier_sizes: Tensor
    generator: torch.Generator
    config: DiscoveryConfig

    def assign_points(self, class_count: int | None) -> Tensor:
        """Return each point's (N,) component: known below K, new from K, or -1 for neither.

        With `class_count`, at most N, there are exactly that many new components. The new
        components' indices may have gaps.
        """
        config, known_count = self.config, len(self.known.counts)
        mixture = Mixture(self.points, self.known, self.sessions == self.sessions.max(), config)
        if class_count or (class_count is None and len(self.points) >= config.min_cluster_size):
            self._find_clusters(mixture, class_count)
        mixture.run_em(config.final_em_iterations)
        assignments = mixture.compute_assignments()
        if class_count and len(assignments[assignments >= known_count].unique()) != class_count:
            assignments = self._force_clusters(assignments, class_count)
        new_neighbor_counts = (
            assignments[self._evidence.neighbors[:, : config.min_neighbors]] >= known_count
        ).sum(1)
        is_doubtful = (self.p_values < config.min_assignment_p_value) | (
            new_neighbor_counts > config.max_new_neighbors
        )
        return assignments.masked_fill((assignments < known_count) & is_doubtful, -1)

    def _find_clusters(self, mixture: Mixture, class_count: int | None) -> None:
        config, point_count = self.config, len(self.points)
        base_count = min(point_count // config.points_per_proposal, config.max_proposals)
        base_count = max(base_count, config.min_proposals, 2 * (class_count or 0))
        for _ in range(config.max_rounds):
            previous_count = mixture.candidate_count
            proposal_count = min(point_count, max(base_count, previous_count))
            self._propose_clusters(mixture, proposal_count)
            mixture.run_em(config.em_iterations)
            self._prune_clusters(mixture, class_count)
            min_gain = max(config.min_proposals, config.min_round_yield * proposal_count)
            if mixture.candidate_count - previous_count < min_gain:
                return

    def _propose_clusters(self, mixture: Mixture, count: int) -> None:
        """Add the `count` neighborhoods that best cover the points that are explained worst."""
        directions = self._directions
        covered = F.pad(mixture.cosines, (0, 1)).amax(1)
        if mixture.known_count and not mixture.candidate_count:
            # The mixture's means have absorbed the new classes' points, so they explain too much.
            covered = matmul_topk(directions, F.normalize(self.known.means), 1)[0][:, 0].clamp_min(
                0
            )
        quantiles = covered.argsort().argsort() / len(covered)
        draws = torch.rand(len(covered), generator=self.generator).to(covered.device)
        order = (draws * (_SAMPLING_OFFSET + quantiles)).argsort()
        members = self._nearest[
            order[: max(_SEED_CANDIDATE_COUNT, 2 * count)], :_SEED_NEIGHBORHOOD_SIZE
        ]
        sample = order[: max(_SEED_POINT_COUNT, 8 * count)]
        cosines = _compute_held_out_cosines(directions, members, sample)
        selected_indices = select_covering_rows(
            cosines, covered[sample], torch.ones_like(covered[sample]), count
        )
        best, assignments = _compute_held_out_cosines(
            directions, members[selected_indices], slice(None)
        ).max(0)
        mixture.add_candidates(assignments.masked_fill(best <= covered, -1), count)

    def _prune_clusters(self, mixture: Mixture, class_count: int | None) -> None:
        """Drop the least probable clusters, until all are classes or `class_count` remain."""
        while (excess_count := mixture.candidate_count - (class_count or 0)) > 0:
            evidence = measure_clusters(mixture, self._evidence, self.earlier_sizes)
            logits = compute_class_logits(evidence, len(self.earlier_sizes), self.config)
            is_tiny = mixture.sizes[mixture.known_count :] < self.config.min_cluster_size
            logits.masked_fill_(is_tiny, -torch.inf)
            is_weak = logits.argsort().argsort() < excess_count if class_count else logits < 0
            # The parts of a class are all weak. The largest waits until it has absorbed the others.
            is_claim = is_weak & (evidence.rivals >= 0)
            claim_counts = torch.zeros_like(logits).index_add_(
                0, evidence.rivals.clamp_min(0), is_claim.float()
            )
            is_weak &= claim_counts == 0
            ranks = logits.masked_fill(~is_weak, torch.inf).argsort().argsort()
            is_dropped = is_weak & (
                is_tiny | (ranks < max(1, int(_MAX_DROPPED_FRACTION * excess_count)))
            )
            previous_count = mixture.candidate_count
            mixture.drop_candidates(is_dropped)
            if mixture.candidate_count == previous_count:
                return
            mixture.run_em(1)

    def _force_clusters(self, assignments: Tensor, class_count: int) -> Tensor:
        """Fall back on k-means, which leaves no cluster empty, for points without structure."""
        known_count = len(self.known.counts)
        limits = compute_fixed_distances(self._directions, F.normalize(self.known.means))
        centroids = seed_centroids(self._directions, class_count, limits, self.generator)
        clusters = run_lloyd(
            self._directions, centroids, limits, True, _LLOYD_ITERATIONS
        ).assignments
        return torch.where(
            clusters >= 0,
            clusters + known_count,
            assignments.masked_fill(assignments >= known_count, -1),
        )

    @cached_property
    def _directions(self) -> Tensor:
        return F.normalize(self.points)

    @cached_property
    def _nearest(self) -> Tensor:
        """(N, 1 + k) each point itself, and its nearest neighbors."""
        count = min(len(self.points), 1 + self.config.max_neighbors)
        return matmul_topk(self._directions, self._directions, count)[1]

    @cached_property
    def _evidence(self) -> PointEvidence:
        neighbors = self._nearest[:, 1:] if len(self.points) > 1 else self._nearest
        return PointEvidence(neighbors.contiguous(), self.p_values)


def _compute_held_out_cosines(
    directions: Tensor, members: Tensor, points: Tensor | slice
) -> Tensor:
    """Return (C, P) cosines of `points` to the sums of (C, k) `members`, less the point itself."""
    sums = F.embedding_bag(members, directions, mode="sum")
    products = matmul(sums, directions[points].T)
    is_member = products.new_zeros(len(members), len(directions)).scatter_(1, members, 1.0)[
        :, points
    ]
    squared_norms = sums.square().sum(1, keepdim=True) - is_member * (2 * products - 1)
    return (products - is_member) * squared_norms.clamp_min(1e-6).rsqrt()
