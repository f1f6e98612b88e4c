from pathlib import Path

import pytest

from skinseg import SkinsegError
from skinseg.experiment.config_loader import load_config
from tests.conftest import CONFIGS
from tests.helpers.common import save_file

BASE_CONFIG = "data:\n  images: photos\n  masks: labels\n"
NESTED_ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(8))


def load_config_text(directory, text, *overrides):
    return load_config(save_file(directory / "c.yaml", text if isinstance(text, bytes) else text.encode()), overrides)


@pytest.mark.compatibility
@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.name)
def test_shipped_config_is_valid(path):
    assert load_config(path).models


@pytest.mark.compatibility
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_windows_encodings_and_separators(tmp_path, encoding):
    text = BASE_CONFIG.replace("photos", r"my\photés").replace("\n", "\r\n").encode(encoding)
    assert load_config_text(tmp_path, text).data.images == tmp_path / "my/photés"


@pytest.mark.compatibility
def test_field_type_determines_scalar_parsing(tmp_path):
    config = load_config_text(
        tmp_path,
        BASE_CONFIG + "  skin: [10, 13-15]\nrun_dir: 2024\nsplit: {seed: 010, train: 70%}\nmodels:\n"
        "  no: &shared {kind: histogram, space: HS, sigma: 1e-3, wrap_hue: yes}\n  on: {<<: *shared, bins: '16, 32'}\n",
    )
    assert (config.run_dir.name, config.split.seed, config.split.train, config.data.skin) == (
        "2024",
        10,
        0.7,
        "10,13,14,15",
    )
    assert (config.models["no"].sigma, config.models["no"].wrap_hue, config.models["on"].bins) == (
        [0.001],
        True,
        [16, 32],
    )


def test_model_paths_resolve_against_defining_file(tmp_path):
    models = "{a: {kind: stored, model: x.npz}, b: {kind: network, init: y.npz:m}, c: {kind: stored, model: bayes}}"
    save_file(tmp_path / "base/b.yaml", f"{BASE_CONFIG}groups: g.csv\nmodels: {models}".encode())
    config = load_config_text(tmp_path, "extends: base/b.yaml\nmodels: {a: {model: z.npz}}\nsplit: {test: t.txt}")
    assert config.source_models == {"a": str(tmp_path / "z.npz"), "b": str(tmp_path / "base/y.npz:m"), "c": "bayes"}
    assert (config.groups, config.split.test) == (tmp_path / "base/g.csv", tmp_path / "t.txt")


def test_overriding_images_resets_dataset_name(tmp_path):
    base = f"extends: '{CONFIGS / 'ecu.yaml'}'\n"
    assert (load_config_text(tmp_path, base).data.name, load_config_text(tmp_path, base + BASE_CONFIG).data.name) == (
        "ECU",
        None,
    )


def test_paths_resolve_against_defining_layer(tmp_path):
    save_file(tmp_path / "base/b.yaml", (BASE_CONFIG + "models: {a: {kind: bayes}, b: {kind: bayes}}").encode())
    config = load_config_text(
        tmp_path, "extends: base/b.yaml\ndata: {masks: m}\nmodels: {a: null}", "run_dir=out", "data.skin=#00ff00"
    )
    assert (config.data.images, config.data.masks, config.run_dir) == (
        tmp_path / "base/photos",
        tmp_path / "m",
        Path("out"),
    )
    assert (list(config.models), config.data.skin) == (["b"], "#00ff00")


@pytest.mark.compatibility
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE_CONFIG.replace("images", "imags"), r"data\.imags: unknown key; did you mean 'images'"),
        (BASE_CONFIG + "extend: a.yaml", "did you mean 'extends'"),
        (BASE_CONFIG + "models: {a: {kind: bayes, sigmas: 1}}", r"models\.a\.sigmas.*'sigma'"),
        (BASE_CONFIG + "models: {a: {kind: bays}}", r"models\.a\.kind.*'bayes'"),
        (BASE_CONFIG + "models: {a: {kind: bayes, space: hsv}}", r"models\.a\.space.*'hs'"),
        (BASE_CONFIG + "models: {a: {kind: bayes, bins: [8, many]}}", r"models\.a\.bins.*integer.*'many'"),
        (BASE_CONFIG + "models: {a: {kind: bayes, bins: 4096}}", "fewer bins"),
        (BASE_CONFIG + "models: {a: {kind: bayes, wrap_hue: true}}", "hue axis"),
        (BASE_CONFIG + "models: {rg: {kind: bayes}, v: {kind: vote, members: [rgg]}}", r"models\.v\.members.*'rg'"),
        (BASE_CONFIG + "models: {v: {kind: vote, members: [v]}}", "cannot be its own member"),
        (BASE_CONFIG + "models: {../x: {kind: bayes}}", "letters"),
        (BASE_CONFIG + "  masks: again", r"line 4: data\.masks is repeated"),
        (BASE_CONFIG + "  skin: #00ff00", r"data\.skin.*quotes"),
        (BASE_CONFIG + "split: 70:15:15", "split: expected keys"),
        (BASE_CONFIG + "split: {train: 1.5}", r"split\.train.*integer"),
        (BASE_CONFIG + "split: {train: 200%}", r"split\.train.*fraction"),
        (BASE_CONFIG + "split: {keep_together: yes}", "folder or a CSV"),
        (BASE_CONFIG + "models: {a: {kind: stored}}", r"models\.a\.model: missing"),
        (BASE_CONFIG + 'run_dir: "C:\\users\\x"', "single quotes"),
        (BASE_CONFIG + 'run_dir: "runs\\test"', "single quotes"),
        (BASE_CONFIG + 'run_dir: "C:\\xyz"', "single quotes"),
        ("run_dir:\xa0out\n" + BASE_CONFIG, "no-break"),
        (BASE_CONFIG + "split:\n\tseed: 1", "tabs"),
        (BASE_CONFIG + "extends: c.yaml", "form a cycle"),
        (BASE_CONFIG + "split: &a {seed: *a}", "expanded YAML exceeds"),
        (BASE_CONFIG + "split: !!python/name:os.getcwd ''", "constructor"),
        ("", "expected a YAML mapping"),
        (b"\x89PNG\0\0\0\1\2", "UTF-8"),
        (NESTED_ALIASES + "? *a8\n: 1", "a key must be text"),
        (NESTED_ALIASES, "expanded YAML exceeds"),
        (f"a: &a [{'*a, ' * 400}]", "expanded YAML exceeds"),
        (f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 1000}]", "expanded YAML exceeds"),
    ],
    ids=lambda value: repr(value)[-40:],
)
def test_invalid_config_raises_single_line_error(tmp_path, text, message):
    with pytest.raises(SkinsegError, match=message) as error:
        load_config_text(tmp_path, text)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("name", ["paper", "ecu", "ecu-full", "compare"])
def test_paper_config_includes_claim_models(name):
    models = load_config(CONFIGS / f"{name}.yaml").models
    assert models["hs-wrap"].wrap_hue and models["superpixel"].kind == "superpixel" and "no-hsv" in models
