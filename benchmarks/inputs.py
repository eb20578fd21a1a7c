"""The benchmarks' inputs: generated image files, and a backbone that needs no download."""

import json
import os
from pathlib import Path

import numpy as np
import timm
from huggingface_hub.constants import HF_HUB_CACHE
from PIL import Image
from safetensors.torch import save_file
from sklearn.datasets import load_sample_images

from fastowl.data.images import decode_image
from fastowl.datasets.registry import read_splits

_CAMERA_SIZE = (4000, 3000)
_IMAGENET_SIZE = (500, 375)


def get_data_path(name):
    return Path(os.environ["FASTOWL_DATA"], name)


def make_cache_environment(directory):
    """Return an environment with its own embedding cache, but the same downloaded weights."""
    return os.environ | {"XDG_CACHE_HOME": str(directory), "HF_HUB_CACHE": HF_HUB_CACHE}


def write_class_directories(directory, class_indices, image_count, *, full_size=False):
    """Write images of some CIFAR-100 classes, as 32-pixel PNG files or 12-megapixel JPEG files.

    Beyond the 500 that a class has, images are repeated with added noise.
    """
    train, rng = read_splits(get_data_path("cifar100")).train, np.random.default_rng(0)
    class_names = [sorted(set(train.labels))[index] for index in class_indices]
    rows = [row for row, label in enumerate(train.labels) if label in class_names]
    for index in range(image_count):
        row = rows[index % len(rows)]
        image, class_directory = decode_image(train.sources[row]), directory / train.labels[row]
        class_directory.mkdir(parents=True, exist_ok=True)
        if index >= len(rows):
            low_bits = rng.integers(4, size=(32, 32, 3), dtype=np.uint8)
            image = Image.fromarray(np.asarray(image) ^ low_bits)
        if full_size:
            image = _enlarge_to_camera_size(image)
        image.save(class_directory / f"{index}.{'jpg' if full_size else 'png'}", quality=90)
    return directory


def write_noise_files(directory, image_count):
    """Write 32-pixel PNG files, the size of CIFAR-100's."""
    pixels = np.random.default_rng(0).integers(256, size=(image_count, 32, 32, 3), dtype=np.uint8)
    files = [directory / f"{index}.png" for index in range(image_count)]
    for file, image in zip(files, pixels, strict=True):
        Image.fromarray(image).save(file)
    return files


def write_photo_files(directory, image_count):
    """Write JPEG files of ImageNet's typical size: crops of scikit-learn's two sample images."""
    photos, rng = load_sample_images().images, np.random.default_rng(0)
    width, height = _IMAGENET_SIZE
    files = [directory / f"{index}.jpg" for index in range(image_count)]
    for index, file in enumerate(files):
        photo = photos[index % len(photos)]
        top, left = rng.integers((photo.shape[0] - height, photo.shape[1] - width))
        Image.fromarray(photo[top : top + height, left : left + width]).save(file, quality=90)
    return files


def write_camera_files(directory, image_count):
    """Write one 12-megapixel JPEG file, and hard links to it."""
    image = Image.fromarray(load_sample_images().images[0])
    files = [directory / f"{index}.jpg" for index in range(image_count)]
    _enlarge_to_camera_size(image).save(files[0], quality=90)
    for file in files[1:]:
        file.hardlink_to(files[0])
    return files


def _enlarge_to_camera_size(image):
    """Add noise too, for the file size, and so the decoding time, of a camera's image."""
    noise = Image.effect_noise(_CAMERA_SIZE, 60).convert("RGB")
    return Image.blend(image.resize(_CAMERA_SIZE), noise, 0.1)


def save_random_vit(directory, name):
    """Create a timm model with random weights, and save it in `directory` for `Backbone`."""
    model = timm.create_model(name, num_classes=0).eval().requires_grad_(False)
    save_file(model.state_dict(), directory / "model.safetensors")
    pretrained_config = {**model.pretrained_cfg, "num_classes": 0, "custom_load": False}
    config = {"architecture": name, "pretrained_cfg": pretrained_config}
    (directory / "config.json").write_text(json.dumps(config))
    return model
