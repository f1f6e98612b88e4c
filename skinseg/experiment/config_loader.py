"""Loading a config from a YAML file, the files that it extends and `--set` overrides.

YAML scalars stay strings, so that the field's type determines how `1e-3`, `no` or `010` is parsed.
"""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import yaml

from skinseg.exceptions import SkinsegError, format_error, prefix_errors
from skinseg.experiment.config import ExperimentConfig, Section, StoredModelConfig, validate_config
from skinseg.io.filesystem import require_file
from skinseg.io.text_files import read_text
from skinseg.models.fitting import ModelSettings, StrictModel
from skinseg.models.model_files import BUNDLED_MODELS

_MAX_BYTES = 1 << 20
_MAX_VALUES = 100_000
_MAX_EXPANDED_CHARACTERS = 4 * _MAX_BYTES

Overrides = Sequence[str] | Mapping[str, Any]


class _StringScalarLoader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first_character: [rule for rule in rules if rule[0].endswith((":null", ":merge"))]
        for first_character, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def _read_yaml(path: Path) -> dict[str, Any]:
    require_file(path)
    if path.stat().st_size > _MAX_BYTES:
        raise SkinsegError(f"{path}: the file exceeds the config size limit of 1 MiB")
    content = _parse_yaml(read_text(path), str(path))
    if not isinstance(content, dict):
        raise SkinsegError(f"{path}: expected a YAML mapping of 'key: value' lines")
    return content


def _parse_yaml(text: str, origin: str) -> Any:
    try:
        _check_nodes(yaml.compose(text, _StringScalarLoader), origin)
        return yaml.load(text, _StringScalarLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise SkinsegError(f"{origin}, line {line}: {error.problem}; {_suggest_syntax_fix(text, error)}") from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise SkinsegError(f"{origin}: not readable as YAML ({format_error(error)})") from error


def _suggest_syntax_fix(text: str, error: yaml.MarkedYAMLError) -> str:
    if isinstance(error, yaml.scanner.ScannerError) and error.problem_mark:
        token = text[(error.context_mark or error.problem_mark).index : error.problem_mark.index + 1]
        if token.startswith('"') and "\\" in token:
            return "put a Windows path in single quotes"
        if token.endswith("\t"):
            return "use spaces, not tabs"
    return "correct the YAML on that line" + (", or replace the file's no-break spaces" if "\xa0" in text else "")


def _check_nodes(root: yaml.Node | None, origin: str) -> None:
    """Raise SkinsegError if `root` has a repeated key, which PyYAML accepts, or aliases that exceed the limits."""
    pending, value_count, character_count = [(root, "")], 1, 0
    while pending:
        node, prefix = pending.pop()
        if isinstance(node, yaml.CollectionNode):
            value_count += len(node.value)
        elif node:
            character_count += len(node.value)
        if value_count > _MAX_VALUES or character_count > _MAX_EXPANDED_CHARACTERS:
            raise SkinsegError(
                f"{origin}: the expanded YAML exceeds {_MAX_VALUES} values or {_MAX_EXPANDED_CHARACTERS} characters"
            )
        if isinstance(node, yaml.SequenceNode):
            pending += [(item, prefix) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            keys = set()
            for key, value in node.value:
                location = f"{origin}, line {key.start_mark.line + 1}"
                if not isinstance(key, yaml.ScalarNode):
                    raise SkinsegError(f"{location}: a key must be text, not a list or a mapping")
                name = f"{prefix}{key.value[:200]}"[-200:]
                if key.value in keys:
                    raise SkinsegError(f"{location}: {name} is repeated; keep one")
                keys.add(key.value)
                pending += [(key, prefix), (value, f"{name}.")]


class _Layer(NamedTuple):
    """The keys of one file or override, and the directory that their paths are relative to."""

    values: dict[str, Any]
    directory: Path = Path()
    file: Path | None = None


def list_config_files(path: Path) -> list[Path]:
    """Return `path` and the configs that it extends. Raises SkinsegError if one cannot be read."""
    return [layer.file for layer in _read_layers(path, ()) if layer.file]


def load_config(path: Path, overrides: Overrides = ()) -> ExperimentConfig:
    """Return the validated config at `path`, with `overrides` applied.

    `overrides` is a mapping or a sequence of `KEY=VALUE`, with dotted keys and paths relative to the working directory.
    Raises SkinsegError, which names the file and key, if the config is invalid.
    """
    layers = [_Layer({"run_dir": f"runs/{path.stem}"}, path.parent), *_read_layers(path, ())]
    for key, value in overrides.items() if isinstance(overrides, Mapping) else map(_parse_override, overrides):
        for part in reversed(key.split(".")):
            value = {part: value}
        layers.append(_Layer(value))
    with prefix_errors(path):
        with _extend_import_path([layer.directory for layer in reversed(layers) if layer.file]):
            config = validate_config(reduce(_merge_mappings, (layer.values for layer in layers), {}))
        return _resolve_paths(config, (), layers)


def _read_layers(path: Path, ancestors: tuple[Path, ...]) -> list[_Layer]:
    """Return the layers of the file at `path`, after those of the files that it extends."""
    if path.resolve() in ancestors:
        raise SkinsegError(f"{path}: the extends keys form a cycle that includes this file")
    layer = _Layer(values := _read_yaml(path), path.parent, path)
    if (base := values.pop("extends", None)) is None:
        return [layer]
    with prefix_errors(f"{path}: extends"):
        if not isinstance(base, str) or not os.path.isfile(base := _resolve_path(base, path.parent)):
            raise SkinsegError(f"no file {base}; expected the path of one config, relative to this file")
    if isinstance(values.get("data"), dict) and "images" in values["data"]:
        values["data"].setdefault("name", None)  # Other images must not inherit the name of the base's dataset.
    return [*_read_layers(Path(base), (*ancestors, path.resolve())), layer]


def _parse_override(text: str) -> tuple[str, Any]:
    key, separator, raw_value = (part.strip() for part in text.partition("="))
    if not key or not separator:
        raise SkinsegError(f"override {text!r}: expected KEY=VALUE, such as split.seed=1")
    # Any other value is literal, so a path or a #colour needs no YAML quoting.
    is_yaml = raw_value in ("", "null") or raw_value[0] + raw_value[-1] in ("[]", "{}", "''", '""')
    return key, _parse_yaml(raw_value, f"override {key}") if is_yaml else raw_value


def _merge_mappings(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in overrides.items():
        if isinstance(value, dict):
            merged[key] = _merge_mappings(base[key] if isinstance(base.get(key), dict) else {}, value)
        else:
            merged[key] = os.fspath(value) if isinstance(value, os.PathLike) else value
    return merged


@contextmanager
def _extend_import_path(directories: Sequence[Path]) -> Iterator[None]:
    """Prepend `directories` to `sys.path`, so that a `module:object` next to a config can be imported."""
    entries = [os.path.abspath(directory) for directory in directories]
    sys.path[:0] = entries
    try:
        yield
    finally:
        for entry in entries:
            sys.path.remove(entry)


def _resolve_paths(section: Section, prefix: tuple[str, ...], layers: Sequence[_Layer]) -> Section:
    """Return `section`, which is at the key `prefix`, with its paths relative to the working directory."""
    resolved: dict[str, Any] = {}
    for name, value in section:
        key = (*prefix, name)
        if isinstance(section, ModelSettings):
            is_path = name == section.start_key and section.get_initial_model() not in (None, *BUNDLED_MODELS)
        else:
            is_path = isinstance(value, Path) or (
                isinstance(section, StoredModelConfig) and name == "model" and value not in BUNDLED_MODELS
            )
        if is_path:
            directory = next(layer.directory for layer in reversed(layers) if _has_key(layer.values, key))
            with prefix_errors(".".join(key)):
                resolved[name] = type(value)(_resolve_path(os.fspath(value), directory))
        elif key == ("models",):
            resolved[name] = {
                model_name: _resolve_paths(settings, (*key, model_name), layers)
                for model_name, settings in value.items()
            }
        elif not prefix and isinstance(value, StrictModel):
            resolved[name] = _resolve_paths(value, key, layers)
    return section.model_copy(update=resolved)


def _has_key(values: Any, key: tuple[str, ...]) -> bool:
    return not key or (isinstance(values, dict) and key[0] in values and _has_key(values[key[0]], key[1:]))


def _resolve_path(text: str, directory: Path) -> str:
    # Control characters result from backslash escapes in a double-quoted YAML string.
    if any(character < " " or character in "\x85\xa0\u2028\u2029" for character in text):
        raise SkinsegError(f"{text!r} contains a control character; put a Windows path in single quotes")
    joined = directory / os.path.expanduser(text.replace("\\", "/"))
    # After a symbolic link, `..` cannot be removed textually.
    normalised = os.path.normpath(joined)
    return normalised if os.path.realpath(normalised) == os.path.realpath(joined) else str(joined)
