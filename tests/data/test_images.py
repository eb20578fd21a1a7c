import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from fastowl.data.images import decode_image, hash_image, validate_readable
from tests.data.helpers import encode_image
from tests.factories import make_color_images

RGB = Image.merge(
    "RGB", [Image.linear_gradient("L").rotate(angle).resize((64, 48)) for angle in (0, 90, 180)]
)
GRAY = RGB.convert("L")
LAB = ImageCms.profileToProfile(
    RGB, ImageCms.createProfile("sRGB"), ImageCms.createProfile("LAB"), outputMode="LAB"
)


def compute_mean_error(source, expected):
    return np.abs(
        np.asarray(decode_image(source), int) - np.asarray(expected.convert("RGB"))
    ).mean()


def scale_samples(image, white_level):
    return (np.asarray(image) / 255 * white_level).round().astype(np.uint16)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "heic"])
@pytest.mark.parametrize(("orientation", "angle"), [(3, 180), (6, 90), (8, 270)])
def test_exif_orientation_is_applied_once(tmp_path, suffix, orientation, angle):
    exif, file = Image.Exif(), tmp_path / f"a.{suffix}"
    exif[ExifTags.Base.Orientation] = orientation
    RGB.rotate(angle, expand=True).save(file, exif=exif.tobytes())
    assert compute_mean_error(file, RGB) < 3
    assert compute_mean_error(decode_image(file), RGB) < 3


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@given(
    tag=st.sampled_from([282, 296, 306, 34665, 34853]),
    tag_type=st.integers(1, 12),
    value=st.binary(min_size=4, max_size=4),
)
def test_malformed_exif_tag_is_ignored(tmp_path, suffix, tag, tag_type, value):
    entries = struct.pack("<HHII", 274, 3, 1, 6) + struct.pack("<HHI4s", tag, tag_type, 1, value)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    RGB.rotate(90, expand=True).save(tmp_path / f"a.{suffix}", exif=exif)
    assert compute_mean_error(tmp_path / f"a.{suffix}", RGB) < 3


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_corrupt_exif_block_is_ignored(tmp_path, suffix):
    RGB.save(tmp_path / f"a.{suffix}", exif=b"Exif\0\0not a TIFF header")
    assert compute_mean_error(tmp_path / f"a.{suffix}", RGB) < 3


def test_large_png_metadata_is_ignored(tmp_path):
    exif, text = Image.Exif(), PngImagePlugin.PngInfo()
    exif[ExifTags.Base.Orientation] = 6
    text.add_itxt("XML:com.adobe.xmp", "x" * 2**21, zip=True)
    for options in ({"icc_profile": bytes(2**21)}, {"pnginfo": text}):
        RGB.rotate(90, expand=True).save(tmp_path / "a.png", exif=exif, **options)
        assert compute_mean_error(tmp_path / "a.png", RGB) == 0


@pytest.mark.parametrize(
    ("name", "saved", "expected"),
    [
        ("gray.jpg", GRAY, GRAY),
        ("cmyk.jpg", RGB.convert("CMYK"), RGB),
        ("cmyk.tif", RGB.convert("CMYK"), RGB),
        ("lab.tif", LAB, RGB),
        ("palette.png", RGB.quantize(), RGB.quantize()),
        ("16-bit.png", Image.fromarray(scale_samples(GRAY, 65535)), GRAY),
        ("16-bit.tif", Image.fromarray(scale_samples(GRAY, 65535).astype(">u2")), GRAY),
        ("opaque.png", RGB.convert("RGBA"), RGB),
        ("transparent.png", Image.new("LA", (4, 4)), Image.new("L", (4, 4), "white")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_mode_decodes_to_rgb(tmp_path, name, saved, expected):
    saved.save(tmp_path / name)
    assert compute_mean_error(tmp_path / name, expected) < 2


@pytest.mark.parametrize("white_level", [1023, 4095, 65535])
@pytest.mark.parametrize(("magic", "expected"), [("P5", GRAY), ("P6", RGB)], ids=["gray", "rgb"])
def test_netpbm_maximum_sets_white_level(tmp_path, white_level, magic, expected):
    samples = scale_samples(expected, white_level).astype(">u2")
    (tmp_path / "a.pnm").write_bytes(f"{magic} 64 48 {white_level}\n".encode() + samples.tobytes())
    assert compute_mean_error(tmp_path / "a.pnm", expected) < 1
    with Image.open(tmp_path / "a.pnm") as image:
        assert compute_mean_error(image, expected) < 1


@pytest.mark.parametrize("bit_depth", [10, 12, 14])
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("expected", [GRAY, RGB], ids=["gray", "rgb"])
def test_tiff_bit_depth_sets_white_level(tmp_path, bit_depth, is_packed, byte_order, expected):
    tifffile = pytest.importorskip("tifffile")
    white_level = 2**bit_depth - 1
    tags = [(ExifTags.Base.Orientation, "H", 1, 6)]
    tags += [] if is_packed else [(ExifTags.Base.MaxSampleValue, "H", 1, white_level)]
    tifffile.imwrite(
        tmp_path / "a.tif",
        scale_samples(expected.rotate(90, expand=True), white_level),
        bitspersample=bit_depth if is_packed else 16,
        byteorder=byte_order,
        extratags=tags,
    )
    assert compute_mean_error(tmp_path / "a.tif", expected) < 1


def test_tiff_with_white_at_zero_is_inverted(tmp_path):
    tifffile = pytest.importorskip("tifffile")
    tifffile.imwrite(tmp_path / "a.tif", ~scale_samples(GRAY, 65535), photometric="miniswhite")
    assert compute_mean_error(tmp_path / "a.tif", GRAY) == 0


def test_undeclared_bit_depth_warns():
    with pytest.warns(UserWarning, match="no value above 4095"):
        assert np.asarray(decode_image(Image.fromarray(scale_samples(GRAY, 4095)))).max() < 16


def test_large_jpeg_is_decoded_at_reduced_size(tmp_path):
    RGB.resize((4000, 3000)).save(tmp_path / "large.jpg")
    assert decode_image(tmp_path / "large.jpg", 700).size == (1000, 750)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_error_names_all_unreadable_files(tmp_path):
    (tmp_path / "a.jpg").write_text("not an image")
    (tmp_path / "b.jpg").write_bytes(encode_image(RGB, "jpeg")[:-100])
    for name, side in (("d.png", 11_000), ("e.png", 20_000)):
        Image.new("1", (side, side)).save(tmp_path / name)
    Image.new("F", (4, 4)).save(tmp_path / "f.tif")
    reasons = "a.jpg: not an image", "b.jpg: .*truncated", "c.png: No such", "d.png: .*120,000,000"
    expected_message = "(?s)" + ".*".join([*reasons, "e.png: .*limit", "32-bit", "skip_unreadable"])
    with pytest.raises(ValueError, match=expected_message):
        validate_readable(sorted([*tmp_path.iterdir(), tmp_path / "c.png"]))


def test_hash_depends_only_on_content():
    first, second = make_color_images("red", 2)
    assert hash_image(first) == hash_image(first.copy()) != hash_image(second)
