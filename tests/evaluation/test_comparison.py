"""`skinseg evaluate` and `skinseg.evaluate` without a config."""

import json
import os
import shutil

import cv2
import numpy as np
import pytest

from skinseg import Model, SkinsegError, load_model, read_image
from skinseg.evaluation.comparison import evaluate
from skinseg.experiment.runner import open_experiment, run_all
from skinseg.models.model_files import find_model
from skinseg.reporter import CollectingReporter
from tests.helpers.common import (
    get_cli_error,
    make_scene,
    run_cli,
    save_file,
    snapshot_directory,
    write_config,
    write_dataset,
)


@pytest.fixture
def input_arguments(tmp_path):
    """CLI arguments for three 4x4 masks and predictions, whose scores can be computed manually."""
    rows = np.arange(4)[:, None].repeat(4, 1)
    for name, (true_rows, predicted_rows) in {"dark/a": (2, 1), "light/b": (1, 1), "light/none": (0, 1)}.items():
        save_file(tmp_path / "masks" / f"{name}_gt.png", rows < true_rows)
        save_file(tmp_path / "predictions" / f"{name}.png", rows < predicted_rows)
    return "--masks", tmp_path / "masks", "--predictions", tmp_path / "predictions"


def run_evaluate(tmp_path, *arguments):
    run_cli("evaluate", *arguments, "--json", tmp_path / "scores.json", "--overwrite")
    return json.loads((tmp_path / "scores.json").read_text())["models"]


@pytest.mark.compatibility
def test_pooled_and_per_image_scores(tmp_path, input_arguments):
    entry = run_evaluate(tmp_path, *input_arguments)["predictions"]
    assert [entry[name] for name in ("tp", "fp", "fn", "tn")] == [8, 4, 4, 32]
    assert (entry["pooled"]["fn_rate"], entry["per_image_mean"]["fn_rate"]) == (1 / 3, 0.25)
    assert [(image["image"], image["fn_rate"]) for image in entry["worst"]] == [
        ("dark/a.png", 0.5),
        ("light/none.png", None),
        ("light/b.png", 0),
    ]
    text = run_cli("evaluate", *input_arguments).stdout
    assert all(fragment in text for fragment in ("Pooled over pixels", "Per-image mean", "undefined"))


@pytest.mark.parametrize(
    "table",
    [
        None,
        "file,group\ndark/a.jpg,dark\nb,light\nNONE.png,Light\n",
        "\ufeffTitle\r\n\r\nGroup;Notes;Image\r\ndark;;C:\\dark\\a.png\r\nlight;x, y;b_gt.png\r\n light ;;none\r\n",
    ],
)
def test_group_scores(tmp_path, input_arguments, table):
    option = ["--groups", save_file(tmp_path / "g.csv", table.encode())] if table else ["--by-folder"]
    groups = run_evaluate(tmp_path, *input_arguments, *option)["predictions"]["groups"]
    assert {name: (group["fn"], group["fp"]) for name, group in groups.items()} == {"dark": (4, 0), "light": (0, 4)}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("x,1", "line 1: 'x' matches no image"),
        ("a,1\na,2", "line 2"),
        ("file,age,skin tone\na,30,dark", "(age, skin tone)"),
    ],
)
def test_invalid_groups_file_fails(tmp_path, input_arguments, table, message):
    assert message in get_cli_error(
        "evaluate", *input_arguments, "--groups", save_file(tmp_path / "g.csv", table.encode())
    )


def test_model_scores_match_written_masks(tmp_path):
    write_dataset(tmp_path, 3)
    run_cli("segment", tmp_path / "images", "-o", tmp_path / "out", "-m", "bayes", "--output", "mask,overlay,score")
    direct = run_evaluate(tmp_path, "--masks", tmp_path / "masks", "--images", tmp_path / "images", "-m", "bayes")[
        "bayes"
    ]
    written = run_evaluate(tmp_path, "--masks", tmp_path / "masks", "--predictions", tmp_path / "out")["predictions"]
    assert direct["per_image"] == written["per_image"]
    assert direct["tp"] == sum(
        (load_model("bayes").segment(image).mask & skin).sum() for image, skin in map(make_scene, range(3))
    )


def test_missing_predictions_are_reported(tmp_path, input_arguments):
    (tmp_path / "predictions/light/b.png").unlink()
    assert "1 masks without a matching prediction: light/b_gt.png" in run_cli("evaluate", *input_arguments).stderr


def test_json_preserves_unrelated_file(tmp_path, input_arguments):
    assert "not an unchanged output" in get_cli_error(
        "evaluate", *input_arguments, "--json", save_file(tmp_path / "existing.json", b"{}")
    )


def test_json_requires_overwrite_for_different_inputs(tmp_path, input_arguments):
    for _ in range(2):
        run_cli("evaluate", *input_arguments, "--json", tmp_path / "s.json")
    other_arguments = "--masks", tmp_path / "masks/light", "--predictions", tmp_path / "predictions/light"
    assert "another source" in get_cli_error("evaluate", *other_arguments, "--json", tmp_path / "s.json")


def test_json_requires_overwrite_for_changed_predictions(tmp_path, input_arguments):
    run_cli("evaluate", *input_arguments, "--json", tmp_path / "s.json")
    save_file(tmp_path / "predictions/light/b.png", np.zeros((4, 4), bool))
    assert "another source" in get_cli_error("evaluate", *input_arguments, "--json", tmp_path / "s.json")


@pytest.mark.parametrize("name", ["l.json", "link.json", "groups.csv", "model.npz", "images/0.png"])
def test_json_preserves_input_files(tmp_path, monkeypatch, name):
    monkeypatch.chdir(write_dataset(tmp_path, 2))
    run_cli("segment", "images", "-m", "bayes", "--coco", "l.json")
    os.link("l.json", "link.json")
    shutil.copy(find_model("paper")[0].path, "model.npz")
    save_file(tmp_path / "groups.csv", b"0.png,a\n1.png,b")
    expected = snapshot_directory(tmp_path)
    inputs = "--images=images", "--masks=l.json", "--groups=groups.csv", "--model=model.npz"
    assert "is an input" in get_cli_error("evaluate", *inputs, "--json", name, "--overwrite")
    assert snapshot_directory(tmp_path) == expected


def test_repeated_model_option_scores_each_model(tmp_path):
    inputs = "--images", write_dataset(tmp_path, 2) / "images", "--masks", tmp_path / "masks"
    rows = run_evaluate(tmp_path, *inputs, "-m", "network", "-m", "bayes", "-m", "paper")
    assert list(rows) == ["network", "bayes", "paper"]
    assert rows["bayes"] == run_evaluate(tmp_path, *inputs, "-m", "bayes")["bayes"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "give CONFIG, or"),
        (["--masks=m"], "--images or --predictions"),
        (["--masks=m", "--predictions=p", "--threshold=0.5"], "--threshold cannot be used"),
        (["--masks=m", "--predictions=p", "--by-colour"], "--by-colour needs --images"),
        (["c.yaml", "--masks=m"], "use --set"),
    ],
)
def test_usage_errors(options, message):
    assert message in run_cli("evaluate", *options, expected_status=2).stderr


def test_unreadable_icc_profile_warns(config):
    paths = {"images": config.parent / "images", "masks": config.parent / "masks"}
    save_file(paths["images"] / "0.png", make_scene(0)[0], icc_profile=b"not a profile" * 20)
    with pytest.warns(UserWarning) as expected:
        read_image(paths["images"] / "0.png")
    with pytest.warns(UserWarning) as actual:
        evaluate("bayes", **paths)
    assert [str(warning.message) for warning in actual] == [message := str(expected[0].message)]
    assert message in run_cli("evaluate", "-m", "bayes", *(f"--{key}={path}" for key, path in paths.items())).stderr
    write_config(config.parent, "{fast: {kind: stored, model: bayes}}")
    overrides = ["split={train: 0, validation: 0, test: 100%}"]
    with open_experiment(config, overrides, reporter := CollectingReporter(), overwrite=False) as experiment:
        assert "evaluate" in run_all(experiment)  # This stops before the report.
    assert f"warning: {message}" in reporter.warnings


def test_named_group_column(tmp_path, input_arguments):
    table = save_file(tmp_path / "g.csv", b"id,file,age,skin tone\n1,a,30,dark\n")
    result = evaluate(predictions=tmp_path / "predictions", masks=tmp_path / "masks", groups=f"{table}:Skin Tone")
    assert {name: list(group.per_image) for name, group in result.groups.items()} == {
        "dark": ["dark/a.png"],
        "(no group)": ["light/b.png", "light/none.png"],
    }
    assert "2 images have no group: light/b.png, light/none.png" in str(result)
    assert "undefined: 1 for false dismissal." in str(result)


@pytest.mark.parametrize(
    ("dtype", "max_value", "extension"), [(np.uint8, 255, "png"), (np.uint16, 65535, "png"), (np.float32, 255, "tif")]
)
def test_score_maps_share_directory_scale(tmp_path, dtype, max_value, extension):
    skin = make_scene(0)[1]
    for stem, (truth, prediction) in {"confident": (skin, skin * max_value), "low_score": (skin & False, skin)}.items():
        save_file(tmp_path / f"masks/{stem}.png", truth)
        save_file(tmp_path / f"predictions/{stem}.{extension}", prediction.astype(dtype))
    paths = {"predictions": tmp_path / "predictions", "masks": tmp_path / "masks"}
    assert evaluate(**paths, predicted_skin="white").pooled.f1 == 1
    save_file(tmp_path / f"predictions/confident.{extension}", skin.astype(dtype))
    assert evaluate(**paths, predicted_skin="white").pooled.precision == 0.5


def test_auto_does_not_take_a_low_score_map_for_a_mask(tmp_path):
    skin = make_scene(0)[1].astype(np.uint8)
    for stem, prediction in {"confident": cv2.GaussianBlur(skin * 255, (0, 0), 1), "low_score": skin}.items():
        save_file(tmp_path / f"masks/{stem}.png", skin)
        save_file(tmp_path / f"predictions/{stem}.png", prediction)
    with pytest.raises(SkinsegError, match=r"low_score\.png.*--predicted-skin"):
        evaluate(predictions=tmp_path / "predictions", masks=tmp_path / "masks")


@pytest.mark.parametrize("option", [{"threshold": 0.95}, {"detail": 0.25}])
def test_model_option_forwarding(tmp_path, astronaut, option):
    save_file(tmp_path / "images/a.png", astronaut)
    save_file(tmp_path / "masks/a.png", load_model().segment(astronaut, **option).mask)
    input_arguments = "--images", tmp_path / "images", "--masks", tmp_path / "masks"
    with_option, default = (
        run_evaluate(tmp_path, *input_arguments, *arguments)["network"]
        for arguments in ([f"--{key}={value}" for key, value in option.items()], [])
    )
    assert with_option["fp"] == with_option["fn"] == 0 < default["fp"] + default["fn"]


def test_by_colour_groups_use_ground_truth_skin(tmp_path):
    skin = make_scene(0)[1]
    # Monk swatches 2 and 9, on a background whose nearest swatch is neither.
    for name, tone in {"light": (243, 231, 219), "dark": (58, 49, 42), "no_skin": None}.items():
        save_file(tmp_path / f"images/{name}.png", np.where(skin[..., None], tone or 0, (120, 120, 0)).astype(np.uint8))
        save_file(tmp_path / f"masks/{name}.png", skin & bool(tone))
    strict_model, lenient_model = (
        Model.from_function(lambda rgb, min_blue=min_blue: rgb[..., 2] > min_blue) for min_blue in (128, 20)
    )
    paths = {"images": tmp_path / "images", "masks": tmp_path / "masks"}
    result = evaluate([strict_model, lenient_model], **paths, by_colour=True)
    fn_rates = {name: group.pooled.fn_rate for name, group in result.groups.items()}
    assert fn_rates == {"Monk 02": 0, "Monk 09": 1, "(no skin)": None}
    assert result.pooled.f1 == pytest.approx(2 / 3) and result["function.2"].pooled.f1 == 1
    entries = run_evaluate(
        tmp_path, *(f"--{key}={value}" for key, value in paths.items()), "--predictions", paths["masks"], "--by-colour"
    )
    assert entries["predictions"]["groups"]["Monk 09"]["tp"] == skin.sum()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"model": len}, "expected a Model or its name"),
        ({"threshold": 2}, "threshold"),
        ({"skin": "#12"}, "'#12' is none of"),
        ({"images": None}, "masks with images or predictions"),
        ({"by_folder": True, "by_colour": True}, "only one of groups, by_folder, by_colour"),
    ],
)
def test_invalid_arguments_raise_value_error(tmp_path, keywords, message):
    write_dataset(tmp_path, 1)
    with pytest.raises(ValueError, match=message):
        evaluate(**{"images": tmp_path / "images", "masks": tmp_path / "masks"} | keywords)
