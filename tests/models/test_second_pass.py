"""The second pass of networks with part outputs, driven by a stub network that selects bright pixels."""

import cv2
import numpy as np
import pytest

from skinseg.models.network.scorer import NetworkScorer


def score_discs(discs, image_size=1280):
    """Return the true mask, the predicted mask and the shapes of the network's inputs."""
    image, shapes = np.zeros((image_size, image_size, 3), np.uint8), []
    for x, y, radius in discs:
        cv2.circle(image, (int(x), int(y)), int(radius), (255, 255, 255), -1)

    def run_network(network_input):
        shapes.append(network_input.shape[:2])
        brightness = cv2.resize(network_input[..., 0], None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        return [
            (brightness[None] - np.float32(127.5)) / 16,
            *(np.full((count, 8, 8), -9, np.float32) for count in (3, 6)),
        ]

    return image[..., 0] > 0, NetworkScorer(run_network, 256, 0)(image, False, 1).skin > 127, shapes


@pytest.mark.parametrize(
    ("discs", "image_size"),
    [([], 1280), ([(640, 640, 400)], 1280), ([(200, 60, 3)], 256)],
    ids=["no skin", "large skin", "no unused resolution"],
)
def test_second_pass_is_skipped(discs, image_size):
    assert score_discs(discs, image_size)[2] == [(256, 256)]


def test_small_region_is_segmented_on_a_small_crop():
    expected, actual, (_, shape) = score_discs([(1000, 300, 12)])
    assert np.prod(shape) < 256**2 / 2 and (actual & expected).sum() > 0.9 * (actual | expected).sum()


@pytest.mark.parametrize("seed", range(5))
def test_many_regions_are_segmented_with_bounded_input_size(seed):
    rng = np.random.default_rng(seed)
    discs = np.column_stack([rng.uniform(0, 1280, (20 * (seed + 1), 2)), rng.uniform(10, 25, 20 * (seed + 1))])
    expected, actual, (_, shape) = score_discs(discs)
    assert np.prod(shape) < 4.5 * 256**2 and (actual & expected).sum() > 0.9 * (actual | expected).sum()
