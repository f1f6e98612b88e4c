"""Runs a batch: finds the sources, executes their tasks and publishes the tables."""

import os
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import chain
from typing import BinaryIO, NamedTuple

from skinseg.core.result import NO_FACES_MESSAGE
from skinseg.exceptions import SkinsegError, format_error
from skinseg.inference.executors import run_locally
from skinseg.inference.inputs import Source, find_sources
from skinseg.inference.request import STDIO_PATH, BatchRequest
from skinseg.inference.table_outputs import TableOutputs, get_journal_path
from skinseg.inference.tasks import Task, TaskResult, plan_tasks
from skinseg.io.filesystem import IMAGE_SUFFIXES, VIDEO_SUFFIXES, get_suffix, normalise_name, remove_stale_temp_files
from skinseg.io.overwrite import check_not_inputs
from skinseg.io.provenance import get_sidecar_path
from skinseg.models.model import Model
from skinseg.parallel import get_core_count
from skinseg.reporter import Reporter


class StandardStreams(NamedTuple):
    """The streams that the path `-` refers to. An unused stream is None."""

    stdin: BinaryIO | None = None
    stdout: BinaryIO | None = None


def run_batch(
    paths: Sequence[str],
    streams: StandardStreams,
    model: Model,
    request: BatchRequest,
    reporter: Reporter,
    *,
    other_inputs: Sequence[str | int] = (),
    jobs: int | None = None,
    scheduler: str | None = None,
) -> Counter[str]:
    """Segment `paths` with `model`, and return the count of each `TaskResult.status` and of "table errors".

    `other_inputs` are the paths or descriptors of other files that the command reads, which are never written. Tasks
    run on the Dask cluster at `scheduler`, or else on `jobs` local workers. The failure of one input or table is passed
    to `reporter`; a failure that prevents the entire batch raises SkinsegError.
    """
    if (request.faces_path or request.options.part != "all") and not model.finds_faces:
        raise SkinsegError(f"{model.name}: {NO_FACES_MESSAGE}")
    status_counts: Counter[str] = Counter()

    def report_error(error: SkinsegError, category: str = "failed") -> None:
        status_counts[category] += 1
        reporter.report_warning(f"error: {error}")

    stdin_sources = [Source.from_stdin(streams.stdin, request.max_megapixels)] if streams.stdin else []
    if not (sources := stdin_sources or find_sources(paths, request, report_error, reporter)):
        if status_counts:
            return status_counts
        raise SkinsegError(f"no images or videos found in {', '.join(paths[:5])}")
    found_all_inputs = not status_counts
    jobs = jobs or (get_core_count() if len(sources) > 1 or sources[0].is_video else 1)
    tasks = _create_tasks(sources, request, other_inputs)
    if request.coco_path:
        _report_duplicate_stems(sources, reporter)

    with ExitStack() as stack:
        tables = TableOutputs(tasks, model, request, streams.stdout, stack)
        tasks = tables.plan_tasks(jobs, reporter)
        if request.output_directory and request.output_types:
            _create_output_directory(request.output_directory)
        task_results: Generator[TaskResult, None, None]
        if scheduler:
            from skinseg.inference.dask_executor import run_on_cluster

            task_results = run_on_cluster(tasks, model, request, scheduler, reporter)
        else:
            task_results = run_locally(tasks, model, request, jobs, tables.add_record, reporter)
        try:
            with closing(task_results):
                for index, task_result in enumerate(reporter.track_progress(task_results, len(tasks), "segmenting")):
                    tables.finish_task(index, task_result)
                    status_counts[task_result.status] += 1
                    for message in task_result.messages:
                        reporter.report_warning(
                            f"{'error' if task_result.status == 'failed' else 'warning'}: {message}"
                        )
                    if streams.stdout and task_result.stdout_data:
                        streams.stdout.write(task_result.stdout_data)
        except BaseException:
            # Publishing errors are ignored here, because a rerun recovers the rows from the journal.
            tables.write_tables(is_complete=False)
            raise
        for error in tables.write_tables(found_all_inputs):
            report_error(error, "table errors")
    if streams.stdout:
        streams.stdout.flush()
    table_files = ((path, get_sidecar_path(path), get_journal_path(path)) for path in request.table_paths.values())
    output_paths = (task.get_output_path(output_type) for task in tasks for output_type in request.output_types)
    _remove_temp_files(chain(*table_files, output_paths))
    return status_counts


def _create_tasks(sources: Sequence[Source], request: BatchRequest, other_inputs: Sequence[str | int]) -> list[Task]:
    output_file = request.output_path if request.is_single_file else None
    explicit_paths = [path for path in (*request.table_paths.values(), output_file) if path and path != STDIO_PATH]
    check_not_inputs(explicit_paths, chain(other_inputs, _list_source_files(sources)))
    for table_type, path in request.table_paths.items():
        # In `--faces a.jpg b.jpg`, --faces was mistaken for a flag and consumed an input.
        if get_suffix(path) in IMAGE_SUFFIXES | VIDEO_SUFFIXES:
            raise SkinsegError(f"--{table_type} requires the path of a table file, not the image or video {path}")
    if request.output_directory and request.output_types:
        reserved_paths = [*explicit_paths, *(path for path in other_inputs if isinstance(path, str))]
        return plan_tasks(sources, request.output_directory, request.output_types, reserved_paths)
    if output_file and sources[0].is_video != output_file.lower().endswith(".mp4"):
        if sources[0].is_video:
            raise SkinsegError(f"{sources[0].path}: a video requires -o DIR, or -o FILE.mp4 for its overlay")
        raise SkinsegError(f"{sources[0].path}: an image cannot be written as {output_file}; use a .png or .jpg file")
    return [Task(source, request.output_path or "", is_file=request.is_single_file) for source in sources]


def _list_source_files(sources: Iterable[Source]) -> Iterator[str]:
    for source in sources:
        with suppress(SkinsegError):
            yield from source.list_files()


def _create_output_directory(path: str) -> None:
    try:
        os.makedirs(path, exist_ok=True)
    except OSError as error:
        raise SkinsegError(f"{path}: cannot create this output directory: {format_error(error)}") from error


def _report_duplicate_stems(sources: Sequence[Source], reporter: Reporter) -> None:
    names_by_stem = defaultdict(list)
    for source in sources:
        if not source.is_video:
            names_by_stem[normalise_name(os.path.splitext(source.name)[0])].append(source.name)
    if names := next((names for names in names_by_stem.values() if len(names) > 1), None):
        reporter.report_warning(
            f"warning: {' and '.join(names[:2])} differ only in their extension, so CVAT will reject the COCO file; "
            "rename these images first"
        )


def _remove_temp_files(paths: Iterable[str]) -> None:
    names_by_directory = defaultdict(list)
    for directory, name in map(os.path.split, paths):
        names_by_directory[directory or "."].append(name)
    for directory in names_by_directory:
        remove_stale_temp_files(directory, names_by_directory[directory])
