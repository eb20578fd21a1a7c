import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import fastowl
from fastowl import Backbone
from fastowl.backbones.layers.int8_block import apply_hadamard
from fastowl_kernels import has_onednn
from fastowl_kernels.inference import Int8Linear, self_attention
from tests.factories import make_labeled_images
from tests.learners.cases import KNOWN_COLORS, LEARNER_FACTORIES, NEW_COLORS, add_new_classes

needs_int8 = pytest.mark.skipif(not has_onednn(torch.int8), reason="needs AVX2")
IMAGES = make_labeled_images(KNOWN_COLORS, 3)[0]


@given(st.sampled_from([3, 20, 48, 384, 768]), st.integers(0, 99))
def test_hadamard_is_an_involution_and_commutes_with_layer_norm(embed_dim, seed):
    x = torch.randn(5, embed_dim, generator=torch.Generator().manual_seed(seed)) + 2
    torch.testing.assert_close(apply_hadamard(apply_hadamard(x)), x)
    torch.testing.assert_close(
        apply_hadamard(F.layer_norm(x, [embed_dim])), F.layer_norm(apply_hadamard(x), [embed_dim])
    )


@pytest.mark.parametrize("shift", [0, 200, -200])
def test_attention_handles_logits_outside_the_range_of_exp(shift):
    qkv = torch.randn(2, 9, 3, 2, 4, generator=torch.Generator().manual_seed(0)).round()
    qkv[:, :, 0, :, 0], qkv[:, :, 1, :, 0] = shift, 1
    expected = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), scale=1.0)
    actual = self_attention(qkv.flatten(2).bfloat16(), 2).float()
    torch.testing.assert_close(actual, expected.transpose(1, 2).flatten(2), atol=0.03, rtol=0)


@needs_int8
@given(st.sampled_from([1, 5, 200]), st.sampled_from([2, 7, 64, 384]), st.integers(0, 99))
def test_int8_linear_does_not_saturate_on_maximal_inputs(row_count, in_features, seed):
    generator = torch.Generator().manual_seed(seed)
    weight = torch.rand(48, in_features, generator=generator) - torch.linspace(0, 1, 48)[:, None]
    layer = Int8Linear(weight, zero_point=0)
    scales = layer.quantized_weight[1]
    expected = 255 * (weight / scales[:, None]).round().sum(1) * scales
    actual = layer(torch.full((row_count, in_features), 255.0), None, torch.float32)
    torch.testing.assert_close(actual, expected.expand_as(actual))


@needs_int8
@pytest.mark.parametrize("input_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("epilogue", ["none", "gelu", "swish"])
@pytest.mark.parametrize("is_convolution_allowed", [False, True])
def test_int8_linear_matches_dequantized_linear(
    monkeypatch, is_convolution_allowed, epilogue, input_dtype
):
    if not is_convolution_allowed:
        monkeypatch.setattr("fastowl_kernels.inference.int8.is_avx2_cpu", lambda: False)
    generator = torch.Generator().manual_seed(0)
    weight, bias = torch.randn(40, 24, generator=generator), torch.randn(40, generator=generator)
    x = (torch.rand(2, 9, 24, generator=generator) * 255 - 32).to(input_dtype)
    layer = Int8Linear(weight, 0.01, zero_point=32)
    scales = layer.quantized_weight[1][:, None]
    expected = F.linear(0.01 * x.float().round(), (weight / scales).round() * scales, bias)
    expected = {"none": torch.clone, "gelu": F.gelu, "swish": F.silu}[epilogue](expected)
    torch.testing.assert_close(layer(x, bias, torch.float32, epilogue), expected)


@needs_int8
def test_int8_matches_float32_independently_of_batch(tiny_clip_directory, make_tiny_timm_directory):
    for directory in (tiny_clip_directory, make_tiny_timm_directory()):
        float_backbone, int8_backbone = (
            Backbone(directory, device="cpu", dtype=x) for x in (torch.float32, torch.int8)
        )
        assert int8_backbone.execution_context.fingerprint.endswith("int8")
        embeddings = int8_backbone.embed(IMAGES)
        assert torch.cosine_similarity(embeddings, float_backbone.embed(IMAGES)).min() > 0.999
        torch.testing.assert_close(
            int8_backbone.embed(IMAGES[1:2]), embeddings[1:2], atol=2e-3, rtol=0
        )
        for actual, expected in zip(
            int8_backbone.attend(IMAGES), float_backbone.attend(IMAGES), strict=True
        ):
            assert torch.cosine_similarity(actual.flatten(1), expected.flatten(1)).min() > 0.999


@needs_int8
@pytest.mark.parametrize("learner_name", ["owl", "dmcl", "finefmpl"])
def test_int8_learner_loads_with_and_without_int8_support(
    tiny_clip_directory, tmp_path, monkeypatch, learner_name
):
    backbone = Backbone(tiny_clip_directory, device="cpu", dtype=torch.int8)
    add_new_classes(
        LEARNER_FACTORIES[learner_name](backbone).fit(*make_labeled_images(KNOWN_COLORS, 12))
    ).save(tmp_path / "a.owl")
    for has_int8 in (True, False):
        monkeypatch.setattr("fastowl.backbones.backbone.has_onednn", lambda _, x=has_int8: x)
        learner = fastowl.load(tmp_path / "a.owl")
        assert (
            learner.evaluate(*make_labeled_images(KNOWN_COLORS + NEW_COLORS, 4, seed=1)).all == 100
        )
        backbone = learner.loaded_backbone
        assert backbone.trunk.is_int8 == (has_int8 and backbone.device.type == "cpu")
        assert backbone.execution_context == learner.backbone_spec.get_execution_context()
