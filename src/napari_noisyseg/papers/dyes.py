"""Whether training on the sources helps at the limits of the reference network's training distribution."""

from collections.abc import Callable, Iterator

import numpy as np

from napari_noisyseg.papers.sections import SectionScore, generate_section, predict_masks, score_masks
from napari_noisyseg.papers.size import ExperimentSize
from napari_noisyseg.papers.table import Table
from napari_noisyseg.papers.variants import train_variant
from napari_noisyseg.simulation.staining import RenderConfig

# Optical densities of the muscle, collagen and nuclear dye. Each is at or past an edge of the generator's range.
HARD_DYES = {
    "Faded": ((0.11, 0.48, 0.32), (0.35, 0.27, 0.1), (0.35, 0.4, 0.27)),
    "Overstained": ((0.8, 4.2, 2.7), (3, 2.3, 0.9), (1.6, 2, 1.3)),
    "Purple muscle": ((0.9, 1.45, 0.8), (1.05, 0.8, 0.3), (1, 1.2, 0.8)),
    "Violet collagen": ((0.33, 1.45, 0.95), (0.85, 1.15, 0.35), (1, 1.2, 0.8)),
    "Grey collagen": ((0.33, 1.45, 0.95), (0.8, 0.7, 0.58), (1, 1.2, 0.8)),
}
_VARIANTS = ("Unmixing", "ANTN, no reference", "Reference alone", "Default")


def run_dyes(size: ExperimentSize, report: Callable[[str], object]) -> Iterator[Table]:
    """Yield accuracy and fibrosis error tables for `HARD_DYES` at `size`. `report` receives status messages."""
    scores: dict[str, list[SectionScore]] = {}
    for staining, dyes in HARD_DYES.items():
        report(f"Hard dyes: {staining}")
        # One seed, so that the rows differ in their dyes alone.
        config = RenderConfig(np.array(dyes), np.full(3, 240))
        fields = generate_section(100, 2 * size.fields, size.side, severity=0.45, config=config)
        training, test = [field.rgb for field in fields[: size.fields]], fields[size.fields :]
        models = (train_variant(name, training, size.steps) for name in _VARIANTS)
        scores[staining] = [score_masks(test, predict_masks(test, model)) for model in models]
    accuracies = {staining: [score.accuracy for score in row] for staining, row in scores.items()}
    errors = {staining: [score.error for score in row] for staining, row in scores.items()}
    yield Table("Hard dyes: accuracy, %", _VARIANTS, accuracies)
    yield Table("Hard dyes: fibrosis found less true fibrosis, points", _VARIANTS, errors)
