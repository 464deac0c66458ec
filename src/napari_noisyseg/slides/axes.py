"""Validation and reordering of the row, column and colour axes of a stored image."""

from collections.abc import Sequence

import numpy as np

from napari_noisyseg.arrays import Array, Sliceable
from napari_noisyseg.slides.level import Raster
from napari_noisyseg.tiling import Window

CHANNEL_COUNT_MESSAGE = "it has {} channels, as in fluorescence, but a brightfield image has 3"
_STACK_DESCRIPTIONS = {"Z": "a Z-stack of {} planes", "T": "a time series of {} frames"}


def check_axes(axes: str, shape: Sequence[int], *, allow_alpha: bool = False) -> None:
    """Raise ValueError unless `shape` is one grey or colour plane. In `axes`, C is channels and S is samples.

    `allow_alpha` accepts four channels, which the caller must then pass to `order_channels`.
    """
    sizes = [(axis, size) for axis, size in zip(axes, shape, strict=True) if size != 1]
    for axis, size in sizes:
        if size == 0:
            raise ValueError("it has no pixels")
        if axis not in "YXCS":
            stack = _STACK_DESCRIPTIONS.get(axis, "a stack of {} images").format(size)
            raise ValueError(f"it is {stack}. Export the one to measure as an RGB image")
        if (axis == "C" and size not in (3, 3 + allow_alpha)) or (axis == "S" and size > 4):
            raise ValueError(CHANNEL_COUNT_MESSAGE.format(size))
    if sum(axis in "CS" for axis, _ in sizes) > 1:
        raise ValueError("it has several channels that are each in colour. Export one as an RGB image")


def count_channels(axes: str, shape: Sequence[int]) -> int:
    """Return the number of separately stored channels in `shape`: the size of axis C of `axes`, or 1."""
    return shape[axes.index("C")] if "C" in axes else 1


def create_array_raster(array: Sliceable, axes: str) -> Raster:
    """Wrap `array`, whose axis order is `axes`, in a raster that returns (height, width, samples) windows."""
    check_axes(axes, array.shape, allow_alpha=True)
    y_axis, x_axis = axes.index("Y"), axes.index("X")

    def read_window(window: Window) -> Array:
        key = [slice(None)] * len(axes)
        key[y_axis], key[x_axis] = window.slices
        return np.moveaxis(np.asarray(array[tuple(key)]), (y_axis, x_axis), (0, 1)).reshape(*window.shape, -1)

    return Raster((array.shape[y_axis], array.shape[x_axis]), read_window)
