"""Embeddings from open_clip and timm, each with its own preprocessing."""

import pytest
import timm
import torch


@torch.no_grad()
def embed_with_open_clip(images, name, tag=None):
    open_clip = pytest.importorskip("open_clip")
    model, _, transform = open_clip.create_model_and_transforms(name, tag)
    return model.eval().encode_image(torch.stack([transform(image) for image in images]))


@torch.no_grad()
def embed_with_timm(images, name, size):
    model = timm.create_model(name, pretrained=True, num_classes=0, img_size=size).eval()
    config = {**timm.data.resolve_model_data_config(model), "input_size": (3, size, size)}
    transform = timm.data.create_transform(**config)
    return model(torch.stack([transform(image.convert("RGB")) for image in images]))
