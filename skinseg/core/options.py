"""Validated segmentation options, and `Box`. The module imports no array library, so that `--help` starts quickly."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import NamedTuple

MAX_MEGAPIXELS = 250.0
PARTS = ("all", "face", "body")
OPTION_RANGES = {"threshold": (0, 1), "detail": (0.25, 4), "grow": (-1, 1), "feather": (0, 1)}


class Box(NamedTuple):
    """A rectangle in pixels of the image after EXIF orientation.

    Attributes
    ----------
    x, y : int
        Column and row of the top-left pixel.
    width, height : int
        Size in pixels.
    """

    x: int
    y: int
    width: int
    height: int

    @property
    def slices(self) -> tuple[slice, slice]:
        """The row and column slices that index the box in an array."""
        return slice(self.y, self.y + self.height), slice(self.x, self.x + self.width)

    def intersect(self, other: "Box") -> "Box":
        """Return the intersection with `other`. Its area is 0 if the boxes are disjoint."""
        x, y = max(self.x, other.x), max(self.y, other.y)
        right = min(self.x + self.width, other.x + other.width)
        bottom = min(self.y + self.height, other.y + other.height)
        return Box(x, y, max(right - x, 0), max(bottom - y, 0))

    def rescale(self, source: "Box", target: "Box") -> "Box":
        """Return the box under the scaling and translation that maps `source` onto `target`."""
        left, right = (round((x - source.x) * target.width / source.width) for x in (self.x, self.x + self.width))
        top, bottom = (round((y - source.y) * target.height / source.height) for y in (self.y, self.y + self.height))
        return Box(target.x + left, target.y + top, right - left, bottom - top)

    def translate(self, dx: int, dy: int) -> "Box":
        """Return the box shifted right by `dx` and down by `dy` pixels."""
        return Box(self.x + dx, self.y + dy, self.width, self.height)

    def expand(self, margin: int) -> "Box":
        """Return the box extended by `margin` pixels on each side. A negative margin shrinks it, to size 0 at most."""
        return Box(self.x - margin, self.y - margin, *(max(size + 2 * margin, 0) for size in self[2:]))

    @property
    def area(self) -> int:
        """The area in pixels."""
        return self.width * self.height

    @classmethod
    def from_shape(cls, shape: tuple[int, ...]) -> "Box":
        """Return the box that covers an array of `shape` (H, W, ...)."""
        return cls(0, 0, shape[1], shape[0])


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `Model.segment`, which documents them. An invalid value raises ValueError."""

    threshold: float = 0.5
    cleanup: bool = False
    detail: float = 1.0
    grow: float = 0.0
    feather: float = 0.0
    part: str = "all"
    box: Box | None = None

    def __post_init__(self) -> None:
        for name, (low, high) in OPTION_RANGES.items():
            value = getattr(self, name)
            if not (isinstance(value, Real) and low <= float(value) <= high):
                raise ValueError(f"{name} must be from {low} to {high}, not {value!r}")
        check_part(self.part)
        if self.box is not None:
            object.__setattr__(self, "box", _parse_box(self.box))


def check_part(part: str, choices: tuple[str, ...] = PARTS) -> None:
    """Raise ValueError if `part` is not one of `choices`."""
    if part not in choices:
        raise ValueError(f"part must be one of {', '.join(choices)}, not {part!r}")


def _parse_box(box: Box) -> Box:
    values = list(box) if hasattr(box, "__len__") else []
    if len(values) != 4 or not all(isinstance(value, Integral) for value in values) or min(values[2:]) < 1:
        raise ValueError(f"box must be four integers (x, y, width, height) with a positive size, not {box!r}")
    return Box(*map(int, values))
