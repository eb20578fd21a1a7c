"""A SimGCD-style step on digits: five classes are half labeled, and five have no labels."""

import torch
import torch.nn.functional as F
from lightly.loss import NTXentLoss
from pytorch_metric_learning.losses import SupConLoss
from sklearn.datasets import load_digits

from fastowl import ops


def compute_fused_losses(features, projected, prototypes, labels):
    """Unlabeled rows have the label -1, so nothing needs masking."""
    distillation, mean_prediction = ops.self_distillation(*features.chunk(2), prototypes, 0.1, 0.05)
    unsupervised = distillation + ops.info_nce(*projected.chunk(2), 1.0)
    supervised = ops.cosine_cross_entropy(features, prototypes, labels, 0.1)
    return unsupervised, supervised + ops.supcon(projected, labels, 0.07), mean_prediction


def compute_reference_losses(features, projected, prototypes, labels):
    cosines, is_labeled = F.normalize(features) @ F.normalize(prototypes).T, labels >= 0
    targets = (cosines.detach() / 0.05).softmax(1).roll(len(cosines) // 2, 0)
    unsupervised = F.cross_entropy(cosines / 0.1, targets) + NTXentLoss(1.0)(*projected.chunk(2))
    supervised = F.cross_entropy(cosines[is_labeled] / 0.1, labels[is_labeled])
    supervised = supervised + SupConLoss(0.07)(projected[is_labeled], labels[is_labeled])
    return unsupervised, supervised, (cosines / 0.1).softmax(1).mean(0)


def train_model(use_fastowl: bool) -> list[float]:
    compute_losses = compute_fused_losses if use_fastowl else compute_reference_losses

    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.data).float() / 16, torch.tensor(digits.target)
    labels[(labels >= 5) | (torch.rand(len(labels)) < 0.5)] = -1
    encoder, projector = torch.nn.Linear(64, 48), torch.nn.Linear(48, 32)
    prototypes = torch.randn(10, 48, requires_grad=True)
    optimizer = torch.optim.SGD([*encoder.parameters(), *projector.parameters(), prototypes], 0.03)
    losses = []
    for _ in range(30):
        indices = torch.randint(len(images), (128,)).repeat(2)
        features = encoder(images[indices] + 0.1 * torch.randn(256, 64))
        unsupervised, supervised, mean_prediction = compute_losses(
            features, projector(features), prototypes, labels[indices]
        )
        loss = (
            0.65 * (unsupervised + (mean_prediction * mean_prediction.log()).sum())
            + 0.35 * supervised
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    print(f"final loss with PyTorch: {train_model(False)[-1]:.4f}")
    print(f"final loss with fastowl: {train_model(True)[-1]:.4f}")
