"""A slide's colour profile, from which the networks adapt to each lab's staining."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from napari_noisyseg.arrays import Array, Rgb
from napari_noisyseg.stains.colours import ColourHistogram, get_bin_colours
from napari_noisyseg.stains.dyes import compute_optical_density

DARK_OFFSET = 10
"""Added to pixel values before their logarithm, to suppress the noise of a channel near 0."""
_MAX_GLASS_DENSITY, _MIN_TISSUE_DENSITY = 0.04, 0.12
"""A colour's weight rises from 0 to 1 between these, so the profile does not depend on the amount of glass."""
MIN_TISSUE_PIXEL_COUNT = 500
"""The stain cannot be inferred from fewer sampled pixels."""
MIN_MEAN_DENSITY = 0.1
"""The lower bound of `ColourProfile.mean_density`, so that noise on blank glass is not scaled up to tissue."""


@dataclass(frozen=True, eq=False)
class ColourProfile:
    """A deterministic, weighted sample of the tissue's colours."""

    points: Array
    """(point, 4): density in red, green and blue, divided by `mean_density`; then a weight. The weights sum to 1."""
    mean_density: float
    """The tissue's mean density. Dividing by it gives pale and dark sections of one block the same points."""
    white_point: Array

    @classmethod
    def from_histogram(cls, histogram: ColourHistogram, white_point: Array, size: int = 2048) -> "ColourProfile":
        """Sample `size` points from `histogram`, as densities relative to the (3,) `white_point`."""
        densities = compute_network_densities(histogram.colours, white_point)
        tissue_weights = compute_tissue_weights(densities, histogram.counts)
        if not tissue_weights.size:
            return cls(np.tile(np.array([0, 0, 0, 1 / size], np.float32), (size, 1)), MIN_MEAN_DENSITY, white_point)
        mean_density = max(float(np.average(densities.mean(0), weights=tissue_weights)), MIN_MEAN_DENSITY)
        # Rare colours are oversampled and weighted down, since scarce collagen matters most.
        probabilities = tissue_weights**0.6
        indices = np.searchsorted(probabilities.cumsum(), (np.arange(size) + 0.5) / size * probabilities.sum())
        weights = tissue_weights[indices] / probabilities[indices]
        densities = compute_network_densities(get_bin_colours(histogram.bin_indices[indices]), white_point)
        points = np.vstack([densities / mean_density, weights / weights.sum()])
        return cls(np.ascontiguousarray(points.T, np.float32), mean_density, white_point)


def has_enough_tissue(histogram: ColourHistogram, white_point: Array) -> bool:
    """Return whether `histogram` has enough tissue pixels, relative to `white_point`, to infer a stain."""
    return bool(count_tissue_pixels(histogram, white_point).sum() >= MIN_TISSUE_PIXEL_COUNT)


def count_tissue_pixels(histogram: ColourHistogram, white_point: Array) -> Array:
    """Return `histogram.counts` with 0 for glass: colours that are pale and grey relative to `white_point`."""
    densities = compute_optical_density(histogram.colours, white_point)
    mean = densities.mean(0)
    return np.asarray(histogram.counts * ((np.ptp(densities, axis=0) > 0.07 + 0.1 * mean) | (mean > 0.5)))


def compute_tissue_weights(densities: Array, counts: Array) -> Array:
    """Return the (n,) pixel `counts`, weighted down where the (3, n) `densities` are those of glass."""
    ramp = (abs(densities).max(0) - _MAX_GLASS_DENSITY) / (_MIN_TISSUE_DENSITY - _MAX_GLASS_DENSITY)
    return np.asarray(counts * np.clip(ramp, 1e-4, 1))


def compute_density_planes(rgb: Rgb, white_point: Array, step: int) -> Array:
    """Return the (3, height, width) densities of `rgb` relative to `white_point`, downsampled by `step`."""
    planes = np.array(Image.fromarray(rgb).reduce(step).split(), np.float32)
    return compute_network_densities(planes.reshape(3, -1), white_point.astype(np.float32)).reshape(planes.shape)


def compute_network_densities(colours: Array, white_point: Array) -> Array:
    """Return the networks' input densities for (3, n) `colours` from 0 to 255, relative to the (3,) `white_point`."""
    return np.asarray(-np.log((colours + DARK_OFFSET) / (white_point[:, None] + DARK_OFFSET)))
