from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from napari_noisyseg.measurements.cohort import WeightedAnswer, compute_corrected_mean, sample_point_strata
from napari_noisyseg.measurements.statistics import MeanEstimate, apply_holm_correction


@pytest.mark.parametrize("seed", range(10))
def test_difference_matches_welch_test(seed):
    rng = np.random.default_rng(seed)
    first, second = (rng.normal(rng.uniform(5, 20), rng.uniform(0.5, 6), rng.integers(2, 12)) for _ in range(2))
    difference = MeanEstimate.from_values(first) - MeanEstimate.from_values(second)
    expected = stats.ttest_ind(first, second, equal_var=False)
    assert difference.compute_p_value() == pytest.approx(expected.pvalue)
    assert difference.compute_interval() == pytest.approx(tuple(expected.confidence_interval()))


def test_single_subject_or_zero_variance_gives_no_test():
    assert (MeanEstimate.from_values([1.0]) - MeanEstimate.from_values([2.0, 3.0])).compute_half_width() is None
    assert (MeanEstimate.from_values([0.0, 0.0]) - MeanEstimate.from_values([0.0, 0.0])).compute_p_value() is None


def test_holm_correction_steps_down_and_preserves_order():
    assert apply_holm_correction([0.04, 0.01, 0.03, 0.005, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.025, 0.6])


def test_point_allocation_is_independent_of_image_size():
    small, large = np.array([900, 100, 500]), np.array([900_000, 100_000, 500_000])
    groups = [[{"a": small}], [{"b": small}, {"c": large, "d": large}]]
    strata = sample_point_strata(groups, 400, np.random.default_rng(0))
    names = [stratum.image_name for stratum in strata]
    assert [names.count(name) for name in "abcd"] == pytest.approx([200, 100, 50, 50], abs=1)
    assert len(set(names[:20])) > 2
    # The mean inverse probability estimates an image's area only if the recorded probabilities are right.
    estimated_area = np.mean([(stratum.image_name == "c") / stratum.probability for stratum in strata])
    assert estimated_area == pytest.approx(large.sum(), rel=0.06)


def test_error_free_count_preserves_mean_and_widens_interval():
    percents = {"a": 9.0, "b": 11.0, "c": 10.0}
    answers = [WeightedAnswer(name, 1, class_id, class_id) for name in percents for class_id in (1, 1, 2, 3) * 10]
    corrected, uncorrected = compute_corrected_mean(percents, answers), MeanEstimate.from_values([9.0, 11.0, 10.0])
    assert corrected.value == pytest.approx(10)
    assert sum(variance for variance, _ in corrected.variance_components) > 1.5 * uncorrected.variance_components[0][0]


def test_intervals_cover_truth_under_group_specific_bias(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from study_count import compute_coverage

    coverage_percents, _ = compute_coverage("It overcalls in one group only", 200)
    assert coverage_percents[2, 0] < 20
    assert coverage_percents[:, 1].min() >= 92
