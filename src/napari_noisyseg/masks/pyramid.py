"""The pyramid levels of a mask."""

from collections.abc import Sequence

import numpy as np

from napari_noisyseg.arrays import Labels

MASK_TILE_SIZE = 1024
PYRAMID_FACTOR = 4
COARSE_FACTOR = PYRAMID_FACTOR**2


def compute_reduced_shape(shape: Sequence[int], factor: int) -> tuple[int, int]:
    """Divide `shape` by `factor`, rounding up."""
    return -(-shape[0] // factor), -(-shape[1] // factor)


def compute_level_shapes(shape: Sequence[int]) -> list[tuple[int, int]]:
    """Return the level shapes for a mask of `shape`, finest first, down to one that fits in a tile."""
    shapes = [compute_reduced_shape(shape, 1)]
    while max(shapes[-1]) > MASK_TILE_SIZE:
        shapes.append(compute_reduced_shape(shapes[-1], PYRAMID_FACTOR))
    return shapes


def sample_block_centres(labels: Labels, factor: int) -> Labels:
    """Downsample `labels` by `factor` to each block's centre, clipped to the image. Class ids cannot be averaged."""
    if not any(size % factor for size in labels.shape):
        return labels[factor // 2 :: factor, factor // 2 :: factor].copy()
    for axis, size in enumerate(labels.shape):
        labels = labels.take(np.arange(0, size, factor) + factor // 2, axis=axis, mode="clip")
    return labels
