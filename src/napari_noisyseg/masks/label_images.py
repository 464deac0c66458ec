"""Label images from users: noisy labels, strokes and truth."""

from pathlib import Path
from typing import Any

import numpy as np

from napari_noisyseg.arrays import Labels, Sliceable
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.lazy_array import LazyArray
from napari_noisyseg.masks.ids import create_label_error, to_class_ids
from napari_noisyseg.masks.tiff import open_tiff_levels
from napari_noisyseg.slides.level import Raster
from napari_noisyseg.slides.orientation import apply_orientation
from napari_noisyseg.tiling import Window

LABEL_SUFFIXES = (".ome.tiff", ".ome.tif", ".ome.zarr", ".tiff", ".tif", ".zarr", ".png", ".bmp")


def read_label_image(path: Path) -> Sliceable:
    """Return the (height, width) uint8 class ids in `path`.

    TIFF and OME-Zarr are read on demand, so an invalid value raises only when its window is read.
    """
    suffix = path.suffix.lower()
    if suffix in (".jpg", ".jpeg"):
        raise create_label_error(path, "is a JPEG, whose compression changes class numbers")
    if suffix not in LABEL_SUFFIXES:
        raise create_label_error(path, "is not a PNG, BMP, TIFF or OME-Zarr label image")
    try:
        if suffix == ".zarr":
            return _read_zarr(path)
        return open_tiff_levels(path)[0] if suffix in (".tif", ".tiff") else _read_png_or_bmp(path)
    except (OSError, ValueError, SyntaxError, RuntimeError) as error:
        raise NoisysegError(f"{path} cannot be read: {error}. Copy or export it again.") from error


def _read_png_or_bmp(path: Path) -> Labels:
    import imagecodecs
    from PIL.BmpImagePlugin import BmpImageFile
    from PIL.ExifTags import Base
    from PIL.Image import Image
    from PIL.PngImagePlugin import PngImageFile

    # Unlike Image.open, the formats' own classes do not refuse an image for being large.
    with (PngImageFile if path.suffix.lower() == ".png" else BmpImageFile)(path) as image:
        # Pillow keeps only the high byte of 16-bit colour, where small ids are 0.
        is_16_bit = image.mode in ("RGB", "RGBA") and image.tile[0].args in ("RGB;16B", "RGBA;16B", "LA;16B")
        orientation = Image.getexif(image).get(Base.Orientation, 1)
        labels = to_class_ids(imagecodecs.png_decode(path.read_bytes()) if is_16_bit else np.array(image), path)
    oriented = apply_orientation(Raster(labels.shape, lambda window: labels[window.slices]), orientation)
    return oriented.read(Window.from_shape(oriented.shape))


def _read_zarr(path: Path) -> LazyArray:
    import zarr

    group: Any = zarr.open_group(path, mode="r")
    if "bioformats2raw.layout" in group.attrs.get("ome", group.attrs) and "0" in group:
        group = group["0"]
    try:
        image = group.attrs.get("ome", group.attrs)["multiscales"][0]
        array = group[image["datasets"][0]["path"]]
    except LookupError as error:
        raise ValueError("its OME-Zarr metadata names no image that is there") from error
    if array.ndim < 2 or np.prod(array.shape[:-2]) not in (1, 3):
        raise create_label_error(path, f"has the shape {array.shape}, which is not one plane")

    def read(window: Window) -> Labels:
        try:
            planes = array[(..., *window.slices)].reshape(-1, *window.shape)
        except (OSError, ValueError, RuntimeError) as error:
            raise NoisysegError(f"{path} cannot be read: {error}. Copy or export it again.") from error
        return to_class_ids(np.moveaxis(planes, 0, -1), path)

    return LazyArray(array.shape[-2:], read)
