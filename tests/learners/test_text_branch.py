import pytest
import torch
import torch.nn.functional as F

from fastowl.learners.cgcd.fusion import FUSION_FACTORIES
from fastowl.learners.cgcd.prompt_generator import (
    PromptGenerator,
    build_class_prompts,
    compute_text_loss,
)


def test_text_loss_matches_equations_7_and_8():
    text, class_embeddings = F.normalize(torch.randn(6, 8)), F.normalize(torch.randn(4, 8))
    targets = torch.tensor([0, 1, 2, 3, 0, 1])
    exp_logits, is_target = (text @ class_embeddings.T).exp(), F.one_hot(targets).bool()
    contrastive_loss = -(exp_logits[is_target] / (exp_logits * ~is_target).sum(1)).log().mean()
    squared_error = (class_embeddings[targets] - text).square().sum(1).mean()
    actual = compute_text_loss(text, class_embeddings, targets)
    torch.testing.assert_close(actual, contrastive_loss + squared_error)


def test_class_prompts_include_coarse_labels():
    assert build_class_prompts(["grand_piano", 3], {"grand_piano": "instrument"}) == [
        "a photo of grand piano, which is a type of instrument",
        "a photo of 3",
    ]


def test_generated_token_replaces_the_class_name(tiny_clip):
    prompt_generator = PromptGenerator(
        tiny_clip.text_encoder, True, torch.float32, torch.Generator()
    )
    actual = prompt_generator(torch.randn(2, 32, device=tiny_clip.device))
    torch.testing.assert_close(actual, tiny_clip.text_encoder.encode(["a photo of something"] * 2))


@pytest.mark.parametrize("name", ["adaptive", "cross-attention"])
def test_learned_fusion_starts_as_the_average_with_nonzero_gradients(name):
    visual, text = F.normalize(torch.randn(2, 5, 8), dim=2)
    fusion = FUSION_FACTORIES[name](8)
    fused = fusion(visual, text)
    torch.testing.assert_close(fused, (visual + text) / 2)
    (fused * visual).sum().backward()
    assert all(parameter.grad.any() for parameter in fusion.parameters())
