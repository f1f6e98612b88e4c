"""A directory of images with their labels, each mask aligned to its image."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np

from skinseg._typing import Array
from skinseg.core.geometry import apply_exif_orientation
from skinseg.core.labels import Labels
from skinseg.datasets.fingerprints import Fingerprint, compute_fingerprint
from skinseg.datasets.formats.detection import (
    apply_label_map,
    get_class_mask_pattern,
    group_masks_by_image,
    open_labels,
    parse_label_studio_name,
)
from skinseg.datasets.formats.mask_files import MaskDirectory
from skinseg.datasets.label_source import (
    ClassSelection,
    LabelOptions,
    LabelSource,
    Mask,
    MaskOrientation,
    normalise_class_name,
    select_classes,
)
from skinseg.datasets.label_spec import AUTO, LabelSpec
from skinseg.datasets.pairing import PATTERN_SETTINGS_HINT, Pair, Pairing, pair_exported_names, pair_names, select_names
from skinseg.exceptions import SkinsegError, prefix_errors
from skinseg.io.artifacts import compute_json_digest
from skinseg.io.filesystem import IMAGE_SUFFIXES, compute_file_digest, list_files
from skinseg.io.image.opening import open_image, read_orientation
from skinseg.io.image.reader import load_image
from skinseg.parallel import map_in_threads
from skinseg.reporter import Reporter


def is_scaled_copy(first_shape: tuple[int, ...], second_shape: tuple[int, ...]) -> bool:
    """Return whether `first_shape` and `second_shape` have one aspect ratio, or a rounded integer scale factor."""
    (small_height, small_width), (height, width) = sorted((first_shape[:2], second_shape[:2]))
    factor = round(height / small_height)
    is_integer_multiple = abs(height / factor - small_height) < 1 and abs(width / factor - small_width) < 1
    return is_integer_multiple or height * small_width == width * small_height


def resize_mask(mask: Array, shape: tuple[int, ...]) -> Array:
    """Return the bool or uint8 `mask` resized to `shape`, (H, W), by nearest-neighbour interpolation."""
    if mask.shape == shape:
        return mask
    return cv2.resize(mask.view(np.uint8), shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT).view(mask.dtype)


def _align_mask(
    mask: Mask, shape: tuple[int, ...], exif_orientation: int | None, mask_orientation: MaskOrientation
) -> Mask | None:
    """Return `mask` rotated and resized to the `shape` of an oriented image, or None if their shapes are incompatible.

    If `mask_orientation` and the shapes leave it ambiguous whether `exif_orientation` applies, every pixel is unknown.
    """
    is_untagged = exif_orientation is not None and not mask.is_oriented
    labels = mask.labels
    if is_untagged and mask_orientation == "stored":
        labels = labels.apply_transform(
            lambda array: apply_exif_orientation(array.view(np.uint8), exif_orientation).view(array.dtype)
        )
    mask_shape = labels.skin_u8.shape
    if not is_scaled_copy(mask_shape, shape):
        return None
    # The shape reveals only orientations 5 to 8, which transpose the image, and only if the image is not square.
    is_ambiguous = exif_orientation in (2, 3, 4) or is_scaled_copy(mask_shape[::-1], shape)
    if is_untagged and mask_orientation == "auto" and not mask.is_blank and is_ambiguous:
        labels = Labels.from_masks(np.zeros(shape, bool), np.ones(shape, bool))
        return mask._replace(labels=labels, has_ambiguous_orientation=True)
    if mask_shape == shape:
        return mask._replace(labels=labels)
    return mask._replace(labels=labels.apply_transform(lambda array: resize_mask(array, shape)), is_scaled=True)


def _merge_mask_parts(skin_parts: Sequence[Mask], ignore_parts: Sequence[Mask]) -> Mask:
    """Return the union of one image's `skin_parts`, with the pixels that are set in `ignore_parts` as unknown."""
    parts = [*skin_parts, *ignore_parts]
    if len({part.labels.skin_u8.shape for part in parts}) > 1:
        raise SkinsegError("its mask parts differ in size; resize them to one size")
    skin_u8 = np.maximum.reduce([np.zeros_like(parts[0].labels.skin_u8), *(part.labels.skin_u8 for part in skin_parts)])
    unknown_masks = [
        *(~part.labels.get_known_mask() for part in skin_parts),
        *(part.labels.skin for part in ignore_parts),
    ]
    labels = Labels.from_masks(skin_u8, np.logical_or.reduce(unknown_masks))
    return Mask(
        labels, parts[0].encoding, all(part.is_blank for part in parts), all(part.is_oriented for part in parts)
    )


@dataclass(frozen=True)
class Dataset:
    """The directory `images` and the labels at `masks`, which are paired by name and read with `label_options`.

    `image_pattern` and `mask_pattern` are as in `pair_names`. `prediction_names` are predicted masks under `images`,
    which replace the images in pairing. Methods raise SkinsegError for unreadable files and ambiguous labels.
    """

    images: Path
    masks: Path
    label_options: LabelOptions = LabelOptions()  # noqa: RUF009 (a tuple is immutable)
    image_pattern: str | None = None
    mask_pattern: str | None = None
    prediction_names: tuple[str, ...] | None = None

    @cached_property
    def _source(self) -> LabelSource:
        return open_labels(self.masks, self.label_options, self.images, self.mask_pattern)

    @cached_property
    def unchecked_pairing(self) -> Pairing:
        """The result of `pair_files`, without the check that it contains a pair."""
        source, images, images_are_masks = self._source, self._image_names, self.prediction_names is not None
        if source.path.is_dir() and not any(map(parse_label_studio_name, source.names)):
            return pair_names(
                images,
                source.names,
                self.image_pattern,
                self.mask_pattern or get_class_mask_pattern(self.masks),
                is_same_directory=os.path.samefile(self.images, self.masks),
                images_are_masks=images_are_masks,
            )
        selected, classes = select_names(source.names, self.mask_pattern), {}
        if source.path.is_dir():
            masks_by_name = group_masks_by_image(self.masks, list(selected))
            classes = {
                mask: normalise_class_name(fields["label"])
                for mask in selected
                if (fields := parse_label_studio_name(mask))
            }
            images = [image for image in images if not parse_label_studio_name(image)]
        else:
            masks_by_name = {name: [entry] for entry, name in selected.items()}
            if len(masks_by_name) < len(selected):
                raise SkinsegError(f"{source.path}: mask_pattern {self.mask_pattern!r} gives two images the same name")
        with prefix_errors(source.path):
            pairing = pair_exported_names(images, masks_by_name, self.image_pattern, images_are_masks=images_are_masks)
        return pairing._replace(classes=classes)

    @cached_property
    def _image_names(self) -> Sequence[str]:
        if self.prediction_names is not None:
            return self.prediction_names
        return list(list_files(self.images, IMAGE_SUFFIXES, excluded=self.masks))

    @property
    def input_paths(self) -> list[Path]:
        """The files that reading this dataset may open."""
        label_names = list(self._source.names) if self._source.path.is_dir() else []
        if any(map(parse_label_studio_name, label_names)):
            label_names += list_files(self.masks, {".json"})
        image_paths = [self.images / name for name in self._image_names]
        return [self._source.path, *(self.masks / name for name in label_names), *image_paths]

    def pair_files(self) -> Pairing:
        """Return the pairing of images and masks. Raise SkinsegError if it is ambiguous or contains no pair."""
        if not (pairing := self.unchecked_pairing).pairs:
            raise SkinsegError(
                f"none of the {len(pairing.unpaired_images)} files in {self.images} pairs with one of the "
                f"{len(pairing.unpaired_masks)} masks in {self.masks}; check both paths, "
                f"or set {PATTERN_SETTINGS_HINT}"
            )
        return pairing

    def compute_digests(self, pair: Pair) -> tuple[str, str]:
        """Return the digest of the image file of `pair`, and the digest of its labels."""
        return compute_file_digest(self.images / pair.image), self.compute_mask_digest(pair)

    def compute_mask_digest(self, pair: Pair) -> str:
        """Return one digest of all the labels of `pair`."""
        digests = [self._source.compute_digest(name) for name in pair.masks]
        return digests[0] if len(digests) == 1 else compute_json_digest(digests)

    def read_pair(self, pair: Pair) -> tuple[Array, Mask]:
        """Return the image of `pair`, with an alpha channel if it is partly transparent, and its aligned mask."""
        image = load_image(self.images / pair.image, self.label_options.max_megapixels)
        mask = self.read_aligned_mask(pair, image.pixels.shape[:2])
        return image.pixels, mask._replace(warnings=(*image.warnings, *mask.warnings))

    def compute_fingerprints(self, pairs: Sequence[Pair], reporter: Reporter | None = None) -> list[Fingerprint]:
        """Return the fingerprint of each image of `pairs`, with progress on `reporter`. The results are cached."""
        names = [pair.image for pair in pairs if pair.image not in self._fingerprints]
        results = map_in_threads(
            lambda name: compute_fingerprint(self.images / name, self.label_options.max_megapixels), names, prefetch=8
        )
        self._fingerprints.update(
            zip(names, (reporter or Reporter()).track_progress(results, len(names), "comparing images"), strict=True)
        )
        return [self._fingerprints[pair.image] for pair in pairs]

    @cached_property
    def _fingerprints(self) -> dict[str, Fingerprint]:
        return {}

    def read_mask(self, pair: Pair) -> Mask:
        """Return the aligned mask of `pair`. The image is decoded only if it is rotated or not fingerprinted."""
        if pair.image in self._fingerprints and not self._read_exif_orientation(pair):
            return self.read_aligned_mask(pair, self._fingerprints[pair.image].shape)
        return self.read_pair(pair)[1]

    def read_aligned_mask(self, pair: Pair, shape: tuple[int, ...]) -> Mask:
        """Return the mask of `pair` aligned to `shape`, the (H, W) of its oriented image."""
        mask = self.read_raw_mask(pair)
        mask_orientation = self.label_options.orientation
        is_oriented = mask.is_oriented or mask_orientation == "upright"
        exif_orientation = None if is_oriented else self._read_exif_orientation(pair)
        if aligned_mask := _align_mask(mask, shape, exif_orientation, mask_orientation):
            return aligned_mask
        raise self.create_size_error(pair, mask.labels.skin_u8.shape, shape, is_rotated=exif_orientation is not None)

    def create_size_error(
        self, pair: Pair, mask_shape: tuple[int, ...], image_shape: tuple[int, ...], *, is_rotated: bool
    ) -> SkinsegError:
        """Return the error for incompatible shapes in `pair`. `is_rotated` means only the image has an EXIF tag."""
        hint = "resize the mask to the image's size or aspect ratio"
        if is_rotated:
            hint = f"the image has an EXIF orientation and its mask has none: {self.label_options.orientation_hint}"
        elif mask_shape == image_shape[::-1]:
            hint = "check their EXIF orientation"
        return SkinsegError(
            f"{self.masks / pair.masks[0]} is {mask_shape[1]}x{mask_shape[0]} but {self.images / pair.image} is "
            f"{image_shape[1]}x{image_shape[0]}; {hint}"
        )

    def read_raw_mask(self, pair: Pair) -> Mask:
        """Return the mask of `pair` with its parts merged, but not aligned to the image."""
        source, classes = self._paired_mask_directory or self._source, self.unchecked_pairing.classes
        if not any(name in classes for name in pair.masks) and isinstance(pair.mask, str):
            return source.read_mask(pair.mask)
        selection = self._part_classes
        skin_parts = [
            source.read_mask(name) for name in pair.masks if name not in classes or classes[name] in selection.skin
        ]
        ignore_parts = [source.read_mask(name) for name in pair.masks if classes.get(name) in selection.ignore]
        if not skin_parts and not ignore_parts:
            mask = source.read_mask(pair.masks[0])
            return mask._replace(labels=Labels(np.zeros_like(mask.labels.skin_u8)), is_blank=True)
        with prefix_errors(self.images / pair.image):
            merged = _merge_mask_parts(skin_parts, ignore_parts)
        description = f"{merged.encoding.description} ({selection.encoding.description})"
        return merged._replace(encoding=merged.encoding._replace(description=description))

    def _read_exif_orientation(self, pair: Pair) -> int | None:
        """Return the EXIF orientation of the image of `pair` if it is 2 to 8, and otherwise None."""
        # The image has already been decoded, so opening it fails only for a TIFF that Pillow does not support.
        with (
            suppress(SkinsegError),
            open_image(self.images / pair.image, self.label_options.max_megapixels) as (image, _),
        ):
            if isinstance(orientation := read_orientation(image), int) and 2 <= orientation <= 8:
                return orientation
        return None

    @cached_property
    def _paired_mask_directory(self) -> MaskDirectory | None:
        """The label source restricted to the paired files, or None if the labels are not mask files."""
        if not isinstance(self._source, MaskDirectory):
            return None
        options = self.label_options
        if self.unchecked_pairing.classes:
            # Class names select files, so only the other specs apply to pixel values.
            skin, ignore = options.skin, options.ignore
            options = options._replace(
                skin=self._auto_skin if skin.names else skin, ignore=None if ignore and ignore.names else ignore
            )
        else:
            options = apply_label_map(self.masks, options)
        names = [name for pair in self.unchecked_pairing.pairs for name in pair.masks]
        return MaskDirectory(self.masks, names, options)

    @property
    def _auto_skin(self) -> LabelSpec:
        return replace(AUTO, setting=self.label_options.skin.setting)

    @cached_property
    def _part_classes(self) -> ClassSelection:
        skin, ignore = self.label_options.skin, self.label_options.ignore
        options = LabelOptions(skin if skin.names else self._auto_skin, ignore if ignore and ignore.names else None)
        with prefix_errors(f"the names of the masks in {self.masks}"):
            return select_classes(set(self.unchecked_pairing.classes.values()), options)
