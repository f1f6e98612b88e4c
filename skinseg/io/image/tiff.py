"""TIFF decoding with tifffile. Pillow misreads high-bit-depth, floating-point, planar and extra-channel files."""

import logging
from typing import BinaryIO

import cv2
import numpy as np
import tifffile
from PIL import Image
from PIL.ExifTags import Base
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TiffPage

from skinseg._typing import Array
from skinseg.exceptions import SkinsegError
from skinseg.io.colour.raw_samples import estimate_white_level, scale_to_uint16
from skinseg.io.colour.srgb import ColourMetadata, create_conversion_error
from skinseg.io.image.decoding import MULTI_FRAME_WARNING, DecodedImage, read_exif_colour
from skinseg.io.image.opening import check_image_size, read_from_start

_CHANNELS: dict[int, int] = {
    PHOTOMETRIC.MINISWHITE: 1,
    PHOTOMETRIC.MINISBLACK: 1,
    PHOTOMETRIC.PALETTE: 1,
    PHOTOMETRIC.RGB: 3,
    PHOTOMETRIC.YCBCR: 3,
    PHOTOMETRIC.CIELAB: 3,
    PHOTOMETRIC.SEPARATED: 4,
}
_MAX_CHANNELS = 16
# Without a handler, Python would print tifffile's warnings about non-standard tags.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def decode_tiff(source: BinaryIO, max_megapixels: float) -> DecodedImage | None:
    """Return the first page of the TIFF file `source`, or None if Pillow should decode it.

    Raises SkinsegError for a camera raw file, an unsupported colour model or a size over `max_megapixels`, and
    ValueError if strips or tiles are missing.
    """
    with tifffile.TiffFile(source, name="image") as file:
        page = file.pages.first
        _validate_page(page, read_from_start(source, 10), max_megapixels)
        if _should_use_pillow(page):
            return None
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        samples = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
        colour = page.iccprofile or read_exif_colour(lambda: _read_tiff_exif(source))
        decoded = _interpret_samples(samples, page, colour)
        return decoded._replace(warnings=(*decoded.warnings, MULTI_FRAME_WARNING)) if len(file.pages) > 1 else decoded


def _validate_page(page: TiffPage, head: bytes, max_megapixels: float) -> None:
    # The first page of a camera raw file is only a preview of the image.
    if page.is_dng or (page.is_reduced and page.subifds) or head[8:] == b"CR":
        raise SkinsegError("a camera's raw file; develop it, and export a JPEG or a TIFF")
    if page.photometric == PHOTOMETRIC.SEPARATED and page.samplesperpixel - len(page.extrasamples) != 4:
        raise create_conversion_error("inks other than CMYK")
    if page.photometric not in _CHANNELS or page.samplesperpixel > _MAX_CHANNELS:
        photometric = getattr(page.photometric, "name", page.photometric)
        raise create_conversion_error(f"TIFF colour model {photometric} with {page.samplesperpixel} channels")
    check_image_size(page.imagewidth, page.imagelength * page.imagedepth, max_megapixels)
    if not all(page.dataoffsets) or not all(page.databytecounts):
        raise ValueError("some of its rows were never written")


def _should_use_pillow(page: TiffPage) -> bool:
    """Return whether `page` is better decoded by Pillow's libtiff.

    It supports the fax codecs and all layouts of JPEG and 8-bit YCbCr, and is faster on LZW.
    """
    is_ycbcr = page.photometric == PHOTOMETRIC.YCBCR
    if page.bitspersample == 1 or (
        is_ycbcr and (page.is_subsampled or (page.bitspersample, page.samplesperpixel) == (8, 3))
    ):
        return True
    is_interleaved = page.planarconfig == PLANARCONFIG.CONTIG and page.samplesperpixel == _CHANNELS[page.photometric]
    is_interleaved_uint8 = is_interleaved and page.dtype == np.uint8 and page.bitspersample == 8
    return is_interleaved_uint8 and page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.LZW)


def _interpret_samples(samples: Array, page: TiffPage, colour: ColourMetadata) -> DecodedImage:
    """Return the (H, W, C) `samples` of `page` as full-range greyscale, RGB or CMYK, with a separate alpha channel."""
    photometric = page.photometric
    channel_count = _CHANNELS[photometric]
    # Some writers tag RGB as greyscale with three channels.
    if photometric == PHOTOMETRIC.MINISBLACK and samples.shape[2] == 3 and not any(page.extrasamples):
        channel_count = 3
    samples, extra_samples = samples[..., :channel_count], samples[..., channel_count:]
    warnings: list[str] = []
    if photometric == PHOTOMETRIC.PALETTE:
        assert page.colormap is not None
        samples = page.colormap.T[samples[..., 0].astype(np.uint16)]
        samples = samples * np.uint16(257) if page.colormap.max() < 256 else samples
    elif photometric == PHOTOMETRIC.CIELAB:
        samples, colour = _convert_lab_to_srgb(samples), None
    else:
        is_tagged = bool(colour) or photometric == PHOTOMETRIC.MINISWHITE
        samples, warnings = _scale_to_full_range(samples, page, is_tagged=is_tagged)
    if photometric == PHOTOMETRIC.MINISWHITE:
        samples = ~samples
    if photometric == PHOTOMETRIC.YCBCR:
        samples = cv2.cvtColor(samples[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB)
    alpha = None
    # An unspecified channel is a saved selection or a further band, not transparency.
    extra_types = page.extrasamples or (EXTRASAMPLE.UNASSALPHA,)
    alpha_index = next((index for index, extra_type in enumerate(extra_types) if extra_type), None)
    if extra_samples.size and alpha_index is not None:
        alpha = _scale_to_full_range(extra_samples[..., alpha_index], page, is_tagged=extra_samples.dtype.kind != "f")[
            0
        ]
        if extra_types[alpha_index] == EXTRASAMPLE.ASSOCALPHA:
            samples = scale_to_uint16(samples / np.maximum(alpha, 1, dtype=np.float32)[..., None], 1)
    mode = {1: "L", 3: "RGB", 4: "CMYK"}[samples.shape[2]]
    samples = np.ascontiguousarray(samples[..., 0] if mode == "L" else samples)
    return DecodedImage(samples, mode, alpha, colour, page.tags.valueof(Base.Orientation), tuple(warnings))


def _scale_to_full_range(samples: Array, page: TiffPage, *, is_tagged: bool) -> tuple[Array, list[str]]:
    if samples.dtype.kind in "ub" and page.bitspersample not in (8, 16, 32, 64):
        return scale_to_uint16(samples, 2**page.bitspersample - 1), []
    if samples.dtype.kind == "i" and samples.min() < 0:
        samples = samples.view(f"u{samples.itemsize}") ^ (1 << (8 * samples.itemsize - 1))
    if samples.dtype == np.uint8:
        return samples, []
    white_level, warnings = estimate_white_level(samples, is_tagged=is_tagged)
    declared_max = np.max(page.tags.valueof(Base.MaxSampleValue, 0))
    if warnings and declared_max in (1023, 4095, 16383, 65535):
        white_level, warnings = int(declared_max), []
    return scale_to_uint16(samples, white_level), warnings


def _read_tiff_exif(source: BinaryIO) -> Image.Exif:
    exif = Image.Exif()
    source.seek(0)
    exif.load_from_fp(source)
    return exif


def _convert_lab_to_srgb(samples: Array) -> Array:
    from imagecodecs import cms_profile, cms_transform

    lab = samples.astype(np.float32)
    if samples.dtype.kind != "f":
        lab[..., 0] *= 100 / np.iinfo(samples.dtype).max
        lab[..., 1:] = samples[..., 1:].view(f"i{samples.itemsize}") / 256 ** (samples.itemsize - 1)
    return cms_transform(
        lab, cms_profile("lab4"), cms_profile("srgb"), colorspace="lab", outcolorspace="rgb", outdtype=np.uint16
    )
