"""One pass over a slide: its illumination, its artefacts, where its tissue lies, and a sample of its colours."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain
from math import ceil
from typing import Protocol

import numpy as np

from napari_noisyseg.arrays import Array, Rgb
from napari_noisyseg.parallel import map_threaded
from napari_noisyseg.preprocessing.colour_corrections import fit_colour_corrections
from napari_noisyseg.preprocessing.colour_transform import (
    MAX_UNSCANNED_VALUE,
    UNSCANNED_MARGIN,
    ColourTransform,
    apply_colour_table,
    find_unscanned_mask,
)
from napari_noisyseg.preprocessing.illumination import (
    CORRECTED_GLASS_LEVEL,
    IlluminationCorrection,
    estimate_falloff,
    estimate_glass_colour,
)
from napari_noisyseg.preprocessing.quality import QualityMetrics, compute_blurred_fraction
from napari_noisyseg.preprocessing.sections import find_section_map
from napari_noisyseg.preprocessing.tissue_map import TissueMap, select_sample_tiles
from napari_noisyseg.preprocessing.white_point import estimate_white_point
from napari_noisyseg.progress import Job, Progress
from napari_noisyseg.slides.overview import read_overview
from napari_noisyseg.slides.resampling import compute_scaled_shape, read_scaled_window
from napari_noisyseg.slides.slide import Slide
from napari_noisyseg.stains.colours import ColourHistogram
from napari_noisyseg.stains.stain_encoders import sample_neighbourhoods
from napari_noisyseg.stains.statistics import StainStatistics
from napari_noisyseg.tiling import Window

_OVERVIEW_SIZE = 1024
_SECTION_TILE_BUDGET = 96
"""Sample tiles to divide among the sections."""
_MAX_FIELD_PIXELS = 30_000_000
"""A larger image is stitched from many fields, so its corners are no darker than its centre."""

type RegionRasteriser = Callable[[Window, float], Array]
"""Returns which pixels of a window, on a grid of the given scale, some shapes cover."""


def _create_empty_mask(window: Window, scale: float) -> Array:
    return np.zeros(window.shape, bool)


@dataclass(frozen=True)
class AnalysisOverrides:
    """The user's regions that override the analysis."""

    rasterise_exclusions: RegionRasteriser = _create_empty_mask
    rasterise_tissue: RegionRasteriser = _create_empty_mask
    """Regions in which no pixel is an artefact."""
    glass_window: Window | None = None
    """On the finest level."""


class ArtefactDetector(Protocol):
    """Each method takes a slide's overview, and returns (height, width) booleans of the same size."""

    def detect_overlays(self, overview: Rgb) -> Array:
        """Return what is brighter than the glass. It is called first, since that would distort `white_point`."""

    def detect_artefacts(self, overview: Rgb, white_point: Array, read_patch: Callable[[int, int], Rgb]) -> Array:
        """Return every other artefact. `read_patch(row, column)` gives the working grid around an overview pixel."""

    def detect_folds(self, overview: Rgb, white_point: Array, exclusion_mask: Array) -> Array | None:
        """Return the folds outside `exclusion_mask`, or None. They are flagged and still measured."""


@dataclass(frozen=True, eq=False)
class SlideAnalysis:
    """It holds neither the slide nor RGB pixels, so it is small enough to cache and to send to a worker."""

    colour_transform: ColourTransform
    tissue_map: TissueMap
    stain_statistics: StainStatistics
    quality: QualityMetrics
    sections: tuple["SlideAnalysis", ...] = ()
    """One for each index of `tissue_map.section_map`, with that section's own colours."""


def compute_overview_scale(slide: Slide) -> int:
    """Return the finest pixels a side in one pixel of the overview that `slide` is analysed on."""
    return int(2 ** max(ceil(np.log2(max(slide.shape) / _OVERVIEW_SIZE)), 0))


def analyse_slide(
    slide: Slide,
    scale: float,
    overrides: AnalysisOverrides,
    *,
    is_trichrome: bool,
    detector: ArtefactDetector | None,
    stain: str | None = None,
    reinhard_table: Array | None = None,
) -> Job[SlideAnalysis]:
    """Analyse `slide` for a model that sees it at `scale` finest pixels a side.

    Args:
        slide: The image.
        scale: Finest pixels a side in one pixel of the working grid.
        overrides: The user's regions. Exclusions change no colour statistic, and so no pixel's class.
        is_trichrome: Whether the image is a collagen stain on glass. Otherwise all of it is tissue.
        detector: Finds artefacts. With None, the ICC profile, illumination and tone are not corrected either.
        stain: The stain's name, if it is known.
        reinhard_table: (colour bin, 3): Reinhard's normalisation, fitted to an earlier analysis.
    """
    overview_scale = compute_overview_scale(slide)
    overview = yield from read_overview(slide, overview_scale)
    bounds, grid = Window.from_shape(overview.shape), Window.from_shape(compute_scaled_shape(slide, scale))
    stained_mask = tissue_mask = np.ones(bounds.shape, bool)
    if detector:
        transform, artefact_mask = _fit_illumination(slide, scale, overview, overrides, detector)
    else:
        white_point = np.full(3, 255, np.float32)
        if is_trichrome:
            white_point = estimate_white_point([apply_colour_table(overview, reinhard_table)])
        transform, artefact_mask = (
            ColourTransform(slide.shape, white_point, is_trichrome, input_table=reinhard_table),
            None,
        )
    overview = transform.transform_pixels(overview, bounds, overview_scale, artefact_mask)
    if is_trichrome:
        transmittance = reduce(np.minimum, (overview[..., index] / transform.white_point[index] for index in range(3)))
        stained_mask, tissue_mask = transmittance < 0.95, transmittance < 0.8
    mask_scale, exclusion_mask = overview_scale / scale, overrides.rasterise_exclusions(bounds, overview_scale)
    tiles = select_sample_tiles(grid, tissue_mask, mask_scale)
    training_tiles = (
        select_sample_tiles(grid, tissue_mask & ~exclusion_mask, mask_scale) if exclusion_mask.any() else tiles
    )
    section_map = find_section_map(tissue_mask, mask_scale) if detector else None
    tissue_map = TissueMap(overview_scale, stained_mask, artefact_mask, training_tiles, section_map)
    section_count = 0 if section_map is None else int(section_map.max()) + 1
    section_tiles = [
        select_sample_tiles(grid, tissue_mask & (section_map == index), mask_scale)[
            : max(_SECTION_TILE_BUDGET // section_count, 3)
        ]
        for index in range(section_count)
    ]

    def read_tile(tile: Window) -> Rgb:
        # A margin lets the sliver of an unscanned area at the tile's edge be recognised.
        padded = tile.expand(UNSCANNED_MARGIN).clip_to(grid)
        rgb, mask = read_scaled_window(slide, padded, scale), tissue_map.rasterise_artefacts(padded, scale)
        return transform.transform_pixels(rgb, padded, scale, mask)[tile.to_relative(padded).slices]

    tile_pixels: dict[Window, Rgb] = {}
    unique_tiles = list(dict.fromkeys(chain(tiles, *section_tiles)))
    for tile, rgb in zip(unique_tiles, map_threaded(read_tile, unique_tiles), strict=True):
        tile_pixels[tile] = rgb
        yield Progress("Sampling the tissue", len(tile_pixels), len(unique_tiles))
    # Clefts too thin for the overview may be the only glass there is.
    may_hide_glass = is_trichrome and overview_scale > scale and not overrides.glass_window
    if may_hide_glass and (not detector or stained_mask.mean() > 0.98):
        images = [overview, *(tile_pixels[tile] for tile in tiles)]
        valid_masks = [np.ones(image.shape[:2], bool) for image in images]
        white_point = estimate_glass_colour(images, valid_masks) if detector else estimate_white_point(images)
        transform = replace(transform, white_point=white_point)
    white_point = transform.white_point
    measured_samples = [tile_pixels[tile] for tile in tiles if overrides.rasterise_exclusions(tile, scale).mean() < 0.5]
    quality = QualityMetrics(
        compute_blurred_fraction(measured_samples, white_point)
        if is_trichrome and scale >= 1 and measured_samples
        else 0,
        has_folds=detector is not None and detector.detect_folds(overview, white_point, exclusion_mask) is not None,
    )

    def analyse_colours(tiles: Sequence[Window], section_index: int | None) -> SlideAnalysis:
        samples = [tile_pixels[tile] for tile in tiles]
        masks = [
            np.broadcast_to(
                section_index is not None and tissue_map.rasterise_sections(tile, scale) != section_index, tile.shape
            )
            for tile in tiles
        ]
        pixels = [_drop_pixels(rgb[::2, ::2], mask[::2, ::2]) for rgb, mask in zip(samples, masks, strict=True)]
        neighbourhoods = sample_neighbourhoods(samples, white_point, masks)
        statistics = StainStatistics(ColourHistogram.from_pixels(pixels), white_point, neighbourhoods)
        if not detector:
            return SlideAnalysis(transform, tissue_map, statistics, quality)
        corrected, statistics, is_faded = fit_colour_corrections(
            transform, statistics, pixels, overview, stain, reinhard_table
        )
        return SlideAnalysis(corrected, tissue_map, statistics, replace(quality, is_faded=is_faded))

    sections = tuple(map(analyse_colours, section_tiles, range(section_count)))
    return replace(analyse_colours(tiles, None), sections=sections)


def _fit_illumination(
    slide: Slide, scale: float, overview: Rgb, overrides: AnalysisOverrides, detector: ArtefactDetector
) -> tuple[ColourTransform, Array | None]:
    """Return the transform that corrects the illumination, and the overview's artefact mask."""
    bounds, overview_scale = Window.from_shape(overview.shape), compute_overview_scale(slide)
    to_srgb: Callable[[Rgb], Rgb] = slide.to_srgb or np.asarray
    overview = to_srgb(overview)
    candidate_mask, unscanned_mask = ~overrides.rasterise_tissue(bounds, overview_scale), find_unscanned_mask(overview)
    artefact_mask = detector.detect_overlays(overview) & candidate_mask
    # A black border must not shift the grid of blocks from which the glass is estimated.
    scanned = _find_scanned_box(overview).slices if unscanned_mask is not None else bounds.slices
    white_point = estimate_glass_colour([overview[scanned]], [~artefact_mask[scanned]])
    if overrides.glass_window and (glass := overrides.glass_window.clip_to(Window.from_shape(slide.shape))).area:
        white_point = np.median(to_srgb(slide.levels[0][glass.slices]), (0, 1)).clip(1)

    def read_patch(row: int, column: int) -> Rgb:
        y, x = (int((index + 0.5) * overview_scale / scale) for index in (row, column))
        return to_srgb(read_scaled_window(slide, Window(y, x, y, x).expand(5), scale))

    artefact_mask |= detector.detect_artefacts(overview, white_point, read_patch) & candidate_mask
    valid_mask = ~artefact_mask if unscanned_mask is None else ~artefact_mask & ~unscanned_mask
    is_single_field = slide.pixel_count <= _MAX_FIELD_PIXELS and not overrides.glass_window
    falloff = estimate_falloff(overview, valid_mask) if is_single_field else np.zeros(3, np.float32)
    if falloff.any():
        flattened = IlluminationCorrection(np.full(3, 255), falloff).correct_image(overview, bounds, bounds.shape)
        white_point = estimate_glass_colour([flattened], [valid_mask]) * 255 / CORRECTED_GLASS_LEVEL
    illumination = IlluminationCorrection.create_if_needed(white_point := white_point.astype(np.float32), falloff)
    white_point = np.full(3, CORRECTED_GLASS_LEVEL, np.float32) if illumination else white_point
    transform = ColourTransform(
        slide.shape, white_point, is_trichrome=True, to_srgb=slide.to_srgb, illumination=illumination
    )
    return transform, artefact_mask if artefact_mask.any() else None


def _find_scanned_box(overview: Rgb) -> Window:
    """Return the bounding box of the pixels of `overview` that are not black, or all of it if none is."""
    is_scanned = overview.max(-1) > MAX_UNSCANNED_VALUE
    rows, columns = is_scanned.any(1), is_scanned.any(0)
    return Window(
        int(rows.argmax()),
        int(columns.argmax()),
        len(rows) - int(rows[::-1].argmax()),
        len(columns) - int(columns[::-1].argmax()),
    )


def _drop_pixels(rgb: Rgb, mask: Array) -> Rgb:
    return rgb[~mask] if mask.any() else rgb
