"""The false fibrosis that each method reports when it is trained on healthy tissue only."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean

from napari_noisyseg.api import ImageLike, segment
from napari_noisyseg.papers.sections import generate_section
from napari_noisyseg.papers.size import ExperimentSize
from napari_noisyseg.papers.table import Cell, Table
from napari_noisyseg.papers.variants import DEFAULT_VARIANTS, train_variant


def run_healthy(size: ExperimentSize, report: Callable[[str], object], paths: Sequence[Path] = ()) -> Iterator[Table]:
    """Yield fibrosis percentages of generated images, and of `paths`: healthy tissue in Masson's trichrome."""
    generated = [generate_section(200 + seed, 1, size.side, severity=0)[0].rgb for seed in range(size.fields)]
    groups: dict[str, Sequence[ImageLike]] = {"Generated": generated, **({"Real": paths} if paths else {})}
    rows: dict[str, list[Cell]] = {name: [] for name in DEFAULT_VARIANTS}
    for name, row in rows.items():
        report(f"Healthy tissue: {name}")
        for images in groups.values():
            model = train_variant(name, images, size.steps)
            results = [segment(image, model, check_stain=False).fibrosis_percent for image in images]
            percents = [percent for percent in results if percent is not None]
            row += [fmean(percents), max(percents)] if percents else [None, None]
    columns = [f"{group}, {statistic}" for group in groups for statistic in ("mean", "highest")]
    yield Table("Fibrosis found in healthy tissue, %", columns, rows)
