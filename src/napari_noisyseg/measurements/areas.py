"""Pixel counts by region."""

__lazy_modules__ = ["shapely"]

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import shapely

from napari_noisyseg.arrays import Array
from napari_noisyseg.classes import OTHER, ClassSchema
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.inference.tiles import count_classes
from napari_noisyseg.labels.annotations import is_exclusion, is_override_region, rasterise_shapes
from napari_noisyseg.masks.pyramid import MASK_TILE_SIZE
from napari_noisyseg.masks.store import MaskStore
from napari_noisyseg.measurements.compartments import RIM_REGION
from napari_noisyseg.measurements.section import find_surrounding_glass
from napari_noisyseg.parallel import map_threaded
from napari_noisyseg.progress import Job, Progress
from napari_noisyseg.shapes.shape import Shape
from napari_noisyseg.tiling import Window

WHOLE_REGION, REST_REGION = "all", "rest"


class RegionArea(NamedTuple):
    pixel_counts: Sequence[int]  # Per class, from class 1.
    section_pixel_counts: Sequence[float]  # The same, without the glass around the section.


def group_regions_by_name(regions: Sequence[Shape]) -> dict[str, list[Shape]]:
    """Group the measurable `regions` by case-insensitive name, which defaults to the label and then to a number."""
    shapes_by_name: dict[str, list[Shape]] = {}
    spellings: dict[str, str] = {}
    measurable = [region for region in regions if not (is_exclusion(region) or is_override_region(region))]
    for number, region in enumerate(measurable, 1):
        name = region.name.strip() or region.label.strip() or f"region {number}"
        if name.casefold() == WHOLE_REGION:
            raise NoisysegError(f"A region cannot be named '{WHOLE_REGION}', which means the whole image. Rename it.")
        shapes_by_name.setdefault(spellings.setdefault(name.casefold(), name), []).append(region)
    return shapes_by_name


def measure_areas(
    mask: MaskStore,
    schema: ClassSchema,
    pixel_counts: Sequence[int],
    regions: Sequence[Shape],
    stained_mask: Array,
    rim: Sequence[Shape] | None = None,
) -> Job[dict[str, RegionArea]]:
    """Return the class areas in `mask` of the whole image, each named region, the rest and the rim.

    Args:
        pixel_counts: Pixels per class of `schema` in the whole mask, from class 1.
        regions: Shapes in pixel coordinates. One named `rest` replaces the computed rest.
        stained_mask: Boolean overview, at any scale, that is false on glass.
        rim: Shapes that are excluded from every other area, or None for no rim entry.
    """
    shapes_by_name = group_regions_by_name(regions)
    folded_names = {name.casefold() for name in shapes_by_name}
    if rim is not None and RIM_REGION in folded_names:
        raise NoisysegError(f"A region cannot be named '{RIM_REGION}' when the rim is trimmed. Rename it.")

    def rasterise_regions(window: Window, scale: float) -> dict[str, Array]:
        in_rim = rasterise_shapes(rim or (), window, scale)
        masks = {name: rasterise_shapes(shapes, window, scale) & ~in_rim for name, shapes in shapes_by_name.items()}
        if shapes_by_name and REST_REGION not in folded_names:
            masks[REST_REGION] = ~in_rim & ~np.logical_or.reduce(list(masks.values()))
        return {WHOLE_REGION: ~in_rim} | masks | ({} if rim is None else {RIM_REGION: in_rim})

    def count_tile(tile: Window) -> tuple[Array, dict[str, Array]]:
        labels, class_count, masks = mask.levels[0][tile.slices], len(mask.classes), rasterise_regions(tile, 1)
        counts = {name: np.array(count_classes(labels * in_region, class_count)) for name, in_region in masks.items()}
        return np.array(count_classes(labels, class_count)), counts

    totals = {name: np.zeros(len(pixel_counts), np.int64) for name in rasterise_regions(Window(0, 0, 1, 1), 1)}
    tiles = _find_intersecting_tiles(mask, list(chain(*shapes_by_name.values(), rim or ())))
    unread_counts = np.array(pixel_counts)
    for done, (tile_counts, region_counts) in enumerate(map_threaded(count_tile, tiles), 1):
        totals = {name: totals[name] + region_counts[name] for name in totals}
        unread_counts -= tile_counts
        yield Progress("Measuring the regions", done, len(tiles))
    for name in {WHOLE_REGION, REST_REGION} & set(totals) - set(shapes_by_name):
        totals[name] += unread_counts

    section_totals = {name: counts.astype(float) for name, counts in totals.items()}
    if schema.has_roles:
        sample, is_glass, scale = find_surrounding_glass(mask, stained_mask)
        for name, in_region in rasterise_regions(Window.from_shape(sample.shape), scale).items():
            if (is_other := in_region & (sample == OTHER)).any():
                section_totals[name][OTHER - 1] *= 1 - is_glass[is_other].mean()
    return {name: RegionArea(totals[name].tolist(), section_totals[name].tolist()) for name in totals}


def _find_intersecting_tiles(mask: MaskStore, shapes: Sequence[Shape]) -> list[Window]:
    if not shapes:
        return []
    tiles = list(Window.from_shape(mask.shape).iter_tiles(MASK_TILE_SIZE))
    top, left, bottom, right = np.transpose(tiles)
    tree = shapely.STRtree(shapely.box(left, top, right, bottom))
    return [tiles[index] for index in np.unique(tree.query([shape.geometry for shape in shapes], "intersects")[1])]
