"""Boxes, regions and training tiles as Shapes layers, synchronised with the annotations."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import shapely

from napari_noisyseg.arrays import Array
from napari_noisyseg.gui.layers.holes import join_rings
from napari_noisyseg.gui.layers.scene import Scene
from napari_noisyseg.gui.layers.transforms import transform_shapes
from napari_noisyseg.shapes.repair import repair_geometry
from napari_noisyseg.shapes.shape import Shape

_FACE_COLOUR = "#00000020"
"""Distinguishes an outline from a mask of the same colour."""
_VERTICES_PER_BATCH = 150
"""napari triangulates about 6 vertices per millisecond, unless a compiled triangulator is installed."""
_ELLIPSE_ANGLES = np.linspace(0, 2 * np.pi, 64, endpoint=False)[:, None]

type _ShapesHandler = Callable[[tuple[Shape, ...]], None]


def _to_key(vertices: Array) -> bytes:
    return np.asarray(vertices, np.float32).tobytes()


def convert_layer_shapes(
    data: Sequence[Array], kinds: Sequence[str], features: Any, original_geometries: Mapping[bytes, Any]
) -> list[Shape]:
    """Convert a Shapes layer's `data`, shape `kinds` and `features` to shapes, skipping those with no area.

    `original_geometries` maps the vertices of each unedited shape to its geometry.
    """
    shapes = []
    for index, (vertices, kind) in enumerate(zip(data, kinds, strict=True)):
        points = np.asarray(vertices, float)[:, -2:][:, ::-1] + 0.5
        if kind == "ellipse":
            first_axis, second_axis = (points[1] - points[0]) / 2, (points[3] - points[0]) / 2
            points = points.mean(0) + np.cos(_ELLIPSE_ANGLES) * first_axis + np.sin(_ELLIPSE_ANGLES) * second_axis
        if kind in ("line", "path") or len(points) < 3:
            continue
        geometry = original_geometries.get(_to_key(vertices)) or repair_geometry(shapely.Polygon(points))
        label, name = (str(features[column].iloc[index]) if column in features else "" for column in ("class", "name"))
        if geometry.area >= 1:
            shapes.append(Shape(geometry, label, name))
    return shapes


class OutlineLayer:
    """One Shapes layer. Deleting it loses no annotations: it is recreated when next needed."""

    def __init__(self, scene: Scene, name: str, get_colour: Callable[[str], str], on_edited: _ShapesHandler) -> None:
        self._scene, self._name, self._get_colour, self._on_edited = scene, name, get_colour, on_edited
        self._shapes: tuple[Shape, ...] = ()
        self._layer_shapes: tuple[Shape, ...] = ()
        """`_shapes` as the layer stores them, with one shape for each part of a MultiPolygon."""
        self._original_geometries: dict[bytes, Any] = {}
        self._fill_steps: Iterator[None] | None = None
        """Until this is exhausted the layer is incomplete, and must not be read."""
        self._is_hidden_for_fill = False
        self.is_background_light: Callable[[float, float], bool] = lambda row, column: False
        """Whether the image is light behind a caption at a level-0 position. The caption is then black."""

    @property
    def layer(self) -> Any:
        return self._scene.get_layer(self._name)

    def show_shapes(self, shapes: tuple[Shape, ...], *, force: bool = False, incremental: bool = False) -> None:
        """Show `shapes`; with `force`, even if empty or unchanged. `incremental` adds them in batches while hidden."""
        layer = self.layer
        if layer is None and (shapes or force):
            layer, force = self._create_layer(), True
        if layer is None or (shapes == self._shapes and not force and self._fill_steps is None):
            return
        self._shapes, self._fill_steps = shapes, self._fill_layer(layer, shapes, incremental=incremental)
        if incremental:
            self._fill_incrementally(self._fill_steps)
        else:
            self._finish_fill()

    def _fill_layer(self, layer: Any, shapes: tuple[Shape, ...], *, incremental: bool) -> Iterator[None]:
        parts = [(shape, part) for shape in shapes for part in shapely.get_parts(shape.geometry)]
        vertices = [join_rings(part)[:, ::-1] - 0.5 for _, part in parts]
        # napari rounds vertices to float32, which would change the digest of an unedited outline.
        self._original_geometries = {_to_key(points): part for points, (_, part) in zip(vertices, parts, strict=True)}
        defaults = layer.feature_defaults.iloc[0].to_dict()
        layer.selected_data = set()
        if len(layer.data):
            layer.data = []
        batch_ids = np.cumsum([len(points) if incremental else 0 for points in vertices]) // _VERTICES_PER_BATCH
        batches = [np.flatnonzero(batch_ids == batch_id) for batch_id in np.unique(batch_ids)]
        if len(batches) > 1:
            self._is_hidden_for_fill, layer.visible, layer.editable = True, False, False
        for batch in batches:
            kinds = ["rectangle" if _is_rectangle(parts[index][1]) else "polygon" for index in batch]
            style = {"edge_width": layer.current_edge_width, "face_color": _FACE_COLOUR}
            layer.add([vertices[index] for index in batch], shape_type=kinds, **style)
            if len(batches) > 1:
                yield
        if parts:
            layer.features = _create_features([shape for shape, _ in parts])
            layer.feature_defaults = defaults
            self._update_colours(layer)
        if self._is_hidden_for_fill:
            self._is_hidden_for_fill, layer.editable, layer.visible = False, True, True
        self._layer_shapes, self._fill_steps = self._read_shapes(layer), None

    def _run_fill_step(self) -> None:
        assert self._fill_steps is not None
        try:
            next(self._fill_steps, None)
        except Exception:
            # An edit to a layer that lacks some outlines would delete them.
            self._scene.release_layer(self._name)
            raise

    def _fill_incrementally(self, fill_steps: Iterator[None]) -> None:
        if fill_steps is self._fill_steps and self.layer is not None:
            self._run_fill_step()
            self._scene.call_queue.enqueue_calls(partial(self._fill_incrementally, fill_steps))

    def _finish_fill(self) -> None:
        while self._fill_steps is not None and self.layer is not None:
            self._run_fill_step()

    def start_drawing(self, shapes: tuple[Shape, ...], label: str, name: str, mode: str) -> None:
        """Show `shapes` and activate the tool `mode`. New outlines get the class `label` and `name`."""
        self.show_shapes(shapes, force=self.layer is None)
        layer = self.layer
        layer.selected_data = set()
        layer.feature_defaults = {"class": label, "name": name, "text": name or label}
        layer.current_edge_color = self._get_colour(label)
        self._scene.activate_layer(layer, mode)

    def remove_selected(self) -> bool:
        """Remove the selected outlines, and return whether there were any."""
        self._finish_fill()
        has_selection = self.layer is not None and len(self.layer.selected_data) > 0
        if has_selection:
            self.layer.remove_selected()
        return has_selection

    def update_edge_width(self, pixels_per_screen_pixel: float) -> None:
        """Rescale the edges, which are in data pixels, to `pixels_per_screen_pixel` so that they stay visible."""
        layer, width = self.layer, 3 * pixels_per_screen_pixel
        if layer is not None and not 0.7 < layer.current_edge_width / width < 1.4:
            layer.current_edge_width = width
            if len(layer.data):
                layer.edge_width = width

    def _create_layer(self) -> Any:
        self._is_hidden_for_fill = False
        layer = self._scene.add_layer(
            self._name,
            "shapes",
            None,
            ndim=2,
            features=_create_features([]),
            feature_defaults={"class": "", "name": "", "text": ""},
            text={"string": "{text}", "size": 9, "color": "white", "anchor": "upper_left"},
            face_color=_FACE_COLOUR,
            opacity=1,
        )
        layer.selected_data = set()
        layer.current_edge_width = 3 * self._scene.get_pixels_per_screen_pixel()
        layer.events.data.connect(self._on_data_changed)
        # Pasting, and editing the features table, emit no data event.
        layer.events.features.connect(self._commit_edits)
        return layer

    def _update_colours(self, layer: Any) -> None:
        if len(layer.data):
            # napari's colour cycles follow the order of first appearance, so each colour is set explicitly.
            layer.edge_color = [self._get_colour(label) for label in layer.features["class"]]
            corners = [vertices.min(0) for vertices in layer.data]
            layer.text.color = ["black" if self.is_background_light(*corner) else "white" for corner in corners]
            layer.refresh_text()

    def _read_shapes(self, layer: Any) -> tuple[Shape, ...]:
        return tuple(convert_layer_shapes(layer.data, layer.shape_type, layer.features, self._original_geometries))

    def _on_data_changed(self, event: Any) -> None:
        if str(event.action) in ("added", "removed", "changed"):
            self._commit_edits()

    def _commit_edits(self, event: Any = None) -> None:
        if self._fill_steps is not None or (layer := self.layer) is None or len(layer.features) != len(layer.data):
            return
        if (shapes := self._read_shapes(layer)) != self._layer_shapes:
            self._shapes = self._layer_shapes = shapes
            layer.features["text"] = layer.features["name"].where(layer.features["name"] != "", layer.features["class"])
            self._update_colours(layer)
            self._on_edited(shapes)

    def commit_transform(self) -> None:
        """Move the user's transform of the layer into its vertices, so that they stay in pixel coordinates."""
        if (matrix := self._scene.pop_user_transform(self._name)) is not None:
            self.show_shapes(transform_shapes(self._shapes, matrix))
            self._on_edited(self._shapes)


def _create_features(shapes: Sequence[Shape]) -> dict[str, Array]:
    columns = {"class": [shape.label for shape in shapes], "name": [shape.name for shape in shapes]}
    columns["text"] = [shape.name or shape.label for shape in shapes]
    return {name: np.array(values, object) for name, values in columns.items()}


def _is_rectangle(polygon: Any) -> bool:
    is_quadrilateral = shapely.get_num_coordinates(polygon) == 5
    return bool(is_quadrilateral and polygon.area > 0.999 * polygon.oriented_envelope.area)
