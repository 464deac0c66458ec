"""Sample tissue for the demo, the tutorial, tests and benchmarks."""

from typing import NamedTuple

import numpy as np

from napari_noisyseg.arrays import Array, Labels, Rgb
from napari_noisyseg.simulation.anatomy import generate_muscle
from napari_noisyseg.simulation.organs import add_loose_interstitium
from napari_noisyseg.simulation.staining import render_anatomy, sample_render_config

SAMPLE_PIXEL_SIZE = 0.5


class Tissue(NamedTuple):
    rgb: Rgb
    truth: Labels
    """1 muscle, 2 fibrosis, 3 other."""
    fat: Array
    """True where class `other` is fat."""

    @property
    def fibrosis_percent(self) -> float:
        return float(100 * np.sum(self.truth == 2) / np.sum(self.truth < 3))


def sample_tissue(
    shape: tuple[int, int] = (768, 768),
    *,
    severity: float = 0.45,
    stain: str = "masson",
    fat: float = 0.02,
    glass: float = 0.1,
    fibre_size: float = 48,
    seed: int = 0,
) -> Tissue:
    """Generate a section of muscle of `shape` (height, width), with its ground truth.

    `severity` ranges from 0 (no collagen) to 1. `stain` is masson, masson-green or sirius-red; or, to test the
    stain check, gomori or h&e. `fat` and `glass` are approximate fractions, and `fibre_size` is in pixels.
    """
    # A separate random stream, so that no sample is in the training data of the reference networks.
    rng = np.random.default_rng([seed, 1])
    anatomy = generate_muscle(rng, shape, severity=severity, fibre_size=fibre_size, fat=fat, glass=glass)
    return Tissue(render_anatomy(rng, anatomy, sample_render_config(rng, stain)), anatomy.truth, anatomy.fat_mask)


def generate_panel_sample() -> Tissue:
    """Generate the sample image of napari's menu and of the tutorial."""
    rng = np.random.default_rng([4, 1])
    muscle = generate_muscle(rng, (1000, 1200), severity=0.55, fibre_size=70, fat=0.02, glass=0)
    anatomy = add_loose_interstitium(rng, muscle, 30)
    return Tissue(render_anatomy(rng, anatomy, sample_render_config(rng)), anatomy.truth, anatomy.fat_mask)
