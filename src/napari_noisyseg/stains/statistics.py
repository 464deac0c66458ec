"""A sample of a slide's tissue colours, and what the stain network infers from it."""

from dataclasses import dataclass
from functools import cached_property

from napari_noisyseg.arrays import Array
from napari_noisyseg.stains.classifier import StainPrediction, predict_stain, select_stain
from napari_noisyseg.stains.colour_profile import ColourProfile, has_enough_tissue
from napari_noisyseg.stains.colours import ColourHistogram
from napari_noisyseg.stains.dyes import Dyes


@dataclass(frozen=True, eq=False)
class StainStatistics:
    histogram: ColourHistogram
    white_point: Array
    """(3,): the glass's colour in the pixels of `histogram`."""
    neighbourhoods: Array
    """(sample, 5, 3): the stain classifier's input, sampled before any colour correction."""

    @cached_property
    def profile(self) -> ColourProfile:
        return ColourProfile.from_histogram(self.histogram, self.white_point)

    @cached_property
    def prediction(self) -> StainPrediction:
        return predict_stain(self.profile, self.neighbourhoods)

    @property
    def has_tissue(self) -> bool:
        """Whether enough tissue was sampled to infer a stain."""
        return has_enough_tissue(self.histogram, self.white_point)

    def get_dyes(self, stain: str | None) -> Dyes:
        """Return the slide's dyes given the name of its `stain`. None selects the most probable stain."""
        return self.prediction.dyes[stain or select_stain([self.prediction])]
