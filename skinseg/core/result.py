"""The result of segmenting one image."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import cv2
import numpy as np

from skinseg._typing import Array
from skinseg.core.faces import Face, compute_region, find_faces
from skinseg.core.image import ImageData
from skinseg.core.model_output import NON_SKIN_PARTS, SCORE_LUT, ModelOutput, apply_threshold
from skinseg.core.morphology import CleanupSizes, clean_mask, grow_mask
from skinseg.core.options import PARTS, Box, Options, check_part

_MIN_FEATHER = 0.001
NO_FACES_MESSAGE = "this model finds skin but not faces; use the bundled network, or one fine-tuned from it"


@dataclass(eq=False, repr=False)
class Segmentation:
    """The result of `Model.segment`. `score`, `faces` and the mattes are computed on first access.

    Attributes
    ----------
    mask : ndarray
        (H, W) bool skin mask. It is false on transparent pixels, and outside the requested `part` and `box`.
    levels : ndarray
        (H, W) uint8 score, where 255 represents 1. It is 0 on the same excluded pixels.
    """

    image_data: ImageData
    model_output: ModelOutput
    options: Options
    cleanup: CleanupSizes
    mask: Array = field(init=False)
    levels: Array = field(init=False)

    def __post_init__(self) -> None:
        self.levels = self._restrict_to_valid_mask(self.model_output.skin)
        self.mask = apply_threshold(self.levels, self.options.threshold)
        if self.options.cleanup:
            self.mask = self._restrict_to_valid_mask(clean_mask(self.mask, self.cleanup))
        if self.options.grow:
            self.mask = self._restrict_to_valid_mask(grow_mask(self.mask, self.options.grow))

    def __repr__(self) -> str:
        return f"<skinseg.Segmentation {self.mask.shape[1]}x{self.mask.shape[0]}, {self.mask.mean():.1%} skin>"

    def recompute_result(self, *, options: Options | None = None, skin: "Array | None" = None) -> "Segmentation":
        """Return the result for new `options` or a new (H, W) uint8 score `skin`, without running the model again."""
        model_output = self.model_output if skin is None else self.model_output._replace(skin=skin)
        return replace(self, model_output=model_output, options=options or self.options)

    @cached_property
    def score(self) -> Array:
        """The (H, W) float32 skin score in [0, 1]. 0.5 is the tuned operating point."""
        return cv2.LUT(self.levels, SCORE_LUT)

    def part(self, name: str) -> Array:
        """Return the mask of one part.

        Parameters
        ----------
        name : {"all", "face", "body", "brows", "eyes", "lips", "beard", "hair", "clothes"}
            "all" is `mask`, which "face" (with the ears) and "body" (with the neck) partition. The other parts are
            disjoint from the skin and from each other.

        Returns
        -------
        ndarray
            (H, W) bool.

        Raises
        ------
        ValueError
            If `name` is unknown, or the model does not detect that part.
        """
        check_part(name, (*PARTS, *NON_SKIN_PARTS))
        if name in NON_SKIN_PARTS:
            if not self.model_output.faces or self.model_output.faces[0].parts is None:
                raise ValueError(f"this model does not find {name}; use network-large")
            skin = self.mask | apply_threshold(self.model_output.skin, self.options.threshold)
            return np.logical_and.reduce([self._compute_region(name) & ~skin, *self._get_limit_masks()])
        if name == "all":
            return self.mask
        return self.mask & (self._face_region if name == "face" else ~self._face_region)

    @cached_property
    def faces(self) -> list[Face]:
        """The detected faces, largest first. Raises ValueError if the model does not detect faces."""
        self._require_faces()
        return find_faces(self.model_output.faces, self.mask)

    @cached_property
    def matte_levels(self) -> Array:
        """`matte` times 255, as uint8."""
        from skinseg.core.matting import estimate_matte
        from skinseg.core.visualisation import feather_mask

        # A grown or feathered edge no longer coincides with an image edge, so matting does not apply.
        if self.options.grow or self.options.feather:
            return feather_mask(self.mask, max(self.options.feather, _MIN_FEATHER))
        return self._restrict_to_valid_mask(estimate_matte(self.image_data.colours, self.levels, self.mask))

    @cached_property
    def matte(self) -> Array:
        """The (H, W) float32 alpha matte in [0, 1]: 1 inside the skin, with soft transitions at image edges.

        The first access reads the input image, so it must precede any in-place change to that image.
        """
        return cv2.LUT(self.matte_levels, SCORE_LUT)

    def _require_faces(self) -> None:
        if not self.model_output.faces:
            raise ValueError(NO_FACES_MESSAGE)

    @cached_property
    def _face_region(self) -> Array:
        self._require_faces()
        return self._compute_region("face")

    def _compute_region(self, part: str) -> Array:
        return compute_region(self.model_output.faces, part, Box.from_shape(self.model_output.skin.shape))

    def _get_limit_masks(self) -> list[Array]:
        """Return the masks of the opaque pixels and of the box, where they apply."""
        limits = [] if self.image_data.opaque is None else [self.image_data.opaque]
        if self.options.box:
            limits.append(np.zeros(self.model_output.skin.shape, bool))
            limits[-1][self.options.box.intersect(Box.from_shape(self.model_output.skin.shape)).slices] = True
        return limits

    @cached_property
    def _valid_mask(self) -> "Array | None":
        limits = self._get_limit_masks()
        if self.options.part != "all":
            limits.append(self._face_region if self.options.part == "face" else ~self._face_region)
        return np.logical_and.reduce(limits) if limits else None

    def _restrict_to_valid_mask(self, array: Array) -> Array:
        return array if self._valid_mask is None else array * self._valid_mask
