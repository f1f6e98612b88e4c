"""Edge-aware upsampling of coarse skin scores to the image size."""

import cv2
import numpy as np

from skinseg._typing import Array
from skinseg.core.geometry import compute_equivalent_size
from skinseg.core.model_output import quantise_logits

# Below this upsampling factor, edge refinement does not improve the mask.
_MIN_REFINEMENT_SCALE = 3.0
# Colours are averaged in cells of this size in coarse pixels, and then over a window of cells.
_CELL_SIZE = 2
_WINDOW_CELLS = (3, 3)
# The uint8 score added by the full difference between the local non-skin and skin colours. It exceeds 255, so that
# a slightly misplaced edge is corrected.
_DETAIL_GAIN = 320.0
# Refinement is attenuated where the skin and non-skin colours are closer than this 8-bit RGB distance.
_LOW_CONTRAST = 30.0
# Scores within this distance of 0 or 255, which cover most of an image, are not refined.
_CONFIDENT_MARGIN = 8
# Scores up to this value are set to zero, because later steps skip zero regions.
_NOISE_FLOOR = 3
_FADE_WIDTH = 64
# Logits are quantised to this resolution, so that a lookup table can convert them to uint8 scores.
_STEPS_PER_LOGIT = 20
_SCORE_LUT = quantise_logits((np.arange(256) - 127.5) / _STEPS_PER_LOGIT)
_SCORE_LUT[_SCORE_LUT <= _NOISE_FLOOR] = 0
_STRIP_PIXELS = 1 << 19


def upsample_scores(logits: Array, coarse_image: Array, image: Array, out: Array, *, bgr: bool = False) -> None:
    """Write to `out` the (H, W) uint8 scores of `image`, which is BGR if `bgr`, upsampled from the float32 `logits`.

    `coarse_image` is the RGB network input that produced `logits`. Near an edge, the residual `image - coarse_image` is
    projected on the local direction from non-skin colour to skin colour, and added to the score. Unlike classification
    by colour, this preserves shaded skin.
    """
    height, width = image.shape[:2]
    logits = cv2.resize(logits, coarse_image.shape[1::-1])
    coarse_scores = cv2.LUT(cv2.addWeighted(logits, _STEPS_PER_LOGIT, logits, 0, 127.5, dtype=cv2.CV_8U), _SCORE_LUT)
    cv2.resize(coarse_scores, (width, height), dst=out)
    min_refined_size = _MIN_REFINEMENT_SCALE * compute_equivalent_size(logits)
    if compute_equivalent_size(image) < min_refined_size or not coarse_scores.any():
        return
    coefficients = _compute_edge_coefficients(coarse_scores, coarse_image)
    scale_x, scale_y = np.float32(coefficients.shape[1] / width), np.float32(coefficients.shape[0] / height)
    strip_height = max(1, _STRIP_PIXELS // width)
    for top in range(0, height, strip_height):
        strip = np.ascontiguousarray(out[top : top + strip_height]).reshape(-1)
        # The uint8 subtraction wraps around, so one comparison excludes both confident ranges.
        if (uncertain := np.flatnonzero(strip - _CONFIDENT_MARGIN <= 255 - 2 * _CONFIDENT_MARGIN)).size:
            y = uncertain // width
            x, y = (uncertain - y * width).astype(np.float32), (y + top).astype(np.float32)
            grid_x, grid_y = (x + 0.5) * scale_x - 0.5, (y + 0.5) * scale_y - 0.5
            red, green, blue, offset = _sample_bilinear(coefficients, grid_x, grid_y).T
            colours = image[top : top + strip_height].reshape(-1, 3).take(uncertain, axis=0).T[:: -1 if bgr else 1]
            detail = red * colours[0] + green * colours[1] + blue * colours[2] + offset
            scores = strip[uncertain].astype(np.float32)
            # Fading the correction toward 0 and 255 avoids a discontinuity there, and noise far from the edge.
            fade = np.minimum(np.minimum(scores, 255 - scores) / _FADE_WIDTH, 1)
            strip[uncertain] = (scores + 0.5 + detail * fade).clip(0, 255)
            out[top : top + strip_height] = strip.reshape(-1, width)


def _compute_edge_coefficients(scores: Array, coarse_image: Array) -> Array:
    """Return (red, green, blue, offset) for each cell: an affine function of RGB that is 0 at `coarse_image`.

    The function increases toward the local skin colour.
    """
    grid_size = scores.shape[1] // _CELL_SIZE, scores.shape[0] // _CELL_SIZE
    rgba = cv2.cvtColor(cv2.resize(coarse_image, grid_size), cv2.COLOR_RGB2RGBA)
    cell_scores = cv2.resize(scores, grid_size)
    means, weights = [], []
    for is_confident in (cell_scores > 191, cell_scores < 64):
        masked = cv2.bitwise_and(rgba, rgba, mask=is_confident.view(np.uint8))
        sums = np.stack([cv2.boxFilter(channel, cv2.CV_32F, _WINDOW_CELLS) for channel in cv2.split(masked)])
        weights.append(sums[3])
        means.append(sums[:3] * (255 / np.maximum(sums[3], 1)))
    direction = means[0] - means[1]
    # A window with few confident pixels of either class contains no edge.
    support = np.minimum(np.minimum(*weights) / 16, 1)
    direction *= _DETAIL_GAIN * support / ((direction**2).sum(axis=0) + _LOW_CONTRAST**2)
    red, green, blue = direction
    colours = cv2.split(rgba)
    return cv2.merge([red, green, blue, -(red * colours[0] + green * colours[1] + blue * colours[2])])


def _sample_bilinear(grid: Array, x: Array, y: Array) -> Array:
    """Return the (N, channels) values of `grid`, interpolated bilinearly at the N points (`x`, `y`)."""
    # `remap` takes its points as an image, whose dimensions must be under 2^15.
    points = np.zeros((2, len(x) // 256 + 1, 256), np.float32)
    points.reshape(2, -1)[:, : len(x)] = x, y
    sampled = cv2.remap(grid, points[0], points[1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return sampled.reshape(-1, grid.shape[2])[: len(x)]
