"""Discovery from image files, beside the published style of loop. ViT-B/16, with random weights."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from benchmarks import inputs, measure, published_loop
from benchmarks.measure import DEVICE, HAS_BFLOAT16, HAS_GPU
from fastowl import Backbone, BaseCGCD, EmbeddingCache, Owl, Schedule, ops
from fastowl.backbones import gpu_input

EPOCHS = 30
IMAGE_COUNT, BATCH_SIZE = 6000 if HAS_GPU else 256, 128
# The loops that run the trunk at every step take hours on a CPU, so they get three small steps.
SAMPLE_COUNT, SAMPLE_BATCH_SIZE = (IMAGE_COUNT, BATCH_SIZE) if HAS_GPU else (24, 8)
KNOWN_COUNT, NEW_COUNT = (70, 10) if HAS_GPU else (4, 2)
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    directory = tmp_path_factory.mktemp("session")
    model = inputs.save_random_vit(directory, "vit_base_patch16_224").to(DEVICE)
    files = inputs.write_noise_files(directory, IMAGE_COUNT)
    backbone = Backbone(directory)
    learner = BaseCGCD.paper(
        backbone=backbone,
        fitting=Schedule(1, 0.01, 0.01),
        discovery=Schedule(EPOCHS, 0.1, 0.1, BATCH_SIZE, split_small_sets=False),
        cache=EmbeddingCache(0),
        progress=False,
    )
    learner.fit(files[: 2 * KNOWN_COUNT], list(range(KNOWN_COUNT)) * 2)
    return SimpleNamespace(model=model, files=files, backbone=backbone, learner=learner)


@pytest.fixture
def time_call(record):
    def time_and_record(op, implementation, function, size, *, warm_up=None, repeat_count=1):
        if warm_up:
            warm_up()
        timings = sorted(measure.measure_call(function) for _ in range(repeat_count))
        seconds, peak_mib = timings[repeat_count // 2]
        row = {"op": op, "size": size, "dtype": "", "implementation": implementation}
        record(**row, seconds=seconds, peak_mib=round(peak_mib, 1))

    return time_and_record


def run_discovery(session, epochs, image_count=IMAGE_COUNT, **settings):
    learner = copy.copy(session.learner)
    for name, value in settings.items():
        setattr(learner, name, value)
    learner.discover(session.files[:image_count], NEW_COUNT, epochs=epochs)


def test_stored_views(session, time_call):
    time_call(
        *("session", "fastowl", lambda: run_discovery(session, EPOCHS), (IMAGE_COUNT, EPOCHS)),
        warm_up=lambda: run_discovery(session, 1, SAMPLE_COUNT),
    )


def test_fresh_views(session, time_call):
    schedule = replace(session.learner.discovery, batch_size=SAMPLE_BATCH_SIZE)

    def run_epoch():
        run_discovery(session, 1, SAMPLE_COUNT, views="fresh", discovery=schedule)

    time_call("session", "fastowl, fresh views", run_epoch, (SAMPLE_COUNT, 1))


# The difference between two short runs gives the time of an epoch.
@pytest.mark.parametrize("epochs", [3, 1] if HAS_GPU else [1, 0])
def test_published_loop(session, time_call, epochs):
    def run_loop(files=session.files[:SAMPLE_COUNT], epochs=epochs):
        prototypes = session.learner.state.model.prototypes.detach()
        options = {"epochs": epochs, "batch_size": SAMPLE_BATCH_SIZE, "autocast": HAS_BFLOAT16}
        published_loop.discover_classes(session.model, prototypes, files, NEW_COUNT, **options)

    name = f"published loop, {'bfloat16 autocast' if HAS_BFLOAT16 else 'float32'}"
    warm_up = (lambda: run_loop(session.files[:BATCH_SIZE], 1)) if HAS_GPU and epochs > 1 else None
    time_call("session", name, run_loop, (SAMPLE_COUNT, epochs), warm_up=warm_up)


@needs_gpu
def test_jpeg_files_to_embeddings(session, time_call, tmp_path):
    files = inputs.write_photo_files(tmp_path, 1024) * 20
    embed_with_timm = published_loop.build_fast_embedder(session.model, files)
    size = (len(files),)

    def embed_with_fastowl():
        return session.backbone.embed(files, progress=False)

    assert torch.cosine_similarity(embed_with_fastowl(), embed_with_timm()).min() > 0.999
    time_call("JPEG files to embeddings", "fastowl", embed_with_fastowl, size, repeat_count=3)
    time_call("JPEG files to embeddings", "timm, compiled", embed_with_timm, size)


@needs_gpu
@pytest.mark.parametrize("decoder", ["nvJPEG", "Pillow"])
def test_camera_files_to_embeddings(session, time_call, tmp_path, monkeypatch, decoder):
    monkeypatch.setattr(gpu_input, "DECODES_LARGE_JPEG_ON_GPU", decoder == "nvJPEG")
    files = inputs.write_camera_files(tmp_path, 512)

    def embed_files():
        return session.backbone.embed(files, progress=False)

    name = f"fastowl, {decoder}"
    time_call("12-megapixel files to embeddings", name, embed_files, (512,), warm_up=embed_files)


def make_clustered_features(row_count, class_count, seed=0):
    centers = torch.randn(class_count, 768, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(row_count) % class_count
    noise = torch.randn(row_count, 768, generator=torch.Generator().manual_seed(seed + 1))
    return (centers[labels] + 2 * noise).to(DEVICE), labels, centers.to(DEVICE)


def test_head_expansion(time_call):
    features, _, centers = make_clustered_features(6000, 80)
    for name, expand_head in (
        ("fastowl", ops.expand_head),
        ("fastowl, equation 4", lambda *x: ops.expand_head(*x, anchored=False, restarts=1)),
        ("scikit-learn, equation 4", published_loop.expand_head),
    ):

        def run_expansion(expand_head=expand_head):
            return expand_head(features, centers[:70], 10)

        time_call(
            "head expansion", name, run_expansion, (6000,), warm_up=run_expansion, repeat_count=3
        )


@needs_gpu
def test_owl_on_embeddings(time_call):
    features, labels, _ = make_clustered_features(35_000, 80)
    known_features, known_labels = features[labels < 70], labels[labels < 70]
    unlabeled_features = make_clustered_features(6000, 80, seed=1)[0]
    owl = Owl(None, progress=False)
    for method, size, call in (
        ("fit", len(known_labels), lambda: owl.fit(known_features, known_labels)),
        ("discover", 6000, lambda: copy.copy(owl).discover(unlabeled_features)),
        ("predict", 6000, lambda: owl.predict(unlabeled_features)),
    ):
        time_call(f"Owl.{method}", "fastowl", call, (size,), warm_up=call)
