"""A long job is a generator of `Progress` records, which supports progress bars, previews and cancellation."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any


@dataclass(frozen=True)
class Progress:
    stage: str
    done: float
    total: float
    loss: float | None = None
    partial: Any = None
    """The intermediate result, if any: a model in training or a mask being filled."""
    estimate: Any = None
    """A provisional percentage, if it has changed."""


type Job[T] = Generator[Progress, None, T]


def map_progress[T](job: Job[T], transform: Callable[[Progress], Progress]) -> Job[T]:
    """Run `job`, applying `transform` to each of its progress records."""
    with closing(job):
        while True:
            try:
                progress = next(job)
            except StopIteration as stop:
                result: T = stop.value
                return result
            yield transform(progress)


def wrap_subjob[T](job: Job[T], stage: str, index: int, count: int) -> Job[T]:
    """Report `job` as `stage`, numbered by its zero-based `index` among `count` jobs, unless it is the only one."""
    return job if count == 1 else map_progress(job, partial(replace, stage=f"{stage} ({index + 1} of {count})"))


def run_to_completion[T](job: Job[T], on_progress: Callable[[Progress], object] | None = None) -> T:
    """Run `job` to its end, pass each progress record to `on_progress`, and return its result."""
    try:
        while True:
            progress = next(job)
            if on_progress:
                on_progress(progress)
    except StopIteration as stop:
        result: T = stop.value
        return result
    finally:
        job.close()
