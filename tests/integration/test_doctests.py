"""Runs the examples in the package's docstrings, from the checkout or from an installed wheel."""

import doctest
import importlib
from pathlib import Path

import pytest

import skinseg
from tests.helpers.common import import_or_skip

PACKAGE = Path(skinseg.__file__).parent
MODULES = [
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(PACKAGE.rglob("*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]
EXTRAS = ("av", "pillow_heif", "distributed", "torch", "torchvision", "timm", "onnxscript")


def skip_if_extra_missing(error):
    while error is not None:
        if isinstance(error, ModuleNotFoundError) and error.name in EXTRAS:
            import_or_skip(error.name)
        error = error.__cause__


@pytest.mark.parametrize("name", MODULES)
def test_examples_run_and_leave_no_files(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    try:
        module = importlib.import_module(name)
    except (ModuleNotFoundError, skinseg.SkinsegError) as error:
        skip_if_extra_missing(error)
        raise
    try:
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        assert doctest.testmod(module, verbose=False, optionflags=flags, raise_on_error=True).attempted
    except doctest.UnexpectedException as failure:
        skip_if_extra_missing(failure.exc_info[1])
        raise failure.exc_info[1] from None
    except doctest.DocTestFailure as failure:
        pytest.fail(f"{failure.example.source}expected:\n{failure.example.want}got:\n{failure.got}", pytrace=False)
    assert not list(tmp_path.iterdir())
