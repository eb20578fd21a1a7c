"""The registry of named protocols. Importing it does not load torch."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from statistics import median_low
from typing import TYPE_CHECKING

from fastowl.evaluation.discovery import DiscoveryProtocol
from fastowl.evaluation.few_shot import FewShotProtocol
from fastowl.evaluation.protocol import EvaluationProtocol
from fastowl.evaluation.splitting import split_validation

if TYPE_CHECKING:
    from fastowl.datasets.splits import Splits

# CUB-200's split from the Semantic Shift Benchmark (Vaze et al., 2022), as zero-based class IDs, in
# the order that Happy (Ma et al., 2024) uses.
_CUB200_CLASS_INDICES = (
    # Known
    150, 70, 34, 178, 199, 131, 129, 147, 134, 11, 26, 93, 95, 121, 123, 99, 149, 167, 18, 31, 69,
    198, 116, 158, 126, 17, 5, 179, 111, 163, 184, 81, 174, 42, 53, 89, 77, 55, 23, 48, 43, 44, 56,
    28, 193, 143, 0, 176, 84, 15, 38, 154, 141, 190, 172, 124, 189, 19, 80, 157, 12, 9, 79, 30, 94,
    67, 197, 97, 168, 137, 119, 76, 98, 88, 40, 106, 171, 87, 166, 186, 27, 51, 144, 135, 161, 64,
    177, 7, 146, 61, 50, 162, 133, 82, 39, 74, 72, 91, 196, 136,
    # Hard
    29, 110, 3, 8, 13, 58, 142, 25, 145, 63, 59, 65, 24, 140, 120, 32, 114, 107, 160, 130, 118, 101,
    115, 128, 117, 71, 156, 112, 36, 122, 104, 102, 90, 125,
    # Medium
    152, 195, 132, 83, 22, 192, 153, 175, 191, 155, 49, 194, 73, 66, 170, 151, 169, 96, 103, 37,
    181, 127, 78, 21, 10, 164, 62, 2, 183, 85, 45, 60, 92, 185,
    # Easy
    20, 159, 173, 148, 1, 57, 113, 165, 52, 109, 14, 4, 180, 6, 182, 68, 33, 108, 46, 35, 75, 188,
    187, 100, 47, 105, 41, 86, 16, 54, 139, 138,
)  # fmt: skip

_CIFAR100 = DiscoveryProtocol(
    dataset="cifar100",
    base_class_count=70,
    base_images_per_class=400,
    session_count=3,
    classes_per_session=10,
    new_images_per_class=400,
    known_images_per_class=25,
    reserve_images_per_class=100,
)
_CIFAR100_FEW_SHOT = FewShotProtocol(
    dataset="cifar100",
    base_class_count=60,
    base_images_per_class=500,
    session_count=8,
    classes_per_session=5,
    new_images_per_class=5,
)
# `resolve_protocol` scales these to the size of the dataset.
_SCALED_PROTOCOLS: dict[str, EvaluationProtocol] = {
    "any": replace(_CIFAR100, dataset=None),
    "any-few-shot": replace(_CIFAR100_FEW_SHOT, dataset=None),
}

PROTOCOLS: dict[str, EvaluationProtocol] = {
    "cifar100": _CIFAR100,
    "cifar100-happy": replace(_CIFAR100, base_class_count=50, session_count=5),
    "tiny-imagenet": DiscoveryProtocol(
        dataset="tiny-imagenet",
        base_class_count=140,
        base_images_per_class=400,
        session_count=3,
        classes_per_session=20,
        new_images_per_class=400,
        known_images_per_class=25,
        reserve_images_per_class=100,
    ),
    "imagenet100": DiscoveryProtocol(
        dataset="imagenet100",
        base_class_count=70,
        base_images_per_class=1000,
        session_count=3,
        classes_per_session=10,
        new_images_per_class=1000,
        known_images_per_class=60,
        reserve_images_per_class=300,
    ),
    "cub200": DiscoveryProtocol(
        dataset="cub200",
        base_class_count=140,
        base_images_per_class=25,
        session_count=3,
        classes_per_session=20,
        new_images_per_class=25,
        known_images_per_class=5,
        reserve_images_per_class=5,
        class_indices=_CUB200_CLASS_INDICES,
    ),
    "small": DiscoveryProtocol(
        base_class_count=10,
        base_images_per_class=16,
        session_count=1,
        classes_per_session=4,
        new_images_per_class=20,
        known_images_per_class=4,
        reserve_images_per_class=4,
    ),
    "cifar100-few-shot": _CIFAR100_FEW_SHOT,
    "cub200-few-shot": FewShotProtocol(
        dataset="cub200",
        base_class_count=100,
        base_images_per_class=30,
        session_count=10,
        classes_per_session=10,
        new_images_per_class=5,
    ),
    "mini-imagenet-few-shot": replace(_CIFAR100_FEW_SHOT, dataset="mini-imagenet"),
    "small-few-shot": FewShotProtocol(
        base_class_count=10,
        base_images_per_class=12,
        session_count=2,
        classes_per_session=5,
        new_images_per_class=5,
    ),
    **_SCALED_PROTOCOLS,
}


def resolve_protocol(name: str, splits: Splits) -> tuple[EvaluationProtocol, Splits]:
    """Look up a protocol, and scale `any` and `any-few-shot` to the dataset.

    Args:
        name: A key of `PROTOCOLS`.
        splits: The dataset that the protocol will run on.

    Returns:
        The protocol and the splits to run it on. For a scaled protocol, a dataset without a test
        split gets the last fifth of each class as one.

    Raises:
        ValueError: If a scaled protocol is given fewer than 2 labeled classes.
    """
    protocol = PROTOCOLS[name]
    if name not in _SCALED_PROTOCOLS:
        return protocol, splits
    if splits.test is None:
        train, test = split_validation(splits.train)
        splits = splits._replace(train=train, test=test)
    class_sizes = Counter(splits.train.labels or ())
    if len(class_sizes) < 2:
        raise ValueError(
            f"protocol {name!r} needs at least 2 labeled classes, got {len(class_sizes)}"
        )
    return protocol.scale_to_dataset(len(class_sizes), median_low(class_sizes.values())), splits
