import csv
from itertools import pairwise

import numpy as np
import pytest
import tifffile
from napari.utils._proxies import PublicOnlyProxy
from qtpy.QtCore import QEvent, QPointF, Qt
from qtpy.QtGui import QMouseEvent
from qtpy.QtWidgets import QApplication, QFileDialog

from napari_noisyseg.gui.dialogs import QtDialogs
from napari_noisyseg.gui.panel import Panel
from napari_noisyseg.simulation.samples import sample_tissue


class User:
    """Drives the real panel in a real viewer through its buttons, the keyboard and the mouse."""

    def __init__(self, viewer, qtbot, monkeypatch):
        self.viewer, self.qtbot, self._monkeypatch = viewer, qtbot, monkeypatch
        viewer.window.resize(1366, 730)
        self.dock_panel()
        self.mock_answer("No question was expected")
        # The accuracy of the full schedule is tested without a window.
        self.session.controller.update_settings(steps=20)

    def dock_panel(self):
        self.panel = Panel(PublicOnlyProxy(self.viewer))
        self.dock = self.viewer.window.add_dock_widget(self.panel)
        self.session = self.panel.session
        self.qtbot.waitUntil(self.panel.isVisible)

    @property
    def project(self):
        return self.session.state.project

    @property
    def annotations(self):
        return self.session.state.image.annotations

    @property
    def mask(self):
        return self.session.state.image.prediction.mask.levels[0][:, :]

    def wait_until_idle(self):
        idle_poll_count = 0
        for _ in range(900):
            self.qtbot.wait(70)
            idle_poll_count = 0 if not self.session.is_idle else idle_poll_count + 1
            if idle_poll_count == 2:
                return
        raise TimeoutError("the panel is still busy")

    def click(self, button, *, wait=True):
        assert button.isEnabled()
        button.click()
        if wait:
            self.wait_until_idle()

    def select_item(self, combo_box, data):
        combo_box.setCurrentIndex(index := combo_box.findData(data))
        combo_box.activated.emit(index)
        self.wait_until_idle()

    def press_key(self, key):
        self.dock.window().activateWindow()
        self.qtbot.waitUntil(self.dock.window().isActiveWindow)
        self.qtbot.keyClick(self.canvas, key)

    def mock_file_dialogs(self, path):
        """Make every file dialog return `path`."""
        self._monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(path), ""))
        self._monkeypatch.setattr(QFileDialog, "getOpenFileNames", lambda *_: ([str(path)], ""))
        self._monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: str(path))

    def mock_answer(self, answer):
        """Make every message box return `answer`, and return the list that records the questions."""
        questions = []

        def choose_option(_, question, options):
            questions.append(question)
            assert answer is None or answer in options
            return answer

        self._monkeypatch.setattr(QtDialogs, "choose_option", choose_option)
        return questions

    def click_menu_item(self, *texts):
        """Click the Project menu item whose text at each level starts with one of `texts`."""
        menu = self.panel.project_button.menu()
        menu.aboutToShow.emit()
        for text in texts:
            action = next(action for action in menu.actions() if action.text().startswith(text))
            menu = action.menu()
        action.trigger()
        self.wait_until_idle()

    def open_path(self, path):
        self.session.run_action(self.session.file_controller.open_paths, [path])
        self.wait_until_idle()

    def click_next_action(self):
        self.click(self.panel.next_action_button)
        assert not self.session.state.has_error, self.session.state.status_message

    def export_rows(self, path):
        self.mock_file_dialogs(path)
        self.panel.expand_step(self.panel.measure_step)
        self.click(self.panel.measure_step.export_button)
        with path.open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    @property
    def canvas(self):
        return self.viewer.window._qt_viewer.canvas.native

    def set_view(self, row, column, zoom):
        """Centre the view on a pixel. `zoom` is screen pixels per pixel of the finest level."""
        image = self.session.scene.frame.image_layer
        self.viewer.scene.camera.center = tuple(image.data_to_world((row, column)))
        self.viewer.scene.camera.zoom = zoom / image.scale[-1]
        self.wait_until_idle()

    def to_canvas_position(self, row, column):
        """Return the canvas (x, y) of image coordinates whose origin is the first pixel's outer corner."""
        camera = self.viewer.scene.camera
        world = np.array(self.session.scene.frame.image_layer.data_to_world((row - 0.5, column - 0.5)))
        return ((world - camera.center[-2:]) * camera.zoom + np.array(self.viewer.canvas.size) / 2)[::-1]

    def drag(self, *points):
        left, none = Qt.MouseButton.LeftButton, Qt.MouseButton.NoButton
        path = [
            np.array(points[0]),
            *(point for start, end in pairwise(points) for point in np.linspace(start, end, 6)[1:]),
        ]
        events = [(QEvent.Type.MouseMove, path[0], none, none), (QEvent.Type.MouseButtonPress, path[0], left, left)]
        events += [(QEvent.Type.MouseMove, point, none, left) for point in path[1:]]
        for event_type, point, button, buttons in [*events, (QEvent.Type.MouseButtonRelease, path[-1], left, none)]:
            position = QPointF(*self.to_canvas_position(*point).round())
            event = QMouseEvent(
                event_type, position, self.canvas.mapToGlobal(position), button, buttons, Qt.KeyboardModifier.NoModifier
            )
            QApplication.sendEvent(self.canvas, event)
            # vispy drops mouse moves that arrive in quick succession.
            self.qtbot.wait(15)


@pytest.fixture
def user(make_napari_viewer, qtbot, monkeypatch):
    user = User(make_napari_viewer(show=True), qtbot, monkeypatch)
    yield user
    user.session.close()


@pytest.fixture(scope="session")
def field():
    return sample_tissue((512, 640), seed=2, severity=0.6, glass=0.25)


@pytest.fixture
def image_directory(tmp_path, field):
    """Two small images."""
    (directory := tmp_path / "images").mkdir()
    for name, rgb in (("a", field.rgb), ("b", sample_tissue((384, 384), seed=3, severity=0.2).rgb)):
        tifffile.imwrite(directory / f"{name}.ome.tif", rgb, metadata={"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5})
    return directory


@pytest.fixture
def pyramid(tmp_path, field):
    """The field on a large slide of glass, scanned at 0.25 µm, with its corner at row 2048, column 3072."""
    finest = np.full((4096, 5120, 3), np.median(field.rgb[field.truth == 3], 0), np.uint8)
    finest[2048:3072, 3072:4352] = field.rgb.repeat(2, 0).repeat(2, 1)
    options = {"tile": (512, 512), "photometric": "rgb", "compression": "zstd"}
    with tifffile.TiffWriter(path := tmp_path / "slide.ome.tif") as tiff:
        tiff.write(finest, subifds=1, metadata={"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.25}, **options)
        tiff.write(finest[::4, ::4], subfiletype=1, **options)
    return path
