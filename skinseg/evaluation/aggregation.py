"""Aggregating per-image confusion counts into rates, groups and paired bootstrap intervals."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from skinseg._typing import Array
from skinseg.core.metrics import COUNT_NAMES, compute_rates

RESAMPLE_COUNT = 2000
_WORST_IMAGE_COUNT = 5
_NO_GROUP = "(no group)"


def summarise_counts(per_image: Array) -> dict[str, Any]:
    """Return the pooled counts, pooled rates, mean per-image rates and raw counts of the (N, 4) counts `per_image`.

    An undefined rate is None, and a mean excludes the images for which the rate is undefined.
    """
    pooled = per_image.sum(axis=0)
    defined = {name: values[~np.isnan(values)] for name, values in compute_rates(per_image).items()}
    return {
        **dict(zip(COUNT_NAMES, pooled.tolist(), strict=True)),
        "pooled": compute_defined_rates(pooled),
        "per_image_mean": {name: float(values.mean()) if values.size else None for name, values in defined.items()},
        "per_image": dict(zip(COUNT_NAMES, per_image.T.tolist(), strict=True)),
    }


def compute_defined_rates(counts: Array) -> dict[str, float | None]:
    """Return the rates of the (tp, fp, fn, tn) `counts`, with None for a rate whose denominator is 0."""
    return {name: None if math.isnan(value) else float(value) for name, value in compute_rates(counts).items()}


def get_per_image_counts(summary: dict[str, Any]) -> Array:
    """Return the (N, 4) confusion counts in `summary`, a result of `summarise_counts`."""
    return np.array([summary["per_image"][name] for name in COUNT_NAMES], np.int64).T


def count_undefined_rates(summary: dict[str, Any]) -> dict[str, int]:
    """Return, for each rate, the number of images in `summary` for which it is undefined."""
    return {name: int(np.isnan(values).sum()) for name, values in compute_rates(get_per_image_counts(summary)).items()}


def summarise_groups(summary: dict[str, Any], groups: Sequence[str], names: Sequence[str]) -> dict[str, Any]:
    """Split `summary` into one summary per group. `groups` and `names` have each image's group and name."""
    counts, indices_by_group = get_per_image_counts(summary), defaultdict(list)
    for index, group in enumerate(groups):
        indices_by_group[group or _NO_GROUP].append(index)
    return {
        group: summarise_counts(counts[indices]) | {"images": [names[index] for index in indices]}
        for group, indices in sorted(indices_by_group.items())
    }


def compute_error_fractions(per_image: Array) -> Array:
    """Return the misclassified fraction for each row of the (N, 4) counts `per_image`. It is always defined."""
    return per_image[:, 1:3].sum(axis=1) / np.maximum(per_image.sum(axis=1), 1)


def find_worst_images(per_image: Array, names: Sequence[str]) -> list[dict[str, Any]]:
    """Return the name, error fraction and rates of the images with the highest error fraction in `per_image`."""
    error_fractions = compute_error_fractions(per_image)
    return [
        {"image": names[index], "wrong": float(error_fractions[index]), **compute_defined_rates(per_image[index])}
        for index in np.argsort(-error_fractions, kind="stable")[:_WORST_IMAGE_COUNT]
    ]


class Interval(NamedTuple):
    """An estimate with its 95% percentile interval."""

    value: float
    low: float
    high: float


def resample_totals(per_image: Array) -> Array:
    """Return the (1 + RESAMPLE_COUNT, ...) sums of bootstrap resamples of the (N, ...) values `per_image`.

    Row 0 is the sum of the original sample. The seed is fixed, so calls with the same N are paired.
    """
    size, rng = len(per_image), np.random.default_rng(0)
    flat = per_image.reshape(size, -1).astype(np.float64)
    totals = (np.bincount(rng.integers(size, size=size), minlength=size) @ flat for _ in range(RESAMPLE_COUNT))
    return np.array([flat.sum(axis=0), *totals]).reshape(-1, *per_image.shape[1:])


def compute_interval(statistic: Array) -> Interval | None:
    """Return the interval of `statistic`, one value per row of `resample_totals`, or None if row 0 is NaN."""
    if np.isnan(statistic[0]):
        return None
    return Interval(float(statistic[0]), *map(float, np.nanpercentile(statistic[1:], [2.5, 97.5])))
