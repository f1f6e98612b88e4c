"""Scoring with a network: one pass over the whole image, and further passes where that is not enough."""

import math
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np

from skinseg._typing import Array
from skinseg.core.geometry import compute_equivalent_size, compute_scaled_size, resize_image, upsample_sparse
from skinseg.core.model_output import FaceMaps, ModelOutput
from skinseg.core.options import Box
from skinseg.models.base import ModelData, Scorer
from skinseg.models.network.edges import upsample_scores
from skinseg.models.network.graph import STRIDE, get_graph, get_stride
from skinseg.models.network.multi_pass import PassOutput, run_additional_passes
from skinseg.models.network.runtime import Network, load_graph

# Upsampling a thumbnail further only blurs it.
_MAX_UPSAMPLING = 2.0
# In input sizes. It bounds the work on a strip so thin that its short side is rounded up many times.
_MAX_LENGTH = 8
# Images are halved down to this size before edges are refined: finer detail is blur and noise, or the matte's job.
_WORKING_SIZE = 1400
# The second pass covers the pixels over this logit. It is low because distant people score weakly in the first pass.
_MIN_CANDIDATE_LOGIT = -2.0
# Skin area per outline length, in input pixels, from which a larger input no longer improves the outline.
_TARGET_THICKNESS = 10.0
# A smaller gain in resolution does not justify a second pass.
_MIN_ZOOM = 1.5
# Context around the candidates, in pixels of the second pass. The network needs it to tell skin from other surfaces.
_MARGIN = 48
# Bounds the time on a crowd: the second pass has at most this many times the pixels of the first.
_MAX_COST = 4.0


class NetworkScorer(NamedTuple):
    """`input_size` is the side of the square with the first pass's area, and `cut` the logit at the operating point."""

    network: Network
    input_size: float
    cut: float
    stride: int = STRIDE

    def __call__(self, image: Array, bgr: bool, detail: float, /) -> ModelOutput:
        return self.score_downscaled(image, 1, bgr, detail)

    def get_downscale_factor(self, width: int, height: int, detail: float, /) -> int:
        excess = min(math.sqrt(width * height) / (_WORKING_SIZE * max(detail, 1)), width, height)
        return 1 << int(math.log2(max(excess, 1)))

    def score_downscaled(self, image: Array, downscale_factor: int, bgr: bool, detail: float, /) -> ModelOutput:
        height, width = image.shape[:2]
        full_box = Box(0, 0, width * downscale_factor, height * downscale_factor)
        if (factor := self.get_downscale_factor(width, height, detail)) > 1:
            image = resize_image(image, (width // factor, height // factor))
        passes = self._run_passes(image, bgr, detail, downscale_factor * factor)
        levels = np.empty(image.shape[:2], np.uint8)
        for index, output in enumerate(passes):
            later_boxes, window = [later.box for later in passes[index + 1 :]], output.box.slices
            if not any(output.box.intersect(box) == output.box for box in later_boxes):
                logits = _clear_covered_logits(output, later_boxes)
                upsample_scores(logits, output.network_input, image[window], levels[window], bgr=bgr)
        faces = [
            output.faces._replace(box=output.box.rescale(passes[0].box, full_box)) for output in passes if output.faces
        ]
        return ModelOutput(upsample_sparse(levels, full_box[2:]), faces)

    def _run_passes(self, image: Array, bgr: bool, detail: float, downscale_factor: int) -> list[PassOutput]:
        max_scale = min(_MAX_UPSAMPLING, _MAX_LENGTH * self.input_size / max(image.shape[:2]))
        scale = min(self.input_size / compute_equivalent_size(image), max_scale) * detail
        run_pass = partial(self._run_pass, bgr)
        first = run_pass(image, Box.from_shape(image.shape), scale)
        # Networks without face outputs, such as version 0.1's, were not trained for zoomed passes.
        if not first.faces:
            return [first]
        if first.faces.parts is None:
            return run_additional_passes(run_pass, image, first, scale, detail, downscale_factor)
        box, zoom = _plan_second_pass(first, detail / scale, detail)
        return [first, run_pass(image, box, scale * zoom)] if zoom >= _MIN_ZOOM and box.area else [first]

    def _run_pass(self, bgr: bool, image: Array, box: Box, scale: float, gain: float = 1) -> PassOutput:
        crop = image[box.slices]
        crop = resize_image(crop, compute_scaled_size(crop, scale, multiple=self.stride))
        if bgr:
            crop = cv2.cvtColor(crop, cv2.COLOR_BGR2RGB)
        (logits,), *other_outputs = self.network(cv2.convertScaleAbs(crop, alpha=gain) if gain > 1 else crop)
        if not other_outputs:
            return PassOutput(box, crop, logits - self.cut, None)
        logits = cv2.resize(logits, (crop.shape[1] // 2, crop.shape[0] // 2))
        return PassOutput(box, crop, logits - self.cut, FaceMaps(box, *other_outputs[0], *other_outputs[1:]))


def _plan_second_pass(first: PassOutput, max_zoom: float, detail: float) -> tuple[Box, float]:
    """Return the region with all candidate skin of `first`, and the zoom up to `max_zoom` that makes it thick enough.

    The region's border lies on background, so the pass needs no blending.
    """
    candidates = (first.logits > _MIN_CANDIDATE_LOGIT).view(np.uint8)
    input_box = Box.from_shape(first.network_input.shape)
    outline = candidates - cv2.erode(candidates, cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3)))
    if not outline.any():
        return first.box, 1
    thickness = 2 * cv2.countNonZero(candidates) / cv2.countNonZero(outline)
    zoom = min(_TARGET_THICKNESS * detail / thickness, max_zoom)
    region = Box(*cv2.boundingRect(candidates)).rescale(Box.from_shape(candidates.shape), input_box)
    region = region.expand(round(_MARGIN / zoom)).intersect(input_box)
    return region.rescale(input_box, first.box), min(zoom, math.sqrt(_MAX_COST * input_box.area / region.area))


def _clear_covered_logits(output: PassOutput, later_boxes: list[Box]) -> Array:
    """Return the logits with no skin well inside `later_boxes`, so that no edge is refined only to be overwritten."""
    logits = output.logits.copy() if later_boxes else output.logits
    for box in later_boxes:
        covered = box.intersect(output.box).rescale(output.box, Box.from_shape(logits.shape))
        logits[covered.expand(-3).slices] = -20
    return logits


def create_scorer(data: ModelData) -> Scorer:
    """Return the scorer of the stored network `data`."""
    return NetworkScorer(
        load_graph(get_graph(data)), float(data.values["size"]), float(data.values["cut"]), get_stride(data)
    )
