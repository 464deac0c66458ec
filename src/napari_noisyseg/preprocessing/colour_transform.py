"""The mapping from a slide's stored pixels to those that models and sources see."""

__lazy_modules__ = ["scipy.ndimage"]

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import maximum_filter, minimum_filter

from napari_noisyseg.arrays import Array, Rgb
from napari_noisyseg.preprocessing.illumination import IlluminationCorrection
from napari_noisyseg.stains.colours import compute_bin_indices
from napari_noisyseg.tiling import Window

MAX_UNSCANNED_VALUE = 12
UNSCANNED_MARGIN = 16
"""Pixels of context with which `find_unscanned_mask` does not depend on the window."""


@dataclass(frozen=True, eq=False)
class ColourTransform:
    slide_shape: tuple[int, int]
    white_point: Array
    """(3,): the glass's colour after the transform."""
    is_trichrome: bool
    """Whether the slide is a collagen stain on glass. Only then does unscanned black become glass."""
    to_srgb: Callable[[Rgb], Rgb] | None = None
    """The file's ICC profile, which is applied first."""
    input_table: Array | None = None
    """A colour table that precedes every other step: Reinhard's normalisation, where nothing is corrected."""
    illumination: IlluminationCorrection | None = None
    colour_corrections: tuple[Callable[[Rgb], Rgb], ...] = ()
    """Saturation, gamma and Reinhard's normalisation, each fitted to the output of the one before."""
    is_saturation_corrected: bool = False

    @property
    def glass_colour(self) -> Array:
        """(3,): the glass's colour before the transform."""
        return self.illumination.centre_colour if self.illumination else self.white_point

    def transform_pixels(self, rgb: Rgb, window: Window, scale: float, artefact_mask: Array | None) -> Rgb:
        """Return `rgb` transformed, with glass in place of `artefact_mask`.

        `rgb` is `window` of a grid whose pixel is `scale` finest pixels a side.
        """
        rgb = apply_colour_table(self.to_srgb(rgb) if self.to_srgb else rgb, self.input_table)
        if self.illumination:
            height, width = self.slide_shape
            rgb = self.illumination.correct_image(rgb, window, (height / scale, width / scale))
        glass_masks = artefact_mask, find_unscanned_mask(rgb) if self.is_trichrome else None
        for correct_colours in self.colour_corrections:
            rgb = correct_colours(rgb)
        for mask in glass_masks:
            rgb = rgb if mask is None else np.where(mask[..., None], self.white_point.astype(np.uint8), rgb)
        return rgb


def apply_colour_table(rgb: Rgb, table: Array | None) -> Rgb:
    """Return `rgb` looked up in `table`, which is (colour bin, 3); unchanged if `table` is None."""
    return rgb if table is None else table.take(compute_bin_indices(rgb), axis=0)


def find_unscanned_mask(rgb: Rgb) -> Array | None:
    """Return the (height, width) mask of the black that scanners put where they did not scan; None if it is empty."""
    black = rgb[::8, ::8].max(-1) <= 3 if (rgb[::8, ::8, 2] <= 3).any() else None
    if black is None or not (black[:-1, :-1] & black[1:, :-1] & black[:-1, 1:] & black[1:, 1:]).any():
        return None
    # Dilated more than eroded, since compression and resampling leave a grey edge.
    return np.asarray(maximum_filter(minimum_filter(rgb.max(-1) <= MAX_UNSCANNED_VALUE, 9), 13))
