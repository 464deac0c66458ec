"""A study's result in sentences, for the report, the panel and the command."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from napari_noisyseg.classes import ClassSchema
from napari_noisyseg.measurements.areas import WHOLE_REGION
from napari_noisyseg.measurements.columns import CORRECTED_COLUMN, Rows, get_group_measures
from napari_noisyseg.measurements.comparisons import PAIRED_TEST, PRIMARY_FAMILY
from napari_noisyseg.measurements.groups import GroupKey, MeasureKey


def format_p_value(p_value: float) -> str:
    """Format `p_value` with two significant digits, as `p = 0.012` or `p < 0.0001`."""
    return "p < 0.0001" if p_value < 1e-4 else f"p = {p_value:.2g}"


def format_count(count: int, noun: str, plural_suffix: str = "s") -> str:
    """Return `count` and `noun`, which takes `plural_suffix` unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else plural_suffix}"


def join_words(words: Sequence[str]) -> str:
    """Join `words` as `a, b and c`."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def format_anova(comparison_row: Mapping[str, Any]) -> str:
    """Format Welch's ANOVA in `comparison_row`, as `F(2, 5.3) = 41.2, p = 0.00059`."""
    row = comparison_row
    return f"F({row['anova_df']}, {row['anova_error_df']:.1f}) = {row['anova_f']:.1f}, {format_p_value(row['anova_p'])}"


def select_omnibus_rows(comparisons: Rows) -> Rows:
    """Return one of `comparisons` for each region, measure and timepoint that has a test over all groups."""
    rows = (row for row in comparisons if row.get("anova_p") is not None or row.get("kruskal_p") is not None)
    return list({(row["region"], row["measure"], GroupKey.from_row(row).timepoint): row for row in rows}.values())


def get_primary_key(comparisons: Rows, schema: ClassSchema) -> MeasureKey:
    """Return the (region, measure) of the primary family of `comparisons`, or else the headline of `schema`."""
    keys = ((row["region"], row["measure"]) for row in comparisons if row["family"] == PRIMARY_FAMILY)
    return next(keys, (WHOLE_REGION, next(iter(get_group_measures(schema)))))


def format_group_sizes(subjects: Rows) -> str:
    """Return how many of `subjects` were measured in each group, and their images. It is empty if there are none."""
    image_counts = defaultdict[GroupKey, list[int]](list)
    for row in subjects:
        if row["region"] == WHOLE_REGION:
            image_counts[GroupKey.from_row(row)].append(row["images"])
    phrases = [
        f"{key.label or 'All'}: {format_count(sum(map(bool, counts)), 'subject')}, "
        f"{format_count(sum(counts), 'image')}."
        for key, counts in image_counts.items()
    ]
    if image_counts and max(map(max, image_counts.values())) == 1:
        phrases.append("No images were pooled: if several are of one animal, give them one subject in the sheet.")
    return " ".join(phrases)


def format_result_sentences(groups: Rows, comparisons: Rows, schema: ClassSchema) -> list[str]:
    """Describe the primary result in `groups` and `comparisons` for `schema`, then the point count's."""
    keys = dict.fromkeys([get_primary_key(comparisons, schema), (WHOLE_REGION, CORRECTED_COLUMN.name)])
    sentences = [sentence for key in keys for sentence in _describe_measure(groups, comparisons, schema, key)]
    if comparisons and all(row["family"] != PRIMARY_FAMILY for row in comparisons):
        sentences.append(
            "The primary measure and region have no comparison, so Holm's correction is over all the tests. "
            "Check their names against groups.csv."
        )
    return sentences


def _describe_measure(groups: Rows, comparisons: Rows, schema: ClassSchema, key: MeasureKey) -> Iterator[str]:
    region, column = key[0], get_group_measures(schema)[key[1]]
    title = column.title if region == WHOLE_REGION else f"{column.title} ({region})"
    phrases = {
        group: f"{row['mean_percent']:.1f}%{group.label and f' in {group.label}'} "
        f"({format_count(row['subjects'], 'subject')})"
        for row in groups
        if (row["region"], row["measure"]) == key
        for group in [GroupKey.from_row(row)]
    }
    tests = [row for row in comparisons if (row["region"], row["measure"]) == key]
    if phrases and not tests:
        yield f"{title} is {join_words(list(phrases.values()))}."
    for row in tests:
        change = "a difference"
        if row["test"] == PAIRED_TEST:
            change = f"within {format_count(row['subjects'], 'subject')}, a paired difference"
        is_corrected = sum(other["p"] is not None for other in comparisons if other["family"] == row["family"]) > 1
        yield (
            f"{title} is {phrases[GroupKey.from_row(row)]} and {phrases[GroupKey.from_reference(row)]}: "
            f"{change} of {row['difference']:z.1f} points{_format_outcome(row, is_corrected=is_corrected)}."
        )
    for row in select_omnibus_rows(tests):
        results = [f"Welch's ANOVA gives {format_anova(row)}"] if row["anova_p"] is not None else []
        if row.get("kruskal_p") is not None:
            results.append(f"the Kruskal-Wallis test gives {format_p_value(row['kruskal_p'])}")
        timepoint = GroupKey.from_row(row).timepoint
        yield f"Over all groups{timepoint and f' at {timepoint}'}, {'; '.join(results)}."


def _format_outcome(row: Mapping[str, Any], *, is_corrected: bool) -> str:
    def format_test(column: str) -> str:
        holm = f"; {format_p_value(row[f'{column}_holm'])} with Holm's correction" if is_corrected else ""
        return format_p_value(row[column]) + holm

    outcome = ", too few or too alike for a t-test"
    if row["p"] is not None:
        outcome = f" (95% interval {row['low']:z.1f} to {row['high']:z.1f}, {format_test('p')})"
    return outcome + (f". By rank test, {format_test('p_rank')}" if row.get("p_rank") is not None else "")
