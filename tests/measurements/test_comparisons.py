"""Tests of the study tables, from rows of summary.csv with known percentages."""

import numpy as np
import pytest
from scipy import stats

from napari_noisyseg.classes import ClassSchema
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.measurements.cohort import StudyPoints
from napari_noisyseg.measurements.design import ComparisonDesign, check_design
from napari_noisyseg.measurements.groups import Sample
from napari_noisyseg.measurements.points import Point
from napari_noisyseg.report.sentences import format_result_sentences
from napari_noisyseg.report.tables import StudyTables

SCHEMA = ClassSchema.from_names(["muscle", "fibrosis", "other", "fat"])
# R's PlantGrowth data set (Dobson, 1983).
PLANT_WEIGHTS = {
    "ctrl": [4.17, 5.58, 5.18, 6.11, 4.50, 4.61, 5.17, 4.53, 5.33, 5.14],
    "trt1": [4.81, 4.17, 4.41, 3.59, 5.87, 3.83, 6.03, 4.89, 4.32, 4.69],
    "trt2": [6.31, 5.12, 5.54, 5.50, 5.37, 5.29, 4.92, 6.15, 5.80, 5.26],
}
# R's sleep data set (Student, 1908), plus 10 so that every value is a percentage.
SLEEP_HOURS = {
    ("g", "pre"): [10.7, 8.4, 9.8, 8.8, 9.9, 13.4, 13.7, 10.8, 10.0, 12.0],
    ("g", "post"): [11.9, 10.8, 11.1, 10.1, 9.9, 14.4, 15.5, 11.6, 14.6, 13.4],
}


def create_row(image, percent, region="all", **cells):
    row = {"image": image, "region": region, "status": "ok", "flags": "", "fibrosis_percent": percent}
    return row | {"fibrosis_px": percent, "muscle_px": 100 - percent, "pixels_in_section": 100} | cells


def build_tables(percents_by_group, *, has_secondary_results=False, points=None, **design):
    """Build the tables for `percents_by_group`, by group or (group, timepoint). None is a subject without an image."""
    rows, samples = [], {}
    for key, percents in percents_by_group.items():
        group, *timepoint = [key] if isinstance(key, str) else key
        for index, percent in enumerate(percents):
            if percent is not None:
                name = "-".join([group, *timepoint, str(index)])
                samples[name] = Sample(f"{group}{index}", group, tuple(("timepoint", cell) for cell in timepoint))
                cells = {"fat_percent_of_section": percent + index} if has_secondary_results else {}
                rows.append(create_row(name, percent, **cells))
                rows += [create_row(name, 50 + percent**2, "rim", **cells)] if has_secondary_results else []
    return StudyTables.from_rows(rows, SCHEMA, samples, points=points, design=ComparisonDesign(**design))


def test_anova_and_kruskal_wallis_match_published_values():
    row = build_tables(PLANT_WEIGHTS, uses_rank_test=True).comparisons[0]
    cells = [row[name] for name in ("anova_f", "anova_df", "anova_error_df", "anova_p", "kruskal_p")]
    assert cells == pytest.approx([5.181, 2, 17.128, 0.01739, 0.01842], rel=5e-4)


@pytest.mark.parametrize("third_group", [[5.0], [5.0, 5.0]])
def test_anova_is_empty_without_variance_in_every_group(third_group):
    rows = build_tables(PLANT_WEIGHTS | {"trt2": third_group}).comparisons
    assert [row["anova_p"] for row in rows] == [None, None]


def test_two_groups_have_no_anova_or_unrequested_rank_test():
    (row,) = build_tables({"a": [1, 2, 3], "b": [4, 5, 7]}).comparisons
    assert not {"anova_p", "p_rank", "timepoint"} & row.keys()


def test_rank_test_is_exact_for_separated_groups():
    (row,) = build_tables({"a": [1, 2, 3, 4], "b": [5, 6, 7, 90]}, uses_rank_test=True).comparisons
    assert row["p_rank"] == pytest.approx(2 / 70)  # Two of the 8-choose-4 arrangements.


def test_chosen_pairs_are_tested_once():
    rows = build_tables(PLANT_WEIGHTS, pairs=(("CTRL", "trt1"), ("trt1", "trt2"), ("trt2", "trt1"))).comparisons
    assert [(row["versus"], row["group"]) for row in rows] == [("ctrl", "trt1"), ("trt1", "trt2")]
    expected = stats.ttest_ind(PLANT_WEIGHTS["trt2"], PLANT_WEIGHTS["trt1"], equal_var=False).pvalue
    assert (rows[1]["difference"], rows[1]["p"], rows[1]["p_holm"]) == pytest.approx((0.865, expected, 2 * expected))


def test_secondary_results_do_not_change_primary_correction():
    expected = [row["p_holm"] for row in build_tables(PLANT_WEIGHTS).comparisons]
    rows = build_tables(PLANT_WEIGHTS, has_secondary_results=True).comparisons
    assert [row["p_holm"] for row in rows if row["family"] == "primary"] == expected
    best_secondary = min(rows[2:], key=lambda row: row["p"])
    assert best_secondary["p_holm"] == pytest.approx(6 * best_secondary["p"])


def test_primary_measure_and_region_are_selectable():
    design = {"primary_measure": "fat_percent_of_section", "primary_region": "Rim"}
    tables = build_tables(PLANT_WEIGHTS, has_secondary_results=True, **design)
    keys = {(row["region"], row["measure"]) for row in tables.comparisons if row["family"] == "primary"}
    assert keys == {("rim", "fat_percent_of_section")}
    assert format_result_sentences(tables.groups, tables.comparisons, SCHEMA)[0].startswith("fat (rim) is")


def test_absent_primary_region_is_reported():
    tables = build_tables(PLANT_WEIGHTS, primary_region="septum")
    assert "have no comparison" in format_result_sentences(tables.groups, tables.comparisons, SCHEMA)[-1]


def test_timepoints_are_paired_and_match_published_values():
    tables = build_tables(dict(reversed(SLEEP_HOURS.items())))
    (row,) = tables.comparisons
    assert len(tables.subjects) == 20
    assert (row["timepoint"], row["versus_timepoint"], row["test"]) == ("post", "pre", "paired")
    cells = [row[name] for name in ("difference", "low", "high", "p")]
    assert cells == pytest.approx([1.58, 0.7001142, 2.4598858, 0.002833], rel=1e-4)


def test_paired_tests_use_only_complete_subjects():
    percents = {("g", "pre"): [1, 2, 3, 4, 5, None], ("g", "post"): [2, 4, 6, 8, 10, 90]}
    (row,) = build_tables(percents, uses_rank_test=True).comparisons
    assert (row["subjects"], row["difference"], row["p_rank"]) == pytest.approx((5, 3, 2 / 2**5))


def test_timepoints_without_shared_subjects_are_unpaired():
    (row,) = build_tables({("g", "4"): [1, 2], ("g", "8"): [None, None, 5, 7]}).comparisons
    assert (row["test"], row["p"]) == ("welch", pytest.approx(stats.ttest_ind([1, 2], [5, 7], equal_var=False).pvalue))


def test_groups_and_point_counts_are_compared_per_timepoint():
    percents = {("a", "pre"): [10, 12], ("a", "post"): [11, 15], ("b", "pre"): [10, 13], ("b", "post"): [30, 35]}
    points = {f"{group}-{time}-0": [Point(0, 0, 1, 1, probability=0.01)] for group, time in percents}
    rows = build_tables(percents, points=StudyPoints(points, has_same_images=True)).comparisons
    between_groups = [("b", "pre", "a", "pre"), ("b", "post", "a", "post")]
    within_groups = [("a", "post", "a", "pre"), ("b", "post", "b", "pre")]
    keys = [(row["group"], row["timepoint"], row["versus"], row["versus_timepoint"]) for row in rows]
    assert keys == between_groups + within_groups + between_groups
    assert [row["difference"] for row in rows] == pytest.approx([0.5, 19.5, 2, 21, 0.5, 19.5])


@pytest.mark.parametrize(
    ("design", "message"),
    [
        ({"pairs": (("a", "c"),)}, "no group 'c'"),
        ({"pairs": (("a", "A"),)}, "with itself"),
        ({"primary_measure": "blood"}, "Choose from: fibrosis_percent, fat_percent_of_section"),
    ],
)
def test_invalid_design_is_rejected(design, message):
    with pytest.raises(NoisysegError, match=message):
        check_design(ComparisonDesign(**design), {"1": Sample("1", "a"), "2": Sample("2", "b")}, SCHEMA)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [([0.5, 0.05, 0.5, None], [1]), ([0.5, 0.25, 0.5, 5], [3]), ([0.5, 0.05], [0, 1]), ([0.25, 0.5], [])],
)
def test_outlying_pixel_size_is_flagged_by_name(sizes, expected):
    rows = [create_row(f"{index}.tif", 10, microns_per_pixel=size) for index, size in enumerate(sizes)]
    flags = [row["flags"] for row in StudyTables.from_rows(rows, SCHEMA, None).rows]
    assert (
        np.flatnonzero([f"pixel size of {index}.tif" in flag for index, flag in enumerate(flags)]).tolist() == expected
    )
