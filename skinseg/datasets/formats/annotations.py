"""Parsing the JSON annotations of labelling tools: image sizes, polygons and run lengths."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from pycocotools import mask as coco_mask

from skinseg._typing import Array
from skinseg.exceptions import SkinsegError, format_error, prefix_errors
from skinseg.io.image.opening import check_image_size
from skinseg.io.text_files import read_text

# How far a vertex may lie outside the image, in multiples of its longer side. Rasterising takes memory in proportion
# to the polygon's perimeter.
_MAX_OVERHANG = 4


@contextmanager
def convert_parse_errors(format_name: str, location: object) -> Iterator[None]:
    """Convert errors from malformed JSON content in the block to a SkinsegError naming `location` and `format_name`."""
    with prefix_errors(location):
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
            cause = f"missing key {error}" if isinstance(error, KeyError) else format_error(error)
            raise SkinsegError(f"damaged, or not {format_name} ({cause}); export it again") from error


def load_labels(path: Path, format_name: str) -> dict[str, Any]:
    """Return the JSON object in the file at `path`. Raise SkinsegError, naming `format_name`, if it is malformed."""
    text = read_text(path)
    with convert_parse_errors(format_name, path):
        if not isinstance(content := json.loads(text), dict):
            raise TypeError("the top-level value is not a JSON object")
        return content


def parse_shape(height: Any, width: Any, max_megapixels: float) -> tuple[int, int]:
    """Return `height` and `width` as integers. Raise ValueError below 1, and SkinsegError over `max_megapixels`."""
    height, width = int(height), int(width)
    if min(height, width) < 1:
        raise ValueError(f"invalid image size {width}x{height}")
    check_image_size(width, height, max_megapixels)
    return height, width


def parse_vertices(points: Any, shape: tuple[int, int]) -> Array:
    """Return `points` as (N, 2) x and y. Raise SkinsegError if one lies far outside an image of `shape`."""
    vertices = np.array(points, np.float64).reshape(-1, 2)
    if not (np.abs(vertices) <= (1 + _MAX_OVERHANG) * max(shape)).all():
        raise SkinsegError(f"a polygon lies far outside the {shape[1]}x{shape[0]} image")
    return vertices


def rasterise_polygon(points: Any, shape: tuple[int, int]) -> Array:
    """Return a bool mask of `shape` for the polygon `points`. (0, 0) is the top left corner of the first pixel."""
    vertices = parse_vertices(points, shape)
    if len(vertices) < 3:
        return np.zeros(shape, bool)
    return decode_run_lengths(coco_mask.frPyObjects([vertices.ravel().tolist()], *shape)[0]["counts"].decode(), shape)


def decode_run_lengths(counts: str | Sequence[int], shape: tuple[int, int]) -> Array:
    """Return a bool mask of `shape` from column-major run lengths `counts`, a list or a compressed COCO string.

    Raises SkinsegError if a length is negative, or if their sum is not the pixel count.
    """
    lengths = _decompress_run_lengths(counts) if isinstance(counts, str) else counts
    # The pycocotools decoder accepts too few runs, and leaves the remaining pixels uninitialised.
    if sum(lengths) != shape[0] * shape[1] or min(lengths) < 0:
        raise SkinsegError(f"its run lengths do not add up to {shape[1]}x{shape[0]} pixels; export it again")
    columns = np.repeat((np.arange(len(lengths)) % 2).astype(np.uint8), lengths).reshape(shape[::-1])
    return cv2.transpose(columns).view(bool)


def _decompress_run_lengths(text: str) -> list[int]:
    """Decode the compressed COCO string `text`. Return an empty list if a value exceeds 64 bits.

    Each character has five data bits and a continuation bit. From the fourth value on, value i is the difference from
    length i - 2.
    """
    lengths: list[int] = []
    value = bit_count = 0
    for code in text.encode():
        value |= ((code - 48) & 31) << bit_count
        bit_count += 5
        if not (code - 48) & 32:
            signed = value - (value >> (bit_count - 1) << bit_count)
            lengths.append(signed + (lengths[-2] if len(lengths) > 2 else 0))
            value = bit_count = 0
        elif bit_count > 64:
            return []
    return lengths
