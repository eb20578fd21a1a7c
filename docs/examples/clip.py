"""A small open_clip model on digits, where `fastowl.nn.AlignmentLoss` replaces `ClipLoss`."""

import open_clip
import torch
from sklearn.datasets import load_digits

import fastowl


def train_model(use_fastowl: bool) -> list[float]:
    criterion = fastowl.nn.AlignmentLoss() if use_fastowl else open_clip.ClipLoss()

    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None].expand(-1, 3, -1, -1) / 16
    captions = open_clip.tokenize([f"digit {n}" for n in digits.target], context_length=4)
    vision = {"image_size": 8, "patch_size": 4, "width": 32, "head_width": 16, "layers": 1}
    text = {"context_length": 4, "width": 32, "heads": 2, "layers": 1}
    model = open_clip.CLIP(32, vision, text)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.003)
    losses = []
    for _ in range(30):
        indices = torch.randint(len(images), (64,))
        image_features, text_features, logit_scale = model(images[indices], captions[indices])
        loss = criterion(image_features, text_features, logit_scale)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    print(f"final loss with open_clip: {train_model(False)[-1]:.4f}")
    print(f"final loss with fastowl: {train_model(True)[-1]:.4f}")
