"""Conversion of decoded samples to sRGB, for images and video, HDR included. Code numbers are those of ITU-T H.273."""

import io
import re
import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Literal, NamedTuple

import cv2
import numpy as np
from PIL import Image

from skinseg._typing import Array
from skinseg.core.colour_spaces import D65, SRGB_PRIMARIES, compute_rgb_to_xyz, linearise_srgb
from skinseg.core.lut import COLOUR_COUNT, apply_lut, build_lut, pack_colours
from skinseg.exceptions import SkinsegError
from skinseg.io.colour.raw_samples import MOSAIC_WARNING, is_bayer_mosaic

# x and y of white, red, green and blue, in the order of PNG's cHRM chunk.
Primaries = tuple[float, ...]
# A float is the exponent of a power function.
TransferFunction = Literal["srgb", "pq", "hlg"] | float

_ILLUMINANT_C = (0.310, 0.316)
_P3_RGB = (0.680, 0.320, 0.265, 0.690, 0.150, 0.060)
_SMPTE_C = (*D65, 0.630, 0.340, 0.310, 0.595, 0.155, 0.070)
_PRIMARIES: dict[int, Primaries] = {
    **dict.fromkeys((0, 1, 2, 3), SRGB_PRIMARIES),
    4: (*_ILLUMINANT_C, 0.670, 0.330, 0.210, 0.710, 0.140, 0.080),
    5: (*D65, 0.640, 0.330, 0.290, 0.600, 0.150, 0.060),
    6: _SMPTE_C,
    7: _SMPTE_C,
    8: (*_ILLUMINANT_C, 0.681, 0.319, 0.243, 0.692, 0.145, 0.049),
    9: (*D65, 0.708, 0.292, 0.170, 0.797, 0.131, 0.046),
    11: (0.314, 0.351, *_P3_RGB),
    12: (*D65, *_P3_RGB),
    22: (*D65, 0.630, 0.340, 0.295, 0.605, 0.155, 0.077),
}
# Browsers display the BT.601, BT.709 and BT.2020 transfer functions as sRGB, and screen recorders tag sRGB with them.
_TRANSFER_FUNCTIONS: dict[int, TransferFunction] = {
    **dict.fromkeys((0, 1, 2, 3, 6, 7, 11, 12, 13, 14, 15), "srgb"),
    4: 2.2,
    5: 2.8,
    8: 1.0,
    16: "pq",
    18: "hlg",
}
_UNSUPPORTED_TRANSFER_NAMES = {9: "logarithmic", 10: "logarithmic", 17: "digital cinema", 256: "V-Log"}

_BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])
_WHITE_NITS = 203  # ITU-R BT.2408
# Tone mapping preserves linear values below this fraction of white, and compresses larger ones to between it and 1.
_KNEE = 0.8
_STRIP_PIXELS = 1 << 15


class ColourEncoding(NamedTuple):
    """The primaries and transfer function of RGB samples. `is_limited_range` means black at 16 and white at 235."""

    primaries: Primaries = SRGB_PRIMARIES
    transfer: TransferFunction = "srgb"
    is_limited_range: bool = False

    @property
    def is_hdr(self) -> bool:
        """Whether the transfer function is HDR."""
        return self.transfer in ("pq", "hlg")


SRGB = ColourEncoding()
ADOBE_RGB = ColourEncoding((*D65, 0.640, 0.330, 0.210, 0.710, 0.150, 0.060), 563 / 256)


def create_conversion_error(description: str) -> SkinsegError:
    """Return the error for an unsupported colour encoding, which `description` names."""
    return SkinsegError(f"its colour ({description}) cannot be converted to sRGB; export it as sRGB or BT.709")


def parse_cicp(primaries: int, transfer: int, *, is_limited_range: bool = False) -> ColourEncoding:
    """Return the encoding for the H.273 codes `primaries` and `transfer`. Raises SkinsegError if unsupported."""
    if primaries not in _PRIMARIES:
        raise create_conversion_error("XYZ primaries" if primaries == 10 else f"primaries code {primaries}")
    if transfer not in _TRANSFER_FUNCTIONS:
        name = _UNSUPPORTED_TRANSFER_NAMES.get(transfer, "unknown")
        raise create_conversion_error(f"{name} transfer function, code {transfer}")
    return ColourEncoding(_PRIMARIES[primaries], _TRANSFER_FUNCTIONS[transfer], is_limited_range)


def parse_chromaticities(primaries: Primaries | None, exponent: float | None) -> ColourEncoding:
    """Return the encoding for `primaries` and the gamma `exponent`.

    A missing or implausible argument defaults to that of sRGB, as in image viewers.
    """
    if exponent and not 0.2 <= exponent <= 5:
        exponent = None
    if not (primaries and _is_plausible_gamut(primaries)) or np.allclose(primaries, SRGB_PRIMARIES, atol=0.002):
        primaries = SRGB_PRIMARIES
    # Software that embeds no profile declares sRGB as its primaries with a gamma of 2.2.
    if not exponent or (primaries == SRGB_PRIMARIES and abs(exponent - 2.2) < 0.03):
        return ColourEncoding(primaries)
    return ColourEncoding(primaries, exponent)


class SrgbConverter:
    """Converts (H, W, 3) uint8 or uint16 samples from `encoding` to uint8 sRGB."""

    def __init__(self, encoding: ColourEncoding) -> None:
        self._encoding = encoding
        codes = np.linspace(0, 1, 1 << 16)
        rounding_boundaries = linearise_srgb((np.arange(255) + 0.5) / 255)
        self._linear_to_srgb = rounding_boundaries.searchsorted(codes).astype(np.uint8)
        if encoding.is_limited_range:
            codes = ((codes * 255 - 16) / 219).clip(0, 1)
        self._code_to_linear = _linearise_codes(codes, encoding.transfer).astype(np.float32)
        self._matrix = np.linalg.solve(_compute_rgb_to_lms(SRGB_PRIMARIES), _compute_rgb_to_lms(encoding.primaries))

    def __call__(self, samples: Array) -> Array:
        code_to_linear = self._code_to_linear[::257].copy() if samples.dtype == np.uint8 else self._code_to_linear
        converted = np.empty(samples.shape, np.uint8)
        strip_height = max(1, _STRIP_PIXELS // samples.shape[1])
        for top in range(0, len(samples), strip_height):
            linear = cv2.transform(code_to_linear.take(samples[top : top + strip_height], mode="wrap"), self._matrix)
            if self._encoding.is_hdr:
                linear = self._apply_tone_mapping(linear)
            codes: Array = cv2.addWeighted(linear, 65535, linear, 0, 0, dtype=cv2.CV_16U)  # Rounds and clips.
            self._linear_to_srgb.take(codes, out=converted[top : top + strip_height], mode="wrap")
        return converted

    def _apply_tone_mapping(self, linear: Array) -> Array:
        """Compress the HDR values `linear` to at most 1, with one gain per pixel to preserve hue and saturation."""
        red, green, blue = cv2.split(linear)
        gain: Array | float = 1.0
        if self._encoding.transfer == "hlg":
            # The OOTF of BT.2100, from scene light to the light of a 1,000-nit display.
            gain = np.maximum(0.2126 * red + 0.7152 * green + 0.0722 * blue, 1e-9) ** 0.2 * (1000 / _WHITE_NITS)
        peak = np.maximum(np.maximum(np.maximum(red, green), blue) * gain, _KNEE)
        gain = gain * (1 - (1 - _KNEE) ** 2 / (peak + (1 - 2 * _KNEE))) / peak
        return cv2.merge([red * gain, green * gain, blue * gain])


def _is_plausible_gamut(primaries: Primaries) -> bool:
    """Return whether the white point of `primaries` is near neutral, and each primary is in its expected region."""
    if len(primaries) != 8:
        return False
    white_x, white_y, red_x, red_y, green_x, green_y, blue_x, blue_y = primaries
    is_white = 0.25 < white_x < 0.45 and 0.25 < white_y < 0.45
    return is_white and green_x < 0.45 < red_x <= 1 and red_y < 0.45 < green_y <= 1.1 and max(blue_x, blue_y) < 0.25


def _linearise_codes(codes: Array, transfer: TransferFunction) -> Array:
    """Return linear light, with white at 1, for `codes` from 0 to 1, by IEC 61966-2-1 and ITU-R BT.2100.

    For the `transfer` "hlg", the result is scene light with its peak at 1.
    """
    if transfer == "srgb":
        return linearise_srgb(codes)
    if transfer == "pq":
        power = codes ** (32 / 2523)
        luminance = (np.maximum(power - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * power)) ** (16384 / 2610)
        return luminance * 10_000 / _WHITE_NITS
    if transfer == "hlg":
        return np.where(codes <= 0.5, codes**2 / 3, (np.exp((codes - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return codes**transfer


def _compute_rgb_to_lms(primaries: Primaries) -> Array:
    """Return the matrix from linear RGB in `primaries` to Bradford cone responses, normalised to 1 for white."""
    rgb_to_lms = _BRADFORD @ compute_rgb_to_xyz(primaries)
    return rgb_to_lms / rgb_to_lms.sum(axis=1, keepdims=True)


_PROBE_COLOURS = np.stack(np.meshgrid(*[np.arange(0, 256, 17, dtype=np.uint8)] * 3), axis=-1).reshape(16, 256, 3)
_CMS_COLOUR_SPACES = {"RGB": "rgb", "L": "gray", "CMYK": "cmyk"}


class IccConverter:
    """Converts uint8 or uint16 samples in Pillow's `mode` RGB, L or CMYK from the ICC `profile` to uint8 sRGB.

    Raises ValueError if `profile` is invalid.
    """

    def __init__(self, profile: bytes, mode: str) -> None:
        from PIL import ImageCms  # Slow to import, and most images have no profile.

        self._profile, self._mode = profile, mode
        self._srgb_profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
        try:
            self._transform = ImageCms.buildTransform(io.BytesIO(profile), self._srgb_profile, mode, "RGB")
        except ImageCms.PyCMSError as error:
            raise ValueError(str(error)) from error
        # sRGB profiles have many different names, so one is detected by its effect on a grid of colours.
        self.is_srgb = mode == "RGB" and cv2.absdiff(self(_PROBE_COLOURS), _PROBE_COLOURS).max() <= 1

    def __call__(self, samples: Array) -> Array:
        samples = np.ascontiguousarray(samples)
        if samples.dtype == np.uint8:
            return np.array(self._transform.apply(Image.frombytes(self._mode, samples.shape[1::-1], samples.data)))
        # Pillow has no 16-bit colour mode, and quantising linear samples to 8 bits first would lose shadow detail.
        from imagecodecs import CMS, cms_transform

        return cms_transform(
            samples,
            self._profile,
            self._srgb_profile.tobytes(),
            colorspace=_CMS_COLOUR_SPACES[self._mode],
            outcolorspace="rgb",
            outdtype=np.uint8,
            flags=CMS.FLAGS.NOOPTIMIZE,
        )


# The colour metadata of a file: an ICC profile, a ColourEncoding, or None if it is untagged.
ColourMetadata = bytes | ColourEncoding | None
Converter = Callable[[Array], Array]

# An ICC profile for PQ or HLG has only a fallback curve, and declares the actual transfer function in this tag.
_HDR_TAG = re.compile(rb"cicp\0\0\0\0(.)([\x10\x12])\0([\0\1])", re.DOTALL)


def convert_to_srgb(samples: Array, mode: str, colour: ColourMetadata) -> tuple[Array, list[str]]:
    """Return (H, W, 3) uint8 sRGB pixels and a list of warnings.

    `samples` are uint8 or uint16 in Pillow's `mode` RGB, L or CMYK, with the colour metadata `colour`. Raises
    SkinsegError if an HDR profile declares unsupported primaries.
    """
    warnings = [MOSAIC_WARNING] if mode == "L" and is_bayer_mosaic(samples) else []
    if mode == "L" and not (isinstance(colour, bytes) and colour[16:20] == b"GRAY"):
        samples, mode = cv2.cvtColor(samples, cv2.COLOR_GRAY2RGB), "RGB"
    try:
        if colour and (convert := _create_converter(colour, mode)):
            return convert(samples), warnings
    except ValueError:
        warnings.append("its colour profile is unreadable, so sRGB is assumed")
    samples = _scale_to_uint8(samples)
    if mode != "RGB":
        samples = np.array(Image.frombytes(mode, samples.shape[1::-1], samples.tobytes()).convert("RGB"))
    return samples, warnings


def _scale_to_uint8(samples: Array) -> Array:
    return samples if samples.dtype == np.uint8 else cv2.convertScaleAbs(samples, alpha=1 / 257)


def attach_alpha(rgb: Array, alpha: "Array | None") -> Array:
    """Return RGBA from `rgb` and `alpha`, with black where alpha is under 50%; or `rgb` if there is no such pixel."""
    if alpha is None or (alpha := _scale_to_uint8(alpha)).min() > 127:
        return rgb
    rgba = cv2.cvtColor(cv2.bitwise_and(rgb, rgb, mask=(alpha > 127).view(np.uint8)), cv2.COLOR_RGB2RGBA)
    rgba[..., 3] = alpha
    return rgba


@lru_cache(maxsize=4)
def _create_converter(colour: bytes | ColourEncoding, mode: str) -> Converter | None:
    """Return a converter from `colour` and `mode` to sRGB, or None if no conversion applies."""
    if isinstance(colour, bytes) and (tag := _HDR_TAG.search(colour)):
        colour = parse_cicp(ord(tag[1]), ord(tag[2]), is_limited_range=not ord(tag[3]))
    if isinstance(colour, ColourEncoding):
        return None if colour == SRGB or mode != "RGB" else _LutConverter(SrgbConverter(colour))

    convert = IccConverter(colour, mode)
    return None if convert.is_srgb else _LutConverter(convert) if mode == "RGB" else convert


class _LutConverter:
    """Applies the RGB converter `convert`, through an equivalent and faster LUT after `COLOUR_COUNT` 8-bit pixels."""

    def __init__(self, convert: Converter) -> None:
        self._convert = convert
        self._pixel_count = 0
        self._lut: Array | None = None
        self._lock = threading.Lock()

    def __call__(self, samples: Array) -> Array:
        if samples.dtype != np.uint8:
            return self._convert(samples)
        with self._lock:
            if self._lut is None and self._pixel_count > COLOUR_COUNT:
                self._lut = build_lut(self._compute_lut_entries, np.int32)
            self._pixel_count += samples.shape[0] * samples.shape[1]
        if self._lut is None:
            return self._convert(samples)
        converted = np.empty(samples.shape, np.uint8)
        for top in range(0, len(samples), 64):
            padded = apply_lut(self._lut, samples[top : top + 64])[..., None].view(np.uint8)
            cv2.cvtColor(padded, cv2.COLOR_RGBA2RGB, dst=converted[top : top + 64])
        return converted

    def _compute_lut_entries(self, *channels: Array) -> Array:
        return pack_colours(self._convert(np.dstack(np.broadcast_arrays(*channels)).astype(np.uint8)))
