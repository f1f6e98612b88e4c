"""The entries that a run evaluates: trained models, their initial models, stored models and external masks."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from skinseg.core.options import Options
from skinseg.datasets.dataset import Dataset
from skinseg.datasets.label_spec import parse_label_spec
from skinseg.evaluation.scoring import MaskPredictor, ModelPredictor, Predictor
from skinseg.exceptions import SkinsegError, prefix_errors
from skinseg.experiment.config import ExperimentConfig, MasksConfig, StoredModelConfig
from skinseg.experiment.run_directory import RunDirectory
from skinseg.io.artifacts import Artifact, compute_json_digest
from skinseg.models.custom import OwnKind
from skinseg.models.fitting import ModelSettings
from skinseg.models.loading import read_model
from skinseg.models.model import Model
from skinseg.models.model_files import find_model


class ModelEntry(NamedTuple):
    """One row of the score tables. `key` is JSON data that changes whenever the predicted masks might.

    `description` states the origin of the model. It is stored in `evaluation.json` and enters its input digest.
    """

    predictor: Predictor
    description: str
    key: Any


class ModelRegistry:
    """Loads the entries of `config.models` by name. `NAME.start` is the initial model of the entry `NAME`."""

    def __init__(self, config: ExperimentConfig, files: RunDirectory) -> None:
        self._config, self._files = config, files
        self._custom_types = [
            type(settings) for settings in config.trainable_models.values() if isinstance(settings, OwnKind)
        ]
        self._external_entries: dict[str, ModelEntry] = {}

    @cached_property
    def initial_models(self) -> dict[str, Model]:
        """The model that each fine-tuned entry is initialised from, by entry name."""
        return {
            name: read_model(*find_model(source), self._custom_types)
            for name, source in self._config.source_models.items()
            if name in self._config.trainable_models
        }

    def find_source_model(self, name: str) -> tuple[Artifact, str] | None:
        """Return the artifact and model name that entry `name` evaluates or is initialised from, or None."""
        model = self._config.source_models.get(name.removesuffix(".start"))
        return find_model(model) if model else None

    def compute_training_key(self, name: str) -> str:
        """Return a digest of the settings and initial weights that the training of model `name` depends on."""
        initial_model = self.initial_models.get(name)
        return compute_json_digest(
            [self._config.trainable_models[name].get_training_values(), initial_model and initial_model.data.digest]
        )

    def load_tuned_model(self, name: str) -> Model:
        """Return the model `name` from this run's `tuned.npz`. Raises SkinsegError if it cannot be read."""
        return read_model(self._files.open_artifact("tune"), name, self._custom_types)

    def list_names(self) -> list[str]:
        """Return the entry names in config order, with each initial model before the first entry that uses it."""
        names, initial_digests = [], set()
        for name in self._config.models:
            if (initial_model := self.initial_models.get(name)) and initial_model.data.digest not in initial_digests:
                initial_digests.add(initial_model.data.digest)
                names.append(f"{name}.start")
            names.append(name)
        return names

    def compute_external_keys(self, test_images: Sequence[str]) -> dict[str, Any]:
        """Return the description and cache key, for `test_images`, of each entry that this run does not train."""
        entries = {
            name: self.get_entry(name, test_images)
            for name in self.list_names()
            if name not in self._config.trainable_models
        }
        return {name: [entry.description, entry.key] for name, entry in entries.items()}

    def get_entry(self, name: str, test_images: Sequence[str]) -> ModelEntry:
        """Return the entry `name`. Raises SkinsegError if its model, or a mask for one of `test_images`, is missing."""
        settings = self._config.models.get(name)
        if isinstance(settings, ModelSettings):
            model = self.load_tuned_model(name)
            description = f"{'fine-tuned' if name in self.initial_models else 'trained'} on this run's training photos"
            return ModelEntry(ModelPredictor(model), description, [model.data.digest, settings.compute_code_digest()])
        if name not in self._external_entries:
            with prefix_errors(f"models.{name}"):
                if isinstance(settings, MasksConfig):
                    self._external_entries[name] = self._load_masks_entry(name, settings, test_images)
                else:
                    self._external_entries[name] = self._load_stored_entry(
                        settings or self._create_initial_model_config(name)
                    )
        return self._external_entries[name]

    def open_mask_dataset(self, name: str, settings: MasksConfig) -> Dataset:
        """Return the run's dataset with the masks of the entry `name` in place of the ground truth.

        Raises SkinsegError if `settings.folder` does not exist.
        """
        if not settings.folder.exists():
            raise SkinsegError(f"no directory {settings.folder}; correct the path")
        dataset, section = self._config.data.create_dataset(), f"models.{name}"
        skin = parse_label_spec(settings.skin, f"{section}.skin")
        label_options = dataset.label_options._replace(
            skin=skin, ignore=None, orientation=settings.mask_orientation, section=section
        )
        return replace(dataset, masks=settings.folder, label_options=label_options, mask_pattern=settings.mask_pattern)

    def _create_initial_model_config(self, entry_name: str) -> StoredModelConfig:
        name = entry_name.removesuffix(".start")
        description = f"the model that {name} starts from, unchanged"
        return StoredModelConfig(kind="stored", model=self._config.source_models[name], about=description)

    def _load_stored_entry(self, settings: StoredModelConfig) -> ModelEntry:
        artifact, name = find_model(settings.model)
        model, credit = read_model(artifact, name, self._custom_types), artifact.meta["models"][name].get("credit")
        description = f"the stored model {os.path.basename(settings.model)}"
        if credit:
            description += f", trained on {credit}"
        predictor = ModelPredictor(model, Options(settings.threshold, detail=settings.detail))
        key = [model.data.digest, settings.threshold, settings.detail]
        return ModelEntry(predictor, settings.about or description, key)

    def _load_masks_entry(self, name: str, settings: MasksConfig, test_images: Sequence[str]) -> ModelEntry:
        predictor = MaskPredictor(self.open_mask_dataset(name, settings))
        key = compute_json_digest([settings.skin, settings.mask_orientation, predictor.compute_digests(test_images)])
        return ModelEntry(predictor, settings.about or f"the masks in {settings.folder.name}", key)
