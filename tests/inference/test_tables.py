import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

from skinseg import load_model, measure
from skinseg.core.options import Box
from skinseg.inference.table_formats import encode_run_lengths
from tests.helpers.common import get_cli_error, posix_only, read_csv_rows, read_pixels, run_cli, save_file

# pycocotools' decoder uses a NumPy 1 protocol.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")


@pytest.mark.compatibility
def test_stats_csv_values_and_formula_escaping(tmp_path, face):
    names = ["+1.png", "-a.png", "=SUM(1,2).png", "@x.png", "a;=b.png"]
    for name in names:
        save_file(tmp_path / "in" / name, face)
    save_file(tmp_path / "in/blue.png", np.full((9, 9, 3), (0, 0, 255), np.uint8))
    run_cli("segment", tmp_path / "in", "--stats", tmp_path / "s.csv", "-m", "bayes")
    *face_rows, blue_row = read_csv_rows(tmp_path / "s.csv")
    assert [row["source"] for row in face_rows] == ["'" + name for name in names[:4]] + names[4:]
    expected = measure(face, load_model("bayes").segment(face).mask)._asdict()
    assert {name: float(face_rows[0][name]) for name in expected} == expected
    assert list(blue_row.values()) == ["blue.png", "", "", "0", "0.0", *[""] * 9]
    assert sorted(path.name for path in tmp_path.iterdir()) == [".s.csv.skinseg", ".s.csv.skinseg-rows", "in", "s.csv"]


@pytest.mark.parametrize("option", ["--stats", "--coco"])
def test_table_is_stable_on_rerun_and_protects_other_files(tmp_path, face, option):
    image_path, table_path = save_file(tmp_path / "a.png", face), tmp_path / "record"
    command = "segment", image_path, "-o", tmp_path / "out", "-m", "paper", option
    run_cli(*command, table_path)
    original_bytes = table_path.read_bytes()
    assert "1 up to date" in run_cli(*command, table_path).stdout and table_path.read_bytes() == original_bytes
    assert "--overwrite" in get_cli_error(*command, save_file(table_path, b"my notes"))
    assert "it is an input" in get_cli_error(*command, image_path, "--overwrite")
    assert table_path.read_bytes() == b"my notes"


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=7)))
def test_run_lengths_agree_with_pycocotools(mask):
    encoding = encode_run_lengths(mask)
    expected = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    assert coco_mask.frPyObjects({"size": mask.shape, "counts": encoding.counts}, *mask.shape) == expected
    assert (encoding.area, encoding.box) == (coco_mask.area(expected), coco_mask.toBbox(expected).tolist())


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=4)), st.tuples(*[st.integers(0, 2)] * 4))
def test_patch_run_lengths_match_full_mask(patch, margins):
    full_mask = np.pad(patch, (margins[:2], margins[2:]))
    assert encode_run_lengths(
        patch, Box(margins[2], margins[0], *patch.shape[::-1]), full_mask.shape
    ) == encode_run_lengths(full_mask)


@posix_only
def test_quoted_name_is_single_cell(tmp_path, face):
    run_cli("segment", save_file(tmp_path / 'a",b.png', face), "--stats", tmp_path / "s.csv", "-m", "paper")
    assert read_csv_rows(tmp_path / "s.csv")[0]["source"] == 'a",b.png'


def test_coco_warns_of_duplicate_stems(tmp_path, face):
    image_paths = [save_file(tmp_path / name, face) for name in ("a.jpg", "a.png")]
    assert "a.jpg and a.png" in run_cli("segment", *image_paths, "--coco", tmp_path / "c.json", "-m", "paper").stderr


def test_coco_annotations_match_masks(tmp_path, astronaut, face):
    for name, image in {"a.png": astronaut, "none.png": face * 0, "sub/é.png": face}.items():
        save_file(tmp_path / "in" / name, image)
    run_cli("segment", tmp_path / "in", "-o", tmp_path / "out", "--coco", tmp_path / "c.json")
    coco = COCO(tmp_path / "c.json")
    assert [image["file_name"] for image in coco.imgs.values()] == ["a.png", "none.png", "sub/é.png"]
    assert [
        (annotation["image_id"], annotation["iscrowd"])
        for annotation in json.loads((tmp_path / "c.json").read_text())["annotations"]
    ] == [(1, 0), (3, 0)]
    for annotation in coco.anns.values():
        expected = read_pixels(tmp_path / "out" / coco.imgs[annotation["image_id"]]["file_name"])
        assert np.array_equal(coco.annToMask(annotation) * 255, expected)
