"""Run directories that earlier releases wrote. Never regenerate tests/data/release_0_2 or tests/data/format1."""

import json
import shutil
from pathlib import Path

import pytest

from skinseg import run
from tests.helpers.common import get_cli_error, make_scene, run_cli, save_file, snapshot_directory

DATA_DIRECTORY = Path(__file__).parents[1] / "data"


def write_images(directory):
    for seed in range(18):
        # PPM and PBM, whose encoding is identical in all library versions.
        for name, array, suffix in zip(("images", "masks"), make_scene(seed), (".ppm", ".pbm"), strict=True):
            save_file(directory / name / f"{seed}{suffix}", array)
    return directory / "config.yaml"


@pytest.fixture
def stored_config(tmp_path):
    return write_images(shutil.copytree(DATA_DIRECTORY / "release_0_2", tmp_path / "copy"))


@pytest.mark.compatibility
def test_stored_run_is_up_to_date_and_unchanged(stored_config):
    run_cli("split", stored_config)
    assert run_cli("run", stored_config).stderr.count("up to date") == 4
    assert (
        snapshot_directory(DATA_DIRECTORY / "release_0_2/run").items()
        < snapshot_directory(stored_config.parent / "run").items()
    )


def test_stored_split_is_reused_by_changed_model(stored_config):
    stored = json.loads((DATA_DIRECTORY / "release_0_2/run/evaluation.json").read_text())
    result = run(stored_config, {"models.second": {"kind": "bayes", "bins": 8}})
    assert list(result) == ["cbcr", "second"] and result.record["images"] == stored["images"]
    assert result.record["models"]["cbcr"]["per_image"] == stored["models"]["cbcr"]["per_image"]
    assert (stored_config.parent / "run/split.json").read_bytes() == (
        DATA_DIRECTORY / "release_0_2/run/split.json"
    ).read_bytes()


@pytest.mark.parametrize("deleted", [[], ["split.json"], ["split.json", "trained.npz"]])
def test_stored_run_is_protected_from_other_data(stored_config, deleted):
    save_file(stored_config.parent / "images/0.ppm", make_scene(99)[0])
    for name in deleted:
        (stored_config.parent / "run" / name).unlink()
    expected = (stored_config.parent / "run/tuned.npz").read_bytes()
    assert "--overwrite" in get_cli_error("run", stored_config)
    assert (stored_config.parent / "run/tuned.npz").read_bytes() == expected


def test_leak_is_recovered_from_stored_run(stored_config):
    split = json.loads((stored_config.parent / "run/split.json").read_text())
    models = {"cbcr": None, "old": {"kind": "stored", "model": stored_config.parent / "run/tuned.npz"}}
    overrides = {"run_dir": stored_config.parent / "new", "split": {"train": 0, "validation": 0, "test": "100%"}}
    leaked = run(stored_config, overrides | {"models": models}).record["models"]["old"]["leaked_images"]
    assert leaked == sorted(pair["image"] for pair in split["train"] + split["validation"])


def test_version_01_split_is_used_unchanged(tmp_path):
    expected = (DATA_DIRECTORY / "format1/split.json").read_bytes()
    save_file(tmp_path / "config.yaml", (DATA_DIRECTORY / "format1/config.yaml").read_bytes())
    path = save_file(tmp_path / "run/split.json", expected)
    result = run(write_images(tmp_path), {"models.superpixel": None})
    assert path.read_bytes() == expected
    assert result.record["images"] == [pair["image"] for pair in json.loads(expected)["test"]]
