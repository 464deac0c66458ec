"""Curves that map a very dark, faded or dull image to the colour range that the networks were trained on.

Linear encoding and a darker dye both multiply every density by one factor, so one gamma inverts either.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image

from napari_noisyseg.arrays import Array, Rgb
from napari_noisyseg.registry import STAINS
from napari_noisyseg.stains.colour_profile import (
    ColourProfile,
    compute_network_densities,
    compute_tissue_weights,
    count_tissue_pixels,
)
from napari_noisyseg.stains.colours import ColourHistogram

_GAMMAS = np.geomspace(0.35, 2, 12)
"""A higher gamma would amplify the glass's noise to the density of tissue."""
_COLOURED_FRACTION_RAMP = (0.6, 0.85)
"""Fractions of the profile that are coloured. The rest may be unevenly lit glass, which must not be darkened."""
_STAINED_DENSITY_RAMP = (0.03, 0.07)
"""Mean densities. Noise on bare glass is coloured too, but its mean density is near 0."""
FADED_DENSITY_RATIO = 0.5
"""Below this fraction of the minimum typical density, no gamma restores an image."""
_TYPICAL_GREYNESS = 0.25
"""Sirius red and picric acid transmit red light. In a typical image, most tissue has under this fraction
of its mean density in its clearest channel."""
_MAX_SATURATION_FACTOR = 1.8
_DENSITY_RAMP = (0.45, 0.55)
"""Mean densities. The network copes with a dull image unless it is also dark, as in linear light."""
_GLASS_DENSITY, _GLASS_FRACTION_RAMP = 0.1, (0.01, 0.03)
"""Greyness is relative to the white point, which is only a guess unless this much of the sample is glass."""


def compute_typical_density_range(probabilities: Mapping[str, float]) -> Array:
    """Return the minimum and maximum typical mean density, averaged over the stains by `probabilities`."""
    ranges = [stain.density_range for stain in STAINS.values()]
    return np.asarray(np.average(ranges, 0, [probabilities[name] + 1e-6 for name in STAINS]))


def estimate_gamma(histogram: ColourHistogram, white_point: Array, typical_range: Array) -> float:
    """Return the gamma that brings the mean density of `histogram` into `typical_range`, continuously in its inputs."""
    mass = compute_tissue_weights(compute_network_densities(histogram.colours, white_point), histogram.counts)
    indices = np.searchsorted(mass.cumsum(), (np.arange(1024) + 0.5) / 1024 * mass.sum())
    transmittances = histogram.colours[:, indices] / white_point[:, None]
    candidates = (white_point[:, None] * transmittances**gamma for gamma in _GAMMAS)
    densities = [compute_network_densities(colours, white_point).mean() for colours in candidates]
    gamma = float(np.clip(1, *np.interp(typical_range, densities, _GAMMAS)))
    coloured_fraction = count_tissue_pixels(histogram, white_point).sum() / mass.sum()
    confidence = np.interp(coloured_fraction, _COLOURED_FRACTION_RAMP, (0, 1))
    confidence *= np.interp(np.interp(1, _GAMMAS, densities), _STAINED_DENSITY_RAMP, (0, 1))
    return gamma if gamma < 1 else gamma ** float(confidence)


def apply_gamma(rgb: Rgb, white_point: Array, gamma: float) -> Rgb:
    """Return `rgb` with its transmittance raised to `gamma`. `white_point` is unchanged."""
    table = (white_point[:, None] * (np.arange(256) / white_point[:, None]) ** gamma).round().clip(0, 255).astype(int)
    return np.array(Image.fromarray(rgb).point(table.ravel().tolist()))


def estimate_saturation_factor(
    pixels: Sequence[Rgb], profile: ColourProfile, probabilities: Mapping[str, float]
) -> float:
    """Return the saturation factor for a dull `profile` that `probabilities` call Sirius red; else 1.

    `pixels` are the sample behind it. Trichrome is never corrected, since its dyes alone can be dull.
    """
    densities, weights = profile.points[:, :3], profile.points[:, 3]
    mean = densities.mean(1).clip(0.02)
    greyness = densities.min(1) / mean
    order = greyness.argsort()
    mass = (weights * mean)[order].cumsum()
    median = greyness[order[np.searchsorted(mass, mass[-1] / 2)]]
    # The factor applies to intensities, and has a smaller effect on densities.
    factor = np.clip(((1 - _TYPICAL_GREYNESS) / max(1 - median, 0.01)) ** 1.6, 1, _MAX_SATURATION_FACTOR)
    probability = sum(probabilities[name] for name, stain in STAINS.items() if stain.restores_saturation)
    confidence = np.interp(probability, (0.3, 0.6), (0, 1)) * np.interp(profile.mean_density, _DENSITY_RAMP, (0, 1))
    if not confidence or factor == 1:
        return 1
    colours = np.concatenate([rgb.reshape(-1, 3)[::4] for rgb in pixels])
    # Artefacts and unscanned areas were filled with exactly the white point.
    colours = colours[(colours != profile.white_point.astype(np.uint8)).any(1)]
    is_glass = abs(compute_network_densities(colours.T.astype(np.float32), profile.white_point)).max(0) < _GLASS_DENSITY
    confidence *= np.interp(is_glass.mean(), _GLASS_FRACTION_RAMP, (0, 1))
    return float(factor**confidence)


def adjust_saturation(rgb: Rgb, white_point: Array, factor: float) -> Rgb:
    """Saturate `rgb` by `factor` about `white_point`, and lighten it, since most dull images are linearly encoded."""
    mixing = (factor * np.eye(3) + (1 - factor) / 3) * white_point[:, None] / white_point
    mixed = Image.fromarray(rgb).convert("RGB", tuple(np.pad(mixing, ((0, 0), (0, 1))).ravel().tolist()))
    return apply_gamma(np.asarray(mixed), white_point, factor**-0.5)
