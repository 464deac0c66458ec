"""The outline of the section: its tissue with the fat and clefts in it, but not the glass around it."""

__lazy_modules__ = ["scipy.ndimage", "shapely"]

from weakref import WeakKeyDictionary

import numpy as np
from PIL import Image
from scipy.ndimage import label, maximum_filter
from shapely import MultiPolygon

from napari_noisyseg.arrays import Array, Labels
from napari_noisyseg.classes import OTHER
from napari_noisyseg.masks.pyramid import PYRAMID_FACTOR
from napari_noisyseg.masks.store import MaskStore
from napari_noisyseg.morphology import dilate_image, erode_image
from napari_noisyseg.shapes.tracing import trace_outlines

_AREA_SAMPLE_SIDE, _OUTLINE_SAMPLE_SIDE = 512, 1536
_MAX_CLEFT_MICRONS, _MAX_CLEFT_PIXELS = 100, 64  # The second applies if the pixel size is unknown.
_GLASS_PADDING = 4  # Sample pixels by which the glass extends past the image edge, which is not a surface.

_outline_cache: WeakKeyDictionary[MaskStore, tuple[MultiPolygon, int]] = WeakKeyDictionary()


def read_mask_sample(mask: MaskStore, min_side: int) -> tuple[Labels, int]:
    """Return `mask` subsampled to between `min_side` and twice that length (whole if smaller), and the stride."""
    level_index = max((index for index, level in enumerate(mask.levels) if max(level.shape) >= min_side), default=0)
    labels = np.asarray(mask.levels[level_index][:])
    step = max(max(labels.shape) // min_side, 1)
    step = step if min(labels.shape) > step else 1
    return labels[step // 2 :: step, step // 2 :: step], PYRAMID_FACTOR**level_index * step


def find_surrounding_glass(mask: MaskStore, stained_mask: Array) -> tuple[Labels, Array, float]:
    """Return a sample of `mask`, a boolean mask of the surrounding glass in that sample, and its downsampling factor.

    Surrounding glass is `other` that is wider than a cleft and connected to the image edge. `stained_mask` is a boolean
    overview at any scale, false on glass. It resolves the membranes that enclose fat at the section's edge.
    """
    labels, _ = read_mask_sample(mask, _AREA_SAMPLE_SIDE)
    scale = max(mask.shape) / max(labels.shape)
    is_clear = (labels == OTHER) | (labels == 0)
    if scale > 4:
        is_clear &= ~_resize_to_match(stained_mask, labels)
    is_exterior = _find_exterior(is_clear, _compute_cleft_width(mask, scale, labels), margin=1)
    return labels, is_exterior & (labels == OTHER), scale


def trace_glass_outline(mask: MaskStore, stained_mask: Array) -> tuple[MultiPolygon, int]:
    """Return the surrounding glass in `mask` pixels, extended past the image edges, and the stride it was traced at.

    The arguments are those of `find_surrounding_glass`. The result is cached per mask, for the rim depth slider.
    """
    if mask not in _outline_cache:
        labels, scale = read_mask_sample(mask, _OUTLINE_SAMPLE_SIDE)
        # An exclusion creates no new surface, so excluded pixels are glass only where they are unstained.
        is_tissue = np.where(labels == 0, _resize_to_match(stained_mask, labels), labels != OTHER)
        cleft_width = _compute_cleft_width(mask, scale, labels)
        # Dust near the section would otherwise displace the outline.
        components, _ = label(maximum_filter(is_tissue, cleft_width // 4 + 1))
        is_dust = is_tissue & (np.bincount(components.ravel()) < cleft_width**2 / 2)[components]
        is_glass = np.pad(_find_exterior(~is_tissue | is_dust, cleft_width) & ~is_dust, _GLASS_PADDING, "edge")
        outlines = trace_outlines(is_glass.view(np.uint8), -_GLASS_PADDING, -_GLASS_PADDING, scale)
        _outline_cache[mask] = outlines.get(1, MultiPolygon()).simplify(0.75 * scale), scale
    return _outline_cache[mask]


def _resize_to_match(overview: Array, labels: Labels) -> Array:
    return np.asarray(Image.fromarray(overview).resize(labels.shape[::-1], Image.Resampling.NEAREST))


def _compute_cleft_width(mask: MaskStore, scale: float, labels: Labels) -> int:
    """Return the maximum width of a cleft, as an odd number of pixels of the sample `labels`."""
    pixel_size = mask.microns_per_pixel
    width = 2 * int((_MAX_CLEFT_MICRONS / pixel_size if pixel_size else _MAX_CLEFT_PIXELS) / scale / 2) + 1
    return max(min(width, max(labels.shape) // 2 * 2 + 1), 3)


def _find_exterior(is_clear: Array, width: int, margin: int = 0) -> Array:
    """Return the part of `is_clear` that a square of side `width` can sweep from outside, dilated by `margin`."""
    if not (eroded := erode_image(np.pad(is_clear, width, "edge"), width // 2)).any():
        return np.zeros_like(is_clear)
    components, _ = label(eroded)
    border_ids = np.unique(np.concatenate([components[0], components[-1], components[:, 0], components[:, -1]]))
    exterior = dilate_image(np.isin(components, border_ids[border_ids > 0], kind="table"), width // 2 + margin)
    return np.asarray(exterior[width:-width, width:-width])
