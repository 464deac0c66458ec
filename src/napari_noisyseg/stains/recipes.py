"""Each stain's colour distribution across labs, as optical densities in red, green and blue.

The simulation samples these, so they are the only stain colours that the shipped networks were trained on.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from napari_noisyseg.arrays import Array

_ZERO_DENSITY = np.zeros(3)


class StainColours(NamedTuple):
    cells: Array
    collagen: Array
    nuclei: Array
    blood: Array
    """Of structures that take only the cells' dye: red cells, casts and contracted fibres."""
    collagen_counterstain: Array = _ZERO_DENSITY
    """The cells' dye that collagen holds however faint it is itself, such as picric acid."""
    hue_variation: float = 1
    """Scales how far the cells' hue varies toward collagen's within one slide."""
    sheath_fading: float = 0
    """The fraction of its dye that thin collagen lacks."""


type ColourSampler = Callable[[np.random.Generator], StainColours]
_BLACK_DENSITY = 0.85


def _sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    """Sample a stain strength, which varies multiplicatively, from `low` to `high`."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _sample_or_zero(rng: np.random.Generator, high: float, probability: float = 0.6) -> float:
    return float(rng.uniform(0, high)) if rng.random() < probability else 0.0


def _scale_to_peak(colour: Array, density: float) -> Array:
    """Scale `colour` so that its darkest channel has `density`, unless it would then be black, as no stain is."""
    return np.asarray(colour * min(density / colour.max(), _BLACK_DENSITY / max(colour.min(), 0.01)))


def _sample_haematoxylin(rng: np.random.Generator) -> Array:
    """Sample a colour between alum's blue-purple and iron's brown-black."""
    return rng.uniform((0.55, 1, 0.42), (1.0, 1, 0.95))


def sample_masson_colours(rng: np.random.Generator) -> StainColours:
    """Sample red cells and blue or green collagen from `rng`. Each takes up some of the other's dye."""
    while True:
        red = np.array([rng.triangular(0.02, 0.08, 0.42), 1, rng.uniform(0.28, 0.6 if rng.random() < 0.45 else 1.2)])
        bounds = ((1, 0.2, 0.22), (1, 0.6, 0.7)) if rng.random() < 0.18 else ((1, 0.5, 0.03), (1, 1, 0.42))
        blue = rng.uniform(*bounds)
        cells, collagen = red + _sample_or_zero(rng, 1.0) * blue, blue + _sample_or_zero(rng, 0.5, 0.5) * red
        # Beyond this ratio, the two are indistinguishable.
        if cells[0] / cells[1] < min(0.75, collagen[0] / collagen[1] / 1.5):
            break
    # Haematoxylin leaves a little grey in all cytoplasm.
    peak = _sample_log_uniform(rng, 0.35 if rng.random() < 0.7 else 1.2, 3.8)
    cells = _scale_to_peak(cells, peak) + rng.uniform(0.02, 0.09)
    depth = cells.max()
    collagen = _scale_to_peak(collagen, float(np.clip(depth * _sample_log_uniform(rng, 0.22, 1.5), 0.16, 2.8)))
    nuclear = _sample_haematoxylin(rng) + _sample_or_zero(rng, 2.5, 0.4) * red
    nuclei = _scale_to_peak(nuclear, depth**0.5 * rng.uniform(0.5, 1.6))
    return StainColours(
        cells, collagen, nuclei, _scale_to_peak(red, 1.3 * depth), sheath_fading=_sample_or_zero(rng, 0.4, 0.4)
    )


def sample_sirius_red_colours(rng: np.random.Generator) -> StainColours:
    """Sample red collagen from `rng`, counterstained with picric acid, Fast Green or only a nuclear stain."""
    red, variant = np.array([rng.triangular(-0.06, 0.04, 0.25), 1, rng.triangular(0.27, 0.42, 0.9)]), rng.random()
    if variant < 0.66:
        counter, depth = rng.uniform((0, 0.05, 1), (0.25, 0.45, 1)), _sample_log_uniform(rng, 0.1, 1.1)
        cells = counter + _sample_or_zero(rng, 1.6) ** 1.7 * red
        collagen = red + _sample_or_zero(rng, 0.7, 0.45) * counter
    elif variant < 0.79:
        counter, depth = rng.uniform((1, 0.15, 0.22), (1, 0.55, 1.3)), _sample_log_uniform(rng, 0.2, 1.5)
        cells, collagen = counter + _sample_or_zero(rng, 0.4) * red, red + _sample_or_zero(rng, 0.5) * counter
    else:
        counter, depth = rng.uniform((0.6, 0.6, 0.55), (1, 1, 1.1)), _sample_log_uniform(rng, 0.08, 0.4)
        cells, collagen = counter + _sample_or_zero(rng, 0.4) * red, red
    cells = _scale_to_peak(cells, depth)
    # The more red the cells hold, the darker collagen must be to stand out from them.
    min_depth = 0.45 + max(2.8 * cells[1] - 0.9 * cells[2] - 1.2 * cells[0], 0)
    max_depth = max(4 if variant < 0.79 else 1.8, 1.5 * min_depth)
    collagen = _scale_to_peak(collagen, _sample_log_uniform(rng, min_depth, max_depth))
    nuclear = rng.uniform((0.6, 0.8, 0.35), (1.2, 1, 1)) * _sample_or_zero(rng, 1.3, 0.55 if variant < 0.79 else 1)
    nuclei, counterstain = nuclear + cells * rng.uniform(0.2, 0.8), cells * _sample_or_zero(rng, 1.1)
    hue_variation = rng.uniform(0.1, 0.5) + min(cells[1] / cells.max(), 1) ** 2 / 2
    fading = _sample_or_zero(rng, 1) ** 0.5 * max(1 - 0.55 * min_depth / collagen[1], 0)
    return StainColours(
        cells, collagen, nuclei, _scale_to_peak(counter, 1.1 * depth), counterstain, hue_variation, fading
    )


def sample_haematoxylin_eosin_colours(rng: np.random.Generator) -> StainColours:
    """Sample H&E from `rng`: cells and collagen both take eosin."""
    eosin, nuclear = rng.uniform((0.05, 1, 0.25), (0.22, 1, 0.68)), rng.uniform((0.6, 1, 0.35), (0.98, 1, 0.62))
    depth = _sample_log_uniform(rng, 0.3, 1.3)
    cells = _scale_to_peak(eosin + rng.uniform(0.05, 1) ** 2 * 1.8 * nuclear, depth)
    collagen = _scale_to_peak(eosin + _sample_or_zero(rng, 0.25) * nuclear, depth * rng.uniform(0.5, 1.15))
    blood = _scale_to_peak(eosin + np.array([0, 0, 0.2]), 1.8 * depth)
    return StainColours(cells, collagen, nuclear * rng.uniform(0.8, 2), blood)


def sample_gomori_colours(rng: np.random.Generator) -> StainColours:
    """Sample Engel's modification, for frozen muscle, from `rng`: fibres and collagen take the same green dye."""
    green, depth = rng.uniform((1, 0.35, 0.3), (1, 0.7, 0.6)), _sample_log_uniform(rng, 0.6, 2)
    red = rng.uniform((0.3, 1, 0.45), (0.6, 1, 0.7))
    cells = green * depth
    return StainColours(cells, cells * rng.uniform(0.3, 0.6), red * rng.uniform(0.7, 1.5), green * depth)


def sample_other_stain_colours(rng: np.random.Generator) -> StainColours:
    """Sample another stain from `rng`: DAB's brown on a blue counterstain, or almost any two dyes."""
    if rng.random() < 0.4:
        nuclear, brown = rng.uniform((0.8, 0.8, 0.3), (1, 1, 0.55)), rng.uniform((0.35, 0.65, 1), (0.55, 0.78, 1))
        pair = [nuclear * _sample_log_uniform(rng, 0.1, 0.4), brown * _sample_log_uniform(rng, 0.4, 2)]
        cells, collagen = pair if rng.random() < 0.5 else pair[::-1]
        return StainColours(cells, collagen, nuclear * rng.uniform(0.5, 1.2), cells)
    while True:
        colours = (_scale_to_peak(rng.uniform(0.05, 1, 3), _sample_log_uniform(rng, 0.3, 2.5)) for _ in range(3))
        cells, collagen, nuclei = colours
        # A field of red cells alone is healthy trichrome far more often than it is anything else.
        if cells[1] < 0.8 * cells.max() or cells[0] > 0.8 * cells[1]:
            return StainColours(cells, collagen, nuclei, cells)
