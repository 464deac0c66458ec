"""Air bubbles and the coverslip's edge. Each refracts light away, so it darkens every channel along an exact curve."""

import numpy as np

from napari_noisyseg.arrays import Array
from napari_noisyseg.morphology import apply_opening, iter_connected_components

_MIN_CONTRASTS = (0.4, 0.8)
"""Density above the background, in the clearest channel, which dyes hardly affect.

The second separates a rim from the nuclei that it touches.
"""
_MIN_DRIED_CONTRAST = 0.15
_HALF_WIDTH = 5
_MIN_RADIUS = 12
"""Smaller rings could be nuclei or capillaries."""
_MIN_DARK_FRACTION = 0.85
"""Of the part of a curve that lies in the image."""


def detect_bubbles_and_edges(densities: Array) -> Array:
    """Return the mask of edges, bubble rims and dried tissue in the (3, height, width) `densities`."""
    minimum = (densities.min(0).clip(0) * 64).astype(np.uint8)
    background = apply_opening(minimum, _HALF_WIDTH)
    artefacts = np.zeros(minimum.shape, bool)
    for contrast in _MIN_CONTRASTS:
        dark = (minimum - background > np.maximum(background // 2, int(64 * contrast))) & ~artefacts
        for box, component in iter_connected_components(dark, 2 * _MIN_RADIUS):
            # Dark tissue is a mesh, with far more pixels than a curve of its size.
            if np.count_nonzero(component) < 2 * _HALF_WIDTH * np.pi * max(box.shape):
                points, isolated = np.argwhere(component) + box[:2], np.zeros_like(dark)
                isolated[box.slices] = component
                samples = points[:: len(points) // 400 + 1]
                for mask in (_fit_edge(samples, isolated), _fit_bubble(samples, isolated, background)):
                    artefacts |= False if mask is None else mask
    return artefacts


def _fit_bubble(points: Array, dark: Array, density: Array) -> Array | None:
    # A rim is closed, or runs out of the image.
    spans = np.ptp(points, axis=0)
    if spans.min() < 0.8 * spans.max() and points.min() > 1 and (points.max(0) < np.subtract(dark.shape, 2)).all():
        return None
    terms, squares = np.column_stack([2 * points, np.ones(len(points))]), (points**2).sum(1)
    inliers = np.ones(len(points), bool)
    # Nuclei that touch the rim are trimmed away.
    for _ in range(3):
        centre = np.linalg.lstsq(terms[inliers], squares[inliers])[0][:2]
        distances = np.hypot(*(points - centre).T)
        residuals = abs(distances - (radius := distances[inliers].mean()))
        inliers = residuals <= (tolerance := 2 * residuals[inliers].mean() + 0.5)
    if not _MIN_RADIUS <= radius <= max(dark.shape) or tolerance > 1 + 0.08 * radius or inliers.mean() < 0.8:
        return None
    angles = np.linspace(0, 2 * np.pi, 180)
    curve_values = _sample_curve(centre + radius * np.column_stack([np.sin(angles), np.cos(angles)]), dark)
    is_too_short = len(curve_values) < len(angles) / 5 or len(curve_values) * radius < len(angles) * _MIN_RADIUS
    if is_too_short or curve_values.mean() < _MIN_DARK_FRACTION:
        return None
    rows, columns = np.ogrid[: dark.shape[0], : dark.shape[1]]
    distance, half_width = np.hypot(rows - centre[0], columns - centre[1]) - radius, tolerance + 2
    inner, outer = (density[abs(distance + side * (half_width + 3)) < 3] for side in (1, -1))
    # Tissue that has dried under a bubble is darker. Where it is not, it can be measured.
    is_dried = inner.size and outer.size and inner.mean() > outer.mean() + 64 * _MIN_DRIED_CONTRAST
    return np.asarray(distance < half_width if is_dried else abs(distance) < half_width)


def _fit_edge(points: Array, dark: Array) -> Array | None:
    """Return the mask of a straight line through `points` if it is `dark` across the whole image, else None."""
    if np.ptp(points, axis=0).max() < min(dark.shape) / 3:
        return None
    inliers = np.ones(len(points), bool)
    for _ in range(3):
        centre = points[inliers].mean(0)
        across, along = np.linalg.eigh(np.cov(points[inliers].T))[1].T
        residuals = abs((points - centre) @ across)
        inliers = residuals <= (tolerance := 2 * residuals[inliers].mean() + 0.5)
    if tolerance > _HALF_WIDTH or inliers.mean() < 0.8:
        return None
    curve_values = _sample_curve(centre + np.arange(-sum(dark.shape), sum(dark.shape))[:, None] * along, dark)
    if curve_values.mean() < _MIN_DARK_FRACTION:
        return None
    rows, columns = np.ogrid[: dark.shape[0], : dark.shape[1]]
    return np.asarray(abs((rows - centre[0]) * across[0] + (columns - centre[1]) * across[1]) < tolerance + 2)


def _sample_curve(curve: Array, mask: Array) -> Array:
    """Return the values of `mask` at those (n, 2) points of `curve` that lie in it."""
    points = np.rint(curve).astype(int)
    return np.asarray(mask[*points[((points >= 0) & (points < mask.shape)).all(1)].T])
