"""The registry of experiments."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from os import PathLike
from pathlib import Path

from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.papers.circles import run_circles
from napari_noisyseg.papers.dyes import run_dyes
from napari_noisyseg.papers.gaussians import run_gaussians
from napari_noisyseg.papers.healthy import run_healthy
from napari_noisyseg.papers.lesions import load_lesion_images, run_lesions
from napari_noisyseg.papers.people import load_annotated_images, run_people
from napari_noisyseg.papers.size import FULL_SIZE, ExperimentSize
from napari_noisyseg.papers.table import Table
from napari_noisyseg.papers.trichrome import run_trichrome
from napari_noisyseg.slides.discovery import find_images


def run_experiments(
    names: Sequence[str] = (),
    size: ExperimentSize = FULL_SIZE,
    *,
    lesions: str | PathLike[str] | None = None,
    healthy: str | PathLike[str] | None = None,
    people: str | PathLike[str] | None = None,
    report_status: Callable[[str], object] = lambda _: None,
) -> Iterator[Table]:
    """Yield each table of the experiments in `names`, or of all that have their data, as it is computed.

    `lesions`, `healthy` and `people` are data directories, and `report_status` receives status messages. Arguments are
    validated before the first experiment starts, since a run may take many minutes.
    """
    lesion_images = [] if lesions is None else load_lesion_images(Path(lesions))
    annotated_images = [] if people is None else load_annotated_images(Path(people))
    healthy_paths = [] if healthy is None else [image.path for image in find_images([healthy])]
    experiments = {
        "circles": run_circles(size, report_status),
        "trichrome": run_trichrome(size, report_status),
        "dyes": run_dyes(size, report_status),
        "healthy": run_healthy(size, report_status, healthy_paths),
        "gaussians": run_gaussians(size, report_status),
        "lesions": run_lesions(lesion_images, report_status),
        "people": run_people(annotated_images, report_status),
    }
    for name in names:
        if name not in experiments:
            raise NoisysegError(f"There is no experiment {name!r}. Choose from {', '.join(experiments)}.")
    for name, directory, masks in (("lesions", lesions, "DIR/truth"), ("people", people, "a folder for each person")):
        if directory is None:
            if name in names:
                raise NoisysegError(f"The {name} experiment needs --{name} DIR, with DIR/images and {masks}.")
            del experiments[name]
    return chain.from_iterable(experiments[name] for name in names or experiments)
