"""Runs one job at a time off the main thread.

napari's generator workers lose a `RuntimeError`, which is what torch raises, and never close a cancelled generator.
"""

import ctypes
import logging
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any, NoReturn

from psygnal import EmitLoopError
from qtpy.QtCore import QObject, Qt, Signal

from napari_noisyseg.errors import get_user_message
from napari_noisyseg.progress import Job, Progress

_REPORT_INTERVAL_SECONDS = 0.2
"""Each report redraws the window, which without a GPU takes time from the job."""
_logger = logging.getLogger(__name__)


def format_error(error: BaseException) -> str:
    """Return the message to show for `error`, and log its traceback if it is an internal error."""
    while isinstance(error, EmitLoopError) and error.__cause__:
        error = error.__cause__
    if (message := get_user_message(error)) is None:
        _logger.error("Unexpected failure", exc_info=error)
    return message or f"Something went wrong ({type(error).__name__}: {error})."


def raise_error(error: Exception) -> NoReturn:
    """Raise `error`. This is the default `on_error` of a job."""
    raise error


def _trim_heap() -> None:
    """Return freed memory to the system. glibc keeps it in per-thread arenas, and every job starts new threads."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class _JobThread(threading.Thread):
    def __init__(
        self,
        job: Job[Any],
        on_done: Callable[[Any], object],
        on_error: Callable[[Exception], object],
        on_update: Callable[[Any], None],
        previous: threading.Thread | None,
    ) -> None:
        super().__init__(name="noisyseg job")
        self.on_done, self.on_error, self.is_cancelled, self.is_finished = on_done, on_error, False, False
        self.records: deque[Progress] = deque()
        self.results: list[Any] = []
        self.error: Exception | None = None
        self._job, self._on_update, self._previous = job, on_update, previous

    def run(self) -> None:
        if sys.platform == "linux":
            # On Linux this lowers the priority of only this thread and its children, so the GUI stays responsive.
            os.nice(4)
        if self._previous:
            self._previous.join()
            self._previous = None
        last_report_time = 0.0
        try:
            while not self.is_cancelled and threading.main_thread().is_alive():
                self.records.append(record := next(self._job))
                # The first estimate is reported without delay.
                is_urgent = record.stage == "Estimating" and (record.partial or record.estimate)
                if is_urgent or monotonic() - last_report_time > _REPORT_INTERVAL_SECONDS:
                    last_report_time = monotonic()
                    self._notify_runner()
        except StopIteration as stop:
            self.results.append(stop.value)
        except Exception as error:
            self.error = error
        finally:
            self._job.close()
            self.is_finished = True
            self._notify_runner()
            _trim_heap()

    def _notify_runner(self) -> None:
        # Qt raises these after the runner has been deleted.
        with suppress(RuntimeError, AttributeError):
            self._on_update(self)


class JobRunner(QObject):
    """Runs a job in a thread, and calls every callback on the main thread."""

    _thread_updated = Signal(object)

    def __init__(
        self,
        *,
        on_failed: Callable[[str], None],
        on_finished: Callable[[], None],
        on_progress: Callable[[list[Progress]], None] = lambda records: None,
        is_sequential: bool = False,
    ) -> None:
        """If `is_sequential`, a job starts only after the thread of a cancelled one has exited."""
        super().__init__()
        self._on_failed, self._on_progress, self._on_finished = on_failed, on_progress, on_finished
        self._current: _JobThread | None = None
        self._latest: _JobThread | None = None
        self._is_sequential = is_sequential
        self._thread_updated.connect(self._on_thread_updated, Qt.ConnectionType.QueuedConnection)

    @property
    def is_busy(self) -> bool:
        return self._current is not None

    def start_job[T](
        self, job: Job[T], on_done: Callable[[T], object], on_error: Callable[[Exception], object] = raise_error
    ) -> None:
        """Cancel any running job, start `job`, and pass its result to `on_done` or its exception to `on_error`.

        An exception that either callback raises is reported to `on_failed`.
        """
        self.cancel_job()
        previous = self._latest if self._is_sequential else None
        self._current = self._latest = _JobThread(
            job, on_done, on_error, lambda thread: self._thread_updated.emit(thread), previous
        )
        self._current.start()

    def cancel_job(self, *, wait: bool = False) -> None:
        """Stop the job at its next step, and discard its result.

        With `wait`, the runner stays busy until then, and a job past its last step still delivers its result.
        """
        if self._current:
            self._current.is_cancelled = True
        if not wait:
            self._current = None

    def _on_thread_updated(self, thread: _JobThread) -> None:
        if thread.is_finished and thread is self._latest:
            # Release the thread, which references the job's results.
            self._latest = None
        if thread is not self._current:
            return
        is_finished = thread.is_finished
        try:
            if thread.records:
                self._on_progress([thread.records.popleft() for _ in range(len(thread.records))])
            if is_finished and self._current is thread:
                self._current = None
                if thread.error:
                    thread.on_error(thread.error)
                for result in thread.results:
                    thread.on_done(result)
        except Exception as error:
            self._on_failed(format_error(error))
        if is_finished:
            self._on_finished()
