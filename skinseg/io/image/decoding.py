"""Decoding an image that Pillow has opened to its samples, at their full bit depth, and its colour metadata."""

import io
import logging
import math
import os
import re
import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image
from PIL.ExifTags import IFD, Base

from skinseg._typing import Array
from skinseg.io.colour.raw_samples import estimate_white_level, scale_to_uint16
from skinseg.io.colour.srgb import (
    ADOBE_RGB,
    SRGB,
    ColourEncoding,
    ColourMetadata,
    create_conversion_error,
    parse_chromaticities,
    parse_cicp,
)
from skinseg.io.image.jpeg import decode_jpeg, find_precision_offset
from skinseg.io.image.opening import read_exif, read_image_header, read_orientation
from skinseg.io.image.png import read_png_chunk

MULTI_FRAME_WARNING = "it has several frames or pages; only the first is used"
# Maps an image's width and height to its largest allowed downscale factor: 1, 2, 4 or 8.
DownscalePolicy = Callable[[int, int], int]


class DecodedImage(NamedTuple):
    """The samples of an image, before colour conversion and before its EXIF `orientation` is applied.

    `samples` and `alpha` are full-range uint8 or uint16, reduced by `downscale_factor` on each axis. `mode` is Pillow's
    RGB, L or CMYK.
    """

    samples: Array
    mode: str
    alpha: "Array | None" = None
    colour: ColourMetadata = None
    orientation: object = None
    warnings: tuple[str, ...] = ()
    downscale_factor: int = 1


def split_alpha(samples: Array) -> tuple[Array, str, "Array | None"]:
    """Split greyscale or RGB `samples` into (colour samples, Pillow mode, alpha channel or None)."""
    samples = samples.reshape(*samples.shape[:2], -1)
    alpha = samples[..., -1] if samples.shape[2] in (2, 4) else None
    return (samples[..., :3], "RGB", alpha) if samples.shape[2] > 2 else (samples[..., 0], "L", alpha)


# The number of bytes at the start of a PNG or AVIF file that are searched for colour metadata.
METADATA_BYTES = 1 << 20
# Without a handler, Python would print libpng's warnings.
logging.getLogger("imagecodecs").addHandler(logging.NullHandler())


def decode_file(image: Image.Image, data: bytes, downscale_policy: DownscalePolicy | None) -> DecodedImage:
    """Return the decoded samples of `image`, which was opened from the file content `data` and is not yet loaded.

    `downscale_policy` applies only to JPEG, since no other format decodes faster at a reduced size. Damaged data raises
    the decoder's exception, and an unsupported colour encoding raises SkinsegError.
    """
    colour = read_colour_metadata(image, data)
    # Pillow reports a JPEG with an embedded preview or gain map as MPO.
    if image.format in ("JPEG", "MPO"):
        # The factor must divide the width and the height, so that the samples cover the image exactly.
        factor = math.gcd(downscale_policy(*image.size) if downscale_policy else 1, *image.size)
        jpeg_result = decode_jpeg(data, image.mode, (image.width // factor, image.height // factor))
        if isinstance(jpeg_result, Image.Image):
            decoded = _decode_with_pillow(jpeg_result)
        else:
            decoded = DecodedImage(jpeg_result, image.mode, downscale_factor=image.width // jpeg_result.shape[1])
        return decoded._replace(colour=colour, orientation=read_orientation(image))
    warnings = (MULTI_FRAME_WARNING,) if getattr(image, "is_animated", False) else ()
    if is_heif := image.format in ("HEIF", "AVIF"):
        check_heif_zero_runs(image, data)
    if image.format == "PNG" and data[24] == 16:
        from imagecodecs import png_decode

        decoded = _normalise_high_depth(*split_alpha(png_decode(data)), is_tagged=bool(colour))
    elif is_heif and colour not in (None, SRGB) and (samples := decode_high_depth_heif(image, data)) is not None:
        decoded = DecodedImage(*split_alpha(samples))
    else:
        decoded = _decode_with_pillow(image, is_tagged=bool(colour))
    colour = None if image.mode == "LAB" else colour
    return decoded._replace(colour=colour, orientation=read_orientation(image), warnings=warnings + decoded.warnings)


def decode_high_depth_jpeg(data: bytes, max_megapixels: float) -> DecodedImage | None:
    """Decode `data` if it is a JPEG of 9 to 16 bits per sample, which Pillow cannot open; otherwise return None.

    Raises SkinsegError if it is CMYK or over `max_megapixels`, and ValueError if it is truncated.
    """
    if (offset := find_precision_offset(data)) is None or not 8 < (bits := data[offset]) <= 16:
        return None
    from imagecodecs import jpeg8_decode

    # imagecodecs ignores metadata and truncation. Neither depends on the precision, so an 8-bit copy shows both.
    patched_data = data[:offset] + b"\x08" + data[offset + 1 :]
    decoded = decode_file(read_image_header(io.BytesIO(patched_data), max_megapixels)[0], patched_data, None)
    if decoded.mode == "CMYK":
        raise create_conversion_error(f"{bits}-bit CMYK")
    return decoded._replace(samples=scale_to_uint16(jpeg8_decode(data), 2**bits - 1))


def decode_image(image: Image.Image, data: bytes = b"") -> DecodedImage:
    """Return the samples of the PIL `image`, which may have been modified or be a frame of an animation.

    `data` is the start of its file, if available. Raises SkinsegError for an unsupported colour encoding.
    """
    # Pillow exposes neither PNG's cICP nor AVIF's nclx, so they are read from the source file.
    if image.format in ("PNG", "AVIF") and os.path.isfile(path := getattr(image, "filename", "")):
        with open(path, "rb") as file:
            data = file.read(METADATA_BYTES)
    colour = None if image.mode == "LAB" else read_colour_metadata(image, data)
    decoded = _decode_with_pillow(image, is_tagged=bool(colour))
    return decoded._replace(colour=colour, orientation=read_orientation(image))


def _decode_with_pillow(image: Image.Image, *, is_tagged: bool = False) -> DecodedImage:
    if image.mode.startswith(("I", "F")):
        # Pillow's conversion of high-bit-depth greyscale clips values above 255 to white.
        samples = np.asarray(image)
        alpha = (samples != image.info["transparency"]) * np.uint8(255) if "transparency" in image.info else None
        return _normalise_high_depth(samples, "L", alpha, is_tagged=is_tagged and image.format is not None)
    mode = {"1": "L", "L": "L", "LA": "L", "La": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    alpha = None
    if image.has_transparency_data and mode != "CMYK":
        image = image.convert("LA" if image.mode == "La" else "RGBA")
        alpha = np.array(image.getchannel("A"))
    return DecodedImage(np.array(image if image.mode == mode else image.convert(mode)), mode, alpha)


def _normalise_high_depth(samples: Array, mode: str, alpha: "Array | None", *, is_tagged: bool) -> DecodedImage:
    white_level, warnings = estimate_white_level(samples, is_tagged=is_tagged)
    return DecodedImage(scale_to_uint16(samples, white_level), mode, alpha, warnings=tuple(warnings))


_ZERO_RUN = bytes(256)
_ZERO_RUN_INTERIOR = re.compile(rb"(?<=\0{64})\0{128,}(?=\0{64})")


def decode_high_depth_heif(image: Image.Image, data: bytes) -> "Array | None":
    """Return uint16 samples of the HEIF or AVIF `image` with the file content `data`, or None if it is 8-bit."""
    if image.format == "HEIF":
        from pillow_heif import open_heif

        is_high_depth = image.info["bit_depth"] > 8
        return np.array(open_heif(io.BytesIO(data), convert_hdr_to_8bit=False)) if is_high_depth else None
    # The third byte of the av1C box has the flags high_bitdepth (0x40) and twelve_bit (0x20).
    if not (flags := data[data.index(b"av1C") + 6]) & 0x40:
        return None
    from imagecodecs import avif_decode

    return scale_to_uint16(avif_decode(data, index=0), 4095 if flags & 0x20 else 1023)


def check_heif_zero_runs(image: Image.Image, data: bytes) -> None:
    """Raise ValueError if the coded pixels in `data`, the file content of `image`, are partly overwritten by zeros.

    HEVC and AV1 bitstreams have no long zero runs, so a run is padding only if replacing it changes no pixel.
    """
    start = data.find(b"mdat")
    if data.find(_ZERO_RUN, start) < 0:
        return
    filled = data[:start] + _ZERO_RUN_INTERIOR.sub(lambda run: b"\x55" * len(run[0]), data[start:])
    if type(image)(io.BytesIO(filled)).tobytes() != image.tobytes():  # type: ignore[call-arg]
        raise ValueError("part of it is filled with zeros")


_EXIF_SRGB = 1
# The interoperability index R03 and, in each byte order, a ColorSpace of 2 and the WhitePoint tag.
_EXIF_COLOUR_PATTERNS = (
    b"R03",
    *map(bytes.fromhex, ("01a003000100000002", "a0010003000000010002", "3e0105000200", "013e00050000")),
)
_NCLX = re.compile(rb"\0\0\0\x13colrnclx(....)", re.DOTALL)


def read_colour_metadata(image: Image.Image, data: bytes) -> ColourMetadata:
    """Return the colour metadata of `image`, whose file content is `data` (empty if unavailable).

    The precedence is: PNG's cICP, an ICC profile, nclx, PNG's sRGB, gAMA and cHRM, then EXIF. Raises SkinsegError for
    unsupported cICP or nclx codes.
    """
    info = image.info
    if image.format == "PNG" and len(cicp := read_png_chunk(data, b"cICP")) == 4:
        return parse_cicp(cicp[0], cicp[1], is_limited_range=not cicp[3])
    if profile := info.get("icc_profile") or (image.format == "BMP" and _read_bmp_profile(data)):
        return bytes(profile)
    if (codes := _read_nclx_codes(image, data)) and codes != (2, 2):
        return parse_cicp(*codes)
    if "srgb" in info:
        return SRGB
    if "gamma" in info or "chromaticity" in info:
        return parse_chromaticities(info.get("chromaticity"), 1 / info["gamma"] if info.get("gamma") else None)
    # Parsing a camera's EXIF takes a tenth as long as decoding a small image, so it is skipped where possible.
    if image.format == "JPEG" and not any(pattern in info.get("exif", b"") for pattern in _EXIF_COLOUR_PATTERNS):
        return None
    return read_exif_colour(lambda: read_exif(image))


def read_exif_colour(load_exif: Callable[[], Image.Exif]) -> ColourEncoding | None:
    """Return the encoding that the EXIF or TIFF tags from `load_exif()` declare, or None for sRGB or invalid tags."""
    try:
        exif = load_exif()
        exif_ifd = exif.get_ifd(IFD.Exif) if IFD.Exif in exif else {}
        colour_space = exif_ifd.get(Base.ColorSpace)
        interop_index = IFD.Interop in exif_ifd and exif.get_ifd(IFD.Interop).get(1)
        primaries = tuple(map(float, (*exif.get(Base.WhitePoint, ()), *exif.get(Base.PrimaryChromaticities, ()))))
        exponent = float(exif_ifd.get(Base.Gamma, 0))
    except Exception:  # Malformed metadata raises many exception types, and must not prevent decoding.
        return None
    # Cameras mark Adobe RGB as "uncalibrated" with the index R03; a few write 2.
    if colour_space == 2 or (colour_space != _EXIF_SRGB and interop_index == "R03"):
        return ADOBE_RGB
    encoding = parse_chromaticities(primaries, exponent)
    # With sRGB's primaries the other tags are ignored: old cameras store the scene illuminant in them.
    is_srgb = colour_space == _EXIF_SRGB or np.allclose(encoding.primaries[2:], SRGB.primaries[2:], atol=0.002)
    return None if is_srgb else encoding


def _read_nclx_codes(image: Image.Image, data: bytes) -> tuple[int, ...] | None:
    """Return the primaries and transfer codes of a HEIC or AVIF `image`. The decoder applies the matrix and range."""
    if box := image.info.get("nclx_profile"):
        return box["color_primaries"], box["transfer_characteristics"]
    # Pillow does not expose AVIF's nclx box. That of the primary image precedes those of gain maps and thumbnails.
    match = _NCLX.search(data) if image.format == "AVIF" else None
    return struct.unpack(">HH", match[1]) if match else None


def _read_bmp_profile(data: bytes) -> bytes:
    if data[14:15] != b"\x7c" or data[70:74] != b"DEBM":  # A version 5 header with an embedded profile.
        return b""
    start, size = struct.unpack_from("<II", data, 126)
    return data[14 + start :][:size]
