"""The dock widget: the next action and the result at the top, and the collapsible steps below."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

from napari.viewer import Viewer
from qtpy.QtCore import Qt
from qtpy.QtGui import QKeySequence, QShortcut
from qtpy.QtWidgets import QDockWidget, QFrame, QMenu, QProgressBar, QPushButton, QScrollArea, QVBoxLayout, QWidget

from napari_noisyseg.gui.close_guard import CloseGuard
from napari_noisyseg.gui.layers.changes import CHANGES_LAYER
from napari_noisyseg.gui.layers.overlays import REVIEW_MAP_LAYER
from napari_noisyseg.gui.result_summary import format_result_summary
from napari_noisyseg.gui.session import Session
from napari_noisyseg.gui.stain_chooser import StainChooser
from napari_noisyseg.gui.state import NextAction
from napari_noisyseg.gui.steps.labels import LabelsStep
from napari_noisyseg.gui.steps.measure import MeasureStep
from napari_noisyseg.gui.steps.review import ReviewStep
from napari_noisyseg.gui.steps.slide import SlideStep
from napari_noisyseg.gui.steps.study import StudyStep
from napari_noisyseg.gui.steps.train import TrainStep
from napari_noisyseg.gui.widgets import StepWidget, create_label, create_row
from napari_noisyseg.progress import Progress

_STYLE = """
QPushButton#next_action_button { background: #0072b2; color: white; font-weight: bold; padding: 8px; }
QPushButton#next_action_button:hover { background: #0a84c8; }
QPushButton#heading { text-align: left; font-weight: bold; padding: 3px 8px; }
QLabel#headline_label { font-size: 20px; font-weight: bold; }
QLabel#message_label { padding: 2px; }
QLabel#message_label[failed="true"] { background: rgba(213, 94, 0, 70); border-radius: 3px; }
QProgressBar { text-align: center; }
QProgressBar::chunk { background: rgba(30, 144, 214, 150); }
"""
_MESSAGE_HEIGHT = 66
_STAGE_TITLES = {
    "Making noisy labels": "Reading the tissue",
    "Training": "Learning",
    "Fitting": "Learning",
    "Segmenting": "Measuring",
}


class Panel(QWidget):
    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__()
        self.session = session = Session.get_or_create(napari_viewer)
        self.slide_step, self.labels_step, self.train_step = SlideStep(session), LabelsStep(session), TrainStep(session)
        self.review_step, self.measure_step = ReviewStep(session), MeasureStep(session)
        self.study_step = StudyStep(session)
        self.steps: list[StepWidget] = [self.slide_step, self.labels_step, self.train_step]
        self.steps += [self.review_step, self.measure_step, self.study_step]
        self.next_action_button = self.slide_step.create_button("", self._run_next_action)
        self.cancel_button = self.slide_step.create_button("Cancel", session.controller.cancel_job)
        self.stain_chooser = StainChooser(partial(session.run_action, session.controller.set_stain_and_resume))
        self.progress_bar = QProgressBar(maximum=1000)
        self.headline_label, self.detail_label, self.message_label = create_label(), create_label(), create_label()
        for name in ("next_action_button", "headline_label", "message_label"):
            getattr(self, name).setObjectName(name)
        self._progress_row = create_row(self.progress_bar, self.cancel_button)
        self.message_label.setAlignment(Qt.AlignmentFlag.AlignTop)
        self.detail_label.setAlignment(Qt.AlignmentFlag.AlignTop)
        # Fixed heights keep the buttons from moving when results and messages change.
        self._progress_row.setFixedHeight(34)
        self.next_action_button.setFixedHeight(34)
        self.headline_label.setFixedHeight(28)
        self.detail_label.setFixedHeight(40)
        self.project_button = QPushButton("Project")
        self.project_button.setMenu(QMenu(self.project_button))
        self.project_button.menu().aboutToShow.connect(self._fill_menu)
        self._stage, self._start_time, self._start_fraction = "", 0.0, 0.0
        self._headings: list[QPushButton] = []
        self._create_layout()
        self._bind_keys()
        session.changed.connect(self.refresh_widgets)
        session.progress_reported.connect(self._show_progress)
        self.expand_step(self.slide_step)

    def _create_layout(self) -> None:
        self.setStyleSheet(_STYLE)
        self.setAcceptDrops(True)
        self.setMinimumWidth(330)
        step_container = QWidget()
        column = QVBoxLayout(step_container)
        column.setContentsMargins(0, 0, 0, 0)
        column.setSpacing(2)
        for step in self.steps:
            self._headings.append(heading := step.create_button("", partial(self.expand_step, step)))
            heading.setObjectName("heading")
            column.addWidget(heading)
            column.addWidget(step, stretch=1)
        scroll = QScrollArea(widgetResizable=True, frameShape=QFrame.Shape.NoFrame)
        scroll.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        scroll.setWidget(step_container)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(6, 6, 6, 2)
        layout.setSpacing(4)
        top_row = create_row(self.next_action_button, self._progress_row, self.project_button)
        for index in (0, 1):
            top_row.layout().setStretch(index, 1)
        message_area = QScrollArea(widgetResizable=True, frameShape=QFrame.Shape.NoFrame)
        message_area.setWidget(self.message_label)
        message_area.setFixedHeight(_MESSAGE_HEIGHT)
        for widget in (top_row, self.stain_chooser, self.headline_label, self.detail_label, scroll, message_area):
            layout.addWidget(widget, stretch=int(widget is scroll))

    def _fill_menu(self) -> None:
        menu, files, run_action = self.project_button.menu(), self.session.file_controller, self.session.run_action
        menu.clear()
        actions = {
            "New": files.create_project,
            "Open…": self.slide_step.open_directory,
            "Save": files.save_project,
            "Save as…": files.save_project_as,
        }
        for text, action in actions.items():
            menu.addAction(text, partial(run_action, action))
        history_menu = menu.addMenu("Go back to how it was before")
        for version in files.list_versions():
            history_menu.addAction(version, partial(run_action, files.restore_version, version))
        history_menu.setEnabled(not history_menu.isEmpty())

    def _bind_keys(self) -> None:
        session = self.session
        actions: dict[str, Callable[[], object]] = {
            **{str(index + 1): partial(self._on_class_key, index) for index in range(9)},
            "H": self.review_step.toggle_mask,
            "N": session.review_presenter.show_next_uncertain_tile,
            "PgUp": partial(session.controller.show_adjacent_image, -1),
            "PgDown": partial(session.controller.show_adjacent_image, 1),
        }
        self._shortcuts = {key: QShortcut(QKeySequence(key), self) for key in actions}
        for key, action in actions.items():
            self._shortcuts[key].activated.connect(partial(session.run_action, action))

    def _on_class_key(self, index: int) -> None:
        self._expanded_step.on_class_key(index)

    def expand_step(self, selected_step: StepWidget) -> None:
        """Expand `selected_step` and collapse the others."""
        self._expanded_step = selected_step
        for number, (step, heading) in enumerate(zip(self.steps, self._headings, strict=True), 1):
            step.setVisible(step is selected_step)
            heading.setText(f"{'▾' if step is selected_step else '▸'}  {number}  {step.title}")
        self.session.scene.stop_drawing()
        self.session.change_presenter.is_table_visible = selected_step is self.review_step
        if selected_step is not self.review_step:
            for key in (REVIEW_MAP_LAYER, CHANGES_LAYER):
                self.session.scene.set_visible(key, False)
        self.session.state.changed.emit()

    def _run_next_action(self) -> None:
        session = self.session
        action = session.state.next_action
        if session.state.is_busy:
            return
        if action is NextAction.OPEN:
            self.slide_step.open_images()
        elif action is NextAction.RELINK:
            self.slide_step.ask_relink_path()
        elif not session.state.is_image_ready and session.state.image:
            session.controller.show_image(session.state.image)
        elif action is NextAction.EXPORT:
            self.measure_step.ask_export_path()
        elif action is NextAction.STUDY:
            self.expand_step(self.study_step)
            session.file_controller.start_study()
        elif action is NextAction.REPORT:
            self.study_step.open_report()
        elif action is NextAction.APPLY:
            session.controller.measure_current_image()
        else:
            session.controller.train_model(fine_tune=action is NextAction.UPDATE)

    def _show_progress(self, records: list[Progress]) -> None:
        record, now = records[-1], monotonic()
        fraction = record.done / record.total if record.total else 0
        if record.stage != self._stage or fraction < self._start_fraction:
            self._stage, self._start_time, self._start_fraction = record.stage, now, fraction
        elapsed, advance = now - self._start_time, fraction - self._start_fraction
        text = _STAGE_TITLES.get(record.stage, record.stage).replace("%", "% ")
        if advance > 0 and elapsed > 0.5:
            seconds_left = elapsed * (1 - fraction) / advance
            text += f", {seconds_left / 60:.0f} min left" if seconds_left > 90 else f", {seconds_left:.0f} s left"
        self._show_result()
        self.progress_bar.setValue(int(1000 * fraction))
        self.progress_bar.setFormat(text)

    def refresh_widgets(self) -> None:
        """Update the widgets from the session's state."""
        with self.session.state.project_cache.suppress_invalidation(self.session.state.project):
            self._sync_widgets()

    def _sync_widgets(self) -> None:
        state, project = self.session.state, self.session.state.project
        text = state.next_action.value
        self.next_action_button.setText(text if project.settings.is_trichrome else text.replace(" fibrosis", ""))
        self.next_action_button.setVisible(not state.is_busy)
        self._progress_row.setVisible(state.is_busy)
        self.project_button.setToolTip(f"Saved as {project.run_path.name}" if project.run_path else "Not saved yet")
        self._show_result()
        if self.message_label.property("failed") != state.has_error:
            self.message_label.setProperty("failed", state.has_error)
            self.message_label.style().polish(self.message_label)
        # napari binds these keys too, so each shortcut is enabled only while it applies.
        for key, shortcut in self._shortcuts.items():
            is_applicable = not key.isdigit() or int(key) <= len(project.settings.classes)
            shortcut.setEnabled(is_applicable and state.image is not None)
        self._expanded_step.refresh_widgets()

    def _show_result(self) -> None:
        state = self.session.state
        is_hidden = state.point_count or state.stain_question
        headline, lines, flags = ("", [], "") if is_hidden else format_result_summary(state)
        for label in (self.headline_label, self.detail_label):
            label.setVisible(state.stain_question is None)
        self.stain_chooser.set_question(state.stain_question)
        self.headline_label.setText(headline)
        self.detail_label.setText("\n".join(lines))
        warning = flags and f"⚠ {flags[0].upper()}{flags[1:]}."
        self.message_label.setText("\n".join(filter(None, [state.status_message, warning])))

    def showEvent(self, event: Any) -> None:
        """Attach the session to the top-level window, so that jobs outlive the dock and end with the window."""
        window: Any = self
        while window.parent() is not None:
            window = window.parent()
        if window is not self:
            self.session.attach_to_window(window)
            guard = window.findChild(CloseGuard) or CloseGuard(self.session, window)
            if isinstance(dock := self.parent(), QDockWidget):
                guard.attach_to_dock(dock)

    def dragEnterEvent(self, event: Any) -> None:
        event.setAccepted(any(url.isLocalFile() for url in event.mimeData().urls()))

    def dropEvent(self, event: Any) -> None:
        paths = [Path(url.toLocalFile()) for url in event.mimeData().urls() if url.isLocalFile()]
        self.session.run_action(self.session.file_controller.open_paths, paths)
