"""The inputs and results of the `train` and `tune` stages of a model type, and the threshold search."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict

from skinseg._typing import Array
from skinseg.core.image import normalise_image
from skinseg.core.labels import ColourCounts, Labels, count_image_colours, merge_colour_counts
from skinseg.core.metrics import Objective, compute_counts_by_threshold, compute_loss, compute_score_histograms
from skinseg.exceptions import SkinsegError
from skinseg.models.base import ModelData, Scorer
from skinseg.parallel import map_in_threads
from skinseg.reporter import Reporter

Result = TypeVar("Result")
SettingsType = TypeVar("SettingsType", bound="ModelSettings")
# Entry i is the logit that lies between the uint8 scores i and i + 1.
_THRESHOLD_LOGITS = np.log((np.arange(255) + 0.5) / (254.5 - np.arange(255)))


class StrictModel(BaseModel):
    """An immutable pydantic model that rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


def coerce_to_list(value: Any) -> Any:
    """Return `value` as a list if it is a number or a string such as `16, 32`, and otherwise unchanged."""
    if isinstance(value, str):
        return value.replace(",", " ").split()
    return [value] if isinstance(value, int | float) else value


class ModelSettings(StrictModel):
    """The config keys under `models.NAME`."""

    kind: str
    # The keys that affect only tuning, so that changing them does not require training again.
    tuning_keys: ClassVar[set[str]] = set()
    # The key whose value `get_initial_model` returns, if the model type has one.
    start_key: ClassVar[str] = "init"

    def get_member_names(self) -> list[str]:
        """Return the names of the colour models in the same config that must be tuned before this one."""
        return []

    def get_initial_model(self) -> str | None:
        """Return the `load_model` argument for the model that training starts from, or None."""
        return None

    def compute_code_digest(self) -> str:
        """Return a digest of the user-editable code that the model depends on, so that an edit makes its run stale."""
        return ""

    def get_training_values(self) -> dict[str, Any]:
        """Return the settings that training depends on, except the initial model, which is identified by its digest."""
        return self.model_dump(mode="json", exclude=self.tuning_keys | {self.start_key})

    def to_json_dict(self) -> dict[str, Any]:
        """Return the settings as JSON values, with the directory removed from the initial model's path."""
        initial_model = self.get_initial_model()
        return self.model_dump(mode="json") | (
            {self.start_key: os.path.basename(initial_model)} if initial_model else {}
        )


@dataclass
class Subset:
    """Labelled images that are read on demand. `read_sample(index)` returns the image `names[index]` and its labels.

    `label` names the subset in messages.
    """

    label: str
    names: Sequence[str]
    read_sample: Callable[[int], tuple[Array, Labels]]
    reporter: Reporter

    def map(
        self, function: Callable[[Array, Labels], Result], *, max_count: int | None = None, with_alpha: bool = False
    ) -> Iterator[Result]:
        """Yield `function(image, labels)` for each image in order, computed in parallel threads.

        `max_count` selects that many evenly spaced images. An image has three channels, unless it has transparent
        pixels and `with_alpha` is set.
        """

        def process_image(index: int) -> Result:
            image, labels = self.read_sample(index)
            return function(image if with_alpha else normalise_image(image).colours, labels)

        image_count = min(len(self.names), max_count or len(self.names))
        indices = [step * len(self.names) // image_count for step in range(image_count)]
        results = map_in_threads(process_image, indices)
        return iter(self.reporter.track_progress(results, image_count, f"{self.label} images"))

    @cached_property
    def colour_counts(self) -> ColourCounts:
        """The skin and non-skin pixel counts of each distinct colour."""
        colour_counts = merge_colour_counts(self.map(count_image_colours))
        self.require_both_classes(colour_counts.skin, colour_counts.non_skin)
        return colour_counts

    def require_both_classes(self, skin: Array, non_skin: Array) -> None:
        """Raise SkinsegError if either of the counts `skin` and `non_skin` is all zeros."""
        if not (skin.any() and non_skin.any()):
            missing_class = "non-skin" if skin.any() else "skin"
            raise SkinsegError(f"the {self.label} photos have no {missing_class} pixels; check data.skin and the split")


class Checkpoint(Protocol):
    """Storage for the state of a training run. `load_arrays` returns {} unless a run with the same inputs was saved."""

    def load_arrays(self) -> dict[str, Array]:
        """Return the saved arrays, if any."""

    def save_arrays(self, arrays: Mapping[str, Array]) -> None:
        """Store `arrays` as the checkpoint."""


class TrainingContext(NamedTuple):
    subset: Subset
    checkpoint: Checkpoint
    initial_model: ModelData | None


class TuningContext(NamedTuple):
    subset: Subset
    objective: Objective
    members: Sequence[ModelData]


class TuningResult(NamedTuple):
    """A tuned model's stored `values` and `arrays`, its `loss` on the validation images, and user-facing `warnings`."""

    values: dict[str, Any]
    arrays: dict[str, Array]
    loss: float
    warnings: Sequence[str] = ()


class Estimator(Protocol[SettingsType]):
    """The training and tuning functions of a model type. A module can implement this protocol."""

    @property
    def Settings(self) -> type[SettingsType]:
        """The settings class of the model type."""

    def train_model(self, settings: SettingsType, training: TrainingContext, /) -> dict[str, Array]:
        """Return the arrays that are learnt from `training.subset` under `settings`."""

    def tune_model(
        self, settings: SettingsType, trained_arrays: dict[str, Array], tuning: TuningContext, /
    ) -> TuningResult:
        """Tune `trained_arrays` on `tuning.subset`. The returned model classifies uint8 scores over 127 as skin."""


def find_score_threshold(scorer: Scorer, tuning: TuningContext, max_offset: float | None = None) -> tuple[int, float]:
    """Return the uint8 threshold of `scorer` with the lowest loss on `tuning.subset`, and that loss.

    Scores above the threshold are skin. For `max_offset` and the errors, see `find_logit_threshold`.
    """
    histograms = sum(
        tuning.subset.map(lambda image, labels: compute_score_histograms(scorer(image, False, 1.0).skin, labels)),
        np.zeros(()),
    )
    confusion_counts = compute_counts_by_threshold(*histograms)[:255]
    if max_offset is not None and not histograms.any(axis=1).all():
        # With one class, the threshold is undetermined. Keep the default, and return its error rate as the loss.
        return 127, float(confusion_counts[127, 1:3].sum() / max(histograms.sum(), 1))
    tuning.subset.require_both_classes(*histograms)
    losses = np.where(
        np.abs(_THRESHOLD_LOGITS) <= (math.inf if max_offset is None else max_offset),
        compute_loss(confusion_counts, tuning.objective),
        math.inf,
    )
    best_thresholds = np.flatnonzero(losses == losses.min())
    threshold_u8 = int(best_thresholds[len(best_thresholds) // 2])
    return threshold_u8, float(losses[threshold_u8])


def find_logit_threshold(
    scorer: Scorer, tuning: TuningContext, *, max_offset: float | None = None
) -> tuple[float, float]:
    """Return the best logit threshold and its loss, for a `scorer` whose scores are a sigmoid of logits.

    `max_offset` limits the threshold's absolute value. If `tuning.subset` has only one class, the threshold is 0 with
    `max_offset`, and SkinsegError is raised without it.
    """
    threshold_u8, loss = find_score_threshold(scorer, tuning, max_offset)
    return float(_THRESHOLD_LOGITS[threshold_u8]), loss
