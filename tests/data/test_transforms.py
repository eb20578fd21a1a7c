import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from fastowl.data.transforms import ImageTransform, View, ViewGeometry
from tests.factories import make_noise_image

RESIZE_MODES = ["shortest", "longest", "squash"]


def make_transform(resize_mode, crop_fraction=1.0):
    return ImageTransform(16, crop_fraction, Image.Resampling.BICUBIC, resize_mode, (1, 2, 3))


@pytest.mark.parametrize(
    ("resize_mode", "resized_size", "crop_offset", "crop_box"),
    [
        ("shortest", (32, 16), (8, 0), (20, 0, 60, 40)),
        ("longest", (16, 8), (0, -4), (0, -20, 80, 60)),
        ("squash", (16, 16), (0, 0), (0, 0, 80, 40)),
    ],
)
def test_center_crop_geometry(resize_mode, resized_size, crop_offset, crop_box):
    transform = make_transform(resize_mode)
    expected = ViewGeometry((0, 0, 80, 40), resized_size, crop_offset, flip=False)
    assert transform.compute_geometry((80, 40)) == expected
    assert transform.get_crop_box(80, 40) == crop_box


@settings(max_examples=200)
@given(
    st.tuples(st.integers(1, 5000), st.integers(1, 5000)),
    st.sampled_from(RESIZE_MODES),
    st.none() | st.integers(0, 2**32),
    st.booleans(),
)
def test_geometry_is_deterministic_and_in_bounds(
    image_size, resize_mode, seed, random_resized_crop
):
    transform = make_transform(resize_mode, 0.9)
    geometry = transform.compute_geometry(image_size, seed, random_resized_crop)
    assert geometry == transform.compute_geometry(image_size, seed, random_resized_crop)
    for axis in (0, 1):
        start, stop = geometry.source_box[axis::2]
        assert 0 <= start < stop <= image_size[axis] + 1e-9
        margin = geometry.resized_size[axis] - transform.size
        assert margin >= 0 or resize_mode == "longest"
        assert min(0, margin) <= geometry.crop_offset[axis] <= max(0, margin)
        assert geometry.resized_size[axis] <= 40 * transform.size


def test_render_geometry_crops_pads_and_flips():
    image = make_noise_image(30, 10)
    geometry = ViewGeometry((0, 0, 30, 10), (30, 10), (5, -2), flip=True)
    expected = np.full((16, 16, 3), (1, 2, 3), np.uint8)
    expected[2:12] = np.asarray(image)[:, 5:21][:, ::-1]
    actual = make_transform("longest").render_geometry(image, geometry)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("random_resized_crop", [False, True])
@pytest.mark.parametrize("resize_mode", RESIZE_MODES)
def test_seeds_give_different_views(resize_mode, random_resized_crop):
    transform, image = make_transform(resize_mode), make_noise_image(80, 40)
    views = {
        transform.transform_view(View(image, seed, random_resized_crop)).tobytes()
        for seed in range(20)
    }
    assert len(views) >= 10
    flips = {
        transform.compute_geometry(image.size, seed, random_resized_crop).flip for seed in range(20)
    }
    assert flips == {False, True}


@given(
    size=st.tuples(st.integers(1, 3000), st.integers(1, 90)),
    is_portrait=st.booleans(),
    seed=st.none() | st.integers(0, 999),
    random_resized_crop=st.booleans(),
)
def test_crop_stays_within_image_bounds(size, is_portrait, seed, random_resized_crop):
    image = Image.new("RGB", size[::-1] if is_portrait else size, (200, 100, 50))
    pixels = ImageTransform(32, 0.9, Image.Resampling.BICUBIC).transform_view(
        View(image, seed, random_resized_crop)
    )
    assert pixels.shape == (32, 32, 3)
    assert (pixels == (200, 100, 50)).all()
