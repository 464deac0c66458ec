"""The widget that shows an image segmented as each stain, and takes the answer in one click."""

from collections.abc import Callable

from qtpy.QtCore import Qt
from qtpy.QtGui import QImage, QPixmap
from qtpy.QtWidgets import QHBoxLayout, QLabel, QPushButton, QSizePolicy, QVBoxLayout, QWidget

from napari_noisyseg.gui.stain_candidates import StainCandidate, StainQuestion
from napari_noisyseg.gui.widgets import create_label
from napari_noisyseg.registry import STAINS

_THUMBNAIL_SIDE, _BUTTON_HEIGHT = 148, 232
"""In screen pixels. Two buttons fit the panel's minimum width."""


class CandidateButton(QPushButton):
    """A thumbnail, a provisional percentage and a caption for `stain`."""

    def __init__(self, stain: str) -> None:
        super().__init__()
        caption = f"{STAINS[stain].title}: collagen is {STAINS[stain].collagen_colour}"
        self.thumbnail_label, self.percent_label, self.caption_label = QLabel(), create_label(), create_label(caption)
        self.thumbnail_label.setFixedHeight(_THUMBNAIL_SIDE)
        self.percent_label.setFixedHeight(24)
        self.percent_label.setStyleSheet("font-weight: bold;")
        self.setAccessibleName(caption)
        self.setCursor(Qt.CursorShape.PointingHandCursor)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        self.setStyleSheet(f"QPushButton {{ min-height: {_BUTTON_HEIGHT}px; }} QLabel {{ background: transparent; }}")
        layout = QVBoxLayout(self)
        layout.setContentsMargins(4, 4, 4, 2)
        layout.setSpacing(2)
        for label in (self.thumbnail_label, self.percent_label, self.caption_label):
            label.setAlignment(Qt.AlignmentFlag.AlignHCenter | Qt.AlignmentFlag.AlignTop)
            layout.addWidget(label, stretch=int(label is self.caption_label))

    def set_candidate(self, candidate: StainCandidate) -> None:
        """Show the thumbnail and the percentage of `candidate`."""
        (height, width), data = candidate.thumbnail.shape[:2], candidate.thumbnail.tobytes()
        image, side = QImage(data, width, height, 3 * width, QImage.Format.Format_RGB888), 2 * _THUMBNAIL_SIDE
        fit, smooth = Qt.AspectRatioMode.KeepAspectRatio, Qt.TransformationMode.SmoothTransformation
        pixmap = QPixmap.fromImage(image.copy().scaled(side, side, fit, smooth))
        pixmap.setDevicePixelRatio(2)
        self.thumbnail_label.setPixmap(pixmap)
        percent = candidate.fibrosis_percent
        self.percent_label.setText("No tissue" if percent is None else f"≈ {percent:.0f}% fibrosis")


class StainChooser(QWidget):
    """Calls `on_chosen` with the name of the stain that the user clicks. It is hidden while there is no question."""

    def __init__(self, on_chosen: Callable[[str], object]) -> None:
        super().__init__(visible=False)
        self._question: StainQuestion | None = None
        self.buttons = {stain: CandidateButton(stain) for stain in STAINS}
        title_label = create_label("Which stain is this?")
        title_label.setObjectName("headline_label")
        layout, row = QVBoxLayout(self), QHBoxLayout()
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(4)
        layout.addWidget(title_label)
        layout.addLayout(row)
        for stain, button in self.buttons.items():
            button.clicked.connect(lambda _=False, stain=stain: on_chosen(stain))
            row.addWidget(button)

    def set_question(self, question: StainQuestion | None) -> None:
        """Show the candidates of `question`, or hide the widget if it is None."""
        if question is not self._question:
            self._question = question
            for candidate in question.candidates if question else ():
                self.buttons[candidate.stain].set_candidate(candidate)
            self.setVisible(question is not None)
