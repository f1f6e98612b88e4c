"""Runs the tasks of a batch locally, in threads or in worker processes."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby, pairwise

from skinseg.exceptions import SkinsegError, format_error, is_closed_pipe
from skinseg.inference.image_task import process_image
from skinseg.inference.request import BatchRequest
from skinseg.inference.tasks import RecordSink, Task, TaskResult
from skinseg.io.image.opening import open_image
from skinseg.models.model import Model
from skinseg.parallel import map_in_threads, submit_with_prefetch
from skinseg.reporter import Reporter

# The thread count, record sink and progress reporter for a video's frames.
VideoContext = tuple[int, RecordSink, Reporter]

_MIN_TASKS_FOR_PROCESSES = 200
_MAX_PIXELS_FOR_PROCESSES = 2_500_000
# Limits working memory to about 1.7 GB, regardless of the core count.
_MAX_PIXELS_IN_FLIGHT = 300_000_000
_CHUNK_SIZE = 8
# The limit of ProcessPoolExecutor.
_MAX_WINDOWS_WORKERS = 61

# Set in each worker process, so that the model is not pickled with every chunk.
_worker_function: Callable[[Task], TaskResult]


def run_task(task: Task, model: Model, request: BatchRequest, video_context: VideoContext | None = None) -> TaskResult:
    """Run `task` with `model` and `request`, and return its result. A video requires `video_context`.

    An exception becomes a failed result, except for a closed pipe, which is raised.
    """
    try:
        if not (video_context and task.source.is_video):
            return process_image(task, model, request)
        from skinseg.inference.video_task import process_video

        return process_video(task, model, request, *video_context)
    except Exception as error:
        if is_closed_pipe(error):
            raise
        return create_failed_result(task, error)


def create_failed_result(task: Task, error: BaseException) -> TaskResult:
    """Return a failed result whose message is that of `error`, prefixed with the source path of `task`."""
    message, prefix = format_error(error), f"{task.source.path}: "
    return TaskResult("failed", [message if message.startswith(prefix) else prefix + message])


def run_locally(
    tasks: Sequence[Task], model: Model, request: BatchRequest, jobs: int, sink: RecordSink, reporter: Reporter
) -> Generator[TaskResult, None, None]:
    """Run `tasks` with `model` and `request` on `jobs` workers, and yield their results in order.

    Images run in parallel. Videos run sequentially, each using all threads, and pass their records to `sink` and their
    progress to `reporter`. Raises SkinsegError if a worker process dies.
    """
    process_task = partial(run_task, model=model, request=request)
    for is_video, group in groupby(tasks, lambda task: task.source.is_video):
        if is_video:
            yield from (process_task(task, video_context=(jobs, sink, reporter)) for task in group)
        else:
            yield from _map_in_parallel(process_task, list(group), jobs, request.max_megapixels)


def _map_in_parallel(
    process_task: Callable[[Task], TaskResult], tasks: Sequence[Task], jobs: int, max_megapixels: float
) -> Iterator[TaskResult]:
    if (jobs := min(jobs, len(tasks))) == 1:
        return map(process_task, tasks)
    max_pixels = 1
    for task in tasks[:: len(tasks) // 20 + 1]:
        with suppress(SkinsegError), open_image(task.source.path, max_megapixels) as (image, _):
            max_pixels = max(max_pixels, image.width * image.height)
    if len(tasks) >= _MIN_TASKS_FOR_PROCESSES and max_pixels <= _MAX_PIXELS_FOR_PROCESSES:
        return _map_in_processes(process_task, tasks, jobs)
    return map_in_threads(process_task, tasks, jobs=max(1, min(jobs, _MAX_PIXELS_IN_FLIGHT // max_pixels)), prefetch=8)


def _map_in_processes(
    process_task: Callable[[Task], TaskResult], tasks: Sequence[Task], jobs: int
) -> Iterator[TaskResult]:
    """Yield `process_task(task)` for each of `tasks`, in order, from `jobs` processes.

    On small images this is faster than threads, which contend for the GIL. Raises SkinsegError if a process dies.
    """
    import multiprocessing  # Slow to import, and most batches use threads.
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

    # A forked process starts quickly and shares the loaded model.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else None)
    jobs = min(jobs, _MAX_WINDOWS_WORKERS) if sys.platform == "win32" else jobs
    pool = ProcessPoolExecutor(jobs, context, _initialise_worker, (process_task,))
    try:
        for future in submit_with_prefetch(pool, _process_chunk, split_into_chunks(tasks, jobs), 4 * jobs):
            yield from future.result()
    except BrokenProcessPool as error:
        raise SkinsegError("a worker process died, perhaps for lack of memory; rerun, with fewer --jobs") from error
    finally:
        pool.shutdown(cancel_futures=True)


def split_into_chunks(tasks: Sequence[Task], jobs: int) -> Iterator[Sequence[Task]]:
    """Yield consecutive slices of `tasks`. The last ones have length 1, so that the `jobs` workers finish together."""
    starts = [*range(0, len(tasks) - jobs * _CHUNK_SIZE, _CHUNK_SIZE)]
    starts += range(len(starts) * _CHUNK_SIZE, len(tasks) + 1)
    return (tasks[start:stop] for start, stop in pairwise(starts))


def _initialise_worker(process_task: Callable[[Task], TaskResult]) -> None:
    global _worker_function
    _worker_function = process_task
    # On SIGINT the parent shuts the pool down, and the running tasks complete.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    import multiprocessing

    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _process_chunk(tasks: Sequence[Task]) -> list[TaskResult]:
    return list(map(_worker_function, tasks))
