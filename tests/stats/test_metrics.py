from hypothesis import given
from hypothesis import strategies as st

from fastowl.stats.metrics import HungarianMatching


def test_fixed_labels_match_only_by_name():
    true_labels, predicted_labels = ["a", "b", "c", "c"], ["b", "a", "new-1", "a"]
    matching = HungarianMatching(true_labels, predicted_labels, fixed_labels={"a", "b"})
    assert matching.compute_scores([]).all == 25


def test_known_and_novel_accuracy_share_one_matching():
    # With a matching of its own, the novel class would take the known class's cluster.
    matching = HungarianMatching(["a", "a", "a", "b"], [0, 0, 0, 0])
    assert matching.compute_scores({"b"}) == (75, 100, 0)


@given(
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 5)), min_size=1), st.permutations(range(6))
)
def test_accuracy_is_invariant_to_cluster_names(pairs, permutation):
    true_labels, predicted_labels = zip(*pairs, strict=True)
    renamed_labels = [f"new-{permutation[label]}" for label in predicted_labels]
    accuracy = HungarianMatching(true_labels, predicted_labels).compute_scores([]).all
    assert accuracy == HungarianMatching(true_labels, renamed_labels).compute_scores([]).all
    assert accuracy >= 100 * sum(a == b for a, b in pairs) / len(pairs)
