"""The binned colour classifiers: the paper's difference histogram, and the likelihood ratio of Jones and Rehg."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import BeforeValidator, Field, field_validator, model_validator
from scipy.ndimage import gaussian_filter

from skinseg._typing import Array
from skinseg.core.colour_spaces import Axes, ColourSpace
from skinseg.core.labels import ColourCounts
from skinseg.core.lut import build_lut, unpack_colours
from skinseg.core.metrics import find_best_threshold
from skinseg.core.model_output import quantise_by_rank
from skinseg.exceptions import SkinsegError
from skinseg.models.base import is_custom_name
from skinseg.models.fitting import (
    Estimator,
    ModelSettings,
    Subset,
    TrainingContext,
    TuningContext,
    TuningResult,
    coerce_to_list,
)
from skinseg.models.plugins import compute_colour_space_digest, resolve_colour_space
from skinseg.parallel import map_in_threads


def compute_bin_index(features: Axes, bins: int) -> Array:
    """Return the row-major bin index of each colour in `features`, with `bins` per axis. 1.0 is in the last bin."""
    index = np.zeros((), np.int32)
    for axis in features:
        index = index * bins + np.minimum((axis * bins).astype(np.int32), bins - 1)
    return index


def compute_bin_counts(features: Axes, colour_counts: ColourCounts, bins: int) -> tuple[Array, Array]:
    """Return the int64 skin and non-skin histograms of `colour_counts`, with `bins` along each axis of `features`."""
    index, shape = compute_bin_index(features, bins), (bins,) * len(features)
    skin, non_skin = (
        np.bincount(index, weights, bins ** len(features)).astype(np.int64).reshape(shape)
        for weights in (colour_counts.skin, colour_counts.non_skin)
    )
    return skin, non_skin


def smooth_histogram(histogram: Array, sigma: float, *, wrap: bool = False) -> Array:
    """Return `histogram` filtered with a Gaussian of `sigma` bins, truncated at 4 sigma.

    The borders are zero-padded, except that `wrap` makes axis 0 periodic.
    """
    modes = ["wrap" if wrap else "constant", *["constant"] * (histogram.ndim - 1)]
    return gaussian_filter(histogram.astype(np.float64), sigma, mode=modes, truncate=4.0)


def compute_difference_score(skin: Array, non_skin: Array, sigma: float, wrap: bool) -> "Array | None":
    """Return the paper's score: `skin - non_skin`, clipped at 0, divided by its maximum and smoothed.

    `sigma` and `wrap` are as in `smooth_histogram`. Returns None if `skin` exceeds `non_skin` in no bin.
    """
    difference = np.maximum(skin - non_skin, 0)
    return smooth_histogram(difference / difference.max(), sigma, wrap=wrap) if difference.any() else None


def compute_likelihood_ratio(skin: Array, non_skin: Array, sigma: float, wrap: bool) -> Array:
    """Return P(colour | skin) / P(colour | non-skin) from the histograms `skin` and `non_skin` (Jones and Rehg).

    A non-skin pseudocount of 1 keeps the ratio finite, and low in bins with few pixels. `sigma` and `wrap` are as in
    `smooth_histogram`.
    """
    skin_likelihood = smooth_histogram(skin, sigma, wrap=wrap) / skin.sum()
    return skin_likelihood * non_skin.sum() / (smooth_histogram(non_skin, sigma, wrap=wrap) + 1)


_MAX_TOTAL_BINS = 1 << 22
BinScoreFunction = Callable[[Array, Array, float, bool], "Array | None"]


class BinnedSettings(ModelSettings):
    space: str
    bins: Annotated[list[Annotated[int, Field(ge=2)]], BeforeValidator(coerce_to_list)] = []
    sigma: Annotated[list[Annotated[float, Field(ge=0, le=256)]], BeforeValidator(coerce_to_list)] = []
    wrap_hue: bool = False
    tuning_keys: ClassVar[set[str]] = {"sigma", "wrap_hue"}

    @field_validator("space", mode="before")
    @classmethod
    def _validate_space(cls, space: object) -> object:
        if not isinstance(space, str):
            return space
        resolve_colour_space(space)
        return space if is_custom_name(space) else space.lower()

    @property
    def colour_space(self) -> ColourSpace:
        """The configured colour space."""
        return resolve_colour_space(self.space)

    def compute_code_digest(self) -> str:
        return compute_colour_space_digest(self.colour_space.features)

    @model_validator(mode="after")
    def _validate_against_space(self) -> Self:
        space = self.colour_space
        if self.wrap_hue and not space.is_hue_first:
            raise ValueError(f"wrap_hue needs a colour space with a hue axis, and {self.space} has none")
        if max(self.bin_grid) ** len(space.axes) > _MAX_TOTAL_BINS:
            raise ValueError(
                f"{max(self.bin_grid)} bins per axis exceeds {_MAX_TOTAL_BINS} bins in total; use fewer bins"
            )
        return self

    @property
    def bin_grid(self) -> list[int]:
        """The candidate bin counts."""
        is_low_dimensional = len(self.colour_space.axes) <= 2
        return sorted(set(self.bins)) or ([16, 32, 64, 128, 256, 512] if is_low_dimensional else [8, 16, 32, 64, 128])

    @property
    def sigma_grid(self) -> list[float]:
        """The candidate smoothing sigmas."""
        is_low_dimensional = len(self.colour_space.axes) <= 2
        return sorted(set(self.sigma)) or ([0, 0.5, 1, 2, 4, 8, 16] if is_low_dimensional else [0, 0.5, 1, 2, 4])


def _count_subset_bins(settings: BinnedSettings, subset: Subset) -> dict[int, tuple[Array, Array]]:
    """Return the skin and non-skin histograms of `subset` for each bin count in `settings.bin_grid`."""
    colour_counts, grid = subset.colour_counts, settings.bin_grid
    features = settings.colour_space.features(*unpack_colours(colour_counts.codes))
    return dict(zip(grid, map_in_threads(partial(compute_bin_counts, features, colour_counts), grid), strict=True))


def train_histograms(settings: BinnedSettings, training: TrainingContext) -> dict[str, Array]:
    """Return the histograms `skin_N` and `non_skin_N` of `training.subset` for each N in `settings.bin_grid`."""
    arrays = {}
    for bins, counts in _count_subset_bins(settings, training.subset).items():
        arrays[f"skin_{bins}"], arrays[f"non_skin_{bins}"] = counts
    return arrays


def search_hyperparameters(
    settings: BinnedSettings, trained_arrays: dict[str, Array], tuning: TuningContext, score_bins: BinScoreFunction
) -> TuningResult:
    """Return the model whose bin count, sigma and threshold minimise the loss on `tuning.subset`.

    `score_bins` converts the histograms in `trained_arrays` to scores. Ties are resolved by fewer bins, then lower
    sigma. Raises SkinsegError if `score_bins` returns None for every candidate.
    """
    space, grid = settings.colour_space, settings.bin_grid
    validation_counts = _count_subset_bins(settings, tuning.subset)

    def compute_scores(bins: int, sigma: float) -> "Array | None":
        return score_bins(trained_arrays[f"skin_{bins}"], trained_arrays[f"non_skin_{bins}"], sigma, settings.wrap_hue)

    def evaluate_candidate(candidate: tuple[int, float]) -> tuple[float, int, float, float] | None:
        if (scores := compute_scores(*candidate)) is None:
            return None
        skin, non_skin = validation_counts[candidate[0]]
        threshold, loss = find_best_threshold(scores.ravel(), skin.ravel(), non_skin.ravel(), tuning.objective)
        return loss, *candidate, threshold

    candidates = [(bins, sigma) for bins in grid for sigma in settings.sigma_grid]
    results = [result for result in map_in_threads(evaluate_candidate, candidates, prefetch=8) if result]
    if not results:
        raise SkinsegError("skin outnumbers non-skin in no bin; use more bins, more images or kind: bayes")
    loss, bins, sigma, threshold = min(results)
    scores = compute_scores(bins, sigma)
    assert scores is not None
    # With these weights, the uint8 scores are evenly spaced along the validation ROC curve.
    skin, non_skin = validation_counts[bins]
    scores_u8 = quantise_by_rank(scores, threshold, skin / skin.sum() + non_skin / non_skin.sum()).ravel()
    table = build_lut(lambda *rgb: scores_u8.take(compute_bin_index(space.features(*rgb), bins)))
    # Sigma 0 gives no warning, because the grid cannot be extended below it.
    warnings = [
        f"{key} = {value:g} lies on the edge of the grid"
        for key, value, grid_values in (("bins", bins, grid), ("sigma", sigma, settings.sigma_grid))
        if len(grid_values) > 1 and value and value in (grid_values[0], grid_values[-1])
    ]
    values = {"space": settings.space, "bins": bins, "tau": 1 / bins, "sigma": sigma, "threshold": threshold}
    arrays = {"histogram": scores, "classifier": np.greater(scores, threshold), "table": table}
    return TuningResult(values | ({"wrap_hue": True} if settings.wrap_hue else {}), arrays, loss, warnings)


class DifferenceEstimator:
    """The paper's classifier: a thresholded skin-minus-non-skin histogram in one colour space."""

    Settings = BinnedSettings
    train_model = staticmethod(train_histograms)

    def tune_model(
        self, settings: BinnedSettings, trained_arrays: dict[str, Array], tuning: TuningContext, /
    ) -> TuningResult:
        result = search_hyperparameters(settings, trained_arrays, tuning, compute_difference_score)
        bins = result.values["bins"]
        # Reported because the classifier is derived from these bins alone, and there may be very few.
        positive_bin_count = int(np.count_nonzero(trained_arrays[f"skin_{bins}"] > trained_arrays[f"non_skin_{bins}"]))
        return result._replace(values=result.values | {"positive_bins": positive_bin_count})


class BayesSettings(BinnedSettings):
    space: str = "rgb"


class BayesEstimator:
    """The likelihood-ratio classifier of Jones and Rehg, from the same counts as the paper's."""

    Settings = BayesSettings
    train_model = staticmethod(train_histograms)

    def tune_model(
        self, settings: BayesSettings, trained_arrays: dict[str, Array], tuning: TuningContext, /
    ) -> TuningResult:
        return search_hyperparameters(settings, trained_arrays, tuning, compute_likelihood_ratio)


DIFFERENCE_ESTIMATOR: Estimator[BinnedSettings] = DifferenceEstimator()
BAYES_ESTIMATOR: Estimator[BayesSettings] = BayesEstimator()
