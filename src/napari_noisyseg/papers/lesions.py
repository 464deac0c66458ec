"""Gao's Table 3 on any images with masks: learn from a box around the lesion, then segment without the box."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from shapely import box

from napari_noisyseg.api import annotate, segment, train
from napari_noisyseg.arrays import Labels, Rgb
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.masks.label_images import read_label_image
from napari_noisyseg.measurements.scores import compare
from napari_noisyseg.papers.published import CERVIGRAM_SCORES, METRIC_NAMES
from napari_noisyseg.papers.table import Table
from napari_noisyseg.project.image import ProjectImage
from napari_noisyseg.project.inputs.matching import LABEL_FILE_SUFFIXES, require_matching_files
from napari_noisyseg.project.storage.loading import TRUTH_KEY
from napari_noisyseg.shapes.shape import Shape
from napari_noisyseg.slides.discovery import find_images

_CLASSES = ("background", "lesion")
_FEATURES = {"HSV": "hsv", "default": "auto"}


def load_lesion_images(directory: Path) -> list[ProjectImage]:
    """Return the images in `directory`/images, each with its mask from `directory`/truth."""
    files = find_images([directory / "images"])
    masks = require_matching_files(directory / TRUTH_KEY, files, LABEL_FILE_SUFFIXES)
    for index, file in enumerate(files):
        if index not in masks:
            raise NoisysegError(f"{file.name} has no mask. Add {file.stem}.png to {directory / TRUTH_KEY}.")
    return [ProjectImage(file.name, file.stem, file.path, truth_path=masks[index]) for index, file in enumerate(files)]


def run_lesions(project_images: Sequence[ProjectImage], report: Callable[[str], object]) -> Iterator[Table]:
    """Yield the mean scores of one model per image in `project_images`. `report` receives status messages."""
    trials, image_count = defaultdict(list), 0
    for project_image in project_images:
        rgb, truth = _read_image_and_truth(project_image)
        rows, columns = np.nonzero(truth == 2)
        outline = box(columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)
        if outline.area == truth.size:
            report(f"Lesions: {project_image.name} is left out, because its box would fill the image")
            continue
        report(f"Lesions: {project_image.name}")
        image_count += 1
        exact, boxed = annotate(rgb, labels={TRUTH_KEY: truth}), annotate(rgb, boxes=[Shape(outline, _CLASSES[1])])
        for name in CERVIGRAM_SCORES:
            case, method, outside = (exact, "lr", None) if TRUTH_KEY in name else (boxed, name.lower(), _CLASSES[0])
            for features in _FEATURES.values():
                model = train(case, method=method, classes=_CLASSES, features=features, outside=outside)
                scores = compare(segment(rgb, model).mask, truth, _CLASSES)
                trials[name].append([scores[f"lesion_{metric.lower()}"] for metric in METRIC_NAMES])
    if not image_count:
        raise NoisysegError("Every lesion's box fills its image, which leaves no background to learn from.")
    means = {name: np.reshape(np.array(trial), (image_count, -1)).mean(0).tolist() for name, trial in trials.items()}
    yield Table(
        f"Gao's Table 3: mean of {image_count} images",
        [f"{metric}, {kind}" for kind in ("published", *_FEATURES) for metric in METRIC_NAMES],
        {name: [*CERVIGRAM_SCORES[name], *scores] for name, scores in means.items()},
        digits=3,
    )


def _read_image_and_truth(project_image: ProjectImage) -> tuple[Rgb, Labels]:
    """Public masks come as 0 and 255, 0 and 1, or 1 and 2: the higher value is the lesion."""
    path = project_image.truth_path
    assert path is not None
    rgb, mask = project_image.open(None).slide.levels[0][:, :], read_label_image(path)[:, :]
    if mask.shape != rgb.shape[:2]:
        raise NoisysegError(f"{path} is {mask.shape} pixels, but its image is {rgb.shape[:2]}. Save it at that size.")
    if len(np.unique(mask)) != 2:
        raise NoisysegError(f"{path} must hold exactly two values: the lower for background, the higher for lesion.")
    return rgb, (mask == mask.max()).astype(np.uint8) + 1
