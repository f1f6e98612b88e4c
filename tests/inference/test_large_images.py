"""Tests of segmenting a large JPEG from a reduced-resolution decode."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image

from skinseg import SkinsegError, load_model, measure, read_image
from skinseg.core.geometry import upsample_sparse
from skinseg.core.options import Options
from skinseg.io.image.reader import load_image
from tests.helpers.common import encode_image, get_cli_error, read_csv_rows, read_pixels, run_cli, save_file


def make_orientation_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.fixture(scope="module")
def large_jpeg(astronaut):
    """A 3400 x 2550 JPEG that is stored rotated, with EXIF orientation 6."""
    return encode_image(
        np.rot90(cv2.resize(astronaut[:384], (3400, 2550))), "JPEG", quality=90, exif=make_orientation_exif(6)
    )


def test_reduced_decode_mask_matches_full_resolution(tmp_path, large_jpeg, monkeypatch):
    import simplejpeg

    expected, decoded = load_model().segment(read_image(large_jpeg)).mask, []

    def record_decode(*arguments, decode=simplejpeg.decode_jpeg, **options):
        decoded.append(decode(*arguments, **options))
        return decoded[-1]

    monkeypatch.setattr(simplejpeg, "decode_jpeg", record_decode)
    run_cli("segment", save_file(tmp_path / "a.jpg", large_jpeg), "-o", tmp_path / "out", "--coco", tmp_path / "a.json")
    mask, (image,) = read_pixels(tmp_path / "out/a.png") > 0, json.loads((tmp_path / "a.json").read_text())["images"]
    assert [samples.shape for samples in decoded] == [(1700, 1275, 3)]
    assert mask.shape == (image["height"], image["width"]) == (2550, 3400)
    assert (mask & expected).sum() > 0.98 * (mask | expected).sum() > 0


@pytest.mark.parametrize("options", [(), ("--cleanup", "--part", "face")])
def test_mask_is_independent_of_other_outputs(tmp_path, large_jpeg, options):
    path, image = save_file(tmp_path / "a.jpg", large_jpeg), read_image(large_jpeg)
    run_cli("segment", path, "-o", tmp_path / "mask_only.png", *options)
    run_cli("segment", path, "-o", tmp_path / "all", "--output", "mask,cutout", "--stats", tmp_path / "a.csv", *options)
    mask = read_pixels(tmp_path / "mask_only.png") > 0
    assert mask.any() and np.array_equal(read_pixels(tmp_path / "all/a.png") > 0, mask)
    assert float(read_csv_rows(tmp_path / "a.csv")[0]["mean_g"]) == measure(image, mask).mean_g
    assert np.array_equal(read_pixels(tmp_path / "all/a.cutout.png")[..., :3], image * mask[..., None])
    keywords = {"cleanup": True, "part": "face"} if options else {}
    assert np.array_equal(load_model().segment(path, **keywords).mask, mask)


def test_segment_reads_path(tmp_path, face):
    model, path = load_model("paper"), save_file(tmp_path / "me.jpg", np.rot90(face), exif=make_orientation_exif(6))
    expected = model.segment(read_image(path)).mask
    assert expected.shape == face.shape[:2] and np.array_equal(model.segment(str(path), channels="bgr").mask, expected)
    with pytest.raises(SkinsegError, match="no such file"):
        model.segment("missing.jpg")


def test_truncated_large_jpeg_is_reported(tmp_path, large_jpeg):
    assert "damaged" in get_cli_error(
        "segment", save_file(tmp_path / "a.jpg", large_jpeg[:-5000]), "-o", tmp_path / "out"
    )


def test_downscale_factor_depends_on_model_size_and_options():
    network = load_model()
    sizes = (2000, 1500), (4000, 3000), (8160, 6120)
    assert [network.get_downscale_factor(Options(), *size) for size in sizes] == [1, 2, 4]
    assert {
        network.get_downscale_factor(options, 4000, 3000) for options in (Options(detail=2), Options(box=(0, 0, 9, 9)))
    } == {1}
    assert load_model("bayes").get_downscale_factor(Options(), 4000, 3000) == 1


@pytest.mark.parametrize(("width", "mode", "factor"), [(96, "RGB", 4), (98, "L", 2), (99, "RGB", 1), (96, "CMYK", 1)])
@pytest.mark.compatibility
def test_reduced_decode_matches_block_means(astronaut, width, mode, factor):
    smooth = cv2.resize(astronaut[100:116, 200:224], (width, 64), interpolation=cv2.INTER_CUBIC)
    data = encode_image(Image.fromarray(smooth).convert(mode), "JPEG", quality=95, exif=make_orientation_exif(3))
    loaded_image, full_image = load_image(data, downscale_policy=lambda *_: 4), read_image(data)
    means = full_image.reshape(64 // factor, factor, width // factor, factor, 3).mean(axis=(1, 3))
    assert loaded_image.downscale_factor == factor and np.abs(loaded_image.pixels - means).mean() < 1


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.compatibility
def test_upsample_sparse_matches_opencv(seed):
    rng = np.random.default_rng(seed)
    array = np.zeros(rng.integers(1, 300, 2), np.uint8)
    for y, x in [*rng.integers(array.shape, size=(4, 2)), (95, 0), (-1, -1)]:
        array[y:, x:][:5, :9] = rng.integers(1, 256)
    size = tuple(int(length * (2, 4, 2.5)[seed % 3]) for length in array.shape[::-1])
    assert np.abs(upsample_sparse(array, size).astype(int) - cv2.resize(array, size)).max() <= 1
