"""Downsampled images of a whole slide."""

import numpy as np
from PIL import Image

from napari_noisyseg.arrays import Rgb, Sliceable
from napari_noisyseg.parallel import map_threaded
from napari_noisyseg.progress import Job, Progress
from napari_noisyseg.slides.resampling import compute_scaled_shape, read_scaled_window
from napari_noisyseg.slides.slide import Slide
from napari_noisyseg.tiling import Window

_MAX_COARSEST_SIDE = 2048
_MAX_IN_MEMORY_PIXELS = 32_000_000


def read_overview(slide: Slide, scale: float) -> Job[Rgb]:
    """Return all of `slide` as uint8 RGB, downsampled by `scale`, and cache it in `slide.overviews`."""
    if scale in slide.overviews:
        return slide.overviews[scale]
    bounds = Window.from_shape(compute_scaled_shape(slide, scale))
    # Without a pyramid the whole slide is decoded, so the job is split into tiles and can be cancelled.
    level_scale = scale * slide.levels[-1].shape[0] / slide.shape[0]
    tiles = list(bounds.iter_tiles(max(int(2048 / max(level_scale, 1)), 1)))
    overview = np.empty((*bounds.shape, 3), np.uint8)
    for index, rgb in enumerate(map_threaded(lambda tile: read_scaled_window(slide, tile, scale), tiles)):
        overview[tiles[index].slices] = rgb
        yield Progress("Making an overview", index + 1, len(tiles))
    slide.overviews[scale] = overview
    return overview


def build_display_levels(slide: Slide) -> Job[list[Sliceable]]:
    """Return the levels of `slide`, with coarser ones added if needed: a viewer loads the coarsest in full."""
    levels = list(slide.levels)
    if max(levels[-1].shape) <= _MAX_COARSEST_SIDE:
        return [*levels[:-1], np.asarray(levels[-1][:, :])]
    scale = 2 * slide.shape[0] / levels[-1].shape[0]
    while Window.from_shape(compute_scaled_shape(slide, scale)).area > _MAX_IN_MEMORY_PIXELS:
        scale *= 2
    levels.append(pixels := (yield from read_overview(slide, scale)))
    while max(pixels.shape) > _MAX_COARSEST_SIDE:
        levels.append(pixels := np.asarray(Image.fromarray(pixels).reduce(2)))
    return levels
