"""Fat, found by its shape. Its lipid is washed out, so it is as clear as clefts, lumens and glass are.

Lipid presses its wall into a smooth, convex outline, and neighbouring fat cells share a thin membrane. So rays are
cast from the middle of each clear pocket, and it is classified by where they stop. Touching cells stay separate,
and a small tear in a membrane affects only a ray or two.
"""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw
from scipy.ndimage import distance_transform_edt, map_coordinates, maximum_filter, median_filter
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from napari_noisyseg.arrays import Array, Rgb
from napari_noisyseg.classes import FAT
from napari_noisyseg.instances.instances import Instance
from napari_noisyseg.tiling import Window

_MAX_RAY_LENGTH = 192
"""Pixels. It spans a cell of 120 µm at the default resolution."""
FAT_MARGIN = 2 * _MAX_RAY_LENGTH + 72
"""No pixel further than this affects whether a pixel is fat: the far wall of its cell, and the samples beyond that."""
_MIN_RADIUS = 2.5
"""Pixels. A smaller pocket has no measurable shape."""

_RAY_COUNT = 32
_RAY_ANGLE = 2 * np.pi / _RAY_COUNT
_QUANTUM = 2.0**-16
"""Coordinates are multiples of this, so that their sums are exact and do not depend on a tile's origin."""
_ANGLES = np.arange(_RAY_COUNT) * _RAY_ANGLE
_DIRECTIONS = (np.array([np.sin(_ANGLES), np.cos(_ANGLES)]) / _QUANTUM).round() * _QUANTUM

# Levels and contrasts are transmittances.
_MIN_POCKET_LEVEL, _MIN_CENTRE_LEVEL = 0.75, 0.85
"""A pocket's pixels must exceed the first, and its centre the second."""
_STOP_CONTRASTS = (0.25, 0.12, 0.06)
"""Decreases that stop a ray. A membrane can be faint and a droplet hazy, so each is tried in turn."""
_MIN_WALL_CONTRAST = 0.18

# Roughness is how far rays stop from the convex outline, as a fraction of its radius.
_MAX_ROUGHNESS, _MEMBRANE_ROUGHNESS = 0.04, 0.15
"""The roughness allowed to any wall; and what is added for one that is all membrane, which crumples on the slide."""
_MAX_RAY_ERROR = 0.3
"""The cap on one ray's contribution."""
_RELIABLE_SHAPE_RADIUS, _RELIABLE_MEMBRANE_RADIUS = 8, 16
"""Radii, in pixels, below which the tolerances shrink: small gaps in tissue are often round by chance."""
_MAX_ASPECT_RATIO, _MAX_OPEN_FRACTION, _MAX_CUT_FRACTION = 2.1, 0.05, 0.35
"""Length over width; the fraction of the outline with no wall; and the fraction on the image's edge."""
_MEMBRANE_ASPECT_RATIO, _MEMBRANE_OPEN_FRACTION = 1.5, 0.15
"""What is added to the first two for a wall that is all membrane: cells in a cluster press on each other."""
_MAX_ARC_ERROR, _MAX_ARC_RADIUS = 0.08, 3
"""Whatever its cut fraction, a pocket is fat if its wall fits a circle within this error and this radius, both in
units of its own radius. The glass in a corner has no such wall."""


class FatCell(NamedTuple):
    centre: Array
    """Row and column."""
    radii: Array
    """Along each ray."""

    @property
    def central_window(self) -> Window:
        row, column = map(int, self.centre)
        return Window(row, column, row + 1, column + 1).expand(int(self.radii.min() * 0.6))


def detect_fat_cells(rgb: Rgb, white_point: Array, window: Window, diameters: tuple[float, float]) -> list[FatCell]:
    """Return the cells in `rgb` that may touch `window`, and whose diameter in pixels is in `diameter_range`.

    The edge of `rgb` counts as a wall. Its origin must lie on an even row and column of the working grid.
    """
    # Most of a slide is bare glass. Reducing one axis at a time is many times faster.
    if (rgb.min(0).min(0) / white_point).min() > 1 - _MIN_WALL_CONTRAST / 2:
        return []
    image = reduce(np.minimum, (rgb[..., channel] / np.float32(white_point[channel]) for channel in range(3)))
    seeds, depth = _find_seeds(image)
    # A cell that the edge cuts is longer relative to its depth.
    at_edge = np.minimum(seeds, image.shape - seeds).min(1) < depth + 2
    limits = np.minimum(np.where(at_edge, 6, 3.5) * depth, _MAX_RAY_LENGTH)
    level = np.median(_sample_rays(image, seeds, 0.4 * depth[:, None, None])[:, ::4, 0], 1)
    distances = np.maximum(window[:2] - seeds, seeds - window[2:]).max(1)
    is_near = distances < np.minimum(2 * limits, _MAX_RAY_LENGTH)
    is_pending = (level > _MIN_CENTRE_LEVEL) & is_near & (2 * limits > diameters[0])
    cells: dict[int, FatCell] = {}
    for contrast in _STOP_CONTRASTS:
        indices = np.flatnonzero(is_pending)
        indices = indices[_is_plausibly_round(image, seeds[indices], limits[indices], level[indices] - contrast)]
        if indices.size:
            fat = _evaluate_seeds(image, seeds[indices], limits[indices], level[indices], contrast, diameters)
            cells |= {int(indices[index]): cell for index, cell in fat.items()}
            is_pending[list(cells)] = False
    return list(cells.values())


def create_fat_instances(cells: list[FatCell], context: Window, window: Window, grid: Window) -> Iterator[Instance]:
    """Yield the `cells` that touch `window`, clipped to `grid`. Their centres are relative to `context`."""
    if not cells:
        return
    # Several seeds can find one cell. They are merged where one's centre lies in another's inscribed circle.
    centres = np.array([cell.centre for cell in cells])
    neighbours = KDTree(centres).query_ball_point(centres, [cell.radii.min() for cell in cells])
    pairs = np.array([(index, other) for index, others in enumerate(neighbours) for other in others])
    group_count, groups = connected_components(coo_array((np.ones(len(pairs)), pairs.T)), directed=False)
    # A ray stops short of the wall's middle, so each is extended by half a pixel.
    vertices = np.array([np.floor(centre + (_DIRECTIONS * (radii + 0.5)).T + 0.5) for centre, radii in cells], int)
    for group in range(group_count):
        polygons = vertices[groups == group] + context[:2]
        box = Window(*polygons.min((0, 1)).tolist(), *(polygons.max((0, 1)) + 1).tolist())
        if box.clip_to(window).area:
            mask = np.zeros(box.shape, bool)
            for polygon in polygons:
                bounds = Window(*polygon.min(0).tolist(), *(polygon.max(0) + 1).tolist())
                canvas = Image.new("1", bounds.shape[::-1])
                ImageDraw.Draw(canvas).polygon((polygon - bounds[:2])[:, ::-1].ravel().tolist(), fill=1)
                mask[bounds.to_relative(box).slices] |= np.asarray(canvas)
            yield Instance(FAT, box.clip_to(grid), mask[box.clip_to(grid).to_relative(box).slices])


def _find_seeds(image: Array) -> tuple[Array, Array]:
    """Return the local maxima of the distance from the edge of clear space, and those distances."""
    cropped = image[: len(image) // 2 * 2, : image.shape[1] // 2 * 2]
    # A 2 × 2 minimum preserves the thin membrane between two cells.
    clear = reduce(np.minimum, (cropped[y::2, x::2] for y, x in np.ndindex(2, 2))) > _MIN_POCKET_LEVEL
    depth = 2 * distance_transform_edt(np.pad(clear, 1))[1:-1, 1:-1].astype(np.float32)
    is_seed = (depth == maximum_filter(depth, 5)) & (depth > _MIN_RADIUS) & (depth < _MAX_RAY_LENGTH - 8)
    return 2 * np.argwhere(is_seed) + 0.5, depth[is_seed]


def _sample_rays(image: Array, centres: Array, distances: Array) -> Array:
    """Return the (centre, ray, distance) values of `image`; 0 outside it."""
    points = centres.T[:, :, None, None] + _DIRECTIONS[:, None, :, None] * distances
    return np.asarray(map_coordinates(image, points, order=1))


def _cast_rays(image: Array, centres: Array, limits: Array, thresholds: Array, ray_step: int = 1) -> Array:
    """Return the (centre, ray) subpixel distances over which `image` stays above `thresholds`, up to `limits`."""
    directions = _DIRECTIONS[:, ::ray_step]
    lengths = np.repeat(limits[:, None], directions.shape[1], 1)
    centre, ray = np.indices(lengths.shape).reshape(2, -1)
    start, stride = 0, 4
    while centre.size:
        steps = np.arange(start, start + stride + 1)
        points = centres[centre].T[..., None] + directions[:, ray, None] * steps
        above = map_coordinates(image, points, order=1) - thresholds[centre, None]
        above[:, 0] = above[:, 0].clip(1e-3)
        has_ended = (above < 0).any(1)
        step = (above[has_ended] < 0).argmax(1)
        before, after = above[has_ended, step - 1], above[has_ended, step]
        lengths[centre[has_ended], ray[has_ended]] = start + step + after / (before - after)
        start, stride = start + stride, min(stride + 2, 16)
        is_active = ~has_ended & (limits[centre] > start)
        centre, ray = centre[is_active], ray[is_active]
    return np.asarray(lengths.clip(0.5, limits[:, None]))


def _is_plausibly_round(image: Array, seeds: Array, limits: Array, thresholds: Array) -> Array:
    """Reject the seeds in clefts, which are the majority, with only eight rays."""
    lengths = _cast_rays(image, seeds, limits, thresholds, _RAY_COUNT // 8)
    is_closed = lengths < limits[:, None]
    widths = np.sort(lengths[:, :4] + lengths[:, 4:], 1)
    return np.asarray((is_closed.sum(1) >= 7) & (widths[:, 2] < 3 * widths[:, 0]))


def _remove_outliers(lengths: Array) -> Array:
    """Filter out single rays that stopped at dust or passed through a tear."""
    return np.asarray(median_filter(lengths, (1, 5), mode="wrap"))


def _make_convex(lengths: Array) -> Array:
    """Extend each ray to the line between its neighbours' ends, until no concavity remains."""
    inverse = 1 / lengths
    for _ in range(_RAY_COUNT):
        inverse = np.minimum(inverse, (np.roll(inverse, 1, 1) + np.roll(inverse, -1, 1)) / (2 * np.cos(_RAY_ANGLE)))
    return np.asarray(1 / inverse)


def _evaluate_seeds(
    image: Array, seeds: Array, limits: Array, level: Array, contrast: float, diameters: tuple[float, float]
) -> dict[int, FatCell]:
    """Return each pocket that is fat, keyed by the index of its seed."""
    thresholds = level - contrast
    initial = np.minimum(_remove_outliers(_cast_rays(image, seeds, limits, thresholds)), 0.7 * limits[:, None])
    shift = 2 / 3 * (initial[:, None] ** 3 * _DIRECTIONS).sum(2) / (initial**2).sum(1)[:, None]
    centres = seeds + (shift / _QUANTUM).round() * _QUANTUM
    limits = np.minimum(limits, _MAX_RAY_LENGTH - np.hypot(*shift.T) - 2)
    lengths = _cast_rays(image, centres, limits, thresholds)
    filtered = _remove_outliers(lengths)
    outline, radius = _make_convex(filtered), np.sqrt((filtered**2).mean(1))

    corners, ends = (radii[:, None] * _DIRECTIONS for radii in (outline, lengths))
    weights = np.linalg.norm(np.roll(corners, 1, 2) - np.roll(corners, -1, 2), axis=1)
    weights /= weights.sum(1, keepdims=True)
    is_open = lengths >= limits[:, None]
    points = centres[..., None] + ends
    is_cut = ((points < 1) | (points > np.array(image.shape)[:, None] - 2)).any(1)
    visible, cut_fraction = weights * ~is_cut + 1e-9, (weights * is_cut).sum(1)

    errors = np.where(is_open, _MAX_RAY_ERROR, np.minimum(abs(lengths / outline - 1), _MAX_RAY_ERROR))
    roughness = np.average(errors, 1, visible)
    beyond = _sample_rays(image, centres, lengths[..., None] + 2 + radius[:, None, None] * [0.1, 0.2, 0.3]).max(2)
    membrane = (visible * ~is_open * (beyond > thresholds[:, None])).sum(1)
    widths = np.ptp(np.einsum("ncr,cd->rnd", corners, _DIRECTIONS[:, : _RAY_COUNT // 2 : 2]), axis=0)
    reliability = np.minimum(radius / _RELIABLE_SHAPE_RADIUS, 1)
    membrane = membrane * np.minimum(radius / _RELIABLE_MEMBRANE_RADIUS, 1) ** 2
    max_roughness = (_MAX_ROUGHNESS * reliability + _MEMBRANE_ROUGHNESS * membrane) * (1 - cut_fraction)
    max_aspect_ratio = 1 + (_MAX_ASPECT_RATIO - 1) * reliability + _MEMBRANE_ASPECT_RATIO * membrane
    aspect_ratio = widths.max(1) / widths.min(1)
    is_convex = (roughness < max_roughness) & (aspect_ratio < max_aspect_ratio) & (cut_fraction < _MAX_CUT_FRACTION)
    is_arc = _is_arc(ends / radius[:, None, None], visible * ~is_open + 1e-9) & (roughness < 1.25 * _MAX_ROUGHNESS)

    wall = np.median(_sample_rays(image, centres, filtered[..., None] + [1, 2, 3]).min(2), 1)
    is_closed = (weights * is_open).sum(1) < _MAX_OPEN_FRACTION + _MEMBRANE_OPEN_FRACTION * membrane
    has_wall = (level - wall > _MIN_WALL_CONTRAST) & is_closed
    has_valid_size = (radius > max(diameters[0] / 2, _MIN_RADIUS)) & (radius < diameters[1] / 2)
    fat = np.flatnonzero((is_convex | is_arc) & has_wall & has_valid_size).tolist()
    return {index: FatCell(centres[index], outline[index].clip(None, limits[index])) for index in fat}


def _is_arc(ends: Array, weights: Array) -> Array:
    """Return whether the (pocket, 2, ray) `ends`, in units of each pocket's radius, fit a circle by least squares."""
    terms = np.concatenate([ends, np.ones_like(ends[:, :1])], 1)
    weighted_terms = terms * weights[:, None]
    fit = np.linalg.solve(weighted_terms @ terms.swapaxes(1, 2), weighted_terms @ (ends**2).sum(1)[..., None])
    distances = np.linalg.norm(ends - fit[:, :2] / 2, axis=1)
    radius = np.average(distances, 1, weights)
    error = np.average(abs(distances - radius[:, None]), 1, weights)
    return np.asarray((error < _MAX_ARC_ERROR) & (radius < _MAX_ARC_RADIUS))
