"""The annotations of the current image as editable layers: boxes, strokes, regions and training tiles."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import shapely
from napari.layers import Image

from napari_noisyseg.classes import is_name_in, is_same_name
from napari_noisyseg.gui.controller import Controller
from napari_noisyseg.gui.layers.brush import Brush
from napari_noisyseg.gui.layers.history import LABELLED_KINDS, EditHistory
from napari_noisyseg.gui.layers.outlines import OutlineLayer
from napari_noisyseg.gui.layers.scene import MANAGED_LAYER_KEY, STROKES_LAYER, Scene
from napari_noisyseg.labels.annotations import EXCLUDE_LABEL, GLASS_LABEL, TISSUE_LABEL, Annotations, is_exclusion
from napari_noisyseg.masks.ids import to_class_ids
from napari_noisyseg.measurements.areas import group_regions_by_name
from napari_noisyseg.pipeline.training import compute_tiles_per_image
from napari_noisyseg.project.image import ProjectImage
from napari_noisyseg.shapes.shape import Shape
from napari_noisyseg.tiling import Window
from napari_noisyseg.training.dataset import select_training_tiles

BOXES_LAYER, REGIONS_LAYER, TILES_LAYER = "boxes", "regions", "training tiles"
_REGION_COLOUR, _EXCLUSION_COLOUR, _TILE_COLOUR = "#00e5ff", "#bbbbbb", "#ffffff"
_UNDO_KEYS, _REDO_KEYS = ("Control-Z", "Meta-Z"), ("Control-Shift-Z", "Meta-Shift-Z", "Control-Y")
_LUMA_WEIGHTS = np.array([0.3, 0.59, 0.11])


def _to_shape(window: Window) -> Shape:
    return Shape(shapely.box(window.left, window.top, window.right, window.bottom))


def _get_region_colour(label: str) -> str:
    return _EXCLUSION_COLOUR if is_exclusion(Shape(shapely.Polygon(), label)) else _REGION_COLOUR


class DrawingPresenter:
    def __init__(self, controller: Controller, scene: Scene) -> None:
        self._controller, self._state, self._scene = controller, controller.state, scene
        self.boxes = OutlineLayer(scene, BOXES_LAYER, self._get_class_colour, partial(self._on_edited, "boxes"))
        self.regions = OutlineLayer(scene, REGIONS_LAYER, _get_region_colour, partial(self._on_edited, "regions"))
        self.tiles = OutlineLayer(scene, TILES_LAYER, lambda label: _TILE_COLOUR, partial(self._on_edited, "tiles"))
        self.brush = Brush(scene, partial(self._on_edited, "strokes"), self._bind_history_keys)
        self._histories: WeakKeyDictionary[ProjectImage, EditHistory] = WeakKeyDictionary()
        self._is_committing = False
        self._bind_history_keys(scene.viewer)
        self._view: Window | None = None
        self._click_handler: Callable[[float, float], object] | None = None
        scene.viewer.mouse_drag_callbacks.append(self._on_mouse_drag)
        self._state.action_starting.connect(self._clear_click_handler)
        self._state.action_starting.connect(self.commit_edits)
        self._state.image_analysed.connect(self._enqueue_initial_layers)
        for outlines in (self.boxes, self.regions):
            outlines.is_background_light = self._is_background_light

    def _is_background_light(self, row: float, column: float) -> bool:
        if (reader := self._state.reader) is None:
            return False
        y, x = (int(coordinate / reader.analysis.tissue_map.overview_scale) for coordinate in (row, column))
        caption = Window(y - 12, x, y, x + 40).clip_to(Window.from_shape(reader.overview.shape))
        return bool(caption.area and np.mean(reader.overview[caption.slices] @ _LUMA_WEIGHTS) > 128)

    def _get_class_colour(self, label: str) -> str:
        palette = self._state.project.palette
        return next((colour for name, colour in palette.items() if is_same_name(name, label)), "grey")

    def _on_edited(self, kind: str, shapes: tuple[Shape, ...]) -> None:
        if self._state.image is None:
            return
        if self._is_committing:
            self.set_shapes(kind, shapes)
            return
        # The action must not commit a pending transform first: `shapes` would then overwrite its result.
        self._is_committing = True
        try:
            self._controller.run_action(self.set_shapes, kind, shapes)
        finally:
            self._is_committing = False

    def set_shapes(self, kind: str, shapes: tuple[Shape, ...]) -> None:
        """Replace the current image's "boxes", "strokes", "regions" or "tiles", as one step that can be undone."""
        image = self._state.current_image
        if shapes != getattr(image.annotations, kind):
            self.history.record_edit(kind, image.annotations)
            self._state.project.set_shapes(image, **{kind: shapes})

    def commit_edits(self) -> None:
        """Pass to the project what napari reports no end of: painted pixels, and transforms of whole layers."""
        if self._is_committing or not self._state.is_image_ready:
            return
        self._is_committing = True
        try:
            self.brush.commit_strokes()
            if self.brush.commit_transform():
                self._show_strokes()
            for outlines in (self.boxes, self.regions, self.tiles):
                outlines.commit_transform()
            self._scene.reset_user_transforms()
        finally:
            self._is_committing = False

    @property
    def history(self) -> EditHistory:
        """The edits of the current image. It is empty if there is no image."""
        image = self._state.image
        return EditHistory() if image is None else self._histories.setdefault(image, EditHistory())

    def _bind_history_keys(self, provider: Any) -> None:
        for keys, action in ((_UNDO_KEYS, self.undo_edit), (_REDO_KEYS, self.redo_edit)):
            for key in keys:
                provider.bind_key(key, self._create_key_handler(action), overwrite=True)

    def _create_key_handler(self, action: Callable[[], None]) -> Callable[[Any], None]:
        def handle_key(provider: Any) -> None:
            active = self._scene.viewer.layers.selection.active
            # On a layer of the user's own, the key is not meant for the panel's annotations.
            is_applicable = active is None or isinstance(active, Image) or active.metadata.get(MANAGED_LAYER_KEY)
            if is_applicable and self._state.is_image_ready and not self._scene.is_dragging:
                self._controller.run_action(action)

        return handle_key

    def undo_edit(self) -> None:
        """Revert the latest edit of the current image's annotations."""
        self._restore_revision(is_redo=False)

    def redo_edit(self) -> None:
        """Repeat the edit that was last undone."""
        self._restore_revision(is_redo=True)

    def _restore_revision(self, *, is_redo: bool) -> None:
        project, image = self._state.project, self._state.current_image
        if (revision := self.history.pop_revision(image.annotations, is_redo=is_redo)) is None:
            self._state.set_status(f"There is no drawing to {'redo' if is_redo else 'undo'} on this image.")
            return
        # A class may have been removed after its last shape was.
        for label in dict.fromkeys(shape.label for shape in revision.shapes if revision.kind in LABELLED_KINDS):
            if label and not is_name_in(label, project.settings.classes):
                project.add_class(label)
        project.set_shapes(image, **{revision.kind: revision.shapes})
        self.show_annotations()
        if revision.kind == "tiles":
            self.show_tiles(True)

    def rename_class(self, index: int, name: str) -> None:
        """Rename the class with 0-based `index` to `name`, in the project and in every image's history."""
        project = self._state.project
        old_name = project.settings.classes[index]
        project.rename_class(index, name)
        for history in self._histories.values():
            history.rename_class(old_name, project.settings.classes[index])

    def show_annotations(self, *, restyle: bool = False) -> None:
        """Show the current image's boxes, regions and strokes. With `restyle`, redraw unchanged boxes too."""
        annotations = self._state.current_image.annotations
        self.boxes.show_shapes(annotations.boxes, force=restyle and self.boxes.layer is not None)
        self.regions.show_shapes(annotations.regions)
        self._show_strokes()

    def _enqueue_initial_layers(self) -> None:
        for kind in (STROKES_LAYER, BOXES_LAYER, REGIONS_LAYER):
            self._scene.call_queue.enqueue_calls(partial(self._show_initial_layer, kind))

    def _show_initial_layer(self, kind: str) -> None:
        """Create the layer now if any image needs it, so that switching images adds no layer."""
        is_needed = (getattr(image.annotations, kind) for image in self._state.project.images)
        force = not self._scene.has_layer(kind) and any(is_needed)
        if kind == STROKES_LAYER:
            self._show_strokes(force=force)
        else:
            shapes = getattr(self._state.current_image.annotations, kind)
            (self.boxes if kind == BOXES_LAYER else self.regions).show_shapes(shapes, force=force, incremental=True)

    def _show_strokes(self, *, force: bool = False) -> None:
        project, strokes = self._state.project, self._state.current_image.annotations.strokes
        self.brush.show_strokes(strokes, project.settings, project.palette, force=force)

    def sync_layers(self, view: Window) -> None:
        """Commit pending edits, and adapt the edge widths and the brush's canvas to `view`. A drag defers both."""
        if self._scene.is_dragging:
            return
        self.commit_edits()
        if view == self._view:
            return
        self._view = view
        for outlines in (self.boxes, self.regions, self.tiles):
            outlines.update_edge_width(self._scene.get_pixels_per_screen_pixel())
        if self._scene.is_visible(STROKES_LAYER):
            self._show_strokes()

    def start_drawing_boxes(self, index: int) -> None:
        """Activate the rectangle tool for the class with 0-based `index`."""
        name = self._state.project.settings.classes[index]
        self.boxes.start_drawing(self._state.current_image.annotations.boxes, name, "", "add_rectangle")
        self._state.set_status(f"Drag boxes over places that are mostly {name}. Hold Space to move around.")

    def start_painting(self, class_id: int) -> None:
        """Activate the brush for `class_id`, or the eraser for 0."""
        self._show_strokes(force=True)
        self.brush.start_painting(class_id)
        if class_id:
            self._state.set_status(
                f"Paint only on what is surely {self._state.project.settings.classes[class_id - 1]}."
            )

    def start_drawing_region(self, name: str | None) -> None:
        """Activate the lasso for a region called `name`, or for an exclusion if `name` is None."""
        regions = self._state.current_image.annotations.regions
        if name is not None:
            name = name.strip() or f"region {len({shape.name for shape in regions if not is_exclusion(shape)}) + 1}"
            group_regions_by_name([Shape(shapely.Polygon(), "", name)])
        self.regions.start_drawing(regions, EXCLUDE_LABEL if name is None else "", name or "", "add_polygon_lasso")
        self._state.set_status(f"Drag around {'what to leave out' if name is None else name}.")

    def start_drawing_tissue(self) -> None:
        self.regions.start_drawing(self._state.current_image.annotations.regions, TISSUE_LABEL, "", "add_polygon_lasso")
        self._state.set_status("Drag around tissue that was wrongly left out.")

    def set_click_handler(self, handler: Callable[[float, float], object]) -> None:
        """Call `handler` with the level-0 row and column of each click, until the user's next action."""
        self._scene.stop_drawing()
        self._click_handler = handler

    def _clear_click_handler(self) -> None:
        self._click_handler = None

    def _on_mouse_drag(self, viewer: Any, event: Any) -> Iterator[None]:
        handler, start = self._click_handler, np.array(event.pos)
        while handler and event.type != "mouse_release":
            yield
        # A drag pans the view and is not a click.
        if handler and handler is self._click_handler and self._scene.frame and np.hypot(*(event.pos - start)) < 4:
            row, column = self._scene.frame.to_pixel_coordinates(event.position)
            if 0 <= row < self._scene.frame.shape[0] and 0 <= column < self._scene.frame.shape[1]:
                self._controller.run_action(handler, row, column)

    def start_picking_glass(self) -> None:
        """Make the next click on the image mark its glass."""
        image = self._state.current_image

        def set_glass(row: float, column: float) -> None:
            regions = [shape for shape in image.annotations.regions if not is_same_name(shape.label, GLASS_LABEL)]
            glass = Shape(shapely.box(column - 3, row - 3, column + 3, row + 3), GLASS_LABEL)
            self.set_shapes("regions", (*regions, glass))
            self.show_annotations()

        self.set_click_handler(set_glass)
        self._state.set_status("Click on bare glass.")

    def delete_shapes(self, outlines: OutlineLayer) -> None:
        """Delete the selected shapes of `outlines`, or the last one if none is selected."""
        if not outlines.remove_selected() and outlines.layer is not None and len(outlines.layer.data):
            outlines.layer.selected_data = {len(outlines.layer.data) - 1}
            outlines.remove_selected()

    def get_training_tiles(self) -> tuple[Shape, ...]:
        """Return the user's tiles for the current image, or else the automatic selection."""
        image, reader = self._state.current_image, self._state.reader
        if image.annotations.tiles or reader is None:
            return image.annotations.tiles
        windows = select_training_tiles(reader, Annotations(), compute_tiles_per_image(len(self._state.project.images)))
        bounds = Window.from_shape(reader.slide.shape)
        return tuple(_to_shape(window.rescale(reader.scale).clip_to(bounds)) for window in windows)

    def show_tiles(self, visible: bool) -> None:
        if visible:
            self.tiles.show_shapes(self.get_training_tiles())
        self._scene.set_visible(TILES_LAYER, visible)

    def add_view_as_tile(self) -> None:
        tiles = (*self.get_training_tiles(), _to_shape(self._scene.get_visible_window()))
        self.set_shapes("tiles", tiles)
        self.show_tiles(True)

    def remove_tile(self) -> None:
        """Remove the selected tiles, or else the tile nearest the centre of the view."""
        self.show_tiles(True)
        if not self.tiles.remove_selected() and (tiles := list(self.get_training_tiles())):
            centre = _to_shape(self._scene.get_visible_window()).geometry.centroid
            tiles.remove(min(tiles, key=lambda tile: tile.geometry.centroid.distance(centre)))
            self.set_shapes("tiles", tuple(tiles))
            self.show_tiles(True)

    def use_label_layers(self, names: set[str], layers: list[Any]) -> None:
        """Make `names` the current image's label images, copying each new one from its namesake in `layers`."""
        image = self._state.current_image
        labels = {name: data for name, data in image.label_images.items() if name in names}
        for layer in layers:
            if layer.name in names - set(labels):
                data = layer.data[0] if layer.multiscale else layer.data
                is_in_memory = isinstance(data, np.ndarray)
                labels[layer.name] = to_class_ids(np.array(data), Path(layer.name)) if is_in_memory else data
        self._state.project.set_label_images(image, labels)
