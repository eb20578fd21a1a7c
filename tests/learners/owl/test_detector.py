import pytest
import torch
import torch.nn.functional as F

from fastowl.learners.owl.detector import SubspaceDetector
from fastowl.stats.moments import ClassMoments
from tests.factories import make_embeddings


@pytest.mark.parametrize(("class_count", "feature_dim"), [(3, 64), (12, 32), (20, 16)])
def test_leave_one_out_scores_match_refitting(class_count, feature_dim):
    embeddings, labels = make_embeddings(range(class_count), 6, feature_dim=feature_dim)
    features, targets = F.normalize(torch.tensor(embeddings)), torch.tensor(labels)
    detector = SubspaceDetector(ClassMoments.from_samples(features, targets, class_count))
    whitened = detector.whiten_features(features)
    expected = []
    for row in range(len(features)):
        is_kept = torch.arange(len(features)) != row
        refitted = SubspaceDetector(
            ClassMoments.from_samples(features[is_kept], targets[is_kept], class_count)
        )
        expected.append(refitted.score_samples(refitted.whiten_features(features[row, None])))
    actual = detector.score_leave_one_out(whitened, whitened, targets).scores.amax(1)
    # The closed form keeps the shrinkage and the scale of the full model.
    error = (actual - torch.cat(expected)).abs().mean()
    assert error < 0.1 * (detector.score_samples(whitened) - torch.cat(expected)).abs().mean()
