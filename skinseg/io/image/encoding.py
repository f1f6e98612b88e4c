"""Encoding images as PNG and JPEG, without metadata."""

import struct

import numpy as np
import simplejpeg
from isal import isal_zlib

from skinseg._typing import Array
from skinseg.exceptions import SkinsegError
from skinseg.io.image import png

_MAX_JPEG_DIMENSION = 65500
_PNG_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}
_UP_FILTER = 2
_STRIP_BYTES = 1 << 19


def encode_png_chunk(chunk_type: bytes, data: bytes) -> bytes:
    """Return the PNG chunk of `chunk_type` that holds `data`, with its length and CRC."""
    return len(data).to_bytes(4) + chunk_type + data + isal_zlib.crc32(data, isal_zlib.crc32(chunk_type)).to_bytes(4)


def encode_png(pixels: Array) -> bytes:
    """Return a PNG file of `pixels`: uint8 greyscale, RGB or RGBA, or a bool mask, which is written as 0 and 255.

    The image libraries cannot use ISA-L's deflate, and with their zlib, encoding a mask is slower than predicting it.
    """
    height, width = pixels.shape[:2]
    rows = pixels.reshape(height, -1).view(np.uint8)
    strip = np.full((min(height, _STRIP_BYTES // rows.shape[1] + 1), 1 + rows.shape[1]), _UP_FILTER, np.uint8)
    # 255 equals -1 modulo 256, so reversing the subtraction scales a bool mask to 0 and 255.
    subtract = (lambda row, previous, out: np.subtract(previous, row, out)) if pixels.dtype == bool else np.subtract
    compressor, parts = isal_zlib.compressobj(1), []
    for top in range(0, height, len(strip)):
        block = rows[top : top + len(strip)]
        subtract(block[0], rows[top - 1] if top else 0, strip[0, 1:])
        subtract(block[1:], block[:-1], strip[1 : len(block), 1:])
        parts.append(compressor.compress(strip[: len(block)].data))
    header = struct.pack(">IIBB3x", width, height, 8, _PNG_COLOUR_TYPES[rows.shape[1] // width])
    chunks = (b"IHDR", header), (b"IDAT", b"".join([*parts, compressor.flush()])), (b"IEND", b"")
    return b"".join([png.SIGNATURE, *(encode_png_chunk(*chunk) for chunk in chunks)])


def encode_jpeg(pixels: Array) -> bytes:
    """Return a JPEG file of (H, W, 3) uint8 RGB `pixels`. Raises SkinsegError if H or W exceeds the JPEG limit."""
    if max(pixels.shape[:2]) > _MAX_JPEG_DIMENSION:
        raise SkinsegError(f"a JPEG is limited to {_MAX_JPEG_DIMENSION} pixels in width and height; omit the overlay")
    return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), 90, colorsubsampling="420")
