"""The geometry of a face in a training image. Outlines are lists of indices into MediaPipe's face mesh."""

from typing import Any, NamedTuple

import cv2
import numpy as np

from skinseg._typing import Array

_SUPERSAMPLING = 3
_MIN_CONFIDENT_SCORE = 0.7

JAW = [234, 93, 132, 58, 172, 136, 150, 149, 176, 148, 152, 377, 400, 378, 379, 365, 397, 288, 361, 323, 454]
_UPPER_LIP = [291, 409, 270, 269, 267, 0, 37, 39, 40, 185, 61]
LIPS = [*_UPPER_LIP, 146, 91, 181, 84, 17, 314, 405, 321, 375]
EYES = [
    [33, 246, 161, 160, 159, 158, 157, 173, 133, 155, 154, 153, 145, 144, 163, 7],
    [263, 466, 388, 387, 386, 385, 384, 398, 362, 382, 381, 380, 374, 373, 390, 249],
]
BROWS = [
    [70, 63, 105, 66, 107, 55, 65, 52, 53, 46],
    [300, 293, 334, 296, 336, 285, 295, 282, 283, 276],
]
NOSE = [168, 129, 98, 97, 2, 326, 327, 358]
CHEEKS = [116, 118, 120, 6, 349, 347, 345, 280, 330, 5, 101, 50]
FACIAL_HAIR = {
    "thin moustache": [57, 186, 92, 165, 167, 164, 393, 391, 322, 410, 287, *_UPPER_LIP],
    "moustache": [212, 216, 206, 97, 2, 326, 426, 436, 432, 287, *_UPPER_LIP, 57],
    "patch": [84, 17, 314, 313, 200, 83],
    "chin": [149, 170, 211, 194, 201, 200, 421, 418, 431, 395, 378, 400, 377, 152, 148, 176],
    "goatee": [206, 216, 212, 210, 169, *JAW[6:15], 394, 430, 432, 436, 426, 326, 2, 97],
    "strap": [*JAW, 366, 401, 435, 367, 364, 394, 395, 369, 428, 199, 208, 140, 170, 169, 135, 138, 215, 177, 137],
    "jaw": [*JAW, 345, 352, 376, 416, 434, 430, 431, 418, 421, 200, 201, 194, 211, 210, 214, 192, 147, 123, 116],
    "full": [*JAW, 345, 352, 411, 427, 436, 426, 326, 2, 97, 206, 216, 207, 187, 123, 116],
}


class FaceGeometry(NamedTuple):
    """A detected face. `centre` and `size` are (x, y) pairs in pixels; `mesh` is (478, 2), or None if not fitted."""

    centre: Array
    size: Array
    score: float
    mesh: "Array | None"

    @classmethod
    def from_json(cls, face: dict[str, Any]) -> "FaceGeometry":
        """Return the geometry of the JSON record `face`."""
        corner, size = np.reshape(face["box"], (2, 2))
        return cls(corner + size / 2 - 0.5, size, face["score"], np.array(face["mesh"]) if face.get("mesh") else None)

    @property
    def equivalent_size(self) -> float:
        """The side of the square with the box's area."""
        return float(np.sqrt(self.size.prod()))

    @property
    def is_confident(self) -> bool:
        return self.score > _MIN_CONFIDENT_SCORE

    def get_ellipse(self, scale: float) -> Array:
        """Return the outline of the box's inscribed ellipse, scaled by `scale`."""
        angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
        return self.centre + np.column_stack([np.cos(angles), np.sin(angles)]) * scale * self.size / 2

    def compute_coverage(self, outlines: list[list[int]], shape: tuple[int, ...], margin: float) -> Array:
        """Return the fraction of each pixel that `outlines` cover, after dilation by `margin` face sides."""
        assert self.mesh is not None
        points, coverage = self.mesh[np.concatenate(outlines)], np.zeros(shape[:2], np.float32)
        padding = margin * self.equivalent_size + 2
        low, high = np.clip([points.min(0) - padding, points.max(0) + padding], 0, shape[1::-1]).astype(int)
        if (high > low).all():
            # Supersampled, because fillPoly includes every pixel that the outline touches.
            polygons = [_SUPERSAMPLING * (self.mesh[outline] - low + 0.5) - 0.5 for outline in outlines]
            mask: Array = fill_polygons(tuple(_SUPERSAMPLING * (high - low)[::-1]), polygons).astype(np.float32)
            width = 2 * round(_SUPERSAMPLING * margin * self.equivalent_size) + 1
            mask = cv2.dilate(mask, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (width, width)))
            coverage[low[1] : high[1], low[0] : high[0]] = cv2.resize(mask, high - low, interpolation=cv2.INTER_AREA)
        return coverage


def fill_polygons(shape: tuple[int, ...], polygons: list[Array]) -> Array:
    """Return the bool union of `polygons`, whose vertices are rounded to a sixteenth of a pixel."""
    mask = np.zeros(shape[:2], np.uint8)
    for polygon in polygons:
        cv2.fillPoly(mask, [np.rint(polygon * 16).astype(np.int32)], (1,), shift=4)
    return mask > 0
