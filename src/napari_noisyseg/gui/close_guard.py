"""Offers to save unsaved work when the user closes the window or the panel's dock."""

from collections.abc import Callable
from functools import partial
from typing import Any

from napari.qt import QtViewer
from qtpy.QtCore import QEvent, QObject, QTimer
from qtpy.QtWidgets import QWidget

from napari_noisyseg.gui.session import Session


class CloseGuard(QObject):
    """An event filter on `window`, which owns it, so that it outlives the panel as `session` does."""

    def __init__(self, session: Session, window: QWidget) -> None:
        super().__init__(window)
        self._session, self._is_confirmed = session, False
        window.installEventFilter(self)

    def eventFilter(self, window: Any, event: Any) -> bool:
        if event.type() != QEvent.Type.Close or self._is_confirmed or self._session.is_closed:
            return False
        # File > Exit and `Viewer.close` send the same event. Only the latter has already closed the canvas.
        if window.findChild(QtViewer).isHidden() or not self._has_unsaved_work():
            return False
        event.ignore()
        # Qt ignores a request to close while it delivers a close event.
        self._confirm_close(lambda: QTimer.singleShot(0, self._close_window))
        return True

    def attach_to_dock(self, dock: Any) -> None:
        """Intercept the close button of napari's `dock`, which removes the dock without sending a close event."""
        dock.destroyOnClose = partial(self._on_dock_closing, partial(type(dock).destroyOnClose, dock))

    def _on_dock_closing(self, close_dock: Callable[[], object]) -> None:
        # A running job outlives the dock, and the project cannot be saved until it ends.
        if self._has_unsaved_work() and not self._session.controller.is_user_job_running:
            self._confirm_close(close_dock)
        else:
            close_dock()

    def _has_unsaved_work(self) -> bool:
        self._session.state.action_starting.emit()
        return self._session.state.has_unsaved_work

    def _confirm_close(self, on_confirmed: Callable[[], object]) -> None:
        self._session.run_action(self._session.file_controller.confirm_close, on_confirmed)

    def _close_window(self) -> None:
        self._is_confirmed = True
        # napari's override of `close` would reset its record of whether to quit the application.
        self._is_confirmed = QWidget.close(self.parent())
