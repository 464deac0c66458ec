"""Tests between groups, and between the timepoints of a group: the rows of comparisons.csv."""

__lazy_modules__ = ["scipy.stats"]

from collections.abc import Mapping, Sequence
from itertools import chain
from statistics import variance

from scipy.stats import f_oneway, kruskal, mannwhitneyu, wilcoxon

from napari_noisyseg.measurements.columns import Row
from napari_noisyseg.measurements.groups import TIMEPOINT, GroupKey, GroupMeans, MeasureKey, SubjectValues
from napari_noisyseg.measurements.statistics import MeanEstimate, apply_holm_correction

PRIMARY_FAMILY, SECONDARY_FAMILY = "primary", "secondary"
WELCH_TEST, PAIRED_TEST = "welch", "paired"
_ANOVA_COLUMNS = ("anova_f", "anova_df", "anova_error_df", "anova_p")
_MIN_ANOVA_GROUPS = 3

type GroupPair = tuple[GroupKey, GroupKey]  # (reference, group)


def list_group_pairs(keys: Sequence[GroupKey], name_pairs: Sequence[tuple[str, str]]) -> list[GroupPair]:
    """Return `name_pairs` at each timepoint of `keys`, then each group's first timepoint with each later one."""
    # (a, b) and (b, a) are one test, and would count twice in Holm's correction.
    unique_pairs: dict[frozenset[str], tuple[str, str]] = {}
    for pair in name_pairs:
        unique_pairs.setdefault(frozenset(pair), pair)
    pairs = [
        (GroupKey(reference, timepoint), GroupKey(group, timepoint))
        for timepoint in dict.fromkeys(key.timepoint for key in keys)
        for reference, group in unique_pairs.values()
    ]
    baselines = {key.group: key for key in reversed(keys)}
    return pairs + [(baselines[key.group], key) for key in keys if key != baselines[key.group]]


def compute_comparison_rows(
    means: GroupMeans, values: SubjectValues, pairs: Sequence[GroupPair], primary: MeasureKey, *, uses_rank_test: bool
) -> list[Row]:
    """Test each of `pairs` on each region and measure of `means`.

    Args:
        means: Each group's mean, by (region, measure).
        values: The subjects' values behind `means`. A measure without them, such as the point count's, gets only
            Welch's t-test between groups.
        pairs: (reference, group) keys. A pair that lacks a mean has no row.
        primary: The (region, measure) whose tests are one family in Holm's correction. All other tests are another.
        uses_rank_test: Whether to add the columns `p_rank`, `p_rank_holm` and `kruskal_p`.
    """
    rows: list[Row] = []
    has_anova = len({key.group for groups in means.values() for key in groups}) >= _MIN_ANOVA_GROUPS
    for (region, measure), groups in means.items():
        subjects = values.get((region, measure), {})
        omnibus_cells = {
            timepoint: _compare_all_groups(subjects, timepoint, uses_rank_test=uses_rank_test)
            for timepoint in {key.timepoint for key in groups if has_anova}
        }
        for reference, key in pairs:
            is_within_group = reference.group == key.group
            if reference not in groups or key not in groups or (is_within_group and not subjects):
                continue
            row: Row = {"region": region, "measure": measure, "group": key.group, "versus": reference.group}
            if key.timepoint:
                row |= {TIMEPOINT: key.timepoint, "versus_timepoint": reference.timepoint}
            row |= _compare_pair(groups, subjects, (reference, key), uses_rank_test=uses_rank_test)
            row["family"] = PRIMARY_FAMILY if (region, measure) == primary else SECONDARY_FAMILY
            cells = omnibus_cells.get(key.timepoint, {})
            rows.append(row | (dict.fromkeys(cells) if is_within_group else cells))
    for family in (PRIMARY_FAMILY, SECONDARY_FAMILY):
        for column in ("p", "p_rank"):
            _add_holm_correction([row for row in rows if row["family"] == family], column)
    return rows


def _add_holm_correction(rows: Sequence[Row], column: str) -> None:
    p_values = {index: float(p_value) for index, row in enumerate(rows) if (p_value := row.get(column)) is not None}
    for index, corrected in zip(p_values, apply_holm_correction(list(p_values.values())), strict=True):
        rows[index][f"{column}_holm"] = corrected


def _compare_pair(
    means: Mapping[GroupKey, MeanEstimate],
    values: Mapping[GroupKey, Mapping[str, float]],
    pair: GroupPair,
    *,
    uses_rank_test: bool,
) -> Row:
    """Test `pair` within subjects if it is two timepoints that share any, and otherwise by Welch's t-test."""
    reference, key = pair
    reference_values, group_values = values.get(reference, {}), values.get(key, {})
    shared_subjects = [name for name in group_values if reference.group == key.group and name in reference_values]
    if changes := [group_values[name] - reference_values[name] for name in shared_subjects]:
        difference, counts = MeanEstimate.from_values(changes), (len(changes), len(changes))
    else:
        difference, counts = means[key] - means[reference], (means[key].subject_count, means[reference].subject_count)
    (low, high), p_value = difference.compute_interval(), difference.compute_p_value()
    row: Row = {"difference": difference.value, "low": low, "high": high, "p": p_value, "p_holm": None}
    row |= {"subjects": counts[0], "versus_subjects": counts[1], "test": PAIRED_TEST if changes else WELCH_TEST}
    if uses_rank_test:
        samples = list(group_values.values()), list(reference_values.values())
        rank_p_value = None
        if len(changes) > 1 and any(changes):
            rank_p_value = float(wilcoxon(changes).pvalue)
        elif not changes and _is_rankable(samples):
            rank_p_value = float(mannwhitneyu(*samples).pvalue)
        row |= {"p_rank": rank_p_value, "p_rank_holm": None}
    return row


def _is_rankable(samples: Sequence[Sequence[float]]) -> bool:
    return min(map(len, samples)) > 1 and len(set(chain(*samples))) > 1


def _compare_all_groups(values: Mapping[GroupKey, Mapping[str, float]], timepoint: str, *, uses_rank_test: bool) -> Row:
    """Return Welch's ANOVA over the groups of `values` at `timepoint`, which is None unless every group varies."""
    samples = [list(subjects.values()) for key, subjects in values.items() if key.timepoint == timepoint]
    row: Row = dict.fromkeys([*_ANOVA_COLUMNS, *(["kruskal_p"] if uses_rank_test else [])])
    if len(samples) < _MIN_ANOVA_GROUPS:
        return row
    if all(len(set(sample)) > 1 for sample in samples):
        result = f_oneway(*samples, equal_var=False)
        cells = float(result.statistic), len(samples) - 1, _compute_error_degrees(samples), float(result.pvalue)
        row |= dict(zip(_ANOVA_COLUMNS, cells, strict=True))
    if uses_rank_test and _is_rankable(samples):
        row["kruskal_p"] = float(kruskal(*samples).pvalue)
    return row


def _compute_error_degrees(samples: Sequence[Sequence[float]]) -> float:
    """Return the denominator's degrees of freedom in Welch's ANOVA, which scipy does not report."""
    weights = [len(sample) / variance(sample) for sample in samples]
    terms = ((1 - weight / sum(weights)) ** 2 / (len(s) - 1) for weight, s in zip(weights, samples, strict=True))
    return (len(samples) ** 2 - 1) / (3 * sum(terms))
