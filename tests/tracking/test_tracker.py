"""Face IDs across scene changes, and faces in frames with non-square pixels."""

from fractions import Fraction

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage import data

from skinseg import Box, Face, segment_video
from skinseg.core.image import ImageData
from skinseg.core.options import Options
from skinseg.inference.frame_pipeline import segment_frame
from skinseg.io.video.frames import Frame, FrameTiming
from skinseg.tracking.tracker import BoxTracker, MaskTracker
from tests.inference.test_faces import DARK, LIGHT, draw_faces, make_blob_model

FACE_BOX = Box(180, 70, 90, 100)


def track_face_ids(images, boxes=None):
    """Return each frame's face IDs, when the model detects the frame's entry of `boxes`, by default FACE_BOX."""
    tracker, face_ids = MaskTracker(), []
    for index, (image, box) in enumerate(zip(images, boxes or [FACE_BOX] * len(images), strict=True)):
        faces = [Face(box, box, np.ones(box[:1:-1], bool), image.shape[:2])] if box else []
        face_ids.append(list(tracker(ImageData(image), index / 30, index % 8 == 0, faces.copy)))
    return face_ids


@pytest.fixture(scope="module")
def other_scene():
    return cv2.resize(data.chelsea(), (512, 512))


@pytest.mark.compatibility
@pytest.mark.parametrize("gain", [1.0, 0.25])
def test_cut_assigns_new_id(astronaut, other_scene, gain):
    first, second = (cv2.convertScaleAbs(image, alpha=gain) for image in (astronaut, other_scene))
    assert track_face_ids([first] * 10 + [second] * 3 + [first] * 3) == [[0]] * 10 + [[1]] * 3 + [[2]] * 3


def test_person_change_on_same_background_assigns_new_id(astronaut, other_scene):
    replaced = astronaut.copy()
    replaced[50:, 160:300] = other_scene[50:, 160:300]
    assert track_face_ids([astronaut] * 10 + [replaced] * 3) == [[0]] * 10 + [[1]] * 3


@pytest.mark.parametrize("is_same_scene", [False, True])
def test_blank_frames_keep_id_only_within_scene(astronaut, other_scene, is_same_scene):
    images = [astronaut] * 10 + [0 * astronaut] * 3 + [astronaut if is_same_scene else other_scene]
    assert track_face_ids(images, [FACE_BOX] * 10 + [None] * 3 + [FACE_BOX])[-1] == [0 if is_same_scene else 1]


def test_inset_face_keeps_id_across_cut(astronaut, other_scene):
    with_inset, window = other_scene.copy(), FACE_BOX.expand(30).slices
    with_inset[window] = astronaut[window]
    assert track_face_ids([astronaut] * 10 + [with_inset] * 3) == [[0]] * 13


@pytest.mark.parametrize(("gain", "offset"), [(0.4, 0), (1.8, 0), (1, 60), ((1.2, 1, 0.7), 0)])
def test_lighting_change_keeps_id(astronaut, gain, offset):
    relit = (astronaut * np.array(gain, float) + offset).clip(0, 255).astype(np.uint8)
    assert track_face_ids([astronaut] * 10 + [relit] * 2 + [astronaut]) == [[0]] * 13


def test_fast_pan_keeps_id(astronaut):
    shifts = [0] * 9 + [30, 60, 110, 160]
    images = [np.roll(astronaut, shift, axis=1) for shift in shifts]
    assert track_face_ids(images, [FACE_BOX.translate(shift, 0) for shift in shifts]) == [[0]] * 13


def test_large_sudden_occlusion_keeps_id(astronaut):
    occluded = astronaut.copy()
    occluded[:300, 130:320] = (40, 60, 160)
    face_ids = track_face_ids(
        [astronaut] * 10 + [occluded] * 10 + [astronaut], [FACE_BOX] * 10 + [None] * 10 + [FACE_BOX]
    )
    assert face_ids == [[0]] * 10 + [[]] * 10 + [[0]]


@pytest.mark.compatibility
def test_adjacent_faces_moving_together_keep_ids():
    """Greedy matching fails here: the first face moves closer to the second face's previous position."""
    tracker = BoxTracker()
    assert tracker([Box(0, 0, 100, 100), Box(100, 0, 100, 100)], 0) == [0, 1]
    assert tracker([Box(60, 0, 100, 100), Box(160, 0, 100, 100)], 0.1) == [0, 1]


def test_entering_face_does_not_shift_ids():
    tracker = BoxTracker()
    assert tracker([Box(0, 0, 100, 100), Box(90, 0, 100, 100)], 0) == [0, 1]
    assert tracker([Box(90, 0, 100, 100), Box(180, 0, 100, 100)], 0.1) == [1, 2]


@given(st.integers(0, 10_000))
def test_ids_are_independent_of_detection_order(seed):
    rng, tracker = np.random.default_rng(seed), BoxTracker()
    positions = 70 * np.indices((3, 3)).reshape(2, -1).T
    assert tracker([Box(x, y, 60, 60) for x, y in positions], 0) == list(range(9))
    for frame_index in range(1, 5):
        order = rng.permutation(9)[: rng.integers(10)]
        boxes = [Box(x, y, 60, 60) for x, y in (positions + rng.integers(-4, 5, (9, 2)))[order]]
        assert tracker(boxes, frame_index / 30) == order.tolist()


@pytest.mark.parametrize("aspect", [Fraction(3), Fraction(1, 3)])
@pytest.mark.parametrize("has_box", [False, True])
def test_model_receives_square_pixels(aspect, has_box):
    model = make_blob_model()[0]
    square = draw_faces((60, 60, 24, LIGHT), (114, 60, 21, DARK), (204, 60, 27, DARK))
    square_box, stored_box = Box.from_shape(square.shape), Box(0, 0, *((80, 120) if aspect > 1 else (240, 40)))
    box = Box(0, 0, 150, 120) if has_box else None
    frame = Frame(
        0, cv2.resize(square, stored_box[2:], interpolation=cv2.INTER_AREA), FrameTiming(0, 1, Fraction(1)), aspect
    )
    result = segment_frame(model, frame, Options(box=box and box.rescale(square_box, stored_box)))
    expected = model.segment(square, box=box).faces
    assert result.mask.shape == result.matte.shape == frame.image.shape[:2] and len(expected) == 3 - has_box
    for face, expected_face in zip(result.faces, expected, strict=True):
        assert np.abs(np.subtract(face.box, expected_face.box.rescale(square_box, stored_box))).max() <= 4
        expected_mask = cv2.resize(expected_face.mask.astype(np.float32), stored_box[2:]) > 0.5
        assert (face.mask & expected_mask).sum() > 0.85 * (face.mask | expected_mask).sum()
    assert np.array_equal(sum(face.mask for face in result.faces), result.part("face"))


@pytest.mark.parametrize("smooth", [False, True])
def test_anamorphic_video_tracks_all_faces_at_stored_size(tmp_path, smooth):
    from tests.helpers.videos import write_clip

    # The stub model classifies a blob with an aspect ratio of 2 or more as body, as these are at the stored size.
    anamorphic_image = cv2.resize(
        draw_faces((60, 60, 24, LIGHT), (180, 60, 27, DARK)), (240, 40), interpolation=cv2.INTER_AREA
    )
    clip = write_clip(tmp_path / "a.mp4", [anamorphic_image] * 3, tags={"sample_aspect_ratio": Fraction(1, 3)})
    frames = list(segment_video(clip, make_blob_model()[0], tracks=True, smooth=smooth))
    assert [(frame.mask.shape, list(frame.tracks)) for frame in frames] == [((40, 240), [0, 1])] * 3
