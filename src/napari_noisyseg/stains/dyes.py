"""The optical densities of a slide's dyes, and colour classification by unmixing. Colours are (3, ...) arrays."""

from dataclasses import dataclass

import numpy as np

from napari_noisyseg.arrays import Array, Labels
from napari_noisyseg.classes import FIBROSIS, OTHER, PARENCHYMA


@dataclass(frozen=True)
class Dyes:
    cell_density: tuple[float, ...]
    """Optical density in red, green and blue."""
    collagen_density: tuple[float, ...]
    min_densities: tuple[float, ...]
    """The minimum mean density that counts as cells, and as collagen."""
    ratio_axis: tuple[float, ...]
    """Channel weights of the density projection that rises with collagen, and that Otsu's method thresholds."""
    ratio_range: tuple[float, ...]
    """The bounds of that threshold."""
    brightness_range: tuple[float, ...]
    """The bounds of the transmittance threshold between tissue and glass."""
    collagen_threshold: float = 0
    """The margin by which the unmixed amount of collagen must exceed that of cells."""
    glass_chroma_scale: float = 1
    """Scales the maximum chroma of bare glass."""


def compute_optical_density(colours: Array, white_point: Array) -> Array:
    """Return the Beer-Lambert density of (3, ...) `colours` from 0 to 255, relative to the (3,) `white_point`."""
    # The offset suppresses the noise of a channel near 0.
    return np.asarray(-np.log((colours + 4) / (white_point.reshape(3, *[1] * (colours.ndim - 1)) + 4)))


def is_bare_glass(densities: Array, dyes: Dyes) -> Array:
    """Return which (3, ...) `densities` are pale and, by `dyes`, colourless: glass, even where unevenly lit."""
    mean = densities.mean(0)
    return np.asarray((np.ptp(densities, axis=0) < dyes.glass_chroma_scale * (0.07 + 0.1 * mean)) & (mean < 0.5))


def compute_unmixing_axis(cells: Array, collagen: Array) -> Array:
    """Return the axis that projects a density to collagen minus cells, given (3,) `cells` and `collagen` densities."""
    cell_row, collagen_row = np.linalg.pinv(np.array([cells, collagen], np.float32).T)
    return np.asarray(collagen_row - cell_row)


def compute_projection(axis: Array, densities: Array) -> Array:
    """Return the (n,) dot products of the (3,) `axis` with the (3, n) `densities`."""
    # Not a matrix product: that starts BLAS's threads, which then busy-wait on the cores that tiles need.
    return np.asarray(np.einsum("c,cn->n", axis, densities))


def classify_colours(colours: Array, white_point: Array, dyes: Dyes) -> Labels:
    """Return the class id of each of the (3, n) `colours`, unmixed into `dyes` relative to `white_point`."""
    densities = compute_optical_density(colours, white_point)
    axis = compute_unmixing_axis(np.array(dyes.cell_density), np.array(dyes.collagen_density))
    is_fibrous = compute_projection(axis, densities) > dyes.collagen_threshold
    mean = densities.mean(0)
    is_pale = (is_fibrous & (mean < dyes.min_densities[1])) | (~is_fibrous & (mean < dyes.min_densities[0]))
    return create_class_labels(is_clear=is_pale | is_bare_glass(densities, dyes), is_fibrous=is_fibrous)


def create_class_labels(*, is_clear: Array, is_fibrous: Array) -> Labels:
    """Return the id of `other` where `is_clear`, else of fibrosis where `is_fibrous`, else of parenchyma."""
    return np.where(is_clear, np.uint8(OTHER), np.where(is_fibrous, np.uint8(FIBROSIS), np.uint8(PARENCHYMA)))
