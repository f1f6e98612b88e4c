"""Resolving a model reference to a file and a model name in it. This module imports no image library."""

import os

from skinseg._typing import StrPath
from skinseg.exceptions import SkinsegError, suggest_name
from skinseg.io.artifacts import Artifact

# The first is the default.
BUNDLED_MODELS = ("network", "network-large", "bayes", "paper")
BUNDLED_DIRECTORY = os.path.join(os.path.dirname(os.path.dirname(__file__)), "bundled")


def find_model(model: StrPath | None) -> tuple[Artifact, str]:
    """Return the artifact and the model name that `model`, an argument of `load_model`, refers to.

    Raises SkinsegError if the file or the name does not exist, or if the file holds no tuned model.
    """
    path, name = split_model_name(os.fspath(model) if model else BUNDLED_MODELS[0])
    if path in BUNDLED_MODELS:
        artifact = Artifact(os.path.join(BUNDLED_DIRECTORY, f"{path}.npz"), "install skinseg again")
    elif os.path.isdir(path) and os.path.isfile(tuned_path := os.path.join(path, "tuned.npz")):
        return find_model(f"{tuned_path}:{name}")
    elif path.lower().endswith(".onnx"):
        raise SkinsegError(
            f"{path}: an ONNX export is for other runtimes; use the .npz file or bundled name of its source"
        )
    elif not os.path.exists(path) and not path.lower().endswith(".npz"):
        raise SkinsegError(
            f"no model '{path}'; give a tuned.npz file or a bundled name: {suggest_name(path, BUNDLED_MODELS)}"
        )
    else:
        artifact = Artifact(path, "copy it again, or rerun skinseg tune")
    with artifact.convert_parse_errors():
        if artifact.meta["stage"] != "tune":
            raise SkinsegError(f"{path}: not a tuned model; use the tuned.npz that skinseg tune writes")
        entries = artifact.meta["models"]
        if not entries:
            raise SkinsegError(f"{path}: contains no model, because its run trained none")
        name = name or min(entries, key=lambda name: entries[name]["validation_loss"])
        if name not in entries:
            raise SkinsegError(f"{path}: no model '{name}' in it; {suggest_name(name, entries)}")
    return artifact, name


def split_model_name(reference: str) -> tuple[str, str]:
    """Split the `reference` `FILE.npz:NAME` into (path, name). The name is empty if there is none.

    Any other colon, such as that of a drive letter, is part of the path.
    """
    path, _, name = reference.rpartition(":")
    return (path, name) if path.lower().endswith(".npz") and not os.path.isfile(reference) else (reference, "")
