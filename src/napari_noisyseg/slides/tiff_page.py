"""The samples of one TIFF page. Each read opens the file, so that no handle stays open."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC, TiffFrame, TiffPage

from napari_noisyseg.arrays import Array
from napari_noisyseg.slides.colour import get_white_value
from napari_noisyseg.slides.level import Raster
from napari_noisyseg.slides.mosaic import create_tiled_raster
from napari_noisyseg.slides.truncation import (
    JPEG_END_MARKER,
    check_jpeg_truncation,
    check_row_truncation,
    check_tile_truncation,
)
from napari_noisyseg.slides.ycbcr import (
    convert_ycbcr_to_rgb,
    decode_ycbcr_jpeg,
    is_untransformed_jpeg_2000,
    is_ycbcr_jpeg,
)
from napari_noisyseg.tiling import Window

TRUNCATION_MESSAGE = "it is truncated. Copy or export it again"
_JPEG_2000_COMPRESSIONS = (COMPRESSION.JPEG2000, COMPRESSION.APERIO_JP2000_RGB, COMPRESSION.APERIO_JP2000_YCBC)


def create_page_rasters(path: Path, page: TiffPage | TiffFrame, *, fill_value: int | None = None) -> list[Raster]:
    """Create a raster per sample plane of `page` in `path`. Missing tiles are `fill_value`, or white if None."""
    keyframe = page.keyframe
    assert keyframe is not None
    if keyframe.dtype is None:
        raise ValueError(f"samples of {keyframe.bitspersample} bits are not supported")
    dtype = keyframe.dtype
    plane_count, _, height, width, sample_count = keyframe.shaped
    tile_height = keyframe.tilelength or min(keyframe.rowsperstrip, height)
    tile_width = keyframe.tilewidth or width
    column_count, row_count = -(-width // tile_width), -(-height // tile_height)
    offsets, byte_counts = np.array(page.dataoffsets, np.int64), np.array(page.databytecounts, np.int64)
    tile_count = plane_count * column_count * row_count
    if min(len(offsets), len(byte_counts)) < tile_count or max(offsets + byte_counts) > path.stat().st_size:
        raise ValueError(TRUNCATION_MESSAGE)

    is_contiguous = byte_counts.all() and (offsets[1:] == (offsets + byte_counts)[:-1]).all()
    pixel_bytes = sample_count * dtype.itemsize
    map_bytes: Callable[..., Array] = partial(np.memmap[Any, Any], path, np.uint8, "r", int(offsets[0]))
    if is_contiguous and keyframe.is_final and not keyframe.is_tiled:
        # ImageJ writes any image as one uncompressed strip, so a window is read from a memory map.
        stored_dtype = dtype.newbyteorder(page.parent.byteorder)

        def read_mapped(plane: int, window: Window) -> Array:
            mapped = np.memmap(path, stored_dtype, "r", int(offsets[0]), (plane_count, height, width, sample_count))
            return np.array(mapped[plane][window.slices], dtype)

        if fill_value is None:
            check_row_truncation(map_bytes((plane_count * height, width * pixel_bytes)))
        return [Raster((height, width), partial(read_mapped, plane)) for plane in range(plane_count)]

    has_full_tiles = keyframe.is_tiled and (byte_counts == tile_height * tile_width * pixel_bytes).all()
    if fill_value is None and is_contiguous and has_full_tiles and keyframe.compression == COMPRESSION.NONE:
        tiles = map_bytes((len(byte_counts), tile_height, tile_width * pixel_bytes))
        check_tile_truncation(tiles, column_count, (width - (column_count - 1) * tile_width) * pixel_bytes)

    tables = page.jpegtables
    decompress = partial(keyframe.decode, jpegtables=tables, jpegheader=keyframe.jpegheader)
    is_jpeg = keyframe.compression == COMPRESSION.JPEG
    is_rgb_jpeg = is_jpeg and sample_count == 3 and keyframe.photometric == PHOTOMETRIC.RGB
    is_aperio_ycbcr = keyframe.compression == COMPRESSION.APERIO_JP2000_YCBC and sample_count == pixel_bytes == 3

    def decode_tile(plane: int, bounds: Window) -> Array:
        index = (plane * row_count + bounds.top // tile_height) * column_count + bounds.left // tile_width
        if not (offsets[index] and byte_counts[index]):
            value = get_white_value(dtype) if fill_value is None else fill_value
            return np.broadcast_to(np.array(value, dtype), (*bounds.shape, sample_count))
        with path.open("rb", buffering=0) as file:
            file.seek(int(offsets[index]))
            data = file.read(int(byte_counts[index]))
        if len(data) < byte_counts[index]:
            raise ValueError(TRUNCATION_MESSAGE)
        try:
            # libjpeg would fill the rest of a truncated tile with grey.
            if is_jpeg and data.rfind(JPEG_END_MARKER) < 0:
                raise ValueError("the JPEG data has no end marker")
            if keyframe.compression in _JPEG_2000_COMPRESSIONS:
                check_jpeg_truncation(data)
            if is_rgb_jpeg and is_ycbcr_jpeg(data):
                return decode_ycbcr_jpeg(data, tables)
            tile: Array = np.asarray(decompress(data, index)[0])[0]
        except Exception as error:
            raise ValueError(f"the tile at x={bounds.left}, y={bounds.top} does not decode ({error})") from error
        return convert_ycbcr_to_rgb(tile) if is_aperio_ycbcr and is_untransformed_jpeg_2000(data) else tile

    tile_shape = tile_height, tile_width, sample_count
    decoders = [partial(decode_tile, plane) for plane in range(plane_count)]
    return [create_tiled_raster((height, width), tile_shape, dtype, decoder) for decoder in decoders]
