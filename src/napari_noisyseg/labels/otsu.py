"""Otsu's threshold twice: on intensity for tissue, then on the ratio of the two dyes for collagen."""

__lazy_modules__ = ["skimage.filters"]

import numpy as np
from skimage.filters import threshold_otsu

from napari_noisyseg.arrays import Array, Labels
from napari_noisyseg.stains.colours import BinClassifier, ColourHistogram, get_bin_colours
from napari_noisyseg.stains.dyes import (
    Dyes,
    compute_optical_density,
    compute_projection,
    create_class_labels,
    is_bare_glass,
)


def fit_otsu(histogram: ColourHistogram, white_point: Array, dyes: Dyes) -> BinClassifier:
    """Fit both thresholds to `histogram`. They are clipped to the ranges in `dyes`, as a class may be absent."""

    def compute_features(colours: Array) -> tuple[Array, Array, Array]:
        densities = compute_optical_density(colours, white_point)
        ratio = compute_projection(np.array(dyes.ratio_axis, np.float32), densities)
        return (colours / white_point[:, None]).mean(0), is_bare_glass(densities, dyes), ratio

    brightness, is_glass, ratio = compute_features(histogram.colours)
    brightness_threshold = _compute_threshold(brightness, histogram.counts, dyes.brightness_range)
    is_clear = (brightness > brightness_threshold) | is_glass
    ratio_threshold = _compute_threshold(ratio, histogram.counts * ~is_clear, dyes.ratio_range)

    def classify_bins(bin_indices: Array) -> Labels:
        brightness, is_glass, ratio = compute_features(get_bin_colours(bin_indices))
        is_clear = (brightness > brightness_threshold) | is_glass
        return create_class_labels(is_clear=is_clear, is_fibrous=ratio > ratio_threshold)

    return classify_bins


def _compute_threshold(values: Array, weights: Array, bounds: tuple[float, ...]) -> float:
    counts, edges = np.histogram(values, 256, weights=weights)
    if np.count_nonzero(counts) < 2:
        return sum(bounds) / 2
    return float(np.clip(threshold_otsu(hist=(counts[counts > 0], edges[1:][counts > 0])), bounds[0], bounds[1]))
