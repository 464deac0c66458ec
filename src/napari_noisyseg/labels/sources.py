"""The built-in noisy sources, fitted to one slide."""

from functools import cached_property

import numpy as np

from napari_noisyseg.arrays import Array, Labels, Rgb
from napari_noisyseg.classes import UNLABELLED
from napari_noisyseg.registry import METHODS
from napari_noisyseg.stains.colours import (
    COLOUR_BIN_COUNT,
    BinClassifier,
    ColourHistogram,
    apply_packed_table,
    compute_bin_indices,
    create_packed_table,
    get_bin_colours,
)
from napari_noisyseg.stains.dyes import Dyes, classify_colours

_MAX_CACHE_MISSES = 8
"""After more misses, the image is assumed to be large, and every bin is classified at once."""
_MIN_PACKED_PIXEL_COUNT = 1_000_000
"""A whole tile, so probably one of many: enough to amortise building the packed table."""


class ColourClassifier:
    """Labels each pixel by its colour bin. A small image has few colours, so bins are classified on first use."""

    def __init__(self, classify_bins: BinClassifier) -> None:
        self._classify_bins, self._table = classify_bins, np.zeros(COLOUR_BIN_COUNT, np.uint8)
        self._miss_count = 0

    @cached_property
    def _packed_table(self) -> Labels:
        return create_packed_table(self._classify_bins(np.arange(COLOUR_BIN_COUNT)))

    def __call__(self, rgb: Rgb) -> Labels:
        if rgb.size >= 3 * _MIN_PACKED_PIXEL_COUNT:
            return apply_packed_table(self._packed_table, rgb)
        bin_indices = compute_bin_indices(rgb)
        labels: Labels = self._table.take(bin_indices)
        if not labels.all():
            self._miss_count += 1
            is_needed = np.full(COLOUR_BIN_COUNT, self._miss_count > _MAX_CACHE_MISSES)
            is_needed[bin_indices] = True
            missing_bins = np.flatnonzero(is_needed & (self._table == UNLABELLED))
            self._table[missing_bins] = self._classify_bins(missing_bins)
            labels = self._table.take(bin_indices)
        return labels


def fit_unmixing(histogram: ColourHistogram, white_point: Array, dyes: Dyes) -> BinClassifier:
    """Return a classifier that unmixes into `dyes`, relative to `white_point`. `histogram` is unused."""
    return lambda bin_indices: classify_colours(get_bin_colours(bin_indices), white_point, dyes)


def fit_source(name: str, histogram: ColourHistogram, white_point: Array, dyes: Dyes) -> ColourClassifier:
    """Fit the built-in source `name` to a slide's `histogram`, `white_point` and `dyes`; unmixing if it is empty."""
    fit = METHODS[name].function if histogram.counts.size else fit_unmixing
    return ColourClassifier(fit(histogram, white_point, dyes))
