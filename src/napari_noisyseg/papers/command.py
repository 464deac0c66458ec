"""The command that prints the papers' tables. Slow imports are deferred until it runs."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from napari_noisyseg.papers.size import FULL_SIZE, QUICK_SIZE


def reproduce(
    experiments: Annotated[
        list[str] | None,
        Argument(
            help="Any of circles, trichrome, dyes, healthy, gaussians, lesions, people. Default: all.",
            metavar="NAME...",
        ),
    ] = None,
    quick: Annotated[bool, Option("--quick", help="Few, small images and brief training: a trial run.")] = False,
    lesions: Annotated[Path | None, Option(help="DIR/images and DIR/truth, for Gao's Table 3.", metavar="DIR")] = None,
    healthy: Annotated[Path | None, Option(help="Real images of healthy Masson tissue.", metavar="DIR")] = None,
    people: Annotated[
        Path | None, Option(help="DIR/images, and a folder of collagen masks for each person.", metavar="DIR")
    ] = None,
    thesis_steps: Annotated[
        int | None,
        Option(
            help=f"Steps of the thesis's recipe: 17500 is all, 0 leaves it out. Default: {FULL_SIZE.thesis_steps}.",
            metavar="N",
            min=0,
            max=10_000_000,
        ),
    ] = None,
) -> None:
    """Run the experiments of the two papers, and print our figures beside theirs as Markdown."""
    from napari_noisyseg.papers.experiments import run_experiments

    size = QUICK_SIZE if quick else FULL_SIZE
    if thesis_steps is not None:
        size = replace(size, thesis_steps=thesis_steps)
    report = partial(print, file=sys.stderr)
    tables = run_experiments(
        experiments or (), size, lesions=lesions, healthy=healthy, people=people, report_status=report
    )
    for table in tables:
        print(table.markdown(), end="\n\n", flush=True)
