"""Coverage of the point count's 95% interval on known truth, and the points needed for ±2.

Run as `python benchmarks/point_count.py [REPEATS]`. It prints the table in docs/point-count.md.
"""

import sys

import numpy as np

from napari_noisyseg.measurements.points import (
    MIN_POINTS,
    TARGET_HALF_WIDTH,
    compute_allocation,
    estimate_percent_from_confusion,
)

CHECKPOINTS = (100, 300, 1000)
MAX_POINTS = 8000
# True fibrosis percent, fraction of the image that is not tissue, and for each true class (muscle, fibrosis,
# other) the fraction that the model assigns to each of the other two.
CASES = {
    "2%, good": (2, 0.2, [(0.005, 0.015), (0.2, 0.05), (0.05, 0.005)]),
    "2%, poor": (2, 0.2, [(0.02, 0.03), (0.35, 0.1), (0.12, 0.02)]),
    "2%, overcalls": (2, 0.2, [(0.05, 0.01), (0.03, 0.02), (0.04, 0.02)]),
    "10%, good": (10, 0.2, [(0.012, 0.008), (0.1, 0.03), (0.04, 0.015)]),
    "30%, good": (30, 0.2, [(0.02, 0.005), (0.04, 0.01), (0.02, 0.015)]),
    "30%, poor": (30, 0.2, [(0.05, 0.01), (0.1, 0.03), (0.04, 0.04)]),
    "30%, undercalls": (30, 0.2, [(0.005, 0.005), (0.2, 0.04), (0.02, 0.005)]),
    "10%, mostly glass": (10, 0.7, [(0.025, 0.015), (0.15, 0.05), (0.005, 0.002)]),
}


def compute_joint_fractions(percent, other_fraction, errors):
    """Return the fraction of the image in each (predicted, true) class, for an entry of `CASES`."""
    rates = np.array([np.insert(error_rates, index, 1 - sum(error_rates)) for index, error_rates in enumerate(errors)])
    return rates.T * [(1 - other_fraction) * (1 - percent / 100), (1 - other_fraction) * percent / 100, other_fraction]


def simulate_count(joint, rng):
    """Sample points from `joint`, and return the estimates at `CHECKPOINTS` and on first reaching `enough`."""
    pixel_counts = (joint.sum(axis=1) * 1e9).astype(int).tolist()
    probabilities = compute_allocation(pixel_counts)[:, None] * joint / joint.sum(axis=1, keepdims=True)
    cells = rng.choice(9, MAX_POINTS, p=probabilities.ravel())

    def estimate_percent(point_count):
        confusion = np.bincount(cells[:point_count], minlength=9).reshape(3, 3)
        return estimate_percent_from_confusion(confusion, pixel_counts)

    point_count = MIN_POINTS
    while not ((estimate := estimate_percent(point_count)) and estimate.enough) and point_count < MAX_POINTS:
        # Every point is checked near the end. Before that, the width cannot fall as fast as this skips.
        excess = (estimate.high - estimate.low) / (2 * TARGET_HALF_WIDTH) - 1 if estimate else 0
        point_count += max(1, int(point_count * min(excess, 1) / 2))
    return [*map(estimate_percent, CHECKPOINTS), estimate]


def main(repeats=5000):
    headings = " | ".join(f"Covers at {point_count}" for point_count in CHECKPOINTS)
    print(f"| Fibrosis, model | Pixels wrong | Mask says | {headings} | Covers at ±2 | Points for ±2 |")
    print("|---" * (len(CHECKPOINTS) + 5) + "|")
    for name, case in CASES.items():
        joint, rng = compute_joint_fractions(*case), np.random.default_rng(2)
        runs = [simulate_count(joint, rng) for _ in range(repeats)]
        coverages = [
            np.mean([estimate.low <= case[0] <= estimate.high for estimate in column if estimate])
            for column in zip(*runs, strict=True)
        ]
        fractions = [1 - joint.trace(), joint[1].sum() / joint[:2].sum(), *coverages]
        low, median, high = np.percentile([run[-1].point_count for run in runs], [10, 50, 90])
        cells = " | ".join(f"{fraction:.1%}" for fraction in fractions)
        print(f"| {name} | {cells} | {median:.0f} ({low:.0f} to {high:.0f}) |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
