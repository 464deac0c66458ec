"""Vessels, each with its cuff of collagen, from a mask.

Rays go out from a lumen, cross the wall, and end where the collagen does. A lumen is a vessel's if most rays meet a
cuff, and the cuff stands out from the tissue beyond it. Lengths are in µm; a pixel of unknown size counts as 1 µm.
"""

__lazy_modules__ = ["scipy", "shapely"]

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import shapely
from scipy import ndimage

from napari_noisyseg.arrays import Array, Labels
from napari_noisyseg.classes import FIBROSIS, OTHER, PARENCHYMA
from napari_noisyseg.digests import compute_digest
from napari_noisyseg.instances.instances import Instance, Instances
from napari_noisyseg.instances.stitching import stitch_instances
from napari_noisyseg.masks.pyramid import MASK_TILE_SIZE, PYRAMID_FACTOR
from napari_noisyseg.masks.store import MaskStore
from napari_noisyseg.parallel import map_threaded
from napari_noisyseg.progress import Job, Progress
from napari_noisyseg.shapes.shape import Shape
from napari_noisyseg.tiling import Window

VESSELS_REGION = "vessels"
_RAY_COUNT = 72
_MAX_PIXEL_SIZE = 2.5
_MIN_LUMEN_AREA, _MAX_LUMEN_WIDTH = 50, 600
"""In µm², and in µm."""
_MAX_WALL_WIDTH, _MAX_CUFF_DISTANCE = 50, 120
"""Both from the lumen's edge."""
_MIN_CUFF_WIDTH, _MIN_MEAN_CUFF_WIDTH = 1.2, 2.5
"""Of collagen: on one ray, and on average."""
_MUSCLE_COST, _GAP_COST = 0.8, 0.1
"""The penalties for muscle and for clear space in a cuff, where collagen scores 1."""
_MIN_CUFF_FRACTION, _MAX_OUTER_RATIO = 0.55, 0.4
"""The fraction of rays that must cross a cuff; and the collagen fraction outside it, divided by that inside."""
_MIN_WALL_WIDTH, _MIN_WALL_FRACTION = 4, 0.45
"""In µm, and as the fraction of rays that must cross such a wall before any collagen."""
_MIN_SECOND_CUFF_FRACTION = 0.75
"""The fraction of rays that a second lumen needs, to add to a vessel's outline."""


class _Candidate(NamedTuple):
    lumen: Instance
    """On the level that was searched."""
    outline: "shapely.Polygon"
    """In finest pixels."""
    cuff_fraction: float
    wall_fraction: float
    is_vessel: bool


def find_vessels(mask: MaskStore) -> Job[list[Shape]]:
    """Return the region of every vessel in `mask` that has an open lumen and a cuff around most of it."""
    finder, tile_instances = _VesselFinder(mask), {}
    tiles = list(finder.grid.iter_tiles(2 * MASK_TILE_SIZE))
    for tile, candidates in zip(tiles, map_threaded(finder.find_candidates, tiles), strict=True):
        tile_instances[tile] = finder.select_vessels(candidates)
        yield Progress("Finding vessels", len(tile_instances), len(tiles))
    return _merge_outlines([vessel.outline for vessel in stitch_instances(tile_instances).objects], mask)


def find_vessel_at(mask: MaskStore, row: float, column: float) -> Shape:
    """Return the vessel in `mask` around the finest pixel at `row`, `column`, which is its lumen if none is open."""
    finder, point = _VesselFinder(mask), shapely.Point(column, row)
    pixel = Window(int(row), int(column), int(row) + 1, int(column) + 1).rescale(1 / finder.scale)
    candidates = finder.find_candidates(pixel.expand(finder.max_lumen_radius).clip_to(finder.grid))
    for region in _merge_outlines([vessel.outline for vessel in finder.select_vessels(candidates).objects], mask):
        if region.geometry.contains(point):
            return region
    window = pixel.expand(finder.ray_length).clip_to(finder.grid)
    lumen = Instance(VESSELS_REGION, pixel, np.ones(pixel.shape, bool))
    enclosing = [candidate for candidate in candidates if candidate.outline.contains(point)]
    clicked = finder.cast_rays(finder.read_labels(window), window, lumen)
    best = max([clicked, *enclosing], key=lambda candidate: candidate.cuff_fraction)
    return _merge_outlines([best.outline | point.buffer(3 * finder.scale)], mask)[0]


def _merge_outlines(outlines: "list[shapely.Polygon | None]", mask: MaskStore) -> list[Shape]:
    """Join nearby `outlines` into regions, since a vessel that is cut along its length shows several lumens."""
    radius = _MAX_WALL_WIDTH / 2 / (mask.microns_per_pixel or 1)
    joined = shapely.union_all(outlines).buffer(radius, 4).buffer(-radius, 4)
    parts = shapely.get_parts(joined.simplify(radius / 20) & shapely.box(0, 0, *mask.shape[::-1]))
    return [Shape(shapely.Polygon(part.exterior), name=VESSELS_REGION) for part in parts if part.area]


class _VesselFinder:
    """Searches the coarsest level of `mask` that still resolves a thin cuff."""

    def __init__(self, mask: MaskStore) -> None:
        finest = mask.microns_per_pixel or 1
        levels = [index for index in range(len(mask.levels)) if finest * PYRAMID_FACTOR**index <= _MAX_PIXEL_SIZE]
        level = max(levels, default=0)
        self._labels, self.scale = mask.levels[level], PYRAMID_FACTOR**level
        self.grid, self.microns = Window.from_shape(self._labels.shape), finest * self.scale
        self.ray_length = int((_MAX_CUFF_DISTANCE + 30) / self.microns) + 2
        self.max_lumen_radius = int(_MAX_LUMEN_WIDTH / 2 / self.microns)

    def read_labels(self, window: Window) -> Labels:
        """Return `window` with the added classes as `other`, since blood lies in lumens and fat in cuffs."""
        return np.asarray(np.minimum(np.asarray(self._labels[window.slices]), OTHER))

    def find_candidates(self, tile: Window) -> list[_Candidate]:
        """Evaluate each lumen whose centroid is in `tile`."""
        window = tile.expand(self.ray_length + self.max_lumen_radius).clip_to(self.grid)
        labels, candidates = self.read_labels(window), []
        if not (labels == FIBROSIS).any():
            return []
        # The opening removes clefts, which connect lumens and are thinner.
        lumen_ids, _ = ndimage.label(ndimage.grey_opening(labels == OTHER, max(round(3 / self.microns), 1)))
        areas, lumen_slices = np.bincount(lumen_ids.ravel())[1:], ndimage.find_objects(lumen_ids)
        for index in np.flatnonzero(areas >= max(_MIN_LUMEN_AREA / self.microns**2, 4)):
            rows, columns = lumen_slices[index]
            top, left = window.top + rows.start, window.left + columns.start
            box = Window(top, left, window.top + rows.stop, window.left + columns.stop)
            is_whole = box.expand(1).clip_to(window) == box.expand(1).clip_to(self.grid)
            if is_whole and max(box.shape) <= _MAX_LUMEN_WIDTH / self.microns:
                lumen = Instance(VESSELS_REGION, box, lumen_ids[rows, columns] == index + 1)
                if lumen.is_owned_by(tile):
                    candidates.append(self.cast_rays(labels, window, lumen))
        return candidates

    def select_vessels(self, candidates: list[_Candidate]) -> Instances:
        """Return the vessels among `candidates`. Gaps in a cuff resemble lumens, but are smaller and less cuffed."""
        selected: list[_Candidate] = []
        for candidate in sorted(candidates, key=lambda item: -(item.cuff_fraction**4) * item.lumen.mask.sum() ** 0.5):
            if not candidate.is_vessel:
                continue
            if overlapping := [other.outline for other in selected if other.outline.intersects(candidate.outline)]:
                rows, columns = (np.argwhere(candidate.lumen.mask) + candidate.lumen.box[:2]).T * self.scale
                is_enclosed = shapely.contains_xy(overlapping[0], columns, rows).all()
                is_new = candidate.cuff_fraction >= _MIN_SECOND_CUFF_FRACTION and not is_enclosed
            else:
                # Fat cells and tears have collagen around them too, but no wall.
                is_new = candidate.wall_fraction >= _MIN_WALL_FRACTION
            if is_new:
                selected.append(candidate)
        vessels = tuple(replace(candidate.lumen, outline=candidate.outline) for candidate in selected)
        return Instances(vessels, compute_digest("vessel rules", self.scale, self.microns))

    def cast_rays(self, labels: Labels, window: Window, lumen: Instance) -> _Candidate:
        """Measure the wall and cuff around `lumen`, in the `labels` of `window`."""
        starts, directions = _compute_rays(np.argwhere(lumen.mask) + lumen.box.to_relative(window)[:2], self.microns)
        steps = np.arange(self.ray_length)
        points = np.rint(starts[:, None] + directions[:, None] * steps[:, None]).astype(int)
        is_inside = np.asarray(((points >= 0) & (points < labels.shape)).all(-1))
        samples = labels[tuple(points.clip(0, np.subtract(labels.shape, 1)).transpose(2, 0, 1))] * is_inside
        # Each ray's cuff is its run with the highest total score.
        gain = (samples == FIBROSIS) - _MUSCLE_COST * (samples == PARENCHYMA) - _GAP_COST * (samples == OTHER)
        gain -= samples == 0
        # A cuff is continuous across rays, and the thin collagen between fibres is not.
        gain = ndimage.gaussian_filter1d(gain, 1.5, 0, mode="wrap") - (steps * self.microns / _MAX_CUFF_DISTANCE) ** 4
        scores = np.pad(gain.cumsum(1), ((0, 0), (1, 0)))
        start_scores = np.where(np.arange(self.ray_length + 1) * self.microns <= _MAX_WALL_WIDTH, scores, np.inf)
        run_scores = scores - np.minimum.accumulate(start_scores, 1)
        ends, has_cuff = run_scores.argmax(1), run_scores.max(1) * self.microns >= _MIN_CUFF_WIDTH
        is_valid = has_cuff | is_inside[:, self.ray_length // 4]
        rays = np.arange(_RAY_COUNT)
        lengths = np.ones(_RAY_COUNT)
        if has_cuff.any():
            lengths = np.interp(rays, rays[has_cuff], ends[has_cuff], period=_RAY_COUNT)
        lengths = ndimage.median_filter(lengths, 7, mode="wrap")
        lengths = ndimage.gaussian_filter1d(lengths, 1, mode="wrap") + 1.5 / self.microns
        depth = (steps - lengths[:, None]) * self.microns
        inner = (samples == FIBROSIS)[is_inside & (depth < 0) & (depth > -10)]
        outer = samples[is_inside & (depth > 5) & (depth < 30)]
        outer_ratio = np.mean(outer == FIBROSIS) / inner.mean() if inner.any() and outer.size else 1
        lining = samples[:, : max(round(_MIN_WALL_WIDTH / self.microns), 2) + 1]
        wall_fraction = np.mean((lining == PARENCHYMA).any(1) & ~(lining == FIBROSIS).any(1))
        corners = (starts + directions * lengths[:, None] + window[:2] + 0.5) * self.scale
        outline = shapely.Polygon(corners[:, ::-1]).buffer(0)
        valid_count = max(is_valid.sum(), _RAY_COUNT / 2)
        fraction, width = has_cuff.sum() / valid_count, (run_scores.max(1) * self.microns).sum() / valid_count
        is_vessel = fraction >= _MIN_CUFF_FRACTION and width >= _MIN_MEAN_CUFF_WIDTH and outer_ratio <= _MAX_OUTER_RATIO
        return _Candidate(lumen, outline, fraction, float(wall_fraction), bool(is_vessel))


def _compute_rays(lumen: Array, microns: float) -> tuple[Array, Array]:
    """Return start points on the edge of the (n, 2) pixels of `lumen`, and unit directions, evenly spaced."""
    hull = shapely.multipoints(lumen).convex_hull.buffer(0.5)
    around = hull.buffer(_MAX_WALL_WIDTH / 2 / microns).exterior
    targets = shapely.line_interpolate_point(around, np.arange(_RAY_COUNT) / _RAY_COUNT, normalized=True)
    segments = shapely.get_coordinates(shapely.shortest_line(hull, targets))
    starts, ends = segments.reshape(_RAY_COUNT, 2, 2).transpose(1, 0, 2)
    return starts, (ends - starts) / np.linalg.norm(ends - starts, axis=1, keepdims=True)
