"""Artefacts in an overview: labels, scale bars, frames, dark surrounds, bubbles, edges and ink.

Each is identified by a property that tissue never has: an exact outline, no colour, or no texture.
"""

import numpy as np
from PIL import Image

from napari_noisyseg.arrays import Array, Rgb
from napari_noisyseg.morphology import (
    compute_ring_mask,
    dilate_image,
    erode_image,
    iter_connected_components,
    upsample_mask,
)
from napari_noisyseg.stains.colour_profile import compute_density_planes, compute_network_densities
from napari_noisyseg.structures.rules.blots import detect_blots
from napari_noisyseg.structures.rules.bubbles import detect_bubbles_and_edges
from napari_noisyseg.structures.rules.pen import TextureSampler, detect_ink
from napari_noisyseg.tiling import Window

_MIN_WHITE_LEVEL = 249
_MIN_BAR_LENGTH, _MIN_LINE_LENGTH = 24, 60
"""In pixels of the overview."""
_DARK_FIELD_FRACTION = 0.4
"""Of the image. Tissue is never black over a larger fraction."""
_DENSITY_UNIT = 64
"""A density of 1, where densities are bytes."""


def _has_straight_edge(mask: Array) -> bool:
    """Return whether `mask` has one. Few images do, and this is far faster than testing every component."""
    sides = (mask[3:] ^ mask[:-3], 1), (mask[:, 3:] ^ mask[:, :-3], 0)
    return any(erode_image(side, _MIN_BAR_LENGTH // 3, (axis,)).any() for side, axis in sides)


def detect_white_overlays(rgb: Rgb) -> Array:
    """Return the mask of pure white boxes, bars and borders in `rgb`, which would be mistaken for glass."""
    red, green, blue = np.array(Image.fromarray(rgb).split())
    white = np.minimum(np.minimum(red, green), blue) >= _MIN_WHITE_LEVEL - 6
    artefacts, bounds = np.zeros(white.shape, bool), Window.from_shape(white.shape)
    if not _has_straight_edge(white):
        return artefacts
    is_pure = red.astype(np.uint16) + green + blue >= 3 * _MIN_WHITE_LEVEL
    for box, component in iter_connected_components(white, _MIN_BAR_LENGTH):
        around = box.expand(3).clip_to(bounds)
        sides = [component[:2].any(0), component[-2:].any(0), component[:, :2].any(1), component[:, -2:].any(1)]
        is_box = min(side.mean() for side in sides) > 0.9 and min(box.shape) >= 3
        # Straight sides that are the image's own edges are no evidence.
        if is_box and around != box and box.area < 0.3 * bounds.area and is_pure[box.slices][component].mean() > 0.8:
            artefacts[around.slices] = True
    # A border is whole rows or columns, and ends in a straight edge.
    for rotation in range(4):
        fractions = np.rot90(white, rotation).mean(1)
        width = int(np.argmax(fractions < 0.97))
        ends_sharply = fractions[min(width + 2, len(fractions) - 1)] < 0.5
        if width and ends_sharply and np.rot90(is_pure, rotation)[:width].mean() > 0.8:
            np.rot90(artefacts, rotation)[: width + 2] = True
    return artefacts


def detect_dark_artefacts(rgb: Rgb, white_point: Array, sample_texture: TextureSampler) -> Array:
    """Return the mask of the artefacts darker than `white_point`. `sample_texture` takes a pixel of `rgb`."""
    halved = compute_density_planes(rgb, white_point, 2)
    mask = detect_ink(halved, lambda y, x: sample_texture(2 * y, 2 * x)) | detect_bubbles_and_edges(halved)
    mask |= detect_blots(halved)
    return np.asarray(_detect_grey_artefacts(rgb, white_point) | upsample_mask(mask, 2, rgb.shape))


def _detect_grey_artefacts(rgb: Rgb, white_point: Array) -> Array:
    densities = compute_network_densities(np.tile(np.arange(256), (3, 1)), white_point)
    table = (_DENSITY_UNIT * densities).clip(0, 255).round().astype(int)
    planes = np.array(Image.fromarray(rgb).point(table.ravel().tolist()).split())
    density, minimum = planes.sum(0, np.uint16) // 3, planes.min(0)
    grey = (planes.max(0) - minimum < int(0.08 * _DENSITY_UNIT) + density // 8) & (density > int(0.35 * _DENSITY_UNIT))
    # Near black, a lamp's tint is all the colour there is.
    grey |= minimum > table[white_point.argmax(), int(0.15 * white_point.max())]
    artefacts, bounds = np.zeros(grey.shape, bool), Window.from_shape(grey.shape)
    black = grey & (density > int(1.2 * _DENSITY_UNIT))
    # A dark background may be fragmented, as by the strands of a polarised image.
    if black.mean() > _DARK_FIELD_FRACTION:
        artefacts |= black
    for box, component in iter_connected_components(black, _MIN_BAR_LENGTH) if _has_straight_edge(black) else ():
        length, thickness = max(box.shape), min(box.shape)
        filled = component.mean(int(box.shape[1] == length))
        # A scale bar, with or without ticks at its ends, has full lines and nearly empty ones. Its text is near it.
        is_straight = (filled > 0.95).sum() >= max(2, ((filled > 0.3) & (filled <= 0.95)).sum())
        if is_straight and thickness < length / 3:
            near = box.expand(max(length // 2, 32)).clip_to(bounds)
            artefacts[near.slices] |= black[near.slices]
    for box, component in iter_connected_components(grey, _MIN_LINE_LENGTH, margin=5):
        # Grey tissue is in scattered specks, and never in a long clean line or a wide flat area.
        values, inside = density[box.slices].astype(np.int16), erode_image(component, 2)
        sides = component.any(1).sum(), component.any(0).sum()
        if inside.sum() > component.sum() / 2:
            gradient = abs(np.diff(values, prepend=values[:, :1]))
            is_flat = np.median(gradient[inside]) < 0.05 * np.median(values[inside])
            # Nuclei in a dark image are flat too, but they are rounded and lie within tissue.
            at_border = component[[0, -1]].sum() + component[:, [0, -1]].sum() > 2 * _MIN_LINE_LENGTH
            ring = compute_ring_mask(component, 3, 5)
            on_glass = (values[ring] < 0.15 * _DENSITY_UNIT).sum() > ring.sum() / 2
            if is_flat and (at_border or on_glass or component.sum() > 0.9 * np.prod(sides)):
                artefacts[box.slices] |= component
        is_thin = component.sum() < 0.25 * np.prod(sides) or min(sides) < max(sides) / 10
        is_line = is_thin and max(sides) >= 2 * _MIN_LINE_LENGTH
        if is_line and (component & ~erode_image(component, 1)).sum() < 9 * np.hypot(*sides):
            artefacts[box.slices] |= component
    return dilate_image(artefacts, 3)
