"""The saturation, gamma and Reinhard corrections of one section, each fitted to the output of the one before."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from napari_noisyseg.arrays import Array, Rgb
from napari_noisyseg.preprocessing.colour_transform import ColourTransform, apply_colour_table
from napari_noisyseg.preprocessing.tone import (
    FADED_DENSITY_RATIO,
    adjust_saturation,
    apply_gamma,
    compute_typical_density_range,
    estimate_gamma,
    estimate_saturation_factor,
)
from napari_noisyseg.preprocessing.white_point import estimate_white_point
from napari_noisyseg.registry import STAINS
from napari_noisyseg.stains.colours import ColourHistogram
from napari_noisyseg.stains.statistics import StainStatistics


def fit_colour_corrections(
    transform: ColourTransform,
    statistics: StainStatistics,
    pixels: list[Rgb],
    overview: Rgb,
    stain: str | None,
    reinhard_table: Array | None,
) -> tuple[ColourTransform, StainStatistics, bool]:
    """Return `transform` with its corrections, `statistics` after them, and whether the dyes are too pale to restore.

    Args:
        transform: The transform that gave `pixels` and `overview`.
        statistics: Those of `pixels`.
        pixels: The sampled colours, as (..., 3) arrays.
        overview: The whole slide, from which Reinhard's normalisation takes a new white point.
        stain: The stain's name, if it is known.
        reinhard_table: (colour bin, 3): Reinhard's normalisation, or None.
    """
    white_point, is_faded = transform.white_point, False

    def add_correction(correct_colours: Callable[[Rgb], Rgb]) -> None:
        nonlocal pixels, transform, statistics
        pixels = [correct_colours(rgb.reshape(1, -1, 3)) for rgb in pixels if rgb.size]
        transform = replace(transform, colour_corrections=(*transform.colour_corrections, correct_colours))
        statistics = replace(statistics, histogram=ColourHistogram.from_pixels(pixels))

    if statistics.has_tissue:
        posteriors = statistics.prediction.compute_posteriors()
        may_be_dull = stain is None or STAINS[stain].restores_saturation
        if may_be_dull and (factor := estimate_saturation_factor(pixels, statistics.profile, posteriors)) > 1:
            transform = replace(transform, is_saturation_corrected=True)
            add_correction(partial(adjust_saturation, white_point=white_point, factor=factor))
        density, typical_range = statistics.profile.mean_density, compute_typical_density_range(posteriors)
        if not typical_range[0] <= density <= typical_range[1]:
            is_faded = bool(density < FADED_DENSITY_RATIO * typical_range[0])
            gamma = estimate_gamma(statistics.histogram, white_point, typical_range)
            add_correction(partial(apply_gamma, white_point=white_point, gamma=gamma))
    if reinhard_table is not None:
        add_correction(partial(apply_colour_table, table=reinhard_table))
        for correct_colours in transform.colour_corrections:
            overview = correct_colours(overview)
        # Normalising removes the lamp's colour, so any strong tint now counts as dye.
        white_point = estimate_white_point([overview])
        transform = replace(transform, white_point=white_point)
        statistics = replace(statistics, white_point=white_point)
    return transform, statistics, is_faded
