"""Comparing video frames: sub-pixel registration of a patch, and detection of cuts and other sudden changes."""

from enum import IntEnum

import cv2
import numpy as np

from skinseg._typing import Array
from skinseg.core.geometry import compute_bounding_box
from skinseg.core.options import Box

# In cells: the maximum displacement of a patch between frames.
_SEARCH_RADIUS = 8
# In cells: the Lucas-Kanade step below which the iteration has converged.
_CONVERGENCE_THRESHOLD = 0.05
_MAX_ITERATIONS = 4
# Maximum samples per cell along each axis, which makes the cost independent of the patch size.
_MAX_CELL_SAMPLES = 3
# A cell has changed if it differs by this fraction of the patch's mean brightness, clipped to this 8-bit range.
_CHANGE_FRACTION = 0.3
_CHANGE_THRESHOLD_RANGE = (12, 24)


def build_transform(x: float, y: float, scale: float = 1.0) -> Array:
    """Return the 3x3 matrix that scales by `scale` and then translates by (`x`, `y`)."""
    return np.array([[scale, 0, x], [0, scale, y], [0, 0, 1]])


def warp_image(image: Array, to_source: Array, size: tuple[int, ...], border: int = cv2.BORDER_CONSTANT) -> Array:
    """Return `image` warped to `size` (width, height). The 3x3 `to_source` maps output to input coordinates."""
    return cv2.warpAffine(image, to_source[:2], size, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, borderMode=border)


class Template:
    """The appearance of the box `patch` of the image `colours`, downsampled to square cells of `cell_size` pixels.

    Only cells in or next to `subject`, a bool mask of the patch, are used for registration. `transform` maps patch
    coordinates to image coordinates in the most recently registered frame.
    """

    def __init__(self, colours: Array, patch: Box, subject: Array, cell_size: int) -> None:
        self.transform, self._cell_size = build_transform(patch.x, patch.y), cell_size
        self._grid_size = columns, rows = max(3, patch.width // cell_size), max(3, patch.height // cell_size)
        self._cells = self._sample_cells(colours)
        grey = self._grey = _convert_to_grey(self._cells)
        inside = cv2.resize(subject.view(np.uint8), self._grid_size, interpolation=cv2.INTER_NEAREST)
        self.subject_cells = inside > 0 if inside.any() else np.ones((rows, columns), bool)
        self._subject_box = compute_bounding_box(self.subject_cells)
        self._tolerance = float(np.clip(_CHANGE_FRACTION * grey[self.subject_cells].mean(), *_CHANGE_THRESHOLD_RANGE))
        # Inverse compositional Lucas-Kanade (Baker and Matthews, IJCV 2004): the least-squares solver of the affine
        # step is precomputed. The last two unknowns model the gain and offset of the illumination.
        self._fit_indices = np.flatnonzero(cv2.dilate(self.subject_cells.view(np.uint8), np.ones((3, 3), np.uint8)))
        gradient_y, gradient_x = (gradient.ravel()[self._fit_indices] for gradient in np.gradient(grey))
        y, x = np.divmod(self._fit_indices, columns)
        self._to_normalised = build_transform(-1, -rows / columns, 2 / columns)
        coordinates = self._to_normalised @ np.array([x, y, np.ones_like(x)])
        jacobian = np.vstack(
            [
                gradient_x * coordinates,
                gradient_y * coordinates,
                grey.ravel()[self._fit_indices] / 16,
                coordinates[2] * 8,
            ]
        )
        # The damping term keeps a textureless patch stationary.
        self._solver = np.linalg.solve(jacobian @ jacobian.T + 0.05 * len(x) * np.eye(8), jacobian)[:6]

    def register_frame(self, colours: Array) -> Array:
        """Align `transform` to the frame `colours`, and return the bool mask of the cells whose colour has changed."""
        search_area = self._sample_cells(colours, self._subject_box.expand(_SEARCH_RADIUS))
        errors = cv2.matchTemplate(_convert_to_grey(search_area), self._grey[self._subject_box.slices], cv2.TM_SQDIFF)
        is_displaced = errors.min() < 0.9 * errors[_SEARCH_RADIUS, _SEARCH_RADIUS]
        x, y = cv2.minMaxLoc(errors)[2] if is_displaced else (_SEARCH_RADIUS, _SEARCH_RADIUS)
        dx, dy = (x - _SEARCH_RADIUS) * self._cell_size, (y - _SEARCH_RADIUS) * self._cell_size
        self.transform = self.transform @ build_transform(dx, dy)
        to_pixels = build_transform((self._cell_size - 1) / 2, (self._cell_size - 1) / 2, self._cell_size)
        for _ in range(_MAX_ITERATIONS):
            cells = self._sample_cells(colours)
            step = (
                (self._solver @ (_convert_to_grey(cells) - self._grey).ravel()[self._fit_indices])
                .reshape(2, 3)
                .clip(-1, 1)
            )
            correction = np.eye(3) - np.vstack([step @ self._to_normalised, [0, 0, 0]])
            self.transform = self.transform @ to_pixels @ correction @ np.linalg.inv(to_pixels)
            if np.abs(step).max() < _CONVERGENCE_THRESHOLD:
                break
        return compute_difference_mask(cells, self._cells, self._tolerance)

    def _sample_cells(self, colours: Array, cell_box: Box | None = None) -> Array:
        """Return the mean of `colours` in each cell of `cell_box` (default: the full patch) under `transform`."""
        left, top, columns, rows = cell_box or (0, 0, *self._grid_size)
        sample_count = min(self._cell_size, _MAX_CELL_SAMPLES)
        step = self._cell_size / sample_count
        to_patch = build_transform(
            left * self._cell_size + (step - 1) / 2, top * self._cell_size + (step - 1) / 2, step
        )
        size, centre = (columns * sample_count, rows * sample_count), sample_count // 2
        samples = warp_image(colours, self.transform @ to_patch, size, cv2.BORDER_REPLICATE)
        return cv2.blur(samples, (sample_count, sample_count))[centre::sample_count, centre::sample_count].copy()


def compute_difference_mask(first: Array, second: Array, tolerance: float) -> Array:
    """Return the bool mask of where RGB images `first` and `second` differ by more than `tolerance` in any channel."""
    return cv2.inRange(cv2.absdiff(first, second), np.zeros(3), np.full(3, tolerance, float)) == 0


def _convert_to_grey(colours: Array) -> Array:
    return cv2.cvtColor(colours.astype(np.float32), cv2.COLOR_RGB2GRAY)


_THUMBNAIL_SIZE = (32, 24)
# A change is sudden if this fraction of the thumbnail's pixels differs by this much, in [0, 255].
_SUDDEN_FRACTION = 0.03
_SUDDEN_DIFFERENCE = 32
# Minimum fractions of new content for a partial change and for a cut.
_PARTIAL_FRACTION = 0.14
_CUT_FRACTION = 0.45
# A partial change must exceed the previous frame's by this factor, which fast continuous motion does not.
_MIN_INCREASE = 3.0
# Maximum compensated camera motion, in thumbnail pixels per frame.
_MAX_SHIFT = 5
# A pixel is new if it differs by this many standard deviations of the thumbnail, and by at least this 8-bit value.
_RELATIVE_TOLERANCE = 0.25
_MIN_TOLERANCE = 4
# A frame with a smaller standard deviation in every channel is blank, as in a fade through black.
_MIN_CONTRAST = 6


class SceneChange(IntEnum):
    NONE = 0
    SUDDEN = 1  # Enough for a face to have appeared.
    PARTIAL = 2  # An occlusion, or a cut to another person against the same background.
    CUT = 3


class SceneChangeDetector:
    """Classifies each frame of one video against the previous frame."""

    def __init__(self) -> None:
        self._previous: Array | None = None
        self._previous_non_blank: Array | None = None
        self._previous_fraction = 0.0

    def classify_change(self, colours: Array) -> SceneChange:
        """Return how (H, W, 3) uint8 `colours` differs from the frame of the previous call."""
        thumbnail = cv2.resize(cv2.resize(colours, (128, 96)), _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)
        previous, self._previous = self._previous, thumbnail
        fraction = 0.0
        if cv2.meanStdDev(thumbnail)[1].max() >= _MIN_CONTRAST:
            if self._previous_non_blank is not None:
                fraction = _compute_new_fraction(self._previous_non_blank, thumbnail)
            self._previous_non_blank = thumbnail
        previous_fraction, self._previous_fraction = self._previous_fraction, fraction
        if fraction > _CUT_FRACTION:
            return SceneChange.CUT
        if fraction > max(_PARTIAL_FRACTION, _MIN_INCREASE * previous_fraction):
            return SceneChange.PARTIAL
        if (
            previous is None
            or compute_difference_mask(thumbnail, previous, _SUDDEN_DIFFERENCE).mean() > _SUDDEN_FRACTION
        ):
            return SceneChange.SUDDEN
        return SceneChange.NONE


def _compute_new_fraction(previous: Array, current: Array) -> float:
    """Return the fraction of `current` that differs from `previous` after compensating for motion and lighting."""
    fraction = _compute_mismatch(previous, current)
    if fraction < _PARTIAL_FRACTION / _MIN_INCREASE:
        return fraction
    centre = current[_MAX_SHIFT:-_MAX_SHIFT, _MAX_SHIFT:-_MAX_SHIFT]
    x, y = np.subtract(cv2.minMaxLoc(cv2.matchTemplate(previous, centre, cv2.TM_CCOEFF_NORMED))[3], _MAX_SHIFT)
    width, height = _THUMBNAIL_SIZE
    previous = previous[max(y, 0) : height + y, max(x, 0) : width + x]
    current = current[max(-y, 0) : height - y, max(-x, 0) : width - x]
    # Both directions are tried, since a frame whose highlights are clipped cannot be mapped to one whose are not.
    return min(
        fraction,
        _compute_mismatch(previous, current),
        _compute_mismatch(_match_histograms(previous, current), current),
        _compute_mismatch(_match_histograms(current, previous), previous),
    )


def _match_histograms(source: Array, reference: Array) -> Array:
    """Return `source` with each channel mapped to the histogram of `reference`, which has the same shape."""
    channels = []
    for values, targets in zip(cv2.split(source), cv2.split(reference), strict=True):
        counts = np.bincount(values.ravel(), minlength=256)
        middle_ranks = (counts.cumsum() - counts // 2 - 1)[values]
        channels.append(np.sort(targets, axis=None)[middle_ranks])
    return cv2.merge(channels)


def _compute_mismatch(first: Array, second: Array) -> float:
    """Return the fraction of pixels of `first` or `second` outside the range of the other's 3x3 neighbourhood."""
    tolerance = max(_MIN_TOLERANCE, _RELATIVE_TOLERANCE * float(cv2.meanStdDev(second)[1].mean()))
    kernel = np.ones((3, 3), np.uint8)
    first_differs, second_differs = (
        compute_difference_mask(image, np.clip(image, cv2.erode(other, kernel), cv2.dilate(other, kernel)), tolerance)
        for image, other in ((first, second), (second, first))
    )
    return float((first_differs | second_differs).mean())
