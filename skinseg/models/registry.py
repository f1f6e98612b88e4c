"""The registry of built-in model types. A new type needs only an entry in `MODEL_TYPES`.

Estimators and scorers are imported separately and on first use, so that inference imports only what its model needs.
"""

from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

from skinseg.models.base import ModelData, Scorer, create_lut_scorer, is_custom_name

if TYPE_CHECKING:
    from skinseg.models.fitting import Estimator


class ModelType(NamedTuple):
    """The factories of a model type. A type with the default `create_scorer` is stored as a colour lookup table."""

    load_estimator: Callable[[], "Estimator[Any]"]
    create_scorer: Callable[[ModelData], Scorer] = create_lut_scorer

    @property
    def colour_only(self) -> bool:
        """Whether a pixel's score depends only on its colour."""
        return self.create_scorer is create_lut_scorer


def _define_model_type(estimator_name: str, scorer_factory_name: str | None = None) -> ModelType:
    """Return a model type that lazily imports `estimator_name` and `scorer_factory_name`, each `module:[object]`."""
    load_estimator = partial(resolve_name, estimator_name)
    if scorer_factory_name is None:
        return ModelType(load_estimator)
    return ModelType(load_estimator, lambda model_data: resolve_name(scorer_factory_name)(model_data))


MODEL_TYPES = {
    "histogram": _define_model_type("skinseg.models.histogram:DIFFERENCE_ESTIMATOR"),
    "vote": _define_model_type("skinseg.models.vote:"),
    "bayes": _define_model_type("skinseg.models.histogram:BAYES_ESTIMATOR"),
    "superpixel": _define_model_type("skinseg.models.superpixel:", "skinseg.models.superpixel:create_scorer"),
    "network": _define_model_type("skinseg.models.network.fitting:", "skinseg.models.network.scorer:create_scorer"),
}


def get_model_type(model_data: ModelData) -> ModelType:
    """Return the model type of `model_data`, or raise KeyError if it is unknown.

    A custom type is never imported here. It is treated as a lookup table, the only form that opens without its code.
    """
    return MODEL_TYPES["histogram" if is_custom_name(model_data.kind) else model_data.kind]
