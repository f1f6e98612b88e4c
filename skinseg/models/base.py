"""The scorer interface that every model type implements, and the scorers for a function and for a lookup table."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from skinseg._typing import Array
from skinseg.core.lut import COLOUR_COUNT, apply_lut
from skinseg.core.model_output import ModelOutput
from skinseg.core.morphology import CleanupSizes


class ModelData(NamedTuple):
    """The stored content of one model. `values` is JSON-serialisable, and `digest` is a hash of the content."""

    name: str
    kind: str
    values: dict[str, Any]
    arrays: dict[str, Array]
    cleanup: CleanupSizes = CleanupSizes()
    digest: str = ""


class Scorer(Protocol):
    def __call__(self, image: Array, bgr: bool, detail: float, /) -> ModelOutput:
        """Return the scores of the (H, W, 3) uint8 `image`, which is BGR if `bgr` and otherwise RGB.

        `detail` multiplies a network's input size. Implementations must be thread-safe.
        """


@runtime_checkable
class CoarseScorer(Protocol):
    """A scorer that downscales large images, and therefore also accepts an image that is already downscaled."""

    def get_downscale_factor(self, width: int, height: int, detail: float, /) -> int:
        """Return the downscale factor, a power of two, for an image of `width` x `height` pixels at `detail`."""

    def score_downscaled(self, image: Array, downscale_factor: int, bgr: bool, detail: float, /) -> ModelOutput:
        """Return the scores at the original size, which is `downscale_factor` times the size of `image`."""


def is_custom_name(name: str) -> bool:
    """Return whether `name`, of a model type or a colour space, has the form `module:object`."""
    return ":" in name


class FunctionScorer(NamedTuple):
    """Adapts `score`, a function from (H, W, 3) uint8 RGB to (H, W) values in [0, 1], to `Scorer`."""

    score: Callable[[Array], Array]

    def __call__(self, image: Array, bgr: bool, detail: float, /) -> ModelOutput:
        # Pass a copy, because the function may modify its argument.
        scores = np.asarray(self.score(np.array(image[..., ::-1] if bgr else image, order="C")))
        if scores.shape != image.shape[:2] or scores.dtype.kind not in "biuf":
            raise ValueError(
                f"the function must return numbers of shape {image.shape[:2]}, "
                f"not {scores.dtype} of shape {scores.shape}"
            )
        if not 0 <= scores.min() <= scores.max() <= 1:
            raise ValueError(f"the function must return scores on 0 to 1, not on {scores.min():g} to {scores.max():g}")
        # Halves round down, so that a score of exactly 0.5 is not skin.
        return ModelOutput(np.ceil(scores * 255.0 - 0.5).astype(np.uint8))


def create_lut_scorer(model_data: ModelData) -> Scorer:
    """Return a scorer for the colour lookup table in `model_data`. Raises ValueError if the table is malformed."""
    table = model_data.arrays["table"]
    if table.shape != (COLOUR_COUNT,) or table.dtype != np.uint8:
        raise ValueError(
            f"the lookup table must be {COLOUR_COUNT} uint8 values, not {table.dtype} of shape {table.shape}"
        )
    return lambda image, bgr, _detail: ModelOutput(apply_lut(table, image, bgr=bgr))
