"""The interface of every label format, and the options and class selection that labels are read with."""

from collections.abc import Collection, Mapping, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from skinseg.core.labels import Labels
from skinseg.core.options import MAX_MEGAPIXELS
from skinseg.datasets.label_spec import AUTO, LabelSpec
from skinseg.exceptions import SkinsegError, format_examples, suggest_name
from skinseg.io.filesystem import normalise_name

# Whether masks match the images after ("upright") or before ("stored") their EXIF orientation is applied.
MaskOrientation = Literal["auto", "upright", "stored"]


class EncodingType(Enum):
    INTENSITY = auto()
    LABEL = auto()
    COLOUR = auto()
    CLASS = auto()


class Encoding(NamedTuple):
    """How a file encodes skin pixels. `description` is shown to users and stored in `split.json`."""

    type: EncodingType
    description: str


class LabelOptions(NamedTuple):
    """The options for reading labels. `section` is the config section that error messages name for them."""

    skin: LabelSpec = AUTO
    ignore: LabelSpec | None = None
    orientation: MaskOrientation = "auto"
    max_megapixels: float = MAX_MEGAPIXELS
    section: str = "data"

    @property
    def orientation_hint(self) -> str:
        """The error hint for a mask with an ambiguous orientation."""
        return (
            f"set {self.section}.mask_orientation (--mask-orientation) to upright if the masks were drawn on the "
            "images with the EXIF orientation applied, or to stored if without it"
        )


class Mask(NamedTuple):
    """The labels of one image, and the `warnings` from reading the labels and the image.

    `is_blank`: the file is uniform or has no annotation. `is_oriented`: it is known to match the image with its EXIF
    orientation applied. `is_scaled`: it was resized to the image. `has_ambiguous_orientation`: it might need a
    rotation, so all its pixels are unknown.
    """

    labels: Labels
    encoding: Encoding
    is_blank: bool
    is_oriented: bool = False
    is_scaled: bool = False
    has_ambiguous_orientation: bool = False
    warnings: tuple[str, ...] = ()


class LabelSource(Protocol):
    """The labels in the file or directory `path`. `names` are relative paths, which are paired with the images."""

    path: Path

    @property
    def names(self) -> Sequence[str]:
        """The names that `read_mask` accepts."""

    def read_mask(self, name: str) -> Mask:
        """Return the mask of the entry `name`. Raise SkinsegError if it is unreadable or ambiguous."""

    def compute_digest(self, name: str) -> str:
        """Return a digest of the labels of the entry `name`."""


# Class names that labelme reserves. Other tools follow the same convention.
_BACKGROUND_CLASSES = {"background", "_background_", "__background__"}
_IGNORE_CLASSES = {"__ignore__"}
_MAX_LISTED_CLASSES = 30


class ClassSelection(NamedTuple):
    skin: frozenset[str]
    ignore: frozenset[str]

    @property
    def encoding(self) -> Encoding:
        """A description of the selected classes."""
        return Encoding(EncodingType.CLASS, f"class {', '.join(sorted(self.skin)) or 'skin'}")


def normalise_class_name(text: object) -> str:
    """Return `text` as a case-folded, stripped class name."""
    return normalise_name(str(text)).strip()


def select_classes(
    class_names: Collection[str], options: LabelOptions, class_ids: Mapping[int, str] | None = None
) -> ClassSelection:
    """Return the skin and ignore classes that `options` selects from `class_names`. `class_ids` maps ids to names.

    `auto` selects the only foreground class. Raises SkinsegError if there are several, or if a class does not exist.
    """

    def resolve_names(spec: LabelSpec | None) -> frozenset[str]:
        if spec is None:
            return frozenset()
        raw_names = [(class_ids or {}).get(label, str(label)) for label in spec.labels] or spec.names or [str(spec)]
        names = [normalise_class_name(name) for name in raw_names]
        for name in names:
            if name not in class_names:
                hint = suggest_name(name, sorted(class_names)[:_MAX_LISTED_CLASSES])
                raise SkinsegError(f"no class is named '{name}'; {hint}")
        return frozenset(names)

    ignore = resolve_names(options.ignore) | _IGNORE_CLASSES
    if options.skin != AUTO:
        return ClassSelection(resolve_names(options.skin), ignore)
    if len(candidates := set(class_names) - _BACKGROUND_CLASSES - ignore) > 1:
        raise create_multiple_classes_error(candidates, options.skin)
    return ClassSelection(frozenset(candidates), ignore)


def create_multiple_classes_error(names: Collection[str], skin: LabelSpec) -> SkinsegError:
    """Return the error for a `skin` spec of `auto` that could select any of the classes `names`."""
    return SkinsegError(
        f"there are several classes ({format_examples(sorted(names), _MAX_LISTED_CLASSES)}); set {skin.setting} to a "
        "comma-separated list of the skin classes"
    )
