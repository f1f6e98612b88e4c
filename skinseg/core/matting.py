"""Alpha matting from the compositing equation: colour = alpha * skin + (1 - alpha) * background.

Near an edge, both colours are estimated from nearby confident pixels, which makes alpha a linear function of the pixel
colour. Its coefficients vary slowly, so they are computed at low resolution and applied at full resolution.
"""

import math
from itertools import combinations_with_replacement

import cv2
import numpy as np

from skinseg._typing import Array
from skinseg.core.geometry import (
    compute_bounding_box,
    compute_equivalent_size,
    compute_scaled_size,
    resample_window,
    resize_image,
)
from skinseg.core.options import Box
from skinseg.core.visualisation import render_binary_mask

# Maximum equivalent size of the low-resolution image. The sigmas and the radius below are in its pixels.
_WORKING_SIZE = 512
# Expected error of the model's edge position: in general, and where the model is confident.
_BAND_SIGMA = 2.2
_NARROW_BAND_SIGMA = 0.9
# Radius of the neighbourhood from which the skin and background colours are estimated.
_SAMPLING_RADIUS = 3.0
# Regularisation of the colour covariance. A skin-background difference below the noise (in [0, 255]), or below the
# weighted variation within each class, does not locate the edge.
_NOISE_SIGMA = 14.0
_COVARIANCE_WEIGHT = 2.0
# Greater than 1, so that alpha saturates despite shading and noise on both sides of the edge.
_ALPHA_GAIN = 1.25
_TILE_SIZE = 96
_KERNEL_3X3 = np.ones((3, 3), np.uint8)


def estimate_matte(colours: Array, score_u8: Array, mask: Array) -> Array:
    """Return the (H, W) uint8 alpha for the (H, W, 3) uint8 image `colours`, its `score_u8` and its bool `mask`."""
    alpha, image_box = np.zeros(mask.shape, np.uint8), Box.from_shape(mask.shape)
    scale = min(1.0, _WORKING_SIZE / compute_equivalent_size(mask))
    if not (skin_box := compute_bounding_box(mask)).area:
        return alpha
    region = skin_box.expand(math.ceil(4 * (_BAND_SIGMA + _SAMPLING_RADIUS) / scale)).intersect(image_box)
    size = compute_scaled_size(mask[region.slices], scale)
    crops = colours[region.slices], score_u8[region.slices], render_binary_mask(mask[region.slices])
    coefficients, solid, varying = _compute_alpha_coefficients(*(resize_image(crop, size) for crop in crops))
    grid_size = math.ceil(region.width / _TILE_SIZE), math.ceil(region.height / _TILE_SIZE)
    x_edges, y_edges = (
        np.linspace(0, length, count + 1).astype(int) for length, count in zip(region[2:], grid_size, strict=True)
    )
    varying_fraction, solid_fraction = (
        cv2.resize(array.astype(np.float32), grid_size, interpolation=cv2.INTER_AREA) for array in (varying, solid)
    )
    for row, column in np.argwhere((varying_fraction > 0) | (solid_fraction > 0.5)):
        left, right, top, bottom = map(int, (*x_edges[column : column + 2], *y_edges[row : row + 2]))
        tile = Box(region.x + left, region.y + top, right - left, bottom - top)
        if varying_fraction[row, column] > 0:
            homogeneous = cv2.cvtColor(colours[tile.slices], cv2.COLOR_RGB2RGBA)
            terms = cv2.multiply(resample_window(coefficients, region, tile), homogeneous, dtype=cv2.CV_32F)
            alpha[tile.slices] = cv2.transform(terms, np.ones((1, 4))).clip(0, 255) + 0.5
        else:
            alpha[tile.slices] = 255
    return alpha


def _compute_alpha_coefficients(colours: Array, score_u8: Array, mask_u8: Array) -> tuple[Array, Array, Array]:
    """Return (h, w, 4) coefficients of (`colours`, 255) for 255 * alpha, and masks of where alpha is 1 and varies."""
    wide, narrow = (
        cv2.GaussianBlur(mask_u8 * np.float32(1 / 255), (0, 0), sigma) for sigma in (_BAND_SIGMA, _NARROW_BAND_SIGMA)
    )
    score = cv2.blur(score_u8, (3, 3)) * np.float32(1 / 255)
    # A soft trimap. Its unknown band narrows where the model is confident, so fingers stay at 1, brows and lips at 0.
    inside = np.maximum(_apply_ramp(wide, 0.8, 0.97), _apply_ramp(np.minimum(narrow, score), 0.9, 0.99))
    outside = np.maximum(_apply_ramp(-wide, -0.2, -0.03), _apply_ramp(-np.maximum(narrow, score), -0.2, -0.06))
    unknown = (1 - inside) * (1 - outside)
    *slope, offset, confidence = (
        cv2.resize(array, mask_u8.shape[::-1])
        for array in _compute_discriminant(colours, inside + 0.02 * narrow**2, outside + 0.02 * (1 - narrow) ** 2)
    )
    prior = _apply_ramp(wide + narrow, 0.5, 1.5)
    offset = inside * (1 - outside) + unknown * (offset + confidence / 2 + (1 - confidence) * prior)
    solid = (offset >= 1) & (unknown == 0)
    varying = cv2.dilate(
        (unknown > 0).view(np.uint8) | cv2.morphologyEx(solid.view(np.uint8), cv2.MORPH_GRADIENT, _KERNEL_3X3),
        _KERNEL_3X3,
    )
    return cv2.merge([*(255 * unknown * array for array in slope), offset]), solid, varying > 0


def _apply_ramp(values: Array, start: float, end: float) -> Array:
    """Map `values` linearly from [`start`, `end`] to [0, 1], with clipping."""
    return ((values - start) * (1 / (end - start))).clip(0, 1)


def _compute_discriminant(colours: Array, skin_weight: Array, background_weight: Array) -> list[Array]:
    """Return the local Fisher discriminant of `colours` at half resolution: 3 slopes, offset, confidence.

    At confidence 1 it is -1/2 at the background mean and 1/2 at the skin mean, times `_ALPHA_GAIN`. It is insensitive
    to variation within a class, such as a patterned background.
    """
    size = compute_scaled_size(colours, 0.5)
    channels = cv2.split(cv2.resize(colours, size, interpolation=cv2.INTER_NEAREST_EXACT).astype(np.float32) - 128)
    means, covariance = [], np.zeros((3, 3, *size[::-1]), np.float32)
    for class_weight in (skin_weight, background_weight):
        weight = cv2.resize(class_weight, size, interpolation=cv2.INTER_NEAREST_EXACT) + 1e-5
        normaliser = 1 / _compute_local_mean(weight)
        weighted = [weight * channel for channel in channels]
        means.append(mean := np.stack([_compute_local_mean(channel) * normaliser for channel in weighted]))
        for row, column in combinations_with_replacement(range(3), 2):
            covariance[row, column] += (
                _compute_local_mean(weighted[row] * channels[column]) * normaliser - mean[row] * mean[column]
            )
    noise = np.eye(3, dtype=np.float32)[..., None, None] * _NOISE_SIGMA**2
    # The symmetric 3x3 system of each pixel is solved through its adjugate.
    (a, b, c), (_, d, e), (_, _, f) = _COVARIANCE_WEIGHT * covariance + noise
    adjugate = d * f - e * e, c * e - b * f, b * e - c * d, a * f - c * c, b * c - a * e, a * d - b * b
    mean_difference, determinant = means[0] - means[1], a * adjugate[0] + b * adjugate[1] + c * adjugate[2]
    adjugate_rows = (0, 1, 2), (1, 3, 4), (2, 4, 5)
    products = [
        sum(adjugate[index] * value for index, value in zip(row, mean_difference, strict=True)) for row in adjugate_rows
    ]
    direction = np.stack(products) / determinant
    contrast = (direction * mean_difference).sum(axis=0)
    slope = direction * (_ALPHA_GAIN / (contrast + 1))
    return [*slope, -(slope * ((means[0] + means[1]) / 2 + 128)).sum(axis=0), contrast / (contrast + 1)]


def _compute_local_mean(values: Array) -> Array:
    return cv2.GaussianBlur(values, (0, 0), _SAMPLING_RADIUS / 2)
