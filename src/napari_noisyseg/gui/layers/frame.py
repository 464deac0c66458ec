"""Conversion between an image's pixel coordinates and napari's world coordinates."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from napari.layers import Image
from napari.viewer import Viewer

from napari_noisyseg.arrays import Array
from napari_noisyseg.gui.layers.transforms import get_world_matrix
from napari_noisyseg.tiling import Window


@dataclass(frozen=True)
class ImageFrame:
    """Pixel coordinates are level-0 (row, column), from the first pixel's outer corner. napari uses its centre."""

    image_layers: tuple[Image, ...]
    """One layer, or one for each colour channel."""
    shape: tuple[int, int]

    @property
    def image_layer(self) -> Image:
        return self.image_layers[0]

    @property
    def world_matrix(self) -> Array:
        """The (3, 3) matrix from pixel coordinates to world coordinates."""
        return np.asarray(get_world_matrix(self.image_layer) @ [[1, 0, -0.5], [0, 1, -0.5], [0, 0, 1]])

    def compute_layer_transform(self, window: Window | None = None, scale: float = 1) -> dict[str, Any]:
        """Return the keyword arguments of a layer over `window`, on a grid of `scale` level-0 pixels per pixel."""
        image, affine = self.image_layer, get_world_matrix(self.image_layer)
        spacing, origin = abs(np.asarray(image.scale[-2:])), np.asarray(image.translate[-2:])
        # Rotation, shear and reflection go into `affine`: napari cannot set them independently of `scale`.
        affine[:2, :2] /= spacing
        affine[:2, 2] -= affine[:2, :2] @ origin
        corner = np.array(window[:2] if window else (0, 0))
        return {
            "scale": spacing * scale,
            "translate": origin + ((corner + 0.5) * scale - 0.5) * spacing,
            "rotate": np.eye(2),
            "shear": (0,),
            "affine": affine,
            "units": tuple(map(str, image.units[-2:])),
        }

    def to_pixel_coordinates(self, world_position: Any) -> Array:
        return np.asarray(np.linalg.solve(self.world_matrix, [*world_position[-2:], 1])[:2])

    def get_visible_window(self, viewer: Viewer) -> Window:
        """Return the level-0 window in view in `viewer`. napari's `corner_pixels` is the larger, loaded window."""
        camera = viewer.scene.camera
        half_size = np.asarray(viewer.canvas.size) / camera.zoom / 2
        centre = np.asarray(camera.center[-2:])
        points = [(*(centre + half_size * signs), 1) for signs in product((-1, 1), repeat=2)]
        corners = np.linalg.solve(self.world_matrix, np.transpose(points))[:2]
        return Window(*corners.min(1), *corners.max(1)).rescale(1).clip_to(Window.from_shape(self.shape))

    def fit_camera_to_window(self, viewer: Viewer, window: Window) -> None:
        points = list(product((window.top, window.bottom), (window.left, window.right), (1,)))
        corners = (self.world_matrix @ np.transpose(points))[:2]
        camera, extent = viewer.scene.camera, np.maximum(np.ptp(corners, axis=1), 1e-6)
        camera.center, camera.zoom = tuple(corners.mean(1)), 0.95 * float(min(viewer.canvas.size / extent))
