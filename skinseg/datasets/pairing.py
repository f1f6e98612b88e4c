"""Pairing images with their masks by file name."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from skinseg.datasets.name_matching import NameIndex
from skinseg.exceptions import SkinsegError
from skinseg.io.filesystem import normalise_name

_MASK_AFFIX = re.compile(r"^(mask|gt)[-_]|[-_.](gt|mask|s|m|an|ann|seg|label|labels)$")
_IMAGE_AFFIX = re.compile(r"[-_](raw|img|image)$")
_SEPARATOR = re.compile(r"[-_. /]+")
PATTERN_SETTINGS_HINT = "data.image_pattern and data.mask_pattern (--image-pattern, --mask-pattern)"


class Pair(NamedTuple):
    """Paths relative to the image directory and to the label source. A tuple in `mask` lists the parts of one mask."""

    image: str
    mask: str | tuple[str, ...]

    @property
    def masks(self) -> tuple[str, ...]:
        """The names of the pair's masks."""
        return (self.mask,) if isinstance(self.mask, str) else self.mask


class Pairing(NamedTuple):
    """`classes` maps each mask part to the class in its file name, or to "mask" if the name contains none."""

    pairs: list[Pair]
    unpaired_images: list[str]
    unpaired_masks: list[str]
    classes: dict[str, str]


class _ParsedName(NamedTuple):
    """A file's path, with the normalised directory and stem that pairing compares."""

    path: str
    directory: str
    stem: str


def get_pairing_stem(path: str) -> str:
    """Return the normalised stem of `path`, without a mask affix such as `_gt`."""
    return _MASK_AFFIX.sub("", normalise_name(posixpath.splitext(posixpath.basename(path))[0]), count=1)


def strip_mask_affix(path: str) -> str:
    """Return `path` with its file name replaced by its pairing stem."""
    return posixpath.join(posixpath.dirname(path), get_pairing_stem(path))


def has_mask_affix(path: str) -> bool:
    """Return whether `path` has a mask affix, or an extension that only label files have."""
    stem, suffix = posixpath.splitext(normalise_name(posixpath.basename(path)))
    return suffix in (".mat", ".json") or bool(_MASK_AFFIX.search(stem))


def _strip_leading_zeros(text: str) -> str:
    return re.sub(r"(?<!\d)0+(?=\d)", "", text)


def pair_names(
    image_files: Sequence[str],
    mask_files: Sequence[str],
    image_pattern: str | None = None,
    mask_pattern: str | None = None,
    *,
    is_same_directory: bool = False,
    images_are_masks: bool = False,
) -> Pairing:
    """Pair the relative paths `image_files` and `mask_files`. Raise SkinsegError if a pairing is ambiguous.

    `image_pattern` and `mask_pattern` filter the paths, and the text that their `*` wildcards match is compared.
    `is_same_directory` means that the lists overlap, and `images_are_masks` that `image_files` are predicted masks.
    """
    images = _parse_names(image_files, image_pattern)
    masks = _parse_names(mask_files, mask_pattern, {image.directory for image in images})
    if is_same_directory:
        if not mask_pattern and image_pattern:
            image_paths = {image.path for image in images}
            masks = [mask for mask in masks if mask.path not in image_paths]
        elif not mask_pattern:
            masks = [mask for mask in masks if has_mask_affix(mask.path)]
        mask_paths = {mask.path for mask in masks}
        images = [image for image in images if image.path not in mask_paths]
    # Files in a directory that both trees contain pair only within it. Otherwise a file whose counterpart is missing
    # would pair with a file of the same name in another directory.
    shared_directories = {image.directory for image in images} & {mask.directory for mask in masks}
    affix = _MASK_AFFIX if images_are_masks else _IMAGE_AFFIX
    masks_by_image: dict[str, list[str]] = defaultdict(list)
    paired_masks: set[str] = set()
    classes: dict[str, str] = {}
    # The passes are ordered from strict to lenient, and each considers only the files that are still unpaired.
    for normalise, match_parts in ((str, False), (_strip_leading_zeros, False), (_strip_leading_zeros, True)):
        unpaired_images = [image for image in images if image.path not in masks_by_image]
        index = _ImageIndex(unpaired_images, normalise, affix, shared_directories)
        for mask in [mask for mask in masks if mask.path not in paired_masks]:
            for candidate, class_name in _split_part_name(mask) if match_parts else [(mask, "")]:
                if image_path := index.find_best_match(candidate):
                    if match_parts:
                        classes[mask.path] = class_name
                    elif masks_by_image[image_path]:
                        raise SkinsegError(
                            f"{image_path} has two masks, {masks_by_image[image_path][0]} and {mask.path}; "
                            f"remove one, or set {PATTERN_SETTINGS_HINT}"
                        )
                    masks_by_image[image_path].append(mask.path)
                    paired_masks.add(mask.path)
                    break
    return Pairing(
        _create_pairs(masks_by_image),
        [image.path for image in images if image.path not in masks_by_image],
        [mask.path for mask in masks if mask.path not in paired_masks],
        classes,
    )


def pair_exported_names(
    image_files: Sequence[str],
    masks_by_name: Mapping[str, Sequence[str]],
    image_pattern: str | None = None,
    *,
    images_are_masks: bool = False,
) -> Pairing:
    """Pair `image_files` with `masks_by_name`, the masks that a label file assigns to image names.

    Raises SkinsegError for a name that does not match exactly one image. An unmatched name is allowed if
    `image_pattern` excludes its image, or if `images_are_masks`, since a prediction may be missing.
    """
    images = _parse_names(image_files, image_pattern)
    affix = _MASK_AFFIX if images_are_masks else _IMAGE_AFFIX
    index = NameIndex([(image.path, posixpath.join(image.directory, affix.sub("", image.stem))) for image in images])
    excluded = NameIndex([(path,) for path in sorted(set(image_files).difference(index.paths))])
    resolved = index.resolve_exported_names(
        list(masks_by_name), lambda name: images_are_masks or bool(excluded.find_matches(name))
    )
    masks = {index.paths[image_index]: masks_by_name[name] for image_index, name in resolved.items()}
    return Pairing(
        _create_pairs(masks),
        [path for path in index.paths if path not in masks],
        [mask for name in sorted(masks_by_name.keys() - resolved.values()) for mask in masks_by_name[name]],
        {},
    )


def select_names(paths: Sequence[str], pattern: str | None) -> dict[str, str]:
    """Map each of the `paths` that matches `pattern` to the name that the `*` wildcards capture."""
    return {
        name.path: posixpath.join(name.directory, name.stem) if pattern else name.path
        for name in _parse_names(paths, pattern)
    }


def _create_pairs(masks: Mapping[str, Sequence[str]]) -> list[Pair]:
    return [Pair(image, paths[0] if len(paths) == 1 else tuple(paths)) for image, paths in sorted(masks.items())]


def _parse_names(
    paths: Sequence[str], pattern: str | None, image_directories: Collection[str] | None = None
) -> list[_ParsedName]:
    """Parse the `paths` that match `pattern`. The last `*` captures the stem, and the others capture directories.

    If that directory is not in `image_directories`, the captures in the file name are joined into one stem instead,
    which consists of an image name and a part name.
    """
    escaped_pattern = re.escape(normalise_name(pattern or "*").replace("\\", "/"))
    regex = re.compile(escaped_pattern.replace(r"\*", "(.*)").replace(r"\?", "."), re.DOTALL)
    directory_wildcard_count = escaped_pattern.rpartition("/")[0].count(r"\*")
    names = []
    for path in paths:
        normalised_path = normalise_name(path)
        if match := regex.fullmatch(posixpath.splitext(normalised_path)[0]) or regex.fullmatch(normalised_path):
            parts = list(match.groups())
            if (
                image_directories is not None
                and parts[directory_wildcard_count + 1 :]
                and posixpath.dirname("/".join(parts)) not in image_directories
            ):
                parts[directory_wildcard_count:] = ["-".join(parts[directory_wildcard_count:])]
            names.append(_ParsedName(path, *posixpath.split("/".join(parts))))
    return names


def _split_part_name(mask: _ParsedName) -> Iterator[tuple[_ParsedName, str]]:
    """Yield each split of `mask` into an image name and a class: longest image name first, directory name last."""
    for separator in reversed(list(_SEPARATOR.finditer(mask.stem))):
        yield mask._replace(stem=mask.stem[: separator.start()]), _parse_class_name(mask.stem[separator.end() :])
    if mask.directory:
        yield _ParsedName(mask.path, *posixpath.split(mask.directory)), _parse_class_name(mask.stem)


def _parse_class_name(text: str) -> str:
    """Return `text` without leading and trailing part numbers and punctuation, or "mask" if nothing remains."""
    return re.sub(r"^[\d\W_]+|[\d\W_]+$", "", text) or "mask"


class _ImageIndex:
    """An index of images by directory and by each stem that a mask may use, after `normalise`."""

    def __init__(
        self,
        images: list[_ParsedName],
        normalise: Callable[[str], str],
        affix: re.Pattern[str],
        shared_directories: set[str],
    ) -> None:
        self._normalise, self._shared_directories = normalise, shared_directories
        self._by_stem: dict[str, dict[str, list[_ParsedName]]] = defaultdict(lambda: defaultdict(list))
        for image in images:
            stems = image.stem, affix.sub("", image.stem), normalise_name(posixpath.basename(image.path))
            for stem in set(map(normalise, stems)):
                self._by_stem[stem][image.directory].append(image)

    def find_best_match(self, mask: _ParsedName) -> str | None:
        """Return the path of the image nearest to `mask`, or None. Raise SkinsegError on a tie."""
        stems = {self._normalise(stem) for stem in (mask.stem, _MASK_AFFIX.sub("", mask.stem, count=1))}
        distances = {
            image: _compute_distance(image, mask)
            for by_directory in (self._by_stem[stem] for stem in stems & self._by_stem.keys())
            for directory in (
                [mask.directory]
                if mask.directory in self._shared_directories
                else by_directory.keys() - self._shared_directories
            )
            for image in by_directory.get(directory, [])
        }
        min_distance = min(distances.values(), default=None)
        best_paths = sorted(image.path for image, distance in distances.items() if distance == min_distance)
        if len(best_paths) > 1:
            raise SkinsegError(
                f"mask {mask.path} matches both {best_paths[0]} and {best_paths[1]}; "
                f"rename one, or set {PATTERN_SETTINGS_HINT}"
            )
        return best_paths[0] if best_paths else None


def _compute_distance(image: _ParsedName, mask: _ParsedName) -> tuple[int, bool, bool]:
    """Return a sort key for `image` and `mask`, lowest first: shared directory words, equal stems, equal paths.

    For example, the directories `FacePhoto` and `GroundT_FacePhoto` share a word. Only the paths are case-sensitive.
    """
    words = [set(re.split(r"[\W_]+", name.directory)) for name in (image, mask)]
    stems = {posixpath.splitext(name.path)[0] for name in (image, mask)}
    return -len(words[0] & words[1]), image.stem != mask.stem, len(stems) > 1
