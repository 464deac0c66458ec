"""The EXIF and TIFF orientation tag, applied per window."""

import numpy as np

from napari_noisyseg.arrays import Array
from napari_noisyseg.slides.level import Raster
from napari_noisyseg.tiling import Window


def apply_orientation(raster: Raster, orientation: int) -> Raster:
    """Return `raster` flipped and transposed as the tag value `orientation`, from 1 to 8, specifies."""
    if orientation not in range(2, 9):
        return raster
    height, width = raster.shape
    flip_rows, flip_columns = orientation in (3, 4, 6, 7), orientation in (2, 3, 7, 8)
    is_transposed = orientation >= 5

    def read_window(window: Window) -> Array:
        top, left, bottom, right = window
        if is_transposed:
            top, left, bottom, right = left, top, right, bottom
        if flip_rows:
            top, bottom = height - bottom, height - top
        if flip_columns:
            left, right = width - right, width - left
        pixels = raster.read(Window(top, left, bottom, right))
        pixels = pixels[:: -1 if flip_rows else 1, :: -1 if flip_columns else 1]
        return np.ascontiguousarray(pixels.swapaxes(0, 1) if is_transposed else pixels)

    return Raster((width, height) if is_transposed else raster.shape, read_window)
