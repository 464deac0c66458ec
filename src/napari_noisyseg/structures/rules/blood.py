"""Pools of red cells in Masson's trichrome: small, deep red grains in clear space, with no collagen among them.

Red cells take the same dye as muscle, and at low power a bundle of fibres looks just like them. So a pool must also
stand out from the slide's own cells, by a deeper and purer red or by a far finer grain. A packed clot is skipped:
it cannot be distinguished from a hypercontracted fibre, and losing muscle is the worse error.
"""

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from napari_noisyseg.arrays import Array, Rgb
from napari_noisyseg.classes import PARENCHYMA
from napari_noisyseg.preprocessing.reader import SlideReader
from napari_noisyseg.registry import STAINS
from napari_noisyseg.stains.colour_profile import DARK_OFFSET
from napari_noisyseg.stains.dyes import classify_colours
from napari_noisyseg.tiling import Window

_MAX_PIXEL_SIZE = 1.5
"""Microns a pixel. Above it, single red cells are not resolved."""
_PATCH_SIZE, _STRIDE = 24, 8
"""In pixels. Each patch is classified as a whole."""
BLOOD_MARGIN = _PATCH_SIZE + _STRIDE
_SAMPLE_COUNT = 12
_DENSITY_UNIT = 32
"""Densities are bytes, with this many steps to 1."""

# Depth is density in green, as a multiple of the cells'. Hue is density in red over that in green, less the cells'.
_RED_LIMITS, _DEEP_RED_LIMITS = (0.7, 0.1), (1.35, -0.06)
"""The minimum depth and the maximum hue of a red cell, and of one that is redder than the slide's cells."""
_MAX_CLEAR_DENSITY, _MIN_RED_DENSITY = 0.3 * _DENSITY_UNIT, 0.8 * _DENSITY_UNIT
"""Densities in green: the maximum of clear space, and the minimum mean of red cells."""
_MAX_CELL_WIDTH = 7
"""Pixels. In the cells' own colour, anything solid that is wider may be a fibre."""
_CLOT_WIDTH, _RIM_WIDTH = 19, 4
"""Pixels. A solid area this wide is never blood, nor is a rim around it."""


class _Thresholds(NamedTuple):
    """The limits within which a patch is a pool. Amounts are fractions of the patch."""

    grain: float
    contrast: float
    """Its grain in units of the cells' depth, which dark blotches on muscle lack."""
    red: float
    cool: float
    """At most this much collagen and nuclei."""
    deep: float
    hazy: float
    """To stand out by colour: at least `deep`, and at most this much between red and clear."""
    finer: float
    """To stand out by grain: this many times that of all but the roughest quarter of the cells."""


_STRICT = _Thresholds(grain=0.45, contrast=0.19, red=0.1, cool=0.03, deep=0.08, hazy=0.25, finer=2.1)
_RELAXED = _Thresholds(grain=0.33, contrast=0.14, red=0.05, cool=0.08, deep=0.04, hazy=0.35, finer=1.8)
"""Applied near a patch that passes `_STRICT`."""
_NEIGHBOUR_OFFSETS = np.indices((5, 5)).reshape(2, -1).T - 2


def can_detect_red_cells(reader: SlideReader, stain: str | None) -> bool:
    """Return whether red cells show at the resolution of `reader` in `stain`. In Sirius red they do not."""
    pixel_size = (reader.slide.microns_per_pixel or 0) * max(reader.scale, 1)
    return stain is not None and STAINS[stain].shows_red_cells and pixel_size <= _MAX_PIXEL_SIZE


class BloodDetector:
    """Finds pools in the slide of `reader`, relative to its own cells in `stain`."""

    def __init__(self, reader: SlideReader, stain: str | None) -> None:
        white_point, statistics = reader.analysis.colour_transform.white_point, reader.analysis.stain_statistics
        densities = np.log((white_point + DARK_OFFSET) / (np.arange(256)[:, None] + DARK_OFFSET))
        self._densities = (_DENSITY_UNIT * densities).clip(0, 127).astype(np.int8).T
        histogram = statistics.histogram
        is_cell = classify_colours(histogram.colours, white_point, statistics.get_dyes(stain)) == PARENCHYMA
        self._has_cells = bool(is_cell.any())
        if self._has_cells:
            red, green = self._get_densities(histogram.colours.T[is_cell].astype(np.uint8))
            self._depth = max(_compute_quantile(green, 0.6, histogram.counts[is_cell]), 1)
            solid = histogram.counts[is_cell] * (green >= 0.8 * self._depth) + 1e-9
            self._hue = _compute_quantile(red / green.clip(1), 0.5, solid)
            levels = np.array([_DEEP_RED_LIMITS[0], 0.55, 0.3]) * self._depth
            self._green_levels = np.count_nonzero(self._densities[1] > levels[:, None], axis=1).tolist()
            tiles = reader.analysis.tissue_map.sample_tiles[:_SAMPLE_COUNT]
            self._cell_grain = self._measure_cell_grain(map(reader.read_window, tiles))

    def _get_densities(self, rgb: Rgb) -> tuple[Array, Array]:
        return self._densities[0].take(rgb[..., 0]), self._densities[1].take(rgb[..., 1])

    def _measure_cell_grain(self, samples: Iterable[Rgb]) -> float:
        grains = [np.empty(0)]
        for rgb in samples:
            if min(rgb.shape[:2]) >= _PATCH_SIZE:
                red, green = self._get_densities(
                    _get_patch_view(rgb)[::2, ::2].reshape(-1, _PATCH_SIZE, _PATCH_SIZE, 3)
                )
                cells = (green > 0.35 * self._depth) & ~_is_cool(red, green)
                grains.append(_measure_grain(green[cells.mean((1, 2)) > 0.4]))
        values = np.concatenate(grains)
        return float(np.quantile(values, 0.75)) if values.size else np.inf

    def __call__(self, rgb: Rgb) -> Array | None:
        """Return the mask of the pools in `rgb`, or None if there are none. Its corners lie on multiples of 8."""
        patches = _get_patch_view(rgb)
        if not (self._has_cells and len(seeds := self._select_pools(patches, self._find_candidates(rgb), _STRICT))):
            return None
        near = np.unique((seeds[:, None] + _NEIGHBOUR_OFFSETS).reshape(-1, 2), axis=0)
        indices = self._select_pools(patches, near[((near >= 0) & (near < patches.shape[:2])).all(1)], _RELAXED)
        pools, bounds = np.zeros(rgb.shape[:2], bool), Window.from_shape(rgb.shape)
        for top, left in (_STRIDE * indices).tolist():
            pools[top : top + _PATCH_SIZE, left : left + _PATCH_SIZE] = True
        # A patch may include the edge of a fibre, or of the vessel's wall.
        extent = Window(*indices.min(0), *indices.max(0)).rescale(_STRIDE)
        crop = extent.expand(_PATCH_SIZE + _CLOT_WIDTH + _RIM_WIDTH).clip_to(bounds).slices
        solid = _erode_mask(rgb[crop][..., 1] < self._green_levels[-1], _CLOT_WIDTH)
        pools[crop] &= _erode_mask(~np.pad(solid, _CLOT_WIDTH + _RIM_WIDTH - 1), _CLOT_WIDTH + 2 * _RIM_WIDTH)
        return pools

    def _find_candidates(self, rgb: Rgb) -> Array:
        """Return the indices of the patches in which dark and clear alternate along both axes, and that may pass.

        This runs on every tile, so it reads only 36 pixels of each patch, and at first only their green channel.
        """
        green = np.ascontiguousarray(rgb[::4, ::4, 1])
        deep, dark, tinted = (green < level for level in self._green_levels)
        across, down = np.zeros((2, *dark.shape), bool)
        across[:, 1:], down[1:] = dark[:, 1:] != dark[:, :-1], dark[1:] != dark[:-1]
        changes = np.minimum(_count_patch_pixels(across, np.s_[:, 1:]), _count_patch_pixels(down, np.s_[1:, :]))
        finer = changes >= 45 * self._cell_grain
        is_granular = (changes >= 8) & (_count_patch_pixels(tinted) <= 28)
        indices = np.argwhere(is_granular & (finer | (_count_patch_pixels(deep) >= 3)))
        red, green = self._get_densities(_get_patch_view(rgb)[..., ::4, ::4, :][*indices.T])
        is_distinct = finer[*indices.T] | (_sum_patches(self._matches_colour(_DEEP_RED_LIMITS, red, green)) >= 2)
        return np.asarray(indices[is_distinct & (_sum_patches(_is_cool(red, green)) <= 1)])

    def _matches_colour(self, colour: tuple[float, float], red: Array, green: Array) -> Array:
        return np.asarray((green > int(colour[0] * self._depth)) & (red < np.float32(self._hue + colour[1]) * green))

    def _select_pools(self, patches: Rgb, indices: Array, thresholds: _Thresholds) -> Array:
        """Return those `indices` whose `patches` pass `thresholds`."""
        grain = _measure_grain(self._densities[1].take(patches[..., 1][*indices.T]))
        indices, grain = indices[grain > thresholds.grain], grain[grain > thresholds.grain]
        if not len(indices):
            return indices
        red, green = self._get_densities(patches[*indices.T])
        is_red = self._matches_colour(_RED_LIMITS, red, green)
        is_hazy = (green <= int(_RED_LIMITS[0] * self._depth)) & (green > _MAX_CLEAR_DENSITY)
        masks = is_red, self._matches_colour(_DEEP_RED_LIMITS, red, green), _is_cool(red, green), is_hazy
        reds, deeps, cools, hazy = (_sum_patches(mask) / _PATCH_SIZE**2 for mask in masks)
        redder = (deeps > thresholds.deep) & (hazy < thresholds.hazy)
        finer = (grain > thresholds.finer * self._cell_grain) & ~_erode_mask(is_red, _MAX_CELL_WIDTH).any((1, 2))
        stained = _sum_patches(green * is_red) > _MIN_RED_DENSITY * _sum_patches(is_red)
        sharp = _measure_grain(green, self._depth) > thresholds.contrast
        is_pool = (redder | finer) & stained & sharp & (reds > thresholds.red) & (cools < thresholds.cool)
        return np.asarray(indices[is_pool])


def _compute_quantile(values: Array, fraction: float, weights: Array) -> float:
    return float(np.quantile(values, fraction, weights=weights, method="inverted_cdf"))


def _is_cool(red: Array, green: Array) -> Array:
    """Return which pixels are collagen or nuclei: they absorb over three quarters as much red as green."""
    return np.asarray((red > _DENSITY_UNIT // 4) & (red > green - (green >> 2)))


def _sum_patches(patches: Array) -> Array:
    return np.asarray(patches.sum((1, 2), np.int32))


def _erode_mask(mask: Array, side: int) -> Array:
    """Return the corners of the squares of `side` that `mask` fills. Doubling is far faster than SciPy's filters."""
    width = 1
    while step := min(width, side - width):
        mask = mask[..., step:, :] & mask[..., :-step, :]
        mask, width = mask[..., step:] & mask[..., :-step], width + step
    return mask


def _get_patch_view(rgb: Rgb) -> Rgb:
    """Return a (row, column, size, size, 3) view of `rgb`."""
    return sliding_window_view(rgb, (_PATCH_SIZE, _PATCH_SIZE, 3))[::_STRIDE, ::_STRIDE, 0]


def _count_patch_pixels(coarse: Array, crop: tuple[slice, slice] = np.s_[:, :]) -> Array:
    """Count the true values of `coarse`, a mask of every fourth pixel, within `crop` of each patch."""
    counts = coarse.view(np.uint8)
    for span in crop:
        stop = len(counts) - _PATCH_SIZE // 4 + 1
        starts = range(_PATCH_SIZE // 4)[span]
        counts = reduce(np.add, (counts[start : start + stop : _STRIDE // 4] for start in starts)).T
    return counts


def _measure_grain(green: Array, depth: float | None = None) -> Array:
    """Return each patch's density change over two pixels in its smoothest direction: low in fibres and clefts.

    It is divided by the patch's mean density; or by `depth` if given, and the densities are then clipped near it.
    """
    if depth:
        green = np.minimum(green, int(min(1.2 * depth, 127)))
    # Rows are concatenated, which is several times faster. The pairs that then span two rows are not counted.
    flat, changes = green.reshape(-1, _PATCH_SIZE**2), []
    for offset, columns, distance in (
        (2, np.s_[:-2], 1),
        (2 * _PATCH_SIZE, np.s_[:], 1),
        (2 * _PATCH_SIZE + 2, np.s_[:-2], 1.2),
        (2 * _PATCH_SIZE - 2, np.s_[2:], 1.2),
    ):
        counted = np.zeros((_PATCH_SIZE, _PATCH_SIZE), np.int8)
        counted[:, columns] = 1
        weights = counted.ravel()[:-offset]
        differences = abs(flat[:, offset:] - flat[:, :-offset]) * weights
        changes.append(differences.sum(1, np.int32) / (distance * weights.sum()))
    return np.asarray(np.min(changes, 0) / (depth or _sum_patches(green) / _PATCH_SIZE**2 + 0.3))
