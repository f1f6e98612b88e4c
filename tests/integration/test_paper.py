"""Comparison of the experiment with a literal, per-pixel transcription of the paper."""

import json

import numpy as np
import pytest

import skinseg
from scripts import literal_paper
from tests.helpers.common import read_pixels


@pytest.fixture(scope="module")
def subsets(full_run):
    split = json.loads((full_run / "run/split.json").read_text())
    return {
        name: [
            (
                read_pixels(full_run / "images" / pair["image"]).reshape(-1, 3),
                read_pixels(full_run / "masks" / pair["mask"]).ravel(),
            )
            for pair in split[name]
        ]
        for name in ("train", "validation", "test")
    }


@pytest.fixture(scope="module")
def classifiers(subsets):
    return {
        space: literal_paper.fit_classifier(space, subsets["train"], subsets["validation"])
        for space in literal_paper.SPACES
    }


@pytest.mark.parametrize("space", literal_paper.SPACES)
def test_histogram_counts_match_reference(full_run, subsets, space):
    with np.load(full_run / "run/trained.npz") as trained:
        for bins in literal_paper.BINS:
            skin, non_skin = literal_paper.count_pixels(*literal_paper.pool_pixels(space, subsets["train"]), bins)
            assert np.array_equal(trained[f"{space}/skin_{bins}"], skin)
            assert np.array_equal(trained[f"{space}/non_skin_{bins}"], non_skin)


@pytest.mark.parametrize("space", literal_paper.SPACES)
def test_tuned_values_and_matrices_match_reference(full_run, subsets, classifiers, space):
    expected = classifiers[space]
    with np.load(full_run / "run/tuned.npz") as tuned:
        entry = json.loads(tuned["meta"].item())["models"][space]
        assert (entry["values"]["bins"], entry["values"]["sigma"]) == (expected.bins, expected.sigma)
        assert entry["values"]["threshold"] == pytest.approx(expected.threshold, rel=1e-9, abs=0)
        skin, non_skin = literal_paper.count_pixels(*literal_paper.pool_pixels(space, subsets["train"]), expected.bins)
        assert entry["values"]["positive_bins"] == (skin > non_skin).sum()
        assert entry["validation_loss"] == pytest.approx(expected.error)
        np.testing.assert_allclose(tuned[f"{space}/histogram"], expected.histogram, rtol=1e-9)
        assert np.array_equal(tuned[f"{space}/classifier"], expected.histogram > expected.threshold)


def test_confusion_counts_match_reference(full_run, subsets, classifiers):
    models = json.loads((full_run / "run/evaluation.json").read_text())["models"]
    expected = literal_paper.compute_confusion_counts(classifiers, subsets["test"])
    assert len(expected) == 11
    assert {name: [models[name][count] for count in ("tp", "fp", "fn", "tn")] for name in expected} == expected


def test_lookup_tables_match_reference_on_every_colour(full_run, classifiers):
    models = {
        name: skinseg.load_model(f"{full_run}/run/tuned.npz:{name}") for name in (*classifiers, *literal_paper.HYBRIDS)
    }
    image = np.dstack([*np.indices((256, 256)), np.zeros((256, 256))]).astype(np.uint8)
    for blue in range(256):
        image[..., 2] = blue
        for name, expected in literal_paper.classify_pixels(classifiers, image.reshape(-1, 3)).items():
            assert np.array_equal(models[name].segment(image).mask.ravel(), expected), (name, blue)
