"""A class-incremental learner that keeps no old samples, in plain PyTorch and on fastowl's ops.

It combines a growing cosine head, a supervised contrastive loss, feature distillation from the
previous session's encoder, and replay of features sampled around the old classes' means.
Run this file to print the accuracy and the training time of both versions.
"""

import copy
import time
from types import ModuleType

import torch
from sklearn.datasets import load_digits
from torch import Tensor

from fastowl import ops
from fastowl.nn import CosineHead
from fastowl.ops import reference  # The same functions in plain PyTorch.

SESSION_CLASSES = [range(0, 6), range(6, 8), range(8, 10)]
FEATURE_DIM = 128
BATCH_SIZE = 256
TEMPERATURE = 0.1
DISTILLATION_WEIGHT = 10.0


class IncrementalLearner:
    """Learns classes in sessions. `functions` is `fastowl.ops` or `fastowl.ops.reference`."""

    def __init__(self, functions: ModuleType, input_dim: int) -> None:
        self.functions = functions
        self.encoder = torch.nn.Sequential(
            torch.nn.Linear(input_dim, 256), torch.nn.GELU(), torch.nn.Linear(256, FEATURE_DIM)
        )
        self.head = CosineHead(FEATURE_DIM)
        parameters = [*self.encoder.parameters(), *self.head.parameters()]
        self.optimizer = torch.optim.SGD(parameters, lr=0.02, momentum=0.9)
        self.class_means = self.class_stds = torch.empty(0, FEATURE_DIM)
        self.loss_history: list[float] = []

    def train_session(self, images: Tensor, labels: Tensor, epoch_count: int) -> None:
        """Add the classes of `labels`, whose indices continue those of the earlier sessions."""
        old_encoder = copy.deepcopy(self.encoder).requires_grad_(False)
        # New prototypes start at their class means, and the old ones keep their momentum.
        initial_means, _ = self.compute_class_statistics(images, labels)
        self.head.expand(torch.nn.functional.normalize(initial_means), self.optimizer)
        for _ in range(epoch_count):
            for indices in torch.randperm(len(images)).split(BATCH_SIZE):
                loss = self.compute_loss(images[indices], labels[indices], old_encoder)
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()
                self.loss_history.append(loss.item())
        means, stds = self.compute_class_statistics(images, labels)
        self.class_means = torch.cat([self.class_means, means])
        self.class_stds = torch.cat([self.class_stds, stds])

    def compute_loss(self, images: Tensor, labels: Tensor, old_encoder: torch.nn.Module) -> Tensor:
        features = self.encoder(images)
        loss = self.functions.supcon(features, labels, TEMPERATURE)
        if old_class_count := len(self.class_means):
            distillation_loss = self.functions.feature_distillation(features, old_encoder(images))
            loss = loss + DISTILLATION_WEIGHT * distillation_loss
            old_labels = torch.randint(old_class_count, (BATCH_SIZE,))
            replayed = torch.normal(self.class_means[old_labels], self.class_stds[old_labels])
            features, labels = torch.cat([features, replayed]), torch.cat([labels, old_labels])
        return loss + self.functions.cosine_cross_entropy(
            features, self.head.prototypes, labels, TEMPERATURE
        )

    @torch.no_grad()
    def compute_class_statistics(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and standard deviation of each class's features, (K, D) each."""
        features = [self.encoder(images[labels == label]) for label in labels.unique()]
        return torch.stack([x.mean(0) for x in features]), torch.stack([x.std(0) for x in features])

    @torch.no_grad()
    def predict_labels(self, images: Tensor) -> Tensor:
        _, indices = self.functions.cosine_topk(self.encoder(images), self.head.prototypes, 1)
        return indices[:, 0]


def run_sessions(use_fastowl: bool, epoch_count: int) -> tuple[list[float], float, float]:
    """Return the loss of each step, the final test accuracy, and the training time in seconds."""
    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.data).float() / 8 - 1, torch.tensor(digits.target)
    test_mask = torch.arange(len(images)) % 5 == 0
    learner = IncrementalLearner(ops if use_fastowl else reference, images.shape[1])
    start_time = time.perf_counter()
    for classes in SESSION_CLASSES:
        session_mask = ~test_mask & torch.isin(labels, torch.tensor(classes))
        learner.train_session(images[session_mask], labels[session_mask], epoch_count)
    seconds = time.perf_counter() - start_time
    accuracy = (learner.predict_labels(images[test_mask]) == labels[test_mask]).float().mean()
    return learner.loss_history, accuracy.item(), seconds


def train_model(use_fastowl: bool) -> list[float]:
    """Return the loss curve of a short run."""
    return run_sessions(use_fastowl, epoch_count=5)[0]


if __name__ == "__main__":
    # The versions alternate, and each one's fastest run counts, which excludes initialization.
    runs = [run_sessions(use_fastowl, epoch_count=20) for use_fastowl in [False, True] * 3]
    for name, own_runs in [("PyTorch", runs[0::2]), ("fastowl", runs[1::2])]:
        _, accuracy, seconds = min(own_runs, key=lambda run: run[2])
        print(f"{name}: {accuracy:.1%} accuracy on all 10 classes, trained in {seconds:.2f} s")
