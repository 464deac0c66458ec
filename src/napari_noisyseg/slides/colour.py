"""Conversion of samples of any bit depth, with or without alpha, to 8-bit RGB."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from napari_noisyseg.arrays import Array, Rgb
from napari_noisyseg.slides.level import Raster
from napari_noisyseg.tiling import Window

_PROBE_SIDE = 256
_PROBES_PER_SIDE = 8


def get_white_value(dtype: np.dtype[Any]) -> float:
    """Return the value of `dtype` that converts to white at every bit depth. Bit depth estimation ignores it."""
    return np.iinfo(dtype).max if dtype.kind in "iu" else np.finfo(dtype).max if dtype.kind == "f" else True


def convert_rasters_to_rgb(rasters: Sequence[Raster], *, premultiplied: bool = False) -> list[Raster]:
    """Convert a slide's `rasters`, finest first, from 1 to 4 samples to uint8 RGB, with one bit depth for all."""
    get_gain = cache(partial(_estimate_gain, rasters[-1]))

    def read_rgb(raster: Raster, window: Window) -> Rgb:
        return _remove_alpha(_convert_to_uint8(raster.read(window), get_gain), premultiplied)

    return [Raster(raster.shape, partial(read_rgb, raster)) for raster in rasters]


def list_probe_windows(shape: tuple[int, int]) -> list[Window]:
    """Return windows that cover (height, width) `shape`, or a grid sample of it if it is over 4 megapixels."""
    height, width = shape
    bounds = Window.from_shape(shape)
    if bounds.area <= (_PROBE_SIDE * _PROBES_PER_SIDE) ** 2:
        return [bounds]
    return [
        Window(top, left, top + _PROBE_SIDE, left + _PROBE_SIDE).clip_to(bounds)
        for top in range(0, height, max(height // _PROBES_PER_SIDE, _PROBE_SIDE))
        for left in range(0, width, max(width // _PROBES_PER_SIDE, _PROBE_SIDE))
    ]


def _estimate_gain(raster: Raster) -> float:
    """Return the factor to 8 bits, from the brightest pixels: cameras store 10 to 14 bits in 16 without metadata."""
    maxima = []
    for probe in list_probe_windows(raster.shape):
        samples = raster.read(probe)
        colours = samples[..., : 3 if samples.shape[2] > 2 else 1]
        maxima.append(np.max(colours, axis=2, initial=0, where=colours < get_white_value(samples.dtype)).ravel())
    # The quantile ignores hot pixels.
    values = np.concatenate(maxima)
    peak = float(np.quantile(values[values > 0], 0.9999, method="lower")) if values.any() else 0
    # Filters overshoot, so floats may exceed their nominal white by half.
    if samples.dtype.kind == "f" and peak < 384:
        return 255.0 if peak < 1.5 else 1.0
    # A peak of 0 means that the probes contain only glass, saturated at 16 bits.
    return 2.0 ** (8 - next((bits for bits in (8, 10, 12, 14) if 0 < peak < 2**bits), 16))


def _convert_to_uint8(samples: Array, get_gain: Callable[[], float]) -> Array:
    if samples.dtype == np.uint8:
        return samples
    if samples.dtype == bool:
        return samples.astype(np.uint8) * np.uint8(255)
    gain = get_gain()
    scaled = np.clip(samples.astype(np.float32), 0, 255 / gain) * np.float32(gain)
    if gain >= 1:
        np.rint(scaled, out=scaled)
    return np.asarray(np.nan_to_num(scaled, copy=False, nan=255), np.uint8)


def _remove_alpha(samples: Array, premultiplied: bool) -> Rgb:
    if samples.shape[2] in (2, 4):
        samples, alpha = samples[..., :-1], samples[..., -1:].astype(np.uint16)
        if alpha.min() < 255:
            foreground = samples if premultiplied else (samples * alpha + 127) // 255
            samples = np.minimum(foreground + (255 - alpha), 255)
        samples = np.ascontiguousarray(samples, np.uint8)
    return samples if samples.shape[2] == 3 else np.repeat(samples, 3, axis=2)
