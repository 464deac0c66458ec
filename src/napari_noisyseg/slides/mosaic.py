"""Assembly of windows from the tiles or strips that a file stores."""

from collections.abc import Callable
from functools import partial
from math import inf, prod
from typing import Any

import numpy as np

from napari_noisyseg.arrays import Array, Sliceable
from napari_noisyseg.slides.cache import SHARED_CACHE, TileCache
from napari_noisyseg.slides.level import Raster
from napari_noisyseg.tiling import Window

MAX_UNTILED_PIXELS = 500_000_000
_MAX_SHARED_BYTES = 32e6
_OVERLAP_PIXELS = 128  # The expected overlap between consecutive rows of windows.


def create_tiled_raster(
    shape: tuple[int, int],
    tile_shape: tuple[int, int, int],
    dtype: np.dtype[Any],
    decode: Callable[[Window], Sliceable],
) -> Raster:
    """Create a raster of (height, width) `shape` from cached `dtype` tiles of (height, width, samples) `tile_shape`.

    `decode` takes the bounds of one tile, clipped to the image, and may return the unclipped tile.
    """
    height, width, sample_count = tile_shape
    if height * width > MAX_UNTILED_PIXELS:
        raise ValueError(
            f"it stores {width} × {height} pixels in one block, and the limit is "
            f"{MAX_UNTILED_PIXELS // 10**6} megapixels. Save it as a tiled TIFF"
        )
    tile_bytes = prod(tile_shape) * dtype.itemsize
    # Untiled images and very large tiles would flush the shared cache, so they get one with their slide's lifetime.
    has_private_cache = (height, width) == shape or tile_bytes > _MAX_SHARED_BYTES
    cache = TileCache(transient_bytes=inf, retained_bytes=inf) if has_private_cache else SHARED_CACHE
    raster_id = object()

    def read_window(window: Window) -> Array:
        # A tile-aligned window shares no tile with its neighbours, so it bypasses the cache.
        is_aligned = not any(edge % side for edge, side in zip(window, (height, width) * 2, strict=True))
        pixels, pending = np.empty((*window.shape, sample_count), dtype), []

        def paste_tile(bounds: Window, tile: Sliceable) -> None:
            overlap = bounds.clip_to(window)
            pixels[overlap.to_relative(window).slices] = tile[overlap.to_relative(bounds).slices]

        for top in range(window.top // height * height, window.bottom, height):
            overlaps_next_row = window.bottom % height != 0 and top + height > window.bottom - _OVERLAP_PIXELS
            for left in range(window.left // width * width, window.right, width):
                bounds = Window(top, left, min(top + height, shape[0]), min(left + width, shape[1]))
                if is_aligned and not has_private_cache:
                    paste_tile(bounds, decode(bounds))
                else:
                    key, is_retained = (raster_id, top, left), width >= shape[1] or overlaps_next_row
                    future = cache.fetch_tile(key, partial(decode, bounds), tile_bytes, is_retained=is_retained)
                    pending.append((bounds, future))
        # Wait last for the tiles that other threads are decoding.
        for bounds, future in pending:
            paste_tile(bounds, future.result())
        return pixels

    return Raster(shape, read_window)
