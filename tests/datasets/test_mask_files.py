"""Decoding mask files, and detecting how they encode skin."""

import cv2
import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from skinseg import SkinsegError
from skinseg.datasets.formats.mask_files import MaskDirectory, read_mask_values
from skinseg.datasets.label_source import LabelOptions
from skinseg.datasets.label_spec import parse_label_spec
from skinseg.evaluation.comparison import evaluate
from tests.helpers.common import make_scene, save_file

IMAGE, SKIN = make_scene(0, (96, 128))
ONES = SKIN.astype(np.uint8)
WHITE = ONES * 255
RING = (cv2.dilate(ONES, np.ones((5, 5), np.uint8)) > 0) & ~SKIN
CLASSES = np.where(SKIN, 13, np.where(RING, 2, 0)).astype(np.uint8)


def make_palette_image(indices, colours):
    mask = Image.fromarray(indices.astype(np.uint8))
    mask.putpalette([channel for index in range(256) for channel in colours.get(index, (0, 0, 0))])
    return mask


def make_colour_mask(foreground, background):
    return np.where(np.dstack([SKIN] * 3), foreground, background).astype(np.uint8)


def read_labels(path, skin="auto", ignore=None):
    options = LabelOptions(parse_label_spec(skin), ignore and parse_label_spec(ignore))
    return MaskDirectory(path.parent, [path.name], options).read_mask(path.name).labels


def make_mask_with_outliers():
    mask = WHITE.copy()
    mask[0, :2] = 1, 2
    return mask


BINARY_MASKS = {
    "white.png": WHITE,
    "ones.png": ONES,
    "label.png": ONES * 41,
    "16-bit-ones.png": ONES.astype(np.uint16),
    "16-bit.png": ONES * np.uint16(65535),
    "float.tif": ONES.astype(np.float32),
    "bits.bmp": SKIN,
    "grey.gif": WHITE,
    "rgb.png": make_colour_mask(255, 0),
    "alpha.png": np.dstack([make_colour_mask(255, 255), WHITE]),
    "red.png": make_colour_mask((128, 0, 0), 0),
    "voc.png": make_palette_image(ONES, {1: (128, 0, 0)}),
    "black-last.png": make_palette_image(1 - ONES, {0: (0, 200, 0)}),
    "white-first.png": make_palette_image(1 - ONES, {0: (255, 255, 255)}),
    "outliers.png": make_mask_with_outliers(),
}


@pytest.mark.compatibility
@pytest.mark.parametrize("name", BINARY_MASKS)
def test_auto_decodes_binary_mask(tmp_path, name):
    assert np.array_equal(read_labels(save_file(tmp_path / name, BINARY_MASKS[name])).skin, SKIN)


@pytest.mark.compatibility
@pytest.mark.parametrize(("name", "mask"), [("a.jpg", WHITE), ("a.png", cv2.GaussianBlur(WHITE, (0, 0), 1))])
def test_auto_thresholds_ringing_and_soft_edges(tmp_path, name, mask):
    assert (read_labels(save_file(tmp_path / name, mask, quality=30)).skin != SKIN).mean() < 0.005


@pytest.mark.parametrize(
    ("mask", "expected_hint", "skin"),
    [
        (CLASSES, "0, 2, 13", "10,13-17"),
        (np.where(RING, 128, WHITE).astype(np.uint8), "data.ignore", "255"),
        (np.where(RING, 255, ONES).astype(np.uint8), "0, 1, 255", "1"),
        (make_palette_image(CLASSES, {13: (9, 200, 0), 2: (200, 0, 0)}), "classes", "13"),
        (make_colour_mask((0, 255, 0), (0, 0, 255)), "#00ff00", "#00FF00"),
        (make_colour_mask(IMAGE, 0), "non-black", "non-black"),
        (make_colour_mask(IMAGE, 255), "non-white", "non-white"),
        (make_colour_mask((255, 0, 0), IMAGE // 2), "'#ff0000'", "#ff0000"),
    ],
)
def test_ambiguous_mask_encoding_raises_with_hint(tmp_path, mask, expected_hint, skin):
    path = save_file(tmp_path / "a.png", mask)
    with pytest.raises(SkinsegError, match=r"a\.png.*data\.skin") as error:
        read_labels(path)
    assert expected_hint in str(error.value)
    assert np.array_equal(read_labels(path, skin).skin, SKIN)


@pytest.mark.compatibility
def test_unknown_pixels(tmp_path):
    voc = save_file(
        tmp_path / "voc.png", make_palette_image(np.where(RING, 255, ONES), {1: (128, 0, 0), 255: (224, 224, 192)})
    )
    three_levels = save_file(tmp_path / "three.png", np.where(RING, 128, WHITE).astype(np.uint8))
    for labels in (read_labels(voc), read_labels(three_levels, ignore="128")):
        assert np.array_equal(labels.skin, SKIN) and np.array_equal(labels.known, ~RING)


@pytest.mark.compatibility
def test_matlab_masks(tmp_path):
    savemat(tmp_path / "a.mat", {"groundtruth": CLASSES, "other": np.ones((3, 3))})
    savemat(tmp_path / "b.mat", {"labels": CLASSES.astype(float)})
    assert all(np.array_equal(read_labels(tmp_path / name, "13").skin, SKIN) for name in ("a.mat", "b.mat"))
    with pytest.raises(SkinsegError, match=r"c\.mat: not a valid MATLAB mask"):
        read_labels(save_file(tmp_path / "c.mat", (tmp_path / "a.mat").read_bytes()[:300]), "13")
    with pytest.raises(SkinsegError, match="over the limit"):
        read_mask_values(tmp_path / "a.mat", 0.001)


@pytest.mark.parametrize(
    ("masks", "skin", "message"),
    [
        ([~WHITE, ~WHITE], "auto", "inverted.*black"),
        ([ONES, ONES * 2], "auto", "several classes"),
        ([CLASSES], "41", "no pixel"),
        ([WHITE[:, 1:].copy()], "auto", "127x96"),
        ([WHITE.T.copy()], "auto", "96x128.*128x96.*EXIF"),
        ([WHITE[::2, :-1].copy()], "auto", r"0\.png is 127x48 but .*0\.jpg is 128x96"),
    ],
)
def test_dataset_validation_errors(tmp_path, masks, skin, message):
    for index, mask in enumerate(masks):
        save_file(tmp_path / "images" / f"{index}.jpg", IMAGE)
        save_file(tmp_path / "masks" / f"{index}.png", mask)
    with pytest.raises(SkinsegError, match=message):
        evaluate("paper", images=tmp_path / "images", masks=tmp_path / "masks", skin=skin)
