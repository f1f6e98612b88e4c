"""The bundled network, and its additional passes."""

import cv2
import numpy as np
import pytest

import skinseg
from skinseg.core.model_output import FaceMaps
from skinseg.core.options import Box
from skinseg.models.network.region_proposals import propose_regions
from skinseg.models.network.scorer import NetworkScorer
from tests.helpers.common import RELEASED_NETWORKS


@pytest.fixture(scope="module")
def network():
    return skinseg.load_model()


def plan_regions(logits, image_size=2560):
    no_faces = np.full((64, 64), -9, np.float32)
    faces = FaceMaps(Box(0, 0, image_size, image_size), *[no_faces] * 3)
    return propose_regions(logits[::2, ::2].astype(np.float32), faces, 1)


def draw_disc(x, y, radius):
    rows, columns = np.indices((256, 256))
    return (2 * (radius - np.hypot(columns - x, rows - y))).clip(-9, 9)


def test_region_proposed_only_for_thin_skin_with_unused_resolution():
    assert (
        not plan_regions(np.full((256, 256), -9))
        and not plan_regions(draw_disc(128, 128, 80))
        and not plan_regions(draw_disc(200, 60, 3), 200)
    )
    ((box, scale),) = plan_regions(draw_disc(200, 60, 3))
    assert box.intersect(Box(1960, 560, 80, 80)).area == 6400 and box.width < 800 and scale >= 0.25


@pytest.mark.parametrize("seed", range(5))
def test_crowd_pixel_cost_is_bounded(seed):
    rng = np.random.default_rng(seed)
    regions = plan_regions(
        np.max([draw_disc(*rng.uniform(0, 256, 2), rng.uniform(1, 5)) for _ in range(20 * (seed + 1))], axis=0)
    )
    assert 0 < sum(box.area * scale**2 for box, scale in regions) < 6.5 * 256**2


def test_distant_face_found_at_default_detail(network, astronaut):
    canvas = cv2.resize(astronaut[:200, 380:], (2400, 1800))
    canvas[900:1241, 1500:1841] = cv2.resize(astronaut, (341, 341), interpolation=cv2.INTER_AREA)
    result = network.segment(canvas)
    assert result.mask[976:988, 1632:1668].mean() > 0.9
    assert result.faces[0].box.intersect(Box(1600, 930, 100, 110)) == result.faces[0].box


def test_all_skin_image_is_segmented(network, astronaut):
    assert network.segment(cv2.resize(astronaut[112:136, 188:210], None, fx=4, fy=4)).mask.mean() > 0.9


def test_face_mask_excludes_features_and_neck(network, astronaut):
    result = network.segment(cv2.resize(astronaut[:256, 100:356], None, fx=3, fy=3, interpolation=cv2.INTER_CUBIC))
    (face,) = result.faces
    assert face.box.intersect(Box(240, 200, 270, 330)).area > 0.75 * max(face.box.area, 270 * 330)
    eye, other_eye, teeth, cheek, neck = (101, 203), (104, 246), (146, 223), (125, 200), (183, 222)
    values = [
        (result.matte[3 * y, 3 * (x - 100)], face.mask[3 * y, 3 * (x - 100)])
        for y, x in (eye, other_eye, teeth, cheek, neck)
    ]
    assert values == [(0, False), (0, False), (0, False), (1, True), (1, False)]


def test_box_selects_one_of_two_faces(network, astronaut):
    pair = np.hstack([astronaut[:300, 150:290], astronaut[:300, 290:150:-1]])
    assert len(network.segment(pair).faces) == 2
    (face,) = network.segment(pair, box=(140, 20, 140, 280)).faces
    assert face.box.x > 140 and face.mask[125, 230] and 50 < face.box.y < 90


def test_higher_stored_threshold_shrinks_mask(network, astronaut):
    stricter = skinseg.Model(network.data._replace(values=network.data.values | {"cut": 3.0}))
    assert stricter.segment(astronaut).mask.sum() < 0.9 * network.segment(astronaut).mask.sum()


def test_large_image_matches_small_image(network, astronaut):
    small, large = (network.segment(cv2.resize(astronaut, (size, size))) for size in (1500, 3000))
    assert np.abs(np.divide(large.faces[0].box, 2) - small.faces[0].box).max() < 50
    actual, expected = large.mask[::2, ::2], small.mask
    assert (actual & expected).sum() > 0.8 * (actual | expected).sum()


def test_zoomed_pass_preserves_surrounding_scores():
    def run_network(image):
        logits = np.full(image.shape[:2], 9, np.float32)
        faces = np.full((3, 72, 72), -9, np.float32)
        if image.shape[:2] == (288, 288):
            faces[1:, 36, 36] = 9, 3
        return [logits[None], faces]

    output = NetworkScorer(run_network, 288, 0)(np.zeros((2000, 2000, 3), np.uint8), False, 1)
    assert len(output.faces) == 2 and output.skin.min() == 255


def test_transparent_skin_is_excluded(network, face):
    assert not network.segment(np.dstack([face, np.zeros_like(face[..., 0])])).mask.any()


def make_scorer(compute_logits):
    def run_network(image):
        return [compute_logits(image).astype(np.float32)[None], np.full((3, 64, 64), -9, np.float32)]

    return NetworkScorer(run_network, 256, 0)


def test_dark_skin_triggers_brightened_pass():
    scorer = make_scorer(lambda image: np.where(image[..., 0] > 25, 9, -9))
    image = np.zeros((512, 512, 3), np.uint8)
    image[:, :400] = 14, 12, 10
    image[:, :200] = 40, 32, 28
    skin = scorer(image, False, 1).skin
    assert skin[:, :390].min() > 200 and not skin[:, 410:].any()
    image[:, :200] = 160, 128, 112
    assert not scorer(image, False, 1).skin[:, 210:].any()


def test_stage_light_triggers_greyscale_pass():
    scorer = make_scorer(lambda image: np.where((image > 150).all(axis=2), 6, -4))
    image = np.full((512, 512, 3), (60, 5, 0), np.uint8)
    image[:, :256] = 90, 20, 220
    skin = scorer(image, False, 1).skin
    assert skin[:, :240].min() > 200 and skin[:, 270:].max() < 20
    image[:, 256:] = 60
    assert scorer(image, False, 1).skin.max() < 20


def test_low_confidence_area_triggers_downscaled_pass():
    sizes = []

    def run_network(image):
        sizes.append(len(image))
        logits = np.full(image.shape[:2], -9, np.float32)
        logits[:, : len(image) // 2] = -0.5 if len(image) == 288 else 4
        return [logits[None], np.full((3, 72, 72), -9, np.float32)]

    scorer = NetworkScorer(run_network, 288, 0)
    skin = scorer(np.zeros((2000, 2000, 3), np.uint8), False, 1).skin
    assert sizes == [288, 160] and skin[:, :900].min() > 200 and not skin[:, 1100:].any()


@pytest.mark.compatibility
@pytest.mark.parametrize("path", RELEASED_NETWORKS, ids=lambda path: path.stem)
def test_released_network_gives_released_mask(path, astronaut):
    actual = skinseg.load_model(path).segment(astronaut).mask
    expected = skinseg.read_image(path.with_suffix(".png"))[..., 0] > 0
    assert (actual & expected).sum() > 0.99 * (actual | expected).sum()


def test_missing_part_names_the_large_network(network, face):
    with pytest.raises(ValueError, match="does not find hair; use network-large"):
        network.segment(face).part("hair")


def test_onnx_export_as_model_raises(tmp_path):
    (tmp_path / "skin.onnx").touch()
    with pytest.raises(skinseg.SkinsegError, match="for other runtimes"):
        skinseg.load_model(tmp_path / "skin.onnx")
