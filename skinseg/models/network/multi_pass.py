"""The additional passes that `network` and its fine-tuned descendants need in hard light and on small regions.

These are the networks with face outputs and no part outputs. Images are (H, W, 3) uint8.
"""

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from skinseg._typing import Array
from skinseg.core.geometry import resample_window
from skinseg.core.model_output import FaceMaps
from skinseg.core.options import Box
from skinseg.models.network.region_proposals import find_low_confidence_areas, propose_regions

# Dark skin is brightened toward this median of its brightest channel. A smaller gain does not justify a pass.
_TARGET_BRIGHTNESS = 100
_MIN_GAIN = 1.25
_MAX_GAIN = 3.0
_MIN_SKIN_FRACTION = 0.002
# A pixel is unsaturated if its darkest channel exceeds this fraction of its brightest.
_UNSATURATED_RATIO = 0.55
# Under white light, unsaturated pixels carry at least this fraction of the brightness.
_MIN_UNSATURATED_FRACTION = 0.05
# In stage light, large limbs are found best in a small greyscale copy. That pass cannot lower a logit over the maximum.
_GREY_SCALE = 0.48
_GREY_WEIGHT = 0.75
_MAX_OVERRULED_LOGIT = 1.5
# The scale and the weight of the downscaled pass over low-confidence areas. Zoomed passes lose that weight there.
_DOWNSCALED_SCALE = 0.6
_DOWNSCALED_WEIGHT = 0.6
# A zoomed pass has more detail and less context, so the earlier passes keep some weight.
_ZOOMED_WEIGHT = 0.8
# The width, in logits, over which a zoomed pass fades in from its border.
_FADE_WIDTH = 4
# The first pass resolves skin of this width in logits, so a zoomed pass cannot overrule its rejection there.
_RESOLVED_WIDTH = 6
_MAX_REJECTED_LOGIT = -1.0


class PassOutput(NamedTuple):
    """The network's RGB input and its outputs for the region `box` of the image."""

    box: Box
    network_input: Array
    logits: Array
    faces: FaceMaps | None


# Takes an image, a region of it, the input scale and a brightness gain.
PassRunner = Callable[[Array, Box, float, float], PassOutput]


def run_additional_passes(
    run_pass: PassRunner, image: Array, first: PassOutput, scale: float, detail: float, downscale_factor: float
) -> list[PassOutput]:
    """Return `first`, corrected for hard light, followed by the zoomed passes.

    `first` is the pass over all of `image` at `scale`. `detail` and `downscale_factor` go to `propose_regions`.
    """
    assert first.faces
    logits, gain, low_confidence = first.logits, 1.0, None

    def rerun_first_pass(variant: Array, relative_scale: float) -> Array:
        return cv2.resize(run_pass(variant, first.box, scale * relative_scale, gain).logits, first.logits.shape[::-1])

    if _has_saturated_illumination(first.network_input):
        # The brightest channel, so that a blue lamp counts as much as a green one.
        grey = cv2.cvtColor(_get_brightest_channel(image), cv2.COLOR_GRAY2RGB)
        change = _GREY_WEIGHT * (rerun_first_pass(grey, _GREY_SCALE) - logits)
        logits = logits + np.where(logits > _MAX_OVERRULED_LOGIT, change.clip(0), change)
    else:
        if (gain := _compute_gain(first.network_input, logits)) > 1:
            # Brightening also clips some skin, so a decrease counts half.
            brightened = rerun_first_pass(image, 1)
            logits = np.maximum(brightened, (brightened + logits) / 2)
        if (low_confidence := find_low_confidence_areas(logits)) is not None:
            weight = _DOWNSCALED_WEIGHT * cv2.resize(low_confidence, logits.shape[::-1])
            logits = logits + weight * (rerun_first_pass(image, _DOWNSCALED_SCALE) - logits)
    passes = [first._replace(logits=logits)]
    for box, zoomed_scale in propose_regions(logits, first.faces, detail, downscale_factor):
        passes.append(_blend_pass(run_pass(image, box, zoomed_scale, gain), passes, low_confidence))
    return passes


def _get_brightest_channel(image: Array) -> Array:
    return np.maximum(np.maximum(image[..., 0], image[..., 1]), image[..., 2])


def _compute_gain(image: Array, logits: Array) -> float:
    """Return the factor that exposes `image` for the skin in `logits`. It is 1 unless that skin is dark or shaded."""
    skin = logits[::2, ::2] > 0
    if np.count_nonzero(skin) < _MIN_SKIN_FRACTION * skin.size:
        return 1.0
    sample = cv2.resize(image, skin.shape[::-1], interpolation=cv2.INTER_NEAREST)
    cumulative_counts = np.bincount(_get_brightest_channel(sample)[skin]).cumsum()
    gain = _TARGET_BRIGHTNESS / max(int(cumulative_counts.searchsorted(cumulative_counts[-1] / 2)), 1)
    return min(gain, _MAX_GAIN) if gain >= _MIN_GAIN else 1.0


def _has_saturated_illumination(image: Array) -> bool:
    """Return whether almost all light in `image` is saturated, so that colour does not indicate skin."""
    sample = cv2.resize(image, (32, 32))
    brightest = _get_brightest_channel(sample)
    is_unsaturated = (
        np.minimum(np.minimum(sample[..., 0], sample[..., 1]), sample[..., 2]) > _UNSATURATED_RATIO * brightest
    )
    return bool(brightest[is_unsaturated].sum() < _MIN_UNSATURATED_FRACTION * brightest.sum())


def _blend_pass(zoomed: PassOutput, earlier_passes: list[PassOutput], low_confidence: "Array | None") -> PassOutput:
    """Return `zoomed` blended with `earlier_passes`, and equal to them along its border so that no seam shows."""
    rows, columns = zoomed.logits.shape
    previous, image_box = np.empty_like(zoomed.logits), earlier_passes[0].box
    for earlier in earlier_passes:
        if (overlap := earlier.box.intersect(zoomed.box)).area:
            window = overlap.rescale(zoomed.box, Box.from_shape(previous.shape)).slices
            previous[window] = resample_window(earlier.logits, earlier.box, zoomed.box, (columns, rows))[window]
    fade_y, fade_x = (
        _build_blend_ramp(count, extent.start > 0, extent.stop < image_extent.stop)
        for count, extent, image_extent in zip((rows, columns), zoomed.box.slices, image_box.slices, strict=True)
    )
    weight = _ZOOMED_WEIGHT * fade_y[:, None] * fade_x
    if low_confidence is not None:
        weight *= 1 - _DOWNSCALED_WEIGHT * resample_window(low_confidence, image_box, zoomed.box, (columns, rows))
    if zoomed.box.area < image_box.area / 2:
        zoom = columns / zoomed.box.width * image_box.width / earlier_passes[0].logits.shape[1]
        is_disputed = (zoomed.logits > 0) & (previous < _MAX_REJECTED_LOGIT)
        weight *= 1 - _find_thick_regions(is_disputed, round(_RESOLVED_WIDTH * zoom) | 1)
    return zoomed._replace(logits=previous + (zoomed.logits - previous) * weight)


def _find_thick_regions(mask: Array, width: int) -> "Array | float":
    """Return a weight in [0, 1] that is high around the regions of `mask` that are thicker than `width`."""
    kernel = np.ones((width, width), np.uint8)
    if not (cores := cv2.erode(mask.view(np.uint8), kernel)).any():
        return 0.0
    return cv2.blur(cv2.dilate(cores, kernel, iterations=3).astype(np.float32), (width, width))


def _build_blend_ramp(count: int, fade_start: bool, fade_end: bool) -> Array:
    ramp = np.minimum(np.arange(count, dtype=np.float32) / _FADE_WIDTH, 1)
    return ramp**fade_start * ramp[::-1] ** fade_end
