"""A queue of calls on the GUI thread, one per iteration of the event loop."""

from collections import deque
from collections.abc import Callable

from psygnal import Signal
from qtpy.QtCore import QTimer


class DeferredCallQueue:
    """Each change to a napari layer takes 10 ms or more, so several in one iteration would block the GUI."""

    failed = Signal(Exception)
    drained = Signal()

    def __init__(self) -> None:
        self._calls: deque[Callable[[], object]] = deque()
        self._timer = QTimer(interval=1)
        self._timer.timeout.connect(self._run_next_call)

    @property
    def is_busy(self) -> bool:
        return bool(self._calls)

    def enqueue_calls(self, *calls: Callable[[], object]) -> None:
        """Append `calls`. An exception from one is emitted by `failed`, and the rest still run."""
        self._calls.extend(calls)
        self._timer.start()

    def cancel_pending(self) -> None:
        self._calls.clear()

    def _run_next_call(self) -> None:
        try:
            if self._calls:
                self._calls.popleft()()
        except Exception as error:
            self.failed.emit(error)
        if not self._calls:
            self._timer.stop()
            self.drained.emit()
