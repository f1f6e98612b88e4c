"""The overwrite rule for every file that skinseg writes.

Without `overwrite`, a file is replaced only if skinseg generated it, it is unmodified, it has the same output type,
and the new file covers the content of all its inputs. A file that the command reads is never written.
"""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import BinaryIO

from skinseg._typing import StrPath
from skinseg.exceptions import SkinsegError
from skinseg.io.filesystem import get_file_id, open_atomic, report_write_errors, write_bytes
from skinseg.io.provenance import (
    PROVENANCE_FORMATS,
    ProvenanceRecord,
    append_provenance,
    format_sidecar_line,
    get_sidecar_path,
    read_provenance,
)
from skinseg.io.streams import is_stream


@dataclass(frozen=True)
class OutputGuard:
    """Applies the overwrite rule to the files of one output type that are generated from the same inputs.

    Parameters:
        output_type: Lower-case letters and hyphens, such as "mask" or "stats".
        inputs: A content digest for each input. An embedded record holds up to 200; a sidecar has no limit.
        settings: Everything else that the files depend on. Only its digest is stored.
        overwrite: Whether to replace files that the rule protects.
        is_explicit_path: Whether the user specified the path. It may then be a pipe or device, and links are followed.
        hint: The end of the error message for a protected file.
    """

    output_type: str
    inputs: Sequence[str]
    settings: str = ""
    overwrite: bool = False
    is_explicit_path: bool = False
    hint: str = "move it, or use --overwrite"

    @cached_property
    def record(self) -> ProvenanceRecord:
        """The provenance record that is written to each output file."""
        inputs = tuple(map(hash_text, self.inputs))
        return ProvenanceRecord(hash_text(",".join(inputs) + self.settings, 32), inputs, self.output_type)

    def find_missing_inputs(self, record: ProvenanceRecord | None) -> list[str]:
        """Return the entries of `record.inputs` that this guard's inputs do not cover."""
        if not record or record.inputs == self.record.inputs:
            return []
        return list(Counter(record.inputs) - Counter(self.record.inputs))

    def find_conflict(self, record: ProvenanceRecord | None) -> str | None:
        """Return why the rule protects an existing file with this provenance `record`, or None if it does not."""
        if not record or not record.inputs:
            return "exists and is not an unchanged output of skinseg 0.2 or later"
        if not record.is_unmodified:
            return "has been changed since skinseg wrote it"
        if record.output_type not in (self.output_type, None):
            return f"holds the output type '{record.output_type}', not '{self.output_type}'"
        if self.find_missing_inputs(record):
            return "was made from another source, or from an input that has since been edited or damaged"
        return None

    def is_replaceable(self, path: StrPath) -> bool:
        """Return whether a file exists at `path` that may be replaced without `overwrite`."""
        return not self.find_conflict(read_provenance(path))

    def check_path(self, path: StrPath) -> bool:
        """Return whether `path` is up to date. Raise SkinsegError if the overwrite rule protects it."""
        record = read_provenance(path)
        if not (conflict := self.find_conflict(record)):
            return record is not None and record.key == self.record.key
        with suppress(FileNotFoundError):
            if os.path.islink(path) and not self.is_explicit_path:
                is_occupied = True
            elif self.is_explicit_path and is_stream(path):
                is_occupied = False
            elif os.path.exists(path) and not os.path.isfile(path):
                raise SkinsegError(f"{os.fspath(path)} is not a regular file; move it, or choose another path")
            else:
                is_occupied = os.path.exists(path) and os.path.getsize(path) > 0
            if is_occupied and not self.overwrite:
                raise SkinsegError(f"{os.fspath(path)} {conflict}, so it is kept; {self.hint}")
        return False

    def remove_file(self, path: StrPath) -> None:
        """Delete `path` if it `is_replaceable`. `overwrite` has no effect on this."""
        if self.is_replaceable(path):
            with suppress(FileNotFoundError):
                os.unlink(path)

    def write_file(self, path: StrPath, data: bytes, file_format: str | None = None) -> None:
        """Write `data` to `path`. `file_format` and the errors are those of `open`."""
        with self.open_file(path, file_format) as file:
            file.write(data)

    @contextmanager
    def open_file(self, path: StrPath, file_format: str | None = None) -> Iterator[BinaryIO]:
        """Yield a temporary file that receives the provenance record and replaces `path` if the block succeeds.

        `file_format` defaults to the extension of `path`. For a format that is not in `PROVENANCE_FORMATS`, the record
        goes to a sidecar file. Raises SkinsegError if `path` is protected or cannot be written.
        """
        self.check_path(path)
        if self.is_explicit_path and is_stream(path):
            with report_write_errors(path), open(path, "wb") as stream:
                yield stream
            return
        file_format, sidecar_line = file_format or os.path.splitext(path)[1][1:].lower(), b""
        if os.path.islink(path) and (self.is_explicit_path or self.is_replaceable(path)):
            path = os.path.realpath(path)

        def publish_with_sidecar(temp_path: str, target: StrPath) -> None:
            self.check_path(target)
            # The sidecar holds the old and new records during the rename, so it is valid if the process is killed.
            with open(sidecar_path := get_sidecar_path(target), "ab") as sidecar:
                sidecar.write(sidecar_line)
            self._publish_file(temp_path, target)
            write_bytes(sidecar_path, sidecar_line)

        is_embedded = file_format in PROVENANCE_FORMATS
        with open_atomic(path, self._publish_file if is_embedded else publish_with_sidecar) as file:
            yield file
            if is_embedded:
                append_provenance(file, file_format, self.record)
            else:
                sidecar_line = format_sidecar_line(file, self.record)

    def _publish_file(self, temp_path: str, path: StrPath) -> None:
        # Unlike a rename, a hard link fails if another process has created `path` since the check.
        try:
            os.link(temp_path, path)
        except OSError:
            self.check_path(path)
            os.replace(temp_path, path)
        else:
            os.unlink(temp_path)


def check_not_inputs(output_paths: Iterable[StrPath], input_paths: Iterable[StrPath | int]) -> None:
    """Raise SkinsegError if one of `output_paths` is the same file as one of `input_paths`, under any name."""
    if outputs := {get_file_id(path): path for path in output_paths if os.path.isfile(path)}:
        for file_id in map(get_file_id, input_paths):
            if file_id in outputs:
                raise SkinsegError(f"{os.fspath(outputs[file_id])}: it is an input of this command; name another file")


def hash_text(text: str, length: int = 16) -> str:
    """Return the first `length` hex digits of the SHA-256 of `text`."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:length]
