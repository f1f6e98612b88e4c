"""The accuracy that the docs state. SKINSEG_DATA names the data directory of docs/model-card.md."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from scripts.accuracy import checks
from scripts.accuracy.checks import FACE_PATCH
from scripts.accuracy.model_comparison import compute_pooled_rates, measure_flicker
from scripts.accuracy.sets import LABELLED_SETS, EvaluationDatasets
from skinseg import load_model, read_image, segment_video
from tests.conftest import CONFIGS
from tests.helpers.common import get_cli_error, import_or_skip, run_cli

pytestmark = pytest.mark.skipif("SKINSEG_DATA" not in os.environ, reason="SKINSEG_DATA is not set")
DATA_DIRECTORY = Path(os.environ.get("SKINSEG_DATA", ""))
CCP_OPTIONS = (
    f"--set=data.images={DATA_DIRECTORY}/ccp/photos",
    f"--set=data.masks={DATA_DIRECTORY}/ccp/annotations/pixel-level",
)


def check_limits(figures, minima, maxima):
    failures = {name: figures[name] for name, minimum in minima.items() if figures[name] < minimum}
    assert not failures | {name: figures[name] for name, maximum in maxima.items() if figures[name] > maximum}


@pytest.mark.parametrize(
    ("name", "model", "min_f1"),
    [
        ("pratheepan", "network", 0.937),
        ("pratheepan", "bayes", 0.65),
        *((name, "network", 0.88) for name in ("cihp", "sfa", "lfw", "vpu")),
    ],
)
def test_f1_on_measuring_set(name, model, min_f1):
    images, masks, options = LABELLED_SETS[name]
    paths = "--images", DATA_DIRECTORY / images, "--masks", DATA_DIRECTORY / masks
    assert compute_pooled_rates(*paths, "--model", model, **options)["f1"] >= min_f1


@pytest.mark.parametrize(
    ("images", "masks", "hint"),
    [
        ("hgr/Images", "hgr/Masks-Ideal", "to black"),
        (*LABELLED_SETS["sfa"][:2], "non-black"),
        (*LABELLED_SETS["cihp"][:2], "several"),
        (*LABELLED_SETS["lfw"][:2], "#00ff00"),
    ],
)
def test_ambiguous_mask_encoding_is_rejected(images, masks, hint):
    assert hint in get_cli_error("evaluate", "--images", DATA_DIRECTORY / images, "--masks", DATA_DIRECTORY / masks)


def test_face_patch_is_found_in_every_group():
    model = load_model()
    recalls = [
        [model.segment(read_image(path)).mask[FACE_PATCH].mean() for path in group.iterdir()]
        for group in (DATA_DIRECTORY / "fairface-check").iterdir()
    ]
    assert np.shape(recalls) == (7, 12) and np.mean(recalls, axis=1).min() > 0.97


def test_default_network_on_close_ups_distant_people_and_portraits():
    model, sets = load_model(), EvaluationDatasets(DATA_DIRECTORY, "both")
    figures = checks.measure_close_ups(model, sets) | checks.measure_distant_people(model, sets)
    minima = {"Close-ups, marked": 0.92, "Far away x3, F1": 0.92, "Far away x5, F1": 0.9}
    minima |= {"Skin above the middle of the nose, marked": 0.94, "Upper facial skin, in the face part": 0.92}
    maxima = {"No people, marked": 0.002, "No people as tiles, marked": 0.02, "Neck, in the face part": 0.12}
    maxima |= {"Brows, marked": 0.28, "Lips, marked": 0.09, "Eyes, marked": 0.025, "Beards, marked": 0.48}
    check_limits(figures | checks.measure_portraits(model, sets), minima, maxima)


def test_large_network_finds_hair_and_clothes():
    figures = checks.measure_portraits(load_model("network-large"), EvaluationDatasets(DATA_DIRECTORY, "held-out"))
    minima = {"Part `hair`, F1": 0.86, "Part `clothes`, F1": 0.7, "Skin above the middle of the nose, marked": 0.92}
    check_limits(figures, minima, {})


def test_superpixel_beats_colour_models_on_ccp(tmp_path):
    run_cli("run", CONFIGS / "compare.yaml", f"--set=run_dir={tmp_path}", *CCP_OPTIONS)
    models = json.loads((tmp_path / "evaluation.json").read_text())["models"]
    errors = {name: entry["pooled"]["fn_rate"] + entry["pooled"]["fp_rate"] for name, entry in models.items()}
    superpixel, *_ = map(errors.pop, ("superpixel", "bayes", "hs-wrap"))
    assert len(errors) == 11 and superpixel <= 0.7 * min(errors.values())


def test_paper_model_config_reproduces_bundled_model(tmp_path):
    run_cli("run", CONFIGS / "paper-model.yaml", f"--set=run_dir={tmp_path}", *CCP_OPTIONS)
    actual, expected = (load_model(name).data.arrays["table"] for name in (f"{tmp_path}/tuned.npz:no-hsv", "paper"))
    assert np.array_equal(actual > 127, expected > 127)


def test_smoothing_reduces_flicker():
    import_or_skip("av")
    unsmoothed, smoothed = (
        measure_flicker(frame.mask for frame in segment_video(DATA_DIRECTORY / "video/book.mkv", smooth=smooth))
        for smooth in (False, True)
    )
    assert smoothed < 0.8 * unsmoothed
