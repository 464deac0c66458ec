"""Blots of green, blue or black ink, which would be counted as collagen.

Ink lies on the coverslip, so it only adds density, to tissue and clefts alike, within a rounded outline.
"""

__lazy_modules__ = ["scipy.spatial"]

from itertools import chain

import numpy as np
from scipy.spatial import ConvexHull

from napari_noisyseg.arrays import Array
from napari_noisyseg.morphology import (
    apply_opening,
    compute_ring_mask,
    dilate_image,
    erode_image,
    iter_connected_components,
)
from napari_noisyseg.structures.rules.pen import has_hue

_MIN_DIAMETER = 24
_MIN_RED_DENSITY, _MIN_ADDED_DENSITY = 0.6, 0.08
"""What ink adds: in red, which these inks absorb most, and in every channel."""
_MIN_SOLIDITY, _MAX_EXTENT = 0.95, 0.92
"""The area over that of the convex hull, and over that of the bounding box: a blot is convex and has no corners."""
_EDGE_WIDTH = 4


def detect_blots(densities: Array) -> Array:
    """Return the (height, width) boolean mask of the blots in (3, height, width) optical `densities`."""
    red = densities[0]
    blots = np.zeros(red.shape, bool)
    # The higher threshold separates a blot from collagen that it touches.
    candidates = (
        apply_opening(red > np.median(red[::4, ::4]) + factor * _MIN_RED_DENSITY, _EDGE_WIDTH) for factor in (1, 2)
    )
    for box, mask in chain(*(iter_connected_components(mask, _MIN_DIAMETER, 3 * _EDGE_WIDTH) for mask in candidates)):
        interior = erode_image(mask, _EDGE_WIDTH)
        edge = mask & ~erode_image(np.pad(mask, 1), 1)[1:-1, 1:-1]
        if interior.sum() < _MIN_DIAMETER**2 / 4 or mask.sum() < _MIN_SOLIDITY * ConvexHull(np.argwhere(edge)).volume:
            continue
        if mask.sum() > _MAX_EXTENT * mask.any(0).sum() * mask.any(1).sum():
            continue
        crop, ring = densities[:, *box.slices], compute_ring_mask(mask, _EDGE_WIDTH, 3 * _EDGE_WIDTH)
        if ring.sum() < edge.sum():
            continue
        inside, outside = (np.quantile(crop[:, region], (0.1, 0.5), axis=1) for region in (interior, ring))
        # Collagen replaces the cells' dye, so some channel gains nothing; and its hue occurs elsewhere too.
        added = inside - outside
        is_absorbing = added.min() > _MIN_ADDED_DENSITY and added[:, 0].min() > _MIN_RED_DENSITY
        covered = np.zeros_like(blots)
        covered[box.slices] = dilate_image(mask, _EDGE_WIDTH)
        tissue = densities[:, ::2, ::2][:, (~covered & (densities.max(0) > _MIN_RED_DENSITY / 2))[::2, ::2]]
        if is_absorbing and not (has_hue(tissue, inside[1]) or has_hue(tissue, added[1])):
            blots |= covered
    return blots
