"""The training curve and the transition heat map, in the colours of napari's theme."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from qtpy.QtCore import QPointF, QRectF, Qt, Signal
from qtpy.QtGui import QColor, QPainter, QPen, QPolygonF
from qtpy.QtWidgets import QWidget

from napari_noisyseg.arrays import Array

_BLUE = QColor("#1e90d6")


class LossCurve(QWidget):
    """A smoothed plot of the training loss."""

    def __init__(self) -> None:
        super().__init__()
        self.setFixedHeight(64)
        self.points: list[tuple[float, float]] = []
        """Pairs of the completed fraction of training and the loss."""

    def paintEvent(self, event: Any) -> None:
        with QPainter(self) as painter:
            painter.setRenderHint(QPainter.RenderHint.Antialiasing)
            painter.fillRect(self.rect(), QColor(128, 128, 128, 35))
            corner = Qt.AlignmentFlag.AlignTop | Qt.AlignmentFlag.AlignRight
            painter.drawText(self.rect().adjusted(4, 2, -4, 0), corner, "training loss")
            if len(self.points) > 1:
                fractions, loss = np.array(self.points).T
                width = min(len(loss), 5)
                smoothed = np.convolve(np.pad(loss, (width - 1, 0), "edge"), np.ones(width) / width, "valid")
                heights = self.height() * (0.95 - 0.9 * smoothed / max(smoothed.max(), 1e-9))
                painter.setPen(QPen(_BLUE, 2))
                painter.drawPolyline(QPolygonF(list(map(QPointF, fractions * self.width(), heights))))


class TransitionHeatMap(QWidget):
    """A transition matrix with named axes. Clicking a cell emits its row and column."""

    cell_clicked = Signal(int, int)
    _ROW_HEIGHT, _LABEL_WIDTH = 20, 96

    def __init__(self) -> None:
        super().__init__()
        self.matrix: Array = np.zeros((0, 0))
        self.title = ""
        self._classes: Sequence[str] = ()
        self._selected_cell: tuple[int, int] | None = None

    def set_matrix(self, matrix: Array, classes: Sequence[str], title: str, selection: tuple[int, int] | None) -> None:
        """Show the (true, observed) `matrix` of `classes` under `title`, and outline the cell `selection`."""
        self.matrix, self._classes, self.title, self._selected_cell = matrix, classes, title, selection
        self.setFixedHeight(self._ROW_HEIGHT * (len(classes) + 2))
        self.update()

    def get_cell_rect(self, row: int, column: int) -> QRectF:
        """Return the cell at `row` and `column`, in widget pixels. Row -1 holds the column headings."""
        width = (self.width() - self._LABEL_WIDTH) / max(len(self._classes), 1)
        return QRectF(self._LABEL_WIDTH + column * width, (row + 2) * self._ROW_HEIGHT, width - 1, self._ROW_HEIGHT - 1)

    def paintEvent(self, event: Any) -> None:
        centre, left = Qt.AlignmentFlag.AlignCenter, Qt.AlignmentFlag.AlignVCenter
        with QPainter(self) as painter:
            painter.drawText(QRectF(0, 0, self.width(), self._ROW_HEIGHT), left, self.title)
            for index, name in enumerate(self._classes):
                painter.drawText(self.get_cell_rect(-1, index), centre, name)
                top = self.get_cell_rect(index, 0).top()
                painter.drawText(QRectF(0, top, self._LABEL_WIDTH, self._ROW_HEIGHT), left, f"truly {name}")
            for (row, column), probability in np.ndenumerate(self.matrix):
                cell = self.get_cell_rect(row, column)
                painter.fillRect(cell, QColor(_BLUE.red(), _BLUE.green(), _BLUE.blue(), int(20 + 200 * probability)))
                painter.drawText(cell, centre, f"{probability:.0%}")
                if (row, column) == self._selected_cell:
                    painter.drawRect(cell.adjusted(0, 0, -1, -1))

    def mousePressEvent(self, event: Any) -> None:
        for row, column in np.ndindex(self.matrix.shape):
            if self.get_cell_rect(row, column).contains(event.position()):
                self.cell_clicked.emit(row, column)
