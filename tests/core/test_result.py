"""Parts, faces and the matte, computed from synthetic model outputs with known ground truth."""

import tracemalloc

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import skinseg
from skinseg.core.model_output import NON_SKIN_PARTS, FaceMaps, ModelOutput
from skinseg.core.options import Box
from skinseg.models.base import ModelData


def make_face_maps(box, faces, cell_size=4):
    """Return the ideal FaceMaps over `box` for circular `faces`, each (x, y, size)."""
    y, x = (np.indices((box.height // cell_size, box.width // cell_size)) + 0.5) * cell_size + np.reshape(
        [box.y, box.x], (2, 1, 1)
    )
    distances = np.array([np.hypot(x - centre_x, y - centre_y) / face_size for centre_x, centre_y, face_size in faces])
    log_size = np.log2(np.array([face_size for *_, face_size in faces]) / cell_size)[distances.argmin(axis=0)]
    nearest = distances.min(axis=0)
    return FaceMaps(
        box, *(array.astype(np.float32) for array in (20 * (0.6 - nearest), 20 * (0.25 - nearest), log_size))
    )


def make_all_skin_model(*passes):
    model_data = ModelData("stub", "network", {"faces": True}, {})
    return skinseg.Model(model_data, lambda image, *_: ModelOutput(np.full(image.shape[:2], 255, np.uint8), passes))


@pytest.mark.compatibility
def test_adjacent_faces_are_disjoint_and_sorted_by_size():
    model = make_all_skin_model(make_face_maps(Box(0, 0, 320, 200), [(100, 100, 60), (165, 90, 80)]))
    result = model.segment(np.zeros((200, 320, 3), np.uint8))
    large, small = result.faces
    assert np.abs(np.subtract([large.box, small.box], [(130, 44, 70, 91), (74, 66, 53, 68)])).max() <= 2
    assert large.mask[90, 135:210].all() and small.mask[100, 68:125].all() and not (large.mask & small.mask).any()
    assert np.array_equal(large.mask | small.mask, result.part("face"))
    assert np.array_equal(result.part("body"), ~result.part("face")) and result.part("body")[190].all()


def test_crop_pass_overrides_full_pass_only_inside_crop():
    full_pass = make_face_maps(Box(0, 0, 400, 200), [(100, 100, 50), (300, 100, 50)])
    crop_pass = make_face_maps(Box(20, 20, 160, 160), [(80, 100, 30), (120, 100, 30)], cell_size=2)
    faces = make_all_skin_model(full_pass, crop_pass).segment(np.zeros((200, 400, 3), np.uint8)).faces
    assert sorted(round(x + width / 2, -1) for x, _, width, _ in (face.box for face in faces)) == [80, 120, 300]


def test_memory_does_not_scale_with_face_count():
    faces = [(x, y, 60) for x in range(100, 2000, 200) for y in range(100, 2000, 200)]
    result = make_all_skin_model(make_face_maps(Box(0, 0, 2000, 2000), faces, 10)).segment(
        np.zeros((2000, 2000, 3), np.uint8)
    )
    tracemalloc.start()
    count, (_, peak) = len(result.faces), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 100 and peak < 3 * result.mask.size


@given(st.tuples(st.integers(-9, 30), st.integers(-9, 20), st.integers(10, 60), st.integers(10, 60)))
def test_outputs_are_zero_outside_box(box):
    result = skinseg.Model.from_function(lambda rgb: np.ones(rgb.shape[:2])).segment(
        np.zeros((30, 40)), box=box, grow=0.2
    )
    y, x = np.indices((30, 40))
    inside = (x >= box[0]) & (x < box[0] + box[2]) & (y >= box[1]) & (y < box[1] + box[3])
    assert np.array_equal(result.mask, inside) and not result.matte[~inside].any() and not result.score[~inside].any()


def test_face_request_on_model_without_faces_raises(face):
    model = skinseg.load_model("paper")
    for request_faces in (lambda: model.segment(face).faces, lambda: model.segment(face, part="face")):
        with pytest.raises(ValueError, match="not faces"):
            request_faces()


@pytest.mark.parametrize(
    ("score", "message"),
    [
        (lambda rgb: rgb / 255, "shape"),
        (lambda rgb: rgb[..., 0], "0 to 1"),
        (lambda rgb: rgb[..., 0] * np.nan, "0 to 1"),
    ],
)
def test_invalid_function_output_raises(face, score, message):
    with pytest.raises(ValueError, match=message):
        skinseg.Model.from_function(score).segment(face)


def test_function_model_receives_rgb_for_every_input_format(face):
    model = skinseg.Model.from_function(lambda rgb: rgb[..., 0] / 255)
    results = [model.segment(image) for image in (face, face / 255, Image.fromarray(face))]
    for result in (*results, model.segment(face[..., ::-1], channels="bgr")):
        assert np.array_equal(result.levels, face[..., 0])
    assert not skinseg.Model.from_function(lambda rgb: np.full(rgb.shape[:2], 0.5)).segment(face).mask.any()


@pytest.fixture(scope="module")
def composite():
    """An image of an annulus on a pattern, its true alpha, and a model with a blurred edge offset by 3 pixels."""
    y, x = np.indices((1000, 1200))
    radius = np.hypot(x - 600, y - 500)
    alpha = np.minimum((300 - radius) / 4 + 0.5, (radius - 40) / 4 + 0.5).clip(0, 1)
    background = np.dstack([np.full(x.shape, 40), 90 + 0 * x, 120 + 80 * np.sin(x / 3) * np.sin(y / 5)])
    image = (background + (np.array([200, 150, 125]) - background) * alpha[..., None]).round().astype(np.uint8)
    blurred_score = 0.02 + 0.95 * cv2.GaussianBlur(np.roll(alpha, 3, axis=1), (0, 0), 4)
    return image, alpha, skinseg.Model.from_function(lambda _: blurred_score)


@pytest.mark.compatibility
def test_matte_is_opaque_inside_and_aligns_with_image_edge(composite):
    image, alpha, model = composite
    result = model.segment(image)
    assert result.matte.dtype == np.float32
    assert (result.matte[500, 320:540] == 1).all() and not result.matte[490:510, 590:610].any()
    assert not result.matte[:, :280].any()
    assert np.abs(result.matte - alpha).sum() < 0.4 * np.abs(result.mask - alpha).sum()
    assert np.abs(model.segment(image[..., ::-1], channels="bgr").matte - result.matte).max() < 0.02


def test_grow_and_feather_apply_to_the_matte(composite):
    image, _, model = composite
    grown, feathered = model.segment(image, grow=0.02).matte, model.segment(image, feather=0.04).matte
    assert grown[500, 290] == 1 and grown[500, 270] == 0
    assert feathered[500, 295] == 0 and 0.4 < feathered[500, 325] < 0.6 and feathered[500, 400] == 1


def test_face_unconfirmed_by_crop_pass_is_dropped():
    full_pass = make_face_maps(Box(0, 0, 400, 200), [(100, 100, 50), (300, 100, 50)])
    crop_pass = make_face_maps(Box(20, 20, 160, 160), [(900, 900, 30)])
    (face,) = make_all_skin_model(full_pass, crop_pass).segment(np.zeros((200, 400, 3), np.uint8)).faces
    assert face.box.x > 250


@pytest.mark.parametrize("seed", range(3))
def test_non_skin_parts_are_disjoint_and_follow_largest_logit(seed):
    logits = np.random.default_rng(seed).normal(0, 4, (len(NON_SKIN_PARTS), 10, 12)).astype(np.float32)
    maps = FaceMaps(Box(0, 0, 36, 30), *np.full((3, 10, 12), -9, np.float32), logits)
    output = ModelOutput(np.zeros((30, 36), np.uint8), [maps])
    model = skinseg.Model(ModelData("stub", "network", {"faces": True}, {}), lambda *_: output)
    result = model.segment(np.zeros((30, 36, 3), np.uint8))
    masks = np.stack([result.part(name) for name in NON_SKIN_PARTS])
    # The background has logit 0. Near ties are skipped, because margins are quantised.
    with_background = np.concatenate([logits, np.zeros_like(logits[:1])])
    runner_up, best = np.sort(with_background, axis=0)[-2:]
    expected = with_background.argmax(axis=0) == np.arange(len(logits))[:, None, None]
    assert masks.sum(axis=0).max() == 1
    assert (masks[:, 1::3, 1::3] == expected)[:, best - runner_up > 0.1].all()
