"""Running a study's tasks on a dask.distributed cluster whose workers share the run's disk.

This module only connects to a scheduler and opens no listening socket. Tasks hold paths and the model, never pixels,
and are idempotent, so the scheduler may reassign a dead worker's tasks.
"""

from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import batched
from typing import Any

from distributed import Client, KilledWorker
from distributed.client import ClosedClientError
from distributed.comm.core import CommClosedError

from napari_noisyseg.errors import NoisysegError, RunInterruptedError
from napari_noisyseg.inference.tiles import TileLabeller
from napari_noisyseg.masks.chunks import ChunkStore
from napari_noisyseg.masks.store import MaskStore
from napari_noisyseg.parallel import disable_nested_threads
from napari_noisyseg.pipeline.call_settings import merge_call_settings
from napari_noisyseg.preprocessing.reader import SlideReader
from napari_noisyseg.progress import Job, Progress, wrap_subjob
from napari_noisyseg.project.execution.task import ImageTask, TaskResult, run_in_worker
from napari_noisyseg.project.operations import MAX_PNG_PIXELS
from napari_noisyseg.slides.slide import Slide
from napari_noisyseg.tiling import Window

_TILES_PER_BLOCK = 32
"""Enough tiles in one dask task to amortise opening the slide."""


def connect_to_scheduler(address: str) -> Client:
    """Return a client of the dask scheduler at `address`."""
    try:
        return Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise NoisysegError(f"No dask scheduler answers at {address} ({error}). Start one, or leave it out.") from None


def run_on_cluster(client: Client, tasks: Sequence[ImageTask]) -> Job[list[TaskResult]]:
    """Run `tasks` through `client`, and return their results in order."""
    with _report_lost_scheduler():
        return (yield from _run_tasks(client, tasks))


@contextmanager
def _report_lost_scheduler() -> Iterator[None]:
    try:
        yield
    except (CancelledError, CommClosedError, ClosedClientError):
        message = "The dask scheduler has gone. Finished work is kept: the same command resumes."
        raise RunInterruptedError(message) from None


def _run_tasks(client: Client, tasks: Sequence[ImageTask]) -> Job[list[TaskResult]]:
    """Submit one dask task for each image, but split large images into blocks if they cannot occupy every worker."""
    large_indices = [i for i, task in enumerate(tasks) if task.pixel_count > MAX_PNG_PIXELS and task.is_portable]
    split_indices = large_indices if len(large_indices) < max(_count_threads(client), 2) else []
    local_indices = [*split_indices, *(i for i, task in enumerate(tasks) if not task.is_portable)]
    futures = {i: client.submit(run_in_worker, t, pure=False) for i, t in enumerate(tasks) if i not in local_indices}
    results: dict[int, TaskResult] = {}
    try:
        for index in local_indices:
            job = tasks[index].run(partial(_run_blocks, client, tasks[index]) if index in split_indices else None)
            results[index] = yield from wrap_subjob(job, "Segmenting", len(results), len(tasks))
        for index, future in futures.items():
            while not _poll_future(future):
                stage = "Segmenting" if _count_threads(client) else "Waiting for workers"
                yield Progress(stage, len(local_indices) + sum(other.done() for other in futures.values()), len(tasks))
            try:
                results[index] = future.result()
            except KilledWorker:
                results[index] = None, "Every worker that tried this image died."
    finally:
        if client.status == "running":
            client.cancel(list(futures.values()))
    return [results[index] for index in range(len(tasks))]


def _count_threads(client: Client) -> int:
    if client.status != "running":
        raise CommClosedError
    try:
        return int(sum(client.nthreads().values()))
    except OSError as error:
        raise CommClosedError from error


def _poll_future(future: Any) -> bool:
    try:
        future.exception(timeout=0.3)
    except TimeoutError:
        return False
    return True


def _run_blocks(
    client: Client, task: ImageTask, reader: SlideReader, mask: MaskStore, tiles: Sequence[Window]
) -> Generator[list[int], None, None]:
    # The task would report any other exception as a failure of its image.
    with _report_lost_scheduler():
        yield from _submit_blocks(client, task, reader, mask, tiles)


def _submit_blocks(
    client: Client, task: ImageTask, reader: SlideReader, mask: MaskStore, tiles: Sequence[Window]
) -> Generator[list[int], None, None]:
    blocks = list(batched(tiles, _TILES_PER_BLOCK))
    # An open slide cannot be pickled, so each block reopens it.
    reader = replace(reader, slide=Slide([]), raw_overview=reader.raw_overview[:0])
    context = client.submit(_wrap_as_task, (task, reader, mask.writer), pure=False)
    futures = [client.submit(_segment_block, context, tuple(map(tuple, block)), pure=False) for block in blocks]
    try:
        for block, future in zip(blocks, futures, strict=True):
            for tile, (coarse_labels, counts) in zip(block, future.result(), strict=True):
                mask.paste_coarse_tile(tile, coarse_labels)
                yield counts
    except KilledWorker:
        raise NoisysegError("Every worker that tried a block of this image died.") from None
    finally:
        if client.status == "running":
            client.cancel(futures)


def _wrap_as_task(value: Any) -> Any:
    """Return `value`. A task's result is recomputed if its worker dies, whereas scattered data is lost."""
    return value


def _segment_block(
    context: tuple[ImageTask, SlideReader, ChunkStore], tiles: Sequence[Sequence[int]]
) -> list[tuple[Any, list[int]]]:
    task, reader, writer = context
    model, settings = task.project.model, task.project.settings
    assert model is not None
    image = task.image.open(settings.pixel_size)
    reader, results = replace(reader, slide=image.slide), []
    labeller = TileLabeller(model, reader, image.annotations, merge_call_settings(model, settings))
    with disable_nested_threads():
        for tile in (Window(*edges) for edges in tiles):
            labels, counts = labeller(tile)
            results.append((writer.write_tile(tile, labels), counts))
    return results
