"""From image files to each named backbone's embeddings, beside its library and OpenVINO."""

import copy
import os
from importlib.util import find_spec
from time import perf_counter

import pytest
import timm
import torch
from PIL import Image

from benchmarks import inputs, measure, openvino_peer
from benchmarks.measure import DEVICE, HAS_BFLOAT16, HAS_GPU
from fastowl import Backbone
from fastowl.backbones.registry import PRETRAINED_CONFIGS

IMAGE_COUNT = 1024 if HAS_GPU else (24 if HAS_BFLOAT16 else 8) * torch.get_num_threads()
ROUND_COUNT = 3
BATCH_SIZES = [128, 256] if HAS_GPU else [1, 2, 4, 8, 16] if HAS_BFLOAT16 else [4, 8]


@pytest.fixture(scope="module")
def files():
    if "FASTOWL_DATA" not in os.environ:
        pytest.skip("set FASTOWL_DATA")
    paths = sorted(inputs.get_data_path("caltech50").glob("*/*.jpg"))
    return paths[3 :: max(1, len(paths) // IMAGE_COUNT)][:IMAGE_COUNT]


def load_library_model(name):
    """Return the image encoder in float32, and its transform."""
    config = PRETRAINED_CONFIGS[name]
    if config.tag:
        open_clip = pytest.importorskip("open_clip")
        model, _, transform = open_clip.create_model_and_transforms(config.model_name, config.tag)
        return model.visual.eval().to(DEVICE), transform
    model = timm.create_model(config.model_name, pretrained=True, num_classes=0, img_size=224)
    data_config = {**timm.data.resolve_model_data_config(model), "input_size": (3, 224, 224)}
    return model.eval().to(DEVICE), timm.data.create_transform(**data_config)


def build_peer(model, transform, batch_size, *, autocast=False):
    dtype = next(model.parameters()).dtype

    @torch.inference_mode()
    def embed_images(files):
        embeddings = []
        for start in range(0, len(files), batch_size):
            pixels = [
                transform(Image.open(f).convert("RGB")) for f in files[start : start + batch_size]
            ]
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast):
                embeddings.append(model(torch.stack(pixels).to(DEVICE, dtype)))
        return torch.cat(embeddings)

    return embed_images


def time_embedding(embed_images, files):
    start = perf_counter()
    result = measure.make_synchronous(lambda: embed_images(files))()
    return perf_counter() - start, result.float()


def build_library_candidates(model, transform):
    """Emulated bfloat16 is slower than float32, so only hardware that has it tries it."""
    if not HAS_BFLOAT16:
        return {f"float32, batch {b}": build_peer(model, transform, b) for b in BATCH_SIZES}
    half_model = copy.deepcopy(model).bfloat16()
    candidates = {
        f"bfloat16 weights, batch {b}": build_peer(half_model, transform, b) for b in BATCH_SIZES
    }
    candidates[f"autocast, batch {BATCH_SIZES[-2]}"] = build_peer(
        model, transform, BATCH_SIZES[-2], autocast=True
    )
    return candidates


def select_fastest(candidates, files):
    """Return the name and the function of the fastest candidate."""
    probe_files = files[: max(*BATCH_SIZES, 0 if HAS_GPU else 4 * torch.get_num_threads())]

    def time_candidate(item):
        return min(time_embedding(item[1], probe_files)[0] for _ in range(2))

    return min(candidates.items(), key=time_candidate)


@pytest.mark.parametrize("name", PRETRAINED_CONFIGS)
def test_embedding(record, files, name):
    model, transform = load_library_model(name)
    peers = {"library, tuned": select_fastest(build_library_candidates(model, transform), files)}
    if not HAS_GPU and find_spec("openvino"):
        peers["OpenVINO"] = select_fastest(openvino_peer.build_candidates(model, transform), files)
    implementations = {
        **{key: function for key, (_, function) in peers.items()},
        "fastowl": Backbone(name).embed,
        **({} if HAS_GPU else {"fastowl, int8": Backbone(name, dtype=torch.int8).embed}),
    }
    default_seconds, expected = time_embedding(build_peer(model, transform, BATCH_SIZES[-2]), files)
    # Interleaved, so that drift in the machine's speed affects all equally.
    rounds = [
        {n: time_embedding(f, files) for n, f in implementations.items()}
        for _ in range(ROUND_COUNT)
    ]
    medians = {
        key: sorted((r[key] for r in rounds), key=lambda x: x[0])[ROUND_COUNT // 2]
        for key in implementations
    }
    fastest_peer = min(peers, key=lambda key: medians[key][0])
    row = {"op": "embed", "size": [len(files)], "dtype": name}
    record(**row, implementation="library, default", seconds=default_seconds)
    for key, (seconds, result) in medians.items():
        cosine = float(torch.cosine_similarity(result, expected).min())
        settings = {"peer": peers[key][0]} if key in peers else {}
        record(**row, implementation=key, **settings, seconds=seconds, min_cosine=cosine)
        print(
            f"\n{name}, {key}: {len(files) / seconds:.2f} images/s, "
            f"{medians[fastest_peer][0] / seconds:.2f}x {fastest_peer}, cosine {cosine:.5f}",
            *settings.values(),
        )
