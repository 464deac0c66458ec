"""Running a study's tasks on this computer's cores.

A small image takes thousands of short NumPy calls, so threads only contend for the GIL. A study of many such images
is therefore distributed over worker processes.
"""

import os
import pickle
import signal
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import batched
from queue import SimpleQueue
from threading import Thread

from napari_noisyseg.errors import RunInterruptedError
from napari_noisyseg.networks.devices import choose_device, is_cpu
from napari_noisyseg.parallel import SMALL_IMAGE_PIXELS, get_core_count, map_jobs, map_threaded
from napari_noisyseg.progress import Job, Progress, map_progress
from napari_noisyseg.project.execution.task import ImageTask, TaskResult, run_in_worker

_MIN_IMAGES_PER_PROCESS = 75
"""Fewer images do not amortise starting a process."""
_MAX_PROCESSES = 8
"""Including this process. Each takes 0.3 GB."""
_BATCH_SIZE = 10
"""Tasks that are sent together, with one copy of the model."""


def run_tasks_locally(tasks: Sequence[ImageTask]) -> Job[list[TaskResult]]:
    """Run `tasks` in threads and worker processes, and return their results in order."""
    small_tasks = [task for task in tasks if task.pixel_count <= SMALL_IMAGE_PIXELS and task.is_portable]
    process_count, results = min(get_core_count(), _MAX_PROCESSES, len(small_tasks) // _MIN_IMAGES_PER_PROCESS), {}
    if process_count > 1 and is_cpu(choose_device(small_tasks[0].project.settings.device)):
        results = yield from _run_in_processes(small_tasks, process_count, len(tasks))
    remaining_tasks = [task for task in tasks if task not in results]

    def shift_progress(progress: Progress) -> Progress:
        return replace(progress, done=progress.done + len(results), total=len(tasks))

    job = map_jobs(ImageTask.run, remaining_tasks, lambda task: task.pixel_count, "Segmenting")
    results |= zip(remaining_tasks, (yield from map_progress(job, shift_progress) if results else job), strict=True)
    return [results[task] for task in tasks]


def _run_in_processes(tasks: Sequence[ImageTask], process_count: int, total: int) -> Job[dict[ImageTask, TaskResult]]:
    # Unlike the standard library's pool, loky does not run the caller's script again in each process.
    from loky import BrokenProcessPool, ProcessPoolExecutor

    pool = ProcessPoolExecutor(process_count - 1, initializer=_initialise_worker, initargs=(os.getpid(),))
    idle_runners: SimpleQueue[Callable[[Sequence[ImageTask]], list[TaskResult]]] = SimpleQueue()
    for _ in range(process_count - 1):
        # Without explicit pickling, torch would transfer each tensor through shared memory.
        idle_runners.put(lambda batch: pool.submit(_run_pickled_batch, pickle.dumps(batch)).result())
    idle_runners.put(lambda batch: list(map(run_in_worker, batch)))

    def dispatch_batch(batch: Sequence[ImageTask]) -> list[TaskResult]:
        runner = idle_runners.get()
        try:
            return runner(batch)
        finally:
            idle_runners.put(runner)

    results: dict[ImageTask, TaskResult] = {}
    batches = list(batched(tasks, _BATCH_SIZE))
    try:
        with closing(map_threaded(dispatch_batch, batches, thread_count=process_count)) as finished_batches:
            for batch, batch_results in zip(batches, finished_batches, strict=True):
                results |= zip(batch, batch_results, strict=True)
                yield Progress("Segmenting", len(results), total)
    except BrokenProcessPool:
        raise RunInterruptedError(
            "A process that was measuring images has ended, perhaps because it ran out of memory. "
            "Finished work is kept: start the study again to resume."
        ) from None
    finally:
        pool.shutdown(kill_workers=True)
    return results


def _run_pickled_batch(batch: bytes) -> list[TaskResult]:
    return list(map(run_in_worker, pickle.loads(batch)))


def _initialise_worker(parent_pid: int) -> None:
    """Make this worker ignore SIGINT, and exit when its parent does, even if the parent is killed."""
    import psutil

    def wait_and_exit() -> None:
        parent.wait()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = psutil.Process(parent_pid)
    Thread(target=wait_and_exit, daemon=True).start()
