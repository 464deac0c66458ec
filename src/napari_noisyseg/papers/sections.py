"""Generated slides, each a few fields with one staining and severity, and a model's scores on them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from napari_noisyseg.api import segment
from napari_noisyseg.arrays import Labels
from napari_noisyseg.classes import FIBROSIS, PARENCHYMA, TRICHROME_CLASSES
from napari_noisyseg.measurements.scores import compute_confusion_matrix
from napari_noisyseg.models.model import Model
from napari_noisyseg.simulation.anatomy import generate_muscle
from napari_noisyseg.simulation.samples import Tissue
from napari_noisyseg.simulation.staining import RenderConfig, render_anatomy, sample_render_config

type Section = Sequence[Tissue]


class SectionScore(NamedTuple):
    accuracy: float
    fibrosis: float
    true_fibrosis: float
    """All three are percentages."""

    @property
    def error(self) -> float:
        return self.fibrosis - self.true_fibrosis


def generate_section(
    seed: int, field_count: int, side: int, *, severity: float, config: RenderConfig | None = None
) -> Section:
    # A separate random stream, so that no field is in the training data of the reference networks.
    """Generate `field_count` fields of `side`² pixels, all rendered with `config` (random by default)."""
    rng = np.random.default_rng([seed, 2])
    config = config or sample_render_config(rng)
    anatomies = (generate_muscle(rng, (side, side), severity=severity) for _ in range(field_count))
    return [Tissue(render_anatomy(rng, anatomy, config), anatomy.truth, anatomy.fat_mask) for anatomy in anatomies]


def predict_masks(section: Section, model: Model) -> list[Labels]:
    # The stain is known, and a failed stain check must not exclude a difficult field from the score.
    """Return the mask that `model` predicts for each field of `section`."""
    return [segment(field.rgb, model, check_stain=False).mask[:, :] for field in section]


def score_masks(section: Section, masks: Sequence[Labels]) -> SectionScore:
    """Score `masks` against the truth of `section`, pooling the pixels of all fields."""
    pairs = zip(masks, section, strict=True)
    counts = np.sum([compute_confusion_matrix(mask, field.truth, len(TRICHROME_CLASSES)) for mask, field in pairs], 0)
    predicted, true = (
        float(100 * areas[FIBROSIS - 1] / max(areas[FIBROSIS - 1] + areas[PARENCHYMA - 1], 1))
        for areas in (counts.sum(0), counts.sum(1))
    )
    return SectionScore(float(100 * counts.trace() / counts.sum()), predicted, true)
