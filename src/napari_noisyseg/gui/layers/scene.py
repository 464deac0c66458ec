"""The layers that the panel puts over an image. The user may rename, move or delete any of them at any time."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from napari.layers import Layer
from napari.utils.colormaps import DirectLabelColormap
from napari.viewer import Viewer
from psygnal import Signal

from napari_noisyseg.arrays import Array
from napari_noisyseg.gui.layers.deferred_calls import DeferredCallQueue
from napari_noisyseg.gui.layers.frame import ImageFrame
from napari_noisyseg.gui.layers.layer_reuse import clear_layer, set_layer_data, set_layer_transform
from napari_noisyseg.gui.layers.transforms import (
    TRANSFORM_PROPERTIES,
    compute_world_matrix,
    get_layer_transform,
    get_world_matrix,
)
from napari_noisyseg.pipeline.preview import ViewPatch
from napari_noisyseg.tiling import Window

MANAGED_LAYER_KEY = "noisyseg_layer"
"""A metadata key of every layer that the panel created."""
SLIDE_LAYER, STROKES_LAYER = "slide", "strokes"


def create_class_style(
    classes: Sequence[str], colours: Sequence[str], transparent_ids: Sequence[int] = ()
) -> dict[str, Any]:
    """Return the keyword arguments of a Labels layer that shows `classes` in `colours`, except `transparent_ids`."""
    colours_by_id = dict(enumerate(colours, 1)) | dict.fromkeys(transparent_ids, "transparent")
    return {
        "colormap": DirectLabelColormap(color_dict={None: "transparent"} | colours_by_id),
        # napari shows these features in the status bar.
        "features": {"index": list(range(1, len(classes) + 1)), "class": list(classes)},
    }


class Scene:
    """A pool of layers by key. napari takes 0.3 s to remove a layer and 0.1 s to add one, so layers are reused.

    A released layer is emptied, and hidden from `get_layer` until `add_layer` fills it again.
    """

    changed = Signal()
    """Emitted when the user adds a layer, or shows, hides or transforms one that the scene uses."""

    def __init__(self, viewer: Viewer) -> None:
        self.viewer = viewer
        self.frame: ImageFrame | None = None
        self._layers: dict[str, Any] = {}
        self._released_layers: dict[str, Any] = {}
        self._cleared_keys: set[str] = set()
        self.call_queue = DeferredCallQueue()
        """Pending calls for the current image. Closing the image cancels them."""
        self._grids: dict[str, tuple[Window | None, float]] = {}
        """By key: the arguments of `ImageFrame.compute_layer_transform`. The slide's layer has none."""
        self._moved_keys: set[str] = set()
        self._is_aligning = False
        self.is_dragging = False
        """Whether a mouse button is held on the canvas, so that an edit may be incomplete."""
        viewer.mouse_drag_callbacks.append(self._on_mouse_drag)
        viewer.mouse_move_callbacks.append(self._on_mouse_move)

    def _on_mouse_drag(self, viewer: Any, event: Any) -> Iterator[None]:
        self.is_dragging = True
        while event.type != "mouse_release":
            yield
        self._finish_drag()

    def _on_mouse_move(self, viewer: Any, event: Any) -> None:
        # A dialog that opens during a drag takes the release event.
        if self.is_dragging and not event.buttons:
            self._finish_drag()

    def _finish_drag(self) -> None:
        self.is_dragging = False
        self.changed.emit()

    def set_frame(self, frame: ImageFrame) -> None:
        """Put every overlay on the image of `frame`, and keep it there when the user transforms that image."""
        self.frame = frame
        for layer in frame.image_layers:
            self._connect_transform_events(layer)
        self._align_layers(self._layers)

    def _connect_transform_events(self, layer: Any) -> None:
        for name in TRANSFORM_PROPERTIES:
            getattr(layer.events, name).connect(self._on_layer_transformed)

    def _on_layer_transformed(self, event: Any) -> None:
        if self._is_aligning or self.frame is None:
            return
        if event.source in self.frame.image_layers:
            self._align_layers(self._layers, event.source)
        else:
            self._moved_keys.update(key for key, layer in self._layers.items() if layer == event.source)
        self.changed.emit()

    def _align_layers(self, keys: Collection[str], moved_channel: Any = None) -> None:
        assert self.frame is not None
        self._is_aligning = True
        try:
            for channel in self.frame.image_layers if moved_channel is not None else ():
                if channel != moved_channel:
                    set_layer_transform(channel, get_layer_transform(moved_channel))
            for key in keys:
                if key in self._grids and (layer := self.get_layer(key)) is not None:
                    set_layer_transform(layer, self.frame.compute_layer_transform(*self._grids[key]))
        finally:
            self._is_aligning = False
        self._moved_keys.difference_update(keys)

    def pop_user_transform(self, key: str) -> Array | None:
        """Put the layer `key` back on the image. Return the (3, 3) matrix, in pixel coordinates, that had moved it."""
        if key not in self._moved_keys or self.frame is None or (layer := self.get_layer(key)) is None:
            return None
        aligned = compute_world_matrix(self.frame.compute_layer_transform(*self._grids[key]))
        to_world = self.frame.world_matrix
        matrix = np.linalg.solve(to_world, get_world_matrix(layer) @ np.linalg.solve(aligned, to_world))
        self._align_layers([key])
        # Rounded, so that a shift by whole pixels is exact.
        return None if np.allclose(matrix, np.eye(3), rtol=0, atol=1e-7) else np.asarray(matrix.round(10))

    def reset_user_transforms(self) -> None:
        """Put back on the image every overlay that the user has moved off it."""
        if self.frame is not None:
            self._align_layers(list(self._moved_keys))

    def get_layer(self, key: str) -> Any:
        """Return the layer for `key`, or None if it was never created, is released, or was deleted by the user."""
        layer = self._layers.get(key)
        return layer if layer is not None and layer in self.viewer.layers else None

    def has_layer(self, key: str) -> bool:
        """Return whether the viewer has a layer for `key`, in use or released."""
        return self.get_layer(key) is not None or self.get_released_layer(key) is not None

    def add_layer(self, key: str, kind: str, data: Any, /, **options: Any) -> Any:
        """Create or reuse the layer `key` of napari type `kind`, with `data` and `options`. The selection is kept."""
        transform = {} if self.frame is None else self.frame.compute_layer_transform()
        metadata = {MANAGED_LAYER_KEY: True, **options.get("metadata", {})}
        options = {"name": key, **transform, **options, "metadata": metadata}
        if (layer := self.get_released_layer(key)) is None:
            on_top = kind == "shapes" or key == STROKES_LAYER
            layer = self._insert_layer(Layer.create(data, options, kind), on_top=on_top)
        else:
            if data is not None:
                set_layer_data(layer, data)
            set_layer_transform(layer, options)
            layer.name = options["name"]
            if layer.visible != (visible := options.get("visible", True)):
                layer.visible = visible
        self._released_layers.pop(key, None)
        self._cleared_keys.discard(key)
        self._layers[key] = layer
        if transform:
            self._grids[key] = None, 1
        # Painting on any other Labels layer would not affect the measurements.
        layer.editable = kind != "labels" or key == STROKES_LAYER
        return layer

    def _insert_layer(self, layer: Any, *, on_top: bool) -> Any:
        layers, layer.metadata["on top"] = self.viewer.layers, on_top
        layer.events.visible.connect(self._on_visibility_changed)
        self._connect_transform_events(layer)
        # Insert below the outlines and strokes, which must stay visible.
        index = len(layers) if on_top else self._find_lowest_index(MANAGED_LAYER_KEY, "on top")
        if self.frame is None or (active := layers.selection.active) is None:
            layers.insert(index, layer)
        else:
            # napari selects a new layer. Blocking the event keeps the active layer's controls and tool.
            with layers.selection.events.blocker_all():
                layers.insert(index, layer)
                layers.selection.active = active
        return layer

    def _find_lowest_index(self, *metadata_keys: str) -> int:
        """Return the index of the lowest layer with all of `metadata_keys` set, or else the layer count."""
        layers = self.viewer.layers
        indices = (index for index, layer in enumerate(layers) if all(map(layer.metadata.get, metadata_keys)))
        return next(indices, len(layers))

    def _on_visibility_changed(self, event: Any) -> None:
        if event.source in self._layers.values():
            self.changed.emit()

    def show_patch(self, key: str, kind: str, patch: ViewPatch, **options: Any) -> Any:
        """Show `patch` in the layer `key`, which is first added with `kind` and `options` if it does not exist."""
        assert self.frame is not None
        transform = self.frame.compute_layer_transform(patch.window, patch.scale)
        if (layer := self.get_layer(key)) is None:
            layer = self.add_layer(key, kind, patch.values, **transform, **options)
        elif layer.data.shape == patch.values.shape and kind == "labels" and key != STROKES_LAYER:
            layer.data[:] = patch.values
            layer.refresh(extent=False, thumbnail=False)
        else:
            layer.data = patch.values
            layer.editable = kind != "labels" or key == STROKES_LAYER
        self._grids[key] = patch.window, patch.scale
        self._align_layers([key])
        return layer

    def set_visible(self, key: str, visible: bool) -> None:
        if (layer := self.get_layer(key)) is not None and layer.visible != visible:
            layer.visible = visible

    def is_visible(self, key: str) -> bool:
        return (layer := self.get_layer(key)) is not None and bool(layer.visible)

    def release_layer(self, key: str) -> None:
        """Empty the layer `key`, and keep it for reuse."""
        if key in self._layers:
            self._released_layers[key] = self._layers.pop(key)
        self._clear_released_layer(key)
        if key == SLIDE_LAYER:
            self._hide_released_layer(key)

    def release_all_layers(self, persistent_keys: Collection[str], on_cleared: Callable[[], object]) -> None:
        """Release one layer per queued call. `on_cleared` is called once only the slide's layer shows anything.

        Layers in `persistent_keys` are emptied but not hidden, since napari recompiles shaders when visibility changes.
        """
        self.stop_drawing()
        self.frame, self._released_layers, self._layers = None, self._released_layers | self._layers, {}
        self._moved_keys.clear()
        self.call_queue.cancel_pending()
        clear, hide, enqueue = self._clear_released_layer, self._hide_released_layer, self.call_queue.enqueue_calls
        overlays = {key: layer for key, layer in self._released_layers.items() if key != SLIDE_LAYER}
        for key, layer in overlays.items():
            if layer.visible and not (key in persistent_keys and key in self._cleared_keys):
                enqueue(partial(clear if key in persistent_keys else hide, key))
        enqueue(on_cleared)
        hidden_keys = (key for key, layer in overlays.items() if not (layer.visible and key in persistent_keys))
        enqueue(*(partial(clear, key) for key in hidden_keys if key not in self._cleared_keys))

    def _hide_released_layer(self, key: str) -> None:
        if (layer := self.get_released_layer(key)) is not None and layer.visible:
            layer.visible = False

    def _clear_released_layer(self, key: str) -> None:
        if (layer := self.get_released_layer(key)) is not None and key not in self._cleared_keys:
            clear_layer(layer)
            layer.name = key
            self._cleared_keys.add(key)

    def get_released_layer(self, key: str) -> Any:
        layer = self._released_layers.get(key)
        return layer if layer is not None and layer in self.viewer.layers else None

    def _list_released_layers(self) -> list[Any]:
        return [layer for layer in self._released_layers.values() if layer in self.viewer.layers]

    def set_units(self, units: Any) -> None:
        """Set the `units` of the released layers: napari drops the scale bar's units if even a hidden layer differs."""
        layers = self._list_released_layers()
        for layer in layers[1:]:
            with layer.events.units.blocker():
                layer.units = units
            # The parsed units are faster to set again.
            units = layer.units
        for layer in layers[:1]:
            layer.units = units

    def move_below_overlays(self, image_layer: Any) -> None:
        """Move `image_layer`, which napari inserts on top, below the managed layers."""
        if (lowest := self._find_lowest_index(MANAGED_LAYER_KEY)) < (index := self.viewer.layers.index(image_layer)):
            self.viewer.layers.move(index, lowest)

    def remove_released_layers(self) -> None:
        layers, self._released_layers = self._list_released_layers(), {}
        if layers:
            # Otherwise napari collects garbage and rebuilds its scene for every layer.
            with self.viewer.layers.batched_update():
                for layer in reversed(layers):
                    self.viewer.layers.remove(layer)

    def activate_layer(self, layer: Any, mode: str) -> None:
        layer.visible = True
        self.viewer.layers.selection.active = layer
        layer.mode = mode

    def stop_drawing(self) -> None:
        if (active := self.viewer.layers.selection.active) is not None and active.metadata.get(MANAGED_LAYER_KEY):
            active.mode = "pan_zoom"

    def get_visible_window(self) -> Window:
        """Return the level-0 window in view, or the whole image if none of it is."""
        assert self.frame is not None
        visible = self.frame.get_visible_window(self.viewer)
        return visible if visible.area else Window.from_shape(self.frame.shape)

    def get_pixels_per_screen_pixel(self) -> float:
        assert self.frame is not None
        return float(1 / (self.viewer.scene.camera.zoom * np.linalg.norm(self.frame.world_matrix[:2, 1])))
