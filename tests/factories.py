"""Builders of synthetic images, embeddings and tiny model directories."""

import json
import zlib

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

COLORS = {
    "red": (220, 30, 30),
    "green": (30, 200, 30),
    "blue": (30, 30, 220),
    "yellow": (230, 230, 30),
    "purple": (150, 20, 170),
    "white": (245, 245, 245),
}


def make_color_images(color, image_count, seed=0):
    """Return noisy 48 x 40 images of one color, which even a random network can classify."""
    rng = np.random.default_rng([seed, *COLORS[color]])
    noise = rng.normal(0, 12, (image_count, 40, 48, 3)) + rng.normal(0, 5, (image_count, 1, 1, 3))
    return [Image.fromarray(x) for x in (noise + COLORS[color]).clip(0, 255).astype(np.uint8)]


def make_labeled_images(colors, images_per_class, seed=0):
    """Return images of each color, and their color names as labels."""
    images = [
        image for color in colors for image in make_color_images(color, images_per_class, seed)
    ]
    return images, [color for color in colors for _ in range(images_per_class)]


def make_embeddings(class_indices, samples_per_class, seed=0, feature_dim=64, noise_std=0.6):
    """Return Gaussian embeddings for each of `class_indices`, and their labels."""
    class_means = np.random.default_rng(0).normal(size=(2000, feature_dim))
    labels = np.repeat(list(class_indices), samples_per_class)
    noise = np.random.default_rng([seed, 1]).normal(0, noise_std, (len(labels), feature_dim))
    return (class_means[labels] + noise).astype(np.float32), labels


def write_class_directories(root, colors, images_per_class, seed=0):
    """Write one class directory of PNG files per color under `root`, and return `root`."""
    for color in colors:
        (root / color).mkdir(parents=True)
        for index, image in enumerate(make_color_images(color, images_per_class, seed)):
            image.save(root / color / f"{index:02}.png")
    return root


def make_noise_image(width, height, seed=0):
    """Return uniform RGB noise, on which any error in a crop or resize is visible."""
    return Image.fromarray(
        np.random.default_rng(seed).integers(0, 256, (height, width, 3), "uint8")
    )


def write_tiny_clip(directory, *, quick_gelu=True, **preprocessing):
    """Write a three-block CLIP in open_clip's hub layout, and return `directory`."""
    open_clip = pytest.importorskip("open_clip")
    model_config = {
        "embed_dim": 32,
        "quick_gelu": quick_gelu,
        "vision_cfg": {
            "image_size": 32,
            "patch_size": 8,
            "layers": 3,
            "width": 48,
            "head_width": 16,
        },
        "text_cfg": {
            "context_length": 77,
            "vocab_size": 49408,
            "width": 32,
            "heads": 2,
            "layers": 2,
        },
    }
    state = _make_seeded_state(open_clip.CLIP(**model_config))
    save_file(state, directory / "open_clip_model.safetensors")
    config = {"model_cfg": model_config, "preprocess_cfg": preprocessing}
    (directory / "open_clip_config.json").write_text(json.dumps(config))
    return directory


def write_tiny_timm(directory, architecture="vit_tiny_patch16_224", pretrained=None, **overrides):
    """Write a three-block ViT with layer scale in timm's hub layout, and return `directory`.

    `pretrained` overrides entries of the pretrained configuration, and `overrides` model arguments.
    """
    import timm

    dimensions = {"img_size": 32, "patch_size": 8, "embed_dim": 48, "depth": 3, "num_heads": 3}
    arguments = {**dimensions, "init_values": 0.5, **overrides}
    model = timm.create_model(architecture, num_classes=0, **arguments)
    save_file(_make_seeded_state(model), directory / "model.safetensors")
    pretrained_config = {
        **model.pretrained_cfg,
        "input_size": [3, 32, 32],
        "num_classes": 0,
        "custom_load": False,
        **(pretrained or {}),
    }
    config = {
        "architecture": architecture,
        "model_args": arguments,
        "pretrained_cfg": pretrained_config,
    }
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def _make_seeded_state(model):
    """Return weights that are identical in every torch version, as the saved learners require.

    The default zero biases and unit scales would hide an error in folding them.
    """
    state = {}
    for name, value in model.state_dict().items():
        noise = torch.tensor(np.random.RandomState(zlib.crc32(name.encode())).randn(*value.shape))
        if value.ndim < 2:
            state[name] = float(name.endswith(("weight", "gamma"))) + 0.05 * noise.float()
        else:
            state[name] = 0.5 * noise.float() / value[0].numel() ** 0.5
    return state
