"""Image defects that no model can correct, such as lost focus."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from napari_noisyseg.arrays import Array, Rgb

_MIN_SHARPNESS = 0.3
"""The largest difference over 2 pixels, divided by that over 12: 1 at a sharp edge, and 0.23 if blurred by 4."""
_MAX_SAMPLE_COUNT = 24
_PATCH_SIZE = 128


@dataclass(frozen=True)
class QualityMetrics:
    blurred_fraction: float
    """Of the sampled tissue, from 0 to 1."""
    has_folds: bool
    """Outside the exclusions."""
    is_faded: bool = False
    """Whether the dyes are too pale for a gamma curve to restore."""


def compute_blurred_fraction(samples: Sequence[Rgb], white_point: Array) -> float:
    """Return the blurred fraction of those patches of `samples` that have edges, relative to `white_point`."""
    patches = [
        (patch[::8], patch[:, ::8].T)
        for sample in samples[:_MAX_SAMPLE_COUNT]
        for top in range(0, sample.shape[0] - _PATCH_SIZE + 1, _PATCH_SIZE)
        for left in range(0, sample.shape[1] - _PATCH_SIZE + 1, _PATCH_SIZE)
        for patch in [sample[top : top + _PATCH_SIZE, left : left + _PATCH_SIZE, 1]]
    ]
    if not patches:
        return 0
    lines = np.array(patches, np.int16)
    near, far = (np.sort(abs(lines[..., gap:] - lines[..., :-gap]).reshape(len(lines), -1)) for gap in (2, 12))

    def get_quantile(sorted_differences: Array, fraction: float) -> Array:
        return sorted_differences[:, int(fraction * sorted_differences.shape[1])]

    # With fewer edges, even sharp ones would fall below the 99th percentile of the near differences.
    has_edges = get_quantile(far, 0.93) > np.maximum(0.08 * white_point[1], _MIN_SHARPNESS * get_quantile(far, 0.99))
    is_blurred = (get_quantile(near, 0.99) < _MIN_SHARPNESS * get_quantile(far, 0.99))[has_edges]
    return float(is_blurred.mean()) if len(is_blurred) else 0
