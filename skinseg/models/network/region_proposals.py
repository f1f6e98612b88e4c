"""Selects the regions on which `multi_pass` runs the network again. Lengths are in pixels of the first pass."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from skinseg._typing import Array
from skinseg.core.faces import find_peaks
from skinseg.core.model_output import FaceMaps
from skinseg.core.options import Box

# Minimum skin probability of a candidate pixel. It is low because distant skin scores weakly in the first pass.
_MIN_PROBABILITY = 0.047
# Candidate pixels are pooled in cells of this size, and connected cells form one region.
_CELL_SIZE = 8
# A region's uncertainty is the sum of p(1 - p), and its mass is the sum of p. Their ratio falls as the skin gets
# thicker in the input, and at this ratio the outline is accurate.
_TARGET_UNCERTAINTY_RATIO = 0.09
# A region's benefit is its uncertainty divided by the sum of its mass, the image's mass and this constant.
_MASS_SMOOTHING = 10.0
# The benefit that justifies the time of one first pass.
_COST_WEIGHT = 0.016
_MIN_CROWD_REGION_COUNT = 8
_MAX_REGION_COUNT = 40
# A face is shown at this fraction of its size in the image, up to the size at which brows and lips are resolved.
_FACE_SCALE = 0.78
_MAX_FACE_SIZE = 145
_ZOOMS = (1.4, 1.7, 2.0, 2.5, 3.0, 4.0, 5.0)
# Upsampling the image's pixels further adds no information.
_MAX_UPSAMPLING = 1.3
# The context on each side of a region, in input pixels of its pass.
_MARGIN = 32
# The maximum pixel count of all zoomed passes together, relative to the first pass.
_MAX_TOTAL_COST = 5.0
# One pass over two regions has more context, so it may cost this many times as much as two passes.
_MAX_MERGE_COST_RATIO = 1.3
# An area that contains this many cells is too wide to be an edge or a distant person.
_WIDE_AREA_KERNEL = np.ones((5, 5), np.uint8)
# Logits of smaller magnitude have low confidence, and this fraction of such cells justifies a downscaled pass.
_MIN_CONFIDENT_LOGIT = 2.0
_MIN_LOW_CONFIDENCE_FRACTION = 0.04


class _RegionProposal(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float
    zoom: float

    @property
    def cost(self) -> float:
        """The pixel count of the pass."""
        width, height = self.right - self.left, self.bottom - self.top
        return (width * self.zoom + 2 * _MARGIN) * (height * self.zoom + 2 * _MARGIN)

    def merge_with(self, other: "_RegionProposal") -> "_RegionProposal":
        """Return one proposal that covers this one and `other`."""
        return _RegionProposal(min(self.left, other.left), min(self.top, other.top), *map(max, self[2:], other[2:]))


def propose_regions(
    logits: Array, faces: FaceMaps, detail: float, downscale_factor: float = 1
) -> list[tuple[Box, float]]:
    """Return boxes of the image, each with its input scale, in increasing order of scale.

    `logits` and `faces` are the first pass's outputs, `detail` multiplies the resolution, and `downscale_factor` is the
    factor by which the image has been reduced already.
    """
    height, width = 2 * logits.shape[0], 2 * logits.shape[1]
    scale_x, scale_y = faces.box.width / width, faces.box.height / height
    scale = math.sqrt(scale_x * scale_y)
    max_zoom = min(_ZOOMS[-1], _MAX_UPSAMPLING * scale * detail)
    if max_zoom < _ZOOMS[0]:
        return []
    candidates = [
        *_propose_faces(faces, scale_x, scale_y, detail, downscale_factor),
        *_propose_thin_skin(logits, detail),
    ]
    proposals = _limit_zoom([proposal for proposal in candidates if proposal.zoom >= _ZOOMS[0]], max_zoom)
    proposals = _fit_budget(proposals, _MAX_TOTAL_COST * height * width)
    regions = []
    for left, top, right, bottom, zoom in sorted(proposals, key=lambda proposal: proposal.zoom):
        margin = _MARGIN / zoom
        x, y = round((left - margin) * scale_x), round((top - margin) * scale_y)
        box = Box(x, y, round((right + margin) * scale_x) - x, round((bottom + margin) * scale_y) - y)
        regions.append((box.intersect(faces.box), zoom / scale))
    return [(box, input_scale) for box, input_scale in regions if box.area]


def find_low_confidence_areas(logits: Array) -> "Array | None":
    """Return a weight in [0, 1] for each cell, high in wide areas of `logits` near 0, or None if those are small."""
    is_uncertain = _compute_cell_means(np.abs(logits)) < _MIN_CONFIDENT_LOGIT
    areas = cv2.morphologyEx(is_uncertain.view(np.uint8), cv2.MORPH_OPEN, _WIDE_AREA_KERNEL)
    if areas.mean() < _MIN_LOW_CONFIDENCE_FRACTION:
        return None
    return cv2.blur(cv2.dilate(areas, np.ones((3, 3), np.uint8)).astype(np.float32), (3, 3))


def _compute_cell_means(array: Array) -> Array:
    return cv2.resize(array, None, fx=2 / _CELL_SIZE, fy=2 / _CELL_SIZE, interpolation=cv2.INTER_AREA)


def _propose_thin_skin(logits: Array, detail: float) -> Iterator[_RegionProposal]:
    """Yield proposals for the thin skin in `logits`, in decreasing order of uncertainty."""
    skin = cv2.threshold(1 / (1 + cv2.exp(-logits.clip(-20))), _MIN_PROBABILITY, 0, cv2.THRESH_TOZERO)[1]
    masses, uncertainties = (_compute_cell_means(array) * _CELL_SIZE**2 for array in (skin, skin - skin**2))
    # Uncertainty over a wide area comes from missing context, and zooming in removes even more of that.
    uncertainties = cv2.morphologyEx(uncertainties, cv2.MORPH_TOPHAT, _WIDE_AREA_KERNEL)
    count, labels, boxes, _ = cv2.connectedComponentsWithStats((masses > 0.3).view(np.uint8))
    masses, uncertainties = (np.bincount(labels.ravel(), array.ravel(), count)[1:] for array in (masses, uncertainties))
    corners = _CELL_SIZE * np.hstack([boxes[1:, :2], boxes[1:, :2] + boxes[1:, 2:4]])
    indices = np.argsort(-uncertainties)[:_MAX_REGION_COUNT]
    regions = [(corners[index], masses[index], uncertainties[index]) for index in indices]
    # In a crowd no single region justifies a pass, but their union does.
    if count > _MIN_CROWD_REGION_COUNT:
        union = np.hstack([corners[:, :2].min(axis=0), corners[:, 2:].max(axis=0)])
        regions.insert(0, (union, masses.sum(), uncertainties.sum()))
    for bounds, mass, uncertainty in regions:
        benefit = float(uncertainty / (mass + masses.sum() + _MASS_SMOOTHING))
        left, top, right, bottom = bounds.tolist()
        max_zoom = detail * uncertainty / mass / _TARGET_UNCERTAINTY_RATIO
        options = [_RegionProposal(left, top, right, bottom, zoom) for zoom in _ZOOMS if zoom <= max_zoom]
        # Zooming by z removes 1 - 1/z of the uncertainty, and takes z^2 times the pixels.
        gains = [benefit * (1 - 1 / option.zoom) - _COST_WEIGHT * option.cost / (4 * logits.size) for option in options]
        if options and max(gains) > 0:
            yield options[gains.index(max(gains))]


def _propose_faces(
    faces: FaceMaps, scale_x: float, scale_y: float, detail: float, downscale_factor: float
) -> Iterator[_RegionProposal]:
    if _FACE_SCALE * downscale_factor * math.sqrt(scale_x * scale_y) * detail < _ZOOMS[0]:
        return
    for peak in find_peaks(faces):
        x, y, size = peak.x / scale_x, peak.y / scale_y, peak.size / math.sqrt(scale_x * scale_y)
        zoom = min(_FACE_SCALE * downscale_factor * peak.size, _MAX_FACE_SIZE) * detail / size
        yield _RegionProposal(x - 0.55 * size, y - 0.65 * size, x + 0.55 * size, y + 0.7 * size, zoom)


def _limit_zoom(proposals: list[_RegionProposal], max_zoom: float) -> list[_RegionProposal]:
    return [proposal._replace(zoom=min(proposal.zoom, max_zoom)) for proposal in proposals]


def _fit_budget(proposals: list[_RegionProposal], budget: float) -> list[_RegionProposal]:
    """Merge `proposals`, and reduce their zoom or their number until their total cost is at most `budget`."""
    while True:
        merged = _merge_proposals(proposals)
        if (cost := sum(proposal.cost for proposal in merged)) <= budget:
            return merged
        max_zoom = max(proposal.zoom for proposal in proposals) * min(0.9, math.sqrt(budget / cost) * 1.1)
        proposals = proposals[: len(proposals) // 2] if max_zoom < _ZOOMS[0] else _limit_zoom(proposals, max_zoom)


def _merge_proposals(proposals: list[_RegionProposal]) -> list[_RegionProposal]:
    def can_merge(first: _RegionProposal, second: _RegionProposal) -> bool:
        return first.merge_with(second).cost <= _MAX_MERGE_COST_RATIO * (first.cost + second.cost)

    merged: list[_RegionProposal] = []
    for proposal in proposals:
        while neighbour := next((other for other in merged if can_merge(other, proposal)), None):
            merged.remove(neighbour)
            proposal = proposal.merge_with(neighbour)
        merged.append(proposal)
    return merged
