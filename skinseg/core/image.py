"""Validation of image arrays, and their conversion to 8-bit colours and an opacity mask."""

from typing import NamedTuple

import cv2
import numpy as np

from skinseg._typing import Array

# Resampling can overshoot [0, 1] by this much. A larger excess indicates another scale, such as 0 to 255.
_FLOAT_RANGE_TOLERANCE = 0.25


class ImageData(NamedTuple):
    """`colours` is (H, W, 3) uint8, black where transparent. `opaque` is (H, W) bool, or None if fully opaque."""

    colours: Array
    opaque: "Array | None" = None


def is_bgr(channels: str) -> bool:
    """Return whether `channels` is "bgr", ignoring case. Raise ValueError unless it is "rgb" or "bgr"."""
    if str(channels).lower() not in ("rgb", "bgr"):
        raise ValueError(f"channels must be 'rgb' or 'bgr', not {channels!r}")
    return channels.lower() == "bgr"


def normalise_image(image: Array) -> ImageData:
    """Return the ImageData of `image`: (H, W), (H, W, 3), or (H, W, 4) with alpha; uint8, or float in [0, 1].

    A pixel with alpha below 128 is transparent. Raises ValueError for any other shape, dtype or range.
    """
    image = np.asarray(image)
    if image.shape[2:] not in ((), (3,), (4,)) or image.ndim < 2 or not image.size:
        raise ValueError(
            f"expected an image of shape (H, W, 3), not {image.shape}; use skinseg.read_image to load a file"
        )
    image = _convert_to_uint8(image)
    if image.ndim == 2:
        return ImageData(cv2.cvtColor(image, cv2.COLOR_GRAY2RGB))
    if image.shape[2] == 3:
        return ImageData(image)
    colours, opaque = cv2.cvtColor(image, cv2.COLOR_RGBA2RGB), image[..., 3] > 127
    if opaque.all():
        return ImageData(colours)
    return ImageData(cv2.bitwise_and(colours, colours, mask=opaque.view(np.uint8)), opaque)


def _convert_to_uint8(image: Array) -> Array:
    if image.dtype == np.uint8:
        return image
    if image.dtype.kind != "f":
        raise ValueError(f"expected a uint8 image, or floats on 0 to 1, not {image.dtype}")
    low, high = image.min(), image.max()
    if not -_FLOAT_RANGE_TOLERANCE <= low <= high <= 1 + _FLOAT_RANGE_TOLERANCE:
        raise ValueError(f"a float image must be on 0 to 1, not on {low:g} to {high:g}; rescale it, or pass uint8")
    return (image.astype(np.float32).clip(0, 1) * 255 + 0.5).astype(np.uint8)
