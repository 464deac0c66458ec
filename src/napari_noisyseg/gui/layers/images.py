"""The current image's layer, and the image layers that a reader or a script adds."""

from pathlib import Path
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from napari.layers import Image

from napari_noisyseg.gui.controller import Controller
from napari_noisyseg.gui.file_controller import FileController
from napari_noisyseg.gui.layers.changes import CHANGES_LAYER
from napari_noisyseg.gui.layers.channels import group_channel_layers, is_colour_channel, is_single_plane
from napari_noisyseg.gui.layers.drawing import BOXES_LAYER, REGIONS_LAYER
from napari_noisyseg.gui.layers.frame import ImageFrame
from napari_noisyseg.gui.layers.layer_reuse import IDENTITY_TRANSFORM
from napari_noisyseg.gui.layers.overlays import ARTEFACTS_LAYER, PREDICTION_LAYER, PREVIEW_LAYER
from napari_noisyseg.gui.layers.pixel_size import PixelSizeTracker
from napari_noisyseg.gui.layers.scene import MANAGED_LAYER_KEY, SLIDE_LAYER, STROKES_LAYER, Scene
from napari_noisyseg.gui.layers.transforms import TRANSFORM_PROPERTIES
from napari_noisyseg.gui.reader import (
    SOURCE_PATH_KEY,
    LayerData,
    create_image_layer_data,
    create_sample_layers,
    create_slide_from_layers,
)
from napari_noisyseg.measurements.compartments import RIM_REGION
from napari_noisyseg.progress import Job, Progress
from napari_noisyseg.project.image import ProjectImage
from napari_noisyseg.tiling import Window

_PERSISTENT_LAYERS = (
    PREDICTION_LAYER,
    PREVIEW_LAYER,
    ARTEFACTS_LAYER,
    RIM_REGION,
    CHANGES_LAYER,
    BOXES_LAYER,
    REGIONS_LAYER,
    STROKES_LAYER,
)
"""The layers that stay visible when the image changes."""
_RELEASE_DELAY_SECONDS = 0.5
"""The previous image stays this long while the next is read, so that the canvas does not flicker."""
_IMAGE_KEY = "noisyseg_image"
"""In a layer's metadata: the key of the image that it shows. Split RGB and Merge to RGB copy it to their layers."""


class ImagePresenter:
    def __init__(self, controller: Controller, files: FileController, scene: Scene) -> None:
        self._controller, self._state, self._files, self._scene = controller, controller.state, files, scene
        self._external_layers: WeakKeyDictionary[ProjectImage, tuple[Any, ...]] = WeakKeyDictionary()
        """The layers that show an image and that the panel did not create: one, or its red, green and blue."""
        self._visible_external_layers: tuple[Any, ...] = ()
        self._pixel_sizes = PixelSizeTracker(controller, files)
        self._has_transformed_layer = False
        self._close_time = 0.0
        self._inserted_layers: list[Any] = list(scene.viewer.layers)
        scene.viewer.layers.events.inserted.connect(self._on_layer_inserted)
        self._state.image_closed.connect(self._on_image_closed)
        self._state.image_opened.connect(self._on_image_opened)

    def _on_layer_inserted(self, event: Any) -> None:
        if not event.value.metadata.get(MANAGED_LAYER_KEY) or _IMAGE_KEY in event.value.metadata:
            self._inserted_layers.append(event.value)
            self._scene.changed.emit()

    def _on_layer_transformed(self, event: Any) -> None:
        self._has_transformed_layer = True
        self._scene.changed.emit()

    def sync_layers(self) -> None:
        """Release the layers of a closed image, import inserted image layers, and follow changes of scale."""
        state, is_expired = self._state, monotonic() - self._close_time > _RELEASE_DELAY_SECONDS
        if state.image is None and not state.is_busy:
            self._scene.remove_released_layers()
        elif not state.is_image_ready and (not state.is_busy or is_expired):
            self._scene.release_layer(SLIDE_LAYER)
        if self._inserted_layers and not self._state.is_busy:
            self._controller.run_action(self._import_inserted_layers)
        if self._has_transformed_layer and not self._scene.is_dragging:
            self._sync_pixel_sizes()

    def _sync_pixel_sizes(self) -> None:
        state, frame = self._state, self._scene.frame
        layers = {image: channels[0] for image, channels in self._external_layers.items()}
        if state.image and frame:
            layers[state.image] = frame.image_layer
        self._has_transformed_layer = False
        for image, layer in layers.items():
            if state.is_busy or state.point_count:
                self._has_transformed_layer = True
            elif layer in self._scene.viewer.layers and image in state.project.images:
                self._pixel_sizes.sync_image(image, layer)

    def _import_inserted_layers(self) -> None:
        viewer_layers, inserted, self._inserted_layers = self._scene.viewer.layers, self._inserted_layers, []
        used_layers = [layer for channels in self._external_layers.values() for layer in channels]
        used_layers.append(self._scene.get_layer(SLIDE_LAYER))
        layers = [layer for layer in viewer_layers if isinstance(layer, Image) and is_single_plane(layer)]
        layers = [layer for layer in layers if layer in inserted or not layer.metadata.get(MANAGED_LAYER_KEY)]
        layers = [layer for layer in layers if layer not in used_layers]
        if file_layers := [layer for layer in layers if SOURCE_PATH_KEY in layer.metadata]:
            for layer in file_layers:
                viewer_layers.remove(layer)
            self._files.open_paths([Path(layer.metadata[SOURCE_PATH_KEY]) for layer in file_layers])
        layers = [layer for layer in layers if SOURCE_PATH_KEY not in layer.metadata]
        # An earlier layer can be a channel too, since channels may be inserted one at a time.
        for channels in group_channel_layers(layers):
            if any(layer in inserted for layer in channels):
                self._import_image(channels)
        for layer in layers:
            if layer not in inserted or not (layer.rgb or self._state.image is None):
                continue
            if is_colour_channel(layer):
                self._state.set_status(f"{layer.name} is one colour channel. Add red, green and blue, of one size.")
            else:
                self._import_image((layer,))

    def _import_image(self, layers: tuple[Any, ...]) -> None:
        if (image := self._find_replaced_image(layers[0])) is None:
            if layers[0].metadata.get(MANAGED_LAYER_KEY):
                return
            image = self._state.project.add_slide(create_slide_from_layers(layers))
        self._external_layers[image] = layers
        for layer in layers:
            layer.metadata = {key: value for key, value in layer.metadata.items() if key != MANAGED_LAYER_KEY}
        self._register_layers(image, layers)
        self._controller.show_image(image)

    def _find_replaced_image(self, layer: Any) -> ProjectImage | None:
        """Return the current image if `layer` was split or merged from its layers, and has replaced them."""
        image, frame = self._state.image, self._scene.frame
        if image is None or frame is None or frame.image_layer in self._scene.viewer.layers:
            return None
        has_same_shape = tuple(layer.level_shapes[0][layer.ndim - 2 : layer.ndim]) == frame.shape
        return image if has_same_shape and layer.metadata.get(_IMAGE_KEY) == image.key else None

    def _register_layers(self, image: ProjectImage, layers: tuple[Any, ...]) -> None:
        self._pixel_sizes.accept_layer(image, layers[0])
        for layer in layers:
            layer.metadata = {**layer.metadata, _IMAGE_KEY: image.key}
            for name in TRANSFORM_PROPERTIES:
                getattr(layer.events, name).connect(self._on_layer_transformed)

    def open_sample(self) -> None:
        def generate_sample() -> Job[LayerData]:
            yield Progress("Generating tissue", 0, 1)
            return create_sample_layers()[0]

        self._controller.start_job(generate_sample(), lambda data: self._scene.viewer.add_image(data[0], **data[1]))

    def _on_image_closed(self) -> None:
        self._close_time = monotonic()
        self._state.layers_cleared.clear()
        self._scene.release_all_layers(_PERSISTENT_LAYERS, self._state.layers_cleared.set)
        for layer in self._visible_external_layers:
            layer.visible = False
        self._visible_external_layers = ()

    def _on_image_opened(self) -> None:
        scene, image = self._scene, self._state.current_image
        assert image.slide is not None
        layers = self._external_layers.get(image, ())
        if layers and all(layer in scene.viewer.layers for layer in layers):
            scene.release_layer(SLIDE_LAYER)
            scene.set_units(layers[0].units[-2:])
            self._visible_external_layers = layers
            for layer in layers:
                layer.visible = True
        else:
            self._external_layers.pop(image, None)
            pixel_size = self._state.project.settings.pixel_size or image.slide.microns_per_pixel
            data, options, kind = create_image_layer_data(image.slide, self._state.levels, pixel_size)
            scene.set_units(options["units"])
            layers = (scene.add_layer(SLIDE_LAYER, kind, data, **IDENTITY_TRANSFORM | options | {"name": image.name}),)
            self._register_layers(image, layers)
        for layer in sorted(layers, key=scene.viewer.layers.index):
            scene.move_below_overlays(layer)
        scene.set_frame(frame := ImageFrame(layers, image.slide.shape))
        frame.fit_camera_to_window(scene.viewer, Window.from_shape(image.slide.shape))
        scene.viewer.canvas.overlays.scale_bar.visible = True
