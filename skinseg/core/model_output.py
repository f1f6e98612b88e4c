"""Raw model outputs and score quantisation. Scores are uint8: 255 represents 1, and skin is above 127 by default."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from skinseg._typing import Array
from skinseg.core.options import Box

# In the order of a network's part channels.
NON_SKIN_PARTS = ("brows", "eyes", "lips", "beard", "hair", "clothes")


class FaceMaps(NamedTuple):
    """Low-resolution (h, w) float32 maps of one inference pass, which cover `box` of the image.

    `face` is the logit that a cell is on a face, and `centre` that it is near a face centre, which separates adjacent
    faces. `size` is log2 of the face size in cells. `parts` is (6, h, w): the logit of each of `NON_SKIN_PARTS` against
    the background, given that the pixel is not skin.
    """

    box: Box
    face: Array
    centre: Array
    size: Array
    parts: "Array | None" = None


class ModelOutput(NamedTuple):
    """`skin` is the (H, W) uint8 score. `faces` has the full-image pass, then crops; it is empty for most models."""

    skin: Array
    faces: Sequence[FaceMaps] = ()


SCORE_LUT = np.arange(256, dtype=np.float32) / np.float32(255)


def apply_threshold(score_u8: Array, threshold: float) -> Array:
    """Return the bool mask `score_u8 / 255 > threshold`, without converting the scores to floats."""
    return score_u8 > int(SCORE_LUT.searchsorted(np.float32(threshold), "right")) - 1


def quantise_by_rank(scores: Array, threshold: float, weights: Array) -> Array:
    """Return `scores` as uint8, preserving their order: 0 to 127 up to `threshold`, and 128 to 255 above it.

    Raw scores span many orders of magnitude, so they are spaced by their cumulative `weights` and not by value.
    """
    distinct, rank = np.unique(scores, return_inverse=True)
    rank_weights = np.bincount(rank.ravel(), weights.ravel(), len(distinct))
    negative_count = np.count_nonzero(distinct <= threshold)
    negative, positive = rank_weights[:negative_count], rank_weights[negative_count:]
    below, above = (np.cumsum(part) - part for part in (negative, positive[::-1]))
    rank_scores = np.concatenate([127 * below / (negative.sum() or 1), 255 - 127 * above[::-1] / (positive.sum() or 1)])
    return np.rint(rank_scores).astype(np.uint8)[rank].reshape(scores.shape)


def quantise_logits(logits: Array) -> Array:
    """Return the sigmoid of `logits` as a uint8 score."""
    return (np.tanh(logits * 0.5) * 127.5 + 128).astype(np.uint8)
