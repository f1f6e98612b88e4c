"""A direct, unoptimised implementation of the paper's formulas, evaluated on every pixel.

It shares no code with the package: the tests use it as their reference and the benchmark as its baseline.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.ndimage import correlate1d

SPACES = ("rg", "cbcr", "hs", "xy", "ab")
BINS = (16, 32, 64, 128, 256, 512)
SIGMAS = (0, 0.5, 1, 2, 4, 8, 16)
HYBRIDS = {
    "no-rgb": (("cbcr", "hs", "xy", "ab"), 2),
    "no-ycbcr": (("rg", "hs", "xy", "ab"), 2),
    "no-hsv": (("rg", "cbcr", "xy", "ab"), 2),
    "no-xyy": (("rg", "cbcr", "hs", "ab"), 2),
    "no-cielab": (("rg", "cbcr", "hs", "xy"), 2),
    "all": (SPACES, 3),
}
# The sRGB matrix as CSS Color 4 gives it, in exact fractions.
_SRGB_TO_XYZ = np.array(
    [
        [506752 / 1228815, 87881 / 245763, 12673 / 70218],
        [87098 / 409605, 175762 / 245763, 12673 / 175545],
        [7918 / 409605, 87881 / 737289, 1001167 / 1053270],
    ]
)
# (N, 3) uint8 RGB pixels and (N,) bool "is skin", for each image.
LabelledPixels = Sequence[tuple[Any, Any]]


class Classifier(NamedTuple):
    error: float
    bins: int
    sigma: float
    threshold: float
    histogram: Any


def compute_features(space: str, pixels: Any) -> Any:
    """Return the (N, 2) coordinates, in [0, 1], of the (N, 3) uint8 RGB `pixels` in the colour space `space`."""
    rgb = pixels.astype(np.float64)
    red, green, blue = rgb.T
    with np.errstate(invalid="ignore", divide="ignore"):
        if space == "rg":
            return np.nan_to_num(rgb[:, :2] / rgb.sum(axis=1, keepdims=True), nan=1 / 3)
        if space == "cbcr":
            luma = 0.299 * red + 0.587 * green + 0.114 * blue
            return 0.5 + np.column_stack([(blue - luma) / 1.772, (red - luma) / 1.402]) / 255
        if space == "hs":
            maximum, chroma = rgb.max(axis=1), np.ptp(rgb, axis=1)
            sector = [(green - blue) / chroma % 6, (blue - red) / chroma + 2]
            hue = np.select([maximum == red, maximum == green], sector, (red - green) / chroma + 4) / 6
            return np.nan_to_num(np.column_stack([hue, chroma / maximum]))
        normalised_rgb = rgb / 255
        xyz = (
            np.where(normalised_rgb <= 0.04045, normalised_rgb / 12.92, ((normalised_rgb + 0.055) / 1.055) ** 2.4)
            @ _SRGB_TO_XYZ.T
        )
        if space == "xy":
            total = xyz.sum(axis=1, keepdims=True)
            return np.where(total > 0, xyz[:, :2] / total, [0.3127, 0.3290])
    ratio = xyz / _SRGB_TO_XYZ.sum(axis=1)
    x, y, z = np.where(ratio > 216 / 24389, ratio ** (1 / 3), (24389 / 27 * ratio + 16) / 116).T
    return (np.column_stack([500 * (x - y), 200 * (y - z)]) + 128) / 255


def compute_bin_indices(values: Any, bins: int) -> Any:
    """Return the flat index `i * bins + j` of each of the (N, 2) `values`.

    Adding 1e-12 keeps a value that is exactly on a bin edge from being rounded into the lower bin.
    """
    i, j = np.minimum(np.floor(values * bins + 1e-12).astype(np.int32), bins - 1).T
    return i * bins + j


def count_pixels(values: Any, is_skin: Any, bins: int) -> tuple[Any, Any]:
    """Return the (`bins`, `bins`) histograms of the (N, 2) `values` where `is_skin` is true and where it is false."""
    bin_indices = compute_bin_indices(values, bins)
    skin, non_skin = (
        np.bincount(bin_indices[selection], minlength=bins**2).reshape(bins, bins) for selection in (is_skin, ~is_skin)
    )
    return skin, non_skin


def smooth_histogram(histogram: Any, sigma: float) -> Any:
    """Return `histogram` after a zero-padded Gaussian filter of `sigma` bins, truncated at 4 sigma."""
    if sigma == 0:
        return histogram
    offsets = np.arange(-int(4 * sigma + 0.5), int(4 * sigma + 0.5) + 1)
    kernel = np.exp(-(offsets**2) / (2 * sigma**2))
    for axis in (0, 1):
        histogram = correlate1d(histogram, kernel / kernel.sum(), axis, mode="constant")
    return histogram


def pool_pixels(space: str, images: LabelledPixels) -> tuple[Any, Any]:
    """Return the (N, 2) features in `space` and the (N,) skin labels of all pixels of `images`."""
    values = np.concatenate([compute_features(space, pixels) for pixels, _ in images])
    return values, np.concatenate([is_skin for _, is_skin in images])


def fit_classifier(
    space: str,
    train: LabelledPixels,
    validation: LabelledPixels,
    bin_counts: Sequence[int] = BINS,
    sigmas: Sequence[float] = SIGMAS,
) -> Classifier:
    """Fit histograms in `space` to `train`, and return the one with the lowest FP + FN on `validation`.

    The search covers `bin_counts`, `sigmas` and every threshold. Ties go to fewer bins, then to the lower sigma.
    """
    training_pixels, (values, is_skin) = pool_pixels(space, train), pool_pixels(space, validation)
    candidates = []
    for bins in bin_counts:
        difference = np.subtract(*count_pixels(*training_pixels, bins))
        bin_indices = compute_bin_indices(values, bins)
        for sigma in sigmas if difference.max() > 0 else ():
            histogram = smooth_histogram(np.maximum(difference, 0) / difference.max(), sigma)
            scores = histogram.ravel()[bin_indices]
            skin, non_skin = np.sort(scores[is_skin]), np.sort(scores[~is_skin])
            thresholds = np.unique(np.append(histogram, 0))
            fn_rates = np.searchsorted(skin, thresholds, "right") / len(skin)
            fp_rates = (len(non_skin) - np.searchsorted(non_skin, thresholds, "right")) / len(non_skin)
            best_index = np.argmin(fp_rates + fn_rates)
            candidates.append(
                Classifier(fp_rates[best_index] + fn_rates[best_index], bins, sigma, thresholds[best_index], histogram)
            )
    return min(candidates, key=lambda classifier: classifier[:3])


def classify_pixels(classifiers: dict[str, Classifier], pixels: Any) -> dict[str, Any]:
    """Return the (N,) bool predictions for `pixels` of each of `classifiers` and each of `HYBRIDS`, by name."""
    predictions = {
        space: (classifier.histogram > classifier.threshold).ravel()[
            compute_bin_indices(compute_features(space, pixels), classifier.bins)
        ]
        for space, classifier in classifiers.items()
    }
    return predictions | {
        name: sum(predictions[space] * 1 for space in spaces) >= votes for name, (spaces, votes) in HYBRIDS.items()
    }


def compute_confusion_counts(classifiers: dict[str, Classifier], test: LabelledPixels) -> dict[str, list[int]]:
    """Return [tp, fp, fn, tn], summed over `test`, of each of `classifiers` and each of `HYBRIDS`, by name."""
    totals: dict[str, Any] = {}
    for pixels, truth in test:
        for name, predicted in classify_pixels(classifiers, pixels).items():
            cases = predicted & truth, predicted & ~truth, ~predicted & truth, ~predicted & ~truth
            totals[name] = totals.get(name, 0) + np.array([np.count_nonzero(case) for case in cases])
    return {name: counts.tolist() for name, counts in totals.items()}
