"""Custom colour spaces and model types that a config names as `module:object`."""

import importlib
import sys

import numpy as np
import pytest

from skinseg import SkinsegError, load_model
from skinseg.experiment.runner import run
from tests.helpers.common import get_cli_error, make_scene, run_cli, write_config

MODULE_SOURCE = """
import numpy as np
from skinseg import OwnKind

def compute_warmth(red, green, blue):
    return (red - blue + 255) / 510, (red - green + 255) / 510

def compute_unscaled(red, green, blue):
    return red, green

class NearMean(OwnKind):
    spread: float = 1.0

    def train(self, photos):
        colours = [compute_chromaticity(example.image)[example.skin] for example in photos]
        return {"mean": np.concatenate(colours).mean(axis=0)}

    def score(self, arrays, image):
        return 0.4 * np.exp(-np.linalg.norm(compute_chromaticity(image) - arrays["mean"], axis=2) / self.spread)

class Compiled(NearMean):
    colour_only = True

def compute_chromaticity(image):
    return image / (image.sum(axis=2, keepdims=True, dtype=np.float32) + 1)
"""


def unload_custom_module():
    sys.modules.pop("custom_models", None)


@pytest.fixture
def module_path(config, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (path := config.parent / "custom_models.py").write_text(MODULE_SOURCE)
    yield path
    unload_custom_module()


def test_custom_space_fitting_and_staleness(config, module_path):
    write_config(config.parent, "{mine: {kind: bayes, space: 'custom_models:compute_warmth', bins: 16, sigma: 0}}")
    for stage in ("split", "train", "tune"):
        run_cli(stage, config)
    unload_custom_module()
    image, skin = make_scene(100)
    assert (load_model(config.parent / "run").segment(image).mask == skin).mean() > 0.85
    assert "custom_models" not in sys.modules
    module_path.write_text(MODULE_SOURCE.replace("red - green", "green - blue"))
    assert "code of a colour space or kind changed; run: skinseg train" in get_cli_error("evaluate", config)


def test_built_in_space_change_invalidates_training(config, monkeypatch):
    from skinseg.core.colour_spaces import COLOUR_SPACES, compute_rg

    for stage in ("split", "train"):
        run_cli(stage, config)
    monkeypatch.setitem(COLOUR_SPACES, "cbcr", COLOUR_SPACES["cbcr"]._replace(features=compute_rg))
    assert "run: skinseg train" in get_cli_error("tune", config)


def test_custom_model_tuning_and_loading_without_import(config, module_path, monkeypatch):
    uncompiled, compiled = (f"{{kind: 'custom_models:{name}', spread: 0.1}}" for name in ("NearMean", "Compiled"))
    result = run(write_config(config.parent, f"{{plain: {uncompiled}, table: {compiled}}}"))
    # NearMean's scores are below 0.5, so only a tuned threshold finds any skin.
    assert result["plain"].pooled.f1 > 0.6 and result["plain"].per_image == result["table"].per_image
    unload_custom_module()
    monkeypatch.syspath_prepend(config.parent)
    compiled = load_model(f"{config.parent}/run/tuned.npz:table")
    with pytest.raises(SkinsegError, match=r"never imports.*kinds=\[NearMean\]"):
        load_model(f"{config.parent}/run/tuned.npz:plain")
    assert "custom_models" not in sys.modules
    uncompiled = load_model(
        f"{config.parent}/run/tuned.npz:plain", kinds=[importlib.import_module("custom_models").NearMean]
    )
    assert np.array_equal(uncompiled.segment(make_scene(100)[0]).mask, compiled.segment(make_scene(100)[0]).mask)
    unload_custom_module()
    module_path.write_text(MODULE_SOURCE.replace("0.4", "0.35"))
    assert "run: skinseg train" in get_cli_error("evaluate", config)


@pytest.mark.compatibility
@pytest.mark.parametrize(
    ("model_config", "message"),
    [
        (
            "kind: bayes, space: 'custom_models:compute_unscaled'",
            "models.a.space: custom_models:compute_unscaled must give values on 0",
        ),
        ("kind: bayes, space: 'custom_models:compute_wamth'", "cannot import"),
        ("kind: 'custom_models:compute_warmth'", "subclass of skinseg.OwnKind"),
        ("kind: 'custom_models:NearMean', spred: 1", "did you mean 'spread'"),
    ],
)
def test_invalid_custom_config_prints_single_error(config, module_path, model_config, message):
    assert message in get_cli_error("run", write_config(config.parent, f"{{a: {{{model_config}}}}}"))
