"""SimCLR on digits with lightly's head, where `fastowl.nn.InfoNCE` replaces `NTXentLoss`."""

import torch
from lightly.loss import NTXentLoss
from lightly.models.modules import SimCLRProjectionHead
from sklearn.datasets import load_digits

import fastowl


def train_model(use_fastowl: bool) -> list[float]:
    criterion = fastowl.nn.InfoNCE(0.2) if use_fastowl else NTXentLoss(0.2)

    torch.manual_seed(0)
    images = torch.tensor(load_digits().data, dtype=torch.float32) / 16
    model = SimCLRProjectionHead(64, 128, 32)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for _ in range(30):
        batch = images[torch.randint(len(images), (128,))]
        view1, view2 = (model(batch + 0.1 * torch.randn_like(batch)) for _ in range(2))
        loss = criterion(view1, view2)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    print(f"final loss with lightly: {train_model(False)[-1]:.4f}")
    print(f"final loss with fastowl: {train_model(True)[-1]:.4f}")
