"""Colour space conversions of 8-bit sRGB colours.

Each function in `COLOUR_SPACES` takes three broadcastable integer arrays (`red`, `green`, `blue`; 0 to 255) and returns
one float64 array per axis, in [0, 1]. Each ratio is a single division of integers, so a colour that lies exactly on a
bin edge is never rounded into the adjacent bin.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from skinseg._typing import Array

Axes = tuple[Array, ...]

D65 = (0.3127, 0.3290)
# The x and y of sRGB's white, red, green and blue, from IEC 61966-2-1.
SRGB_PRIMARIES = (*D65, 0.640, 0.330, 0.300, 0.600, 0.150, 0.060)


def linearise_srgb(encoded: Array) -> Array:
    """Return the linear-light values of the sRGB values `encoded`, both in [0, 1], as in IEC 61966-2-1."""
    return np.where(encoded <= 0.04045, encoded / 12.92, ((encoded + 0.055) / 1.055) ** 2.4)


def compute_rgb_to_xyz(primaries: tuple[float, ...]) -> Array:
    """Return the 3x3 matrix from linear RGB to XYZ (white at Y = 1) for `primaries` ordered as `SRGB_PRIMARIES`."""
    x, y = np.reshape(primaries[2:], (3, 2)).T
    # Rounding to the published decimals keeps colours that lie on a bin's edge in the bins of stored models.
    xyz = np.stack([x, y, np.round(1 - x - y, 12)])
    return xyz * np.linalg.solve(xyz, np.array([*primaries[:2], 1 - sum(primaries[:2])]) / primaries[1])


_LINEAR_LUT = linearise_srgb(np.arange(256) / 255)
_RGB_TO_XYZ = compute_rgb_to_xyz(SRGB_PRIMARIES)
_WHITE_XYZ = _RGB_TO_XYZ.sum(axis=1)


def _compute_chromaticity(first: Array, second: Array, total: Array, default: tuple[float, float]) -> Axes:
    """Return `first / total` and `second / total`, or `default` where `total` is 0."""
    is_positive = total > 0
    divisor = np.where(is_positive, total, 1)
    return np.where(is_positive, first / divisor, default[0]), np.where(is_positive, second / divisor, default[1])


def _transform_linear_rgb(matrix: Array, red: Array, green: Array, blue: Array) -> Axes:
    red, green, blue = _LINEAR_LUT[red], _LINEAR_LUT[green], _LINEAR_LUT[blue]
    return tuple(row[0] * red + (row[1] * green + row[2] * blue) for row in matrix)


def compute_cielab(red: Array, green: Array, blue: Array) -> Axes:
    """Return L* (0 to 100), a* and b* of 8-bit sRGB `red`, `green` and `blue`, under D65, as in CIE 15."""
    x, y, z = (
        np.where(ratio > (6 / 29) ** 3, np.cbrt(ratio), ratio * (841 / 108) + 4 / 29)
        for ratio in _transform_linear_rgb(_RGB_TO_XYZ / _WHITE_XYZ[:, None], red, green, blue)
    )
    return 116 * y - 16, 500 * (x - y), 200 * (y - z)


def compute_rg(red: Array, green: Array, blue: Array) -> Axes:
    """Return `red` and `green`, each divided by the sum of the three channels. Both are 1/3 for black."""
    return _compute_chromaticity(red, green, red + green + blue, (1 / 3, 1 / 3))


def compute_cbcr(red: Array, green: Array, blue: Array) -> Axes:
    """Return the full-range ITU-R BT.601 Cb and Cr of `red`, `green` and `blue`. Both are 0.5 for greys."""
    return (
        (886 * (blue + 255) - 587 * green - 299 * red) / (1772 * 255),
        (701 * red + (701 * 255 - 587 * green - 114 * blue)) / (1402 * 255),
    )


def compute_hs(red: Array, green: Array, blue: Array) -> Axes:
    """Return the HSV hue (degrees / 360) and saturation of `red`, `green` and `blue`. Both are 0 for greys."""
    max_channel = np.maximum(red, np.maximum(green, blue))
    chroma = max_channel - np.minimum(red, np.minimum(green, blue))
    hue_numerator = np.where(
        max_channel == red,
        green - blue + 6 * chroma * (green < blue),
        np.where(max_channel == green, blue - red + 2 * chroma, red - green + 4 * chroma),
    )
    return hue_numerator / np.maximum(6 * chroma, 1), chroma / np.maximum(max_channel, 1)


def compute_xy(red: Array, green: Array, blue: Array) -> Axes:
    """Return the CIE 1931 chromaticity x and y of the linearised `red`, `green` and `blue`. Black maps to D65."""
    x, y, z = _transform_linear_rgb(_RGB_TO_XYZ, red, green, blue)
    return _compute_chromaticity(x, y, x + y + z, D65)


def compute_ab(red: Array, green: Array, blue: Array) -> Axes:
    """Return CIELAB a* and b* of `red`, `green` and `blue`, each scaled as (value + 128) / 255."""
    return tuple((axis + 128) / 255 for axis in compute_cielab(red, green, blue)[1:])


def compute_rgb(red: Array, green: Array, blue: Array) -> Axes:
    """Return `red`, `green` and `blue` divided by 256, so that a power-of-two bin count divides them evenly."""
    return red / 256, green / 256, blue / 256


class ColourSpace(NamedTuple):
    """A conversion function and its axis names. `is_hue_first` means that the first axis is cyclic."""

    features: Callable[[Array, Array, Array], Axes]
    axes: tuple[str, ...]
    is_hue_first: bool = False


COLOUR_SPACES = {
    "rg": ColourSpace(compute_rg, ("r", "g")),
    "cbcr": ColourSpace(compute_cbcr, ("Cb", "Cr")),
    "hs": ColourSpace(compute_hs, ("H", "S"), is_hue_first=True),
    "xy": ColourSpace(compute_xy, ("x", "y")),
    "ab": ColourSpace(compute_ab, ("a", "b")),
    "rgb": ColourSpace(compute_rgb, ("R", "G", "B")),
}
