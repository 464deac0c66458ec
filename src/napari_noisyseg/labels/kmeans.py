"""K-Means on a* and b*. A cluster's class comes from its mean colour, not from its rank."""

__lazy_modules__ = ["skimage.color"]

from functools import cache

import numpy as np
from skimage.color import rgb2lab

from napari_noisyseg.arrays import Array
from napari_noisyseg.stains.colours import BinClassifier, ColourHistogram, get_bin_centres
from napari_noisyseg.stains.dyes import Dyes, classify_colours

_CLUSTER_COUNT = 6
"""Twice the class count, so that a scarce class still gets a cluster. Several clusters may map to one class."""
_ITERATION_COUNT = 15


@cache
def _get_bin_chroma() -> Array:
    return np.ascontiguousarray(rgb2lab(get_bin_centres().T / 255)[:, 1:], np.float32)


def fit_kmeans(histogram: ColourHistogram, white_point: Array, dyes: Dyes) -> BinClassifier:
    """Cluster `histogram`, and classify each cluster's mean by unmixing it into `dyes` relative to `white_point`."""
    points, weights = _get_bin_chroma()[histogram.bin_indices], histogram.counts
    centres = _initialise_centres(points, weights)
    for _ in range(_ITERATION_COUNT):
        clusters = _assign_clusters(points, centres)
        centres = _compute_cluster_means(points.T, weights, clusters).T
    class_ids = classify_colours(_compute_cluster_means(histogram.colours, weights, clusters), white_point, dyes)
    return lambda bin_indices: class_ids[_assign_clusters(_get_bin_chroma()[bin_indices], centres)]


def _initialise_centres(points: Array, weights: Array) -> Array:
    """Choose centres deterministically: each is the point with the greatest weighted distance from those before."""
    centres = [points[weights.argmax()]]
    squared_distances = np.full(len(points), np.inf)
    for _ in range(_CLUSTER_COUNT - 1):
        squared_distances = np.minimum(squared_distances, ((points - centres[-1]) ** 2).sum(1))
        centres.append(points[(squared_distances * np.sqrt(weights)).argmax()])
    return np.array(centres)


def _assign_clusters(points: Array, centres: Array) -> Array:
    centres = centres.astype(np.float32)
    return np.asarray(((centres**2).sum(1) / 2 - points @ centres.T).argmin(1))


def _compute_cluster_means(values: Array, weights: Array, clusters: Array) -> Array:
    """Return the (channel, cluster) weighted means of (channel, n) `values`, without the empty clusters."""
    mass = np.bincount(clusters, weights)
    sums = np.stack([np.bincount(clusters, weights * row) for row in values])
    return np.asarray(sums[:, mass > 0] / mass[mass > 0])
