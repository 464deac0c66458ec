"""The widgets that the steps share."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from qtpy.QtCore import QSize, Qt
from qtpy.QtGui import QColor, QIcon, QPixmap
from qtpy.QtWidgets import (
    QCheckBox,
    QComboBox,
    QGridLayout,
    QHBoxLayout,
    QHeaderView,
    QLabel,
    QPushButton,
    QSizePolicy,
    QSlider,
    QTableWidget,
    QTableWidgetItem,
    QVBoxLayout,
    QWidget,
)

from napari_noisyseg.gui.session import Session

_ITEMS_BY_COMBO_BOX: WeakKeyDictionary[QComboBox, list[tuple[Any, str]]] = WeakKeyDictionary()


def create_label(text: str = "") -> QLabel:
    """Create a wrapping label that never interprets `text`, such as a file name, as HTML."""
    widget = QLabel(text)
    widget.setTextFormat(Qt.TextFormat.PlainText)
    widget.setWordWrap(True)
    widget.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
    return widget


def create_row(*widgets: QWidget) -> QWidget:
    """Return a widget that lays out `widgets` horizontally."""
    container = QWidget()
    container.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Fixed)
    layout = QHBoxLayout(container)
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setSpacing(4)
    for widget in widgets:
        layout.addWidget(widget)
    return container


def format_image_name(name: str) -> str:
    """Return `name` with its directories last, since a narrow widget truncates the end."""
    directories, _, file_name = name.rpartition("/")
    return f"{file_name} ({directories})" if directories else file_name


def create_swatch_icon(colour: str) -> QIcon:
    """Create a square icon of `colour`."""
    pixmap = QPixmap(12, 12)
    pixmap.fill(QColor(colour))
    return QIcon(pixmap)


def set_combo_items(box: QComboBox, items: Mapping[Any, str], selected: Any) -> None:
    """Fill `box` from `items`, which maps data to text, and select the item whose data is `selected`."""
    # Reading thousands of items back from Qt would take longer than the rest of a refresh.
    if _ITEMS_BY_COMBO_BOX.get(box) != (pairs := list(items.items())):
        _ITEMS_BY_COMBO_BOX[box] = pairs
        box.clear()
        for data, text in items.items():
            box.addItem(text, data)
    box.setCurrentIndex(list(items).index(selected) if selected in items else -1)


class StepWidget(QWidget):
    """One step of the panel. Its `create_` methods return widgets that call `action` through `run_action`."""

    title: str

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session = session
        self._layout = QVBoxLayout(self)
        self._layout.setContentsMargins(6, 2, 2, 6)
        self._layout.setSpacing(4)
        self._layout.setAlignment(Qt.AlignmentFlag.AlignTop)

    def add_widgets(self, *widgets: QWidget) -> None:
        for widget in widgets:
            self._layout.addWidget(widget)

    def add_expanding_widget(self, widget: QWidget) -> None:
        """Add `widget`, stretched to fill the remaining height."""
        self._layout.addWidget(widget, stretch=1)

    def create_slider(self, maximum: int, action: Callable[[int], object]) -> QSlider:
        widget = QSlider(Qt.Orientation.Horizontal, maximum=maximum)
        widget.valueChanged.connect(lambda value: self.session.run_action(action, value))
        return widget

    def create_button(self, text: str, action: Callable[[], object], tooltip: str = "") -> QPushButton:
        widget = QPushButton(text, toolTip=tooltip)
        widget.setFocusPolicy(Qt.FocusPolicy.TabFocus)
        widget.clicked.connect(lambda: self.session.run_action(action))
        return widget

    def create_checkbox(self, text: str, action: Callable[[bool], object], tooltip: str = "") -> QCheckBox:
        widget = QCheckBox(text, toolTip=tooltip)
        widget.clicked.connect(lambda checked: self.session.run_action(action, checked))
        return widget

    def create_combo_box(self, action: Callable[[Any], object], tooltip: str = "") -> QComboBox:
        widget = QComboBox(toolTip=tooltip)
        widget.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        widget.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
        widget.activated.connect(lambda index: self.session.run_action(action, widget.itemData(index)))
        return widget

    def refresh_widgets(self) -> None:
        """Update the widgets from the session's state."""
        raise NotImplementedError

    def on_class_key(self, index: int) -> None:
        """Handle the number key of the class at the zero-based `index` while this step is expanded."""
        self.session.drawing_presenter.start_drawing_boxes(index)


class ClassButtons(QWidget):
    """One button per class, with its colour and its shortcut key."""

    def __init__(self, step: StepWidget, action: Callable[[int], object], tooltip: str) -> None:
        super().__init__(toolTip=tooltip)
        self.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Fixed)
        self._step, self._action = step, action
        self._palette: Sequence[tuple[str, str]] = ()
        self.buttons: list[QPushButton] = []
        self._grid = QGridLayout(self)
        self._grid.setContentsMargins(0, 0, 0, 0)
        self._grid.setSpacing(4)

    def set_class_colours(self, palette: Mapping[str, str]) -> None:
        """Show a button for each entry of `palette`, which maps a class name to its colour."""
        if list(palette.items()) == self._palette:
            return
        self._palette = list(palette.items())
        for button in self.buttons:
            button.hide()
            button.deleteLater()
        self.buttons = []
        for index, (name, colour) in enumerate(self._palette):
            text = name.replace("&", "&&") + (f" ({index + 1})" if index < 9 else "")
            self.buttons.append(button := self._step.create_button(text, partial(self._action, index)))
            button.setIcon(create_swatch_icon(colour))
            button.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
            self._grid.addWidget(button, *divmod(index, 3))


class NumberTable(QTableWidget):
    """The first column is text, and the rest are numbers."""

    def __init__(self) -> None:
        super().__init__(editTriggers=QTableWidget.EditTrigger.NoEditTriggers, minimumHeight=70, wordWrap=False)
        self.setSelectionBehavior(QTableWidget.SelectionBehavior.SelectRows)
        self.verticalHeader().hide()
        self.verticalHeader().setDefaultSectionSize(20)
        self.horizontalHeader().setStyleSheet("QHeaderView::section { padding: 1px 4px; }")

    def sizeHint(self) -> QSize:
        return self.minimumSize()

    def set_contents(self, headings: list[str], rows: Sequence[Sequence[object]]) -> None:
        """Show `rows` under `headings`, updating only the cells that changed."""
        self.setColumnCount(len(headings))
        self.setHorizontalHeaderLabels(headings)
        # ResizeToContents would measure every row again for each cell that changes.
        self.horizontalHeader().setSectionResizeMode(QHeaderView.ResizeMode.Fixed)
        self.horizontalHeader().setSectionResizeMode(0, QHeaderView.ResizeMode.Stretch)
        self.setRowCount(len(rows))
        for row, values in enumerate(rows):
            for column, value in enumerate(values):
                text = f"{value:.1f}" if isinstance(value, float) else "–" if value is None else str(value)
                if (old_cell := self.item(row, column)) is None or old_cell.text() != text:
                    self.setItem(row, column, cell := QTableWidgetItem(text))
                    if column:
                        cell.setTextAlignment(Qt.AlignmentFlag.AlignCenter)
                    else:
                        cell.setToolTip(text)
        for column in range(1, len(headings)):
            self.resizeColumnToContents(column)
