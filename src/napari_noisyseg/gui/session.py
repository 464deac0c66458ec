"""Connects the state, the controllers and the presenters. A viewer has one session, which outlives the panel."""

from functools import partial
from typing import Any
from weakref import WeakSet

from napari.viewer import Viewer
from qtpy.QtCore import QObject, QTimer, Signal

from napari_noisyseg.gui.controller import Controller
from napari_noisyseg.gui.count_window import CountWindow
from napari_noisyseg.gui.counting import PointCountController
from napari_noisyseg.gui.dialogs import QtDialogs
from napari_noisyseg.gui.file_controller import FileController
from napari_noisyseg.gui.jobs import JobRunner, format_error
from napari_noisyseg.gui.layers.changes import ChangePresenter
from napari_noisyseg.gui.layers.compartments import CompartmentPresenter
from napari_noisyseg.gui.layers.drawing import DrawingPresenter
from napari_noisyseg.gui.layers.images import ImagePresenter
from napari_noisyseg.gui.layers.masks import MaskPresenter
from napari_noisyseg.gui.layers.overlays import Overlays
from napari_noisyseg.gui.layers.review import ReviewPresenter
from napari_noisyseg.gui.layers.scene import Scene
from napari_noisyseg.gui.state import PanelState
from napari_noisyseg.project.counting import StudyCountSession

_DEBOUNCE_MILLISECONDS = 80
"""Presenters update this long after a change, so that a burst of changes, such as a drag, causes one update."""
_sessions: "WeakSet[Session]" = WeakSet()


class Session(QObject):
    changed = Signal()
    progress_reported = Signal(list)
    """Qt relays of the state's signals, for widgets: Qt disconnects a widget when it is deleted."""

    @classmethod
    def get_or_create(cls, viewer: Viewer) -> "Session":
        """Return the open session of `viewer`, or a new one."""
        matches = (session for session in _sessions if not session.is_closed and session.viewer.window == viewer.window)
        return next(matches, None) or cls(viewer)

    def __init__(self, viewer: Viewer) -> None:
        super().__init__()
        self.viewer, self.is_closed = viewer, False
        self.state, self.scene = state, scene = PanelState(), Scene(viewer)
        self.controller = controller = Controller(state)
        self.run_action = controller.run_action
        self.file_controller = FileController(controller, QtDialogs(self.parent))
        self.count_controller = PointCountController(controller)
        self.overlays = Overlays(scene, self.file_controller.create_export_job)
        self.image_presenter = ImagePresenter(controller, self.file_controller, scene)
        self.mask_presenter = MaskPresenter(state, self.overlays, scene.call_queue, self._create_runner)
        self.review_presenter = ReviewPresenter(state, scene, self.overlays, self._create_runner())
        self.drawing_presenter = DrawingPresenter(controller, scene)
        self.compartment_presenter = CompartmentPresenter(
            controller, scene, self.drawing_presenter, self._create_runner()
        )
        self.change_presenter = ChangePresenter(state, scene, self._create_runner(), self._create_runner())
        self.count_window: CountWindow | None = None

        self._debounce_timer = QTimer(self, interval=_DEBOUNCE_MILLISECONDS, singleShot=True)
        self._debounce_timer.timeout.connect(self._sync_presenters)
        state.changed.connect(self._on_changed)
        state.progress_reported.connect(self._on_progress)
        scene.changed.connect(self._on_changed)
        scene.call_queue.drained.connect(self._schedule_sync)
        scene.call_queue.failed.connect(self._show_error)
        camera = viewer.scene.camera.events
        for event in (camera.center, camera.zoom, viewer.canvas.events.size):
            # napari holds a strong reference to a partial, so the viewer keeps its session alive.
            event.connect(partial(self._on_view_changed))
        self._debounce_timer.start()
        _sessions.add(self)

    def _create_runner(self) -> JobRunner:
        """Create a runner for display-only jobs. Their errors never replace another error message."""
        return JobRunner(
            on_failed=lambda text: None if self.state.has_error else self.state.set_status(text, is_error=True),
            on_finished=self._schedule_sync,
        )

    def _schedule_sync(self) -> None:
        if not (self.is_closed or self._debounce_timer.isActive()):
            self._debounce_timer.start()

    def _on_view_changed(self, *_: Any) -> None:
        if not self.is_closed:
            self._debounce_timer.start()

    def _on_changed(self) -> None:
        if not self.is_closed:
            self._schedule_sync()
            self._show_count_window()
            self.changed.emit()

    def _show_count_window(self) -> None:
        if self.state.point_count and self.count_window is None:
            self.count_window = window = CountWindow(self.state.point_count, self.parent())
            window.finished.connect(partial(self.run_action, self._on_count_finished))
            window.open()

    def _on_count_finished(self, _: int) -> None:
        window, count, self.count_window = self.count_window, self.state.point_count, None
        self.count_controller.stop_count()
        if window:
            window.deleteLater()
        if isinstance(count, StudyCountSession):
            self.file_controller.save_point_count()

    def _on_progress(self, records: list[Any]) -> None:
        if not self.is_closed:
            self._schedule_sync()
            self.progress_reported.emit(records)

    def _sync_presenters(self) -> None:
        state = self.state
        if self.scene.call_queue.is_busy:
            return
        try:
            self.image_presenter.sync_layers()
            if state.is_image_ready and state.reader is not None and not state.point_count:
                view = self.scene.get_visible_window()
                self.drawing_presenter.sync_layers(view)
                self.mask_presenter.sync_layers(view)
                if self.overlays.update_swipe_edge(view):
                    self.mask_presenter.refresh_overlay()
                self.compartment_presenter.sync_layers(view)
                self.change_presenter.sync_layers(view)
                self.review_presenter.sync_layers()
                # Another stroke is likely, and a running measurement is slow to cancel.
                is_painting = self.drawing_presenter.brush.is_active and state.training_status is not None
                self.controller.sync_measurement(defer=self.mask_presenter.is_previewing or is_painting)
        except Exception as error:
            self._show_error(error)

    def _show_error(self, error: Exception) -> None:
        self.state.set_status(format_error(error), is_error=True)

    @property
    def is_idle(self) -> bool:
        presenters = self.mask_presenter, self.review_presenter, self.compartment_presenter, self.change_presenter
        is_busy = any(worker.is_busy for worker in (self.state, self.scene.call_queue, *presenters))
        return not (is_busy or self._debounce_timer.isActive())

    def attach_to_window(self, window: QObject) -> None:
        """Tie the lifetime of the session to `window`, unless it is already attached."""
        if self.parent() is None:
            self.setParent(window)
            window.destroyed.connect(partial(self.close))

    def close(self, *_: Any) -> None:
        """Cancel the pending calls and the running job."""
        self.is_closed = True
        self.scene.call_queue.cancel_pending()
        with self.state.changed.blocked():
            self.controller.close()
