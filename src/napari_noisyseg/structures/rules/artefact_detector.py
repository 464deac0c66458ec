"""The artefact rules behind the interface that preprocessing calls."""

from collections.abc import Callable

import numpy as np

from napari_noisyseg.arrays import Array, Rgb
from napari_noisyseg.morphology import iter_connected_components
from napari_noisyseg.preprocessing.colour_transform import find_unscanned_mask
from napari_noisyseg.structures.rules.artefacts import detect_dark_artefacts, detect_white_overlays
from napari_noisyseg.structures.rules.folds import detect_folds
from napari_noisyseg.structures.rules.pen import measure_texture
from napari_noisyseg.tiling import Window

_MAX_BAR_THICKNESS = 32


class RuleBasedArtefactDetector:
    """An `ArtefactDetector`."""

    def detect_overlays(self, overview: Rgb) -> Array:
        return detect_white_overlays(overview)

    def detect_folds(self, overview: Rgb, white_point: Array, exclusion_mask: Array) -> Array | None:
        return detect_folds(overview, white_point, exclusion_mask)

    def detect_artefacts(self, overview: Rgb, white_point: Array, read_patch: Callable[[int, int], Rgb]) -> Array:
        whole = Window.from_shape(overview.shape)
        # In a greyscale image, having no colour identifies nothing.
        if np.ptp(overview[::16, ::16], axis=-1).max() <= 4:
            return np.zeros(whole.shape, bool)
        unscanned_mask, overview = find_unscanned_mask(overview), overview.copy()
        # A thick scale bar is as black as an unscanned area, and must stay, since its text is found from it.
        for box, mask in () if unscanned_mask is None else iter_connected_components(unscanned_mask, 1):
            if min(box.shape) > _MAX_BAR_THICKNESS or box.expand(1).clip_to(whole) != box.expand(1):
                overview[box.slices][mask] = white_point
        return detect_dark_artefacts(overview, white_point, lambda y, x: measure_texture(read_patch(y, x), white_point))
