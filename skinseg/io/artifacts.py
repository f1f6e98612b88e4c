"""The versioned files of a run: JSON records, and `.npz` archives of arrays with one JSON entry, `meta`.

The output is deterministic: equal content gives identical bytes.
"""

import hashlib
import json
import math
import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from skinseg._typing import Array, StrPath
from skinseg.exceptions import SkinsegError, format_error
from skinseg.io.filesystem import open_atomic, require_file
from skinseg.io.overwrite import OutputGuard
from skinseg.io.text_files import read_text

FORMAT_VERSION = 1
_MAX_ARRAY_BYTES = 2 << 30


def check_format_version(path: StrPath, version: int) -> None:
    """Raise SkinsegError if the file at `path` has a format `version` that this release cannot read."""
    if version > FORMAT_VERSION:
        raise SkinsegError(
            f"{os.fspath(path)}: format version {version} is newer than this skinseg reads ({FORMAT_VERSION}); "
            "upgrade skinseg"
        )


def write_artifact(
    path: StrPath,
    meta: Mapping[str, Any],
    arrays: Mapping[str, Array],
    *,
    compression_level: int = 1,
    guard: OutputGuard | None = None,
) -> None:
    """Write the JSON-serialisable `meta` and the named `arrays` atomically to the `.npz` file `path`.

    `compression_level` is the zlib level, or 0 for no compression. Without a `guard`, an existing file is replaced.
    Raises SkinsegError if `path` is protected or cannot be written.
    """
    meta_array = np.array(json.dumps({"format": "skinseg", "version": FORMAT_VERSION, **meta}, allow_nan=False))
    compression = zipfile.ZIP_DEFLATED if compression_level else zipfile.ZIP_STORED
    with (
        guard.open_file(path, "npz") if guard else open_atomic(path) as file,
        zipfile.ZipFile(file, "w", compression, compresslevel=compression_level) as archive,
    ):
        for name, array in {"meta": meta_array, **arrays}.items():
            # A member opened by name has the fixed timestamp 1980-01-01, which keeps the bytes reproducible.
            with archive.open(f"{name}.npy", "w") as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


class Artifact:
    """A reader of the `.npz` file `path`. It loads `meta` and the CRC `checksums` at once, and arrays on demand.

    Raises SkinsegError, whose message ends with `hint`, if the file is malformed or its arrays exceed the size limit.
    """

    def __init__(self, path: StrPath, hint: str) -> None:
        require_file(path)
        self.path, self._hint = os.fspath(path), hint
        with self.convert_parse_errors(), zipfile.ZipFile(path) as archive:
            self.checksums = {member.filename: member.CRC for member in archive.infolist()}
            self.meta: dict[str, Any] = {}
            if "meta.npy" in self.checksums:
                self.meta = json.loads(self._read_members(archive, ["meta.npy"])[0].item())
            if self.meta.get("format") != "skinseg":
                raise SkinsegError(f"{self.path}: not written by skinseg; {hint}")
            check_format_version(self.path, self.meta["version"])

    def read_arrays(self, prefix: str = "") -> dict[str, Array]:
        """Return the arrays whose names start with `prefix`, keyed by name without the prefix."""
        members = [name for name in self.checksums if name.startswith(prefix) and name != "meta.npy"]
        with self.convert_parse_errors(), zipfile.ZipFile(self.path) as archive:
            names = (name.removeprefix(prefix).removesuffix(".npy") for name in members)
            return dict(zip(names, self._read_members(archive, members), strict=True))

    def read_array(self, name: str) -> Array:
        """Return the array `name`. Raises SkinsegError if it is missing or malformed."""
        with self.convert_parse_errors(), zipfile.ZipFile(self.path) as archive:
            return self._read_members(archive, [f"{name}.npy"])[0]

    @contextmanager
    def convert_parse_errors(self) -> Iterator[None]:
        """Convert any exception in the block, except PermissionError, to a SkinsegError that names the file."""
        try:
            yield
        except (SkinsegError, PermissionError):
            raise
        except Exception as error:  # NumPy's message is omitted because it advises enabling pickle.
            raise SkinsegError(f"{self.path}: damaged, or not a skinseg .npz file; {self._hint}") from error

    def _read_members(self, archive: zipfile.ZipFile, members: list[str]) -> list[Array]:
        arrays, declared_bytes = [], 0
        for name in members:
            with archive.open(name) as member:
                np.lib.format.read_magic(member)
                shape, _, dtype = np.lib.format.read_array_header_1_0(member)
                declared_bytes += abs(math.prod(shape)) * dtype.itemsize
                if declared_bytes > _MAX_ARRAY_BYTES:
                    raise SkinsegError(
                        f"{self.path}: it declares {declared_bytes / 2**30:.3g} GiB of arrays, over the limit of "
                        f"{_MAX_ARRAY_BYTES >> 30} GiB; {self._hint}"
                    )
                member.seek(0)
                arrays.append(np.lib.format.read_array(member, allow_pickle=False))
        return arrays


def compute_json_digest(content: Any) -> str:
    """Return the hexadecimal SHA-256 of `content`, serialised as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def encode_record(content: dict[str, Any]) -> bytes:
    """Return the bytes of a JSON object that has the keys `format` and `version`, followed by `content`."""
    record = {"format": "skinseg", "version": FORMAT_VERSION, **content}
    return json.dumps(record, indent=1, allow_nan=False).encode() + b"\n"


def read_json(path: Path, hint: str) -> dict[str, Any]:
    """Return the JSON object at `path` without its provenance record.

    Raises SkinsegError if the file is missing, has a newer format version, or is malformed (the message then ends with
    `hint`).
    """
    try:
        content = json.loads(read_text(path))
        if not isinstance(content, dict):
            raise TypeError("the top-level value is not a JSON object")
        check_format_version(path, content.get("version", 1))
    except (ValueError, TypeError, RecursionError) as error:
        raise SkinsegError(f"{path}: damaged ({format_error(error)}); {hint}") from error
    content.pop("stamp", None)
    return content
