"""Measurement of the area and apparent colour of the skin in an image."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from skinseg._typing import Array
from skinseg.core.colour_spaces import compute_cielab
from skinseg.core.geometry import compute_bounding_box
from skinseg.core.image import normalise_image
from skinseg.core.lut import pack_colours, unpack_colours

# The Monk Skin Tone Scale, lightest first, in sRGB: by Ellis Monk with Google, doi:10.31235/osf.io/pdf4c.
_MONK_HEX = "f6ede4 f3e7db f7ead0 eadaba d7bd96 a07e56 825c43 604134 3a312a 292420"
_MONK_LAB = np.transpose(compute_cielab(*np.frombuffer(bytes.fromhex(_MONK_HEX), np.uint8).reshape(-1, 3).T))
# For speed, medians of larger regions are computed on a regular grid of about this many pixels.
_MEDIAN_SAMPLE_COUNT = 1 << 17
# Resolution, per CIELAB unit, of the histogram that locates a median before sorting.
_MEDIAN_BINS_PER_UNIT = 8
# A colour is neutral if its CIELAB chroma is below this constant plus this slope times L*. No Monk swatch is.
_NEUTRAL_CHROMA = 2.0
_NEUTRAL_CHROMA_PER_LIGHTNESS = 0.03


class Measurements(NamedTuple):
    """The area and colour of the skin in an image. The colour fields are None if there is no skin.

    Attributes
    ----------
    skin_pixels : int
        Number of skin pixels.
    skin_share : float
        `skin_pixels` as a fraction of all pixels.
    mean_r, mean_g, mean_b : float or None
        Mean sRGB values, from 0 to 255.
    median_l, median_a, median_b : float or None
        Median CIELAB values. The fields below describe this colour, and are None if it is neutral (grey).
    ita : float or None
        Individual typology angle atan((L* - 50) / |b*|), in degrees.
    hue : float or None
        Hue angle atan2(b*, a*), from 0 to 360 degrees.
    monk : int or None
        Nearest swatch of the Monk Skin Tone Scale, from 1 to 10.
    """

    skin_pixels: int
    skin_share: float
    mean_r: float | None = None
    mean_g: float | None = None
    mean_b: float | None = None
    median_l: float | None = None
    median_a: float | None = None
    median_b: float | None = None
    ita: float | None = None
    hue: float | None = None
    monk: int | None = None


def measure_array(image: Array, mask: Array, *, bgr: bool = False) -> Measurements:
    """Return the Measurements of the opaque pixels of `image` (BGR if `bgr`) under `mask`.

    Raises ValueError if `normalise_image` rejects `image`, or if `mask` is not binary or has another shape.
    """
    colours, opaque = normalise_image(image)
    skin = _convert_to_bool_mask(mask, colours.shape[:2])
    return measure_patch(colours, skin if opaque is None else skin & opaque, skin.size, bgr=bgr)


def measure_patch(colours: Array, skin: Array, image_pixel_count: int, *, bgr: bool = False) -> Measurements:
    """Return the Measurements of the (h, w, 3) uint8 `colours` (BGR if `bgr`) under the (h, w) bool mask `skin`.

    The arrays may be a crop; `image_pixel_count` is the area of the full image.
    """
    if not (box := compute_bounding_box(skin)).area:
        return Measurements(0, 0.0)
    colours, mask_u8, channel_step = colours[box.slices], skin[box.slices].view(np.uint8), -1 if bgr else 1
    skin_count = cv2.countNonZero(mask_u8)
    red, green, blue = (
        round(mean * skin_count) / skin_count for mean in cv2.mean(colours, mask_u8)[:3][::channel_step]
    )
    if (step := math.sqrt(skin_count / _MEDIAN_SAMPLE_COUNT)) > 1:
        size = math.ceil(box.width / step), math.ceil(box.height / step)
        sample: list[Array] = [cv2.resize(array, size, interpolation=cv2.INTER_NEAREST) for array in (colours, mask_u8)]
        colours, mask_u8 = sample if sample[1].any() else (colours, mask_u8)
    codes, counts = np.unique(pack_colours(colours)[mask_u8.view(bool)], return_counts=True)
    lightness, a, b = (
        _compute_weighted_median(axis, counts) for axis in compute_cielab(*unpack_colours(codes)[::channel_step])
    )
    measurements = Measurements(skin_count, skin_count / image_pixel_count, red, green, blue, lightness, a, b)
    if math.hypot(a, b) < _NEUTRAL_CHROMA + _NEUTRAL_CHROMA_PER_LIGHTNESS * lightness:
        return measurements
    # With a signed b*, dark skin under bluish light (b* < 0) would have the angle of very light skin.
    ita, hue = math.degrees(math.atan2(lightness - 50, abs(b))), math.degrees(math.atan2(b, a)) % 360
    monk = 1 + int(((_MONK_LAB - (lightness, a, b)) ** 2).sum(axis=1).argmin())
    return measurements._replace(ita=ita, hue=hue, monk=monk)


def _convert_to_bool_mask(mask: Array, shape: tuple[int, ...]) -> Array:
    mask = np.asarray(mask)
    if mask.shape != shape or mask.dtype.kind not in "biuf":
        raise ValueError(f"expected a bool mask of the image's shape, {shape}, not {mask.dtype} of shape {mask.shape}")
    if mask.dtype == bool:
        return mask
    skin = mask != 0
    if not any(np.array_equal(skin, mask == value) for value in (1, 255)):
        raise ValueError("the mask must be bool, 0 and 1, or 0 and 255; for a score or a matte, pass score > 0.5")
    return skin


def _compute_weighted_median(values: Array, counts: Array) -> float:
    """Return the median of `values`, each repeated by its entry of `counts`. Only the median's bins are sorted."""
    bins = ((values + 128) * _MEDIAN_BINS_PER_UNIT).astype(np.intp)
    cumulative_counts = np.bincount(bins + 1, counts).cumsum()
    ranks = np.array([(cumulative_counts[-1] + 1) // 2, cumulative_counts[-1] // 2 + 1])
    first_bin, last_bin = cumulative_counts.searchsorted(ranks) - 1
    indices = np.flatnonzero((bins >= first_bin) & (bins <= last_bin))
    indices = indices[values[indices].argsort()]
    positions = counts[indices].cumsum().searchsorted(ranks - cumulative_counts[first_bin])
    return float(values[indices[positions]].sum() / 2)
