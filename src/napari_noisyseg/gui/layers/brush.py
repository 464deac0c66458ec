"""Painting strokes. napari cannot paint a multiscale layer, so the canvas is a window that follows the view."""

from collections.abc import Callable
from typing import Any

import numpy as np

from napari_noisyseg.gui.layers.scene import STROKES_LAYER, Scene, create_class_style
from napari_noisyseg.gui.layers.transforms import transform_shapes
from napari_noisyseg.labels.annotations import Annotations
from napari_noisyseg.labels.strokes import update_strokes
from napari_noisyseg.pipeline.preview import ViewPatch
from napari_noisyseg.settings import Settings
from napari_noisyseg.shapes.shape import Shape
from napari_noisyseg.tiling import Window

_CANVAS_SIZE = 2560


class Brush:
    def __init__(
        self, scene: Scene, on_edited: Callable[[tuple[Shape, ...]], None], bind_keys: Callable[[Any], None]
    ) -> None:
        self._scene, self._on_edited, self._bind_keys = scene, on_edited, bind_keys
        self._window = Window(0, 0, 0, 0)
        self._committed_labels = np.zeros((0, 0), np.uint8)
        self._strokes: tuple[Shape, ...] = ()
        self._palette: dict[str, str] = {}

    def show_strokes(
        self, strokes: tuple[Shape, ...], settings: Settings, palette: dict[str, str], *, force: bool = False
    ) -> None:
        """Rasterise `strokes` around the view in `palette`. With `force`, create the layer even if there are none."""
        layer = self._scene.get_layer(STROKES_LAYER)
        if layer is None and not (strokes or force):
            return
        window = self._compute_canvas_window() if layer is None or not self._can_keep_window() else self._window
        if layer is not None and (window, strokes, palette) == (self._window, self._strokes, self._palette):
            return
        self._committed_labels = Annotations(strokes=strokes).rasterise_strokes(window, 1, settings)
        is_recoloured, self._window, self._strokes, self._palette = palette != self._palette, window, strokes, palette
        style = create_class_style(list(palette), list(palette.values()))
        patch = ViewPatch(self._committed_labels.copy(), window, 1)
        layer = self._scene.show_patch(STROKES_LAYER, "labels", patch, opacity=1, **style)
        self._bind_keys(layer)
        layer.events.paint.connect(self.commit_strokes)
        # Undo emits no paint event, only set_data.
        layer.events.set_data.connect(self._on_layer_redrawn)
        if is_recoloured:
            layer.colormap, layer.features = style["colormap"], style["features"]
        # Toggling `editable` clears the undo history, which refers to the previous window's pixels.
        mode, layer.editable = layer.mode, False
        layer.editable = True
        layer.mode = mode

    @property
    def is_active(self) -> bool:
        return (layer := self._scene.get_layer(STROKES_LAYER)) is not None and layer.mode in ("paint", "erase")

    def start_painting(self, class_id: int) -> None:
        """Activate the brush for `class_id`, or the eraser for 0."""
        layer = self._scene.get_layer(STROKES_LAYER)
        layer.selected_label = class_id or layer.selected_label
        layer.brush_size = min(max(round(9 * self._scene.get_pixels_per_screen_pixel()), 3), 40)
        self._scene.activate_layer(layer, "paint" if class_id else "erase")

    def _on_layer_redrawn(self, event: Any) -> None:
        if self._scene.get_layer(STROKES_LAYER) is not None:
            self._scene.changed.emit()

    def commit_strokes(self, event: Any = None) -> None:
        """Convert what was painted or undone since the last call into strokes, and pass them to `on_edited`."""
        layer = self._scene.get_layer(STROKES_LAYER)
        if layer is None or np.array_equal(layer.data, self._committed_labels):
            return
        previous, self._committed_labels = self._committed_labels, np.array(layer.data)
        self._strokes = update_strokes(self._strokes, previous, self._committed_labels, self._window, [*self._palette])
        self._on_edited(self._strokes)

    def commit_transform(self) -> bool:
        """Apply the user's transform of the layer to all strokes. Return whether they must be rasterised again."""
        if (matrix := self._scene.pop_user_transform(STROKES_LAYER)) is not None:
            self._on_edited(transform_shapes(self._strokes, matrix))
        return matrix is not None

    def _compute_canvas_window(self) -> Window:
        assert self._scene.frame is not None
        view, shape = self._scene.get_visible_window(), self._scene.frame.shape
        top = max(min((view.top + view.bottom - _CANVAS_SIZE) // 2, shape[0] - _CANVAS_SIZE), 0)
        left = max(min((view.left + view.right - _CANVAS_SIZE) // 2, shape[1] - _CANVAS_SIZE), 0)
        return Window(top, left, top + _CANVAS_SIZE, left + _CANVAS_SIZE).clip_to(Window.from_shape(shape))

    def _can_keep_window(self) -> bool:
        view = self._scene.get_visible_window()
        return view.clip_to(self._window) == view or self._compute_canvas_window() == self._window
