"""Validation across all the masks of a dataset, for encoding errors that no single file reveals."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from skinseg.datasets.formats.mask_files import WHITE_ON_BLACK
from skinseg.datasets.label_source import Encoding, EncodingType, LabelOptions, Mask
from skinseg.datasets.label_spec import AUTO, LabelSpec
from skinseg.datasets.pairing import Pairing
from skinseg.exceptions import SkinsegError, format_examples
from skinseg.reporter import Reporter

# Close-up portraits have skin on up to a third of the border; an inverted set has it on nearly all.
_MAX_BORDER_FRACTION = 0.6
# Excluding a larger fraction of the images for an ambiguous orientation would change the scores.
_MAX_AMBIGUOUS_FRACTION = 0.02


class MaskStats(NamedTuple):
    """Per-mask statistics for validation. `border_fraction` is the fraction of the border pixels that are skin."""

    name: str
    encoding: Encoding
    is_blank: bool
    is_scaled: bool
    has_ambiguous_orientation: bool
    is_soft: bool
    skin_count: int
    known_count: int
    border_fraction: float
    warnings: tuple[str, ...]


class DatasetSummary(NamedTuple):
    encoding: str
    skin_share: float


def compute_mask_stats(name: str, mask: Mask) -> MaskStats:
    """Return the statistics of `mask`. `name` identifies it in messages."""
    labels, skin = mask.labels, mask.labels.skin
    return MaskStats(
        name,
        mask.encoding,
        mask.is_blank,
        mask.is_scaled,
        mask.has_ambiguous_orientation,
        is_soft=bool(cv2.countNonZero(cv2.inRange(labels.skin_u8, np.array(1), np.array(254)))),
        skin_count=int(np.count_nonzero(skin)),
        known_count=skin.size if labels.known is None else int(np.count_nonzero(labels.known)),
        border_fraction=float(np.concatenate([skin[0], skin[-1], skin[:, 0], skin[:, -1]]).mean()),
        warnings=mask.warnings,
    )


def validate_masks(
    mask_stats: Sequence[MaskStats], directory: Path, label_options: LabelOptions, reporter: Reporter
) -> DatasetSummary:
    """Validate and summarise the `mask_stats` of the ground truth in `directory`, read with `label_options`.

    Resized and excluded masks are reported to `reporter`. Raises SkinsegError if the masks are inconsistently encoded
    or inverted, if the skin spec matches no pixel, or if too many have an ambiguous orientation.
    """
    skin = label_options.skin
    if ambiguous := [stats.name for stats in mask_stats if stats.has_ambiguous_orientation]:
        cause = describe_ambiguous_orientation(directory / ambiguous[0])
        if len(ambiguous) > _MAX_AMBIGUOUS_FRACTION * len(mask_stats):
            raise SkinsegError(f"{cause}; {label_options.orientation_hint}")
        reporter.report_warning(
            f"{cause}. Excluded {len(ambiguous)} such images; to include them, {label_options.orientation_hint}"
        )
    validate_encodings(mask_stats, directory, skin)
    non_blank = [stats for stats in mask_stats if not stats.is_blank]
    if skin == AUTO:
        # Uniform masks are skipped, since a close-up may be all skin. Class annotations cannot be inverted.
        fractions = [stats.border_fraction for stats in non_blank if stats.encoding.type is not EncodingType.CLASS]
        if (border_fraction := np.mean(fractions or 0)) > _MAX_BORDER_FRACTION:
            raise SkinsegError(
                f"the masks in {directory} look inverted: read as {WHITE_ON_BLACK.description}, skin would fill "
                f"{border_fraction:.0%} of their borders; set {skin.setting} to black, or to white to confirm"
            )
    elif non_blank and not any(stats.skin_count for stats in mask_stats):
        raise SkinsegError(f"no pixel of the masks in {directory} is {skin}; set {skin.setting} to the skin value")
    if scaled := [stats.name for stats in mask_stats if stats.is_scaled]:
        reporter.report_warning(f"scaled {len(scaled)} masks to the size of their images: {format_examples(scaled)}")
    report_warnings(mask_stats, reporter)
    encodings = Counter(stats.encoding.description for stats in non_blank or mask_stats)
    known_count = max(sum(stats.known_count for stats in mask_stats), 1)
    skin_fraction = sum(stats.skin_count for stats in mask_stats) / known_count
    return DatasetSummary("; ".join(description for description, _ in encodings.most_common()), skin_fraction)


def validate_encodings(mask_stats: Sequence[MaskStats], directory: Path, skin: LabelSpec) -> None:
    """Raise SkinsegError if `skin` is `auto` and the `mask_stats` of `directory` have inconsistent encodings."""
    if skin != AUTO:
        return
    examples = {stats.encoding: directory / stats.name for stats in mask_stats}
    label_encodings, colour_encodings = (
        sorted((encoding.description, path) for encoding, path in examples.items() if encoding.type is encoding_type)
        for encoding_type in (EncodingType.LABEL, EncodingType.COLOUR)
    )
    for encodings in (label_encodings, colour_encodings):
        if len(encodings) > 1:
            conflict = " but ".join(f"{path} is {description}" for description, path in encodings[:2])
            raise SkinsegError(f"the masks have several classes: {conflict}; set {skin.setting} to the skin classes")
    if label_encodings and (soft_name := next((stats.name for stats in mask_stats if stats.is_soft), None)):
        description, path = label_encodings[0]
        raise SkinsegError(
            f"{path} could be {description}, or a low-valued soft mask, since {soft_name} is soft; "
            f"set {skin.setting} to white for soft masks, or to the label value"
        )


def describe_ambiguous_orientation(mask_path: Path) -> str:
    """Return the message for a mask at `mask_path` whose orientation is ambiguous."""
    return f"{mask_path}: its image has an EXIF orientation and the mask has none"


def report_warnings(mask_stats: Sequence[MaskStats], reporter: Reporter) -> None:
    """Pass the warnings in `mask_stats` to `reporter`."""
    for stats in mask_stats:
        for warning in stats.warnings:
            reporter.report_warning(f"warning: {warning}")


def report_unpaired(pairing: Pairing, image_noun: str, reporter: Reporter) -> None:
    """Report the unpaired files of `pairing` to `reporter`. `image_noun` is the message's term for an image."""
    for names, description in (
        (pairing.unpaired_images, f"{image_noun}s without a mask"),
        (pairing.unpaired_masks, f"masks without a matching {image_noun}"),
    ):
        if names:
            reporter.report_warning(f"excluded {len(names)} {description}: {format_examples(names)}")
