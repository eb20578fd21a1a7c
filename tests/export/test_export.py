import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.transforms import v2

import fastowl
from fastowl import Backbone, Owl
from fastowl.backbones.preprocessing import describe_transform
from fastowl.data.transforms import RESIZE_MODES, ImageTransform, View
from fastowl.export.program import trace_function
from fastowl.learners.registry import get_learner_class, get_learner_names
from fastowl_kernels import has_onednn
from tests.export.consumer import CONSUMER_CODE, assert_export_matches
from tests.factories import (
    make_embeddings,
    make_labeled_images,
    make_noise_image,
    write_class_directories,
)
from tests.learners.cases import KNOWN_COLORS, LEARNER_FACTORIES, add_new_classes

EMBEDDING_LEARNERS = [x for x in get_learner_names() if get_learner_class(x).accepts_embeddings]


@pytest.fixture(autouse=True)
def _pack_weights(monkeypatch):
    """Select oneDNN's packed weights on any x86 CPU, as export has to avoid them."""
    monkeypatch.setattr("fastowl_kernels.inference.layers.is_mkl_fastest", lambda: False)


@pytest.fixture(scope="module")
def image_paths(tmp_path_factory):
    colors = [*KNOWN_COLORS, "yellow", "white"]
    directory = write_class_directories(tmp_path_factory.mktemp("images"), colors, 2, seed=3)
    return sorted(directory.glob("*/*.png"))


@pytest.fixture(scope="module")
def float32_clip(tiny_clip_directory):
    return Backbone(tiny_clip_directory, device="cpu", dtype=torch.float32)


def fit_on_colors(learner):
    return learner.fit(*make_labeled_images(KNOWN_COLORS, 12))


def fit_on_embeddings(learner):
    return learner.fit(*make_embeddings(range(12), 30))


@pytest.mark.parametrize(
    ("name", "suffix"),
    [
        *((name, ".onnx") for name in LEARNER_FACTORIES),
        *((name, ".pt2") for name in ("adapted-owl", "dmcl", "finefmpl")),
    ],
)
def test_image_learner_matches_predict(float32_clip, image_paths, tmp_path, name, suffix):
    learner = add_new_classes(fit_on_colors(LEARNER_FACTORIES[name](float32_clip)))
    assert_export_matches(learner, tmp_path / f"a{suffix}", image_paths)


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
@pytest.mark.parametrize("name", EMBEDDING_LEARNERS)
def test_embedding_learner_matches_predict(tmp_path, name, suffix):
    learner = fit_on_embeddings(LEARNER_FACTORIES[name](None)).rename({3: 'Zaunkönig "3"'})
    if isinstance(learner, Owl):
        learner.ignore(5)
    # The scales are beyond the range in which a float32 square is finite and nonzero.
    embeddings = make_embeddings(range(15), 2, seed=1)[0] * np.float32([[1e25], [1e-25]] * 15)
    metadata = assert_export_matches(learner, tmp_path / f"a{suffix}", embeddings, embeddings)
    assert (metadata["input_shape"], metadata["preprocessing"]) == ([64], None)


def test_zero_false_alarms_flags_no_embedding(tmp_path):
    embeddings = make_embeddings(range(15), 2, seed=1)[0]
    learner = fit_on_embeddings(Owl(None))
    assert_export_matches(learner, tmp_path / "a.onnx", embeddings, embeddings, false_alarms=0)


@pytest.mark.parametrize(("file", "resize_mode"), [("1/owl", "shortest"), (None, "squash")])
def test_metadata_has_the_fitted_resize_mode(
    tiny_clip_directory, image_paths, tmp_path, monkeypatch, file, resize_mode
):
    monkeypatch.setattr("fastowl.backbones.backbone.get_fastest_dtype", lambda _: torch.float32)
    if file:
        path = Path(__file__).parents[1] / "saved" / f"{file}.owl"
        learner = fastowl.load(path, backbone=tiny_clip_directory)
    else:
        learner = fit_on_colors(Owl(tiny_clip_directory))
    metadata = assert_export_matches(learner, tmp_path / "a.pt2", image_paths)
    assert metadata["preprocessing"]["resize_mode"] == resize_mode
    assert metadata["backbone"] == tiny_clip_directory.name
    assert learner.loaded_backbone.trunk.blocks[0].qkv.is_packed == has_onednn(torch.float32)


@pytest.mark.parametrize("crop_fraction", [0.875, 1.0, 1.15])
@pytest.mark.parametrize("resize_mode", RESIZE_MODES)
def test_documented_preprocessing_equals_the_transform(tmp_path, resize_mode, crop_fraction):
    namespace = {}
    exec(CONSUMER_CODE, namespace)
    transform = ImageTransform(32, crop_fraction, Image.Resampling.BILINEAR, resize_mode, (9, 8, 7))
    config = describe_transform(transform, (0, 0, 0), (1, 1, 1))
    for size in ((45, 33), (20, 57), (32, 32), (901, 640)):
        make_noise_image(*size).save(path := tmp_path / "a.jpg")
        actual = namespace["resize_image"](path, config)
        np.testing.assert_array_equal(actual, transform.transform_view(View(path)))


def test_unfused_timm_backbone_matches_predict(make_tiny_timm_directory, image_paths, tmp_path):
    backbone = Backbone(make_tiny_timm_directory(global_pool="avg"), resize_mode="longest")
    assert not backbone.is_fused
    assert_export_matches(fit_on_colors(Owl(backbone)), tmp_path / "a.onnx", image_paths)


@pytest.mark.parametrize("resize_mode", [None, "squash"])
def test_transformers_backbone_matches_predict(image_paths, tmp_path, resize_mode):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    transformers.ResNetModel(config).save_pretrained(tmp_path)
    transformers.ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained(tmp_path)
    learner = fit_on_colors(Owl(Backbone(tmp_path, resize_mode=resize_mode)))
    learner.export(tmp_path / "a.pt2")
    namespace = {}
    exec(CONSUMER_CODE, namespace)
    run_model, metadata = namespace["load_model"](str(tmp_path / "a.pt2"))
    config, images = metadata["preprocessing"], list(map(Image.open, image_paths))
    if "resize_mode" in config:
        images = [namespace["resize_image"](path, config) for path in image_paths]
    processor_class = getattr(transformers, config["processor"]["image_processor_type"])
    batch = processor_class.from_dict(config["processor"])(images, return_tensors="np")
    # A batch of 16 or more selects another convolution kernel.
    probabilities, unknown = run_model(batch["pixel_values"].repeat(2, 0))
    expected = learner.predict(image_paths)
    np.testing.assert_allclose(probabilities[::2].max(1), expected.scores, atol=1e-4)
    np.testing.assert_array_equal(unknown[::2], expected.unknown)


@pytest.mark.parametrize(("size", "input_shape"), [((24, 16), [3, 24, 16]), (24, [3, None, None])])
def test_module_backbone_matches_predict(image_paths, tmp_path, size, input_shape):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
    transform = v2.Compose([v2.Resize(size), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    learner = fit_on_colors(Owl(Backbone(module, transform=transform)))
    batch = torch.stack([transform(Image.open(path)) for path in image_paths]).numpy()
    metadata = assert_export_matches(learner, tmp_path / "a.onnx", image_paths, batch)
    assert (metadata["input_shape"], metadata["preprocessing"]) == (input_shape, {"type": "custom"})


def test_int8_learner_exports_in_float32(tiny_clip_directory, tmp_path):
    backbone = Backbone(tiny_clip_directory, device="cpu", dtype=torch.int8)
    fit_on_colors(Owl(backbone)).export(tmp_path / "a.pt2")
    program = torch.export.load(tmp_path / "a.pt2")
    operators = [x.target for x in program.graph.nodes if hasattr(x.target, "namespace")]
    assert {operator.namespace for operator in operators} == {"aten"}
    assert {x.dtype for x in program.state_dict.values()} <= {torch.float32, torch.int64}


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_file_holds_no_embedding_store_or_source_path(tmp_path, suffix):
    sizes = []
    for samples_per_class in (200, 2000):
        path = tmp_path / f"a{suffix}"
        Owl(None).fit(*make_embeddings(range(3), samples_per_class)).export(path)
        sizes.append(path.stat().st_size)
    assert sizes[1] < 1.01 * sizes[0]
    content = path.read_bytes()
    if suffix == ".pt2":
        with zipfile.ZipFile(path) as archive:
            content = b"".join(map(archive.read, archive.namelist()))
    assert str(Path(fastowl.__file__).parent).encode() not in content


def test_program_holds_only_the_used_part_of_a_tensor():
    samples = torch.randn(1000, 4)

    def compute_scores(x):
        return (x @ samples[:2].T, x @ samples[samples[:, 0] > 0].mean(0))

    program = trace_function(compute_scores, torch.zeros(2, 4))
    tensors = (program.state_dict | program.constants).values()
    assert sum(x.untyped_storage().nbytes() for x in tensors) == (8 + 4) * 4
    batch = torch.randn(5, 4)
    torch.testing.assert_close(program.module()(batch), compute_scores(batch))


@dataclass(eq=False)
class _NumpyOwl(Owl):
    def extract_features(self, state, inputs):
        return (torch.tensor(x.cpu().numpy()) for x in super().extract_features(state, inputs))


@dataclass(eq=False)
class _EagerOwl(Owl):
    def extract_features(self, state, inputs):
        return iter(list(super().extract_features(state, inputs)))


@dataclass(eq=False)
class _FixedBatchOwl(Owl):
    def extract_features(self, state, inputs):
        return (x.view(len(x), -1) for x in super().extract_features(state, inputs))


@dataclass(eq=False)
class _OverridingOwl(Owl):
    def predict(self, data, **options):
        return super().predict(data, false_alarms=0.5)


@pytest.mark.parametrize("learner_class", [_NumpyOwl, _EagerOwl, _FixedBatchOwl, _OverridingOwl])
def test_untraceable_embedding_learner_raises_and_keeps_the_file(tmp_path, learner_class):
    learner, path = fit_on_embeddings(learner_class(None)), tmp_path / "a.pt2"
    path.write_bytes(b"previous")
    embeddings = make_embeddings(range(3), 1)[0]
    with pytest.raises(ValueError, match=f"cannot export {learner_class.__name__}"):
        learner.export(path)
    assert [x.read_bytes() for x in tmp_path.iterdir()] == [b"previous"]
    assert learner.predict(embeddings).labels == [0, 1, 2]


def test_invalid_arguments_raise(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="before export"):
        Owl(None).export(tmp_path / "a.pt2")
    learner = fit_on_embeddings(Owl(None))
    with pytest.raises(ValueError, match=r"\.onnx or \.pt2"):
        learner.export(tmp_path / "a.owl")
    with pytest.raises(ValueError, match="false_alarms"):
        learner.export(tmp_path / "a.pt2", false_alarms=1)
    with pytest.raises(FileNotFoundError):
        learner.export(tmp_path / "missing" / "a.pt2")
    monkeypatch.setattr("fastowl.export.formats._MAX_ONNX_TENSOR_BYTES", 100)
    with pytest.raises(ValueError, match=r"export to \.pt2"):
        learner.export(tmp_path / "a.onnx")
    monkeypatch.setattr("fastowl.export.formats.find_spec", lambda name: None)
    with pytest.raises(ValueError, match=r"fastowl\[onnx\]"):
        learner.export(tmp_path / "a.onnx")
    assert not list(tmp_path.iterdir())
