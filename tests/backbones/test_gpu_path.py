"""The fused trunk and the input pipeline, on a GPU or else in Triton's interpreter."""

import copy
import io

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from fastowl import Backbone
from fastowl.backbones import gpu_input
from fastowl.data import images, jpeg
from fastowl.data.images import LazyImage, UnreadableImageError
from fastowl.data.transforms import ImageTransform, View
from tests.factories import make_color_images
from tests.kernels.interpreter import use_interpreter

pytest.importorskip("torchcodec")

HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


@pytest.fixture
def device(monkeypatch):
    if not HAS_GPU:
        use_interpreter(monkeypatch)
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


def make_noise_image(width, height):
    return Image.fromarray(
        np.random.default_rng(0).integers(256, size=(height, width, 3), dtype="B")
    )


def encode_jpeg(image, **options):
    file = io.BytesIO()
    image.save(file, "JPEG", **options)
    return file.getvalue()


def render_views(views, transform, device, batch_size=3):
    render = gpu_input.render_batches if HAS_GPU else gpu_input.decode_and_resize
    return torch.cat(list(render(views, transform, device, batch_size))).cpu()


@settings(max_examples=12)
@given(
    sizes=st.lists(st.tuples(st.integers(1, 130), st.integers(1, 130)), min_size=1, max_size=2),
    size=st.sampled_from([16, 35]),
    crop_fraction=st.sampled_from([1.0, 0.875]),
    resample=st.sampled_from([Image.BICUBIC, Image.BILINEAR, Image.LANCZOS]),
    resize_mode=st.sampled_from(["shortest", "longest", "squash"]),
    seed=st.integers(1, 100),
)
def test_views_match_pillow(device, sizes, size, crop_fraction, resample, resize_mode, seed):
    transform = ImageTransform(size, crop_fraction, resample, resize_mode, (200, 100, 7))
    sources = [make_noise_image(*image_size) for image_size in sizes]
    augmentations = [(None, False), (seed, False), (seed, True)]
    views = [View(source, *augmentation) for augmentation in augmentations for source in sources]
    errors = (render_views(views, transform, device).int() - transform.transform_batch(views)).abs()
    # Pillow's weights are fixed-point numbers, so a value near a half can round the other way.
    assert errors.max() <= 1


@pytest.mark.parametrize("image_size", [(201, 150), (32, 32)])
def test_nearly_every_pixel_equals_pillows(device, image_size):
    views, transform = [View(make_noise_image(*image_size))], ImageTransform(56, 1.0, Image.BICUBIC)
    assert (
        render_views(views, transform, device) != transform.transform_batch(views)
    ).float().mean() < 1e-3


def test_a_large_jpeg_is_decoded_on_the_device(device):
    coarse_image = make_noise_image(12, 9).resize((400, 300), Image.BICUBIC)
    content, transform = encode_jpeg(coarse_image), ImageTransform(16, 1.0, Image.BICUBIC)
    view = View(LazyImage("photo.jpg", lambda: content))
    image = images.decode_to_tensor(view.source, transform.get_decode_side(view), device)
    assert (image.shape, image.device) == ((300, 400, 3), device)
    expected = transform.transform_batch([view]).float()
    resized = gpu_input.resize_image(image, [transform.compute_geometry((400, 300))], transform)
    for actual in (resized.cpu(), render_views([view], transform, device)):
        assert (actual - expected).abs().mean() < 1


def test_an_image_is_read_once_for_all_its_views(device):
    content, reads = encode_jpeg(make_noise_image(40, 30)), []
    source = LazyImage("photo.jpg", lambda: reads.append(1) or content)
    views = [View(source, seed or None) for seed in range(3)]
    assert len(render_views(views, ImageTransform(16, 1.0, Image.BICUBIC), device)) == 3
    assert len(reads) == 1


@given(
    size=st.tuples(st.integers(1, 70), st.integers(1, 70)),
    mode=st.sampled_from(["RGB", "L", "CMYK"]),
    subsampling=st.sampled_from([0, 1, 2]),
    progressive=st.booleans(),
    orientation=st.sampled_from([None, 1, 1, 3, 6, 7]),
    min_side=st.sampled_from([8, 100, 100]),
)
@settings(max_examples=60)
def test_jpeg_pixels_do_not_depend_on_the_decoder(
    size, mode, subsampling, progressive, orientation, min_side
):
    exif = Image.Exif()
    if orientation:
        exif[ExifTags.Base.Orientation] = orientation
    image = make_noise_image(*size).convert(mode)
    content = encode_jpeg(image, subsampling=subsampling, progressive=progressive, exif=exif)
    is_plain = mode != "CMYK" and orientation in (None, 1)
    assert jpeg.read_plain_size(content) == (size if is_plain else None)
    source = LazyImage("photo.jpg", lambda: content)
    assert np.array_equal(
        images.decode_to_tensor(source, min_side), images.decode_image(source, min_side)
    )


@pytest.mark.parametrize("length", [0, 3, 100, 700, -100])
def test_a_truncated_jpeg_is_named(device, length):
    content = encode_jpeg(make_noise_image(64, 64))[:length]
    views = [View(make_noise_image(20, 20)), View(LazyImage("cut.jpg", lambda: content))]
    with pytest.raises(UnreadableImageError, match=r"cut\.jpg"):
        render_views(views, ImageTransform(16, 1.0, Image.BICUBIC), device)


@pytest.mark.parametrize("model", ["clip", "timm"])
def test_fused_trunk_is_as_accurate_as_plain_half_precision(request, monkeypatch, model):
    directory = request.getfixturevalue(
        "make_tiny_timm_directory" if model == "timm" else "tiny_clip_directory"
    )
    directory = directory(patch_size=4) if model == "timm" else directory
    inputs = [*make_color_images("red", 1), make_noise_image(50, 40)]

    def compute_outputs(**options):
        backbone = Backbone(directory, **options)
        outputs = backbone.embed(inputs), *backbone.attend(inputs, paper=True)
        return [output.cpu() for output in outputs]

    expected = compute_outputs(device="cpu", dtype=torch.float32)
    dtype = torch.bfloat16
    unfused = compute_outputs(device="cpu", dtype=dtype)
    fused = compute_outputs(device=request.getfixturevalue("device"), dtype=dtype)
    for actual, plain, exact in zip(fused, unfused, expected, strict=True):
        assert 0 < (actual - exact).norm() <= 2 * (plain - exact).norm()


@needs_gpu
def test_captured_trunk_equals_the_uncaptured_one(tiny_clip_directory):
    backbone, inputs = Backbone(tiny_clip_directory), make_color_images("red", 300)
    expected = backbone.embed(inputs)
    assert backbone.trunk.graph.runner is None
    actual = backbone.embed(inputs * 8)
    assert backbone.trunk.graph.runner is not None
    assert torch.equal(actual[:256], expected[:256])
    torch.testing.assert_close(actual[-300:], expected, rtol=0.02, atol=0.02)
    assert torch.equal(copy.deepcopy(backbone).embed(inputs), expected)


@needs_gpu
def test_one_error_names_every_unreadable_image(tiny_clip_directory, tmp_path):
    inputs = [
        *make_color_images("red", 300),
        tmp_path / "a.jpg",
        *make_color_images("red", 300),
        tmp_path / "b.jpg",
    ]
    for name in ("a.jpg", "b.jpg"):
        (tmp_path / name).write_bytes(b"not an image")
    with pytest.raises(UnreadableImageError, match=r"(?s)a\.jpg.*b\.jpg"):
        Backbone(tiny_clip_directory).embed(inputs)
