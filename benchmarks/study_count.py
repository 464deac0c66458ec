"""Coverage of the intervals of a study's point count, in simulated studies of two groups.

Run as `python benchmarks/study_count.py [STUDIES]`.
"""

import sys
from typing import NamedTuple

import numpy as np

from napari_noisyseg.measurements.cohort import (
    MIN_STUDY_POINTS,
    WeightedAnswer,
    compute_corrected_mean,
    sample_point_strata,
)
from napari_noisyseg.measurements.statistics import MeanEstimate


class Group(NamedTuple):
    mean: float  # Of the true fibrosis percent over subjects.
    sd: float
    false_negative_rate: float  # Fraction of collagen that is predicted as muscle.
    false_positive_rate: float  # Fraction of muscle that is predicted as collagen.


# Subjects per group, and the two groups.
CASES = {
    "A good model": (6, Group(5, 1, 0.1, 0.005), Group(20, 4, 0.06, 0.015)),
    "It misses a third of the collagen": (6, Group(5, 1, 0.35, 0.002), Group(20, 4, 0.35, 0.002)),
    "It overcalls in one group only": (6, Group(10, 2, 0.05, 0.005), Group(10, 2, 0.05, 0.08)),
    "Opposite biases, 20 subjects a group": (20, Group(10, 2, 0.02, 0.04), Group(20, 4, 0.25, 0.005)),
    "Nearly healthy, 3 subjects a group": (3, Group(2, 0.4, 0.2, 0.015), Group(4, 1, 0.2, 0.015)),
}
_PIXEL_COUNT = 10**6


def sample_confusion(group: Group, rng: np.random.Generator) -> np.ndarray:
    """Return a subject's pixel counts by (true, predicted) class. Error rates vary by a third around `group`'s."""
    fraction = rng.gamma((group.mean / group.sd) ** 2, group.sd**2 / group.mean) / 100
    fnr, fpr = np.array([group.false_negative_rate, group.false_positive_rate]) * rng.gamma(9, 1 / 9, 2)
    rates = np.array([[0.99 - fpr, fpr, 0.01], [fnr, 0.97 - fnr, 0.03], [0.03, 0.01, 0.96]]).clip(0)
    return np.array([0.7 * (1 - fraction), 0.7 * fraction, 0.3])[:, None] * rates * _PIXEL_COUNT * rng.uniform(0.5, 2)


def simulate_study(subject_count: int, groups: list[Group], rng: np.random.Generator) -> list[tuple[MeanEstimate, ...]]:
    """Return the (uncorrected, corrected) mean of each of two `groups`, and of their difference."""
    cohorts = [
        {f"{group_index}.{index}": sample_confusion(group, rng) for index in range(subject_count)}
        for group_index, group in enumerate(groups)
    ]
    pixel_counts = [[{name: matrix.sum(0)} for name, matrix in confusions.items()] for confusions in cohorts]
    strata, means = sample_point_strata(pixel_counts, MIN_STUDY_POINTS, rng), []
    for confusions in cohorts:
        answers = []
        for name, predicted, probability in strata:
            if name in confusions:
                cumulative = confusions[name][:, predicted - 1].cumsum()
                assigned = 1 + int(np.searchsorted(cumulative, rng.random() * cumulative[-1]))
                weight = 1 / probability / confusions[name][:, :2].sum()
                answers.append(WeightedAnswer(name, weight, predicted, assigned))
        percents = {name: 100 * matrix[:, 1].sum() / matrix[:, :2].sum() for name, matrix in confusions.items()}
        means.append((MeanEstimate.from_values(list(percents.values())), compute_corrected_mean(percents, answers)))
    return [*means, (means[1][0] - means[0][0], means[1][1] - means[0][1])]


def compute_coverage(case: str, study_count: int) -> tuple[np.ndarray, float]:
    """Simulate `study_count` studies of `case`, and return the coverage and the difference's median half-width.

    The coverage is in percent, indexed by (first group, second group, difference) and (uncorrected, corrected).
    """
    subject_count, first, second = CASES[case]
    rng, true_values = np.random.default_rng(1), np.array([[first.mean], [second.mean], [second.mean - first.mean]])
    studies = [simulate_study(subject_count, [first, second], rng) for _ in range(study_count)]
    values = np.array([[[mean.value for mean in pair] for pair in study] for study in studies])
    half_widths = np.array([[[mean.compute_half_width() for mean in pair] for pair in study] for study in studies])
    return 100 * np.mean(abs(values - true_values) <= half_widths, 0), float(np.median(half_widths[:, 2, 1]))


if __name__ == "__main__":
    print("| Case | First group | Second group | Difference | Its interval | Difference, without a count |")
    print("|---|---|---|---|---|---|")
    for name in CASES:
        coverage, half_width = compute_coverage(name, int(sys.argv[1]) if sys.argv[1:] else 2000)
        cells = " | ".join(f"{percent:.1f}%" for percent in coverage[:, 1])
        print(f"| {name} | {cells} | ±{half_width:.1f} | {coverage[2, 0]:.0f}% |")
