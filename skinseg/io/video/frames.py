"""A video frame, and the sources of frames that need no video extra: image directories and animated images."""

import math
import os
import re
from collections.abc import Iterator
from fractions import Fraction
from numbers import Real
from typing import NamedTuple

from PIL import Image

from skinseg._typing import Array, StrPath
from skinseg.core.options import MAX_MEGAPIXELS
from skinseg.exceptions import SkinsegError
from skinseg.io.filesystem import IMAGE_SUFFIXES, list_files, normalise_name
from skinseg.io.image.decoding import METADATA_BYTES, decode_image
from skinseg.io.image.opening import check_image_size, open_image, open_source, read_from_start
from skinseg.io.image.reader import convert_decoded_image, load_image

_DIGITS = re.compile(r"([0-9]+)")
_ANIMATION_SIGNATURES = re.compile(rb"GIF8|RIFF....WEBP|\x89PNG|....ftypavi[fs]", re.DOTALL)
# Browsers show an animation's frame for 100 ms if it declares 10 ms or less.
_MAX_IGNORED_DELAY_MS = 10
_DEFAULT_DELAY_MS = 100


class FrameTiming(NamedTuple):
    """A frame's `start` and `duration`, in units of `time_base` seconds."""

    start: int
    duration: int
    time_base: Fraction


class Frame(NamedTuple):
    """A video frame. `number` is its 0-based index, and `image` has the format that `read_image` returns.

    `pixel_aspect` is a pixel's width divided by its height. `time` is the frame's start in seconds.
    """

    number: int
    image: Array
    timing: FrameTiming
    pixel_aspect: Fraction = Fraction(1)
    warnings: tuple[str, ...] = ()

    @property
    def time(self) -> float:
        """The presentation time in seconds."""
        return float(self.timing.start * self.timing.time_base)


def compute_frame_duration(fps: float) -> Fraction:
    """Return the seconds between frames. Raises `ValueError` unless `fps` is a finite number of at least 0.001."""
    if not (isinstance(fps, Real) and 0.001 <= float(fps) < math.inf):
        raise ValueError(f"fps must be a number from 0.001 up, not {fps!r}")
    return 1 / Fraction(float(fps)).limit_denominator(1001)


def list_frames(directory: StrPath) -> list[str]:
    """Return the paths of the images directly in `directory` in natural order, such as 2.png before 10.png.

    Raises SkinsegError if there are none.
    """
    names = [name for name in list_files(directory, IMAGE_SUFFIXES) if "/" not in name]
    if not names:
        raise SkinsegError(f"{os.fspath(directory)}: there are no images directly in this directory to read as frames")
    return [os.path.join(directory, name) for name in sorted(names, key=_get_natural_sort_key)]


def read_frame_directory(directory: StrPath, fps: float, max_megapixels: float = MAX_MEGAPIXELS) -> Iterator[Frame]:
    """Return an iterator over the images of `list_frames(directory)` as frames at `fps` frames per second.

    Raises ValueError at once for an invalid `fps`. Iteration raises SkinsegError for an image that is unreadable or
    over `max_megapixels`.
    """
    frame_duration = compute_frame_duration(fps)

    def read_images() -> Iterator[Frame]:
        for number, path in enumerate(list_frames(directory)):
            image = load_image(path, max_megapixels)
            yield Frame(number, image.pixels, FrameTiming(number, 1, frame_duration), warnings=tuple(image.warnings))

    return read_images()


def is_animation_format(path: StrPath) -> bool:
    """Return whether `path` starts as a GIF, WebP, PNG or AVIF. Raises `SkinsegError` if it cannot be opened."""
    with open_source(path, os.fspath(path)) as file:
        assert not isinstance(file, Image.Image)
        return _ANIMATION_SIGNATURES.match(file.read(12)) is not None


def read_animation(path: StrPath, max_megapixels: float = MAX_MEGAPIXELS) -> Iterator[Frame]:
    """Yield the frames of the animated image `path` once, each composited and timed as a browser shows it.

    Raises `SkinsegError` after the last complete frame of a damaged file, and at a frame over `max_megapixels`.
    """
    start = 0
    with open_image(path, max_megapixels) as (animation, file):
        head = read_from_start(file, METADATA_BYTES)
        # An APNG's default image is shown only by viewers that cannot animate it.
        first_index = int(animation.info.get("default_image", False))
        for number, index in enumerate(range(first_index, getattr(animation, "n_frames", 1))):
            animation.seek(index)
            check_image_size(*animation.size, max_megapixels)
            image = convert_decoded_image(decode_image(animation, head), os.fspath(path))
            delay_ms = round(animation.info.get("duration") or 0)
            timing = FrameTiming(
                start, delay_ms if delay_ms > _MAX_IGNORED_DELAY_MS else _DEFAULT_DELAY_MS, Fraction(1, 1000)
            )
            yield Frame(number, image.pixels, timing, warnings=tuple(image.warnings))
            start += timing.duration


def _get_natural_sort_key(name: str) -> list[int | str]:
    return [int(part) if index % 2 else part for index, part in enumerate(_DIGITS.split(normalise_name(name)))]
