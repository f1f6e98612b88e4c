"""Pairing images with mask files by name."""

import pytest

from skinseg import SkinsegError
from skinseg.datasets.dataset import Dataset
from tests.helpers.common import save_file


def write_and_pair_files(root, images, masks, *patterns, is_same_directory=False):
    patterns = patterns or (None, None)
    directories = (root, root) if is_same_directory else (root / "i", root / "m")
    for directory, names in zip(directories, (images, masks), strict=True):
        for name in names:
            save_file(directory / name, b"")
    return Dataset(*directories, image_pattern=patterns[0], mask_pattern=patterns[1]).pair_files()


@pytest.mark.parametrize(
    "expected",
    [
        {"A.JPG": "a.png", "b.v2.jpeg": "B.v2.bmp", "cafe\u0301.jpg": "caf\u00e9.png"},
        {
            "a.jpg": "a_gt.png",
            "b.jpg": "b_mask.png",
            "c.jpg": "mask-c.png",
            "d.jpg": "d_s.bmp",
            "e_raw.png": "e_an.png",
        },
        {"x/1.jpg": "x/1.png", "y/1.jpg": "y/1.mat"},
        {"Face/1.jpg": "GroundT_Face/1.png", "Family/1.jpg": "GroundT_Family/1.png"},
        {"Ann/Ann_1.jpg": "Ann_1.ppm", "Bo/Bo_1.jpg": "Bo_1.ppm"},
        {"a.jpg": "a.png", "a_s.jpg": "a_s.png"},
        {"a.jpg": "a.jpg.png", "a.bmp": "a.bmp.png"},
    ],
)
def test_common_layouts(tmp_path, expected):
    assert dict(write_and_pair_files(tmp_path, expected, expected.values()).pairs) == expected


def test_images_and_masks_in_same_directory(tmp_path):
    expected = {"a.png": "mask-a.png", "b.jpg": "b_gt.png", "c.jpg": "c-m.bmp"}
    assert write_and_pair_files(tmp_path, expected, expected.values(), is_same_directory=True)[:3] == (
        sorted(expected.items()),
        [],
        [],
    )


@pytest.mark.parametrize(
    ("expected", "patterns"),
    [
        ({"s/raw/1.png": "s/ann/1.png", "t/raw/1_raw.png": "t/ann/1_an.png"}, ("*/raw/*", "*/ann/*")),
        ({"a.jpg": "a.png"}, (None, "*.png")),
        ({"a.jpg": "a.png"}, ("*.jpg", None)),
        ({"a.jpg": "a (truth).png"}, (None, "* (truth)")),
    ],
)
def test_image_and_mask_patterns(tmp_path, expected, patterns):
    pairing = write_and_pair_files(tmp_path, expected, expected.values(), *patterns, is_same_directory=True)
    assert pairing[:3] == (sorted(expected.items()), [], [])


def test_mask_directory_inside_image_directory(tmp_path):
    save_file(tmp_path / "a.jpg", b"")
    save_file(tmp_path / "masks/a.png", b"")
    assert Dataset(tmp_path, tmp_path / "masks").pair_files()[:3] == ([("a.jpg", "a.png")], [], [])


def test_no_pairing_across_shared_directories(tmp_path):
    pairing = write_and_pair_files(
        tmp_path, ["x/1.jpg", "x/2.jpg", "y/3.jpg", "._x.jpg"], ["x/2.png", "y/1.png", "y/3.png"]
    )
    assert (pairing.unpaired_images, pairing.unpaired_masks) == (["x/1.jpg"], ["y/1.png"])


@pytest.mark.parametrize(
    ("images", "masks", "message"),
    [
        (["a.jpg"], ["a.png", "a_gt.png"], r"a\.jpg has two masks, a\.png and a_gt\.png"),
        (["a.jpg", "a.bmp"], ["a.png"], r"a\.bmp and a\.jpg"),
        (["x/a.jpg", "y/a.jpg"], ["a.png"], r"x/a\.jpg and y/a\.jpg"),
        (["a.jpg"], ["b.png"], "mask_pattern"),
    ],
)
def test_ambiguous_or_empty_pairing_raises(tmp_path, images, masks, message):
    with pytest.raises(SkinsegError, match=message):
        write_and_pair_files(tmp_path, images, masks)
