"""The bundled `network-large`."""

from itertools import combinations

import cv2
import numpy as np
import pytest

import skinseg
from skinseg.core.model_output import NON_SKIN_PARTS
from skinseg.models.loading import describe_model
from skinseg.models.network.export import build_standalone_graph
from skinseg.models.network.runtime import onnxruntime


@pytest.fixture(scope="module")
def network():
    return skinseg.load_model("network-large")


@pytest.mark.compatibility
def test_parts_cover_their_features_and_are_disjoint(network, astronaut):
    result = network.segment(cv2.resize(astronaut[:320, 70:390], None, fx=2, fy=2, interpolation=cv2.INTER_CUBIC))
    masks = {name: result.part(name) for name in ("face", "body", *NON_SKIN_PARTS)}
    points = {"hair": (40, 225), "eyes": (101, 203), "lips": (146, 223), "face": (125, 200), "clothes": (300, 150)}
    assert {name for name, (y, x) in points.items() if masks[name][2 * y, 2 * (x - 70)]} == set(points)
    assert not any(mask[:200, 520:].any() for mask in masks.values())
    assert not any((first & second).any() for first, second in combinations(masks.values(), 2))
    assert len(result.faces) == 1


def test_part_excludes_transparent_pixels_and_pixels_outside_box(network, astronaut):
    image, box = np.dstack([astronaut, np.full(astronaut.shape[:2], 255, np.uint8)]), skinseg.Box(100, 0, 150, 300)
    image[:40, :, 3] = 0
    hair = network.segment(image, box=box, part="face").part("hair")
    assert hair.sum() == hair[box.slices].sum() == hair[40:].sum() > 1000


def test_size_with_encoder_is_under_30_megabytes():
    assert 20e6 < describe_model("network-large")["bytes"] < 30e6


def test_exported_graph_matches_segment_mask(network, astronaut):
    image = astronaut[:391, 30:425]
    session = onnxruntime.InferenceSession(build_standalone_graph(network.data))
    skin, face = session.run(["skin", "face"], {"image": image.transpose(2, 0, 1)[None].astype(np.float32)})
    actual, expected = skin[0, 0] > 0.5, network.segment(image).mask
    assert (actual & expected).sum() > 0.85 * (actual | expected).sum()
    assert face.shape == skin.shape and face[0, 0, 125, 170] > 0.5 > face[0, 0, 300, 120]
