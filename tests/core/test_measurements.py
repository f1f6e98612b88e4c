import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage import color

from skinseg import measure
from tests.helpers.common import save_file
from tests.io.test_image_colour import SWAPPED_PROFILE

SINGLE_PIXEL_MASK = np.ones((1, 1), bool)
# As published at skintone.google.
MONK_SWATCHES = [
    (246, 237, 228),
    (243, 231, 219),
    (247, 234, 208),
    (234, 218, 186),
    (215, 189, 150),
    (160, 126, 86),
    (130, 92, 67),
    (96, 65, 52),
    (58, 49, 42),
    (41, 36, 32),
]


def make_sample(seed):
    rng = np.random.default_rng(seed)
    step = rng.choice([1, 6, 20])
    image = rng.integers(0, 4, (8, 9, 3)) * step + rng.integers(0, 196, 3)
    return image.astype(np.uint8), rng.random((8, 9)) < 0.6


@given(st.integers(0, 10_000))
def test_measurements_match_scikit_image(seed):
    image, mask = make_sample(seed)
    lab = np.median(color.rgb2lab(image)[mask], axis=0)
    actual = measure(image, mask)
    assert actual[:5] == pytest.approx([mask.sum(), mask.mean(), *image[mask].mean(axis=0)], rel=1e-12)
    assert actual[5:8] == pytest.approx(lab, abs=0.03)
    _, chroma, hue = color.lab2lch(lab)
    if actual.monk is None:
        assert chroma < 5
        return
    assert abs((actual.hue - np.degrees(hue) + 180) % 360 - 180) < 2 / chroma and 0 <= actual.hue <= 360
    if lab[2] > 5:
        assert actual.ita == pytest.approx(np.degrees(np.arctan((lab[0] - 50) / lab[2])), abs=0.2)
    distances = color.deltaE_cie76(color.rgb2lab(np.uint8(MONK_SWATCHES)), lab[None])
    assert distances[actual.monk - 1] < distances.min() + 0.05


def test_large_region_has_exact_means_and_approximate_medians(astronaut):
    image = np.array(Image.fromarray(astronaut).resize((1100, 1000), Image.Resampling.BICUBIC))
    mask = image[..., 0] > 100
    actual = measure(image, mask)
    assert actual[:5] == pytest.approx([mask.sum(), mask.mean(), *image[mask].mean(axis=0)], rel=1e-12)
    assert actual[5:8] == pytest.approx(np.median(color.rgb2lab(image[mask]), axis=0), abs=0.1)


def test_monk_swatches_map_to_their_indices():
    assert [measure(np.uint8([[swatch]]), SINGLE_PIXEL_MASK).monk for swatch in MONK_SWATCHES] == list(range(1, 11))


def test_ita_sign_is_preserved_for_negative_b():
    dark, light = (measure(np.uint8([[colour]]), SINGLE_PIXEL_MASK) for colour in ((33, 28, 30), (225, 205, 215)))
    assert dark.median_b < 0 and light.median_b < 0
    assert dark.ita < -85 and light.ita > 80


@pytest.mark.compatibility
def test_equivalent_input_formats_give_equal_measurements():
    image, mask = make_sample(1)
    expected = measure(image, mask)
    assert measure(image[..., ::-1], mask, channels="bgr") == expected
    assert measure(image / 255, mask * np.uint8(255)) == expected
    assert measure(np.asfortranarray(image), np.asfortranarray(mask)) == expected
    assert measure(np.dstack([image, mask * np.uint8(255)]), np.ones(mask.shape)) == expected
    assert measure(image, mask & False) == (0, 0.0, *[None] * 9)


@pytest.mark.parametrize(
    ("corrupt_inputs", "message"),
    [
        (lambda image, mask: (image.astype(np.uint16) * 257, mask), "uint8 image.*not uint16"),
        (lambda image, mask: (image.astype(float), mask), "float image must be on 0 to 1"),
        (lambda image, mask: (image, mask * 0.8 + 0.1), "mask must be bool"),
        (lambda image, mask: (image, image[..., 0]), "mask must be bool"),
        (lambda image, mask: (image, mask * np.nan), "mask must be bool"),
        (lambda image, mask: (image, mask.T), r"of shape \(9, 8\)"),
    ],
)
def test_invalid_image_or_mask_raises(corrupt_inputs, message):
    with pytest.raises(ValueError, match=message):
        measure(*corrupt_inputs(*make_sample(1)))


@pytest.mark.parametrize("gain", [0.2, 1.0])
@pytest.mark.parametrize(("cast", "noise"), [((0, 0, 0), 0), ((2, 0, -2), 0), ((-1, 1, 0), 3)])
def test_neutral_skin_has_no_tone(face, gain, cast, noise):
    grey = gain * face.mean(axis=2, keepdims=True) + cast + np.random.default_rng(0).normal(0, noise, face.shape)
    mask = np.pad(np.ones((60, 50), bool), ((60, 40), (40, 40)))
    neutral = measure(np.rint(grey).clip(0, 255).astype(np.uint8), mask)
    assert (neutral.ita, neutral.hue, neutral.monk) == (None, None, None)
    assert None not in neutral[:8] and None not in measure((gain * face).astype(np.uint8), mask)


@pytest.mark.compatibility
def test_pil_image_and_path_apply_orientation_and_icc_profile(tmp_path):
    image, mask = make_sample(1)
    exif = Image.Exif()
    exif[0x0112] = 6
    path = save_file(tmp_path / "a.png", np.rot90(image)[..., ::-1].copy(), exif=exif, icc_profile=SWAPPED_PROFILE)
    with Image.open(path) as pil_image:
        assert measure(pil_image, Image.fromarray(mask), channels="bgr") == measure(path, mask) == measure(image, mask)
    palette_image = Image.fromarray(image).convert("P")
    assert measure(palette_image, mask) == measure(np.array(palette_image.convert("RGB")), mask)
