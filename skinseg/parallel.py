"""Ordered parallel maps with bounded memory. Threads suffice because the array operations release the GIL."""

import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

Item = TypeVar("Item")
Result = TypeVar("Result")

# Parameter numbers of glibc's `mallopt`, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def get_core_count() -> int:
    """Return the number of cores that this process may use, within its CPU affinity and a container's quota."""
    # Importing joblib takes as long as segmenting several images, and two jobs under a lower quota are harmless.
    if (visible_count := os.cpu_count() or 1) <= 2:
        return visible_count
    from joblib import cpu_count  # type: ignore[import-untyped]

    return cpu_count()


def submit_with_prefetch(
    executor: "Executor", function: Callable[[Item], Result], items: Iterable[Item], window: int
) -> Iterator["Future[Result]"]:
    """Yield the future of `function(item)` for each of `items`, in order, with at most `window` not yet yielded.

    An exception from iterating `items` is raised after the futures of the preceding items have been yielded.
    """
    pending: deque[Future[Result]] = deque()
    iteration_error = None
    try:
        try:
            for item in items:
                pending.append(executor.submit(function, item))
                if len(pending) >= window:
                    yield pending.popleft()
        except Exception as error:
            iteration_error = error
        while pending:
            yield pending.popleft()
        if iteration_error:
            raise iteration_error
    finally:
        for future in pending:
            future.cancel()


def map_in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], *, jobs: int | None = None, prefetch: int = 2
) -> Generator[Result, None, None]:
    """Yield `function(item)` for each of `items`, in order, computed on `jobs` threads (default: all cores).

    At most `prefetch` items per thread are submitted ahead of the consumer. Exceptions propagate in item order.
    """
    jobs = jobs or get_core_count()
    if jobs == 1:
        yield from map(function, items)
        return
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(jobs)
    try:
        for future in submit_with_prefetch(pool, function, items, jobs * prefetch):
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def map_live_stream(
    function: Callable[[Item], Result], items: Iterable[Item], *, jobs: int
) -> Generator[Result, None, None]:
    """Like `map_in_threads`, but yield each result without waiting for later `items`, whose iterator may block.

    `items` is read on a daemon thread, which is not joined if it is still blocked when the generator is closed.
    """
    from concurrent.futures import ThreadPoolExecutor
    from queue import SimpleQueue
    from threading import Semaphore, Thread

    pool, semaphore = ThreadPoolExecutor(jobs), Semaphore(jobs)
    futures: SimpleQueue[Future[Result] | BaseException | None] = SimpleQueue()

    def submit_items() -> None:
        try:
            for item in items:
                futures.put(pool.submit(function, item))
                semaphore.acquire()
            futures.put(None)
        except BaseException as error:  # Includes the RuntimeError from `submit` after the pool is shut down.
            futures.put(error)

    Thread(target=submit_items, daemon=True).start()
    try:
        while (future := futures.get()) is not None:
            if isinstance(future, BaseException):
                raise future
            semaphore.release()
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)
        semaphore.release()


def configure_allocator() -> None:
    """Make glibc reuse freed blocks of up to 32 MiB, process-wide, to avoid page faults for each new image."""
    if sys.platform == "linux":
        import ctypes

        if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
            mallopt(_M_MMAP_THRESHOLD, 32 << 20)
            mallopt(_M_TRIM_THRESHOLD, 64 << 20)
