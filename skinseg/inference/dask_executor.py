"""Runs the tasks of a batch on a Dask cluster that shares the client's file system."""

import os
import time
import uuid
from collections.abc import Generator, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial

from skinseg.exceptions import SkinsegError, format_error, prefix_errors, require_extra
from skinseg.inference.executors import create_failed_result, run_task
from skinseg.inference.request import BatchRequest
from skinseg.inference.tasks import Record, Task, TaskResult
from skinseg.models.model import Model
from skinseg.parallel import submit_with_prefetch
from skinseg.reporter import Reporter
from skinseg.version import __version__

with require_extra("cluster", "--scheduler"):
    import distributed

_TASKS_PER_THREAD = 4
_CONNECT_TIMEOUT_SECONDS = 10
# The time to wait for a new worker after all workers have stopped.
_WORKER_TIMEOUT_SECONDS = 30
_POLL_INTERVAL_SECONDS = 2


class _BatchPlugin(distributed.WorkerPlugin):
    """Sends `model` and `request` to each worker once, including workers that join later."""

    def __init__(self, model: Model, request: BatchRequest) -> None:
        self.model, self.request, self.version = model, request, __version__


def _run_task_on_worker(plugin_name: str, task: Task) -> TaskResult:
    plugin = distributed.get_worker().plugins[plugin_name]
    assert isinstance(plugin, _BatchPlugin)
    if plugin.version != __version__:
        raise SkinsegError(f"a worker has skinseg {__version__}, not {plugin.version}; install the same version")
    frame_records: list[Record] = []
    task_result = run_task(task, plugin.model, plugin.request, (1, frame_records.append, Reporter()))
    return task_result._replace(records=[*task_result.records, *frame_records])


def run_on_cluster(
    tasks: Sequence[Task], model: Model, request: BatchRequest, address: str, reporter: Reporter
) -> Generator[TaskResult, None, None]:
    """Run `tasks` with `model` and `request` on the scheduler at `address`, and yield their results in order.

    Dask reruns the tasks of a lost worker, which is safe because outputs are written atomically. `reporter` is warned
    while there are no workers. Raises SkinsegError if the cluster is unreachable, fails or cannot load `model`.
    """
    plugin_name = f"skinseg-{uuid.uuid4().hex}"
    with prefix_errors(f"--scheduler {address}"), _connect_client(address) as client:
        try:
            client.register_plugin(_BatchPlugin(model, request), name=plugin_name)
        except Exception as error:
            raise SkinsegError(
                f"the workers cannot load the model ({format_error(error)}); install skinseg on them"
            ) from error
        try:
            if not (thread_count := sum(client.nthreads().values())):
                reporter.report_warning(f"{address} has no workers yet; waiting for one")
                client.wait_for_workers(1)
            max_pending = _TASKS_PER_THREAD * max(thread_count, 4)
            futures = submit_with_prefetch(
                client.get_executor(pure=False),
                partial(_run_task_on_worker, plugin_name),
                map(_make_paths_absolute, tasks),
                max_pending,
            )
            for task, future in zip(tasks, futures, strict=True):
                _wait_for_result(future, client, reporter)
                try:
                    yield future.result()
                except (distributed.KilledWorker, SkinsegError) as error:
                    yield create_failed_result(task, error)
        except Exception as error:
            raise SkinsegError(f"the cluster failed ({format_error(error)}); rerun to finish the batch") from error
        finally:
            with suppress(Exception):
                client.unregister_worker_plugin(plugin_name)


def _wait_for_result(future: "Future[TaskResult]", client: distributed.Client, reporter: Reporter) -> None:
    deadline = None
    while wait([future], _POLL_INTERVAL_SECONDS).not_done:
        if client.nthreads():
            deadline = None
        elif deadline is None:
            reporter.report_warning(f"the cluster has no workers left; waiting {_WORKER_TIMEOUT_SECONDS} s for one")
            deadline = time.monotonic() + _WORKER_TIMEOUT_SECONDS
        elif time.monotonic() > deadline:
            raise SkinsegError("every worker has stopped")


def _connect_client(address: str) -> distributed.Client:
    try:
        return distributed.Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise SkinsegError(
            f"cannot connect ({format_error(error)}); check the address, such as tcp://HOST:8786"
        ) from error


def _make_paths_absolute(task: Task) -> Task:
    """Return `task` with absolute paths, because workers may have a different working directory."""
    working_directory = os.getcwd()
    source = task.source._replace(path=os.path.join(working_directory, task.source.path))
    previous_base_paths = tuple(os.path.join(working_directory, base) for base in task.previous_base_paths)
    return task._replace(
        source=source,
        base_path=os.path.join(working_directory, task.base_path),
        previous_base_paths=previous_base_paths,
    )
