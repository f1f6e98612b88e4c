"""The public `Model` class, which wraps the scorer of any model type."""

import os
import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from skinseg._typing import Array, StrPath
from skinseg.core.image import is_bgr, normalise_image
from skinseg.core.model_output import ModelOutput
from skinseg.core.options import MAX_MEGAPIXELS, Box, Options
from skinseg.core.result import Segmentation
from skinseg.models.base import CoarseScorer, FunctionScorer, ModelData, Scorer
from skinseg.models.registry import get_model_type

if TYPE_CHECKING:
    from PIL.Image import Image


class Model:
    """A skin segmentation model, created by `load_model` or `Model.from_function`. It is thread-safe and picklable.

    Attributes
    ----------
    name : str
        The model's name in its file.
    kind : str
        The model type, such as "network" or "bayes".
    finds_faces : bool
        Whether its results include faces, which `part` requires.
    """

    def __init__(self, model_data: ModelData, scorer: Scorer | None = None) -> None:
        self.data, self.name, self.kind = model_data, model_data.name, model_data.kind
        self.colour_only = not scorer and get_model_type(model_data).colour_only
        self.finds_faces = bool(model_data.values.get("faces"))
        self._custom_scorer = scorer
        self._scorer: Scorer = scorer or get_model_type(model_data).create_scorer(model_data)
        self._coarse_scorer = self._scorer if isinstance(self._scorer, CoarseScorer) else None

    @classmethod
    def from_function(cls, score: Callable[[Array], Array], *, name: str | None = None) -> "Model":
        """Create a model from a scoring function.

        Parameters
        ----------
        score : callable
            Maps (H, W, 3) uint8 RGB to (H, W) scores in [0, 1]. A score over 0.5 is skin. It must be thread-safe,
            because `evaluate` and `segment_frames` call it concurrently.
        name : str, optional
            The model's name. The default is the function's name.

        Returns
        -------
        Model

        Raises
        ------
        ValueError
            If `score` is not callable.

        Examples
        --------
        >>> import numpy as np, skinseg
        >>> reddish = skinseg.Model.from_function(lambda rgb: rgb[..., 0] > rgb[..., 2])
        >>> reddish.segment(np.uint8([[[200, 150, 120], [20, 40, 200]]])).mask
        array([[ True, False]])
        """
        if not callable(score):
            raise ValueError(f"score must be a function, not {score!r}")
        name = name or getattr(score, "__name__", type(score).__name__).replace("<lambda>", "function")
        return cls(ModelData(name, "function", {}, {}), FunctionScorer(score))

    def __repr__(self) -> str:
        return f"<skinseg.Model {self.name} ({self.kind})>"

    def __reduce__(self) -> tuple[type["Model"], tuple[Any, ...]]:
        """Pickle the model data instead of a built-in scorer, because an ONNX Runtime session is not picklable."""
        return Model, (self.data, self._custom_scorer)

    def segment(
        self,
        image: "Array | Image | StrPath",
        *,
        channels: str = "rgb",
        threshold: float = 0.5,
        cleanup: bool = False,
        detail: float = 1.0,
        grow: float = 0.0,
        feather: float = 0.0,
        part: str = "all",
        box: tuple[int, int, int, int] | None = None,
    ) -> Segmentation:
        """Segment the skin in one image.

        Parameters
        ----------
        image : array, PIL image or path
            An array is sRGB, as uint8 or as floats in [0, 1], with shape (H, W), (H, W, 3) or (H, W, 4).
        channels : {"rgb", "bgr"}
            The channel order of an array.
        threshold : float
            The mask is `score > threshold`.
        cleanup : bool
            Whether to apply the model's tuned morphological clean-up after thresholding.
        detail : float
            A factor on the network's input size.
        grow : float
            The distance by which the mask is then dilated, as a fraction of sqrt(H * W). A negative value erodes it.
        feather : float
            The distance, in the same unit, over which the matte fades inward.
        part : {"all", "face", "body"}
            The skin to keep.
        box : (x, y, width, height), optional
            The region to segment. Only this region is passed to the model.

        Returns
        -------
        Segmentation

        Raises
        ------
        ValueError
            If the array or an option is invalid.
        SkinsegError
            If the file cannot be read.

        Examples
        --------
        >>> import skimage.data, skinseg
        >>> result = skinseg.load_model().segment(skimage.data.astronaut())
        >>> bool(result.mask[130, 200]), bool(result.mask[400, 200])
        (True, False)
        """
        options = Options(threshold, cleanup, detail, grow, feather, part, box)  # type: ignore[arg-type]
        bgr = is_bgr(channels)
        if not isinstance(image, str | os.PathLike):
            return self.segment_with_options(image, options, bgr=bgr)
        result, messages = self.apply_to_file(image, options)
        for message in messages:
            warnings.warn(message, stacklevel=2)
        return result

    def apply_to_file(
        self,
        source: StrPath | bytes,
        options: Options,
        *,
        max_megapixels: float = MAX_MEGAPIXELS,
        name: str | None = None,
        needs_colours: bool = True,
    ) -> tuple[Segmentation, list[str]]:
        """Decode and segment the path or file content `source`, and return the result and the decoder's warnings.

        A large JPEG is always scored from a downscaled decode, so its mask does not depend on `needs_colours`, which
        adds a full-size decode for the result's pixels. Raises SkinsegError if the file, called `name` in the message,
        is unreadable or exceeds `max_megapixels`.
        """
        from skinseg.io.image.reader import load_image

        decoded = load_image(
            source, max_megapixels, name=name, downscale_policy=partial(self.get_downscale_factor, options)
        )
        if not (self._coarse_scorer and decoded.downscale_factor > 1 and needs_colours):
            return self.segment_with_options(
                decoded.pixels, options, downscale_factor=decoded.downscale_factor
            ), decoded.warnings
        output = self._coarse_scorer.score_downscaled(decoded.pixels, decoded.downscale_factor, False, options.detail)
        pixels = normalise_image(load_image(source, max_megapixels, name=name).pixels)
        return Segmentation(pixels, output, options, self.data.cleanup), decoded.warnings

    def get_downscale_factor(self, options: Options, width: int, height: int) -> int:
        """Return the factor by which a `width` x `height` image may be downscaled for segmentation with `options`.

        The scorer downscales by this factor anyway, so the mask loses no detail.
        """
        if options.box or not self._coarse_scorer:
            return 1
        return self._coarse_scorer.get_downscale_factor(width, height, options.detail)

    def segment_with_options(
        self, image: "Array | Image", options: Options, *, bgr: bool = False, downscale_factor: int = 1
    ) -> Segmentation:
        """Segment `image` with validated `options`. `bgr` gives an array's channel order; errors are as in `segment`.

        If `image` was downscaled by a `downscale_factor` over 1, the result has the original size, but its outputs
        that need pixel colours are unavailable.
        """
        if hasattr(image, "getbands"):
            from skinseg.io.image.reader import read_image

            image, bgr = read_image(cast("Image", image)), False
        pixels = normalise_image(image)
        if self._coarse_scorer and downscale_factor > 1:
            output = self._coarse_scorer.score_downscaled(pixels.colours, downscale_factor, bgr, options.detail)
        elif options.box:
            output = self._score_box(pixels.colours, options.box, bgr, options.detail)
        else:
            output = self._scorer(pixels.colours, bgr, options.detail)
        return Segmentation(pixels, output, options, self.data.cleanup)

    def _score_box(self, image: Array, box: Box, bgr: bool, detail: float) -> ModelOutput:
        height, width = image.shape[:2]
        if not (clipped_box := box.intersect(Box.from_shape(image.shape))).area:
            raise ValueError(f"the box {','.join(map(str, box))} lies outside the {width}x{height} image")
        output = self._scorer(np.ascontiguousarray(image[clipped_box.slices]), bgr, detail)
        skin = np.zeros((height, width), np.uint8)
        skin[clipped_box.slices] = output.skin
        faces = [
            face_maps._replace(box=face_maps.box.translate(clipped_box.x, clipped_box.y)) for face_maps in output.faces
        ]
        return ModelOutput(skin, faces)
