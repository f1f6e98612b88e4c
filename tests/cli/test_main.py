import subprocess
import sys

import pytest

from skinseg.cli.main import main
from tests.helpers.common import run_cli, save_file, write_config


def run_without_module(module, *arguments):
    """Run the command as if `module` were not installed."""
    script = f"import sys; sys.modules[{module!r}] = None; from skinseg.cli.main import run; run()"
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("command", ["", *main.commands])
def test_help_has_example_without_numpy(command):
    process = run_without_module("numpy", *command.split(), "--help")
    assert process.returncode == 0 and f"skinseg {command}" in process.stdout.split("Example")[1]


@pytest.mark.compatibility
def test_models_lists_and_describes():
    assert [line.split()[0] for line in run_cli("models").stdout.splitlines()] == [
        "model",
        "network",
        "network-large",
        "bayes",
        "paper",
    ]
    assert "rg+cbcr+xy+ab, votes 2" in run_cli("models", "paper").stdout


@pytest.mark.parametrize(
    "command_line",
    [
        "segment a.jpg",
        "segment a.jpg -o out --output masc",
        "segment a.jpg -o out --threshold 2",
        "segment a.jpg -o out --threshold nan",
        "segment a.jpg -o out --jobs 0",
        "segment a.jpg -o out --feather 0.01",
        "segment a.jpg -o out --box 1,2,0,4",
        "segment a.jpg -o out --fps 25",
        "segment a.jpg b.jpg -o mask.png",
        "segment a.jpg -o mask.jpg",
        "segment a.jpg -o - --output mask,score",
        "segment a.jpg -o - --stats -",
        "segment - a.jpg -o out",
        "segment -o out",
        "segment a.jpg --faces --output overlay",
        "segment a.jpg --stats -o out",
        "segment a.jpg -o --overwrite",
        "export -o skin.tflite",
        "export -o -",
        "evaluate --masks m --predictions p --json --overwrite",
        "evaluate",
        "evaluate --masks m --images i --predictions p",
        "evaluate --masks m --predictions p --model paper",
        "evaluate c.yaml --masks m",
    ],
)
@pytest.mark.compatibility
def test_usage_error_exits_with_status_2(command_line):
    assert "Error:" in run_cli(*command_line.split(), expected_status=2).stderr


def test_missing_extra_prints_install_command(config):
    directory = config.parent
    cases = {
        "video": ("av", "segment", save_file(directory / "a.mp4", b"0"), "-o", directory / "out"),
        "cluster": ("distributed", "segment", directory / "images", "-o", directory / "out", "--scheduler", "unused"),
        "train": ("torch", "run", write_config(directory, "{mine: {kind: network}}")),
    }
    for extra, arguments in cases.items():
        process = run_without_module(*arguments)
        assert (
            process.returncode == 1
            and process.stderr.count("\n") == 1
            and f'pip install ".[{extra}]"' in process.stderr
        )
