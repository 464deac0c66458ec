"""Resampling of a slide to a working grid whose pixel is `scale` full-resolution pixels wide."""

from functools import partial
from math import ceil

import numpy as np
from PIL import Image

from napari_noisyseg.arrays import Array, Rgb, Sliceable
from napari_noisyseg.parallel import map_threaded
from napari_noisyseg.slides.slide import Slide
from napari_noisyseg.tiling import Window

_LEVEL_SCALE_TOLERANCE = 1.02
_MAX_BLOCK_SHAPE = (1024, 6144)  # Level rows and columns per thread. It is wide so that strips stay in the cache.
_WEIGHT_SUM = 256  # Its product with a grey level fits in 16 bits.


def compute_scaled_shape(slide: Slide, scale: float) -> tuple[int, int]:
    """Return the (height, width) of `slide` on the working grid of `scale`."""
    # Rounded first, so that 21 / 0.7 is 30 pixels and not 31.
    height, width = (max(ceil(round(side / scale, 6)), 1) for side in slide.shape)
    return height, width


def read_scaled_window(slide: Slide, window: Window, scale: float) -> Rgb:
    """Read `window` of the grid of `scale` as uint8 RGB: area-averaged if downsampling, bilinear if upsampling.

    Outside `slide` it is mirrored, as by `np.pad(mode="symmetric")`. No pixel's value depends on `window`.
    """
    if not window.area:
        return np.empty((*window.shape, 3), np.uint8)
    height, width = compute_scaled_shape(slide, scale)
    if window.clip_to(Window(0, 0, height, width)) == window:
        return _read_in_bounds(slide, window, scale)
    rows = _compute_mirror_indices(window.top, window.bottom, height)
    columns = _compute_mirror_indices(window.left, window.right, width)
    source = _compute_bounds(rows, columns)
    pixels = _read_in_bounds(slide, source, scale)
    return _take_mirrored(_take_mirrored(pixels, rows - source.top, axis=0), columns - source.left, axis=1)


def _compute_bounds(rows: Array, columns: Array) -> Window:
    return Window(int(rows.min()), int(columns.min()), int(rows.max()) + 1, int(columns.max()) + 1)


def _compute_mirror_indices(start: int, stop: int, length: int) -> Array:
    phase = np.arange(start, stop) % (2 * length)
    return np.minimum(phase, 2 * length - 1 - phase)


def _take_mirrored(pixels: Rgb, indices: Array, axis: int) -> Rgb:
    """Compute `pixels.take(indices, axis)` for mirrored `indices`, many times faster, by slicing monotonic runs."""
    parts = []
    for run in np.split(indices, np.flatnonzero(np.diff(indices) == 0) + 1):
        part = pixels[(slice(None),) * axis + (slice(run.min(), run.max() + 1),)]
        parts.append(part if run[0] <= run[-1] else np.flip(part, axis))
    return np.concatenate(parts, axis)


def _read_in_bounds(slide: Slide, window: Window, scale: float) -> Rgb:
    level, steps = _select_level(slide, scale)
    if steps == (1, 1):
        return np.asarray(level[window.slices])
    if window.area * steps[0] * steps[1] <= _MAX_BLOCK_SHAPE[0] * _MAX_BLOCK_SHAPE[1]:
        return _resample_window(level, steps, window)
    height, width = (max(int(side / max(step, 1)), 1) for side, step in zip(_MAX_BLOCK_SHAPE, steps, strict=True))
    blocks = [
        Window(top, left, top + height, left + width).clip_to(window)
        for top in range(window.top, window.bottom, height)
        for left in range(window.left, window.right, width)
    ]
    pixels = np.empty((*window.shape, 3), np.uint8)
    for block, part in zip(blocks, map_threaded(partial(_resample_window, level, steps), blocks), strict=True):
        pixels[block.to_relative(window).slices] = part
    return pixels


def _select_level(slide: Slide, scale: float) -> tuple[Sliceable, tuple[float, float]]:
    """Return the coarsest level of sufficient resolution, and a working pixel's (height, width) in its pixels."""
    for level in reversed(slide.levels):
        steps = scale * level.shape[0] / slide.shape[0], scale * level.shape[1] / slide.shape[1]
        if min(steps) * _LEVEL_SCALE_TOLERANCE >= 1 and scale > 1:
            return level, steps
    return slide.levels[0], (scale, scale)


def _resample_window(level: Sliceable, steps: tuple[float, float], window: Window) -> Rgb:
    # The box filter of Pillow's `resize` rounds to whole pixels, depending on the window. Its `reduce` is exact,
    # and performs most of a large step, or all of an integer one.
    y_factor, x_factor = (int(step) if step == int(step) else max(int(step / 4), 1) for step in steps)
    rows, row_weights = _compute_taps(window.top, window.bottom, steps[0] / y_factor, level.shape[0] / y_factor)
    columns, column_weights = _compute_taps(window.left, window.right, steps[1] / x_factor, level.shape[1] / x_factor)
    top, left, bottom, right = _compute_bounds(rows, columns)
    pixels = np.asarray(level[top * y_factor : bottom * y_factor, left * x_factor : right * x_factor])
    if y_factor > 1 or x_factor > 1:
        pixels = np.array(Image.fromarray(pixels).reduce((x_factor, y_factor)))
    # With the channels flattened into the columns, every operation runs along whole rows.
    flat = _apply_taps(pixels.reshape(len(pixels), -1), rows - top, row_weights[..., None], axis=0)
    samples = ((columns - left)[..., None] * 3 + np.arange(3)).reshape(len(columns), -1)
    return _apply_taps(flat, samples, column_weights.repeat(3, axis=1), axis=1).reshape(*window.shape, 3)


def _compute_taps(start: int, stop: int, step: float, length: float) -> tuple[Array, Array]:
    """Return source indices and their weights, both (taps, stop - start), along an axis of `length` pixels."""
    # A box one source pixel wide is linear interpolation, so one formula both downsamples and upsamples.
    centres, half_width = (np.arange(start, stop) + 0.5) * step, max(step, 1) / 2
    low = np.clip(centres - half_width, 0, length - 1e-3)
    high = np.clip(centres + half_width, low + 1e-3, length)
    first_index = np.floor(low)
    edges = first_index + np.arange((np.ceil(high) - first_index).max() + 1)[:, None]
    cumulative_weights = np.rint((np.clip(edges, low, high) - low) / (high - low) * _WEIGHT_SUM)
    indices = np.minimum(edges[:-1], ceil(length) - 1).astype(np.intp)
    return indices, np.diff(cumulative_weights, axis=0).astype(np.uint16)


def _apply_taps(pixels: Array, indices: Array, weights: Array, axis: int) -> Array:
    if len(indices) == 1:
        is_identity = np.array_equal(indices[0], np.arange(pixels.shape[axis]))
        return pixels if is_identity else pixels.take(indices[0], axis)
    total: Array = pixels.take(indices[0], axis) * weights[0]
    for index, weight in zip(indices[1:], weights[1:], strict=True):
        total += pixels.take(index, axis) * weight
    total += _WEIGHT_SUM // 2
    total //= _WEIGHT_SUM
    return total.astype(np.uint8)
