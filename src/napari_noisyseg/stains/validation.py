"""Checks that an image shows the stain that it will be measured as."""

__lazy_modules__ = ["scipy.ndimage"]

from collections.abc import Sequence
from math import ceil
from statistics import fmean

import numpy as np
from scipy.ndimage import minimum_filter

from napari_noisyseg.arrays import Array, Rgb
from napari_noisyseg.classes import FIBROSIS, OTHER, PARENCHYMA
from napari_noisyseg.errors import SlideError, UnknownStainError
from napari_noisyseg.flags import Flag, FlagCode
from napari_noisyseg.registry import STAINS, UNSUPPORTED_STAINS
from napari_noisyseg.stains.classifier import StainPrediction, select_stain
from napari_noisyseg.stains.colour_profile import MIN_TISSUE_PIXEL_COUNT, count_tissue_pixels
from napari_noisyseg.stains.colours import ColourHistogram
from napari_noisyseg.stains.dyes import Dyes, classify_colours
from napari_noisyseg.stains.statistics import StainStatistics

_DARK_IMAGE_MESSAGE = "The image is mostly black or dark, like fluorescence or polarised light. Use a brightfield scan."
_MIN_CONFIDENCE = 0.85
"""The posterior under which a stain is not selected without asking, and an image that is measured as it is flagged."""
_OTHER_STAIN_PROBABILITY, _UNSUPPORTED_PROBABILITY = 0.9, 0.7
"""Those at which an image is refused: as another measurable stain, and as one that cannot be measured."""


def select_unambiguous_stain(predictions: Sequence[StainPrediction]) -> str:
    """Return `select_stain(predictions)`. Raise `UnknownStainError` unless the evidence is overwhelming."""
    stain = select_stain(predictions)
    stained = [prediction for prediction in predictions if prediction.is_stained]
    if not stained:
        return stain
    # The images of another stain are refused one by one, and say nothing about this one.
    selected = sorted(stained, key=lambda prediction: -prediction.compute_posteriors()[stain])[: ceil(len(stained) / 2)]
    posteriors = {
        name: fmean(prediction.compute_posteriors()[name] for prediction in selected)
        for name in selected[0].probabilities
    }
    # Red collagen among green cells has the colours of red cells among green collagen.
    red, green, _ = np.median([prediction.dyes[stain].cell_density for prediction in selected], axis=0)
    if posteriors[stain] >= _MIN_CONFIDENCE and not (red > 0.5 and red > 1.5 * green):
        return stain
    alternative = _get_alternative(posteriors, stain)
    if alternative in STAINS or posteriors[stain] >= _MIN_CONFIDENCE:
        titles = " and ".join(other.title for other in STAINS.values())
        reason = f"The colours fit both {titles}, which give opposite answers."
    else:
        reason = f"The stain may be {alternative}, in which fibrosis cannot be measured."
    options = " or ".join(f"--stain {name}" for name in STAINS)
    raise UnknownStainError(f"{reason} Nothing was measured. Name the stain yourself, with {options}.")


def _get_alternative(posteriors: dict[str, float], stain: str) -> str:
    return max((name for name in posteriors if name != stain), key=posteriors.__getitem__)


def check_stain(statistics: StainStatistics, stain: str) -> list[Flag]:
    """Return flags if `statistics` fit `stain` poorly. Raise `SlideError` if they clearly show something else."""
    if not statistics.has_tissue:
        return []
    check_brightfield(statistics)
    probabilities, posteriors = statistics.prediction.probabilities, statistics.prediction.compute_posteriors()
    alternative = _get_alternative(posteriors, stain)
    probability = min(probabilities[alternative], posteriors[alternative])
    if alternative in STAINS and probability > _OTHER_STAIN_PROBABILITY:
        raise SlideError(
            f"The image looks like {STAINS[alternative].title}, not {STAINS[stain].title}. A study has one stain, "
            f"so measure it apart from the others, as {STAINS[alternative].title}."
        )
    if probability > _UNSUPPORTED_PROBABILITY and any(
        other.is_rejected and other.title == alternative for other in UNSUPPORTED_STAINS
    ):
        raise SlideError(
            f"The image looks like {alternative}, in which cells and collagen share a dye. Use a section in "
            f"{' or '.join(other.title for other in STAINS.values())}, or draw boxes with classes of your own. "
        )
    # The prior alone, that a field of pure collagen is rare, does not clear an image.
    if posteriors[stain] >= _MIN_CONFIDENCE and probabilities[stain] >= 1 - _MIN_CONFIDENCE:
        return []
    if alternative in STAINS:
        # The two stains would swap collagen and cells.
        return [Flag(FlagCode.AMBIGUOUS_STAIN, (STAINS[alternative].title,))]
    return [Flag(FlagCode.UNLIKELY_STAIN, (alternative, STAINS[stain].title))]


def check_background(overview: Rgb, artefact_mask: Array | None) -> None:
    """Raise `SlideError` if `overview` shows thin strands on a dark ground, and not an eyepiece's solid field.

    The ground is `artefact_mask`, or else what is dark grey where the brightest pixels are a saturated colour.
    """
    ground = artefact_mask
    if ground is None or ground.mean() < 0.4:
        planes = np.moveaxis(overview[::2, ::2], 2, 0).astype(np.float32, order="C")
        value, chroma = planes.max(0), np.ptp(planes, axis=0)
        peak = np.quantile(value[::2, ::2], 0.99)
        # In brightfield, the brightest pixels are the least coloured.
        if np.median((chroma / value.clip(1))[value >= peak]) < 0.4:
            return
        ground = (value < 0.4 * peak) & (chroma < 0.45 * value + 6)
    if ground.mean() >= 0.4 and minimum_filter(~ground, max(ground.shape) // 20).sum() <= 0.4 * (~ground).sum():
        raise SlideError(_DARK_IMAGE_MESSAGE)


def check_brightfield(statistics: StainStatistics) -> None:
    """Raise `SlideError` if `statistics` are those of a greyscale or mostly black image."""
    colours, tissue = statistics.histogram.colours, count_tissue_pixels(statistics.histogram, statistics.white_point)
    if np.average(np.ptp(colours, axis=0) <= 4, weights=tissue) > 0.95:
        raise SlideError("The image is greyscale, and collagen is told from cells by colour. Use the colour scan.")
    if np.average(colours.max(0) < 40, weights=tissue) > 0.5:
        raise SlideError(_DARK_IMAGE_MESSAGE)


def count_class_pixels(histogram: ColourHistogram, white_point: Array, dyes: Dyes) -> Array:
    """Return the pixel counts of cells, collagen and other in `histogram`, by `classify_colours`."""
    return np.bincount(classify_colours(histogram.colours, white_point, dyes), histogram.counts, OTHER + 1)[PARENCHYMA:]


def compute_collagen_fraction(histogram: ColourHistogram, white_point: Array, dyes: Dyes) -> float:
    """Return collagen's fraction of the tissue in `histogram`, by `classify_colours`."""
    cells, collagen, _ = count_class_pixels(histogram, white_point, dyes)
    return float(collagen / max(cells + collagen, 1))


def compute_class_transmittance(histogram: ColourHistogram, white_point: Array, dyes: Dyes) -> list[list[float] | None]:
    """Return the mean RGB transmittance of cells and of collagen in `histogram`; None for a class with few pixels."""
    labels, counts = classify_colours(histogram.colours, white_point, dyes), histogram.counts
    min_count = max(0.05 * counts[labels != OTHER].sum(), MIN_TISSUE_PIXEL_COUNT)
    weights = [counts * (labels == tissue) for tissue in (PARENCHYMA, FIBROSIS)]
    return [
        (histogram.colours @ weight / weight.sum() / white_point).round(3).tolist()
        if weight.sum() >= min_count
        else None
        for weight in weights
    ]


def is_staining_outlier(staining: list[list[float] | None], training_stainings: list[list[list[float] | None]]) -> bool:
    """Return whether a class's transmittance in `staining` is far from all of its values in `training_stainings`."""
    for index, colour in enumerate(staining):
        references = [other for slide in training_stainings if (other := slide[index]) is not None]
        if colour is not None and references and np.linalg.norm(np.subtract(references, colour), axis=1).min() > 0.25:
            return True
    return False
