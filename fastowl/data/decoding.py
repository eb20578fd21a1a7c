"""Decoding of image files and PIL images to upright 8-bit RGB."""

import io
import struct
import warnings
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError
from pillow_heif import register_heif_opener

register_heif_opener()

MAX_PIXELS = 120_000_000
PIXEL_LIMIT_MESSAGE = f"it has more than {MAX_PIXELS:,} pixels, the limit"

_UINT16_MAX = 2**16 - 1
_UINT12_MAX = 2**12 - 1
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_METADATA_CHUNKS = (b"iCCP", b"tEXt", b"zTXt", b"iTXt")
_PNG_EXIF_KEYWORD = b"Raw profile type exif\0"
_JPEG_SIGNATURE = b"\xff\xd8"
_JFIF_72_DPI_SEGMENT = struct.pack(">HH5sHBHHH", 0xFFE0, 16, b"JFIF", 0x0101, 1, 72, 72, 0)
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TIFF_WHITE_IS_ZERO, _TIFF_BLACK_IS_ZERO, _TIFF_RGB = range(3)
_ORIENTATION_INFO_KEYS = ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp")
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode_file(file: IO[bytes], min_side: int | None = None) -> Image.Image:
    """Decode an image file to upright 8-bit RGB.

    Args:
        file: A seekable binary file.
        min_side: If given, a JPEG may be decoded at a reduced size whose sides are at least this.

    Raises:
        Exception: Whatever the format's decoder raises.
    """
    try:
        return _decode_with_pillow(file, min_side)
    except (UnidentifiedImageError, ValueError, SyntaxError) as error:
        file.seek(0)
        signature = file.read(len(_PNG_SIGNATURE))
        if signature == _PNG_SIGNATURE and str(error) != PIXEL_LIMIT_MESSAGE:
            return _decode_with_pillow(_strip_png_metadata(file), min_side)
        if not isinstance(error, UnidentifiedImageError):
            raise
        if signature.startswith(_JPEG_SIGNATURE):
            # Pillow fails on a malformed EXIF resolution, which it skips if JFIF declares one.
            file.seek(len(_JPEG_SIGNATURE))
            content = _JPEG_SIGNATURE + _JFIF_72_DPI_SEGMENT + file.read()
            return _decode_with_pillow(io.BytesIO(content), min_side)
        if signature.startswith(_TIFF_SIGNATURES):
            return _decode_with_tifffile(file)
        raise


def convert_to_rgb(image: Image.Image, white_level: int | None = None) -> Image.Image:
    """Return an upright 8-bit RGB copy of `image`, with transparency composited on white.

    Args:
        image: An image in any mode.
        white_level: The value of white if `image` has more than 8 bits. By default, its header's.

    Raises:
        ValueError: If `image` is empty, exceeds `MAX_PIXELS`, or has 32-bit samples.
    """
    validate_pixel_count(*image.size)
    image.load()
    orientation = _get_orientation(image)
    # Pillow stores a PGM of 9 to 16 bits in its 32-bit mode, scaled to 16 bits.
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        image = _scale_to_8_bits(np.asarray(image), white_level or _get_white_level(image))
    elif image.mode in ("I", "F"):
        raise ValueError("its 32-bit values have no defined white level; save it with 8 or 16 bits")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return _apply_orientation(image.convert("RGB"), orientation)


def validate_pixel_count(width: int, height: int) -> None:
    """Raise `ValueError` unless the image has between 1 and `MAX_PIXELS` pixels."""
    if width * height > MAX_PIXELS:
        raise ValueError(PIXEL_LIMIT_MESSAGE)
    if not width * height:
        raise ValueError("it has no pixels")


def _decode_with_pillow(file: IO[bytes], min_side: int | None) -> Image.Image:
    with Image.open(file) as image:
        validate_pixel_count(*image.size)
        if image.format == "TIFF" and _requires_tifffile(image):
            return _decode_with_tifffile(file)
        if image.format == "PPM" and image.mode == "I" and image.tile[0].codec_name == "ppm":
            # Pillow rescales these samples in a Python loop, which takes seconds per image.
            tile: Any = image.tile[0]
            image.tile = [tile._replace(codec_name="raw", args="I;16B")]
            return convert_to_rgb(image, white_level=tile.args[-1])
        if min_side:
            image.draft(None, (min_side, min_side))
        return convert_to_rgb(image)


def _requires_tifffile(image: Any) -> bool:
    """Return whether Pillow would misread the 16-bit samples of this TIFF."""
    if image.tag_v2.get(ExifTags.Base.BitsPerSample, (1,))[0] != 16:
        return False
    photometric = image.tag_v2.get(ExifTags.Base.PhotometricInterpretation)
    return bool(photometric == _TIFF_WHITE_IS_ZERO) or (
        photometric == _TIFF_RGB and _get_white_level(image) != _UINT16_MAX
    )


def _decode_with_tifffile(file: IO[bytes]) -> Image.Image:
    """Decode a grayscale or RGB TIFF of up to 16 bits."""
    import tifffile  # Few files need it.

    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        page = tiff.pages.first
        validate_pixel_count(page.imagewidth, page.imagelength)
        color_count = 3 if page.photometric == _TIFF_RGB else 1
        if (
            page.photometric not in (_TIFF_WHITE_IS_ZERO, _TIFF_BLACK_IS_ZERO, _TIFF_RGB)
            or page.dtype not in (np.uint8, np.uint16)
            or page.samplesperpixel - color_count not in (0, 1)
            or page.imagedepth != 1
        ):
            raise ValueError(
                f"its TIFF layout is not supported ({page.samplesperpixel} channels of "
                f"{page.dtype}); save it as grayscale or RGB with 8 or 16 bits"
            )
        samples = page.asarray()
        if page.axes.startswith("S"):
            samples = np.moveaxis(samples, 0, -1)
        white_level = _resolve_white_level(page.bitspersample, page.tags.valueof("MaxSampleValue"))
        if page.photometric == _TIFF_WHITE_IS_ZERO:
            samples = white_level - np.minimum(samples, white_level)
        image = convert_to_rgb(_scale_to_8_bits(samples, white_level))
        return _apply_orientation(image, page.tags.valueof("Orientation"))


def _strip_png_metadata(file: IO[bytes]) -> IO[bytes]:
    """Copy the rest of a PNG without its color profile and text, which Pillow limits to 1 MB."""
    content = memoryview(file.read())
    stripped = io.BytesIO()
    stripped.write(_PNG_SIGNATURE)
    while len(content) >= 8:
        data_length, chunk_type = struct.unpack_from(">I4s", content)
        chunk, content = content[: data_length + 12], content[data_length + 12 :]
        is_exif = chunk[8 : 8 + len(_PNG_EXIF_KEYWORD)] == _PNG_EXIF_KEYWORD
        if is_exif or chunk_type not in _PNG_METADATA_CHUNKS:
            stripped.write(chunk)
    stripped.seek(0)
    return stripped


def _get_white_level(image: Image.Image) -> int:
    tags = getattr(image, "tag_v2", {})
    bit_depth = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
    return _resolve_white_level(bit_depth, tags.get(ExifTags.Base.MaxSampleValue))


def _resolve_white_level(bit_depth: int, max_sample_value: Any) -> int:
    """Return a TIFF's MaxSampleValue if it implies a smaller bit depth, else the depth's maximum.

    Some writers store the brightest pixel's value in the tag, which is not a white level.
    """
    declared_maximum = int(np.max(max_sample_value or 0))
    declared_depth = declared_maximum.bit_length()
    is_bit_depth = (
        8 <= declared_depth < bit_depth and declared_maximum.bit_count() == declared_depth
    )
    return declared_maximum if is_bit_depth else (1 << bit_depth) - 1


def _scale_to_8_bits(samples: NDArray[Any], white_level: int) -> Image.Image:
    """Map [0, `white_level`] to [0, 255]. Pillow's own conversion clips at 255 instead."""
    if white_level == _UINT16_MAX and 0 < samples.max() <= _UINT12_MAX:
        warnings.warn(
            "a 16-bit image has no value above 4095, so it is read as almost black; if it holds "
            "10- or 12-bit data, set its TIFF MaxSampleValue tag or rescale it to 16 bits",
            stacklevel=1,
        )
    lookup_table = (np.arange(_UINT16_MAX + 1) * 256 // (white_level + 1)).clip(max=255)
    return Image.fromarray(lookup_table.astype(np.uint8)[samples])


def _get_orientation(image: Image.Image) -> object:
    """Read only this tag: `ImageOps.exif_transpose` re-encodes all, and fails on malformed ones."""
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, TypeError, LookupError, OSError, struct.error):
        return None


def _apply_orientation(image: Image.Image, orientation: Any) -> Image.Image:
    """Transpose `image`, and remove the metadata that would make a second call repeat that."""
    for key in _ORIENTATION_INFO_KEYS:
        image.info.pop(key, None)
    method = _TRANSPOSE_BY_ORIENTATION.get(orientation)
    return image if method is None else image.transpose(method)
