"""The blind point count of a whole study, which corrects each group's mean for the model's bias in that group.

A point stores its position, answer and sampling probability, so it stays valid under any later mask or grouping.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from napari_noisyseg.arrays import Array
from napari_noisyseg.classes import FIBROSIS, PARENCHYMA, ClassSchema
from napari_noisyseg.measurements.areas import WHOLE_REGION
from napari_noisyseg.measurements.columns import Rows
from napari_noisyseg.measurements.groups import GroupKey, attach_pixel_areas
from napari_noisyseg.measurements.points import SKIPPED, Point, compute_allocation
from napari_noisyseg.measurements.statistics import MeanEstimate

POINTS_PER_GROUP, MIN_STUDY_POINTS, MAX_STUDY_POINTS = 150, 400, 5000
_PRIOR_ERROR_COUNT = 0.35
"""Pseudo-errors per stratum, so that a count without errors has a variance. Tuned with benchmarks/study_count.py."""


class PointStratum(NamedTuple):
    image_name: str
    predicted_class: int
    probability: float  # That one draw selects a given pixel of this class and image.


class WeightedAnswer(NamedTuple):
    subject: str
    weight: float  # Inverse sampling probability, divided by the subject's tissue area.
    predicted_class: int  # In the current mask.
    assigned_class: int


class StudyPoints(NamedTuple):
    points_by_image: Mapping[str, Sequence[Point]]  # Those in measured tissue, with `predicted` from the current mask.
    has_same_images: bool  # Whether the study has exactly the images that the points were sampled from.

    @property
    def total_count(self) -> int:
        return sum(map(len, self.points_by_image.values()))

    @property
    def answered_count(self) -> int:
        return sum(point.named is not None for points in self.points_by_image.values() for point in points)

    @property
    def skipped_count(self) -> int:
        return sum(point.named == SKIPPED for points in self.points_by_image.values() for point in points)

    @property
    def is_finished(self) -> bool:
        return self.answered_count == self.total_count

    @property
    def status_message(self) -> str:
        total = self.total_count
        if not self.is_finished:
            return f"The study's point count is unfinished, at {self.answered_count} of {total}, so it is not used."
        warning = "" if self.has_same_images else " They were drawn when it had other images."
        return f"{total} points were counted blind across the study, and {self.skipped_count} skipped.{warning}"


def compute_corrected_means(
    image_rows: Rows, subject_rows: Rows, schema: ClassSchema, points: StudyPoints
) -> dict[GroupKey, MeanEstimate]:
    """Return each group's mean fibrosis corrected by `points`, from the rows of summary.csv and subjects.csv."""
    images, means = defaultdict[tuple[GroupKey, str], list[Mapping[str, Any]]](list), {}
    for row in image_rows:
        if row["region"] == WHOLE_REGION and row["status"] == "ok":
            images[GroupKey.from_row(row), row["subject"]].append(row)
    percents_by_group = defaultdict[GroupKey, dict[str, float]](dict)
    for row in subject_rows:
        if row["region"] == WHOLE_REGION and row["fibrosis_percent"] is not None:
            percents_by_group[GroupKey.from_row(row)][row["subject"]] = row["fibrosis_percent"]
    for group, percents in percents_by_group.items():
        answers: list[WeightedAnswer] = []
        for subject in percents:
            rows = attach_pixel_areas(images[group, subject])
            tissue_area = sum(area * (row["fibrosis_px"] + row[f"{schema.parenchyma_name}_px"]) for row, area in rows)
            answers += [
                WeightedAnswer(subject, pixel_area / point.probability / tissue_area, point.predicted, point.named)
                for row, pixel_area in rows
                for point in points.points_by_image.get(row["image"], ())
                if point.named
            ]
        if mean := compute_corrected_mean(percents, answers):
            means[group] = mean
    return means


def sample_point_strata(
    groups: Sequence[Sequence[Mapping[str, Array]]], point_count: int, rng: np.random.Generator
) -> list[PointStratum]:
    """Sample the strata of `point_count` points. Groups are equally likely, and so are a group's subjects.

    `groups[group][subject][image_name]` holds pixel counts per class. Classes are allocated as for a single image.
    """
    strata, masses = [], []
    for subjects in groups:
        for images in subjects:
            totals = np.sum(list(images.values()), 0)
            probabilities = compute_allocation(totals.tolist()) / np.maximum(totals, 1) / len(subjects) / len(groups)
            for name, pixel_counts in images.items():
                strata += [PointStratum(name, *pair) for pair in enumerate(probabilities.tolist(), 1)]
                masses += (probabilities * pixel_counts).tolist()
    # Systematic sampling gives every subject its quota, and the permutation keeps the count blind.
    edges = np.cumsum(masses)
    indices = np.searchsorted(edges, (np.arange(point_count) + rng.random()) / point_count * edges[-1], "right")
    return [strata[index] for index in rng.permutation(indices)]


def compute_corrected_mean(percents: Mapping[str, float], answers: Sequence[WeightedAnswer]) -> MeanEstimate | None:
    """Return the difference estimate of a group's mean from the model's `percents` by subject and from `answers`.

    Its variance includes the sampling error and the variation between subjects. It is None if no answer is tissue.
    """
    model_mean = MeanEstimate.from_values(list(percents.values()))
    records = [(percents[subject], *fields) for subject, *fields in answers]
    subject_percents, weights, predicted, assigned = np.array(records).reshape(-1, 4).T

    def compute_influence(classes: Array) -> Array:
        """Return the first-order effect of a pixel of each of `classes` on its subject's percent."""
        return np.asarray((100 - subject_percents) * (classes == FIBROSIS) - subject_percents * (classes == PARENCHYMA))

    tissue_weights = weights * (assigned <= FIBROSIS)
    if not (total_weight := tissue_weights.sum()):
        return None
    errors = weights * (compute_influence(assigned) - compute_influence(predicted))
    bias = errors.sum() / total_weight
    residuals = (errors - bias * tissue_weights) / total_weight
    # Tissue predicted as non-tissue changes the percent about half as much as a swap of the tissue classes does.
    prior_variance = sum(
        np.mean(weights[predicted == class_id] ** 2) * (100 if class_id <= FIBROSIS else 50) ** 2
        for class_id in np.unique(predicted)
    )
    sampling_variance = float(residuals @ residuals + _PRIOR_ERROR_COUNT * prior_variance / total_weight**2)
    value = float(np.clip(model_mean.value + bias, 0, 100))
    if model_mean.standard_deviation is None:
        return replace(model_mean, value=value)
    # A model that detects only part of the collagen also underestimates the variation between subjects.
    scale = max(1.0, min(value / max(model_mean.value, 1e-9), 2.0))
    ((subject_variance, degrees_of_freedom),) = model_mean.variance_components
    components = (subject_variance * scale**2, degrees_of_freedom), (sampling_variance, len(answers))
    return MeanEstimate(value, model_mean.subject_count, model_mean.standard_deviation * scale, components)
