"""Tracking of face identities and skin masks across frames, with model inference only on keyframes and changes.

The model's mask of a face varies by several percent between frames, which changes the mean colour more than the pulse
does. Each mask is therefore registered to its face and warped with it. Where the face's appearance changes, a new
prediction replaces the mask immediately; elsewhere predictions are averaged and thresholded with hysteresis.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from skinseg._typing import Array
from skinseg.core.faces import Face
from skinseg.core.geometry import compute_bounding_box
from skinseg.core.image import ImageData
from skinseg.core.options import Box
from skinseg.core.visualisation import render_binary_mask
from skinseg.tracking.registration import SceneChange, SceneChangeDetector, Template, build_transform, warp_image

# How long an undetected face keeps its ID. Detection fails for longer than the face is fully occluded.
_TIMEOUT_SECONDS = 1.0
# In face sizes: the largest distance from the predicted position, and its increase for each second without detection.
_MAX_DISTANCE = 1.0
_DISTANCE_PER_SECOND = 1.5
_MAX_SIZE_RATIO = 2.0
# Velocity is averaged over this time, since boxes jitter.
_VELOCITY_WINDOW_SECONDS = 0.2


@dataclass
class _Track:
    face_id: int
    centre: Array
    size: float
    last_time: float
    velocity: Array
    age: float = 0.0

    def update_state(self, centre: Array, size: float, time: float) -> None:
        """Update the position and velocity from `centre` and `size` at `time` in seconds."""
        if (elapsed := time - self.last_time) > 0:
            self.age += elapsed
            weight = min(1.0, elapsed / min(self.age, _VELOCITY_WINDOW_SECONDS))
            self.velocity = (1 - weight) * self.velocity + weight * (centre - self.centre) / elapsed
        self.centre, self.size, self.last_time = centre, size, time


class BoxTracker:
    """Assigns IDs to face boxes, from 0 in order of first appearance. An ID is never reused."""

    def __init__(self) -> None:
        self._tracks: list[_Track] = []
        self._next_id, self._time = 0, -math.inf

    def __call__(self, boxes: Sequence[Box], time: float, replaceable: Collection[int] = ()) -> list[int]:
        """Return the ID of each of one frame's `boxes`. `time` is in seconds.

        A track whose ID is in `replaceable` ends if a box matches it, and that box gets a new ID.
        """
        # The tracks of the previous frame never time out, however low the frame rate.
        oldest_time = min(self._time, time - _TIMEOUT_SECONDS)
        self._tracks = [track for track in self._tracks if track.last_time >= oldest_time]
        centres, sizes = _compute_centres_and_sizes(boxes)
        matches, face_ids = self._match_tracks(centres, sizes, time), []
        for index, (centre, size) in enumerate(zip(centres, sizes, strict=True)):
            track = matches.get(index)
            if track and track.face_id not in replaceable:
                track.update_state(centre, size, time)
            else:
                self._tracks = [other for other in self._tracks if other is not track]
                self._tracks.append(track := _Track(self._next_id, centre, size, time, np.zeros(2)))
                self._next_id += 1
            face_ids.append(track.face_id)
        self._time = time
        return face_ids

    def update_tracks(self, boxes: Mapping[int, Box], time: float) -> None:
        """Update the tracks with `boxes`, keyed by ID, at `time` in seconds."""
        positions = dict(zip(boxes, zip(*_compute_centres_and_sizes(list(boxes.values())), strict=True), strict=True))
        for track in self._tracks:
            if track.face_id in positions:
                track.update_state(*positions[track.face_id], time)
        self._time = time

    def retain_tracks(self, face_ids: Collection[int]) -> None:
        """Delete all tracks except those in `face_ids`."""
        self._tracks = [track for track in self._tracks if track.face_id in face_ids]

    def is_active(self, face_id: int, time: float) -> bool:
        """Return whether the track `face_id` exists and has not timed out at `time`."""
        return any(track.face_id == face_id and time - track.last_time <= _TIMEOUT_SECONDS for track in self._tracks)

    def _match_tracks(self, centres: Array, sizes: Array, time: float) -> dict[int, _Track]:
        """Return the track of each matched index into `centres`, maximising the total similarity."""
        similarities = np.zeros((len(self._tracks), len(sizes)))
        for row, track in zip(similarities, self._tracks, strict=True):
            elapsed = time - track.last_time
            # An occluded face may have kept its velocity, or have stopped.
            moving_distance = np.hypot(*(centres - track.centre - track.velocity * elapsed).T) / track.size
            stopped_distance = np.hypot(*(centres - track.centre).T) / track.size
            distance = np.minimum(moving_distance, stopped_distance + 0.3)
            log_ratio = np.abs(np.log(sizes / track.size))
            max_distance = _MAX_DISTANCE + _DISTANCE_PER_SECOND * min(elapsed, _TIMEOUT_SECONDS)
            # The last term favours a track that was detected in the previous frame.
            cost = distance + log_ratio / 2 + min(self._time - track.last_time, 0.2)
            # The exponential decay makes one close match outweigh two distant ones.
            row[:] = np.exp(-2 * cost) * (distance < max_distance) * (log_ratio < math.log(_MAX_SIZE_RATIO))
        rows, columns = np.nonzero(similarities)
        # scipy.optimize is slow to import, and is needed only where candidates compete.
        if len(set(rows)) < len(rows) or len(set(columns)) < len(columns):
            from scipy.optimize import linear_sum_assignment

            rows, columns = linear_sum_assignment(similarities, maximize=True)
        pairs = zip(rows.tolist(), columns.tolist(), strict=True)
        return {column: self._tracks[row] for row, column in pairs if similarities[row, column]}


def _compute_centres_and_sizes(boxes: Sequence[Box]) -> tuple[Array, Array]:
    """Return the (N, 2) centres of `boxes`, and the (N,) square roots of their areas."""
    array = np.array(boxes, float).reshape(-1, 4)
    return array[:, :2] + array[:, 2:] / 2, np.sqrt(array[:, 2:].prod(axis=1).clip(1))


KEYFRAME_INTERVAL_SECONDS = 0.25
# Approximate number of template cells across a face.
_CELLS_PER_FACE = 28
# Margin of the template around the face's skin, in cells.
_MARGIN_CELLS = 4
# Fractions of changed cells above which the model is run, and above which the mask is reinitialised.
_INFERENCE_FRACTION = 0.05
_RESET_FRACTION = 0.4
# Half-life of a prediction in the moving average.
_HALF_LIFE_SECONDS = 2.0
# Hysteresis thresholds on the mask probability, in [0, 255]: a pixel becomes skin above the high one, and stays skin
# while above the low one.
_LOW_THRESHOLD = 80
_HIGH_THRESHOLD = 200
# A track is confirmed once its detections span this time.
_CONFIRMATION_SECONDS = 0.2
# How long a confirmed, unchanged face stays visible without a detection.
_MAX_MISSED_SECONDS = 0.6


class _TrackedMask:
    """The skin mask of one face. `_mask_probability` is the moving average of its predicted masks, in [0, 255]."""

    _skin: Array
    _mask_probability: Array
    _template: Template

    def __init__(self, face: Face, colours: Array, time: float) -> None:
        self.first_detection_time = self._reset_time = time
        self._rebuild_template(face, colours, None)
        self._record_detection(face, time)

    def register_frame(self, colours: Array) -> bool:
        """Align the mask to the frame `colours`, and return whether the face's appearance is unchanged."""
        previous_transform, self._changed_cells = self._template.transform, self._template.register_frame(colours)
        if self._changed_fraction > _RESET_FRACTION:  # Registration failed.
            self._template.transform = previous_transform
        return self._changed_fraction <= _INFERENCE_FRACTION

    def merge_detection(self, face: Face, colours: Array, time: float) -> None:
        """Merge the detection `face` into the mask. `colours` must be the frame last passed to `register_frame`."""
        if self._changed_fraction > _RESET_FRACTION:
            offset = _compute_centre(face.box) - _compute_centre(self._compute_face_box())
            self._template.transform = build_transform(*offset) @ self._template.transform
            self.register_frame(colours)
        changed_fraction, skin_box = self._changed_fraction, _compute_skin_box(face)
        area_outside_patch = skin_box.area - skin_box.intersect(self._compute_patch_box()).area
        if changed_fraction > _RESET_FRACTION or not 0.5 < np.linalg.det(self._template.transform) < 2:
            self._reset_time = time
            self._rebuild_template(face, colours, None)
        elif changed_fraction > _INFERENCE_FRACTION / 2 or area_outside_patch > 0.1 * face.box.area:
            self._rebuild_template(
                face, colours, cv2.dilate(self._changed_cells.view(np.uint8), np.ones((3, 3), np.uint8))
            )
        # Shortly after a reset, the second term makes this an unweighted mean of the predictions.
        elapsed, age = time - self.last_detection_time, time - self._reset_time
        decay = min(0.5 ** (elapsed / _HALF_LIFE_SECONDS), 1 - min(elapsed, age) / (age + KEYFRAME_INTERVAL_SECONDS))
        predicted = _warp_skin(face, self._template.transform, self._mask_probability.shape[::-1])
        probability = cv2.addWeighted(self._mask_probability, decay, predicted, 1 - decay, 0, dtype=cv2.CV_32F)
        is_skin = (probability > _HIGH_THRESHOLD) | ((probability > _LOW_THRESHOLD) & (self._skin > 127))
        self._skin, self._mask_probability = render_binary_mask(is_skin), probability
        self._record_detection(face, time)

    def get_face(self, bounds: Box) -> Face | None:
        """Return the face at its current position, clipped to `bounds`, or None if it is outside `bounds`."""
        box, patch = self._compute_face_box().intersect(bounds), self._compute_patch_box().intersect(bounds)
        if not (box.area and patch.area):
            return None
        skin = warp_image(self._skin, self._compute_transform_from(patch), patch[2:]) > 127
        return replace(self._face, box=box, patch_box=patch, skin=skin)

    def _rebuild_template(self, face: Face, colours: Array, replaced_cells: "Array | None") -> None:
        """Rebuild the template around `face`. Its skin replaces the mask in `replaced_cells`, or everywhere if None."""
        cell_size = max(1, round(math.sqrt(face.box.area) / _CELLS_PER_FACE))
        (x, y, width, height), margin = _compute_skin_box(face), _MARGIN_CELLS * cell_size
        padded_size = (math.ceil(size / cell_size) * cell_size + 2 * margin for size in (width, height))
        patch = Box(x - margin, y - margin, *padded_size)
        skin = _warp_skin(face, build_transform(patch.x, patch.y), patch[2:])
        probability = skin.astype(np.float32)
        if replaced_cells is not None:
            to_previous = self._compute_transform_from(patch)
            retained = cv2.resize(render_binary_mask(replaced_cells == 0), self._skin.shape[::-1])
            retained = (warp_image(retained, to_previous, patch[2:]) > 127).view(np.uint8)
            cv2.copyTo(warp_image(self._skin, to_previous, patch[2:]), retained, skin)
            cv2.copyTo(warp_image(self._mask_probability, to_previous, patch[2:]), retained, probability)
        self._skin, self._mask_probability = skin, probability
        self._template = Template(colours, patch, skin > 127, cell_size)

    def _compute_transform_from(self, box: Box) -> Array:
        """Return the 3x3 matrix from coordinates within the image region `box` to template coordinates."""
        return np.linalg.inv(self._template.transform) @ build_transform(box.x, box.y)

    def _record_detection(self, face: Face, time: float) -> None:
        self._face, self.last_detection_time = face, time
        self._anchor = np.linalg.inv(self._template.transform) @ (*_compute_centre(face.box), 1)

    @property
    def _changed_fraction(self) -> float:
        return float(self._changed_cells[self._template.subject_cells].mean())

    def _compute_face_box(self) -> Box:
        dx, dy = (self._template.transform @ self._anchor)[:2] - _compute_centre(self._face.box)
        return self._face.box.translate(round(dx), round(dy))

    def _compute_patch_box(self) -> Box:
        height, width = self._skin.shape
        corners = self._template.transform[:2] @ [[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]]
        (left, top), (right, bottom) = np.floor(corners.min(axis=1)), np.ceil(corners.max(axis=1))
        return Box(int(left), int(top), int(right - left), int(bottom - top))


class MaskTracker:
    """Tracks the faces of one video and their skin masks. If `box` is given, the faces are clipped to it."""

    def __init__(self, box: Box | None = None) -> None:
        self._box, self._tracker = box, BoxTracker()
        self._visible: dict[int, _TrackedMask] = {}
        self._occluded: dict[int, _TrackedMask] = {}
        self._scene_changes = SceneChangeDetector()
        self._shape: tuple[int, ...] = ()

    def __call__(
        self, image: ImageData, time: float, is_keyframe: bool, detect_faces: Callable[[], Sequence[Face]]
    ) -> dict[int, Face]:
        """Return the faces, by ID, of the next frame `image` at `time` in seconds.

        `detect_faces` runs the model on this frame. It is called if `is_keyframe`, or if the scene or a face has
        changed or a face is occluded.
        """
        colours, image_box = image.colours, Box.from_shape(image.colours.shape)
        change, previous_ids = self._scene_changes.classify_change(colours), set(self._visible)
        if self._shape != colours.shape:
            self._visible, self._occluded, self._shape, is_keyframe = {}, {}, colours.shape, True
        unchanged = {face_id for face_id, mask in self._visible.items() if mask.register_frame(colours)}
        if change == SceneChange.CUT:
            # A face that is unchanged is an inset, such as a presenter's over slides.
            self._tracker.retain_tracks(unchanged)
            self._visible = {face_id: self._visible[face_id] for face_id in unchanged}
        self._occluded = {
            face_id: mask for face_id, mask in self._occluded.items() if self._tracker.is_active(face_id, time)
        }
        if is_keyframe or change != SceneChange.NONE or self._occluded or len(unchanged) < len(self._visible):
            detections = detect_faces()
            # A face that changes together with much of the image, and is still detected, is a different person.
            replaceable = previous_ids - unchanged if change == SceneChange.PARTIAL else ()
            face_ids = self._tracker([face.box for face in detections], time, replaceable)
            self._apply_detections(dict(zip(face_ids, detections, strict=True)), unchanged, colours, time)
        bounds = self._box.intersect(image_box) if self._box else image_box
        faces = {face_id: face for face_id, mask in sorted(self._visible.items()) if (face := mask.get_face(bounds))}
        self._tracker.update_tracks({face_id: face.box for face_id, face in faces.items()}, time)
        if image.opaque is not None:
            for face in faces.values():
                face.skin[~image.opaque[face.patch_box.slices]] = False
        return faces

    def _apply_detections(self, detections: dict[int, Face], unchanged: set[int], colours: Array, time: float) -> None:
        """Remove undetected faces or mark them as occluded, then update or create a mask for each of `detections`."""
        for face_id, mask in list(self._visible.items()):
            is_confirmed = mask.last_detection_time - mask.first_detection_time > _CONFIRMATION_SECONDS
            is_recent = time - mask.last_detection_time < _MAX_MISSED_SECONDS
            if face_id not in detections and not (is_confirmed and is_recent and face_id in unchanged):
                del self._visible[face_id]
                if is_confirmed and face_id not in unchanged:
                    self._occluded[face_id] = mask
        for face_id, face in detections.items():
            if face_id in self._occluded:
                self._visible[face_id] = self._occluded.pop(face_id)
                self._visible[face_id].register_frame(colours)
            if face_id in self._visible:
                self._visible[face_id].merge_detection(face, colours, time)
            else:
                self._visible[face_id] = _TrackedMask(face, colours, time)


def _warp_skin(face: Face, to_image: Array, size: tuple[int, ...]) -> Array:
    """Return the uint8 skin mask of `face` on a grid of `size`, which the 3x3 `to_image` maps to image coordinates."""
    to_patch = build_transform(-face.patch_box.x, -face.patch_box.y) @ to_image
    return warp_image(render_binary_mask(face.skin), to_patch, size)


def _compute_skin_box(face: Face) -> Box:
    box = compute_bounding_box(face.skin).translate(face.patch_box.x, face.patch_box.y)
    return box if box.area else face.box


def _compute_centre(box: Box) -> Array:
    return np.array([box.x + box.width / 2, box.y + box.height / 2])
