from dataclasses import replace

import numpy as np
import pytest

from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.masks.pyramid import COARSE_FACTOR, sample_block_centres
from napari_noisyseg.measurements.points import (
    MIN_POINTS,
    Point,
    compute_allocation,
    estimate_percent_from_confusion,
    estimate_percent_from_points,
    sample_next_point,
)


def sample_points(mask, count, seed=0):
    coarse_labels, pixel_counts = (
        sample_block_centres(mask, COARSE_FACTOR),
        np.bincount(mask.ravel(), minlength=4)[1:].tolist(),
    )
    points = []
    for _ in range(count):
        points.append(sample_next_point(mask, coarse_labels, pixel_counts, points, seed))
    return points


def make_points(confusion):
    return [
        Point(0, 0, predicted + 1, assigned + 1)
        for (predicted, assigned), count in np.ndenumerate(confusion)
        for _ in range(count)
    ]


def test_points_are_seeded_match_their_class_and_have_random_order():
    mask = np.random.default_rng(0).integers(0, 4, (50, 1100), np.uint8)
    points = sample_points(mask, 300)
    assert all(mask[point.row, point.column] == point.predicted != 0 for point in points)
    assert points[:5] == sample_points(mask, 5) != sample_points(mask, 5, seed=1)
    classes = [point.predicted for point in points]
    assert len(set(zip(classes, classes[1:], classes[2:], strict=False))) == 27


def test_pixels_missed_by_coarse_sample_are_sampled_uniformly():
    mask = np.zeros((32, 3000), np.uint8)
    mask[:, :96] = 2
    mask[0, 1024:2048] = 2
    assert np.mean([point.column >= 1024 for point in sample_points(mask, 1000)]) == pytest.approx(0.25, abs=0.04)


def test_single_pixel_is_sampled_without_rereading_tiles():
    mask, read_offsets = np.zeros((2, 40_000), np.uint8), []
    mask[0, 30_001] = 1

    class RecordingMask:
        shape = mask.shape

        def __getitem__(self, key):
            read_offsets.append(key[1].start)
            return mask[key]

    coarse_labels = sample_block_centres(mask, COARSE_FACTOR)
    assert sample_next_point(RecordingMask(), coarse_labels, [1, 0, 0], [], 0) == Point(0, 30_001, 1)
    assert len(read_offsets) <= len(set(read_offsets)) + 1


def test_mask_without_tissue_is_rejected():
    with pytest.raises(NoisysegError, match="no muscle or fibrosis"):
        sample_points(np.full((4, 4), 3, np.uint8), 1)


def test_strata_are_weighted_by_area():
    estimate = estimate_percent_from_points(make_points([[9, 1, 0], [2, 8, 0], [0, 1, 9]]), [600, 200, 200])
    assert estimate.percent == pytest.approx(100 * (60 + 160 + 20) / 820)
    assert estimate.agreement == pytest.approx(88)
    assert estimate.low < estimate.percent < estimate.high
    assert (estimate.point_count, estimate.enough) == (30, False)


def test_estimate_requires_point_in_every_non_negligible_stratum():
    points = make_points([[5, 0, 0], [0, 1, 0]])
    assert estimate_percent_from_points(points, [900, 100, 0]).percent == pytest.approx(10)
    assert estimate_percent_from_points(points, [900, 100, 50]) is None
    assert estimate_percent_from_points([*points[:5], replace(points[5], named=None)], [900, 100, 0]) is None


def test_error_free_count_has_interval_and_requires_min_points():
    small, large = (
        estimate_percent_from_points(make_points([[count - 20, 0], [0, 20]]), [98, 2]) for count in (150, MIN_POINTS)
    )
    assert 0 < large.high - large.low < small.high - small.low < 4
    assert (small.enough, large.enough) == (False, True)


@pytest.mark.parametrize(
    "joint",  # Thousandths of the image, by (predicted, true) class.
    [
        [[765, 4, 9], [6, 11, 1], [13, 1, 190]],
        [[550, 40, 4], [6, 192, 2], [4, 8, 194]],
    ],
    ids=["2% fibrosis", "30% fibrosis and a biased model"],
)
def test_interval_coverage_is_nominal(joint):
    joint, rng = np.array(joint), np.random.default_rng(0)
    pixel_counts, truth = joint.sum(axis=1), 100 * joint[:, 1].sum() / joint[:, :2].sum()
    probabilities = (compute_allocation(pixel_counts)[:, None] * joint / pixel_counts[:, None]).ravel()
    estimates = [
        estimate_percent_from_confusion(row.reshape(3, 3), pixel_counts)
        for row in rng.multinomial(400, probabilities, 3000)
    ]
    assert 0.93 <= np.mean([estimate.low <= truth <= estimate.high for estimate in estimates]) <= 0.97


@pytest.mark.parametrize("pixel_counts", [[70, 30, 900], [30, 20, 950], [7, 3, 990]])
def test_interval_on_mostly_glass_matches_posterior(pixel_counts):
    confusion, rng = np.array([[50, 0, 0], [0, 30, 0], [0, 1, 119]]), np.random.default_rng(1)
    weights = rng.gamma(confusion + 0.25, size=(200_000, 3, 3))
    muscle, fibrosis, _ = (np.array(pixel_counts) @ (weights / weights.sum(2, keepdims=True))).T
    expected = np.percentile(100 * fibrosis / (muscle + fibrosis), [2.5, 97.5])
    estimate = estimate_percent_from_confusion(confusion, pixel_counts)
    assert (estimate.low, estimate.high) == pytest.approx(tuple(expected), abs=0.8)
