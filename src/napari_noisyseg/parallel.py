"""Thread pools over tiles and images. Decoders, NumPy and torch all release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from threading import local

from napari_noisyseg.progress import Job, Progress, run_to_completion, wrap_subjob

SMALL_IMAGE_PIXELS = 4_000_000
"""An image up to this size has too few tiles to occupy every core."""
_CAMERA_IMAGE_PIXELS = 25_000_000
"""Such an image is decoded and written on one core, so several run concurrently if they occupy every core."""

_thread_state = local()


def get_core_count() -> int:
    """Return the number of cores that this process may use, which a batch system may limit."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@contextmanager
def disable_nested_threads() -> Iterator[None]:
    """Make `map_threaded` run serially in the calling thread."""
    was_worker, _thread_state.is_worker = getattr(_thread_state, "is_worker", False), True
    try:
        yield
    finally:
        _thread_state.is_worker = was_worker


def map_threaded[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], *, thread_count: int | None = None
) -> Generator[Result]:
    """Map `function` over `items` in order, with a bounded queue. Closing the generator cancels pending calls."""
    if getattr(_thread_state, "is_worker", False):
        yield from map(function, items)
        return
    thread_count = thread_count or get_core_count()
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(thread_count)
    try:
        for item in items:
            pending.append(pool.submit(disable_nested_threads()(function), item))
            if len(pending) > 2 * thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def map_jobs[Item, Result](
    create_job: Callable[[Item], Job[Result]], items: Sequence[Item], get_pixel_count: Callable[[Item], int], stage: str
) -> Job[list[Result]]:
    """Run `create_job` on each of `items`, report progress as `stage`, and return the results in order.

    Items that `get_pixel_count` finds small run concurrently. Each large one runs alone and reports its own progress.
    """
    sizes = list(map(get_pixel_count, items))
    fills_cores = sum(size <= _CAMERA_IMAGE_PIXELS for size in sizes) >= 2 * get_core_count()
    max_size = _CAMERA_IMAGE_PIXELS if fills_cores else SMALL_IMAGE_PIXELS
    small_indices = [index for index, size in enumerate(sizes) if size <= max_size] if len(items) > 1 else []
    results: dict[int, Result] = {}
    with closing(
        map_threaded(lambda index: run_to_completion(create_job(items[index])), small_indices)
    ) as small_results:
        for index, result in zip(small_indices, small_results, strict=False):
            results[index] = result
            yield Progress(stage, len(results), len(items))
    for index, item in enumerate(items):
        if index not in results:
            results[index] = yield from wrap_subjob(create_job(item), stage, len(results), len(items))
    return [results[index] for index in range(len(items))]
