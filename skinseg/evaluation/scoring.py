"""Predictors (models, or mask files from another tool), and the pass over labelled images that scores them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from skinseg._typing import Array
from skinseg.core.labels import Labels
from skinseg.core.measurements import measure_array
from skinseg.core.metrics import compute_confusion_counts, compute_score_histograms
from skinseg.core.morphology import CleanupSizes
from skinseg.core.options import Options
from skinseg.datasets.dataset import Dataset, is_scaled_copy, resize_mask
from skinseg.datasets.formats.detection import open_labels
from skinseg.datasets.formats.mask_files import MaskDirectory
from skinseg.datasets.label_source import LabelOptions, Mask
from skinseg.datasets.pairing import Pair
from skinseg.datasets.validation import (
    MaskStats,
    compute_mask_stats,
    describe_ambiguous_orientation,
    validate_encodings,
)
from skinseg.evaluation.aggregation import find_worst_images, summarise_counts
from skinseg.exceptions import SkinsegError
from skinseg.models.model import Model
from skinseg.parallel import map_in_threads
from skinseg.reporter import Reporter


class Prediction(NamedTuple):
    """(H, W) arrays for one image. Only a model has a `cleaned` mask, and only a mask file has `mask_stats`."""

    mask: Array
    score_u8: Array
    cleaned: "Array | None" = None
    mask_stats: MaskStats | None = None

    @classmethod
    def from_mask(cls, name: str, mask: Mask) -> "Prediction":
        """Return the prediction for `mask`, which was read from the file `name`."""
        return cls(mask.labels.skin, mask.labels.skin_u8, mask_stats=compute_mask_stats(name, mask))


class Predictor(Protocol):
    def predict_mask(self, name: str, sample: Any, /) -> Prediction:
        """Predict the mask of the pair `name` from the `sample` that was read for it. It must be thread-safe."""

    def validate_mask_encodings(self, mask_stats: Sequence[MaskStats], /) -> None:
        """Raise SkinsegError if `mask_stats` shows inconsistent label encodings across the predictions."""


@dataclass(frozen=True)
class ModelPredictor:
    """The `Predictor` that applies `model` with `options`, with and without its clean-up."""

    model: Model
    options: Options = Options()  # noqa: RUF009 (Options is frozen)

    def predict_mask(self, name: str, image: Array) -> Prediction:
        result = cleaned = self.model.segment_with_options(image, self.options)
        if self.model.data.cleanup != CleanupSizes():
            cleaned = result.recompute_result(options=replace(self.options, cleanup=True))
        return Prediction(result.mask, result.levels, cleaned.mask)

    def validate_mask_encodings(self, mask_stats: Sequence[MaskStats]) -> None:
        """Ignore `mask_stats`, since a model reads no mask files."""


class MaskPredictor:
    """The `Predictor` that reads mask files and aligns them to their images. `dataset` pairs the two."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.pairs = {pair.image: pair for pair in dataset.pair_files().pairs}

    def compute_digests(self, names: Sequence[str]) -> list[str]:
        """Return the digest of the mask of each image in `names`. Raise SkinsegError if one has no mask."""
        if missing := [name for name in names if name not in self.pairs]:
            raise SkinsegError(
                f"{self.dataset.masks}: no mask for {len(missing)} of the {len(names)} test images, such as "
                f"{missing[0]}; add them, since all models are scored on the same images"
            )
        return [self.dataset.compute_mask_digest(self.pairs[name]) for name in names]

    def predict_mask(self, name: str, image: Array) -> Prediction:
        pair = self.pairs[name]
        mask = self.dataset.read_aligned_mask(pair, image.shape[:2])
        if mask.has_ambiguous_orientation:
            cause = describe_ambiguous_orientation(self.dataset.masks / pair.masks[0])
            raise SkinsegError(f"{cause}; {self.dataset.label_options.orientation_hint}")
        return Prediction.from_mask(pair.masks[0], mask)

    def validate_mask_encodings(self, mask_stats: Sequence[MaskStats]) -> None:
        validate_encodings(mask_stats, self.dataset.masks, self.dataset.label_options.skin)


class MaskOnlyPredictor:
    """The `Predictor` for mask files without images. It reads them from `dataset.images` with `label_options`."""

    def __init__(self, dataset: Dataset, label_options: LabelOptions) -> None:
        self._source = open_labels(dataset.images, label_options, dataset.masks, dataset.image_pattern)
        self._skin = label_options.skin
        self.dataset = replace(dataset, prediction_names=tuple(self._source.names))
        if isinstance(self._source, MaskDirectory):
            # Unpaired files in the directory must not determine the scale.
            names = [pair.image for pair in self.dataset.pair_files().pairs]
            self._source = MaskDirectory(dataset.images, names, label_options)

    @property
    def input_paths(self) -> list[Path]:
        """The paths of the input files."""
        return [self._source.path, *self.dataset.input_paths]

    def compute_digests(self, pair: Pair) -> tuple[str, str]:
        """Return the digests of the predicted and the ground-truth mask of `pair`."""
        return self._source.compute_digest(pair.image), self.dataset.compute_mask_digest(pair)

    def read_pair(self, pair: Pair) -> tuple[Mask, Mask]:
        """Return the predicted and the ground-truth mask of `pair`, both at the larger of their sizes.

        Raises SkinsegError if neither is a scaled copy of the other.
        """
        masks = self._source.read_mask(pair.image), self.dataset.read_raw_mask(pair)
        predicted_shape, true_shape = shapes = [mask.labels.skin_u8.shape for mask in masks]
        if not is_scaled_copy(true_shape, predicted_shape):
            raise self.dataset.create_size_error(pair, true_shape, predicted_shape, is_rotated=False)
        predicted, truth = (
            mask._replace(labels=mask.labels.apply_transform(lambda array: resize_mask(array, max(shapes))))
            for mask in masks
        )
        return predicted, truth._replace(is_scaled=true_shape != predicted_shape)

    def predict_mask(self, name: str, mask: Mask) -> Prediction:
        return Prediction.from_mask(name, mask)

    def validate_mask_encodings(self, mask_stats: Sequence[MaskStats]) -> None:
        validate_encodings(mask_stats, self.dataset.images, self._skin)


class _ConfusionCounts(NamedTuple):
    """The (4,) confusion counts of one prediction before and after clean-up, and its (2, 256) score histograms."""

    raw: Array
    cleaned: "Array | None"
    histograms: Array
    mask_stats: MaskStats | None


class _MetricAccumulator:
    def __init__(self) -> None:
        self._raw: list[Array] = []
        self._cleaned: list[Array] = []
        self._histograms = np.zeros((2, 256), np.int64)
        self.mask_stats: list[MaskStats] = []

    def add_counts(self, counts: _ConfusionCounts) -> None:
        """Accumulate the confusion `counts` of one image."""
        self._raw.append(counts.raw)
        self._histograms += counts.histograms
        if counts.cleaned is not None:
            self._cleaned.append(counts.cleaned)
        if counts.mask_stats:
            self.mask_stats.append(counts.mask_stats)

    def build_entry(self, image_names: Sequence[str]) -> dict[str, Any]:
        """Return the result entry for the images `image_names`."""
        raw, (skin, non_skin) = np.array(self._raw), self._histograms.tolist()
        cleaned = {"cleaned": summarise_counts(np.array(self._cleaned))} if self._cleaned else {}
        histograms = {"levels": {"skin": skin, "non_skin": non_skin}}
        return summarise_counts(raw) | {"worst": find_worst_images(raw, image_names)} | cleaned | histograms


class ScoringResult(NamedTuple):
    """Each predictor's entry in `evaluation.json`, and each pair's ground-truth statistics and colour group."""

    entries: dict[str, dict[str, Any]]
    mask_stats: list[MaskStats]
    colour_groups: list[str]


def score_pairs(
    predictors: Mapping[str, Predictor],
    read_pair: Callable[[Pair], tuple[Any, Mask]],
    pairs: Sequence[Pair],
    reporter: Reporter,
    *,
    by_colour: bool,
) -> ScoringResult:
    """Score `predictors` on `pairs`, with progress on `reporter`. Raise SkinsegError for invalid files or encodings.

    `read_pair` returns the predictors' input and the ground truth. If `by_colour`, that input must be an image, and the
    result includes each image's colour group.
    """

    def score_pair(pair: Pair) -> tuple[list[_ConfusionCounts], MaskStats, str]:
        sample, truth = read_pair(pair)
        counts = [
            _compute_counts(predictor.predict_mask(pair.image, sample), truth.labels)
            for predictor in predictors.values()
        ]
        colour_group = _get_colour_group(sample, truth.labels) if by_colour else ""
        return counts, compute_mask_stats(pair.masks[0], truth), colour_group

    accumulators, result = {name: _MetricAccumulator() for name in predictors}, ScoringResult({}, [], [])
    for all_counts, stats, colour_group in reporter.track_progress(
        map_in_threads(score_pair, pairs), len(pairs), "images"
    ):
        for accumulator, counts in zip(accumulators.values(), all_counts, strict=True):
            accumulator.add_counts(counts)
        result.mask_stats.append(stats)
        result.colour_groups.append(colour_group)
    for name, accumulator in accumulators.items():
        predictors[name].validate_mask_encodings(accumulator.mask_stats)
        result.entries[name] = accumulator.build_entry([pair.image for pair in pairs])
    return result


def _compute_counts(prediction: Prediction, labels: Labels) -> _ConfusionCounts:
    raw = compute_confusion_counts(prediction.mask, labels)
    cleaned = None if prediction.cleaned is None else compute_confusion_counts(prediction.cleaned, labels)
    return _ConfusionCounts(raw, cleaned, compute_score_histograms(prediction.score_u8, labels), prediction.mask_stats)


def _get_colour_group(image: Array, labels: Labels) -> str:
    """Return the Monk swatch nearest to the skin that `labels` marks in `image`, independently of any model."""
    swatch = measure_array(image, labels.skin).monk
    if swatch is None:
        return "(no colour)" if labels.skin.any() else "(no skin)"
    return f"Monk {swatch:02d}"
