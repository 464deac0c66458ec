"""Keeps an image's pixel size equal to the one at which its layer is shown."""

from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from napari_noisyseg.gui.controller import Controller
from napari_noisyseg.gui.file_controller import FileController
from napari_noisyseg.gui.layers.layer_reuse import set_layer_transform
from napari_noisyseg.gui.layers.transforms import get_layer_transform, get_pixel_sides, get_pixel_size
from napari_noisyseg.project.image import ProjectImage

APPLY_TO_ALL_OPTION = "Use it for all"


class PixelSizeTracker:
    def __init__(self, controller: Controller, files: FileController) -> None:
        self._controller, self._state, self._files = controller, controller.state, files
        self._accepted: WeakKeyDictionary[ProjectImage, tuple[object, dict[str, Any]]] = WeakKeyDictionary()
        """The pixel sides and the transform of each image's layer when they were last checked."""

    def accept_layer(self, image: ProjectImage, layer: Any) -> None:
        """Take the present transform of `layer` as the one that matches the pixel size of `image`."""
        self._accepted[image] = get_pixel_sides(layer), get_layer_transform(layer)

    def sync_image(self, image: ProjectImage, layer: Any) -> None:
        """Update the pixel size of `image` if `layer` was rescaled since the last call. No job may be running."""
        sides, transform = self._accepted[image]
        self.accept_layer(image, layer)
        if get_pixel_sides(layer) != sides:
            self._controller.run_action(self._apply_pixel_size, image, layer, transform)
        elif sides is None and tuple(layer.scale) != tuple(transform["scale"]):
            self._state.set_status(f"The scale of {layer.name} has no unit. Set its units to µm, or give a pixel size.")

    def _apply_pixel_size(self, image: ProjectImage, layer: Any, previous_transform: dict[str, Any]) -> None:
        project, size = self._state.project, get_pixel_size(layer)
        if size is None:
            sides = get_pixel_sides(layer)
            problem = "is {:.3g} × {:.3g} µm, which is not square".format(*sides[::-1]) if sides else "has no unit"
            self._state.set_status(f"A pixel of {layer.name} {problem}. The pixel size stays as it was.")
        elif image.path is None and project.settings.pixel_size is None:
            self._resize_array_image(image, size)
        elif size != project.settings.pixel_size:
            is_applied = False
            try:
                is_applied = self._resize_all_images(size)
            finally:
                if not is_applied:
                    set_layer_transform(layer, previous_transform)
                    self.accept_layer(image, layer)

    def _resize_array_image(self, image: ProjectImage, size: float) -> None:
        assert image.slide is not None
        image.slide = replace(image.slide, microns_per_pixel=size)
        # No digest covers an array's own pixel size, on which the result and the model's resolution depend.
        image.result = image.prediction = self._state.project.training_digests = None
        if image is self._state.image:
            self._controller.show_image(image)
        self._state.set_status(f"The pixel size of {image.name} is now {size:.4g} µm.")

    def _resize_all_images(self, size: float) -> bool:
        """A project overrides the pixel size of all its files or of none. Return whether the user agreed."""
        image_count = len(self._state.project.images)
        question = f"The layer's scale gives a pixel size of {size:.4g} µm. Use it for all {image_count} images?"
        if image_count > 1 and not self._files.confirm_action(question, APPLY_TO_ALL_OPTION):
            return False
        self._controller.update_settings(pixel_size=size)
        self._state.set_status(f"The pixel size is now {size:.4g} µm, for every image in this project.")
        return True
