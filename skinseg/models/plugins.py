"""Resolving the objects and colour spaces that a config names as `module:object`.

Names in a stored model are never imported.
"""

import hashlib
import importlib
import os
import pkgutil
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from skinseg._typing import Array
from skinseg.core.colour_spaces import COLOUR_SPACES, Axes, ColourSpace
from skinseg.exceptions import format_error, suggest_name
from skinseg.models.base import is_custom_name


def import_object(name: str) -> Any:
    """Return the object that `name`, of the form `module:object`, refers to. Raises ValueError if the import fails.

    The module is searched for in the working directory and on `sys.path`, to which the caller adds the config's
    directory.
    """
    sys.path.insert(0, working_directory := os.getcwd())
    importlib.invalidate_caches()
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:  # The user's module can raise anything.
        raise ValueError(
            f"cannot import {name} ({type(error).__name__}: {format_error(error)}); expected module:object, "
            "where the module is installed or in the directory of the config"
        ) from error
    finally:
        sys.path.remove(working_directory)


FeatureFunction = Callable[[Array, Array, Array], Axes]
# Channel values at which a colour space is sampled. A step of 5 includes greys and the corners of the RGB cube.
_SAMPLE_VALUES = np.arange(0, 256, 5, dtype=np.int32)


def resolve_colour_space(name: str) -> ColourSpace:
    """Return the colour space `name`, which is built in or has the form `module:function`.

    A custom function maps red, green and blue to one to three axes in [0, 1], like those in `colour_spaces`.
    Raises ValueError if the name is unknown or the function is invalid.
    """
    if is_custom_name(name):
        imported = import_object(name)
        return imported if isinstance(imported, ColourSpace) else _build_custom_space(name, imported)
    if name.lower() not in COLOUR_SPACES:
        raise ValueError(f"no colour space '{name}'; {suggest_name(name, COLOUR_SPACES)}, or use module:function")
    return COLOUR_SPACES[name.lower()]


@cache
def compute_colour_space_digest(features: FeatureFunction) -> str:
    """Return the SHA-256 of sampled outputs of `features`, which also reflects edits to the functions that it calls."""
    return hashlib.sha256(_sample_features(features).astype(np.float32).tobytes()).hexdigest()


def _sample_features(features: FeatureFunction) -> Array:
    return np.array(features(*(axis.ravel() for axis in np.meshgrid(*[_SAMPLE_VALUES] * 3))), np.float64)


@cache
def _build_custom_space(name: str, function: FeatureFunction) -> ColourSpace:
    """Return the colour space `name` of `function`. Raise ValueError unless it samples to 1 to 3 arrays in [0, 1]."""

    def compute_features(red: Array, green: Array, blue: Array) -> Axes:
        # Broadcast so that `function` receives equal shapes. Clip because only the sampled colours were validated.
        with np.errstate(all="ignore"):
            return tuple(
                np.clip(np.nan_to_num(axis), 0, 1) for axis in function(*np.broadcast_arrays(red, green, blue))
            )

    try:
        with np.errstate(all="ignore"):
            values = _sample_features(function)
    except Exception as error:  # The user's function can raise anything.
        raise ValueError(f"{name}(red, green, blue) failed: {format_error(error)}") from error
    if values.shape not in [(axis_count, len(_SAMPLE_VALUES) ** 3) for axis_count in (1, 2, 3)]:
        raise ValueError(f"{name} must return a tuple of one to three arrays, each of the shape of red")
    if not -1e-6 <= values.min() <= values.max() <= 1 + 1e-6:
        raise ValueError(
            f"{name} must give values on 0 to 1 for every colour, including black, "
            f"not {values.min():g} to {values.max():g}"
        )
    return ColourSpace(compute_features, tuple(f"axis {index + 1}" for index in range(len(values))))
