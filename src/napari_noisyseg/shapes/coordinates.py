"""Conversion from another program's coordinates to those of a slide's finest level.

An image that cannot be read has the identity transform. Its own error is reported when it is measured.
"""

__lazy_modules__ = ["openslide", "tifffile"]

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import openslide
import shapely
import tifffile
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin

from napari_noisyseg.errors import SlideError
from napari_noisyseg.shapes.notes import ParsedItem
from napari_noisyseg.shapes.repair import repair_geometry
from napari_noisyseg.shapes.shape import Shape
from napari_noisyseg.slides.formats import detect_format
from napari_noisyseg.slides.level import wrap_read_errors
from napari_noisyseg.slides.opening import open_slide

type Transform = tuple[float, float, float, float, float, float]
"""(a, b, d, e, x_offset, y_offset), which maps (x, y) to (a x + b y + x_offset, d x + e y + y_offset)."""

IDENTITY: Transform = (1, 0, 0, 1, 0, 0)
_BITMAP_CLASSES = {"jpeg": JpegImagePlugin.JpegImageFile, "png": PngImagePlugin.PngImageFile}


def transform_item(item: ParsedItem, transform: Transform) -> ParsedItem:
    """Return `item` with `transform` applied to its geometry, if it is a shape."""
    if transform == IDENTITY or not isinstance(item, Shape):
        return item
    # Rounding can make edges that nearly touch cross.
    return replace(item, geometry=repair_geometry(shapely.affinity.affine_transform(item.geometry, transform)))


def read_orientation_transform(image: Path | None) -> Transform:
    """Return the transform from the pixels of `image` as stored to the slide, which follows its Orientation tag."""
    orientation, width, height = 1, 0, 0
    if image is not None:
        with suppress(SlideError), wrap_read_errors(image.name):
            orientation, width, height = _read_orientation(image)
    x_row = (-1, 0, width) if orientation in (2, 3, 7, 8) else (1, 0, 0)
    y_row = (0, -1, height) if orientation in (3, 4, 6, 7) else (0, 1, 0)
    (a, b, x_offset), (d, e, y_offset) = (y_row, x_row) if orientation in (5, 6, 7, 8) else (x_row, y_row)
    return a, b, d, e, x_offset, y_offset


def _read_orientation(image: Path) -> tuple[int, int, int]:
    """Return the Orientation tag of `image`, and its stored width and height."""
    if (file_format := detect_format(image)) == "tiff":
        with tifffile.TiffFile(image) as tiff:
            page = tiff.pages.first
            return page.tags.valueof("Orientation", 1), page.imagewidth, page.imagelength
    if file_format in _BITMAP_CLASSES:
        with _BITMAP_CLASSES[file_format](image) as bitmap:
            # The PNG class's own getexif decodes the whole image.
            return Image.Image.getexif(bitmap).get(ExifTags.Base.Orientation, 1), *bitmap.size
    return 1, 0, 0


def read_canvas_transform(image: Path | None) -> Transform:
    """Return the transform from OpenSlide's canvas of `image` to the slide, which is cropped to the scanned bounds."""
    if image is not None:
        with suppress(SlideError), wrap_read_errors(image.name):
            if openslide.OpenSlide.detect_format(image):
                with openslide.OpenSlide(image) as slide:
                    left, top = (int(slide.properties.get(f"openslide.bounds-{axis}", 0)) for axis in "xy")
                return 1, 0, 0, 1, -left, -top
    return IDENTITY


def read_stored_pixel_size(image: Path | None) -> float | None:
    """Return the pixel size in µm that the file `image` states, if any."""
    with suppress(SlideError):
        return open_slide(image).microns_per_pixel if image else None
    return None
