"""Custom model types, which users implement and a config names as `module:Class`."""

import hashlib
import inspect
import os
from abc import abstractmethod
from collections.abc import Iterator
from functools import cache, partial
from typing import ClassVar, NamedTuple

import cv2
import numpy as np

from skinseg._typing import Array
from skinseg.core.lut import build_lut
from skinseg.core.model_output import ModelOutput
from skinseg.exceptions import SkinsegError
from skinseg.models.base import FunctionScorer, ModelData
from skinseg.models.fitting import (
    ModelSettings,
    Subset,
    TrainingContext,
    TuningContext,
    TuningResult,
    find_score_threshold,
)
from skinseg.models.plugins import import_object
from skinseg.models.registry import ModelType

_THRESHOLD_KEY = "cut_level"
_COLOUR_ONLY_KEY = "colour_only"


class LabelledImage(NamedTuple):
    """A training example. `image` is (H, W, 3) uint8 RGB; `skin` and `known` are (H, W) bool.

    `skin` is False wherever `known` is False.
    """

    image: Array
    skin: Array
    known: Array


class TrainingImages:
    """An iterable of `LabelledImage`. Each iteration reads from disk, so memory use is independent of its length."""

    def __init__(self, subset: Subset) -> None:
        self._subset = subset

    def __len__(self) -> int:
        return len(self._subset.names)

    def __iter__(self) -> Iterator[LabelledImage]:
        return self._subset.map(lambda image, labels: LabelledImage(image, labels.skin, labels.get_known_mask()))


class OwnKind(ModelSettings):
    """Base class of custom model types. A subclass implements `train` and `score`.

    Annotated attributes become config keys. The threshold and the clean-up are tuned automatically.

    Attributes
    ----------
    colour_only : bool
        Set it to True if a pixel's score depends only on its colour. The model is then stored as a lookup table,
        so it can be a member of a vote, and it loads without the subclass.

    Examples
    --------
    >>> import numpy as np, skinseg
    >>> class NearMean(skinseg.OwnKind):
    ...     spread: float = 40.0
    ...     def train(self, photos):
    ...         return {"mean": np.concatenate([photo.image[photo.skin] for photo in photos]).mean(axis=0)}
    ...     def score(self, arrays, image):
    ...         return np.exp(-np.linalg.norm(image - arrays["mean"], axis=2) / self.spread)
    >>> NearMean(kind="mine:NearMean").score({"mean": np.array([9, 9, 9])}, np.full((1, 1, 3), 9))
    array([[1.]])
    """

    colour_only: ClassVar[bool] = False
    start_key: ClassVar[str] = ""

    @abstractmethod
    def train(self, photos: TrainingImages) -> dict[str, Array]:
        """Fit the model to `photos`, and return named numeric arrays. Only these arrays are stored."""

    @abstractmethod
    def score(self, arrays: dict[str, Array], image: Array) -> Array:
        """Return (H, W) skin scores in [0, 1] for the (H, W, 3) uint8 RGB `image`.

        `arrays` is the result of `train`. The method must be thread-safe.
        """

    def compute_code_digest(self) -> str:
        return _compute_source_digest(type(self))


@cache
def _compute_source_digest(model_class: type) -> str:
    """Return the SHA-256 of the module that defines `model_class`, cached so that it matches the imported code.

    If the source is unavailable, the digest is random, so stored results are always stale.
    """
    try:
        return hashlib.sha256(inspect.getsource(inspect.getmodule(model_class) or model_class).encode()).hexdigest()
    except (OSError, TypeError):
        return os.urandom(32).hex()


class CustomScorer(NamedTuple):
    """Rescales the scores of a custom model so that `threshold_u8` maps to 127, the highest non-skin score."""

    settings: OwnKind
    arrays: dict[str, Array]
    threshold_u8: int = 127

    def __call__(self, image: Array, bgr: bool, detail: float, /) -> ModelOutput:
        scores_u8 = FunctionScorer(partial(self.settings.score, self.arrays))(image, bgr, detail).skin
        rescaling_lut = np.interp(
            np.arange(256), [0, self.threshold_u8, self.threshold_u8 + 1, 255], [0, 127, 128, 255]
        )
        return ModelOutput(cv2.LUT(scores_u8, rescaling_lut.astype(np.uint8)))


def create_custom_scorer(model_class: type[OwnKind], model_data: ModelData) -> CustomScorer:
    """Return the scorer of `model_data`. Raises ValueError if its values are not valid for `model_class`."""
    config_values = {key: value for key, value in model_data.values.items() if key != _THRESHOLD_KEY}
    settings = model_class.model_validate({"kind": model_data.kind, **config_values})
    return CustomScorer(settings, model_data.arrays, int(model_data.values[_THRESHOLD_KEY]))


class _CustomEstimator:
    def __init__(self, model_class: type[OwnKind]) -> None:
        self.Settings = model_class

    def train_model(self, settings: OwnKind, training: TrainingContext, /) -> dict[str, Array]:
        arrays = settings.train(TrainingImages(training.subset))
        if not isinstance(arrays, dict) or any(np.asarray(array).dtype.hasobject for array in arrays.values()):
            raise SkinsegError(
                "train must return a dict of arrays without dtype object, because models are not pickled"
            )
        return {name: np.asarray(array) for name, array in arrays.items()}

    def tune_model(self, settings: OwnKind, trained_arrays: dict[str, Array], tuning: TuningContext, /) -> TuningResult:
        try:
            threshold_u8, loss = find_score_threshold(CustomScorer(settings, trained_arrays), tuning)
        except ValueError as error:
            raise SkinsegError(f"score: {error}") from error
        values = settings.model_dump(mode="json", exclude={"kind"}) | {_THRESHOLD_KEY: threshold_u8}
        if not settings.colour_only:
            return TuningResult(values, trained_arrays, loss)
        scorer = CustomScorer(settings, trained_arrays, threshold_u8)
        table = build_lut(lambda *rgb: scorer(np.dstack(np.broadcast_arrays(*rgb)).astype(np.uint8), False, 1).skin)
        return TuningResult(values | {_COLOUR_ONLY_KEY: True}, {"table": table}, loss)


def import_model_type(name: str) -> ModelType:
    """Return the model type for `name`, which has the form `module:Class`.

    Raises ValueError if the import fails or the class is not a concrete subclass of `OwnKind`.
    """
    model_class = import_object(name)
    if not (isinstance(model_class, type) and issubclass(model_class, OwnKind)) or inspect.isabstract(model_class):
        raise ValueError(f"{name} must be a subclass of skinseg.OwnKind, with the methods train and score")
    load_estimator = partial(_CustomEstimator, model_class)
    if model_class.colour_only:
        return ModelType(load_estimator)
    return ModelType(load_estimator, partial(create_custom_scorer, model_class))
