"""The tasks of a batch and their results. Output paths are assigned before any work starts, so that none collide."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import chain
from typing import Literal, NamedTuple

from skinseg._typing import Array
from skinseg.exceptions import SkinsegError
from skinseg.inference.inputs import Source
from skinseg.inference.request import OUTPUT_TYPES, BatchRequest
from skinseg.io.filesystem import normalise_name
from skinseg.models.model import Model
from skinseg.version import __version__

_MAX_NAME_BYTES = 255
# The naming schemes, in order of preference.
_STEM = 0
_WITH_EXTENSION = 1
_WITH_DIGEST = 2


class Task(NamedTuple):
    """The processing of one source.

    Attributes:
        base_path: The path of an image's outputs without their suffix, or the directory of a video's outputs.
        previous_base_paths: The value that `base_path` would have without a name collision.
        shared_types: The output types whose path is also that of another task's output.
        is_file: Whether `base_path` is instead the path of the only output.
        digest: The digest of the source's content, if it is already known.
        needs_records: Whether a table lacks the rows of this source.
    """

    source: Source
    base_path: str
    previous_base_paths: tuple[str, ...] = ()
    shared_types: tuple[str, ...] = ()
    is_file: bool = False
    digest: str = ""
    needs_records: bool = False

    def get_output_path(self, output_type: str) -> str:
        """Return the path of `output_type` for an image, or of its MP4 file for a video."""
        if self.is_file:
            return self.base_path
        if self.source.is_video:
            return os.path.join(join_suffix(self.base_path, ""), f"{output_type}.mp4")
        return join_suffix(self.base_path, OUTPUT_TYPES[output_type].suffix)

    def get_sibling_paths(self, output_types: Sequence[str]) -> dict[str, str]:
        """Return the path and type of this image's outputs other than `output_types`."""
        excluded = OUTPUT_TYPES if self.is_file else (*output_types, *self.shared_types)
        return {self.get_output_path(name): name for name in OUTPUT_TYPES if name not in excluded}

    def get_previous_paths(self, output_types: Sequence[str]) -> dict[str, str]:
        """Return the path and type that each of `output_types` had before a name collision renamed it."""
        return {
            join_suffix(base_path, OUTPUT_TYPES[name].suffix): name
            for base_path in self.previous_base_paths
            for name in output_types
        }

    def verify_digest(self, actual_digest: str) -> None:
        """Raise SkinsegError if `actual_digest` differs from the digest that the task was planned with."""
        if actual_digest != self.digest:
            raise SkinsegError(f"{self.source.path}: it was modified while the batch was running; rerun")


def join_suffix(base_path: str, suffix: str) -> str:
    """Return `base_path + suffix`. A name over the file system's limit is truncated and gets a digest."""
    if base_path.isascii() and len(base_path) + len(suffix) <= _MAX_NAME_BYTES:
        return base_path + suffix
    directory, name = os.path.split(base_path)
    if len(encoded := os.fsencode(name)) + len(suffix) <= _MAX_NAME_BYTES:
        return base_path + suffix
    return os.path.join(directory, f"{encoded[:200].decode(errors='ignore')}~{_hash_name(name)}{suffix}")


def plan_tasks(
    sources: Sequence[Source], output_directory: str, output_types: Sequence[str], reserved_paths: Sequence[str]
) -> list[Task]:
    """Return a task for each of `sources`, with unique paths for `output_types` in `output_directory`.

    A name that collides with another output, an input or `reserved_paths` keeps its extension, and then gets a digest.
    Names are compared case-insensitively, as on many file systems. Raises SkinsegError if a collision remains.
    """
    resolve_directory, suffixes = cache(os.path.realpath), [OUTPUT_TYPES[name].suffix for name in output_types]

    def normalise_path(path: str) -> str:
        directory, name = os.path.split(path)
        return normalise_name(os.path.join(resolve_directory(directory), name))

    def get_base_path(source: Source, scheme: int) -> str:
        name = source.name if scheme or source.fps else os.path.splitext(source.name)[0]
        return os.path.join(output_directory, f"{name}~{_hash_name(source.name)}" if scheme == _WITH_DIGEST else name)

    def get_paths(source: Source, scheme: int) -> list[str]:
        base_path = get_base_path(source, scheme)
        return [normalise_path(join_suffix(base_path, suffix)) for suffix in ([""] if source.is_video else suffixes)]

    protected_paths = [*reserved_paths]
    protected_paths += (
        os.path.realpath(source.path) if source.fps else source.path for source in sources if not source.stream
    )
    link_targets = map(os.path.realpath, filter(os.path.islink, protected_paths))
    occupied_paths = set(map(normalise_path, chain(protected_paths, link_targets)))
    stem_paths = (get_base_path(source, _STEM) for source in sources)
    directories = set(map(os.path.dirname, chain(protected_paths, stem_paths)))
    occupied_paths.update(
        normalise_name(path) for directory in directories for path in _iterate_ancestors(resolve_directory(directory))
    )
    schemes = [_STEM] * len(sources)
    candidates = [get_paths(source, _STEM) for source in sources]
    while True:
        path_counts = Counter(chain.from_iterable(candidates))
        colliding_indices = [
            index
            for index, paths in enumerate(candidates)
            if any(path_counts[path] > 1 or path in occupied_paths for path in paths)
        ]
        if not colliding_indices:
            break
        # Advance only the tasks with the earliest scheme, so that names stay as short as possible.
        min_scheme = min(schemes[index] for index in colliding_indices)
        if min_scheme == _WITH_DIGEST:
            raise SkinsegError(
                f"{sources[colliding_indices[0]].path}: all candidate output paths are in use; use another -o"
            )
        for index in colliding_indices:
            if schemes[index] == min_scheme:
                schemes[index] += 1
                candidates[index] = get_paths(sources[index], schemes[index])
    base_paths = list(map(get_base_path, sources, schemes))
    name_counts = Counter(base_path + output.suffix for base_path in base_paths for output in OUTPUT_TYPES.values())
    tasks = []
    for source, scheme, base_path in zip(sources, schemes, base_paths, strict=True):
        is_renamed = scheme and not any(path in path_counts for path in get_paths(source, _STEM))
        shared_types = tuple(
            name for name, output in OUTPUT_TYPES.items() if name_counts[base_path + output.suffix] > 1
        )
        tasks.append(Task(source, base_path, (get_base_path(source, _STEM),) if is_renamed else (), shared_types))
    return tasks


def _iterate_ancestors(directory: str) -> Iterator[str]:
    """Yield `directory` and its ancestors, excluding the root."""
    while directory != (parent := os.path.dirname(directory)):
        yield directory
        directory = parent


def _hash_name(name: str) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:8]


# One line of JSON for each requested table, which describes one image or frame.
Record = dict[str, bytes]
RecordSink = Callable[[Record], None]


class TaskResult(NamedTuple):
    """The result of a task. `digest` is that of the source's content, and `stdout_data` is an encoded output."""

    status: Literal["segmented", "up to date", "failed"]
    messages: Sequence[str] = ()
    digest: str = ""
    records: Sequence[Record] = ()
    stdout_data: bytes = b""


def describe_settings(source: Source, model: Model, request: BatchRequest) -> str:
    """Return a string of the settings in `source`, `model` and `request` that affect the segmentation."""
    return repr((__version__, model.data.digest, request.options, request.smooth, source.fps))


def get_colour_warnings(path: str, image: Array, model: Model) -> list[str]:
    """Return a warning that names `path` if `image` is greyscale and `model` uses only colour, or else no warnings."""
    if not model.colour_only:
        return []
    sample = image[:: len(image) // 24 + 1, :: image.shape[1] // 24 + 1].astype("int16")
    if abs(sample - sample[..., 1:2]).max() <= 2:
        return [
            f"{path}: it has no colour and {model.name} uses only colour, so the mask may miss skin; "
            "use --model network"
        ]
    return []
