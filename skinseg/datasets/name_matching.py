"""Resolving the image names in split lists, groups files and label files, all by the same rules."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache

from skinseg.exceptions import SkinsegError, format_examples
from skinseg.io.filesystem import MASK_SUFFIXES, normalise_name

SUFFIX_PATTERN = "(?i:" + "|".join(map(re.escape, sorted(MASK_SUFFIXES | {".json"}))) + ")"
_SUFFIX = re.compile(SUFFIX_PATTERN + "$")
_MULTIPLE_NAMES = re.compile(SUFFIX_PATTERN + r"[\s,;|].*/")
_HASH = r"(?P<hash>[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{8,})"
_UPLOAD_NAME_PATTERNS = (
    # Roboflow, Label Studio, and other tools that append a hash.
    re.compile(rf"(?P<stem>.+?)(?:_(?:jpe?g|png|bmp|webp|tiff?|heic|avif))?\.rf\.{_HASH}"),
    re.compile(rf"{_HASH}[-_]+(?P<stem>.+)"),
    re.compile(rf"(?P<stem>.+?)[-_.]+{_HASH}"),
)


def has_file_suffix(name: str) -> bool:
    """Return whether `name` ends in the extension of an image or a label file."""
    return bool(_SUFFIX.search(name))


def _normalise_path(name: str) -> str:
    return posixpath.normpath(name.strip().replace("\\", "/"))


def _strip_extension(name: str) -> str:
    return _SUFFIX.sub("", normalise_name(name))


def _strip_leading_zeros(name: str) -> str:
    """Strip leading zeros, which spreadsheets drop, from `name`, and normalise its spaces and character widths."""
    return re.sub(r"(?<![^/])0+(?=\d+(?:/|$))", "", _strip_extension(unicodedata.normalize("NFKC", name)))


def _sanitise_stem(stem: str) -> str:
    """Replace spaces and punctuation in `stem` with underscores, since upload servers rewrite them."""
    return re.sub(r"[\W_]+", "_", stem).strip("_")


class _PathIndex:
    """An index of normalised paths, keyed by each trailing sequence of their components."""

    def __init__(self, paths: Iterable[tuple[int, str]], normalise: Callable[[str], str]) -> None:
        self._normalise = normalise
        self._by_path: dict[str, set[int]] = defaultdict(set)
        self._by_path_suffix: dict[str, set[int]] = defaultdict(set)
        self._directories: set[str] = set()
        for index, path in paths:
            parts = normalise(path).split("/")
            self._by_path["/".join(parts)].add(index)
            self._directories.update(map(normalise_name, parts[:-1]))
            for start in range(1, len(parts)):
                self._by_path_suffix["/".join(parts[start:])].add(index)

    def find_matches(self, name: str) -> set[int]:
        """Return the indices of the paths that match `name`."""
        name = self._normalise(name)
        if matches := self._by_path.get(name) or self._by_path_suffix.get(name):
            return matches
        parts = name.split("/")
        for start in range(1, len(parts)):
            # Only directories above the dataset may be dropped: with a directory s2, s2/2.jpg is not 2.jpg.
            is_inside = normalise_name(parts[start - 1]) in self._directories
            if not is_inside and (matches := self._by_path.get("/".join(parts[start:]))):
                return matches
        return set()


class NameIndex:
    """Resolves a name that is an image's path, a suffix of that path, or a longer path that ends in it.

    The extension, the letter case and leading zeros are significant only where they distinguish two images. `entries`
    has, for each image, its relative path followed by any aliases, such as the paths of its masks.
    """

    def __init__(self, entries: Sequence[Sequence[str]]) -> None:
        self.paths = [entry[0] for entry in entries]
        primary = list(enumerate(map(_normalise_path, self.paths)))
        aliases = [(index, _normalise_path(alias)) for index, entry in enumerate(entries) for alias in entry[1:]]
        self._indexes = [
            _PathIndex(paths, normalise)
            for normalise in (str, normalise_name, _strip_extension, _strip_leading_zeros)
            for paths in (primary, aliases)
        ]
        self._by_sanitised_stem: dict[str, set[int]] = defaultdict(set)
        for index, path in (*primary, *aliases):
            self._by_sanitised_stem[_sanitise_stem(_strip_extension(posixpath.basename(path)))].add(index)
        self.find_matches = cache(self._search_indexes)

    def _search_indexes(self, name: str) -> set[int]:
        """Return the indices of all the images that match `name`."""
        name = _normalise_path(name)
        if _MULTIPLE_NAMES.search(name):
            return set()
        return next(filter(None, (index.find_matches(name) for index in self._indexes)), set())

    def resolve_name(self, name: str) -> int:
        """Return the index of the image that matches `name`. Raise SkinsegError unless there is exactly one."""
        return self._get_unique_match(name, self.find_matches(name))

    def resolve_exported_names(self, names: Sequence[str], is_optional: Callable[[str], bool]) -> dict[int, str]:
        """Map image indices to the `names` in a labelling tool's export, which may contain upload hashes.

        An unmatched name is skipped if `is_optional(name)`. Raises SkinsegError for any other unmatched or ambiguous
        name, and for two names that match one image.
        """
        uploads = {name: self._match_upload(name) for name in names if not self.find_matches(name)}
        # An all-decimal hash may be a date or a serial number, so at least one hash must contain a non-digit.
        has_hashes = any(not upload_hash.isdigit() for upload_hash, matches in uploads.values() if matches)
        resolved: dict[int, str] = {}
        for name in names:
            matches = uploads[name][1] if has_hashes and name in uploads else self.find_matches(name)
            if matches or not is_optional(name):
                if (index := self._get_unique_match(name, matches)) in resolved:
                    raise SkinsegError(f"'{resolved[index]}' and '{name}' both match {self.paths[index]}; keep one")
                resolved[index] = name
        return resolved

    def _match_upload(self, name: str) -> tuple[str, set[int]]:
        stem = _strip_extension(posixpath.basename(_normalise_path(name)))
        for match in filter(None, (pattern.fullmatch(stem) for pattern in _UPLOAD_NAME_PATTERNS)):
            original_stem = match["stem"]
            if matches := self.find_matches(original_stem) or self._by_sanitised_stem.get(
                _sanitise_stem(original_stem)
            ):
                return match["hash"], matches
        return "", set()

    def _get_unique_match(self, name: str, matches: set[int]) -> int:
        if not matches:
            example = f", which has names such as {self.paths[0]}" if self.paths else ""
            raise SkinsegError(f"'{name}' matches no image of the dataset{example}; correct or remove it")
        if len(matches) > 1:
            examples = format_examples([self.paths[index] for index in sorted(matches)])
            raise SkinsegError(f"'{name}' matches several images ({examples}); give its directory and extension")
        return min(matches)
