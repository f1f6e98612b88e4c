import json
import shutil
import time

import numpy as np
import pytest

from skinseg import load_model, read_image
from skinseg.core.labels import Labels
from skinseg.core.model_output import ModelOutput
from skinseg.evaluation.results import Evaluation
from skinseg.experiment import stages
from skinseg.experiment.context import CUSTOM_CODE_KEY, Experiment
from skinseg.experiment.runner import open_experiment, run, run_all
from skinseg.models.fitting import Subset, TuningContext, find_logit_threshold
from skinseg.models.model_files import find_model
from skinseg.reporter import Reporter
from tests.conftest import CONFIGS
from tests.helpers.common import (
    get_cli_error,
    make_scene,
    read_pixels,
    run_cli,
    save_file,
    snapshot_directory,
    write_config,
)


def run_stages(config, *names):
    for name in names:
        run_cli(name, config)


def test_run_is_reproducible_across_directories_and_time(config, tmp_path_factory, monkeypatch):
    copy = shutil.copytree(config.parent, tmp_path_factory.mktemp("elsewhere") / "copy")
    run_cli("run", config)
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 86400)
    run_stages(copy / config.name, "split", "train", "tune", "evaluate", "report")
    assert snapshot_directory(copy / "run") == snapshot_directory(config.parent / "run")


def test_run_skips_up_to_date_stages(config):
    def get_skipped_stages(*overrides):
        return [
            line.split(":")[0]
            for line in run_cli("run", config, *overrides).stderr.splitlines()
            if "up to date" in line
        ]

    assert get_skipped_stages() == []
    assert get_skipped_stages() == ["split", "train", "tune", "evaluate", "report"]
    (config.parent / "run/report/figure1.png").unlink()
    assert get_skipped_stages() == ["split", "train", "tune", "evaluate"]
    assert get_skipped_stages("--set", "objective=F1", "--set", "models.cbcr.sigma=2") == ["split", "train"]


def test_stale_input_error_names_rerun_command(config):
    assert f"split.json is missing; run: skinseg split {config}" in get_cli_error("train", config)
    run_stages(config, "split", "train", "tune")
    assert "run: skinseg train" in get_cli_error("evaluate", config, "--set", "models.cbcr.bins=16")
    assert "--set split.seed=3" in get_cli_error("tune", config, "--set", "split.seed=3")
    save_file(config.parent / "masks/3.png", make_scene(99)[1])
    assert "photos or masks changed; run: skinseg split" in get_cli_error("evaluate", config)


def test_tuned_model_is_independent_of_test_images(config):
    run_stages(config, "split", "train", "tune")
    before = run_cli("models", config.parent / "run/tuned.npz").stdout
    for pair in json.loads((config.parent / "run/split.json").read_text())["test"]:
        save_file(config.parent / "masks" / pair["mask"], make_scene(99)[1])
    run_cli("run", config, "--overwrite")
    assert run_cli("models", config.parent / "run/tuned.npz").stdout == before


def test_ignored_pixels_are_not_counted(config):
    for path in (config.parent / "masks").iterdir():
        mask = read_pixels(path).astype("uint8") * 255
        mask[:10] = 128
        save_file(path, mask)
    run_cli("run", config, "--set", "data.ignore=128")
    counts = json.loads((config.parent / "run/evaluation.json").read_text())["models"]["cbcr"]
    assert sum(counts[name] for name in ("tp", "fp", "fn", "tn")) == 6 * 38 * 64


def test_split_prints_summary(config):
    save_file(config.parent / "images/extra.jpg", make_scene(50)[0])
    result = run_cli("split", config)
    assert "18 pairs found (1 images without a mask" in result.stdout and "extra.jpg" in result.stderr
    assert "encoding: white on black; skin share: 19." in result.stdout


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.masks=nowhere", "data.masks: no directory nowhere"),
        ("split.train=100", "there are 18 pairs"),
        ("oops", "KEY=VALUE"),
    ],
)
def test_invalid_input_creates_no_files(config, setting, message):
    assert message in get_cli_error("run", config, "--set", setting)
    assert not (config.parent / "run").exists()


def test_truncated_image_error_names_file(config):
    for path in (config.parent / "images").iterdir():
        path.write_bytes(path.read_bytes()[:2000])
    assert ".png: damaged or truncated" in get_cli_error("run", config)
    assert not (config.parent / "run/trained.npz").exists()


def test_training_without_skin_raises(config):
    for path in (config.parent / "masks").iterdir():
        save_file(path, make_scene(0)[1] & False)
    assert "train photos have no skin" in get_cli_error("run", write_config(config.parent))


def test_missing_dataset_error_includes_source(tmp_path):
    message = get_cli_error("run", CONFIGS / "paper.yaml", "--set", f"data.images={tmp_path}/none")
    assert "MCG-Skin" in message and "data/mcg-skin/masks" in message


def test_external_entries_are_scored_and_cached(config, monkeypatch):
    shutil.copytree(config.parent / "masks", config.parent / "external_masks")
    write_config(config.parent, "{fast: {kind: stored, model: bayes}, tool: {kind: masks, folder: external_masks}}")
    overrides = {"groups": "colour", "data.name": "Discs", "published.Rival": 0.5}
    result = run(config, overrides)
    image_names = result.record["images"]
    skin_counts = [
        load_model("bayes").segment(read_image(config.parent / "images" / name)).mask.sum() for name in image_names
    ]
    assert result["fast"].tp + result["fast"].fp == sum(skin_counts) and result["tool"].pooled.f1 == 1
    assert all(group.startswith("Monk ") for group in result.groups) and "Rival, published" in str(result)
    page = (config.parent / "run/report/index.html").read_text(encoding="utf-8")
    assert all(text in page for text in ("on Discs", "<th>tool</th><td>1.000 (1.000 to 1.000)", "Rival", "Monk 0"))

    scored_names, score_pairs = [], stages.score_pairs

    def record_scored_names(predictors, *args, **kwargs):
        scored_names.extend(predictors)
        return score_pairs(predictors, *args, **kwargs)

    monkeypatch.setattr(stages, "score_pairs", record_scored_names)
    save_file(config.parent / "external_masks" / image_names[0], make_scene(99)[1])
    second_result = run(config, overrides)
    assert (
        scored_names == ["tool"]
        and second_result["tool"].pooled.f1 < 1
        and second_result["fast"].per_image == result["fast"].per_image
    )
    (config.parent / "external_masks" / image_names[0]).unlink()
    assert "no mask for 1 of the 6 test images" in get_cli_error("run", config)


def test_initial_model_precedes_fine_tuned_model(config, monkeypatch):
    from skinseg.models.network import fitting

    initial_data = load_model().data
    monkeypatch.setattr(fitting, "train_model", lambda _settings, _training: {})
    monkeypatch.setattr(
        fitting,
        "tune_model",
        lambda *_: fitting.TuningResult(initial_data.values | {"cut": -30.0}, initial_data.arrays, 0.5),
    )
    shutil.copy(find_model(None)[0].path, config.parent / "base.npz")
    result = run(write_config(config.parent, "{mine: {kind: network, init: base.npz}}"))
    images = [read_image(config.parent / "images" / name) for name in result.record["images"]]
    before = result["mine.start"]
    assert list(result) == ["mine.start", "mine"] and result.main == "mine"
    assert before.tp + before.fp == sum(load_model().segment(image).mask.sum() for image in images) < result["mine"].fp


def test_cleanup_is_tuned_and_applied(config):
    for path in (config.parent / "images").iterdir():
        image, skin = (np.repeat(np.repeat(array, 6, 0), 6, 1) for array in make_scene(int(path.stem)))
        image = np.where(skin[..., None], (200, 140, 120), (20, 60, 200)).astype(np.uint8)
        image[2::7, 2::7] = 200, 140, 120
        save_file(path, image)
    scores = run(config)["cbcr"]
    assert scores.fp > 5000 and scores.cleaned.fp < scores.fp / 10 and scores.cleaned.pooled.fn_rate < 0.01
    model = load_model(config.parent / "run")
    assert (model.segment(image, cleanup=True).mask != skin).sum() < (model.segment(image).mask != skin).sum() / 10


def test_stages_preserve_user_files(config):
    run_directory = config.parent / "run"
    for name in ("trained.npz", "report/index.html", "report/figure5.png"):
        save_file(run_directory / name, b"user data")
    assert "trained.npz" in get_cli_error("run", config)
    run_cli("split", config)
    assert "--overwrite" in get_cli_error("train", config)
    run_cli("train", config, "--overwrite")
    assert "index.html exists and is not an unchanged output" in get_cli_error("run", config)
    assert snapshot_directory(run_directory / "report") == {"index.html": b"user data", "figure5.png": b"user data"}
    run_cli("report", config, "--overwrite")
    before = snapshot_directory(run_directory)
    assert before["report/figure5.png"] == b"user data"
    assert "split.json: it is an input" in get_cli_error("evaluate", config, "--json", run_directory / "split.json")
    assert snapshot_directory(run_directory) == before
    (run_directory / "evaluation.json").write_bytes(before["evaluation.json"].replace(b'"tp"', b'"note": 1, "tp"', 1))
    assert "has been changed since" in get_cli_error("evaluate", config)
    run_cli("run", config, "--overwrite")
    assert snapshot_directory(run_directory) == before


def test_all_skin_images_are_scored_and_reported(config):
    for path in (config.parent / "masks").iterdir():
        save_file(path, make_scene(0)[1] | True)
    result = run(write_config(config.parent, "{fast: {kind: stored, model: bayes}}"))
    assert result.pooled.fp_rate is None and result.pooled.precision == 1
    assert "<td>undefined</td>" in (config.parent / "run/report/index.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("min_skin_score", "max_offset", "expected"), [(200, None, 1.28), (200, 0.5, 0.5), (0, 0.5, 0)]
)
def test_logit_threshold_respects_max_offset(min_skin_score, max_offset, expected):
    scores = np.arange(256, dtype=np.uint8)[None]
    example = np.dstack([scores] * 3), Labels((scores >= min_skin_score) * np.uint8(255))
    tuning = TuningContext(Subset("validation", ["a"], lambda _: example, Reporter()), "fp+fn", [])
    threshold, loss = find_logit_threshold(lambda *_: ModelOutput(scores), tuning, max_offset=max_offset)
    assert threshold == pytest.approx(expected, abs=0.02) and 0 <= loss <= 0.5


def test_cached_counts_are_invalidated_by_model_or_data_changes(config):
    write_config(
        config.parent, "{a: {kind: bayes, bins: 2}, b: {kind: bayes, bins: 16}, c: {kind: stored, model: bayes}}"
    )

    def run_evaluation(overrides):
        with open_experiment(config, overrides, Reporter(), overwrite=True) as experiment:
            assert "evaluate" in run_all(experiment)  # `in` stops the generator before the report stage.
            return Evaluation(experiment.run_directory.read_record("evaluate"))

    first = run_evaluation({})
    assert first.main == "b" and first.pooled.f1 > first["a"].pooled.f1
    overrides = {"models.a.bins": 16, "models.c.threshold": 1}
    second = run_evaluation(overrides)
    assert second["a"].pooled == first["b"].pooled and second["c"].tp == 0 < first["c"].tp
    save_file(config.parent / "masks" / first.record["images"][0], make_scene(0)[1] & False)
    assert run_evaluation(overrides)["c"].fn < second["c"].fn


def test_version_01_run_directory_is_up_to_date(config, monkeypatch):
    compute_inputs = Experiment.compute_inputs

    def compute_version_01_inputs(experiment, stage):
        return {key: digest for key, digest in compute_inputs(experiment, stage).items() if key != CUSTOM_CODE_KEY}

    with monkeypatch.context() as patch:
        patch.setattr("skinseg.io.overwrite.append_provenance", lambda *_: None)
        patch.setattr(Experiment, "compute_inputs", compute_version_01_inputs)
        run_cli("run", config)
    assert b"stamp" not in (config.parent / "run/evaluation.json").read_bytes()
    assert run_cli("run", config).stderr.count("up to date") == 5
    assert "--overwrite" in get_cli_error("run", config, "--set=split.seed=1")
