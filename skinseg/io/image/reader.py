"""Reading an image from any supported source as 8-bit sRGB, with its EXIF orientation applied."""

import warnings
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from skinseg._typing import Array, StrPath
from skinseg.core.geometry import apply_exif_orientation
from skinseg.core.options import MAX_MEGAPIXELS
from skinseg.io.colour.srgb import attach_alpha, convert_to_srgb
from skinseg.io.image import jpeg
from skinseg.io.image.decoding import DecodedImage, DownscalePolicy, decode_file, decode_high_depth_jpeg, decode_image
from skinseg.io.image.opening import (
    ImageSource,
    UnknownFormatError,
    check_image_size,
    get_source_name,
    open_source,
    read_from_start,
    read_image_header,
)

_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


class LoadedImage(NamedTuple):
    """sRGB `pixels` as `read_image` returns them, reduced by `downscale_factor` on each axis, and any `warnings`."""

    pixels: Array
    warnings: list[str]
    downscale_factor: int


def read_image(source: ImageSource, *, max_megapixels: float = MAX_MEGAPIXELS) -> Array:
    """Read an image as uint8 sRGB, with its EXIF orientation applied.

    Parameters
    ----------
    source : path, bytes, binary file or PIL image
        The image. Its format is detected from its content.
    max_megapixels : float
        The largest accepted image size.

    Returns
    -------
    ndarray
        (H, W, 3) RGB, or (H, W, 4) RGBA if any pixel is more than 50% transparent. Such pixels are set to black, and
        `Model.segment` never classifies them as skin.

    Raises
    ------
    SkinsegError
        If the image is missing, damaged or over `max_megapixels`, or its colours cannot be converted to sRGB.
    ValueError
        If `source` has an unsupported type, is closed, or is open in text mode.

    Examples
    --------
    >>> from PIL import Image
    >>> read_image(Image.new("CMYK", (3, 2), (0, 60, 90, 0)))[0, 0].tolist()
    [255, 195, 165]
    >>> read_image(Image.new("RGBA", (3, 2))).shape
    (2, 3, 4)
    """
    image = load_image(source, max_megapixels)
    for message in image.warnings:
        warnings.warn(message, stacklevel=2)
    return image.pixels


def load_image(
    source: ImageSource,
    max_megapixels: float = MAX_MEGAPIXELS,
    *,
    name: str | None = None,
    downscale_policy: DownscalePolicy | None = None,
) -> LoadedImage:
    """Read `source` as `read_image` does, with the same errors, but return the warnings instead of issuing them.

    `name` identifies the image in messages. `downscale_policy` allows a JPEG to be decoded at a reduced size.
    """
    name = name or get_source_name(source)
    with open_source(source, name) as opened_source:
        return convert_decoded_image(_decode_source(opened_source, max_megapixels, downscale_policy), name)


def convert_decoded_image(decoded: DecodedImage, name: str) -> LoadedImage:
    """Return `decoded` as sRGB pixels with its orientation applied. Each warning is prefixed with `name`."""
    rgb, colour_warnings = convert_to_srgb(decoded.samples, decoded.mode, decoded.colour)
    pixels = apply_exif_orientation(attach_alpha(rgb, decoded.alpha), decoded.orientation)
    messages = [f"{name}: {message}" for message in (*decoded.warnings, *colour_warnings)]
    return LoadedImage(pixels, messages, decoded.downscale_factor)


def read_raw_samples(path: StrPath, max_megapixels: float) -> Array:
    """Return the samples of the image at `path` without orientation or colour conversion, whatever its metadata.

    Raises SkinsegError if the file is missing, damaged or over `max_megapixels`.
    """
    with open_source(path, get_source_name(path)) as opened_source:
        return np.ascontiguousarray(_decode_source(opened_source, max_megapixels).samples)


def _decode_source(
    opened_source: BinaryIO | Image.Image, max_megapixels: float, downscale_policy: DownscalePolicy | None = None
) -> DecodedImage:
    if isinstance(opened_source, Image.Image):
        check_image_size(*opened_source.size, max_megapixels)
        return decode_image(opened_source)
    if read_from_start(opened_source, 4) in _TIFF_SIGNATURES:
        from skinseg.io.image.tiff import decode_tiff

        if decoded := decode_tiff(opened_source, max_megapixels):
            return decoded
    try:
        image, file = read_image_header(opened_source, max_megapixels)
    except UnknownFormatError:
        is_jpeg = read_from_start(opened_source, 2) == jpeg.SIGNATURE
        if is_jpeg and (decoded := decode_high_depth_jpeg(read_from_start(opened_source), max_megapixels)):
            return decoded
        raise
    return decode_file(image, read_from_start(file), downscale_policy)
