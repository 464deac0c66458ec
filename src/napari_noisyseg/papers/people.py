"""Comparison of each method with annotators' collagen masks."""

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from napari_noisyseg.api import annotate, segment, train
from napari_noisyseg.arrays import Array
from napari_noisyseg.classes import FIBROSIS, OTHER, PARENCHYMA
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.papers.table import Cell, Table
from napari_noisyseg.pipeline.analysis import AnnotatedImage
from napari_noisyseg.project.image import ProjectImage
from napari_noisyseg.project.inputs.matching import LABEL_FILE_SUFFIXES, require_matching_files
from napari_noisyseg.project.inputs.supplied_files import load_supplied_file
from napari_noisyseg.shapes.files import SHAPE_SUFFIXES
from napari_noisyseg.slides.discovery import find_images

_IMAGES, _BOXES = "images", "boxes"


def load_annotated_images(directory: Path) -> list[ProjectImage]:
    """Return the images in `directory`/images. Every other subdirectory but `boxes` holds one annotator's masks."""
    images = find_images([directory / _IMAGES])
    others = {path.name: path for path in sorted(directory.glob("[!.]*/"))}
    people = {name: path for name, path in others.items() if name not in (_IMAGES, _BOXES)}
    if not people:
        raise NoisysegError(f"{directory} needs a subfolder of masks for each person, beside {_IMAGES}.")
    masks = {name: require_matching_files(path, images, LABEL_FILE_SUFFIXES) for name, path in people.items()}
    project_images = [ProjectImage(file.name, file.stem, file.path) for file in images]
    for index, project_image in enumerate(project_images):
        project_image.label_images = {name: matches[index] for name, matches in masks.items() if index in matches}
        if not project_image.label_images:
            raise NoisysegError(f"{project_image.name} has no mask. Add {project_image.stem}.png to a person's folder.")
    if _BOXES in others:
        for index, path in require_matching_files(directory / _BOXES, images, SHAPE_SUFFIXES).items():
            load_supplied_file(project_images[index], _BOXES, path, ())
    return project_images


def run_people(project_images: Sequence[ProjectImage], report: Callable[[str], object]) -> Iterator[Table]:
    """Yield each method's agreement with the masks of `project_images`. `report` receives status messages."""
    cases = [project_image.open(None) for project_image in project_images]
    truths = [{name: _read_collagen_mask(name, case) for name in case.annotations.label_images} for case in cases]
    unannotated = [annotate(case) for case in cases]
    trials: dict[str, tuple[list[AnnotatedImage], dict[str, Any]]] = {
        "ANTN, one click": (unannotated, {}),
        "Unmixing": (unannotated, {"method": "stain"}),
        "K-Means": (unannotated, {"method": "kmeans"}),
        "Otsu": (unannotated, {"method": "otsu"}),
    }
    if any(case.annotations.boxes for case in cases):
        boxed = [annotate(case, boxes=case.annotations.boxes) for case in cases]
        trials |= {"ANTN, boxes": (boxed, {}), "rLR, boxes": (boxed, {"method": "rlr"})}
    trials["ANTN, the people's masks as sources"] = (list(map(_attach_label_sources, unannotated, truths)), {})

    rows: dict[str, list[Cell]] = {}
    if pairs := [pair for masks in truths for pair in combinations(masks.values(), 2)]:
        rows["The people, with each other"] = _score_comparisons([(first, [second]) for first, second in pairs])
    for name, (training_images, settings) in trials.items():
        report(f"People: {name}")
        model = train(training_images, **settings)
        predictions = (segment(case, model, check_stain=False).mask[:, :] == FIBROSIS for case in unannotated)
        rows[name] = _score_comparisons(
            [(mask, list(masks.values())) for mask, masks in zip(predictions, truths, strict=True)]
        )
    yield Table(f"Collagen against people's masks: {len(cases)} images", ["Dice", "Error, points"], rows, digits=3)


def _read_collagen_mask(person: str, case: AnnotatedImage) -> Array:
    mask = np.asarray(case.annotations.label_images[person][:, :])
    if len(np.unique(mask[mask > 0])) > 1:
        raise NoisysegError(f"{person}'s mask of {case.slide.name} must hold 0, and one other value for collagen.")
    return mask > 0


def _attach_label_sources(case: AnnotatedImage, masks: dict[str, Array]) -> AnnotatedImage:
    """A source must label every class, so unmixing separates cells from glass outside an annotator's mask."""
    background = np.where(segment(case, method="stain", check_stain=False).mask[:, :] == OTHER, OTHER, PARENCHYMA)
    return annotate(case, labels={name: np.where(mask, FIBROSIS, background) for name, mask in masks.items()})


def _score_comparisons(comparisons: Sequence[tuple[Array, list[Array]]]) -> list[Cell]:
    """Return the mean Dice with each annotator, and the mean error in collagen area, in points, against their mean."""

    def compute_dice(first: Array, second: Array) -> float:
        total_area = first.sum() + second.sum()
        return float(2 * (first & second).sum() / total_area) if total_area else 1.0

    return [
        fmean(compute_dice(mask, other) for mask, others in comparisons for other in others),
        fmean(100 * abs(mask.mean() - np.mean(others)) for mask, others in comparisons),
    ]
