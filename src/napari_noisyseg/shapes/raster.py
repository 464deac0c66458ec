"""Rasterisation of polygons."""

__lazy_modules__ = ["shapely"]

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely import MultiPolygon, Polygon

from napari_noisyseg.tiling import Window


def rasterise_geometry(geometry: Polygon | MultiPolygon, window: Window, scale: float = 1.0) -> NDArray[np.bool_]:
    """Return a boolean mask of the pixels of `window` whose centre is inside the valid `geometry`.

    `window` is on a grid whose pixel is `scale` full-resolution pixels wide. A centre on a top or left edge is
    inside and one on a bottom or right edge is not, so abutting shapes neither overlap nor leave gaps.
    """
    left, top, right, bottom = (edge / scale for edge in geometry.bounds)
    # An empty geometry's bounds are NaN, which fails every comparison.
    if not (left < window.right and right > window.left and top < window.bottom and bottom > window.top):
        return np.zeros(window.shape, bool)

    points, ring_ids = shapely.get_coordinates(shapely.get_rings(shapely.get_parts(geometry)), return_index=True)
    x, y = (points / scale - 0.5).T
    next_row = np.ceil(y).clip(window.top, window.bottom).astype(np.int64)
    edges = np.flatnonzero((ring_ids[:-1] == ring_ids[1:]) & (next_row[:-1] != next_row[1:]))
    # Every edge is traversed downwards, so that two shapes with a common edge round it identically.
    is_upward = y[edges] > y[edges + 1]
    upper, lower = edges + is_upward, edges + ~is_upward

    counts = next_row[lower] - next_row[upper]
    rows = np.arange(counts.sum()) + np.repeat(next_row[upper] - (counts.cumsum() - counts), counts)
    upper, lower = np.repeat(upper, counts), np.repeat(lower, counts)
    crossings = x[upper] + (rows - y[upper]) * (x[lower] - x[upper]) / (y[lower] - y[upper])
    columns = np.ceil(crossings).clip(window.left, window.right).astype(np.int64)

    # Each row is crossed an even number of times, so the flattened window alternates outside and inside.
    transitions = np.sort((rows - window.top) * window.shape[1] + columns - window.left)
    run_lengths = np.diff(transitions, prepend=0, append=window.area)
    return np.repeat(np.arange(len(run_lengths)) % 2 == 1, run_lengths).reshape(window.shape)
