"""Morphological operations on masks. Sizes are fractions of the image's equivalent size or area."""

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from skinseg._typing import Array
from skinseg.core.geometry import compute_equivalent_size


class CleanupSizes(NamedTuple):
    """Relative radii of the square opening and closing, and the minimum relative area of a component's contour."""

    opening: float = 0.0
    closing: float = 0.0
    min_area: float = 0.0


_CANDIDATE_SIZES = {"opening": (0.002, 0.004), "closing": (0.002, 0.004), "min_area": (0.0001, 0.0004, 0.0016)}


def clean_mask(mask: Array, sizes: CleanupSizes) -> Array:
    """Return the bool `mask` after opening, closing and removal of small components, as given by `sizes`.

    Holes that the closing does not fill are preserved, because eyes and mouths are holes.
    """
    opening, closing = (round(fraction * compute_equivalent_size(mask)) for fraction in (sizes.opening, sizes.closing))
    pixels = mask.view(np.uint8).copy()
    # The dilation that ends the opening and the one that starts the closing are done as one.
    for operation, radius in ((cv2.erode, opening), (cv2.dilate, opening + closing), (cv2.erode, closing)):
        if radius:
            operation(pixels, np.ones((2 * radius + 1,) * 2, np.uint8), dst=pixels)
    if sizes.min_area:
        # Contours are twenty times faster than connected-component labelling with areas.
        contours, hierarchy = cv2.findContours(pixels, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
        for index in np.flatnonzero(hierarchy[0, :, 3] < 0).tolist() if contours else ():
            if cv2.contourArea(contours[index]) < sizes.min_area * mask.size:
                cv2.drawContours(pixels, [contours[index]], 0, (0,), cv2.FILLED)
    return pixels.view(bool)


def tune_cleanup(compute_loss: Callable[[CleanupSizes], float]) -> CleanupSizes:
    """Return the sizes that minimise `compute_loss`, searching one field at a time. A field stays 0 on a tie."""
    best_sizes, best_loss = CleanupSizes(), compute_loss(CleanupSizes())
    for field_name, values in _CANDIDATE_SIZES.items():
        for candidate in [best_sizes._replace(**{field_name: value}) for value in values]:
            if (loss := compute_loss(candidate)) < best_loss:
                best_sizes, best_loss = candidate, loss
    return best_sizes


def grow_mask(mask: Array, fraction: float) -> Array:
    """Return the bool `mask` dilated by `fraction` of its equivalent size, or eroded if `fraction` is negative."""
    region = ~mask if fraction > 0 else mask
    distance = cv2.distanceTransform(region.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5)
    is_far = distance > round(abs(fraction) * compute_equivalent_size(mask))
    return ~is_far if fraction > 0 else is_far
