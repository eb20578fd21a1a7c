import sys
from functools import partial

import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image

from fastowl import Backbone
from fastowl.backbones import convert
from fastowl.backbones.last_block import LastBlock
from fastowl_kernels import has_onednn
from fastowl_kernels.hardware import has_vnni, is_avx2_cpu
from tests.backbones.references import embed_with_open_clip, embed_with_timm
from tests.factories import make_color_images, make_noise_image, write_tiny_clip

IMAGES = [make_noise_image(*size) for size in [(48, 40), (33, 71), (90, 31), (20, 20)]]


def assert_embeddings_match(directory, expected):
    actual = Backbone(directory, dtype=torch.float32).embed(IMAGES).cpu()
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "preprocessing",
    [
        {},
        {"resize_mode": "squash", "interpolation": "bilinear"},
        {"resize_mode": "longest"},
        {"resize_mode": "longest", "fill_color": 127},
    ],
    ids=str,
)
def test_float32_matches_open_clip(tmp_path, preprocessing):
    write_tiny_clip(tmp_path, **preprocessing)
    assert_embeddings_match(tmp_path, embed_with_open_clip(IMAGES, f"local-dir:{tmp_path}"))


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"reg_tokens": 2, "no_embed_class": True},
        {"pre_norm": True, "qkv_bias": False},
        {"pretrained": {"crop_mode": "squash"}},
        {"pretrained": {"crop_mode": "border"}},
    ],
    ids=["layer-scale", "registers", "pre-norm", "squash", "border"],
)
def test_float32_matches_timm(make_tiny_timm_directory, overrides):
    directory = make_tiny_timm_directory(**overrides)
    assert_embeddings_match(directory, embed_with_timm(IMAGES, f"local-dir:{directory}", 32))


@pytest.mark.parametrize("library", ["timm", "open_clip"])
def test_last_block_matches_full_block_in_float64(request, library):
    if library == "timm":
        directory = request.getfixturevalue("make_tiny_timm_directory")()
        model = timm.create_model(f"local-dir:{directory}", pretrained=True).double()
        config = convert.read_timm_config(model)
        weights = convert.convert_timm_vision(model.state_dict(keep_vars=True), config)
        full_block, final_norm = model.blocks[-1], model.norm
    else:
        directory = request.getfixturevalue("tiny_clip_directory")
        model = pytest.importorskip("open_clip").create_model(f"local-dir:{directory}").double()
        config = convert.read_open_clip_config(model)
        weights = convert.convert_open_clip_vision(model.state_dict(keep_vars=True), config)
        full_block, final_norm = model.visual.transformer.resblocks[-1], model.visual.ln_post
    last_block = LastBlock(weights)
    x = torch.randn(5, 17, 48, dtype=torch.float64, requires_grad=True)
    grad_output = torch.randn(5, 48, dtype=torch.float64)

    expected = final_norm(full_block(x))[:, 0]
    # Conversion does not copy, so these are the full block's parameters in `LastBlock`'s order.
    reference_parameters = [*weights.blocks[-1].parameters(), *weights.final_norm.parameters()]
    normalized_tokens = F.layer_norm(x, (48,), eps=last_block.block.attention_norm.eps)
    actual = last_block(torch.cat([x[:, :1], normalized_tokens], dim=1))
    torch.testing.assert_close(actual, expected, atol=1e-12, rtol=0)
    torch.testing.assert_close(
        torch.autograd.grad(actual, [x, *last_block.parameters()], grad_output),
        torch.autograd.grad(expected, [x, *reference_parameters], grad_output),
        atol=1e-11,
        rtol=0,
    )


@pytest.mark.parametrize(
    "sentences",
    [["a photo of a dog", "a photo of a grand piano.", "a photo of"], ["cat"], ["", "x " * 90]],
)
def test_text_encoder_matches_open_clip(tiny_clip, tiny_clip_directory, sentences):
    open_clip = pytest.importorskip("open_clip")
    model = open_clip.create_model(f"local-dir:{tiny_clip_directory}").eval()
    expected = model.encode_text(open_clip.tokenize(sentences))
    torch.testing.assert_close(
        tiny_clip.text_encoder.encode(sentences).cpu(), expected, atol=1e-5, rtol=0
    )


def test_embed_preserves_order_across_batches(tiny_clip):
    images = [image for color in ("red", "green", "blue") for image in make_color_images(color, 25)]
    batched_embeddings = tiny_clip.embed(images)
    single_embeddings = torch.cat([tiny_clip.embed([images[index]]) for index in (0, 33, 74)])
    assert torch.cdist(single_embeddings, batched_embeddings).argmin(1).tolist() == [0, 33, 74]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
def test_cpu_trunk_uses_the_fastest_library(tiny_clip_directory, dtype):
    capabilities = torch.cpu.get_capabilities()
    cpu_flags = ["avx512_bf16", "amx_bf16"] if dtype == torch.bfloat16 else ["avx2"]
    if capabilities["architecture"] != "x86_64" or not any(capabilities[x] for x in cpu_flags):
        pytest.skip(f"needs one of {cpu_flags}")
    assert has_onednn(dtype)
    operator = "mkldnn::_linear_pointwise"
    if dtype == torch.int8:
        is_convolution = is_avx2_cpu() and not has_vnni()
        operator = "onednn::qconv_pointwise" if is_convolution else "onednn::qlinear_pointwise"
    elif dtype == torch.float32 and is_avx2_cpu() and sys.platform == "linux":
        operator = "aten::addmm"
    trunk = Backbone(tiny_clip_directory, device="cpu", dtype=dtype).trunk
    with torch.profiler.profile(acc_events=True) as profile:
        trunk(torch.zeros(1, 32, 32, 3, dtype=torch.uint8))
    call_count = sum(event.name == operator for event in profile.events())
    assert call_count >= 4 * (len(trunk.blocks) - 1)


@pytest.mark.parametrize(
    ("name", "embed_with_library"),
    [
        ("clip-vit-b16", partial(embed_with_open_clip, name="ViT-B-16-quickgelu", tag="openai")),
        ("dino-vit-b16", partial(embed_with_timm, name="vit_base_patch16_224.dino", size=224)),
        ("dinov2-s14", partial(embed_with_timm, name="vit_small_patch14_dinov2.lvd142m", size=224)),
        ("dinov2-b14", partial(embed_with_timm, name="vit_base_patch14_dinov2.lvd142m", size=224)),
    ],
    ids=["clip-vit-b16", "dino-vit-b16", "dinov2-s14", "dinov2-b14"],
)
def test_builtin_matches_library_on_real_images(
    real_data_directory, tmp_path, name, embed_with_library
):
    paths = sorted((real_data_directory / "caltech50").glob("*/*.jpg"))[::400]
    # This JPEG is large enough to be decoded at reduced size.
    Image.open(paths[1]).resize((4001, 2999), Image.Resampling.LANCZOS).save(tmp_path / "large.jpg")
    paths.append(tmp_path / "large.jpg")
    expected = embed_with_library(map(Image.open, paths))
    min_cosines = {None: 0.999}
    if has_onednn(torch.int8):
        # Without VNNI the weights' step is 1.3 times as large, so its squared error is 1.7 times.
        min_cosines[torch.int8] = 0.997 if has_vnni() else 0.995
    for dtype, min_cosine in min_cosines.items():
        actual = Backbone(name, dtype=dtype).embed(paths).cpu()
        assert torch.cosine_similarity(actual, expected).min() > min_cosine
