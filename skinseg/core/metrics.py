"""Confusion counts, the metrics derived from them, and exact threshold optimisation."""

from typing import Literal

import cv2
import numpy as np

from skinseg._typing import Array
from skinseg.core.labels import Labels

Objective = Literal["fp+fn", "f1"]
COUNT_NAMES = ("tp", "fp", "fn", "tn")


def compute_confusion_counts(predicted: Array, labels: Labels) -> Array:
    """Return (tp, fp, fn, tn) of the (H, W) bool mask `predicted` over the known pixels of `labels`."""
    predicted, skin = labels.select_labelled_pixels(predicted), labels.select_labelled_pixels(labels.skin)
    tp, predicted_count, skin_count = (np.count_nonzero(pixels) for pixels in (predicted & skin, predicted, skin))
    return np.array(
        [tp, predicted_count - tp, skin_count - tp, skin.size - predicted_count - skin_count + tp], np.int64
    )


def compute_rates(counts: Array) -> dict[str, Array]:
    """Return each metric, by name, of the (..., 4) confusion `counts`. A metric is NaN where its denominator is 0."""
    tp, fp, fn, tn = np.moveaxis(np.asarray(counts, np.float64), -1, 0)
    with np.errstate(invalid="ignore"):
        return {
            "fn_rate": fn / (tp + fn),
            "fp_rate": fp / (fp + tn),
            "precision": tp / (tp + fp),
            "f1": 2 * tp / (2 * tp + fp + fn),
            "iou": tp / (tp + fp + fn),
        }


def compute_loss(counts: Array, objective: Objective) -> Array:
    """Return the tuning loss of (..., 4) confusion `counts`: 1 - F1 or FP rate + FN rate, according to `objective`."""
    rates = compute_rates(counts)
    return 1 - rates["f1"] if objective == "f1" else rates["fp_rate"] + rates["fn_rate"]


def compute_counts_by_threshold(skin: Array, non_skin: Array) -> Array:
    """Return (N, 4) confusion counts, where row i classifies entries 0 to i as non-skin.

    `skin` and `non_skin` are (N,) pixel counts in ascending order of score.
    """
    fn, tn = np.cumsum(skin), np.cumsum(non_skin)
    return np.stack([fn[-1] - fn, tn[-1] - tn, fn, tn], axis=-1)


def find_best_threshold(scores: Array, skin: Array, non_skin: Array, objective: Objective) -> tuple[float, float]:
    """Return the lowest threshold T >= 0 for which `score > T` minimises the loss of `objective`, and that loss.

    `skin` and `non_skin` are the pixel counts of each of the 1-D `scores`. The loss changes only at a score with a
    nonzero count, so those scores and 0 are the only candidates.
    """
    is_present = (skin + non_skin) > 0
    candidates, candidate_indices = np.unique(np.append(scores[is_present], 0), return_inverse=True)
    grouped = (np.bincount(candidate_indices[:-1], pixels[is_present], len(candidates)) for pixels in (skin, non_skin))
    losses = compute_loss(compute_counts_by_threshold(*grouped), objective)
    best_index = int(np.argmin(losses))
    return float(candidates[best_index]), float(losses[best_index])


def compute_score_histograms(score_u8: Array, labels: Labels) -> Array:
    """Return the (2, 256) histograms of `score_u8` over the skin and the non-skin pixels of `labels`."""
    known = None if labels.known is None else labels.known.view(np.uint8)
    total = cv2.calcHist([score_u8], [0], known, [256], [0, 256]).ravel().astype(np.int64)
    skin = np.bincount(score_u8[labels.skin], minlength=256)
    # OpenCV reports float32, which rounds a count past 2^24 and could leave it just under `skin`.
    return np.stack([skin, np.maximum(total - skin, 0)])
