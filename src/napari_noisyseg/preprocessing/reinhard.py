"""Reinhard's colour normalisation: every slide is given the same mean and standard deviation in L*a*b*."""

__lazy_modules__ = ["skimage.color"]

import numpy as np
from skimage.color import lab2xyz, rgb2lab, xyz2rgb

from napari_noisyseg.arrays import Array
from napari_noisyseg.registry import STAINS
from napari_noisyseg.stains.classifier import select_stain
from napari_noisyseg.stains.colours import ColourHistogram, get_bin_centres
from napari_noisyseg.stains.dyes import Dyes
from napari_noisyseg.stains.statistics import StainStatistics
from napari_noisyseg.stains.validation import count_class_pixels


def compute_reinhard_table(statistics: StainStatistics, dyes: Dyes, stain: str | None) -> Array | None:
    """Return the (colour bin, 3) uint8 table that maps a slide's `statistics` to the target of `stain`.

    None as `stain` selects it. Return None if `dyes` find only glass, which the table would colour as tissue.
    """
    cells, collagen, other = count_class_pixels(statistics.histogram, statistics.white_point, dyes)
    if cells + collagen <= 0.01 * other:
        return None
    return _compute_table(statistics.histogram, stain or select_stain([statistics.prediction]))


def _compute_table(histogram: ColourHistogram, stain: str) -> Array:
    lab = rgb2lab(get_bin_centres().T / 255)
    mean = np.average(lab[histogram.bin_indices], 0, histogram.counts)
    deviation = np.sqrt(np.average((lab[histogram.bin_indices] - mean) ** 2, 0, histogram.counts)) + 1
    target_mean, target_deviation = STAINS[stain].reinhard_target
    normalised = (lab - mean) / deviation * target_deviation + target_mean
    normalised[:, 0] = normalised[:, 0].clip(0, 100)
    # A higher b* corresponds to no real colour.
    normalised[:, 2] = np.minimum(normalised[:, 2], (normalised[:, 0] + 16) * 200 / 116 - 28)
    table: Array = (255 * xyz2rgb(lab2xyz(normalised))).round().astype(np.uint8)
    # Black stays black, so that unscanned areas are still treated as glass.
    table[get_bin_centres().max(0) < 16] = 0
    return table
