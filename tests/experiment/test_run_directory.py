"""The overwrite policy, the lock and the leakage check of a run."""

import json
import shutil
import subprocess

import pytest

from skinseg import SkinsegError, evaluate, run
from skinseg.experiment.runner import open_experiment, run_stage
from skinseg.reporter import Reporter
from tests.helpers.common import COMMAND, get_cli_error, make_scene, read_pixels, run_cli, save_file, snapshot_directory


@pytest.fixture
def tuned_path(config):
    for stage in ("split", "train", "tune"):
        run_cli(stage, config)
    return config.parent / "run/tuned.npz"


def write_other_images(config):
    for seed in range(18):
        save_file(config.parent / f"other/{seed}.png", make_scene(100 + seed)[0])
    return f"--set=data.images={config.parent / 'other'}"


def test_changed_images_require_overwrite(config, tuned_path):
    expected, option = snapshot_directory(tuned_path.parent), write_other_images(config)
    assert "set another run_dir, or use --overwrite" in get_cli_error("run", config, option)
    assert snapshot_directory(tuned_path.parent) == expected
    run_cli("split", config, option, "--overwrite")
    assert "trained.npz was generated from" in get_cli_error("run", config, option)
    run_cli("train", config, option, "--overwrite")
    assert "tuned.npz was generated from" in get_cli_error("tune", config, option)
    assert tuned_path.read_bytes() == expected["tuned.npz"]
    run_cli("tune", config, option, "--overwrite")
    assert tuned_path.read_bytes() != expected["tuned.npz"]


def test_added_and_renamed_images_need_no_overwrite(config, tuned_path):
    for name, array in zip(("images", "masks"), make_scene(77), strict=True):
        save_file(config.parent / name / "new.png", array)
        (config.parent / name / "0.png").rename(config.parent / name / "renamed.png")
    assert "19 pairs found" in run_cli("split", config).stdout
    (config.parent / "images/new.png").unlink()
    assert "edited, replaced or removed" in get_cli_error("split", config)


@pytest.mark.parametrize("entry", ["stored, model: run/tuned.npz:cbcr", "stored, model: run", "network, init: run"])
@pytest.mark.parametrize("options", [[], ["--overwrite"]])
def test_input_model_is_not_overwritten(config, tuned_path, entry, options):
    expected = snapshot_directory(tuned_path.parent)
    config.write_text(config.read_text().replace("{cbcr:", f"{{previous: {{kind: {entry}}}, cbcr:"))
    message = get_cli_error("run", config, "--set=split.seed=1", *options)
    assert "models.previous" in message and "copy that file" in message
    assert snapshot_directory(tuned_path.parent) == expected


def test_concurrent_run_is_rejected(config, tuned_path):
    expected = tuned_path.with_name("split.json").read_bytes()
    with open_experiment(config, [], Reporter(), overwrite=False):
        result = subprocess.run([*COMMAND, "run", config, "--set=split.seed=1"], capture_output=True, text=True)
    assert result.returncode == 1 and "in use by another run" in result.stderr
    assert tuned_path.with_name("split.json").read_bytes() == expected
    run_cli("split", config, "--set=split.seed=1")


@pytest.mark.compatibility
def test_concurrent_creation_of_run_directory_is_rejected(config):
    with open_experiment(config, [], Reporter(), overwrite=False) as first_run:
        with open_experiment(config, ["split.seed=1"], Reporter(), overwrite=False) as second_run:
            run_stage(second_run, "split")
            assert "in use" in get_cli_error("split", config)
        with pytest.raises(SkinsegError, match="in use"):
            run_stage(first_run, "split")


@pytest.mark.parametrize("name", ["config.yaml", "run/tuned.npz", "run/split.json", "masks/3.png", "images/3.png"])
def test_json_output_does_not_overwrite_input(config, tuned_path, name):
    expected = snapshot_directory(config.parent)
    assert "is an input" in get_cli_error("evaluate", config, "--json", config.parent / name, "--overwrite")
    assert snapshot_directory(config.parent) == expected


def test_stored_model_leakage_is_reported(config, tuned_path):
    split = json.loads(tuned_path.with_name("split.json").read_text())
    fitted_images = {pair["image"] for pair in split["train"] + split["validation"]}
    previous_path = shutil.copy(tuned_path, config.parent / "previous.npz")
    for path in (config.parent / "images").iterdir():
        save_file(path, read_pixels(path), compress_level=9)
    overrides = {"run_dir": config.parent / "new", "models.previous": {"kind": "stored", "model": previous_path}}
    result = run(config, overrides | {"split.seed": 1})
    expected = sorted(fitted_images.intersection(result.record["images"]))
    assert expected and result.record["models"]["previous"]["leaked_images"] == expected
    warning = f"previous was trained or tuned on {len(expected)} of these 6 images"
    assert warning in str(result) and warning in (config.parent / "new/report/index.html").read_text("utf-8")
    assert "trained or tuned" not in str(run(config, overrides))
    standalone_result = evaluate(previous_path, images=config.parent / "images", masks=config.parent / "masks")
    assert set(standalone_result.record["models"]["cbcr"]["leaked_images"]) == fitted_images


def test_fine_tuned_model_inherits_training_digests(config, tuned_path, monkeypatch):
    from skinseg import load_model
    from skinseg.models.network import fitting

    network = load_model().data
    monkeypatch.setattr(fitting, "train_model", lambda *_: {})
    monkeypatch.setattr(fitting, "tune_model", lambda *_: fitting.TuningResult(network.values, network.arrays, 0.5))
    models = {"cbcr": None, "mine": {"kind": "network", "init": tuned_path}}
    rows = run(config, {"run_dir": config.parent / "new", "split.seed": 1, "models": models}).record["models"]
    assert rows["mine"]["leaked_images"] == rows["mine.start"]["leaked_images"]
    result = evaluate(config.parent / "new", images=config.parent / "images", masks=config.parent / "masks")
    assert len(result.record["models"]["mine"]["leaked_images"]) == 12 + len(rows["mine"]["leaked_images"])
