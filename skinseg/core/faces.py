"""Decoding of a network's low-resolution face maps into part regions and individual faces."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import cv2
import numpy as np

from skinseg._typing import Array
from skinseg.core.geometry import resample_window
from skinseg.core.model_output import NON_SKIN_PARTS, FaceMaps
from skinseg.core.options import Box


def compute_region(passes: Sequence[FaceMaps], part: str, window: Box) -> Array:
    """Return the bool mask, of the size of `window`, of the pixels where `part` is the most probable class.

    `part` is "face", valid only on skin pixels, or one of `NON_SKIN_PARTS`, valid only on other pixels. Later `passes`
    override earlier ones.
    """
    region = np.zeros((window.height, window.width), bool)
    for face_maps in passes:
        if (overlap := face_maps.box.intersect(window)).area:
            # Quantised, because uint8 is upsampled several times faster. A tie maps to 128 and is excluded.
            margin_u8 = cv2.convertScaleAbs(_compute_margin(face_maps, part).clip(-4, 4), alpha=31, beta=128)
            upsampled = resample_window(margin_u8, face_maps.box, overlap)
            region[overlap.translate(-window.x, -window.y).slices] = upsampled > 128
    return region


def _compute_margin(face_maps: FaceMaps, part: str) -> Array:
    """Return the logit of `part` minus the largest other logit. No two parts' margins have a positive sum."""
    if part == "face":
        return face_maps.face
    assert face_maps.parts is not None
    index = NON_SKIN_PARTS.index(part)
    return face_maps.parts[index] - np.delete(face_maps.parts, index, axis=0).max(axis=0, initial=0)


# The size of a face is the square root of its box's area.
# Width and height of a face box, in face sizes: the mean over the training faces.
_BOX_SHAPE = np.array([0.88, 1.14])
# A local maximum of the centre map is a face if its logit exceeds this.
_MIN_PEAK_LOGIT = 1.5
# In face sizes. Closer peaks are duplicate detections of one face.
_MIN_PEAK_DISTANCE = 0.55
# In face sizes: the extent of a face's skin from its centre, which includes the ears and a bald scalp.
_SKIN_RADIUS = 1.1


@dataclass(frozen=True, eq=False)
class Face:
    """A detected face.

    Attributes
    ----------
    box : Box
        (x, y, width, height) in pixels, from the top of the forehead to the chin.
    mask : ndarray
        (H, W) bool mask of this face's skin. Only `skin`, its crop to `patch_box`, is stored, so that memory use is
        proportional to the faces' area and not to the face count times the image area.
    """

    box: Box
    patch_box: Box = field(repr=False)
    skin: Array = field(repr=False)
    image_shape: tuple[int, ...] = field(repr=False)

    @property
    def mask(self) -> Array:
        """The (H, W) bool mask of this face's skin. Each access allocates a new array."""
        mask = np.zeros(self.image_shape, bool)
        mask[self.patch_box.slices] = self.skin
        return mask


class Peak(NamedTuple):
    """The centre and size of a detected face, in image pixels."""

    x: float
    y: float
    size: float

    def to_box(self, width: float, height: float) -> Box:
        """Return the box centred on the peak, with `width` and `height` given in face sizes."""
        left, top = round(self.x - width * self.size / 2), round(self.y - height * self.size / 2)
        return Box(left, top, max(1, round(width * self.size)), max(1, round(height * self.size)))

    def compute_squared_distances(self, box: Box) -> Array:
        """Return the squared distance from the peak to each pixel of `box`, in face widths and heights."""
        width, height = (self.size * _BOX_SHAPE).tolist()
        dy = (np.arange(box.y, box.y + box.height, dtype=np.float32) + 0.5 - self.y) / height
        dx = (np.arange(box.x, box.x + box.width, dtype=np.float32) + 0.5 - self.x) / width
        return dy[:, None] ** 2 + dx**2


def find_faces(passes: Sequence[FaceMaps], mask: Array) -> list[Face]:
    """Return the faces in `passes`, largest first, each with its pixels of the (H, W) bool skin `mask`.

    A pixel belongs to at most one face: the nearest, with distance measured relative to each face's size.
    """
    peaks, image_box = _find_distinct_peaks(passes), Box.from_shape(mask.shape)
    patches = [peak.to_box(2 * _SKIN_RADIUS, 2 * _SKIN_RADIUS).intersect(image_box) for peak in peaks]
    corners = np.array([(x, y, x + width, y + height) for x, y, width, height in patches]).reshape(-1, 4)
    faces = []
    for index, (peak, patch) in enumerate(zip(peaks, patches, strict=True)):
        skin = compute_region(passes, "face", patch) & mask[patch.slices]
        is_overlapping = (corners[:, :2] < corners[index, 2:]).all(1) & (corners[:, 2:] > corners[index, :2]).all(1)
        for other_index in np.flatnonzero(is_overlapping).tolist():
            if other_index != index:
                overlap = patch.intersect(patches[other_index])
                distance = peak.compute_squared_distances(overlap)
                other_distance = peaks[other_index].compute_squared_distances(overlap)
                is_nearer = distance <= other_distance if index < other_index else distance < other_distance
                skin[overlap.translate(-patch.x, -patch.y).slices] &= is_nearer
        faces.append(Face(peak.to_box(*_BOX_SHAPE).intersect(image_box), patch, skin, mask.shape))
    return sorted(faces, key=lambda face: -face.box.area)


def _find_distinct_peaks(passes: Sequence[FaceMaps]) -> list[Peak]:
    """Return the peaks of `passes` without duplicates. A later pass overrides any face that its box fully contains."""
    peaks: list[Peak] = []
    for index in reversed(range(len(passes))):
        for peak in find_peaks(passes[index]):
            box = peak.to_box(*_BOX_SHAPE).intersect(passes[0].box)
            if any(box.intersect(later_pass.box) == box for later_pass in passes[index + 1 :]):
                continue
            if all(
                np.hypot(peak.x - x, peak.y - y) > _MIN_PEAK_DISTANCE * max(peak.size, size) for x, y, size in peaks
            ):
                peaks.append(peak)
    return peaks


def find_peaks(face_maps: FaceMaps) -> Iterator[Peak]:
    """Yield a Peak for each local maximum of `face_maps.centre`, in descending order of confidence.

    Two mean-shift iterations refine each position and size to sub-cell precision.
    """
    rows, columns = np.nonzero(
        (face_maps.centre > _MIN_PEAK_LOGIT)
        & (face_maps.centre >= cv2.dilate(face_maps.centre, np.ones((3, 3), np.uint8)))
    )
    cell_size = np.array([face_maps.box.width, face_maps.box.height]) / face_maps.centre.shape[::-1]
    weights = np.maximum(np.tanh(face_maps.centre / 2) + 0.6, 0)
    for index in np.argsort(-face_maps.centre[rows, columns]):
        centre, log_size = (
            np.array([columns[index], rows[index]], float),
            float(face_maps.size[rows[index], columns[index]]),
        )
        for _ in range(2):
            radius = max(1.0, 0.4 * 2 ** min(log_size, 10))
            (left, top), (right, bottom) = np.maximum(np.rint([centre - radius, centre + radius + 1]), 0).astype(int)
            local_weights = weights[top:bottom, left:right]
            if (moments := cv2.moments(local_weights))["m00"]:
                centre = np.array([left, top]) + np.array([moments["m10"], moments["m01"]]) / moments["m00"]
                log_size = float((local_weights * face_maps.size[top:bottom, left:right]).sum() / moments["m00"])
        x, y = (centre + 0.5) * cell_size + face_maps.box[:2]
        yield Peak(float(x), float(y), float(2 ** min(log_size, 10) * np.sqrt(cell_size.prod())))
