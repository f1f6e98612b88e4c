"""Lookup tables over all 2^24 colours. A colour code is R + 256 G + 65536 B."""

import math
from collections.abc import Callable

import cv2
import numpy as np

from skinseg._typing import Array
from skinseg.parallel import map_in_threads

COLOUR_COUNT = 1 << 24
# Small enough that a strip's indices stay in the CPU cache until the lookup.
_STRIP_PIXELS = 1 << 17
_INDEX_MULTIPLIER = np.uint32(-255 * 256 % 2**32)


def pack_colours(image: Array) -> Array:
    """Return the (H, W) int32 colour codes of an (H, W, 3) uint8 RGB `image`."""
    codes = cv2.cvtColor(image, cv2.COLOR_RGB2RGBA).view("<i4")[..., 0]
    codes &= COLOUR_COUNT - 1
    return codes


def unpack_colours(codes: Array) -> tuple[Array, Array, Array]:
    """Return the red, green and blue values of the colour `codes`."""
    return codes & 255, (codes >> 8) & 255, codes >> 16


def compute_lut_index(codes: Array, out: "Array | None" = None) -> Array:
    """Return the table indices of int32 `codes`, `-255 * code mod 2^24`, in `out` if given. The top byte is ignored.

    The bytes of an index are approximately R, G - R and B - G. Colours that differ mainly in brightness, as is typical
    within an image, therefore share cache lines.
    """
    index = np.multiply(codes.view(np.uint32), _INDEX_MULTIPLIER, out=None if out is None else out.view(np.uint32))
    index >>= 8
    return index.view(np.int32)


def build_lut(function: Callable[[Array, Array, Array], Array], dtype: type = np.uint8) -> Array:
    """Return the (2^24,) `dtype` table of `function(red, green, blue)`, which must broadcast its arguments."""
    values = np.arange(256, dtype=np.int32)
    table: Array = np.empty(COLOUR_COUNT, dtype)
    red_green_indices = compute_lut_index(values + 256 * values[:, None]).astype(np.intp)

    def fill_entries(blue: Array) -> None:
        table[(red_green_indices + (blue << 16)) & (COLOUR_COUNT - 1)] = function(values, values[:, None], blue)

    list(map_in_threads(fill_entries, values[:, None], prefetch=8))
    return table


def apply_lut(table: Array, image: Array, *, bgr: bool = False) -> Array:
    """Return the (H, W) entries of `table` for an (H, W, 3) uint8 `image`, which is BGR if `bgr` and otherwise RGB."""
    height, width = image.shape[:2]
    conversion = cv2.COLOR_BGR2RGBA if bgr else cv2.COLOR_RGB2RGBA
    strip_rows = math.ceil(height / math.ceil(height * width / _STRIP_PIXELS))
    result = np.empty((height, width), table.dtype)
    # Deliberately oversized; only the start is used. glibc retains twice its largest freed block, so this size keeps it
    # from returning the result and its mask to the OS after each image, which would double the run time.
    scratch = np.empty((max(3 * strip_rows, height // 2), width), np.uint32)
    indices = scratch[: 2 * strip_rows].reshape(strip_rows, -1).view(np.int64)
    padded = scratch[2 * strip_rows : 3 * strip_rows]
    for top in range(0, height, strip_rows):
        row_count = min(strip_rows, height - top)
        cv2.cvtColor(image[top : top + row_count], conversion, dst=padded[:row_count, :, None].view(np.uint8))
        indices[:row_count] = compute_lut_index(padded[:row_count], out=padded[:row_count])
        # No index is out of range, but the default mode would check them all and buffer the result.
        table.take(indices[:row_count], out=result[top : top + row_count], mode="wrap")
    return result
