"""Long dark bands across the tissue: folds, and pen lines that could not be followed from the glass."""

from math import ceil

import numpy as np
from scipy import ndimage

from napari_noisyseg.arrays import Array, Rgb
from napari_noisyseg.morphology import (
    apply_opening,
    compute_ring_mask,
    dilate_image,
    iter_connected_components,
    upsample_mask,
)
from napari_noisyseg.stains.colour_profile import DARK_OFFSET, compute_density_planes

_MAX_IMAGE_SIZE = 256
_MIN_LENGTH = 150
"""In pixels of the overview. Rows of nuclei and contracted fibres are shorter."""
_MIN_TISSUE_DENSITY = 0.15
_LAYER_COUNT_RANGE = (1.5, 3.6)
"""The measured density ratio of two or three layers."""
_SATURATION_DENSITY = 1.7
"""Past this density, stray light hides part of any further layer."""
_MIN_INK_DENSITY = 0.8
"""Added to the density of the tissue's clearest channel."""


def detect_folds(rgb: Rgb, white_point: Array, exclusion_mask: Array) -> Array | None:
    """Return the mask of the folds in the overview `rgb`, or None. Bands mostly in `exclusion_mask` are skipped."""
    step = max(ceil(max(rgb.shape) / _MAX_IMAGE_SIZE), 2)
    densities = compute_density_planes(rgb, white_point, step)
    tissue = densities.mean(0) > _MIN_TISSUE_DENSITY
    filter_size, folds = max(tissue.shape) // 5 + 1, np.zeros_like(tissue)
    tissue_fraction = ndimage.uniform_filter(tissue.astype(np.float32), filter_size).clip(1e-3)

    def is_darker(values: Array, factor: float) -> Array:
        local_mean = ndimage.uniform_filter(values * tissue, filter_size) / tissue_fraction
        return np.asarray(ndimage.uniform_filter(values, 5) > factor * local_mean)

    dark = apply_opening(is_darker(densities.mean(0) - 0.03, 1.18) & is_darker(densities.min(0), 1.1), 1)
    for box, component in iter_connected_components(dark, _MIN_LENGTH // step * 2 // 3, margin=6):
        length = np.hypot(component.any(0).sum(), component.any(1).sum())
        perimeter = compute_ring_mask(component, 0, 1).sum()
        # Bundles of collagen branch and wind. The longer a fold, the more it may too.
        is_straight = perimeter / 2 < length * (1.2 + length * step / (4 * _MIN_LENGTH))
        if not is_straight or length < max(_MIN_LENGTH / step, 16 * component.sum() / perimeter):
            continue
        beside = (ring := compute_ring_mask(component, 3, 6)) & tissue[box.slices]
        if beside.sum() > 0.8 * ring.sum() and exclusion_mask[::step, ::step][box.slices][component].mean() < 0.7:
            single, band = (np.median(densities[:, *box.slices][:, mask], axis=1) for mask in (beside, component))
            if _is_layered(single, band, white_point) or _is_inked(single, band):
                folds[box.slices] |= dilate_image(component, 1)
    return upsample_mask(folds, step, rgb.shape) & ~exclusion_mask if folds.any() else None


def _is_layered(single: Array, band: Array, white_point: Array) -> bool:
    """Return whether the `band` density has the hue of its surroundings, `single`. Collagen never does."""
    transmittance = ((white_point + DARK_OFFSET) * np.exp(-np.array([single, band])) - DARK_OFFSET) / white_point
    single_density, band_density = np.log(transmittance.clip(0.01, 0.98))
    layers = band_density / single_density
    ratios = layers / (clearest := layers[single.argmin()])
    is_similar = (ratios < 1.35) & np.where(band > _SATURATION_DENSITY, layers > 1.25, ratios > 1 / 1.35)
    return bool(_LAYER_COUNT_RANGE[0] < clearest < _LAYER_COUNT_RANGE[1] and is_similar.all())


def _is_inked(single: Array, band: Array) -> bool:
    """Return whether `band` is darker than `single` in every channel. Blue scar passes more blue than red muscle."""
    return bool((band - single)[single.argmin()] > _MIN_INK_DENSITY and (band > single + 0.05).all())
