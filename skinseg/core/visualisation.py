"""Rendering of masks. Images are (H, W, 3) uint8 RGB and masks are (H, W) bool. Public functions return new arrays."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import cv2
import numpy as np

from skinseg._typing import Array
from skinseg.core.geometry import compute_equivalent_size, compute_strip_boxes
from skinseg.core.options import Box

if TYPE_CHECKING:
    from skinseg.core.faces import Face
    from skinseg.core.labels import Labels

RgbColour = tuple[int, int, int]
_STRIP_PIXELS = 1 << 17
# Green, which contrasts with all skin tones.
_OVERLAY_COLOUR = (0, 230, 118)
# Distinct from skin, from the overlay colour and from each other, and light enough for black text.
_FACE_COLOURS = ((60, 140, 255), (255, 60, 220), (255, 235, 0), (0, 225, 255), (170, 100, 255))
# From the Okabe-Ito palette, which colour-blind readers can tell apart.
ERROR_COLOURS = {"found": (0, 158, 115), "false detection": (213, 94, 0), "false dismissal": (86, 180, 233)}


def render_binary_mask(mask: Array) -> Array:
    """Return `mask` as uint8, with 255 for true and 0 for false."""
    return np.negative(mask.view(np.uint8))


def tint_image(image: Array, mask: Array, colour: RgbColour = _OVERLAY_COLOUR, shift_bits: int = 1) -> Array:
    """Return `image` with `colour` blended in under `mask`, at an opacity of `1 - 2 ** -shift_bits`."""
    canvas = image.copy()
    _blend_colour(canvas, image, mask, colour, shift_bits)
    return canvas


def render_overlay(image: Array, mask: Array, faces: Mapping[int, "Face"]) -> Array:
    """Return `image` tinted under `mask`, with each of `faces` in a separate colour and labelled with its key."""
    canvas = tint_image(image, mask)
    colours = {face_id: _FACE_COLOURS[face_id % len(_FACE_COLOURS)] for face_id in faces}
    for face_id, face in faces.items():
        _blend_colour(canvas[face.patch_box.slices], image[face.patch_box.slices], face.skin, colours[face_id], 1)
    for face_id, face in faces.items():
        _draw_label(canvas, str(face_id), face.box, colours[face_id])
    return canvas


def _blend_colour(canvas: Array, image: Array, mask: Array, colour: RgbColour, shift_bits: int) -> None:
    """Write the tinted `image` to `canvas` under `mask`. For speed, only each strip's bounding box is processed."""
    strip_rows = _STRIP_PIXELS // mask.shape[1] + 1
    colour_row = np.tile(np.array([value - (value >> shift_bits) for value in colour], np.uint8), (mask.shape[1], 1))
    for box in compute_strip_boxes(mask, strip_rows):
        blend = image[box.slices] >> shift_bits
        blend += colour_row[: box.width]
        cv2.copyTo(blend, mask[box.slices].view(np.uint8), canvas[box.slices])


def _draw_label(canvas: Array, text: str, box: Box, colour: RgbColour) -> None:
    """Draw `text` on a `colour` background above `box`, clamped to the top and left edges of `canvas`."""
    size = max(9, round(box.width / 6), round(compute_equivalent_size(canvas) / 150))
    font, thickness, margin = cv2.FONT_HERSHEY_SIMPLEX, max(1, size // 8), size // 4
    scale = size / cv2.getTextSize("0", font, 1, 1)[0][1]
    width = cv2.getTextSize(text, font, scale, thickness)[0][0]
    left, baseline = max(margin, box.x + (box.width - width) // 2), max(size + margin, box.y - 2 * margin)
    cv2.rectangle(
        canvas, (left - margin, baseline - size - margin), (left + width + margin, baseline + margin), colour, -1
    )
    cv2.putText(canvas, text, (left, baseline), font, scale, (0, 0, 0), thickness, cv2.LINE_AA)


def feather_mask(mask: Array, fraction: float) -> Array:
    """Return a uint8 alpha that rises from the edge of `mask` inward, over `fraction` of its equivalent size."""
    if not (width := round(fraction * compute_equivalent_size(mask))):
        return render_binary_mask(mask)
    distance = cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5)
    return cv2.convertScaleAbs(np.minimum(distance, width + 1), alpha=255 / (width + 1))


def render_cutout(image: Array, mask: Array, feather: float = 0.0) -> Array:
    """Return `image` as (H, W, 4) RGBA with all channels 0 outside `mask`.

    The edge fades inward over `feather` times the equivalent size, so feathering reveals no pixel outside `mask`.
    """
    alpha = feather_mask(mask, feather)
    rgba = cv2.cvtColor(image, cv2.COLOR_RGB2RGBA)
    rgba[..., 3] = alpha
    rgba.view(np.uint32)[..., 0] *= alpha > 0
    return rgba


def render_error_map(image: Array, mask: Array, labels: "Labels") -> Array:
    """Return `image` in greyscale, with the TP, FP and FN pixels of `mask` against `labels` in `ERROR_COLOURS`."""
    canvas = cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    predicted, skin = mask & labels.get_known_mask(), labels.skin
    regions = predicted & skin, predicted & ~skin, skin & ~predicted
    for region, colour in zip(regions, ERROR_COLOURS.values(), strict=True):
        canvas = tint_image(canvas, region, colour, 2)
    return canvas
