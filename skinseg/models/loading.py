"""Loading and describing the models in `.npz` files."""

import hashlib
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from skinseg._typing import Array, StrPath
from skinseg.core.morphology import CleanupSizes
from skinseg.exceptions import SkinsegError
from skinseg.io.artifacts import Artifact
from skinseg.models.base import ModelData, is_custom_name
from skinseg.models.model import Model
from skinseg.models.model_files import find_model
from skinseg.models.network.graph import get_encoder_path
from skinseg.models.registry import MODEL_TYPES

if TYPE_CHECKING:
    from skinseg.models.custom import OwnKind


def load_model(model: StrPath | None = None, *, kinds: Iterable[type["OwnKind"]] = ()) -> Model:
    """Load a bundled or stored model.

    Parameters
    ----------
    model : str or path, optional
        A bundled name (default: "network"), a run directory, `FILE.npz` or `FILE.npz:NAME`. Without `NAME`, the
        model with the lowest validation loss is loaded.
    kinds : iterable of OwnKind subclasses
        The classes of custom models. Loading never imports code that a file names.

    Returns
    -------
    Model

    Raises
    ------
    SkinsegError
        If the model does not exist, its file is malformed, or its class is missing from `kinds`.

    Examples
    --------
    >>> import skinseg
    >>> skinseg.load_model("bayes")
    <skinseg.Model bayes (bayes)>
    """
    return read_model(*find_model(model), kinds)


def read_model(artifact: Artifact, name: str, kinds: Iterable[type["OwnKind"]] = ()) -> Model:
    """Return the model `name` of `artifact`. For `kinds` and the errors, see `load_model`."""
    with artifact.convert_parse_errors():
        entry = artifact.meta["models"][name]
        if entry["kind"] not in MODEL_TYPES and not is_custom_name(entry["kind"]):
            raise SkinsegError(
                f"{artifact.path}: the kind '{entry['kind']}' is unknown to this version; upgrade skinseg"
            )
        checksums = sorted(item for item in artifact.checksums.items() if item[0].startswith(f"{name}/"))
        digest = hashlib.sha256(repr((entry, checksums)).encode()).hexdigest()
        cleanup = CleanupSizes(**{key: float(size) for key, size in entry["cleanup"].items()})
        model_data = ModelData(name, entry["kind"], entry["values"], artifact.read_arrays(f"{name}/"), cleanup, digest)
        if not is_custom_name(model_data.kind) or model_data.values.get("colour_only"):
            return Model(model_data)
        class_name = model_data.kind.partition(":")[2].rpartition(".")[2]
        model_class = next((candidate for candidate in kinds if candidate.__name__ == class_name), None)
        if model_class is None:
            raise SkinsegError(
                f"{artifact.path}: '{name}' needs the code {model_data.kind}, which opening a file never imports; "
                f"in Python, import it and call skinseg.load_model(FILE, kinds=[{class_name}])"
            )
        from skinseg.models.custom import create_custom_scorer

        return Model(model_data, create_custom_scorer(model_class, model_data))


def prefix_array_names(models: Iterable[tuple[str, dict[str, Array]]]) -> dict[str, Array]:
    """Merge the (name, arrays) pairs of `models` into one dict with the keys `NAME/ARRAY`."""
    return {f"{name}/{key}": array for name, arrays in models for key, array in arrays.items()}


def describe_model(model: StrPath) -> dict[str, Any]:
    """Return the metadata of `model`, with its `name`, its size in `bytes` and the `others` in the same file.

    Raises SkinsegError if the model does not exist or is malformed.
    """
    artifact, name = find_model(model)
    entries = artifact.meta["models"]
    with artifact.convert_parse_errors():
        if not is_custom_name(entries[name]["kind"]):
            read_model(artifact, name)
        values, paths = entries[name]["values"], [artifact.path]
        if values.get("frozen_encoder"):
            paths.append(get_encoder_path(values["encoder"]))
    other_names = [other_name for other_name in entries if other_name != name]
    return {"name": name, **entries[name], "bytes": sum(map(os.path.getsize, paths)), "others": other_names}


def format_settings(values: dict[str, Any]) -> str:
    """Return a model's tuned `values` as one line of comma-separated keys and values."""
    return ", ".join(f"{key} {_format_value(value)}" for key, value in values.items())


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return "+".join(map(str, value))
    return f"{value:.3g}" if isinstance(value, float) else str(value)
