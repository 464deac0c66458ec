"""Marker pen. It may have the colour of collagen or of muscle, but it is long, smooth, and starts on bare glass."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from napari_noisyseg.arrays import Array, Rgb
from napari_noisyseg.morphology import (
    apply_opening,
    compute_ring_mask,
    dilate_image,
    erode_image,
    iter_connected_components,
)
from napari_noisyseg.stains.colour_profile import compute_network_densities

type TextureSampler = Callable[[int, int], float]
"""Returns `measure_texture` around a row and column, at the resolution of the working grid."""

_MIN_LENGTH = 30
_MIN_ASPECT_RATIO, _MIN_ISOLATED_ASPECT_RATIO = 6, 2
"""Length over width: of a line beside the section, and of one with glass on both sides."""
_MIN_TISSUE_TEXTURE = 0.035
"""Fine texture over density. Ink lies on the coverslip, out of focus, and has less."""
_MAX_TEXTURE_RATIO = 0.5
"""Ink's texture divided by the tissue's, since a blurred image is smooth everywhere."""
_TEXTURE_TOLERANCE = 0.001
"""A smaller difference in texture is rounding."""
_MIN_HUE_COSINE = 0.995
"""The cosine between two densities."""
_MAX_GLASS_DENSITY, _MIN_STAINED_DENSITY = 0.15, 0.2
"""Mean densities."""


class _Line(NamedTuple):
    mask: Array
    colour: Array
    """Its density in each channel."""
    half_width: int
    texture: float
    is_long_and_cool: bool
    touches_tissue: bool


def detect_ink(densities: Array, sample_texture: TextureSampler) -> Array:
    """Return the mask of the ink in the (3, height, width) `densities`, whose pixels `sample_texture` takes."""
    ink, lines = np.zeros(densities.shape[1:], bool), list(_iter_smooth_lines(densities, sample_texture))
    if not lines:
        return ink
    is_line = np.any([line.mask for line in lines], 0)
    tissue = np.argwhere(erode_image(densities.mean(0) > _MIN_STAINED_DENSITY, 2) & ~is_line)
    limit = _MAX_TEXTURE_RATIO * _compute_median_texture(tissue, sample_texture) if len(tissue) > _MIN_LENGTH else None
    colours = densities[:, *tissue[:: len(tissue) // 5000 + 1].T]
    for line in lines:
        # A capsule can be as smooth as ink, but it lies against the tissue and has the hue of its collagen.
        if line.touches_tissue and has_hue(colours, line.colour):
            continue
        if line.is_long_and_cool if limit is None else line.texture + _TEXTURE_TOLERANCE < limit:
            ink |= line.mask | _extend_over_tissue(densities, line.mask, line.colour, line.half_width)
    return ink


def _iter_smooth_lines(densities: Array, sample_texture: TextureSampler) -> Iterator[_Line]:
    mean = densities.mean(0)
    visited, clear = np.zeros(mean.shape, bool), mean < _MAX_GLASS_DENSITY
    if not erode_image(clear, 2).any():
        return
    # Any line is distinguished by uniformity. Blue, green and black ones also are by colour, and may be streaky.
    cool, local_range = densities[0] > 0.9 * densities[1], dilate_image(mean, 1) - erode_image(mean, 1)
    for is_uniform in (local_range < 0.2 * mean, cool & (local_range < 0.45 * mean)):
        candidates = apply_opening(is_uniform & (mean > _MIN_STAINED_DENSITY), 1) & ~visited
        for box, component in iter_connected_components(candidates, _MIN_LENGTH, margin=12):
            near, is_cool = clear[box.slices], cool[box.slices][component].mean() > 0.5
            # A fibre in a cleft has glass beside it, but none further off. A red line needs glass on both sides.
            glass_fraction = _compute_fraction(near, compute_ring_mask(component, 3, 5))
            min_fraction = 0.35 if is_cool else 0.6
            if glass_fraction >= min_fraction:
                glass_fraction = min(glass_fraction, _compute_fraction(near, compute_ring_mask(component, 9, 11)))
            if glass_fraction < min_fraction:
                continue
            depth = ndimage.distance_transform_cdt(np.pad(component, 1))[1:-1, 1:-1]
            middle, aspect_ratio = depth >= 0.7 * depth.max(), component.sum() / (2 * depth.max()) ** 2
            if aspect_ratio < (_MIN_ASPECT_RATIO if glass_fraction < 0.6 else _MIN_ISOLATED_ASPECT_RATIO):
                continue
            fine = _compute_median_texture(np.argwhere(middle) + box[:2], sample_texture)
            if fine < _MIN_TISSUE_TEXTURE:
                mask, colour = np.zeros_like(visited), np.median(densities[:, *box.slices][:, middle], axis=1)
                mask[box.slices] = dilate_image(component, 4)
                visited |= mask
                is_long = aspect_ratio >= _MIN_ASPECT_RATIO
                yield _Line(mask, colour, int(depth.max()) + 2, fine, is_cool and is_long, glass_fraction < 0.6)


def _compute_fraction(mask: Array, region: Array) -> float:
    return int(np.count_nonzero(mask & region)) / max(int(np.count_nonzero(region)), 1)


def has_hue(tissue: Array, colour: Array) -> bool:
    """Return whether some of the (3, pixel) `tissue` densities are multiples of `colour`."""
    cosines = (tissue * colour[:, None]).sum(0) / np.linalg.norm(tissue, axis=0) / np.linalg.norm(colour)
    return bool(np.sum(cosines > _MIN_HUE_COSINE) > 0.005 * len(cosines))


def _compute_median_texture(points: Array, sample_texture: TextureSampler) -> float:
    samples = points[np.linspace(0, len(points) - 1, 11).astype(int)[1:-1]]
    return float(np.median([sample_texture(*point) for point in samples.tolist()]))


def _extend_over_tissue(densities: Array, line: Array, colour: Array, half_width: int) -> Array:
    """Return the continuation of `line` across the section: an equally wide band, darkened by the ink's `colour`."""
    covered = apply_opening((densities - 0.75 * colour[:, None, None]).min(0) >= -0.05, max(half_width // 2, 1))
    ink, near = np.zeros_like(line), dilate_image(line, 3)
    candidates = covered & ~apply_opening(covered, 2 * half_width) & ~line
    for box, component in iter_connected_components(candidates, half_width, margin=5):
        local, beside = densities[:, *box.slices], compute_ring_mask(component, 3, 5) & ~near[box.slices]
        is_too_wide = component.sum() > 2.3 * half_width * np.hypot(component.any(0).sum(), component.any(1).sum())
        if is_too_wide or not (component & near[box.slices]).any() or not beside.any():
            continue
        # Scar along the section's edge has glass on one side, which would make it look like ink.
        if (within := beside & ~apply_opening(local.mean(0) < _MAX_GLASS_DENSITY, 2)).sum() > 0.2 * beside.sum():
            beside = within
        band = component & dilate_image(beside, 5 + half_width)
        bare, inked = (np.exp(-local[:, mask]).mean(1) for mask in (beside, band))
        absorbed = bare * (1 - np.exp(-colour))
        if (abs(bare - absorbed - inked) < 0.06 + 0.25 * absorbed).all():
            ink[box.slices] |= dilate_image(component, 2)
    return ink


def measure_texture(rgb: Rgb, white_point: Array) -> float:
    """Return the band-passed density of the patch `rgb`, divided by its median density relative to `white_point`."""
    colours = rgb.reshape(-1, 3).T.astype(np.float32)
    density = compute_network_densities(colours, white_point).mean(0).reshape(rgb.shape[:2])
    fine = ndimage.gaussian_filter(density, 0.6) - ndimage.gaussian_filter(density, 1.5)
    return float(4 * np.median(abs(fine)) / max(np.median(density), 0.1))
