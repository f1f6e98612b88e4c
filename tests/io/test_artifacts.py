import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

from skinseg import SkinsegError, load_model
from skinseg.experiment.config_loader import load_config
from skinseg.io.artifacts import Artifact, write_artifact
from skinseg.models.model_files import BUNDLED_DIRECTORY
from tests.helpers.common import get_cli_error, make_scene, read_pixels, run_cli, save_file

PAPER_MODEL_PATH = Path(BUNDLED_DIRECTORY, "paper.npz")
FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "data/format1"


def encode_npz(**arrays):
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()


def build_oversized_npz():
    header, file = io.BytesIO(), io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)})
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("meta.npy", header.getvalue())
    return file.getvalue()


def build_corrupt_npz():
    data = bytearray(PAPER_MODEL_PATH.read_bytes())
    data[len(data) // 2] ^= 0xFF
    return bytes(data)


INVALID_FILES = {
    "empty": (b"", "damaged"),
    "text": (b"hello", "damaged"),
    "truncated": (PAPER_MODEL_PATH.read_bytes()[:5000], "damaged"),
    "flipped": (build_corrupt_npz(), "damaged"),
    "foreign": (encode_npz(weights=np.ones(3)), "not written by skinseg"),
    "pickled": (encode_npz(meta=np.array({"format": "skinseg"}, object)), "damaged"),
    "oversized": (build_oversized_npz(), "over the limit"),
    "newer": (encode_npz(meta=json.dumps({"format": "skinseg", "version": 99})), "upgrade skinseg"),
    "no models": (encode_npz(meta=json.dumps({"format": "skinseg", "version": 1})), "damaged"),
}


@pytest.mark.compatibility
@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_model_file_prints_cause(tmp_path, name):
    content, cause = INVALID_FILES[name]
    message = get_cli_error("models", save_file(tmp_path / "m.npz", content))
    assert "m.npz" in message and cause in message and "pickle" not in message.split("m.npz")[1]


def test_wrong_lut_size_raises(tmp_path):
    write_artifact(tmp_path / "m.npz", Artifact(PAPER_MODEL_PATH, "").meta, {"paper/table": np.zeros(9, np.uint8)})
    with pytest.raises(SkinsegError, match="damaged"):
        load_model(tmp_path / "m.npz")


def test_model_name_resolution(full_run):
    tuned_path = full_run / "run/tuned.npz"
    entries = Artifact(tuned_path, "").meta["models"]
    assert entries[load_model(tuned_path).name]["validation_loss"] == min(
        entry["validation_loss"] for entry in entries.values()
    )
    assert load_model().name == "network"
    assert "did you mean 'cbcr'" in get_cli_error("models", f"{tuned_path}:cbrc")
    assert "did you mean 'network'" in get_cli_error("models", "netwrok")
    assert "not a tuned model" in get_cli_error("models", full_run / "run/trained.npz")


@pytest.mark.parametrize("name", ["cbcr", "vote", "superpixel"])
def test_format_1_model_reproduces_mask(name):
    """Never regenerate tests/data/format1: it represents users' files from an earlier release."""
    mask = (
        load_model(f"{FORMAT_1_DIRECTORY}/tuned.npz:{name}").segment(read_pixels(FORMAT_1_DIRECTORY / "scene.png")).mask
    )
    assert (mask != read_pixels(FORMAT_1_DIRECTORY / f"{name}.png")).mean() <= (0.02 if name == "superpixel" else 0)


def test_format_1_config_and_split_load(tmp_path):
    assert list(load_config(FORMAT_1_DIRECTORY / "config.yaml").models) == ["cbcr", "vote", "superpixel"]
    config = save_file(tmp_path / "config.yaml", (FORMAT_1_DIRECTORY / "config.yaml").read_bytes())
    save_file(tmp_path / "run/split.json", (FORMAT_1_DIRECTORY / "split.json").read_bytes())
    for seed in range(18):
        # PPM and PBM, whose bytes no library version changes.
        for directory, image, suffix in zip(("images", "masks"), make_scene(seed), (".ppm", ".pbm"), strict=True):
            save_file(tmp_path / directory / f"{seed}{suffix}", image)
    run_cli("train", config, "--set", "models.superpixel=null")
    assert (tmp_path / "run/trained.npz").exists()
