"""Opening image and mask files: source types, the size limit, and conversion of decoder errors to SkinsegError."""

import io
import os
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from PIL import Image, ImageFile, PngImagePlugin, UnidentifiedImageError
from PIL.ExifTags import Base

from skinseg._typing import StrPath
from skinseg.exceptions import SkinsegError, format_error, prefix_errors, require_extra
from skinseg.io.filesystem import require_file
from skinseg.io.image import png

ImageSource = StrPath | bytes | bytearray | memoryview | BinaryIO | Image.Image

# Pillow would also open formats that run other programs, such as EPS.
_FORMATS = ["JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF"]
_HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
_TIFF_YCBCR = 6
_MAX_METADATA_BYTES = 1 << 28
_PILLOW_LIMITS_LOCK = threading.Lock()


class UnknownFormatError(SkinsegError):
    """Pillow cannot identify the file."""


def get_source_name(source: ImageSource) -> str:
    """Return the name of `source` for messages: its path if it has one, otherwise "the image"."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    name = getattr(source, "filename" if isinstance(source, Image.Image) else "name", None)
    return name if name and isinstance(name, str) else "the image"


@contextmanager
def open_source(source: ImageSource, name: str) -> Iterator[BinaryIO | Image.Image]:
    """Yield `source` as a seekable binary file, or unchanged if it is a PIL image that may differ from its file.

    Raises ValueError if `source` is closed, in text mode or of an unsupported type. Any exception in the block is
    converted to a SkinsegError that is prefixed with `name`.
    """
    if isinstance(source, str | os.PathLike):
        require_file(source)
    elif isinstance(source, io.TextIOBase):
        raise ValueError(f"{name} is open as text; open it with mode 'rb'")
    elif getattr(source, "closed", False) or (_is_unloaded(source) and getattr(source.fp, "closed", not source.fp)):  # type: ignore[union-attr]
        raise ValueError(f"{name} was closed before it was read")
    elif not (isinstance(source, bytes | bytearray | memoryview | Image.Image) or hasattr(source, "read")):
        raise ValueError(f"expected a path, bytes, a binary file or a PIL image, not {type(source).__name__}")
    with prefix_errors(name):
        try:
            if isinstance(source, Image.Image) and not _is_unmodified_file_image(source):
                yield source
            else:
                with _open_as_file(source) as file:
                    yield file
        except SkinsegError:
            raise
        except (PermissionError, MemoryError) as error:
            raise SkinsegError(f"cannot read it: {format_error(error)}") from error
        except Exception as error:  # Decoders raise many types on damaged data.
            raise SkinsegError(f"damaged or truncated ({format_error(error)}); copy or download it again") from error


@contextmanager
def open_image(
    source: StrPath | bytes, max_megapixels: float, name: str | None = None
) -> Iterator[tuple[Image.Image, BinaryIO]]:
    """Yield the result of `read_image_header` for `source`. Errors are those of `open_source`, with `name`."""
    with open_source(source, name or get_source_name(source)) as file:
        assert not isinstance(file, Image.Image)
        yield read_image_header(file, max_megapixels)


def read_image_header(file: BinaryIO, max_megapixels: float) -> tuple[Image.Image, BinaryIO]:
    """Return a lazily decoded PIL image of `file`, and the file that it reads (for PNG, a sanitised copy).

    Raises UnknownFormatError for an unsupported format, and SkinsegError if the image is over `max_megapixels`.
    """
    head, formats = read_from_start(file, 40), _FORMATS
    if head.startswith(png.SIGNATURE) and head[12:16] == b"IHDR":
        width, height = struct.unpack_from(">II", head, 16)
        check_image_size(width, height, max_megapixels)
        file = io.BytesIO(png.sanitise_png(read_from_start(file)))
    elif head[4:8] == b"ftyp" and head[8:12] in _HEIC_BRANDS and b"avif" not in head:
        with require_extra("heic", "reading HEIC"):
            import pillow_heif
        pillow_heif.register_heif_opener()
        formats = ["HEIF"]
    with _disable_pillow_limits() as pillow_max_pixels:
        try:
            image = Image.open(file, formats=formats)
        except UnidentifiedImageError:
            raise UnknownFormatError(_describe_unknown_format(head)) from None
        check_image_size(*image.size, max_megapixels)
        if image.format == "TIFF" and image.tag_v2.get(Base.PhotometricInterpretation) == _TIFF_YCBCR:  # type: ignore[attr-defined]
            from PIL import TiffImagePlugin

            # Pillow's own decoder for uncompressed files ignores subsampling and ReferenceBlackWhite.
            previous_setting, TiffImagePlugin.READ_LIBTIFF = TiffImagePlugin.READ_LIBTIFF, True
            try:
                image = Image.open(file, formats=["TIFF"])
            finally:
                TiffImagePlugin.READ_LIBTIFF = previous_setting
        if image.format == "TIFF" and pillow_max_pixels and image.width * image.height > pillow_max_pixels:
            image.load()  # A TIFF is checked against that limit again when it loads.
    return image, file


def read_from_start(file: BinaryIO, max_bytes: int = -1) -> bytes:
    """Return the first `max_bytes` bytes of `file` (default: all), without changing its position."""
    position = file.tell()
    file.seek(0)
    data = file.read(max_bytes)
    file.seek(position)
    return data


def check_image_size(width: int, height: int, max_megapixels: float) -> None:
    """Raise SkinsegError if an image of `width` by `height` pixels exceeds `max_megapixels`."""
    if width * height > max_megapixels * 1e6:
        raise SkinsegError(
            f"{width}x{height} is {width * height / 1e6:.4g} megapixels, over the limit of "
            f"{max_megapixels:g}; increase max_megapixels (--max-megapixels, or data.max_megapixels in a config)"
        )


def read_exif(image: Image.Image) -> Image.Exif:
    """Return the EXIF of `image`. PNG's override of `getexif` is bypassed because it decodes the pixels."""
    return Image.Image.getexif(image)


def read_orientation(image: Image.Image) -> object:
    """Return the EXIF orientation of `image`, or None. Call it after decoding, in which Pillow applies a TIFF's."""
    try:
        return read_exif(image).get(Base.Orientation)
    except (SyntaxError, ValueError, struct.error):  # Malformed metadata must not prevent decoding.
        return None


@contextmanager
def _disable_pillow_limits() -> Iterator[int | None]:
    """Lift Pillow's global size limits within the block, and yield the previous `MAX_IMAGE_PIXELS`.

    The defaults reject a 200 MP phone image, and a PNG with a long editing history in its metadata.
    """
    with _PILLOW_LIMITS_LOCK:
        limits = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY
        Image.MAX_IMAGE_PIXELS = None
        PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = _MAX_METADATA_BYTES
        try:
            yield limits[0]
        finally:
            Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY = limits


def _is_unloaded(source: ImageSource) -> bool:
    return isinstance(source, ImageFile.ImageFile) and source._im is None


def _is_unmodified_file_image(image: Image.Image) -> bool:
    """Return whether `image` can be reread from its file, which preserves bit depth, colour tags and damage checks."""
    return (
        isinstance(image, ImageFile.ImageFile)
        and _is_unloaded(image)
        and image.format in (*_FORMATS, "MPO", "HEIF")
        and image.tell() == 0
        and not image.decoderconfig
    )


def _open_as_file(source: ImageSource) -> BinaryIO:
    if isinstance(source, str | os.PathLike):
        return open(source, "rb", buffering=1 << 16)
    if isinstance(source, Image.Image):
        return io.BytesIO(read_from_start(source.fp))  # type: ignore[attr-defined]
    return io.BytesIO(source if isinstance(source, bytes | bytearray | memoryview) else source.read())


def _describe_unknown_format(head: bytes) -> str:
    if not head:
        return "the file is empty; copy or download it again"
    if head.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not an image; run git lfs pull"
    return "damaged, or not an image in a supported format (JPEG, PNG, WebP, TIFF, BMP, PPM, GIF, AVIF, HEIC)"
