"""The window of a blind count. It shows tissue and a crosshair, and nothing of the mask, the file or its group."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from qtpy.QtCore import QLineF, QRectF, Qt
from qtpy.QtGui import QColor, QImage, QKeySequence, QPainter, QPen, QShortcut
from qtpy.QtWidgets import QApplication, QDialog, QGridLayout, QHBoxLayout, QLabel, QPushButton, QVBoxLayout, QWidget

from napari_noisyseg.arrays import Rgb
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.gui.file_controller import SAVE_AS_OPTION
from napari_noisyseg.gui.jobs import format_error
from napari_noisyseg.gui.prompts import ask_option, ask_run_directory
from napari_noisyseg.measurements.points import SKIPPED
from napari_noisyseg.progress import run_to_completion
from napari_noisyseg.project.counting import CountSession, open_count_session
from napari_noisyseg.project.project import Project
from napari_noisyseg.project.storage.saving import save_project

_VIEW_SIDE, _ZOOM_FACTOR = 408, 8
"""In screen pixels: the side of each view, and of one image pixel in the zoomed view."""


class PointView(QWidget):
    """The tissue around a point under a crosshair, optionally zoomed in."""

    def __init__(self, *, is_zoomed: bool) -> None:
        super().__init__()
        self.setFixedSize(_VIEW_SIDE, _VIEW_SIDE)
        self._is_zoomed, self._image = is_zoomed, QImage()

    def set_image(self, rgb: Rgb | None) -> None:
        """Show the square uint8 `rgb`, which is centred on the point. None clears the view."""
        self._image = QImage()
        if rgb is not None:
            margin = (len(rgb) - _VIEW_SIDE // _ZOOM_FACTOR) // 2 if self._is_zoomed else 0
            crop = np.ascontiguousarray(rgb[margin : len(rgb) - margin, margin : len(rgb) - margin])
            data, side = crop.tobytes(), len(crop)
            self._image = QImage(data, side, side, 3 * side, QImage.Format.Format_RGB888).copy()
        self.update()

    def paintEvent(self, event: Any) -> None:
        if self._image.isNull():
            return
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.SmoothPixmapTransform, not self._is_zoomed)
            painter.drawImage(self.rect(), self._image)
            centre, gap = _VIEW_SIDE / 2, _ZOOM_FACTOR / 2 + 1
            # Lime on black is visible on any stain and on glass.
            for colour, width in (("black", 4), ("#7dff3c", 2)):
                painter.setPen(QPen(QColor(colour), width))
                for x, y in ((1, 0), (-1, 0), (0, 1), (0, -1)):
                    painter.drawLine(QLineF(2 * gap * x, 2 * gap * y, 34 * x, 34 * y).translated(centre, centre))
            if self._is_zoomed:
                for colour, radius in (("#7dff3c", gap), ("black", gap + 1)):
                    painter.setPen(QColor(colour))
                    painter.drawRect(QRectF(centre - radius, centre - radius, 2 * radius - 1, 2 * radius - 1))


class CountWindow(QDialog):
    """Asks for the class of each point, and records the answers."""

    def __init__(self, session: CountSession, parent: QWidget | None = None) -> None:
        super().__init__(parent)
        self.setWindowTitle("Blind point count")
        self.point_count, self.progress_label = session, QLabel()
        self.point_views = [PointView(is_zoomed=False), PointView(is_zoomed=True)]
        self.progress_label.setTextFormat(Qt.TextFormat.PlainText)
        self.progress_label.setWordWrap(True)
        self.class_buttons = [
            self._create_button(name, str(class_id) if class_id < 10 else "", partial(session.record_answer, class_id))
            for class_id, name in enumerate(session.project.schema.names, 1)
        ]
        self.skip_button = self._create_button("Skip", "S", partial(session.record_answer, SKIPPED))
        self.skip_button.setToolTip("Only where you cannot tell. Skipping the hard points biases the result.")
        self.undo_button = self._create_button("Undo", "Backspace", session.undo_answer)
        self.finish_button = self._create_button("Finish", "", self.accept)
        self.finish_button.setToolTip("Every answer is kept, and you can go on later.")
        layout, views, buttons = QVBoxLayout(self), QHBoxLayout(), QGridLayout()
        for view in self.point_views:
            views.addWidget(view)
        for index, button in enumerate([*self.class_buttons, self.skip_button, self.undo_button, self.finish_button]):
            buttons.addWidget(button, *divmod(index, 8))
        layout.addWidget(QLabel("<b>What is under the crosshair?</b> A nucleus counts as the tissue around it."))
        layout.addLayout(views)
        layout.addLayout(buttons)
        layout.addWidget(self.progress_label)
        self._run_action(lambda: None)

    def _create_button(self, text: str, key: str, action: Callable[[], object]) -> QPushButton:
        button = QPushButton(text.replace("&", "&&") + (f" ({key})" if key else ""), autoDefault=False)
        button.clicked.connect(lambda: self._run_action(action))
        if key:
            # Key auto-repeat would answer points that the user has not seen.
            QShortcut(QKeySequence(key), self, autoRepeat=False).activated.connect(button.click)
        return button

    def _run_action(self, action: Callable[[], object]) -> None:
        question = None
        try:
            action()
            question = self.point_count.get_question()
            self.progress_label.setText(self.point_count.format_progress())
        except Exception as error:
            self.progress_label.setText(format_error(error))
        for view in self.point_views:
            view.set_image(question and question.picture)
        for button in (*self.class_buttons, self.skip_button):
            button.setEnabled(question is not None)


def _ask_save_as(project: Project, error: Exception) -> None:
    """Show the `error` of saving `project`, and save it to a directory that the user names. Cancel raises `error`."""
    if not (ask_option(None, format_error(error), (SAVE_AS_OPTION,)) and (root := ask_run_directory(None))):
        raise error
    try:
        run_to_completion(save_project(project, root))
    except (NoisysegError, OSError) as next_error:
        _ask_save_as(project, next_error)


def run_count_window(run_directory: Path, point_count: int | None) -> str:
    """Count points for the study in `run_directory`, adding `point_count` new ones, and return the status message."""
    application = QApplication.instance() or QApplication([])
    session, prefix = None, ""
    try:
        with open_count_session(run_directory, point_count) as session:
            CountWindow(session).exec()
    except (NoisysegError, OSError) as error:
        if session is None:
            raise
        _ask_save_as(session.project, error)
        prefix = f"Saved to {session.project.run_path}. "
    del application
    points = session.project.collect_study_points()
    return prefix + (points.status_message if points else "No point lies in measured tissue.")
