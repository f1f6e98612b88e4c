"""Ground-truth labels, and pixel counts by colour and class."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from skinseg._typing import Array
from skinseg.core.lut import COLOUR_COUNT, pack_colours


@dataclass(frozen=True)
class Labels:
    """The ground truth of one image. `skin` is the (H, W) bool mask `skin_u8 > 127`.

    `skin_u8` is (H, W) uint8 and retains soft labels for network training. `known` is the (H, W) bool mask of the
    labelled pixels, or None if all are labelled. `skin_u8` is 0 at unlabelled pixels.
    """

    skin_u8: Array
    known: "Array | None" = None
    skin: Array = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "skin", self.skin_u8 > 127)

    @classmethod
    def from_masks(cls, skin: Array, unknown: Array) -> "Labels":
        """Return the labels for `skin` (bool or uint8), excluding the pixels of the bool mask `unknown`."""
        skin_u8 = skin * np.uint8(255) if skin.dtype == bool else skin
        return cls(skin_u8 * ~unknown, ~unknown) if unknown.any() else cls(skin_u8)

    def apply_transform(self, transform: Callable[[Array], Array]) -> "Labels":
        """Return the labels with the geometric `transform` applied to `skin_u8` and to `known`."""
        return Labels(transform(self.skin_u8), None if self.known is None else transform(self.known))

    def get_known_mask(self) -> Array:
        """Return `known`, or an all-true mask if it is None."""
        return np.ones_like(self.skin) if self.known is None else self.known

    def select_labelled_pixels(self, values: Array) -> Array:
        """Return the elements of the (H, W) array `values` at the labelled pixels, as a 1-D array."""
        return values.ravel() if self.known is None else values[self.known]


class ColourCounts(NamedTuple):
    """Distinct colour codes, each with its number of skin and of non-skin pixels."""

    codes: Array
    skin: Array
    non_skin: Array


def count_image_colours(image: Array, labels: Labels) -> tuple[Array, Array]:
    """Return the distinct keys `2 * colour code + is_skin` of RGB `image` where `labels` is known, and their counts."""
    codes = pack_colours(image)
    codes <<= 1
    codes += labels.skin
    return np.unique(labels.select_labelled_pixels(codes), return_counts=True)


def merge_colour_counts(image_counts: Iterable[tuple[Array, Array]]) -> ColourCounts:
    """Return the sum of `image_counts`, which are results of `count_image_colours`, computed in constant memory."""
    totals, is_present = np.zeros(2 * COLOUR_COUNT, np.int64), np.zeros(COLOUR_COUNT, bool)
    for keys, counts in image_counts:
        totals[keys] += counts
        is_present[keys >> 1] = True
    codes = np.flatnonzero(is_present).astype(np.int32)
    return ColourCounts(codes, totals[2 * codes + 1], totals[2 * codes])
