"""Curves as (vertex_count, 2) arrays of (x, y), in the unit of their arguments."""

__lazy_modules__ = ["scipy.interpolate"]

from math import comb

import numpy as np
from scipy.interpolate import CubicSpline

from napari_noisyseg.arrays import Array
from napari_noisyseg.shapes.limits import check_vertex_count

_ARC_SEGMENT_COUNT = 64  # For a quarter of an ellipse. The area is then within 0.01%.
BEZIER_SEGMENT_COUNT = 32
_MIN_SPLINE_VERTEX_COUNT, _MAX_SPLINE_VERTICES_PER_KNOT = 100, 128
_MIN_KNOT_INTERVAL = 0.001


def sample_ellipse(centre: Array, first_axis: Array, second_axis: Array) -> Array:
    """Return the ellipse around the point `centre` whose semi-axes are the vectors `first_axis` and `second_axis`."""
    angles = np.linspace(0, 2 * np.pi, 4 * _ARC_SEGMENT_COUNT, endpoint=False)
    return np.asarray(centre + np.outer(np.cos(angles), first_axis) + np.outer(np.sin(angles), second_axis))


def sample_inscribed_ellipse(low: Array, high: Array) -> Array:
    """Return the ellipse in the axis-aligned box with the corners `low` and `high`."""
    return sample_ellipse((low + high) / 2, *np.diag((high - low) / 2))


def sample_rounded_rectangle(low: Array, high: Array, corner_diameter: float) -> Array:
    """Return the box from corner `low` to `high`. Each side's length caps `corner_diameter` along that side."""
    corners = np.array([high, [low[0], high[1]], low, [high[0], low[1]]])
    if corner_diameter <= 0:
        return corners
    radii = np.minimum(corner_diameter, high - low) / 2
    centres = corners - radii * np.array([[1, 1], [-1, 1], [-1, -1], [1, -1]])
    angles = (np.arange(4)[:, None] + np.linspace(0, 1, _ARC_SEGMENT_COUNT + 1)) * np.pi / 2
    arcs: Array = centres[:, None] + radii * np.stack([np.cos(angles), np.sin(angles)], axis=-1)
    return arcs.reshape(-1, 2)


def sample_bezier(control_points: Array) -> Array:
    """Return the Bézier curve of the (degree + 1, 2) `control_points`, without its first point."""
    degree, positions = len(control_points) - 1, np.linspace(0, 1, BEZIER_SEGMENT_COUNT + 1)[1:]
    weights = [comb(degree, k) * positions**k * (1 - positions) ** (degree - k) for k in range(degree + 1)]
    return np.asarray(np.transpose(weights) @ control_points)


def sample_closed_spline(knots: Array) -> Array:
    """Return ImageJ's spline through the points `knots`: periodic, cubic, with intervals of sqrt(chord length)."""
    ring = np.vstack([knots, knots[:1]])
    chord_lengths = np.hypot(*np.diff(ring, axis=0).T)
    positions = np.r_[0, np.cumsum(np.maximum(np.sqrt(chord_lengths), _MIN_KNOT_INTERVAL))]
    # ImageJ evaluates it every 2 pixels.
    vertex_count = int(min(chord_lengths.sum() / 2, _MAX_SPLINE_VERTICES_PER_KNOT * len(knots)))
    check_vertex_count(vertex_count)
    samples = np.linspace(0, positions[-1], max(vertex_count, _MIN_SPLINE_VERTEX_COUNT))[:-1]
    return np.asarray(CubicSpline(positions, ring, bc_type="periodic")(samples))
