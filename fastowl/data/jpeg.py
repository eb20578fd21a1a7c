"""Decoding of plain JPEG files outside the GIL, on the CPU or on a GPU."""

import re
import struct

import torch
from torch import Tensor

_START_OF_IMAGE, _END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
_BASELINE_FRAME, _PROGRESSIVE_FRAME = 0xFFC0, 0xFFC2
_METADATA, _FIRST_TABLE, _START_OF_SCAN = 0xFFE1, 0xFFC0, 0xFFDA
# The EXIF orientation tag in either byte order, unless its value is 1, or the XMP one.
_ROTATION = re.compile(
    rb"\x01\x12(?!\x00\x03\x00\x00\x00\x01\x00\x01)"
    rb"|\x12\x01(?!\x03\x00\x01\x00\x00\x00\x01\x00)"
    rb"|tiff:Orientation"
)


def read_plain_size(content: bytes) -> tuple[int, int] | None:
    """Return (width, height) if `content` is a complete, upright, 8-bit color or gray JPEG."""
    if not (content.startswith(_START_OF_IMAGE) and content.endswith(_END_OF_IMAGE)):
        return None
    offset, size = len(_START_OF_IMAGE), None
    while offset + 10 <= len(content):
        marker, length = struct.unpack_from(">HH", content, offset)
        if marker == _START_OF_SCAN:
            return size
        if marker < _FIRST_TABLE:
            return None
        if marker == _METADATA and _ROTATION.search(content, offset, offset + 2 + length):
            return None
        if marker in (_BASELINE_FRAME, _PROGRESSIVE_FRAME):
            bit_depth, height, width, channel_count = struct.unpack_from(
                ">BHHB", content, offset + 4
            )
            size = (width, height) if bit_depth == 8 and channel_count in (1, 3) else None
        offset += 2 + length
    return None


def decode_plain_jpeg(content: bytes, device: torch.device) -> Tensor | None:
    """Return the (H, W, 3) pixels of a JPEG that `read_plain_size` accepts, or None on failure.

    The CPU's are Pillow's exactly. On CUDA the decoder is nvJPEG, whose rounding and chroma
    upsampling differ.
    """
    from torchcodec.decoders import decode_jpeg  # Installed on Linux only.

    try:
        encoded = torch.frombuffer(bytearray(content), dtype=torch.uint8)
        pixels: Tensor = decode_jpeg(encoded, device=device)
    except RuntimeError:
        return None  # Pillow then decodes it, or describes what is wrong.
    return pixels.permute(1, 2, 0)
