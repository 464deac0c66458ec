"""An open slide together with its analysis."""

from dataclasses import dataclass
from functools import cached_property

from napari_noisyseg.arrays import Rgb
from napari_noisyseg.preprocessing.analysis import SlideAnalysis
from napari_noisyseg.slides.resampling import compute_scaled_shape, read_scaled_window
from napari_noisyseg.slides.slide import Slide
from napari_noisyseg.tiling import Window


@dataclass(frozen=True, eq=False)
class SlideReader:
    """Reads a slide's pixels as models and sources see them."""

    slide: Slide
    analysis: SlideAnalysis
    scale: float
    """Finest pixels a side in one pixel of the working grid."""
    raw_overview: Rgb
    """The stored pixels at the tissue map's scale."""

    @property
    def grid(self) -> Window:
        return Window.from_shape(compute_scaled_shape(self.slide, self.scale))

    @cached_property
    def overview(self) -> Rgb:
        window = Window.from_shape(self.raw_overview.shape)
        return self.transform_pixels(self.raw_overview, window, self.analysis.tissue_map.overview_scale)

    def read_window(self, window: Window) -> Rgb:
        """Return `window` of the working grid, mirrored past the slide's edges."""
        return self.transform_pixels(read_scaled_window(self.slide, window, self.scale), window, self.scale)

    def transform_pixels(self, rgb: Rgb, window: Window, scale: float) -> Rgb:
        """Return the stored pixels `rgb`, of `window` on a grid of `scale` finest pixels a side, transformed."""
        artefact_mask = self.analysis.tissue_map.rasterise_artefacts(window, scale)
        return self.analysis.colour_transform.transform_pixels(rgb, window, scale, artefact_mask)
