"""The shape of the clear space around a pixel, which separates fat, clefts and glass where colour cannot."""

__lazy_modules__ = ["scipy.ndimage"]

import numpy as np
from scipy.ndimage import distance_transform_edt, find_objects, label, maximum_filter

from napari_noisyseg.arrays import Array, Rgb

_BLOCK_SIZE = 4
_RADII = (1, 2, 3, 4, 6, 8, 11, 15, 20, 27, 36)
CLEAR_SPACE_MARGIN = 2 * _BLOCK_SIZE * _RADII[-1]


def append_clear_space_channels(rgb: Rgb, white_point: Array) -> Array:
    """Return `rgb` with two more uint8 channels: the roundness and the width of the clear space, both 0 on tissue.

    The height and width of `rgb` are multiples of 4. `white_point` is the (3,) colour of its glass.
    """
    # A 2 × 2 sum reduces noise, then a 2 × 2 minimum preserves the thin membrane between two cells.
    green_sums = np.asarray(np.sum([rgb[y::2, x::2, 1] for y, x in np.ndindex(2, 2)], 0, np.uint16))
    is_clear = np.minimum.reduce([green_sums[y::2, x::2] for y, x in np.ndindex(2, 2)]) > 4 * 0.88 * white_point[1]
    depth = distance_transform_edt(is_clear) if not is_clear.all() else np.full(is_clear.shape, np.inf)
    width = np.zeros(is_clear.shape, np.uint8)
    for radius in _RADII:
        width += maximum_filter(depth >= radius, 2 * radius - 1)
    roundness = maximum_filter(_compute_roundness(depth), 5) * is_clear
    planes = [roundness, width * is_clear * np.uint8(255 // len(_RADII))]
    planes = [maximum_filter(plane, 3).repeat(_BLOCK_SIZE, 0).repeat(_BLOCK_SIZE, 1) for plane in planes]
    return np.dstack([rgb, *planes])


def _compute_roundness(depth: Array) -> Array:
    """Return each pocket's roundness from the distance map `depth`: 255 if its largest disc covers half of it."""
    # A gap in a membrane is too narrow to join two pockets.
    pockets, pocket_count = label(depth > 1.5)
    roundness = np.zeros(pocket_count + 1, np.uint8)
    for pocket_id, slices in enumerate(find_objects(pockets), 1):
        # A pocket longer than the margin counts as open, so that the result does not depend on the tile.
        if max(side.stop - side.start for side in slices) < CLEAR_SPACE_MARGIN // _BLOCK_SIZE - 8:
            depths = depth[slices][pockets[slices] == pocket_id]
            radius = depths.max() - 1
            roundness[pocket_id] = 255 * min(np.pi * radius**2 / len(depths) * 2, 1) * min(radius / 2, 1) ** 2
    return np.asarray(roundness[pockets])
