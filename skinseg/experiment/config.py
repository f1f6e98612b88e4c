"""The schema of an experiment's config, and its validation."""

import os
import re
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Annotated, Any, Final, Literal, TypeVar

from pydantic import BeforeValidator, Field, PlainValidator, SerializeAsAny, ValidationError, model_validator

from skinseg.core.metrics import Objective
from skinseg.core.options import MAX_MEGAPIXELS, OPTION_RANGES
from skinseg.datasets.dataset import Dataset
from skinseg.datasets.label_source import LabelOptions, MaskOrientation
from skinseg.datasets.label_spec import parse_ignore_spec, parse_label_spec
from skinseg.exceptions import SkinsegError, suggest_name
from skinseg.models.base import is_custom_name
from skinseg.models.custom import import_model_type
from skinseg.models.fitting import ModelSettings, StrictModel
from skinseg.models.registry import MODEL_TYPES, ModelType

SUBSETS = ("train", "validation", "test")
ALL_IMAGES: Final = "100%"


def _normalise_label_spec(value: Any) -> str:
    if value is None:
        raise ValueError("the value is empty; put a colour in quotes, as in '#00ff00', because # starts a comment")
    return str(parse_label_spec(value))


def _normalise_ignore_spec(value: Any) -> str | None:
    spec = parse_ignore_spec("none" if value == "none" else _normalise_label_spec(value))
    return str(spec) if spec else None


def _parse_subset_size(value: Any) -> float | str | Path:
    """Parse `value` as an image count, a fraction below 1, `ALL_IMAGES`, or the path of a list file."""
    text = str(value).strip()
    try:
        number = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        if isinstance(value, str | Path) and re.search(r"[/\\]|\.[^\W\d]", text):
            return Path(value)
        number = -1
    if number == 1 and (text.endswith("%") or "." in text):
        return ALL_IMAGES
    if not (0 <= number < 1 or (number >= 1 and number.is_integer() and not text.endswith("%"))):
        raise ValueError(
            f"expected an integer image count, a fraction such as 0.2 or 20%, or a list file, not {text!r}"
        )
    return number


def _create_keyword_or_path_validator(*keywords: str) -> PlainValidator:
    def parse_value(value: Any) -> str | Path | None:
        if value is None or (keyword := str(value).lower().replace("color", "colour")) == "none":
            return None
        if keyword in keywords:
            return keyword
        if not isinstance(value, str | Path) or "." not in str(value):
            raise ValueError(f"expected {', '.join(keywords)} or a CSV file, not {value!r}")
        return Path(value)

    return PlainValidator(parse_value)


def _format_path_tail(raw_path: Any) -> str:
    return "/".join([part for part in re.split(r"[/\\]", str(raw_path)) if part.strip(".")][-2:]) or "."


def _strip_directory(value: Any) -> Any:
    return value.name if isinstance(value, Path) else value


LabelSpecText = Annotated[str, BeforeValidator(_normalise_label_spec)]
SubsetSize = Annotated[float | Literal["100%"] | Path, PlainValidator(_parse_subset_size)]


class DataConfig(StrictModel):
    """The `data` section: the location of the images and masks, and the encoding of the labels."""

    images: Path
    masks: Path
    skin: LabelSpecText = "auto"
    ignore: Annotated[str | None, BeforeValidator(_normalise_ignore_spec)] = None
    image_pattern: str | None = None
    mask_pattern: str | None = None
    mask_orientation: MaskOrientation = "auto"
    max_megapixels: Annotated[float, Field(gt=0)] = MAX_MEGAPIXELS
    name: str | None = None
    source: str | None = None
    # The last two components of the unresolved `images` path. Reports show these instead of the full path.
    images_label: Annotated[str, Field(validation_alias="images"), BeforeValidator(_format_path_tail)] = ""

    def create_dataset(self) -> Dataset:
        """Return the configured Dataset. Raises SkinsegError if `images` or `masks` does not exist."""
        for key, path, exists in (("images", self.images, Path.is_dir), ("masks", self.masks, Path.exists)):
            if not exists(path):
                raise SkinsegError(f"data.{key}: no directory {path}; {self.source or 'correct the path'}")
        label_options = LabelOptions(
            parse_label_spec(self.skin), parse_ignore_spec(self.ignore), self.mask_orientation, self.max_megapixels
        )
        return Dataset(self.images, self.masks, label_options, self.image_pattern, self.mask_pattern)

    def to_json_dict(self) -> dict[str, Any]:
        """Return the settings that affect pairing and labels, for stage records and digests."""
        keys = {"skin", "ignore", "image_pattern", "mask_pattern"}
        # The default `mask_orientation` is omitted: version 0.1 lacked the key, and its runs must stay up to date.
        return self.model_dump(include=keys if self.mask_orientation == "auto" else keys | {"mask_orientation"})


class SplitConfig(StrictModel):
    """The `split` section: the size of each subset, and which images must be in the same subset."""

    seed: int = 0
    train: SubsetSize = 0.6
    validation: SubsetSize = 0.2
    test: SubsetSize = 0.2
    keep_together: Annotated[str | Path | None, _create_keyword_or_path_validator("folder")] = None
    group_similar: bool = True

    @model_validator(mode="before")
    @classmethod
    def _default_other_subsets_to_zero(cls, values: Any) -> Any:
        if isinstance(values, dict) and any(str(values.get(name)).strip() in (ALL_IMAGES, "1.0") for name in SUBSETS):
            return dict.fromkeys(SUBSETS, 0) | values
        return values

    @property
    def list_files(self) -> dict[str, Path]:
        """The path of the list file of each subset that has one."""
        return {name: size for name in SUBSETS if isinstance(size := getattr(self, name), Path)}

    def to_json_dict(self) -> dict[str, Any]:
        """Return the settings for stage records and digests, with paths reduced to file names."""
        # The default of `group_similar` is omitted, so that the splits of earlier versions stay up to date.
        return {key: _strip_directory(value) for key, value in self if value is not None and value is not True}


class StoredModelConfig(StrictModel):
    """A `kind: stored` entry: an existing model that is evaluated without training or tuning."""

    kind: Literal["stored"]
    model: str
    threshold: Annotated[float, Field(ge=OPTION_RANGES["threshold"][0], le=OPTION_RANGES["threshold"][1])] = 0.5
    detail: Annotated[float, Field(ge=OPTION_RANGES["detail"][0], le=OPTION_RANGES["detail"][1])] = 1.0
    about: str | None = None

    def to_json_dict(self) -> dict[str, Any]:
        """Return the settings for stage records, with `model` reduced to its file name."""
        return self.model_dump() | {"model": os.path.basename(self.model)}


class MasksConfig(StrictModel):
    """A `kind: masks` entry: a directory of masks that another tool predicted for the test images."""

    kind: Literal["masks"]
    folder: Path
    skin: LabelSpecText = "auto"
    mask_pattern: str | None = None
    mask_orientation: MaskOrientation = "auto"
    about: str | None = None

    def to_json_dict(self) -> dict[str, Any]:
        """Return the settings for stage records, with `folder` reduced to its last component."""
        return self.model_dump() | {"folder": self.folder.name}


EXTERNAL_MODEL_TYPES: dict[str, type[StoredModelConfig | MasksConfig]] = {
    "stored": StoredModelConfig,
    "masks": MasksConfig,
}


class ExperimentConfig(StrictModel):
    """A validated config. The field names are the top-level keys of the YAML file."""

    run_dir: Path
    data: DataConfig
    split: SplitConfig = Field(default_factory=SplitConfig)
    objective: Annotated[Objective, BeforeValidator(lambda value: str(value).lower().replace(" ", ""))] = "fp+fn"
    models: dict[str, SerializeAsAny[ModelSettings] | StoredModelConfig | MasksConfig] = {}
    groups: Annotated[str | Path | None, _create_keyword_or_path_validator("colour", "folder")] = None
    published: dict[str, Annotated[float, Field(ge=0, le=1)]] = {}

    @property
    def trainable_models(self) -> dict[str, ModelSettings]:
        """The settings of the models that this run trains and tunes, by name."""
        return {name: settings for name, settings in self.models.items() if isinstance(settings, ModelSettings)}

    @property
    def source_models(self) -> dict[str, str]:
        """The path or bundled name of the stored model that each entry evaluates or is initialised from."""
        stored_models = {
            name: entry.model for name, entry in self.models.items() if isinstance(entry, StoredModelConfig)
        }
        return stored_models | {
            name: initial_model
            for name, entry in self.trainable_models.items()
            if (initial_model := entry.get_initial_model())
        }

    def to_json_dict(self) -> dict[str, Any]:
        """Return the config as JSON-serialisable data, without machine-specific paths."""
        return {
            "data": self.data.to_json_dict(),
            "split": self.split.to_json_dict(),
            "objective": self.objective,
            "models": {name: settings.to_json_dict() for name, settings in self.models.items()},
            **({"groups": _strip_directory(self.groups)} if self.groups else {}),
            **({"published": self.published} if self.published else {}),
        }

    def get_tuning_order(self) -> list[str]:
        """Return the trainable models' names, each vote after its members. Raises CycleError on a cycle."""
        dependencies = {name: settings.get_member_names() for name, settings in self.trainable_models.items()}
        return list(TopologicalSorter(dependencies).static_order())


Section = TypeVar("Section", bound=StrictModel)


def resolve_model_type(name: str) -> ModelType:
    """Return the built-in model type `name`, or import it if `name` has the form `module:object`."""
    return import_model_type(name) if is_custom_name(name) else MODEL_TYPES[name]


def validate_config(values: dict[str, Any]) -> ExperimentConfig:
    """Return the config for the merged YAML `values`. Raises SkinsegError, which names the invalid key."""
    models = values.get("models") or {}
    if not isinstance(models, dict):
        raise SkinsegError("models: expected a mapping from model names to their settings")
    # A null entry removes a model that was inherited through `extends`.
    models = {name: _validate_model_settings(str(name), entry) for name, entry in models.items() if entry is not None}
    config = _validate_section(ExperimentConfig, values | {"models": models}, "")
    colour_models = [
        name for name, settings in config.trainable_models.items() if resolve_model_type(settings.kind).colour_only
    ]
    for name, settings in config.trainable_models.items():
        for member in settings.get_member_names():
            if member not in colour_models:
                hint = suggest_name(member, colour_models)
                raise SkinsegError(f"models.{name}.members: '{member}' is not a colour model of this config; {hint}")
    try:
        config.get_tuning_order()
    except CycleError as error:
        raise SkinsegError(f"models.{error.args[1][0]}.members: a vote cannot be its own member") from error
    return config


def _validate_model_settings(name: str, values: Any) -> StrictModel:
    if not re.fullmatch(r"\w[\w+-]{0,63}", name):
        raise SkinsegError(f"models.{name}: a model name must have 1 to 64 letters, digits, '_', '+' or '-'")
    model_type = values.get("kind") if isinstance(values, dict) else None
    known_types = [*MODEL_TYPES, *EXTERNAL_MODEL_TYPES]
    if not isinstance(model_type, str):
        raise SkinsegError(f"models.{name}.kind: missing; choose from {', '.join(known_types)}")
    if model_type not in known_types and not is_custom_name(model_type):
        raise SkinsegError(f"models.{name}.kind: no kind '{model_type}'; {suggest_name(model_type, known_types)}")
    try:
        schema = EXTERNAL_MODEL_TYPES.get(model_type) or resolve_model_type(model_type).load_estimator().Settings
    except ValueError as error:
        raise SkinsegError(f"models.{name}.kind: {error}") from error
    return _validate_section(schema, values, f"models.{name}.")


def _validate_section(schema: type[Section], values: dict[str, Any], prefix: str) -> Section:
    """Validate `values` against `schema`. An error names the invalid key, preceded by `prefix`."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        # A misspelt key also causes a "missing" error for the correct key, so unknown keys are reported first.
        detail = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
    *parents, key = [part for part in detail["loc"] if isinstance(part, str)] or [""]
    if detail["type"] == "extra_forbidden":
        parent_schema: Any = schema
        for parent in parents:
            parent_schema = parent_schema.model_fields[parent].annotation
        valid_keys = [name for name, field in parent_schema.model_fields.items() if not field.validation_alias]
        cause = f"unknown key; {suggest_name(key, [*valid_keys, *['extends'] * (parent_schema is ExperimentConfig)])}"
    elif detail["type"] == "missing":
        cause = "missing; add it to the config"
    elif detail["type"] == "value_error":
        cause = str(detail["ctx"]["error"])
    else:
        expected = "expected keys under it" if detail["type"] == "model_type" else detail["msg"]
        cause = f"{expected}, not {'nothing' if detail['input'] is None else repr(detail['input'])[:60]}"
    raise SkinsegError(f"{(prefix + '.'.join([*parents, key])).rstrip('.')}: {cause}")
