"""PNG, JPEG and BMP, which can only be decoded in full."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import BmpImagePlugin, ExifTags, Image, ImageFile, JpegImagePlugin, PngImagePlugin

from napari_noisyseg.arrays import Array, Sliceable
from napari_noisyseg.lazy_array import LazyArray
from napari_noisyseg.slides.colour import convert_rasters_to_rgb
from napari_noisyseg.slides.formats import detect_format
from napari_noisyseg.slides.level import Scan
from napari_noisyseg.slides.mosaic import create_tiled_raster
from napari_noisyseg.slides.orientation import apply_orientation
from napari_noisyseg.slides.pixel_size import parse_pixel_size
from napari_noisyseg.slides.truncation import check_jpeg_truncation, check_row_truncation
from napari_noisyseg.tiling import Window

# Image.open would apply Pillow's size limit, which can only be changed for the whole process.
_IMAGE_CLASSES: dict[str, Callable[[Path], ImageFile.ImageFile]] = {
    "png": PngImagePlugin.PngImageFile,
    "jpeg": JpegImagePlugin.JpegImageFile,
    "bmp": BmpImagePlugin.BmpImageFile,
}
_MAX_CROP_SIDE = 2048


def read_scan(path: Path, scan_index: int | None) -> Scan:
    """Read the header of `path`; pixels are decoded on first access. A bitmap has one scan, whatever `scan_index`."""
    file_format = detect_format(path)
    with _IMAGE_CLASSES[file_format](path) as image:
        shape = image.height, image.width
        # The PNG class's own getexif decodes the whole image.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
        x_dpi, y_dpi = image.info.get("dpi", (0, 0))
        is_16_bit = file_format == "png" and any(";16" in str(tile.args) for tile in image.tile)
        if file_format == "bmp" and image.tile[0].codec_name == "raw":
            offset, stride = image.tile[0].offset, int(image.tile[0].args[1])  # type: ignore[index]
            if offset + image.height * stride <= path.stat().st_size:
                check_row_truncation(np.memmap(path, np.uint8, "r", offset, (image.height, stride)))
        icc_profile = image.info.get("icc_profile")
        mode = "RGBA" if image.has_transparency_data else "RGB"

    def decode_image(_: Window) -> Sliceable:
        if is_16_bit:
            # Pillow keeps only the high byte of 16-bit colour, which leaves a 12-bit camera 4 bits.
            from imagecodecs import png_decode

            samples = np.atleast_3d(png_decode(path.read_bytes()))
            return samples if samples.shape[2] > 2 else samples[..., [0, 0, 0, 1][: len(mode)]]
        if file_format == "jpeg":
            check_jpeg_truncation(path.read_bytes())
        with _IMAGE_CLASSES[file_format](path) as image:
            image.load()
        pixels = LazyArray((*shape, len(mode)), partial(_crop_image, image, mode))
        # An array is faster to read, but would double the memory that Pillow holds for a large image.
        return pixels[:, :] if max(shape) <= _MAX_CROP_SIDE else pixels

    dtype = np.dtype(np.uint16 if is_16_bit else np.uint8)
    raster = create_tiled_raster(shape, (*shape, len(mode)), dtype, decode_image)
    pixel_size = parse_pixel_size(1 / x_dpi, 1 / y_dpi, "inch") if x_dpi and y_dpi else None
    return Scan(convert_rasters_to_rgb([apply_orientation(raster, orientation)]), pixel_size, icc_profile=icc_profile)


def _crop_image(image: Image.Image, mode: str, window: Window) -> Array:
    pixels = np.empty((*window.shape, len(mode)), np.uint8)
    # Pillow's size limit also applies to a crop.
    for tile in window.iter_tiles(_MAX_CROP_SIDE):
        crop = image.crop((tile.left, tile.top, tile.right, tile.bottom))
        pixels[tile.to_relative(window).slices] = np.asarray(crop if crop.mode == mode else crop.convert(mode))
    return pixels
