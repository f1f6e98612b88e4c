"""The destinations of a batch's records: table files, which are resumable, and streams."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import BinaryIO
from zlib import crc32

from skinseg.exceptions import SkinsegError
from skinseg.inference.inputs import Source
from skinseg.inference.request import STDIO_PATH, BatchRequest
from skinseg.inference.table_formats import open_table_writer
from skinseg.inference.tasks import Record, Task, TaskResult, describe_settings
from skinseg.io.filesystem import check_not_in_use, copy_permissions, open_atomic, report_write_errors, try_lock
from skinseg.io.overwrite import OutputGuard, hash_text
from skinseg.io.provenance import get_sidecar_path, read_provenance
from skinseg.io.streams import is_stream
from skinseg.models.model import Model
from skinseg.parallel import map_in_threads
from skinseg.reporter import Reporter

_COMMIT_PREFIX_BYTES = len("#00000000 ")
# The digests of the settings and of a source's content.
JournalKey = tuple[str, str]


def get_journal_path(table_path: str) -> str:
    """Return the path of the journal of the table at `table_path`."""
    return f"{get_sidecar_path(table_path)}-rows"


class Journal:
    """Opens and locks the append-only file from which the table at `table_path` is built and resumed.

    An entry is the record lines of one source, then a commit line: `#CRC ["SETTINGS", "DIGEST", "NAME"]`. The CRC-32
    covers the entire entry, so an entry damaged by a killed process, a full disk or a power failure is recomputed.
    Raises SkinsegError if another process has the lock.
    """

    def __init__(self, table_path: str) -> None:
        self._path = get_journal_path(table_path)
        # The content digest and name of each source that had an entry, under any settings, when the file was opened.
        self.previous_sources: set[tuple[str, str]] = set()
        self._offsets: dict[JournalKey, int] = {}
        self._committed_size = self._checksum = 0
        os.makedirs(os.path.dirname(self._path), exist_ok=True)
        check_not_in_use(self._path)
        self._file = open(self._path, "a+b")  # noqa: SIM115
        if not try_lock(self._file):
            self._file.close()
            raise SkinsegError(f"{table_path}: another skinseg process is writing it; wait, or use another path")
        copy_permissions(table_path, self._path)
        self._load_index()

    def _load_index(self) -> None:
        self._file.seek(0)
        offset = checksum = 0
        for line in self._file:
            offset += len(line)
            if not (line.startswith(b"#") and line.endswith(b"\n")):
                checksum = crc32(line, checksum)
                continue
            if line.startswith(b"#%08x " % crc32(body := line[_COMMIT_PREFIX_BYTES:], checksum)):
                settings, digest, name = json.loads(body)
                self._offsets[settings, digest] = self._committed_size
                self.previous_sources.add((digest, name))
            self._committed_size, checksum = offset, 0
        if offset > self._committed_size:
            self.roll_back()

    def __contains__(self, key: JournalKey) -> bool:
        return key in self._offsets

    def append(self, line: bytes) -> None:
        """Append a record `line`, which must end in a newline, to the uncommitted entry."""
        self._file.write(line)
        self._checksum = crc32(line, self._checksum)

    def commit_entry(self, key: JournalKey, name: str) -> None:
        """Commit the lines appended since the last commit, if any, as the entry for `key` and the source `name`."""
        if self._file.seek(0, os.SEEK_END) > self._committed_size:
            self._file.write(_format_commit(key, name, self._checksum))
            self._file.flush()
            self._offsets[key] = self._committed_size
            self._committed_size, self._checksum = self._file.tell(), 0

    def roll_back(self) -> None:
        """Discard the lines appended since the last commit."""
        self._file.truncate(self._committed_size)
        self._checksum = 0

    def read_lines(self, key: JournalKey) -> Iterator[bytes]:
        """Yield the record lines of the entry for `key`."""
        self._file.seek(self._offsets[key])
        for line in self._file:
            if line.startswith(b"#"):
                return
            yield line

    def compact_entries(self, entries: Iterable[tuple[JournalKey, str]]) -> None:
        """Replace the file with one that has only `entries`, each a key and a source name, and close it."""
        with open_atomic(self._path) as file:
            for key, name in entries:
                checksum = 0
                for line in self.read_lines(key):
                    file.write(line)
                    checksum = crc32(line, checksum)
                file.write(_format_commit(key, name, checksum))
            self._file.close()  # Windows cannot replace an open file.

    def close(self) -> None:
        """Release the lock, and delete the file if it has no entry."""
        with suppress(OSError):  # On a full disk, the buffer of an uncommitted entry cannot be flushed.
            self._file.close()
        if not self._committed_size:
            with suppress(OSError):
                os.unlink(self._path)


def _format_commit(key: JournalKey, name: str, checksum: int) -> bytes:
    body = f"{json.dumps([*key, name])}\n".encode()
    return b"#%08x %b" % (crc32(body, checksum), body)


_OVERWRITE_HINT = "use another path, move it, or use --overwrite"


class _TableFile:
    """A table at `path`. Records are appended to its journal, from which it is written when the batch ends."""

    def __init__(
        self, table_type: str, path: str, sources: Sequence[Source], model: Model, request: BatchRequest
    ) -> None:
        self.table_type, self.path, self._sources, self._request = table_type, path, sources, request
        self._guard = OutputGuard(
            table_type, (), overwrite=request.overwrite, is_explicit_path=True, hint=_OVERWRITE_HINT
        )
        self._previous_provenance = read_provenance(path)
        if not self._previous_provenance:  # A file with provenance is checked once the input digests are known.
            self._guard.check_path(path)
        check_not_in_use(path)
        suffix = f" {table_type} {table_type == 'coco' and bool(request.faces_path)}"
        sources_by_fps = {source.fps: source for source in sources}
        self._settings = {
            fps: hash_text(describe_settings(sources_by_fps[fps], model, request) + suffix) for fps in sources_by_fps
        }
        with report_write_errors(path):
            self.journal = Journal(path)
        self.has_history = bool(self._previous_provenance or self.journal.previous_sources)

    def get_key(self, source: Source, digest: str) -> JournalKey:
        """Return the journal key of `source`, whose content has `digest`."""
        return self._settings[source.fps], digest

    def _find_lost_names(self, guard: OutputGuard) -> list[str]:
        """Return the names of inputs that the existing table covers and `guard` does not, if the journal has them."""
        lost_hashes = set(guard.find_missing_inputs(self._previous_provenance))
        return sorted(
            name for digest, name in self.journal.previous_sources if lost_hashes and hash_text(digest) in lost_hashes
        )

    def check_coverage(self, digests: Sequence[str]) -> None:
        """Raise SkinsegError if a table of the inputs with these content `digests` may not replace the existing one."""
        guard = replace(self._guard, inputs=digests)
        if names := self._find_lost_names(guard):
            guard = replace(guard, hint=f"rows would be lost, such as those of {names[0]}; {_OVERWRITE_HINT}")
        elif self._previous_provenance and not self._previous_provenance.output_type:
            guard = replace(guard, hint=f"skinseg 0.2 wrote it and did not record its inputs; {_OVERWRITE_HINT}")
        guard.check_path(self.path)

    def write_table(self, digests: Sequence[str], is_complete: bool) -> None:
        """Write the table of the sources that have records. Raise SkinsegError if the existing table must be kept.

        `is_complete` is whether every input was attempted. A failure never removes rows, even with `overwrite`.
        """
        entries, failed_names = [], set()
        for source, digest in zip(self._sources, digests, strict=True):
            if (key := self.get_key(source, digest)) in self.journal:
                entries.append((key, source.name))
            else:
                failed_names.add(source.name)
        if not entries:
            return
        guard = replace(self._guard, inputs=[digest for (_, digest), _ in entries], settings=repr(entries))
        if guard.find_conflict(self._previous_provenance) and os.path.isfile(self.path) and os.path.getsize(self.path):
            # Without a journal, any failed input may be one of those that the existing table covers.
            lost_names = self._find_lost_names(guard) if self.journal.previous_sources else failed_names
            failed_name = min(failed_names.intersection(lost_names), default=None)
            if failed_name or not is_complete:
                raise SkinsegError(
                    f"{self.path} is kept, because {failed_name or 'an input'} failed and rows would be lost; "
                    "fix that input, or omit it and use --overwrite"
                )
        if guard.check_path(self.path):
            return
        with (
            guard.open_file(self.path, "table") as file,
            open_table_writer(self.table_type, file, self._request) as write_rows,
        ):
            for key, name in entries:
                for line in self.journal.read_lines(key):
                    write_rows(name, line)
        with suppress(SkinsegError):  # If the disk is full, the uncompacted journal remains valid.
            self.journal.compact_entries(entries)


class TableOutputs:
    """Distributes the records of `tasks` to the tables of `request`. `stack` closes the files that it opens."""

    def __init__(
        self, tasks: Sequence[Task], model: Model, request: BatchRequest, stdout: BinaryIO | None, stack: ExitStack
    ) -> None:
        self._tasks, self._digests = tasks, [""] * len(tasks)
        self._is_live = bool(tasks[0].source.stream and tasks[0].source.is_video)
        self._files: list[_TableFile] = []
        self._streams = []
        sources = [task.source for task in tasks]
        for table_type, path in request.table_paths.items():
            if path != STDIO_PATH and not is_stream(path):
                self._files.append(_TableFile(table_type, path, sources, model, request))
                stack.enter_context(closing(self._files[-1].journal))
                continue
            stream = stdout if stdout and path == STDIO_PATH else stack.enter_context(open(path, "wb"))  # noqa: SIM115
            write_rows = stack.enter_context(open_table_writer(table_type, stream, request))
            # A video's records are spooled until it has been decoded completely.
            spool = stack.enter_context(tempfile.SpooledTemporaryFile(1 << 20))  # noqa: SIM115
            self._streams.append((table_type, stream, write_rows, spool))

    def plan_tasks(self, jobs: int, reporter: Reporter) -> list[Task]:
        """Return the tasks with `needs_records` set, and with `digest` set if a table needs it.

        Digests are computed on `jobs` threads, with progress on `reporter`. Raises SkinsegError if a table may not be
        replaced.
        """
        if self._is_live or any(table.has_history for table in self._files):
            digests = map_in_threads(_try_compute_digest, (task.source for task in self._tasks), jobs=jobs, prefetch=8)
            self._digests = list(reporter.track_progress(digests, len(self._tasks), "checking"))
            for table in self._files:
                table.check_coverage(self._digests)

        def needs_records(source: Source, digest: str) -> bool:
            return bool(self._streams) or any(file.get_key(source, digest) not in file.journal for file in self._files)

        return [
            task._replace(digest=digest, needs_records=needs_records(task.source, digest))
            for task, digest in zip(self._tasks, self._digests, strict=True)
        ]

    def add_record(self, record: Record) -> None:
        """Append `record`, which belongs to the task in progress, to every table."""
        for table in self._files:
            with report_write_errors(table.path):
                table.journal.append(record[table.table_type])
        for table_type, _, _, spool in self._streams:
            spool.write(record[table_type])
        if self._is_live:
            self._flush_streams(self._tasks[0].source.name)

    def finish_task(self, index: int, task_result: TaskResult) -> None:
        """Commit the records of the task at `index`, or discard them if `task_result` is a failure."""
        source = self._tasks[index].source
        for record in task_result.records:
            self.add_record(record)
        self._digests[index] = task_result.digest or self._digests[index]
        is_valid = task_result.status != "failed" or self._is_live
        for table in self._files:
            with report_write_errors(table.path):
                if is_valid:
                    table.journal.commit_entry(table.get_key(source, self._digests[index]), source.name)
                else:
                    table.journal.roll_back()
        self._flush_streams(source.name if is_valid else None)

    def _flush_streams(self, name: str | None) -> None:
        """Empty the spools: write their records as those of the source `name`, or discard them if it is None."""
        for _, stream, write_rows, spool in self._streams:
            spool.seek(0)
            if name:
                for line in spool:
                    write_rows(name, line)
                stream.flush()
            spool.seek(0)
            spool.truncate()

    def write_tables(self, is_complete: bool) -> list[SkinsegError]:
        """Write the table files and return their errors. `is_complete` is whether every input was attempted."""
        errors = []
        for table in self._files:
            try:
                if self._is_live:  # A live stream normally ends with SIGINT, so its records are committed.
                    source = self._tasks[0].source
                    with report_write_errors(table.path):
                        table.journal.commit_entry(table.get_key(source, self._digests[0]), source.name)
                table.write_table(self._digests, is_complete or self._is_live)
            except SkinsegError as error:
                errors.append(error)
        return errors


def _try_compute_digest(source: Source) -> str:
    """Return the digest of `source`, or "" if it is unreadable, which its task then reports."""
    with suppress(SkinsegError):
        return source.compute_digest()
    return ""
