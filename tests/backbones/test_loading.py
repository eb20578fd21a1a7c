import errno
import shutil

import pytest
import timm
import torch
from huggingface_hub import hf_hub_download

import fastowl
from fastowl import Backbone, Owl
from fastowl.backbones.errors import WeightsError
from fastowl.backbones.loading import load_pretrained
from fastowl.backbones.registry import PRETRAINED_CONFIGS
from tests.backbones.references import embed_with_timm
from tests.factories import make_labeled_images, make_noise_image, write_tiny_clip, write_tiny_timm

IMAGES = [make_noise_image(90, 31, seed) for seed in range(3)]
TIMM_CLIP = "vit_base_patch16_clip_224"


def get_activations(model):
    return {block.activation for block in model.vision.blocks + model.text.blocks}


def test_loading_preserves_rng_state(tiny_clip_directory):
    state = torch.get_rng_state()
    Backbone(tiny_clip_directory)
    assert torch.equal(state, torch.get_rng_state())


def test_digest_matches_release_0_3(tiny_clip, make_tiny_timm_directory):
    assert tiny_clip.spec.digest == "3cb7964af55a866c"
    assert Backbone(make_tiny_timm_directory()).spec.digest == "c6ded9a6d59174ad"


def test_fingerprint_depends_on_weights_activation_and_resize_mode(tiny_clip_directory, tmp_path):
    modified = Backbone(tiny_clip_directory)
    modified.weights.blocks[-1].mlp_out.bias[0] += 1
    backbones = [
        Backbone(tiny_clip_directory),
        modified,
        Backbone(tiny_clip_directory, activation="gelu"),
        Backbone(write_tiny_clip(tmp_path, resize_mode="squash")),
        Backbone(write_tiny_clip(tmp_path, resize_mode="longest")),
        Backbone(write_tiny_clip(tmp_path, resize_mode="longest", fill_color=255)),
    ]
    assert len({backbone.execution_context.fingerprint for backbone in backbones}) == len(backbones)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"name": "clip-b16"}, r"unknown backbone 'clip-b16'.*clip-vit-b16"),
        ({"name": "ViT-B-32"}, r"needs weights=.*openai"),
        ({"activation": "relu"}, r"activation must be .*'relu'"),
    ],
)
def test_invalid_argument_raises(arguments, expected_message):
    pytest.importorskip("open_clip")
    with pytest.raises(ValueError, match=expected_message):
        Backbone(**arguments)


def test_explicit_activation_applies_to_both_encoders(tiny_clip_directory, tmp_path):
    expected = Backbone(write_tiny_clip(tmp_path, quick_gelu=False))
    actual = Backbone(tiny_clip_directory, activation="gelu")
    assert torch.equal(actual.embed(IMAGES), expected.embed(IMAGES))
    assert torch.equal(
        actual.text_encoder.encode(["an owl"]), expected.text_encoder.encode(["an owl"])
    )


@pytest.mark.parametrize(
    ("tag", "architecture"),
    [
        ("openai", "vit_base_patch16_clip_quickgelu_224"),
        ("metaclip_400m", "vit_base_patch16_clip_quickgelu_224"),
        ("dfn2b", "vit_base_patch16_clip_quickgelu_224"),
        ("openai_ft_in1k", TIMM_CLIP),
        ("laion2b", TIMM_CLIP),
    ],
)
def test_timm_tag_selects_activation(make_tiny_timm_directory, tag, architecture):
    directory = make_tiny_timm_directory(
        architecture=TIMM_CLIP, pretrained={"tag": tag, "crop_pct": 1.0}
    )
    reference = make_tiny_timm_directory(architecture=architecture, pretrained={"crop_pct": 1.0})
    expected = embed_with_timm(IMAGES, f"local-dir:{reference}", 32)
    actual = Backbone(directory, dtype=torch.float32).embed(IMAGES).cpu()
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("library", "name"), [("open_clip", "ViT-B-32"), ("timm", TIMM_CLIP)])
def test_ambiguous_checkpoint_requires_activation(tmp_path, monkeypatch, library, name):
    module = pytest.importorskip(library)
    if library == "timm":
        tiny_model = timm.create_model(f"local-dir:{write_tiny_timm(tmp_path)}", pretrained=True)
    else:
        tiny_model = module.create_model(f"local-dir:{write_tiny_clip(tmp_path, quick_gelu=False)}")
    monkeypatch.setattr(module, "create_model", lambda *args, **kwargs: tiny_model)
    with pytest.raises(ValueError, match=r"finetuned\.pt.*activation='quick_gelu'"):
        Backbone(name, weights="finetuned.pt")
    for activation in ("gelu", "quick_gelu"):
        backbone = Backbone(name, weights="finetuned.pt", activation=activation)
        assert backbone.weights.activation == activation
        assert backbone.spec.load_backbone().spec == backbone.spec


def test_openai_weights_are_recognized_in_a_renamed_file(real_data_directory, tmp_path):
    builtin = PRETRAINED_CONFIGS["clip-vit-b16"]
    checkpoint = tmp_path / "model.safetensors"
    checkpoint.symlink_to(hf_hub_download(builtin.repository, builtin.filename))
    model = load_pretrained("ViT-B-16", str(checkpoint))
    assert get_activations(model) == {"quick_gelu"}
    assert model.vision.digest == load_pretrained("clip-vit-b16").vision.digest


@pytest.mark.parametrize("is_backbone_passed", [False, True])
@pytest.mark.parametrize(
    "pretrained",
    [{"crop_mode": "squash"}, {"tag": "openai"}, {"crop_mode": "border", "tag": "openai"}],
    ids=str,
)
def test_saved_learner_keeps_transform_and_activation(tmp_path, pretrained, is_backbone_passed):
    # Release 0.3 ignored these entries, which is equivalent to fitting without them.
    learner = Owl(Backbone(write_tiny_timm(tmp_path, TIMM_CLIP)))
    learner.fit(*make_labeled_images(["red", "blue"], 6)).save(tmp_path / "model.owl")
    expected = learner.loaded_backbone.embed(IMAGES)
    current_backbone = Backbone(write_tiny_timm(tmp_path, TIMM_CLIP, pretrained))

    backbone = current_backbone if is_backbone_passed else None
    restored = fastowl.load(tmp_path / "model.owl", backbone=backbone)
    assert torch.equal(restored.loaded_backbone.embed(IMAGES), expected)
    assert not torch.equal(current_backbone.embed(IMAGES), expected)


def test_match_digest_ignores_other_weights(tiny_clip, make_tiny_timm_directory):
    assert tiny_clip.match_digest(Backbone(make_tiny_timm_directory()).spec.digest) is tiny_clip


def assert_local_error(expected_message, *args, **kwargs):
    with pytest.raises(WeightsError, match=expected_message) as error:
        Backbone(*args, **kwargs)
    assert "connection" not in str(error.value)


def test_directory_without_weights_is_a_local_error(tiny_clip_directory, tmp_path):
    shutil.copy(tiny_clip_directory / "open_clip_config.json", tmp_path)
    assert_local_error(tmp_path.name, tmp_path)  # open_clip's default is to use random weights.


@pytest.mark.parametrize("content", [None, b"truncated"], ids=["missing", "corrupt"])
def test_bad_checkpoint_is_a_local_error(tmp_path, monkeypatch, content):
    checkpoint = tmp_path / "weights.safetensors"
    if content:
        checkpoint.write_bytes(content)
    assert_local_error(
        r"weights\.safetensors", "vit_tiny_patch16_224.augreg_in21k", weights=checkpoint
    )
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: str(checkpoint))
    assert_local_error(r"weights\.safetensors", "dinov2-s14")


def test_full_disk_during_download_is_a_local_error(monkeypatch):
    def raise_disk_full(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(timm, "create_model", raise_disk_full)
    assert_local_error("No space left", "vit_small_patch16_224.dino")


@pytest.mark.parametrize("name", ["dinov2-s14", "clip-vit-b16"])
def test_offline_download_suggests_checking_the_connection(tmp_path, monkeypatch, name):
    pytest.importorskip("open_clip")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(WeightsError, match=r"(?s)check the connection.*weights=FILE"):
        Backbone(name)


@pytest.mark.parametrize(
    ("name", "size"), [("clip-vit-b16", 96), ("dino-vit-b16", None), ("dinov2-s14", 112)]
)
def test_cached_builtin_loads_without_its_library(real_data_directory, monkeypatch, name, size):
    with monkeypatch.context() as patch:
        patch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
        expected = load_pretrained(name, None, size)
    monkeypatch.delattr(timm, "create_model")
    monkeypatch.delattr("open_clip.create_model")
    actual = load_pretrained(name, None, size)
    assert actual.vision.digest == expected.vision.digest
    assert actual.vision.final_norm.eps == expected.vision.final_norm.eps
    torch.testing.assert_close(actual.vision.position_embedding, expected.vision.position_embedding)
    if expected.text:
        torch.testing.assert_close(actual.text.encode(["an owl"]), expected.text.encode(["an owl"]))
