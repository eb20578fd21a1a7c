import torch

from fastowl.stats.ood import OODDetector


def test_threshold_flags_outliers_at_the_target_false_positive_rate():
    generator = torch.Generator().manual_seed(0)
    centers, targets = torch.randn(40, 64, generator=generator), torch.arange(600) % 40
    train_features, test_features = centers[targets] + torch.randn(2, 600, 64, generator=generator)
    detector = OODDetector.fit(None, train_features, targets, 40)
    threshold = detector.compute_threshold(0.05)
    assert 0.02 < (detector.score_samples(test_features) < threshold).float().mean() < 0.08
    outlier_scores = detector.score_samples(torch.randn(100, 64, generator=generator))
    assert (outlier_scores < threshold).float().mean() > 0.9
