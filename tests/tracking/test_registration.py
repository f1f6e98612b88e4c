"""Template registration and mask tracking, checked against known transforms."""

import cv2
import numpy as np
import pytest

from skinseg.core.faces import Face
from skinseg.core.image import ImageData
from skinseg.core.options import Box
from skinseg.tracking.registration import Template, build_transform, warp_image
from skinseg.tracking.tracker import MaskTracker

PATCH_BOX = Box(165, 55, 120, 132)
FACE_BOX = Box(180, 70, 90, 100)
OVAL_MASK = cv2.ellipse(np.zeros((132, 120), np.uint8), (60, 66), (40, 50), 0, 0, 360, 1, -1).view(bool)


@pytest.mark.compatibility
def test_registration_has_subpixel_accuracy(astronaut):
    template, corners = Template(astronaut, PATCH_BOX, OVAL_MASK, 3), [[20, 100, 60], [20, 20, 110], [1, 1, 1]]
    for step in range(1, 6):
        rotation = np.vstack([cv2.getRotationMatrix2D((225, 120), 2 * step, 1 + step / 50), [0, 0, 1]])
        motion = build_transform(14.3 * step, -3.6 * step) @ rotation
        changed = template.register_frame(warp_image(astronaut, np.linalg.inv(motion), (512, 512)))
        assert np.abs((template.transform - motion @ build_transform(PATCH_BOX.x, PATCH_BOX.y)) @ corners).max() < 0.4
        assert not changed[template.subject_cells].any()


def track_skin_areas(image, skin_masks):
    """Yield the skin area of face 0, or None, as the model predicts each of `skin_masks` at 4 frames per second."""
    tracker = MaskTracker()
    for frame_index, skin in enumerate(skin_masks):
        faces = [] if skin is None else [Face(FACE_BOX, PATCH_BOX, skin, image.shape[:2])]
        face = tracker(ImageData(image), frame_index / 4, True, faces.copy).get(0)
        yield face and int(face.skin.sum())


@pytest.mark.compatibility
def test_static_mask_changes_only_after_consistent_predictions(astronaut):
    partial_mask = OVAL_MASK & (np.arange(120) < 80)
    areas = list(track_skin_areas(astronaut, [OVAL_MASK, OVAL_MASK, partial_mask] * 4 + [partial_mask] * 16))
    assert set(areas[:12]) == {OVAL_MASK.sum()} and areas[-1] == partial_mask.sum()


def test_static_face_persists_through_missed_detections(astronaut):
    assert list(track_skin_areas(astronaut, [OVAL_MASK] * 3 + [None] * 3))[2:] == [OVAL_MASK.sum()] * 3 + [None]


@pytest.mark.parametrize("seed", range(3))
def test_random_faces_are_clipped_to_box_and_opaque_pixels(seed):
    rng, bounds = np.random.default_rng(seed), Box(4, 4, 60, 40)
    tracker, image = MaskTracker(bounds), np.zeros((48, 64, 3), np.uint8)
    for frame_index in range(80):
        if rng.random() < 0.4:
            image = cv2.resize(rng.integers(0, 256, (6, 8, 3), np.uint8), (64, 48))
        boxes = [
            Box(*rng.integers(4, 30, 2).tolist(), *[int(rng.integers(1, 40))] * 2).intersect(bounds) for _ in range(2)
        ]
        faces = [Face(box, box, rng.random(box[:1:-1]) < rng.choice([0, 0.5, 1]), (48, 64)) for box in boxes]
        opaque = image[..., 0] > 40
        for face in tracker(ImageData(image, opaque), frame_index / 30, frame_index % 8 == 0, faces.copy).values():
            assert face.box.intersect(bounds) == face.box and face.mask[bounds.slices].sum() == face.skin.sum()
            assert not face.mask[~opaque].any()
