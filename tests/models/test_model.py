"""The behaviour that all model types share."""

import json
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import skinseg
from skinseg.models.model_files import BUNDLED_MODELS
from skinseg.models.registry import MODEL_TYPES
from tests.helpers.common import save_file


@pytest.fixture(scope="module", params=MODEL_TYPES)
def model(request, full_run):
    names = json.loads((full_run / "run/evaluation.json").read_text())["models"]
    candidates = map(skinseg.load_model, [*BUNDLED_MODELS, *(f"{full_run}/run/tuned.npz:{name}" for name in names)])
    return next(model for model in candidates if model.kind == request.param)


@pytest.mark.parametrize("shape", [(1, 1), (1, 700), (3000, 2), (97, 131), (900, 1100)])
def test_output_shapes_match_input(model, astronaut, shape):
    image = np.resize(astronaut, (*shape, 3))
    result = model.segment(image)
    assert (result.mask.shape, result.mask.dtype) == (shape, bool)
    assert (result.score.shape, result.score.dtype) == (shape, np.float32)
    assert np.array_equal(np.rint(result.score * 255), result.levels)
    assert np.array_equal(result.mask, result.score > 0.5) and result.matte.shape == shape
    assert model.segment(image, cleanup=True, grow=0.01).mask.shape == shape


def test_channel_order_and_memory_layout_invariance(model, astronaut):
    expected = model.segment(astronaut).score
    assert np.array_equal(model.segment(astronaut[..., ::-1], channels="bgr").score, expected)
    assert np.array_equal(model.segment(np.asfortranarray(astronaut)).score, expected)


def test_mask_equals_thresholded_score(model, astronaut):
    for threshold in (0, 0.2, 0.9, 1):
        result = model.segment(astronaut, threshold=threshold)
        assert np.array_equal(result.mask, result.score > threshold)


def test_thread_safety_and_pickling(model, astronaut):
    crops = [astronaut[: 100 + 40 * index, 100:400] for index in range(8)]
    with ThreadPoolExecutor(4) as pool:
        threaded_scores = list(pool.map(lambda crop: model.segment(crop).score, crops))
    unpickled_model = pickle.loads(pickle.dumps(model))
    assert all(
        np.array_equal(unpickled_model.segment(crop).score, score)
        for crop, score in zip(crops, threaded_scores, strict=True)
    )


def test_transparent_pixels_are_excluded(model, face, tmp_path):
    alpha = np.full(face.shape[:2], 255, np.uint8)
    alpha[:, :60] = alpha[::7, ::7] = 0
    rgba = np.dstack([face, alpha])
    for image in (rgba, skinseg.read_image(save_file(tmp_path / "a.png", rgba))):
        assert not model.segment(image, threshold=0, cleanup=True, grow=0.05).mask[alpha == 0].any()


@pytest.mark.parametrize("name", ["cbcr", "all", "bayes", "superpixel"])
def test_trained_model_generalises_to_unseen_scene(full_run, unseen_scene, name):
    image, skin = unseen_scene
    mask = skinseg.load_model(f"{full_run}/run/tuned.npz:{name}").segment(image).mask
    assert mask[skin].mean() > 0.7 and mask[~skin].mean() < 0.2


@pytest.mark.compatibility
@pytest.mark.parametrize("light", ["original", "grey", "dim and blue"])
def test_default_model_separates_face_from_orange_suit(astronaut, light):
    images = {"original": astronaut, "grey": astronaut.mean(axis=2), "dim and blue": astronaut * (0.25, 0.3, 0.45)}
    mask = skinseg.load_model().segment(images[light].astype(np.uint8)).mask
    assert mask[112:135, 195:255].mean() > 0.95
    assert mask[260:, :330].mean() < 0.01 and mask[260:].mean() < 0.01 and mask[:, 330:].mean() < 0.01


def test_higher_detail_detects_small_face(astronaut):
    canvas = np.full((3000, 3000, 3), 120, np.uint8)
    canvas[1000:1171, 1000:1171] = astronaut[::3, ::3]
    recalls = [
        skinseg.load_model().segment(canvas, detail=detail).mask[1037:1045, 1065:1085].mean() for detail in (0.5, 4)
    ]
    assert recalls[0] < 0.5 < recalls[1]


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (np.full((4, 4, 3), 200.0), {}, "on 0 to 1"),
        (np.zeros((4, 4, 3), np.uint16), {}, "uint16"),
        (np.zeros((3, 8, 8), np.uint8), {}, "shape"),
        (np.zeros((0, 4, 3), np.uint8), {}, "shape"),
        (np.zeros((4, 4, 3), np.uint8), {"channels": "rbg"}, "channels"),
        (np.zeros((4, 4, 3), np.uint8), {"threshold": 50}, "threshold"),
        (np.zeros((4, 4, 3), np.uint8), {"threshold": float("nan")}, "threshold"),
    ],
)
def test_invalid_argument_raises(image, options, message):
    with pytest.raises(ValueError, match=message):
        skinseg.load_model("paper").segment(image, **options)


def test_session_preloads_without_opencv_and_is_cached():
    script = """
import sys
from skinseg.models.model_files import find_model
from skinseg.models.network.runtime import load_graph
preloaded = load_graph(find_model(None)[0].read_array("network/onnx").tobytes())
assert "cv2" not in sys.modules
from skinseg import load_model
assert load_model()._scorer.network is preloaded
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.compatibility
def test_loading_skips_heavy_imports_and_telemetry(tmp_path):
    script = "import skinseg, sys; skinseg.load_model(); assert not {'torch', 'scipy', 'pydantic'} & set(sys.modules)"
    # Omit the CI variables: ONNX Runtime disables telemetry when they are set, which would mask a failure.
    environment = {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    subprocess.run([sys.executable, "-B", "-c", script], env=environment, check=True)
    assert not list(tmp_path.iterdir())
