import colorsys

import numpy as np
import pytest
from skimage import color

from skinseg.core.colour_spaces import COLOUR_SPACES, compute_cielab
from skinseg.core.lut import COLOUR_COUNT, apply_lut, build_lut, compute_lut_index, unpack_colours

COLOURS = np.random.default_rng(0).integers(1, 256, (5000, 3))
FLOAT_COLOURS = COLOURS / 255
XYZ = color.rgb2xyz(FLOAT_COLOURS)
REFERENCES = {
    "rg": FLOAT_COLOURS[:, :2] / FLOAT_COLOURS.sum(axis=1, keepdims=True),
    "cbcr": color.rgb2ypbpr(FLOAT_COLOURS)[:, 1:] + 0.5,
    "hs": np.array([colorsys.rgb_to_hsv(*colour)[:2] for colour in FLOAT_COLOURS]),
    "xy": XYZ[:, :2] / XYZ.sum(axis=1, keepdims=True),
    "ab": (color.rgb2lab(FLOAT_COLOURS)[:, 1:] + 128) / 255,
    "rgb": COLOURS / 256,
}


def compute_features(space, colours):
    return np.column_stack(COLOUR_SPACES[space].features(*np.transpose(colours)))


@pytest.mark.compatibility
@pytest.mark.parametrize("space", COLOUR_SPACES)
def test_colour_space_matches_reference(space):
    np.testing.assert_allclose(compute_features(space, COLOURS), REFERENCES[space], atol=2e-4)


@pytest.mark.parametrize("space", COLOUR_SPACES)
def test_rgb_cube_corners_map_to_unit_range(space):
    values = compute_features(space, np.array(np.meshgrid(*[[0, 1, 254, 255]] * 3)).reshape(3, -1).T)
    assert values.shape[1] == len(COLOUR_SPACES[space].axes)
    assert values.min() >= 0 and values.max() <= 1


@pytest.mark.parametrize(
    ("space", "neutral"),
    [("rg", (1 / 3, 1 / 3)), ("cbcr", (0.5, 0.5)), ("hs", (0, 0)), ("xy", (0.3127, 0.329)), ("ab", (128 / 255,) * 2)],
)
def test_black_and_greys_are_neutral(space, neutral):
    np.testing.assert_allclose(
        compute_features(space, [[grey] * 3 for grey in range(256)]), [neutral] * 256, atol=1e-12
    )


def test_lightness_matches_scikit_image():
    np.testing.assert_allclose(compute_cielab(*COLOURS.T)[0], color.rgb2lab(FLOAT_COLOURS)[:, 0], atol=0.01)


def test_lut_index_is_unique_per_colour():
    codes = np.arange(COLOUR_COUNT, dtype=np.int32)
    table = build_lut(lambda red, green, blue: red + 256 * green + 65536 * blue, np.int32)
    assert np.array_equal(table[compute_lut_index(codes)], codes)
    assert table[-255 * 0x123456 % 2**24] == 0x123456
    image = np.dstack(unpack_colours(codes[::7][: 1500 * 1001].reshape(1500, 1001))).astype(np.uint8)
    assert np.array_equal(apply_lut(table, image).ravel(), codes[::7][: 1500 * 1001])
