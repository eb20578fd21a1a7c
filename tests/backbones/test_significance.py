import numpy as np
import pytest
import timm
import torch
from PIL import Image

from fastowl import Backbone
from fastowl.data.transforms import View
from fastowl.ops import reference
from tests.factories import make_color_images


def test_paper_significance_matches_dense_rollout(make_tiny_timm_directory):
    directory, images = (
        make_tiny_timm_directory(reg_tokens=2, no_embed_class=True),
        make_color_images("red", 3),
    )
    backbone = Backbone(directory, dtype=torch.float32, device="cpu")
    model = timm.create_model(f"local-dir:{directory}", pretrained=True).eval()
    projections = []
    for block in model.blocks[:-1]:
        block.attn.qkv.register_forward_hook(lambda _, __, out: projections.append(out))
    pixels = torch.tensor(
        np.stack([backbone.transform.transform_view(View(image)) for image in images])
    )
    model(((pixels / 255 - 0.5) / 0.5).permute(0, 3, 1, 2))
    queries, keys, _ = torch.stack(projections).unflatten(3, (3, 3, -1)).permute(3, 0, 1, 4, 2, 5)
    patches = reference.attention_rollout(queries, keys)[:, :, 3:]
    expected = (patches / patches.sum(2, keepdim=True)).mean(1).view(3, 4, 4)

    output = backbone.attend(images, paper=True)
    torch.testing.assert_close(output.significance, expected.detach(), atol=1e-5, rtol=0)
    torch.testing.assert_close(output.embeddings, backbone.embed(images), atol=1e-4, rtol=0)


def test_heat_map_preserves_aspect_ratio(tiny_clip, tmp_path):
    tiny_clip.heat_map(make_color_images("red", 1)[0], tmp_path / "heat.png", size=96)
    assert Image.open(tmp_path / "heat.png").size == (96, 80)


@pytest.mark.parametrize("name", ["clip-vit-b16", "dinov2-s14"])
def test_rollout_localizes_object(real_data_directory, name):
    scenes = []
    for path in sorted((real_data_directory / "caltech50").glob("*/*.jpg"))[::600]:
        scenes.append(Image.new("RGB", (224, 224), "grey"))
        scenes[-1].paste(Image.open(path).resize((112, 112)), (112, 0))
    maps = Backbone(name).attend(scenes).significance
    half = maps.shape[1] // 2
    assert maps[:, :half, half:].sum((1, 2)).min() > 0.4  # A uniform map gives 0.25.
