"""Construction of slides from files and arrays."""

import os
from collections.abc import Callable, Sequence
from math import inf, prod
from pathlib import Path

import numpy as np

from napari_noisyseg.arrays import Rgb, Sliceable
from napari_noisyseg.errors import NoisysegError, SlideError
from napari_noisyseg.slides.axes import count_channels, create_array_raster
from napari_noisyseg.slides.channels import concatenate_channels, order_channels
from napari_noisyseg.slides.colour import convert_rasters_to_rgb
from napari_noisyseg.slides.formats import detect_format, import_reader, read_file_mode
from napari_noisyseg.slides.icc import create_srgb_converter
from napari_noisyseg.slides.level import Level, Raster, wrap_read_errors
from napari_noisyseg.slides.slide import Slide

MAX_SLIDE_PIXELS = 200 * 10**9  # More than a whole glass slide at 0.1 µm per pixel.


def open_slide(
    path: str | os.PathLike[str], *, microns_per_pixel: float | None = None, scan: int | None = None
) -> Slide:
    """Open the image at `path` without decoding it. `microns_per_pixel` overrides the file's pixel size.

    `scan` is the zero-based index of one of a file's scans. If None, the largest or first is read, and flagged.

    Raises SlideError, here or when pixels are read, if the file is missing, unreadable, damaged or not one plane.
    """
    _check_pixel_size(microns_per_pixel)
    path = Path(path)
    with wrap_read_errors(path.name):
        if not read_file_mode(path):
            raise SlideError(f"{path.name} does not exist")
        # The path is absolute because pixels are read later, possibly from another working directory.
        module = import_reader(detect_format(absolute_path := path.absolute()))
        rasters, stored_pixel_size, unread_count, icc_profile = module.read_scan(absolute_path, scan)
        height, width = max(raster.shape for raster in rasters)
        if height * width > MAX_SLIDE_PIXELS:
            raise ValueError(
                f"it claims {width:,} × {height:,} pixels, and the limit is {MAX_SLIDE_PIXELS // 10**9} gigapixels"
            )
        to_srgb = create_srgb_converter(icc_profile)
    levels = _create_levels(rasters, path.name, to_srgb)
    return Slide(levels, microns_per_pixel or stored_pixel_size, path.name, path, unread_count, to_srgb=to_srgb)


def create_slide_from_arrays(
    levels: Sliceable | Sequence[Sliceable], *, microns_per_pixel: float | None = None, name: str = "image"
) -> Slide:
    """Create a slide called `name` from `levels`, one array or a pyramid. Dask and Zarr arrays stay lazy.

    Each array is grey (height, width), RGB or RGBA (height, width, 3 or 4), or (3 or 4, height, width). Integers
    have 8 to 16 bits, and floats range to 1 or to 255. `microns_per_pixel` refers to the finest level.
    """
    _check_pixel_size(microns_per_pixel)
    with wrap_read_errors(name):
        arrays = _list_levels(levels)
        # The coarser levels that a viewer holds may be in-memory copies.
        to_srgb = arrays[0].to_srgb if isinstance(arrays[0], Level) else None
        if all(isinstance(array, Level) for array in arrays):
            return Slide(arrays, microns_per_pixel, name, to_srgb=to_srgb)
        axes = _infer_axes(arrays[0].shape)
        rasters = [create_array_raster(array, axes) for array in arrays]
        rasters = convert_rasters_to_rgb(order_channels(rasters, count_channels(axes, arrays[0].shape)))
    return Slide(_create_levels(rasters, name, to_srgb), microns_per_pixel, name, to_srgb=to_srgb)


def create_slide_from_channels(
    channels: Sequence[Sliceable | Sequence[Sliceable]], *, microns_per_pixel: float | None = None, name: str = "image"
) -> Slide:
    """Create an RGB slide from separate colour channels. Dask and Zarr arrays stay lazy.

    Args:
        channels: Red, green and blue, each one (height, width) array or a pyramid of them, of one dtype and size.
            A level is used if all three have it. Sample ranges are those of `create_slide_from_arrays`.
        microns_per_pixel: The pixel size of the finest level, in µm.
        name: The slide's name in results and error messages.
    """
    _check_pixel_size(microns_per_pixel)
    with wrap_read_errors(name):
        if len(channels) != 3:
            raise ValueError(f"it has {len(channels)} channels, but a brightfield image has 3")
        pyramids = [_list_levels(channel) for channel in channels]
        if len(dtypes := {str(np.asarray(array[..., :0, :0]).dtype) for arrays in pyramids for array in arrays}) > 1:
            raise ValueError(f"its channels differ in dtype: {', '.join(sorted(dtypes))}")
        by_shape = [{raster.shape: raster for raster in map(_create_channel_raster, arrays)} for arrays in pyramids]
        if len(set(finest_shapes := [max(rasters) for rasters in by_shape])) > 1:
            raise ValueError(f"its channels differ in shape: {', '.join(map(str, finest_shapes))}")
        shapes = sorted(set(by_shape[0]).intersection(*by_shape), reverse=True)
        rasters = convert_rasters_to_rgb(
            [concatenate_channels([rasters[shape] for rasters in by_shape]) for shape in shapes]
        )
    return Slide(_create_levels(rasters, name), microns_per_pixel, name)


def _list_levels(levels: Sliceable | Sequence[Sliceable]) -> list[Sliceable]:
    if not (arrays := list(levels) if isinstance(levels, Sequence) else [levels]):
        raise ValueError("it has no levels")
    return arrays


def _create_channel_raster(array: Sliceable) -> Raster:
    if len(array.shape) < 2 or prod(array.shape[:-2]) != 1:
        raise ValueError(f"a channel must have shape (height, width), but one has shape {tuple(array.shape)}")
    return create_array_raster(array, "Q" * (len(array.shape) - 2) + "YX")


def _create_levels(rasters: Sequence[Raster], name: str, to_srgb: Callable[[Rgb], Rgb] | None = None) -> list[Level]:
    return sorted((Level(raster, name, to_srgb) for raster in rasters), key=lambda level: -level.size)


def _infer_axes(shape: Sequence[int]) -> str:
    if len(shape) < 2:
        raise ValueError(f"an array of shape {tuple(shape)} is not an image")
    if len(shape) == 2:
        return "YX"
    return "Q" * (len(shape) - 3) + ("YXS" if shape[-1] <= 4 else "CYX" if shape[-3] <= 4 else "QYX")


def _check_pixel_size(microns_per_pixel: float | None) -> None:
    if microns_per_pixel is not None and not 0 < microns_per_pixel < inf:
        raise NoisysegError(f"microns_per_pixel={microns_per_pixel} is invalid. Give a positive pixel size in µm")
