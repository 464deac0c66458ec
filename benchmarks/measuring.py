"""Measurement of time and peak memory, and the decoding baseline that the benchmarks compare with."""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import psutil

CAN_PIN = hasattr(os, "sched_setaffinity")


class Cost(NamedTuple):
    seconds: float
    gigabytes: float


def measure_call(function: Callable[[], Any]) -> tuple[float, Any]:
    """Return the wall time of `function` in seconds, and its result."""
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def measure_best_seconds(function: Callable[[], object], time_budget_seconds: float = 3) -> float:
    """Return the best time of up to five calls of `function`, which discounts lazy imports and cold caches."""
    times: list[float] = []
    while len(times) < 5 and sum(times) < time_budget_seconds:
        times.append(measure_call(function)[0])
    return min(times)


def measure_peak_gigabytes(pid: int, is_running: Callable[[], bool]) -> float:
    """Poll while `is_running()`, and return the sum of the peak resident memory of `pid` and of each child."""
    peaks: dict[int, int] = {}
    for iteration in count():
        is_last = not is_running()
        with suppress(psutil.Error):
            # Listing the children is slow enough to affect the timing.
            children = psutil.Process(pid).children() if iteration % 100 == 99 else []
            peaks |= {child.pid: peaks.get(child.pid, 0) for child in children}
        for process_id in {pid, *peaks}:
            with suppress(psutil.Error, OSError, IndexError):
                peaks[process_id] = max(peaks.get(process_id, 0), _read_memory_bytes(process_id))
        if is_last:
            break
        time.sleep(0.01)
    return sum(peaks.values()) / 1e9


def _read_memory_bytes(pid: int) -> int:
    """Return the peak resident memory of `pid` on Linux, and its current resident memory elsewhere."""
    if (status := Path(f"/proc/{pid}/status")).exists():
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    return int(psutil.Process(pid).memory_info().rss)


def run_process(command: Sequence[object], *, one_core: bool = False) -> Cost:
    """Run `command` and return its cost. A non-zero exit status raises `RuntimeError` with the output."""

    def set_affinity() -> None:
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

    arguments = [str(word) for word in command]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        start = time.perf_counter()
        with subprocess.Popen(
            arguments, stdout=log, stderr=log, preexec_fn=set_affinity if one_core else None
        ) as process:
            peak = measure_peak_gigabytes(process.pid, lambda: process.poll() is None)
        seconds = time.perf_counter() - start
        if process.returncode:
            log.seek(0)
            raise RuntimeError(log.read().strip() or f"exit status {process.returncode}")
    return Cost(seconds, peak)


def decode_images(paths: Sequence[Path]) -> None:
    """Decode the finest level of each of `paths`, on all cores, with the package's readers."""
    from napari_noisyseg.masks.pyramid import MASK_TILE_SIZE
    from napari_noisyseg.parallel import map_threaded
    from napari_noisyseg.slides.opening import open_slide
    from napari_noisyseg.tiling import Window

    def read_image(path: Path) -> int:
        level = open_slide(path).levels[0]
        tiles = Window.from_shape(level.shape).iter_tiles(MASK_TILE_SIZE)
        return sum(map_threaded(lambda tile: len(level[tile.slices]), tiles))

    sum(map_threaded(read_image, paths) if len(paths) > 1 else map(read_image, paths))
