"""Label images in TIFF, read a tile or strip at a time. No file is held open between reads."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from napari_noisyseg.arrays import Labels
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.lazy_array import LazyArray
from napari_noisyseg.masks.ids import create_label_error, to_class_ids
from napari_noisyseg.slides.level import Raster
from napari_noisyseg.slides.orientation import apply_orientation
from napari_noisyseg.tiling import Window

_JPEG_COMPRESSIONS = (6, 7)


def open_tiff_levels(path: Path) -> list[LazyArray]:
    """Return the pyramid levels of the first image in `path`, finest first."""
    import tifffile

    from napari_noisyseg.slides.tiff_page import create_page_rasters

    path = path.absolute()
    with tifffile.TiffFile(path) as tiff:
        if not tiff.series:
            raise ValueError("it holds no image")
        levels = []
        for series in tiff.series[0].levels:
            page = series.keyframe
            if len(series) > 1:
                raise create_label_error(path, f"is a stack of {len(series)} images")
            if page.compression in _JPEG_COMPRESSIONS:
                raise create_label_error(path, "is compressed as JPEG, which changes class numbers")
            orientation = page.tags.valueof("Orientation", 1)
            planes = [apply_orientation(plane, orientation) for plane in create_page_rasters(path, page, fill_value=0)]
            levels.append(LazyArray(planes[0].shape, partial(_read_window, path, planes)))
        return levels


def _read_window(path: Path, planes: Sequence[Raster], window: Window) -> Labels:
    try:
        return to_class_ids(np.concatenate([plane.read(window) for plane in planes], axis=2), path)
    except (OSError, ValueError) as error:
        raise NoisysegError(f"{path} cannot be read: {error}. Write it again.") from error
