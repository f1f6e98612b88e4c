"""Validation of the argument combinations of `skinseg evaluate` and `skinseg.evaluate`."""

from collections.abc import Callable, Collection

_MODEL_ARGUMENTS = ("model", "threshold", "detail")
_GROUPING_ARGUMENTS = ("groups", "by_folder", "by_colour")


def check_arguments(names: Collection[str], format_name: Callable[[str], str] = str) -> None:
    """Raise ValueError if the argument `names` conflict or are incomplete. `format_name` formats them."""
    masks, images, predictions, by_colour = map(format_name, ("masks", "images", "predictions", "by_colour"))
    if "masks" not in names or not {"images", "predictions"} & set(names):
        raise ValueError(f"give {masks} with {images} or {predictions}")
    if "by_colour" in names and "images" not in names:
        raise ValueError(f"{by_colour} needs {images}, also with {predictions}")
    if "predictions" in names and (conflicts := [name for name in _MODEL_ARGUMENTS if name in names]):
        raise ValueError(f"{format_name(conflicts[0])} cannot be used with {predictions}")
    if sum(name in names for name in _GROUPING_ARGUMENTS) > 1:
        raise ValueError(f"give only one of {', '.join(map(format_name, _GROUPING_ARGUMENTS))}")
