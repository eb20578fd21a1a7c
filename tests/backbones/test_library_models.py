"""Backbones that run through their own library."""

import json
import shutil
import threading
from pathlib import Path

import pytest
import timm
import torch
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import load_file, save_file
from torch import nn
from torchvision.transforms import v2

import fastowl
from fastowl import DMCL, Backbone, FineFMPL, Happy, Owl
from fastowl.backbones.errors import WeightsError
from tests.backbones.references import embed_with_open_clip
from tests.factories import make_labeled_images, make_noise_image

IMAGES = [make_noise_image(*size) for size in [(90, 31), (40, 77), (64, 64)]]
TO_TENSOR = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
TRANSFORM = v2.Compose([v2.Resize(24), v2.CenterCrop(20), TO_TENSOR])
VIT_ARGUMENTS = {"img_size": 32, "patch_size": 8, "embed_dim": 48, "depth": 2, "num_heads": 3}
TIMM_MODELS = {
    "resnet": ("test_resnet", {}),
    "convnext": ("test_convnext", {}),
    "siglip": ("vit_base_patch16_siglip_224", VIT_ARGUMENTS),
    "dinov3": ("vit_small_patch16_dinov3", VIT_ARGUMENTS),
    "mean-pooled": ("vit_tiny_patch16_224", {**VIT_ARGUMENTS, "global_pool": "avg"}),
    "qk-norm": ("vit_tiny_patch16_224", {**VIT_ARGUMENTS, "qk_norm": True, "init_values": 0.5}),
}
OPEN_CLIP_VISION_CONFIGS = {
    "resnet": {"image_size": 32, "layers": [1, 1, 1, 1], "width": 8},
    "timm": {"image_size": 32, "timm_model_name": "test_convnext", "timm_pool": ""},
}


@pytest.fixture(autouse=True)
def _seed_weights():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def write_timm_model(directory, kind="resnet"):
    architecture, arguments = TIMM_MODELS[kind]
    model = timm.create_model(architecture, num_classes=0, **arguments)
    save_file(model.state_dict(), directory / "model.safetensors")
    overrides = {"input_size": [3, 32, 32], "num_classes": 0, "custom_load": False}
    config = {
        "architecture": architecture,
        "model_args": arguments,
        "pretrained_cfg": model.pretrained_cfg | overrides,
    }
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def write_open_clip_model(directory, kind="resnet"):
    open_clip = pytest.importorskip("open_clip")
    config = {
        "embed_dim": 16,
        "vision_cfg": OPEN_CLIP_VISION_CONFIGS[kind],
        "text_cfg": {"context_length": 8, "vocab_size": 16, "width": 8, "heads": 1, "layers": 1},
    }
    save_file(open_clip.CLIP(**config).state_dict(), directory / "open_clip_model.safetensors")
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    return directory


def write_transformers_model(directory, kind="resnet"):
    """Write a tiny model, and return a function that embeds images with transformers alone."""
    transformers = pytest.importorskip("transformers")
    layers = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    layers["intermediate_size"] = 16
    vit = {**layers, "image_size": 32, "patch_size": 8}
    if kind == "resnet":
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
        model = transformers.ResNetForImageClassification(config)
        processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 32})
    elif kind == "vit":
        model = transformers.ViTForImageClassification(transformers.ViTConfig(**vit))
        processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    else:
        config = transformers.CLIPConfig(text_config=layers, vision_config=vit, projection_dim=8)
        model = transformers.CLIPModel(config)
        processor = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    model.eval().save_pretrained(directory)
    processor.save_pretrained(directory)

    @torch.no_grad()
    def embed_images(images):
        pixels = processor(images=images, return_tensors="pt").pixel_values
        if kind == "resnet":
            return model.resnet(pixels).pooler_output.flatten(1)
        if kind == "vit":
            return model.vit(pixels).last_hidden_state[:, 0]
        return model.visual_projection(model.vision_model(pixels).pooler_output)

    return embed_images


MODEL_WRITERS = {
    "timm": write_timm_model,
    "open_clip": write_open_clip_model,
    "transformers": write_transformers_model,
}


def create_module():
    return nn.Sequential(
        nn.Conv2d(3, 12, 3), nn.BatchNorm2d(12), nn.Dropout(), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    )


def assert_embeddings_equal(backbone, expected):
    assert not backbone.is_fused
    tolerance = 1e-5 * expected.abs().max().item()
    torch.testing.assert_close(backbone.embed(IMAGES), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("kind", "size"), [*((kind, None) for kind in TIMM_MODELS), ("resnet", 48)]
)
def test_timm_embeddings_match(tmp_path, kind, size):
    model = timm.create_model(f"local-dir:{write_timm_model(tmp_path, kind)}", pretrained=True)
    config = timm.data.resolve_model_data_config(model) | {"input_size": size or 32}
    transform = timm.data.create_transform(**config)
    expected = model.eval()(torch.stack([transform(image) for image in IMAGES])).detach()
    assert_embeddings_equal(Backbone(tmp_path, size=size, device="cpu"), expected)


@pytest.mark.parametrize("kind", OPEN_CLIP_VISION_CONFIGS)
def test_open_clip_embeddings_match(tmp_path, kind):
    expected = embed_with_open_clip(IMAGES, f"local-dir:{write_open_clip_model(tmp_path, kind)}")
    assert_embeddings_equal(Backbone(tmp_path, device="cpu"), expected)


@pytest.mark.parametrize("kind", ["resnet", "vit", "clip"])
def test_transformers_embeddings_match(tmp_path, kind):
    expected = write_transformers_model(tmp_path, kind)(IMAGES)
    assert_embeddings_equal(Backbone(tmp_path, device="cpu"), expected)


def test_squash_replaces_the_crop_of_an_image_processor(tmp_path):
    embed_images = write_transformers_model(tmp_path, "clip")
    expected = embed_images([image.resize((32, 32)) for image in IMAGES])
    assert_embeddings_equal(Backbone(tmp_path, resize_mode="squash", device="cpu"), expected)


@pytest.mark.parametrize("transform", [TRANSFORM, TO_TENSOR], ids=["fixed-size", "variable-size"])
def test_module_embeddings_match(transform):
    module = create_module()
    backbone = Backbone(module, transform=transform, device="cpu")
    assert module.training
    assert module[0].weight.requires_grad
    expected = torch.cat([module.eval()(transform(x)[None]).flatten(1) for x in IMAGES]).detach()
    nn.init.zeros_(module[0].weight)  # Training the original must not affect the backbone.
    assert_embeddings_equal(backbone, expected)


def test_dtype_selects_autocast():
    module = create_module()
    expected, int8_result, bfloat16_result = (
        Backbone(module, transform=TRANSFORM, dtype=dtype).embed(IMAGES)
        for dtype in (None, torch.int8, torch.bfloat16)
    )
    assert torch.equal(int8_result, expected)
    assert not torch.equal(bfloat16_result, expected)
    torch.testing.assert_close(bfloat16_result, expected, atol=0.01, rtol=0)


def test_module_runs_only_in_the_calling_thread():
    module, thread_ids = create_module(), set()
    module.register_forward_hook(lambda *_: thread_ids.add(threading.get_ident()))
    assert len(Backbone(module, transform=TRANSFORM).embed(IMAGES * 30)) == 90
    assert thread_ids == {threading.get_ident()}


@pytest.mark.parametrize("prefix", ["", "hf-hub:"])
def test_repository_name_selects_its_library(tmp_path, monkeypatch, prefix):
    def download_file(repository, filename, **options):
        assert repository == "owner/model"
        if not (tmp_path / filename).exists():
            raise EntryNotFoundError(filename)
        return str(tmp_path / filename)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_file)
    with pytest.raises(ValueError, match="unknown backbone"):
        Backbone(f"{prefix}owner/model")
    expected = Backbone(write_timm_model(tmp_path))
    create_model = timm.create_model
    names = {"hf-hub:owner/model": f"local-dir:{tmp_path}"}
    monkeypatch.setattr(timm, "create_model", lambda x, **kwargs: create_model(names[x], **kwargs))
    assert Backbone(f"{prefix}owner/model").spec.digest == expected.spec.digest


@pytest.mark.parametrize("resize_mode", [None, "squash"])
@pytest.mark.parametrize("library", MODEL_WRITERS)
def test_saved_owl_reloads_and_checks_its_backbone(tmp_path, library, resize_mode):
    MODEL_WRITERS[library](tmp_path)
    owl = Owl(Backbone(tmp_path, resize_mode=resize_mode))
    owl.fit(*make_labeled_images(["red", "green", "blue"], 8)).save(tmp_path / "model.owl")
    images, labels = make_labeled_images(["red", "green", "blue"], 3, seed=1)
    restored = fastowl.load(tmp_path / "model.owl")
    assert restored.predict(images).labels == labels
    assert torch.equal(restored.loaded_backbone.embed(IMAGES), owl.loaded_backbone.embed(IMAGES))
    assert restored.loaded_backbone.execution_context == owl.backbone_spec.get_execution_context()
    MODEL_WRITERS[library](tmp_path)
    with pytest.raises(ValueError, match="different weights"):
        fastowl.load(tmp_path / "model.owl").predict(IMAGES)


@pytest.mark.parametrize(
    ("library", "expected_digests"),
    [
        ("timm", ["8ddb82de7d9e3a3b", "1b0edc966da9acf9"]),
        ("open_clip", ["cbe52b0178125557", "5a3f5a9957ff14e3"]),
        ("transformers", ["401a91571ff85d6d", "3db15b2c08024d93"]),
    ],
)
def test_digest_matches_saved_learners(tmp_path, library, expected_digests):
    MODEL_WRITERS[library](tmp_path)
    (path,) = tmp_path.glob("*.safetensors")
    save_file({key: torch.full_like(x, 1 / 64) for key, x in load_file(path).items()}, path)
    digests = [Backbone(tmp_path, resize_mode=mode).spec.digest for mode in (None, "squash")]
    assert digests == expected_digests


def test_module_digest_matches_saved_learners():
    module = nn.Sequential(nn.BatchNorm2d(3), nn.AdaptiveAvgPool2d(1))
    assert Backbone(module, transform=TRANSFORM).spec.digest == "5c6bfa7c54090ebb"


def test_saved_owl_needs_the_same_module_and_transform(tmp_path):
    module, path = create_module(), tmp_path / "model.owl"
    images, labels = make_labeled_images(["red", "blue"], 8)
    Owl(Backbone(module, transform=TRANSFORM)).fit(images, labels).save(path)
    restored = fastowl.load(path, backbone=Backbone(module, transform=TRANSFORM))
    assert restored.predict(images).labels == labels
    with pytest.raises(ValueError, match=r"Sequential module.*backbone=Backbone\(module"):
        fastowl.load(path).predict(images)
    squash = v2.Compose([v2.Resize((20, 20)), TO_TENSOR])
    for other_module, transform in [(create_module(), TRANSFORM), (module, squash)]:
        with pytest.raises(ValueError, match="different weights"):
            fastowl.load(path, backbone=Backbone(other_module, transform=transform)).predict(images)


def test_fingerprint_depends_on_the_code_of_a_module():
    layers = nn.AdaptiveAvgPool2d(1), nn.AdaptiveMaxPool2d(1), nn.AdaptiveAvgPool2d(1)
    first, second, third = (
        Backbone(nn.Sequential(layer), transform=TRANSFORM).execution_context for layer in layers
    )
    assert first == third != second


def test_auto_adaptation_is_skipped(monkeypatch):
    monkeypatch.setattr("fastowl.learners.owl.finetuning.FinetuneSplit.has_enough_samples", True)
    images, labels = make_labeled_images(["red", "blue"], 20)
    owl = Owl(Backbone(create_module(), transform=TRANSFORM)).fit(images, labels)
    assert owl.predict(images).labels == labels


@pytest.mark.parametrize(
    "call",
    [
        lambda backbone, data: backbone.attend(IMAGES),
        lambda backbone, data: backbone.heat_map(IMAGES[0]),
        lambda backbone, data: Owl(backbone, adapt=True).fit(*data),
        lambda backbone, data: Happy(backbone).fit(*data),
        lambda backbone, data: DMCL(backbone).fit(*data),
        lambda backbone, data: FineFMPL(backbone).fit(*data),
    ],
    ids=["attend", "heat_map", "adapt", "Happy", "DMCL", "FineFMPL"],
)
def test_feature_that_needs_a_vit_raises(call):
    backbone = Backbone(create_module(), transform=TRANSFORM)
    with pytest.raises(ValueError, match=r"needs a plain ViT.*Sequential"):
        call(backbone, make_labeled_images(["red", "blue"], 6))


class RandomModule(nn.Module):
    def forward(self, pixels):
        return torch.rand(len(pixels), 8)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"transform": None}, "needs transform"),
        ({"name": "dinov2-s14"}, "transform applies only to an nn.Module"),
        ({"resize_mode": "squash"}, "do not apply to an nn.Module"),
        ({"transform": v2.Resize(8)}, r"\(3, H, W\), got Image"),
        ({"transform": v2.ToImage()}, "got a torch.uint8 tensor"),
        ({"transform": v2.Compose([v2.RandomCrop(8), TO_TENSOR])}, "transform must be determ"),
        ({"name": nn.Conv2d(3, 4, 1)}, r"to \(3, D\), got .* \(3, 4, 20, 20\)"),
        ({"name": nn.Conv2d(1, 4, 1)}, r"\(3, 3, 20, 20\) to \(3, D\), but raised"),
        ({"name": RandomModule()}, "model must be deterministic"),
    ],
)
def test_invalid_module_or_transform_raises(arguments, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        Backbone(**{"name": create_module(), "transform": TRANSFORM} | arguments)


def test_missing_transformers_names_the_extra(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"model_type": "resnet"}')
    monkeypatch.setattr("fastowl.backbones.transformers_model.find_spec", lambda name: None)
    with pytest.raises(ValueError, match=r"fastowl\[transformers\]"):
        Backbone(tmp_path)


def test_incomplete_transformers_checkpoint_raises(tmp_path):
    write_transformers_model(tmp_path)
    tensors = {key: x.clone() for key, x in load_file(tmp_path / "model.safetensors").items()}
    del tensors["resnet.embedder.embedder.convolution.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(WeightsError, match=r"lacks .*convolution\.weight"):
        Backbone(tmp_path)


def test_code_in_a_model_directory_is_not_run(tmp_path, monkeypatch):
    write_transformers_model(tmp_path)
    marker = tmp_path / "marker"
    (tmp_path / "custom.py").write_text(f"open({str(marker)!r}, 'w').close()")
    auto_map = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "x", "auto_map": auto_map}))
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    with pytest.raises(WeightsError, match="custom code"):
        Backbone(tmp_path)
    assert not marker.exists()


def test_attention_kernel_in_a_configuration_is_ignored(tmp_path):
    expected = write_transformers_model(tmp_path, "vit")(IMAGES)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"attn_implementation": "unknown"}))
    assert_embeddings_equal(Backbone(tmp_path, device="cpu"), expected)


@pytest.mark.parametrize("library", MODEL_WRITERS)
def test_pickled_code_is_not_run(tmp_path, library):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "marker",)

    MODEL_WRITERS[library](tmp_path)
    (weights_path,) = tmp_path.glob("*.safetensors")
    torch.save({"weight": Payload()}, weights_path)
    filename = "open_clip_pytorch_model.bin" if library == "open_clip" else "pytorch_model.bin"
    shutil.move(weights_path, tmp_path / filename)
    with pytest.raises(WeightsError):
        Backbone(tmp_path)
    assert not (tmp_path / "marker").exists()
