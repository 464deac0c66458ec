"""Blind point counts of one image or of a whole study. Every answer is autosaved immediately."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import ceil
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from napari_noisyseg.arrays import Array, Rgb
from napari_noisyseg.classes import FIBROSIS
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.measurements.cohort import (
    MAX_STUDY_POINTS,
    MIN_STUDY_POINTS,
    POINTS_PER_GROUP,
    PointStratum,
    sample_point_strata,
)
from napari_noisyseg.measurements.points import (
    TARGET_HALF_WIDTH,
    Point,
    PointCount,
    estimate_percent_from_points,
    sample_class_point,
    sample_next_point,
)
from napari_noisyseg.pipeline.analysis import compute_model_scale
from napari_noisyseg.pipeline.measurement import get_classes_at_points
from napari_noisyseg.progress import Job, Progress, run_to_completion, wrap_subjob
from napari_noisyseg.project.image import ProjectImage
from napari_noisyseg.project.operations import measure_image
from napari_noisyseg.project.project import Project
from napari_noisyseg.project.storage.loading import open_project
from napari_noisyseg.project.storage.saving import save_project
from napari_noisyseg.tiling import Window

_VIEW_RADIUS = 200
"""Pixels, at the model's scale, that are shown on each side of a point."""
_NO_ROLES_MESSAGE = "A point count corrects the fibrosis percentage, so it needs the trichrome classes."


class Question(NamedTuple):
    picture: Rgb
    """A full-resolution crop centred on the point. The count is blind if nothing else is shown."""
    image: str
    row: int
    column: int


class CountSession(Protocol):
    project: Project

    def get_question(self) -> Question | None:
        """Return the next point to classify, or None if none remains."""

    def record_answer(self, class_id: int) -> None:
        """Store `class_id`, or `SKIPPED`, for the current point, and advance to the next."""

    def undo_answer(self) -> None:
        """Discard the last answer."""

    def format_progress(self) -> str:
        """Return a status line. It omits the estimate, which could bias the answers."""


def _build_question(project: Project, image: ProjectImage, point: Point) -> Question:
    assert project.model is not None
    slide = image.open(project.settings.pixel_size).slide
    radius = _VIEW_RADIUS * min(ceil(compute_model_scale(slide, project.model.card.microns_per_pixel)), 4)
    window = Window(point.row, point.column, point.row + 1, point.column + 1).expand(radius)
    crop, clipped = np.full((*window.shape, 3), 128, np.uint8), window.clip_to(Window.from_shape(slide.shape))
    crop[clipped.to_relative(window).slices] = slide.levels[0][clipped.slices]
    return Question(crop, image.name, point.row, point.column)


class ImageCountSession:
    """A `CountSession` on one image, with no limit on the number of points."""

    def __init__(self, project: Project, image: ProjectImage) -> None:
        if image.prediction is None or not project.is_result_current(image):
            raise NoisysegError("Points are counted on a current result. Measure the image first.")
        if not image.prediction.schema.has_roles:
            raise NoisysegError(_NO_ROLES_MESSAGE)
        self.project, self._image, self._mask = project, image, image.prediction.mask
        pixel_counts = image.prediction.class_pixel_counts
        points = next((count.points for count in image.point_counts if count.pixels == pixel_counts), ())
        self._set_count(PointCount(pixel_counts, points, image.domain_digest), save=False)

    def _set_count(self, count: PointCount, *, save: bool = True) -> None:
        self._count, mask, seed = count, self._mask, self.project.settings.seed
        self._next_point = sample_next_point(mask.levels[0], mask.coarse_labels, count.pixels, count.points, seed)
        if save:
            self.project.set_point_count(self._image, count)

    def get_question(self) -> Question:
        return _build_question(self.project, self._image, self._next_point)

    def record_answer(self, class_id: int) -> None:
        self._set_count(replace(self._count, points=(*self._count.points, replace(self._next_point, named=class_id))))

    def undo_answer(self) -> None:
        self._set_count(replace(self._count, points=self._count.points[:-1]))

    def format_progress(self) -> str:
        estimate = estimate_percent_from_points(self._count.points, self._count.pixels)
        half_width = f", ±{(estimate.high - estimate.low) / 2:.1f} so far" if estimate else ""
        is_sufficient = estimate and estimate.enough
        advice = "That is enough: press Finish." if is_sufficient else f"Go on to ±{TARGET_HALF_WIDTH:g} or less."
        return f"{len(self._count.points)} points{half_width}. {advice}"


class StudyCountSession:
    """A `CountSession` on the points from `sample_study_points`, in the order in which they were sampled."""

    def __init__(self, project: Project) -> None:
        self.project, study_points = project, project.collect_study_points()
        images = {image.name: image for image in project.images}
        points_by_image = study_points.points_by_image if study_points else {}
        self._points = [(point, images[name]) for name, points in points_by_image.items() for point in points]
        self._points.sort(key=lambda pair: (pair[0].named is None, pair[0].order))
        self._answered_count = sum(point.named is not None for point, _ in self._points)

    def get_question(self) -> Question | None:
        if self._answered_count == len(self._points):
            return None
        point, image = self._points[self._answered_count]
        return _build_question(self.project, image, point)

    def record_answer(self, class_id: int) -> None:
        if self._answered_count < len(self._points):
            self._set_answer(class_id)
            self._answered_count += 1

    def undo_answer(self) -> None:
        if self._answered_count:
            self._answered_count -= 1
            self._set_answer(None)

    def _set_answer(self, class_id: int | None) -> None:
        current, image = self._points[self._answered_count]
        assert image.study_point_count is not None
        # Samples that two windows drew, and that were merged, share their orders.
        get_position = attrgetter("order", "row", "column")
        points = [
            replace(point, named=class_id) if get_position(point) == get_position(current) else point
            for point in image.study_points
        ]
        self.project.set_point_count(image, replace(image.study_point_count, points=tuple(points)))

    def format_progress(self) -> str:
        advice = " That is all: press Finish." if self._answered_count == len(self._points) else ""
        return f"{self._answered_count} of {len(self._points)} points.{advice}"


def sample_study_points(project: Project, extra_count: int | None = None) -> Job[None]:
    """Add `extra_count` points to the study's count; with None, add the default number only if it has no points."""
    groups = _group_pixel_counts(project)
    if extra_count is None and project.collect_study_points():
        return
    count = max(MIN_STUDY_POINTS, POINTS_PER_GROUP * len(groups)) if extra_count is None else extra_count
    if not 0 < count <= MAX_STUDY_POINTS:
        raise NoisysegError(f"From 1 to {MAX_STUDY_POINTS:,} points can be drawn at a time, not {count}.")
    first_order = max((point.order for image in project.all_images for point in image.study_points), default=-1) + 1
    rng, strata_by_image = np.random.default_rng([project.settings.seed, first_order]), defaultdict(list)
    for order, stratum in enumerate(sample_point_strata(groups, count, rng), first_order):
        strata_by_image[stratum.image_name].append((order, stratum))
    images = [image for image in project.images if image.name in strata_by_image or image.study_point_count]
    for index, image in enumerate(images):
        yield Progress("Drawing points", index, len(images))
        job = _add_study_points(project, image, strata_by_image[image.name], rng)
        yield from wrap_subjob(job, "Drawing points", index, len(images))


def _group_pixel_counts(project: Project) -> list[list[dict[str, Array]]]:
    """Return the pixel count of each class, nested by group, subject and image name, for `sample_point_strata`."""
    if not project.schema.has_roles:
        raise NoisysegError(_NO_ROLES_MESSAGE)
    if not project.samples:
        raise NoisysegError("A study's count corrects each group's mean, so it needs a sample sheet.")
    groups: dict[str, dict[str, dict[str, Array]]] = defaultdict(lambda: defaultdict(dict))
    is_earlier_algorithm = project.model is not None and project.model.id != project.model_id
    for image in project.images:
        sample, is_current = project.samples.get(image.name), project.is_result_current(image)
        if sample is None or (image.error and not is_current):
            continue
        if image.is_missing or image.result is None or not is_current:
            raise NoisysegError(f"{image.name} is missing or has no current result. Measure all the images first.")
        if is_earlier_algorithm and not project.has_current_stored_mask(image):
            raise NoisysegError(
                f"An earlier release measured {image.name}, and its mask was not kept. Measure all the images again."
            )
        if (pixel_counts := np.sum(image.result.counts, 0)[:-2])[:FIBROSIS].any():
            groups[sample.group][sample.subject][image.name] = pixel_counts
    if not groups:
        raise NoisysegError("No image has any tissue, so there is nothing to count.")
    return [list(subjects.values()) for subjects in groups.values()]


def _add_study_points(
    project: Project, image: ProjectImage, strata: list[tuple[int, PointStratum]], rng: np.random.Generator
) -> Job[None]:
    """Sample one point of `image` for each (order, stratum) in `strata`, and update its result."""
    if not project.is_result_current(image):
        return
    previous_prediction, result = image.prediction, image.result
    yield from measure_image(project, image)
    assert image.prediction is not None and result is not None
    mask, pixel_counts, points = image.prediction.mask, image.prediction.class_pixel_counts, list(image.study_points)
    for order, (_, class_id, probability) in strata:
        point = sample_class_point(mask.levels[0], mask.coarse_labels, class_id, pixel_counts[class_id - 1], rng)
        points.append(replace(point, probability=probability, order=order))
    study_count = PointCount((), tuple(points), image.version, project.population_digest)
    image.point_counts = (*(count for count in image.point_counts if not count.study), study_count)
    class_ids = get_classes_at_points(points, image.prediction, project.compartments)
    image.result = result.replace_fields(provenance=project.compute_provenance(image), point_class_ids=class_ids)
    image.prediction = previous_prediction


@contextmanager
def open_count_session(
    run_path: Path, extra_count: int | None, on_progress: Callable[[Progress], object] | None = None
) -> Iterator[StudyCountSession]:
    """Yield the count of the run at `run_path`, with `extra_count` new points. The run is saved even on an error."""
    project, _ = run_to_completion(open_project(run_path), on_progress)
    digest = project.compute_state_digest()
    run_to_completion(sample_study_points(project, extra_count), on_progress)
    if project.compute_state_digest() != digest:
        # Autosaved answers need their points in the run directory, and a second count must find the same points.
        run_to_completion(save_project(project, run_path), on_progress)
    try:
        yield StudyCountSession(project)
    finally:
        run_to_completion(save_project(project, run_path), on_progress)
