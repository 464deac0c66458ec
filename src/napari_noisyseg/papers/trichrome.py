"""The thesis's section 3.3 on generated trichrome: Tables 3.2 and 3.3, and an ablation of our default."""

from collections.abc import Callable, Iterator, Sequence
from statistics import fmean

import numpy as np

from napari_noisyseg.arrays import Labels
from napari_noisyseg.measurements.scores import unsupervised_score
from napari_noisyseg.papers.published import TRICHROME_ACCURACY, TRICHROME_SCORE
from napari_noisyseg.papers.sections import Section, generate_section, predict_masks, score_masks
from napari_noisyseg.papers.size import ExperimentSize
from napari_noisyseg.papers.table import Cell, Table
from napari_noisyseg.papers.variants import DEFAULT_VARIANTS, THESIS_VARIANTS, train_variant

_COLUMNS = ("Accuracy, slide 1", "Accuracy, all slides", "Fibrosis error", "Fibrosis bias", "Fibrosis, no collagen")


def run_trichrome(size: ExperimentSize, report: Callable[[str], object]) -> Iterator[Table]:
    """Yield Table 3.2, the ablation, and our and the published Table 3.3. `report` receives status messages."""
    report("Trichrome: generating slides")
    first = generate_section(0, size.training_fields + size.fields, size.side, severity=0.45)
    training, slides = [field.rgb for field in first[size.fields :]], [first[: size.fields]]
    for seed, severity in enumerate(np.linspace(0.1, 0.9, size.slides - 1), 1):
        slides.append(generate_section(seed, size.fields, size.side, severity=severity))
    healthy = generate_section(size.slides, size.fields, size.side, severity=0)

    rows: dict[str, list[Cell]] = {}
    scores: dict[str, list[Cell]] = {}
    for name in THESIS_VARIANTS | DEFAULT_VARIANTS:
        report(f"Trichrome: {name}")
        model = train_variant(name, training, size.steps)
        masks = [predict_masks(slide, model) for slide in slides]
        outcomes = list(map(score_masks, slides, masks))
        rows[name] = [
            outcomes[0].accuracy,
            fmean(outcome.accuracy for outcome in outcomes),
            fmean(abs(outcome.error) for outcome in outcomes),
            fmean(outcome.error for outcome in outcomes),
            score_masks(healthy, predict_masks(healthy, model)).fibrosis,
        ]
        if name in THESIS_VARIANTS or name == "Default":
            scores[name] = list(map(_compute_mean_e, slides, masks))
    scores["The truth"] = [_compute_mean_e(slide, [field.truth for field in slide]) for slide in slides]

    thesis_rows = {name: [TRICHROME_ACCURACY[name], *rows[name]] for name in THESIS_VARIANTS}
    yield Table("Table 3.2 on generated trichrome, %", ["Published accuracy", *_COLUMNS], thesis_rows)
    yield Table("The parts of our default, %", _COLUMNS, {name: rows[name] for name in DEFAULT_VARIANTS})
    yield Table("Table 3.3 on generated trichrome: E by slide", _list_slide_numbers(size.slides), scores, digits=1)
    published_columns = _list_slide_numbers(len(TRICHROME_SCORE["Otsu"]))
    yield Table("Table 3.3 as published", published_columns, TRICHROME_SCORE, digits=3)


def _compute_mean_e(slide: Section, masks: Sequence[Labels]) -> float | None:
    """Return the mean unsupervised score E over the fields where it is defined."""
    scores = [unsupervised_score(field.rgb, mask) for field, mask in zip(slide, masks, strict=True)]
    defined = [score for score in scores if score is not None]
    return fmean(defined) if defined else None


def _list_slide_numbers(count: int) -> list[str]:
    return [str(number + 1) for number in range(count)]
