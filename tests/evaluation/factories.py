"""Builders of protocols and datasets for the evaluation tests."""

from pathlib import Path

from fastowl.data.samples import ImageSet
from fastowl.evaluation.few_shot import FewShotProtocol


def make_fake_image_set(prefix, class_count, images_per_class):
    """Return labeled paths that do not exist, for tests that only split."""
    labels = list(range(class_count)) * images_per_class
    return ImageSet([Path(f"{prefix}{index}") for index in range(len(labels))], labels)


def make_fake_splits(class_count, train_images_per_class, test_images_per_class):
    return (
        make_fake_image_set("train", class_count, train_images_per_class),
        make_fake_image_set("test", class_count, test_images_per_class),
    )


def make_few_shot_protocol(**overrides):
    defaults = {
        "base_class_count": 2,
        "base_images_per_class": 2,
        "session_count": 1,
        "classes_per_session": 1,
        "new_images_per_class": 1,
    }
    return FewShotProtocol(**defaults | overrides)
