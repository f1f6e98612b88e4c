"""Image geometry: relative sizes, bounding boxes, resizing and EXIF orientation."""

import math
from collections.abc import Iterator

import cv2
import numpy as np

from skinseg._typing import Array
from skinseg.core.options import Box

_STRIP_ROWS = 96


def compute_equivalent_size(image: Array) -> float:
    """Return the square root of the area of `image`, in pixels. All relative sizes are fractions of this value."""
    return math.sqrt(image.shape[0] * image.shape[1])


def compute_bounding_box(mask: Array) -> Box:
    """Return the bounding box of the nonzero pixels of a bool or uint8 `mask`. Its area is 0 if there are none."""
    return Box(*cv2.boundingRect(mask.view(np.uint8)))


def compute_strip_boxes(mask: Array, row_count: int) -> Iterator[Box]:
    """Yield the bounding box of each horizontal strip of `row_count` rows of `mask` that has a nonzero pixel."""
    for top in range(0, len(mask), row_count):
        if (box := compute_bounding_box(mask[top : top + row_count])).area:
            yield box.translate(0, top)


def compute_scaled_size(image: Array, scale: float, *, multiple: int = 1) -> tuple[int, int]:
    """Return the (width, height) of `image` times `scale`, each rounded to a positive multiple of `multiple`."""
    height, width = (max(1, round(length * scale / multiple)) * multiple for length in image.shape[:2])
    return width, height


def resize_image(image: Array, size: tuple[int, int]) -> Array:
    """Return `image` resized to `size` (width, height), with anti-aliasing."""
    # Repeated halving is many times faster than INTER_AREA, and equally smooth.
    while image.shape[1] >= 2 * size[0] and image.shape[0] >= 2 * size[1]:
        image = cv2.resize(image, (image.shape[1] // 2, image.shape[0] // 2))
    return cv2.resize(image, size)


def upsample_sparse(array: Array, size: tuple[int, int]) -> Array:
    """Return the 2-D uint8 `array` upsampled bilinearly to `size`. Zero regions are skipped for an integer factor."""
    factor, bounds = size[0] // array.shape[1], Box.from_shape(array.shape)
    if size == bounds[2:]:
        return array
    if size != (bounds.width * factor, bounds.height * factor):
        return cv2.resize(array, size)
    upsampled = np.zeros(size[::-1], np.uint8)
    for box in compute_strip_boxes(array, _STRIP_ROWS):
        # Interpolation extends the nonzero region by one pixel, and computing that pixel reads one more.
        inner, outer = box.expand(1).intersect(bounds), box.expand(2).intersect(bounds)
        strip = cv2.resize(array[outer.slices], None, fx=factor, fy=factor)
        window = Box(*(factor * length for length in inner))
        upsampled[window.slices] = strip[window.translate(-factor * outer.x, -factor * outer.y).slices]
    return upsampled


def limit_image_size(image: Array, max_size: float) -> Array:
    """Return `image`, downscaled if its equivalent size exceeds `max_size` pixels."""
    size = compute_equivalent_size(image)
    return image if size <= max_size else resize_image(image, compute_scaled_size(image, max_size / size))


def resample_window(array: Array, extent: Box, window: Box, size: tuple[int, int] | None = None) -> Array:
    """Return the region `window` of a low-resolution `array` that covers the box `extent`, sampled bilinearly.

    Both boxes are in image pixels. The result has `size` (width, height), by default that of `window`.
    """
    size = size or window[2:]
    cells_per_pixel = np.divide(array.shape[1::-1], extent[2:])
    step = cells_per_pixel * window[2:] / size
    to_array = np.column_stack([np.diag(step), np.subtract(window[:2], extent[:2]) * cells_per_pixel + (step - 1) / 2])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(array, to_array, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)


# OpenCV's codes, by EXIF orientation.
_ROTATION_CODES = {3: cv2.ROTATE_180, 6: cv2.ROTATE_90_CLOCKWISE, 8: cv2.ROTATE_90_COUNTERCLOCKWISE}
_FLIP_CODES = {2: 1, 4: 0, 7: -1}


def apply_exif_orientation(pixels: Array, orientation: object) -> Array:
    """Return `pixels` transformed for display by the EXIF `orientation`. Values other than 2 to 8 are ignored."""
    if not isinstance(orientation, int):
        return pixels
    if orientation in _ROTATION_CODES:
        return cv2.rotate(pixels, _ROTATION_CODES[orientation])
    if orientation in (5, 7):
        pixels = cv2.transpose(pixels)
    return cv2.flip(pixels, _FLIP_CODES[orientation]) if orientation in _FLIP_CODES else pixels
