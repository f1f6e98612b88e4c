"""Splits: grouping related images, assigning the groups to subsets, and parsing `split.json`."""

import hashlib
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from skinseg.datasets.dataset import Dataset
from skinseg.datasets.file_lists import read_groups
from skinseg.datasets.fingerprints import find_near_duplicates
from skinseg.datasets.pairing import Pair, Pairing
from skinseg.exceptions import SkinsegError, format_examples, suggest_name
from skinseg.experiment.config import ALL_IMAGES, SUBSETS, SplitConfig
from skinseg.reporter import Reporter

Subsets = dict[str, list[Pair]]
Exclusions = list[dict[str, str]]


def assign_splits(groups: Mapping[str, Sequence[Pair]], split: SplitConfig) -> Subsets:
    """Assign each of `groups`, which are keyed by a digest, to a subset that has no list file in `split`.

    Returns the pairs of each subset. A fraction takes complete groups; a count is met exactly by truncating a group.
    Raises SkinsegError if a subset cannot be filled.
    """
    pair_count = sum(map(len, groups.values()))
    capacity = _compute_subset_sizes(split, pair_count)
    fixed_count_names = [
        name for name in SUBSETS if isinstance(size := getattr(split, name), float | int) and size >= 1
    ]
    subsets: Subsets = {name: [] for name in SUBSETS}
    shuffled_digests = sorted(groups, key=lambda digest: hashlib.sha256(f"{split.seed}:{digest}".encode()).digest())
    for index, group in enumerate(groups[digest] for digest in shuffled_digests):
        empty_names = [name for name in SUBSETS if capacity[name] and not subsets[name]]
        # The last groups are reserved for the subsets that are still empty.
        choices = empty_names if len(groups) - index <= len(empty_names) else SUBSETS
        name = next((name for name in choices if capacity[name] >= len(group)), max(choices, key=capacity.__getitem__))
        subsets[name] += group if capacity[name] and name not in fixed_count_names else group[: capacity[name]]
        capacity[name] = max(0, capacity[name] - len(group))
    if unfilled_names := [
        name for name in SUBSETS if capacity[name] and (name in fixed_count_names or not subsets[name])
    ]:
        hint = ", or set split.group_similar to false" * split.group_similar
        raise SkinsegError(
            f"split.{unfilled_names[0]}: cannot be filled, since the {pair_count} images are in {len(groups)} groups "
            f"of duplicates or subjects that cannot be divided; request fewer images{hint}"
        )
    return subsets


def _compute_subset_sizes(split: SplitConfig, pair_count: int) -> dict[str, int]:
    requested_sizes = {name: 0 if name in split.list_files else getattr(split, name) for name in SUBSETS}
    exact_sizes = {
        name: pair_count if size == ALL_IMAGES else size * pair_count if size < 1 else size
        for name, size in requested_sizes.items()
    }
    sizes = {name: max(int(exact_sizes[name] + 1e-9), 1 if requested_sizes[name] else 0) for name in SUBSETS}
    if requested_sizes["train"] != ALL_IMAGES and requested_sizes["train"] % 1:
        sizes["train"] = max(1, sizes["train"] + round(sum(exact_sizes.values())) - sum(sizes.values()))
    if sum(sizes.values()) > pair_count or not (any(sizes.values()) or split.list_files):
        raise SkinsegError(
            f"split: {' + '.join(map(str, sizes.values()))} images were requested, but there are {pair_count} pairs"
            f"{' to choose from' * bool(split.list_files)}; change split.train, split.validation and split.test"
        )
    return sizes


class SplitGroups:
    """The groups of `pairs` that must not be divided between subsets: duplicates, and images of one subject.

    `pairs` must be among those of `pairing`. `split` sets the grouping rules. The constructor decodes each image.
    """

    def __init__(
        self, dataset: Dataset, pairing: Pairing, pairs: Sequence[Pair], split: SplitConfig, reporter: Reporter
    ) -> None:
        from scipy.cluster.hierarchy import DisjointSet

        subjects = _read_subjects(split, pairing, reporter)
        fingerprints = dataset.compute_fingerprints(pairs, reporter)
        self._digests = {pair: fingerprint.digest for pair, fingerprint in zip(pairs, fingerprints, strict=True)}
        thumbnails = {fingerprint.digest: fingerprint.thumbnail for fingerprint in fingerprints}
        digests = sorted(thumbnails)
        components = DisjointSet(digests)
        if split.group_similar:
            for first, second in find_near_duplicates([thumbnails[digest] for digest in digests]):
                components.merge(digests[first], digests[second])
        first_digests: dict[str, str] = {}
        for pair, digest in self._digests.items():
            if subject := subjects.get(pair):
                components.merge(digest, first_digests.setdefault(subject, digest))
        self._group_keys = {
            digest: key for members in components.subsets() for key in [min(members)] for digest in members
        }

    def group_pairs(self, pairs: Iterable[Pair]) -> dict[str, list[Pair]]:
        """Return `pairs` keyed by the lowest pixel digest in their group, with each group sorted by pixel digest."""
        groups = defaultdict(list)
        for pair in sorted(pairs, key=lambda pair: (self._digests[pair], pair.image)):
            groups[self._group_keys[self._digests[pair]]].append(pair)
        return groups

    def remove_overlaps(self, subsets: Subsets) -> tuple[Subsets, Exclusions]:
        """Return `subsets` without the images whose group is also in a later subset, and a record of each exclusion.

        Raises SkinsegError if one image is listed in two subsets.
        """
        last_members: dict[str, tuple[str, Pair]] = {}
        subset_by_image: dict[str, str] = {}
        retained: Subsets = {name: [] for name in SUBSETS}
        exclusions = []
        for name in reversed(SUBSETS):
            for pair in subsets[name]:
                if subset_by_image.setdefault(pair.image, name) != name:
                    raise SkinsegError(
                        f"the image {pair.image} is in both {name} and {subset_by_image[pair.image]}; list it once"
                    )
                subset, member = last_members.setdefault(self._group_keys[self._digests[pair]], (name, pair))
                if subset == name:
                    retained[name].append(pair)
                else:
                    exclusions.append({"image": pair.image, "from": name, "goes_with": member.image, "in": subset})
        return retained, exclusions


def describe_exclusions(exclusions: Exclusions) -> str:
    """Return a one-line message with the count of `exclusions` and the first few examples."""
    examples = ["{image} ({from}) is grouped with {goes_with} ({in})".format_map(entry) for entry in exclusions]
    return (
        f"excluded {len(exclusions)} images in the same group as a held-out image: "
        f"{format_examples(examples, separator='; ')}"
    )


def _read_subjects(split: SplitConfig, pairing: Pairing, reporter: Reporter) -> dict[Pair, str]:
    if isinstance(split.keep_together, Path):
        return read_groups(split.keep_together, pairing, reporter)
    if not split.keep_together:
        return {}
    # The subject is the first directory in which the paths differ, so its subdirectories form one group.
    directories = {pair: posixpath.dirname(pair.image) for pair in pairing.pairs}
    common_directory = posixpath.commonpath(list(directories.values()))
    subjects = {
        pair: path.removeprefix(common_directory).strip("/").partition("/")[0] for pair, path in directories.items()
    }
    if not any(subjects.values()):
        raise SkinsegError("split.keep_together: all images are in one directory; specify a CSV file of groups instead")
    return subjects


def parse_split_record(record: dict[str, Any], path: Path) -> Subsets:
    """Return the subsets in `record`, the content of the `split.json` at `path`, without repeated pairs.

    Raises SkinsegError if it is malformed. The message never advises regenerating the file, which the user may have
    written.
    """
    subsets: Subsets = {}
    for name in SUBSETS:
        if not isinstance(record.get(name), list):
            candidate_keys = [key for key in record if key not in SUBSETS and isinstance(record[key], list)]
            hint = (
                f"rename one of its keys: {suggest_name(name, candidate_keys)}"
                if candidate_keys
                else "add it, even if it is empty"
            )
            raise SkinsegError(f"{path}: it has no list '{name}'; {hint}")
        pairs = [_parse_pair(item, f"{path}: {name}, entry {number}") for number, item in enumerate(record[name], 1)]
        subsets[name] = list(dict.fromkeys(pairs))
    return subsets


def _parse_pair(item: Any, location: str) -> Pair:
    image, mask = (item.get("image"), item.get("mask")) if isinstance(item, dict) else (None, None)
    masks: list[Any] = mask if isinstance(mask, list) and mask else [mask]
    if not all(isinstance(name, str) for name in (image, *masks)):
        raise SkinsegError(f'{location}: expected {{"image": "a.jpg", "mask": "a.png"}}, not {str(item)[:80]}')
    return Pair(str(image), masks[0] if len(masks) == 1 else tuple(masks))
