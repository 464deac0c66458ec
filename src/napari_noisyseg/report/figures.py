"""Figures for a paper, as SVG and PDF with editable text."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from math import ceil
from pathlib import Path
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from PIL import Image

from napari_noisyseg.atomic import write_atomically
from napari_noisyseg.classes import ClassSchema
from napari_noisyseg.measurements.areas import WHOLE_REGION
from napari_noisyseg.measurements.columns import Rows, get_compared_columns, get_group_measures
from napari_noisyseg.measurements.comparisons import PAIRED_TEST, PRIMARY_FAMILY
from napari_noisyseg.measurements.compartments import RIM_REGION
from napari_noisyseg.measurements.groups import GroupKey, group_rows
from napari_noisyseg.report.overlays import ImageMaskPair, compute_scale_bar
from napari_noisyseg.report.paragraph import sanitise_xml_text
from napari_noisyseg.report.sentences import format_p_value, get_primary_key, select_omnibus_rows
from napari_noisyseg.report.tables import StudyTables

MAX_PANELS, MAX_EXAMPLES = 12, 12
_INSET_FRACTION, _INSET_ZOOM = 0.4, 3  # The fraction is of the image's width and height.
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    "svg.hashsalt": "noisyseg",  # A random salt would change the file on every run, and add to the run's history.
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_UNCLIPPED: dict[str, Any] = {"clip_on": False, "in_layout": False}
_UNDATED_METADATA = {".svg": {"Date": None}, ".pdf": {"CreationDate": None}}


@contextmanager
def _open_figure(paths: Sequence[Path], width_inches: float, height_inches: float) -> Iterator[Figure]:
    """Yield a figure, and save it to each of `paths` on exit."""
    with rc_context(_STYLE), warnings.catch_warnings():
        # The SVG stores text as text, so the viewer's fonts supply missing glyphs.
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        yield (figure := Figure((width_inches, height_inches), layout="constrained"))
        for path in paths:
            with write_atomically(path) as temporary_path:
                figure.savefig(temporary_path, dpi=300, metadata=_UNDATED_METADATA.get(path.suffix))


def _wrap_text(text: str, width: int) -> str:
    return fill(sanitise_xml_text(text), width, max_lines=4, placeholder="…")


def write_group_plot(paths: Sequence[Path], tables: StudyTables, schema: ClassSchema) -> None:
    """Plot the subjects, means, intervals and tests in `tables` to each of `paths`, a panel per region and measure."""
    measures, primary = get_group_measures(schema), get_primary_key(tables.comparisons, schema)
    all_panels = group_rows(tables.groups, "region", "measure")
    panels = sorted(all_panels.items(), key=lambda item: (item[0] != primary, item[0][0] != WHOLE_REGION))[:MAX_PANELS]
    whole_title = "without the rim" if any(region == RIM_REGION for region, _ in all_panels) else "whole section"
    panel_width = min(1.0 + 0.7 * max(map(len, all_panels.values())), 40)
    row_count = ceil(len(panels) / max(int(10 / panel_width), 1))
    column_count = ceil(len(panels) / row_count)
    with _open_figure(paths, max(panel_width * column_count, 2.8), 2.9 * row_count + 0.4) as figure:
        for index, ((region, measure), groups) in enumerate(panels, 1):
            axes = figure.add_subplot(row_count, column_count, index)
            subjects = [row for row in tables.subjects if row["region"] == region and row.get(measure) is not None]
            comparisons = [row for row in tables.comparisons if (row["region"], row["measure"]) == (region, measure)]
            _plot_groups(axes, groups, subjects, comparisons, measure)
            axes.set_ylabel(_wrap_text(measures[measure].heading, 40))
            if len(panels) > 1:
                axes.set_title(_wrap_text(whole_title if region == WHOLE_REGION else region, 24), fontsize=9)
        caption = f"One dot a subject. Mean and 95% interval.{_describe_brackets(tables.comparisons)}"
        figure.supxlabel(fill(caption, int(19 * figure.get_figwidth())), fontsize=6.5)


def _describe_brackets(comparisons: Rows) -> str:
    if not comparisons:
        return ""
    names = ("Mann-Whitney's", "Wilcoxon's") if "p_rank" in comparisons[0] else ("Welch's", "a paired t-test's")
    paired_note = f", or {names[1]} within subjects" if any(row["test"] == PAIRED_TEST for row in comparisons) else ""
    primary_count = sum(row["family"] == PRIMARY_FAMILY for row in comparisons)
    correction = ", with Holm's correction" if max(primary_count, len(comparisons) - primary_count) > 1 else ""
    scope = " for the first panel and the others separately" if 0 < primary_count < len(comparisons) else ""
    return f" p is {names[0]}{paired_note}{correction and correction + scope}."


def _plot_groups(axes: Axes, groups: Rows, subjects: Rows, comparisons: Rows, measure: str) -> None:
    positions = {GroupKey.from_row(row): x for x, row in enumerate(groups)}
    upper_values = [row[name] or 0 for row in groups for name in ("mean_percent", "high_percent")]
    y_max = max(*upper_values, *(row[measure] for row in subjects), 1)
    dots: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for (key, x), row in zip(positions.items(), groups, strict=True):
        members = sorted((item for item in subjects if GroupKey.from_row(item) == key), key=lambda item: item[measure])
        values = np.array([member[measure] for member in members])
        # Offset each dot horizontally by the number of dots just below it.
        overlap_counts = (np.arange(len(values)) - np.searchsorted(values, values - 0.03 * y_max)) % 7
        offsets = 0.07 * np.ceil(overlap_counts / 2) * (-1.0) ** overlap_counts
        axes.plot(x + offsets, values, "o", color="#0072b2", mec="white", mew=0.4, ms=5, zorder=3, **_UNCLIPPED)
        axes.hlines(row["mean_percent"], x - 0.28, x + 0.28, "black", lw=1.4)
        if row["low_percent"] is not None:
            axes.plot([x, x], [row["low_percent"], row["high_percent"]], "k_-", lw=0.8, ms=8, **_UNCLIPPED)
        for member, offset in zip(members, offsets, strict=True):
            dots.setdefault((key.group, member["subject"]), []).append((x + offset, member[measure]))
    # Lines join a subject's timepoints.
    for segment in (segment for subject_dots in dots.values() for segment in pairwise(subject_dots)):
        axes.plot(*np.transpose(segment), color="#9aa4b1", lw=0.6, zorder=1)
    bracket_y = y_max
    for comparison in comparisons:
        if (p_value := comparison.get("p_rank_holm", comparison["p_holm"])) is not None:
            bracket_y += 0.11 * y_max
            ends = sorted((positions[GroupKey.from_row(comparison)], positions[GroupKey.from_reference(comparison)]))
            axes.plot(np.repeat(ends, 2), bracket_y - 0.02 * y_max * np.array([1, 0, 0, 1]), "k", lw=0.6)
            axes.text(sum(ends) / 2, bracket_y, format_p_value(p_value), ha="center", va="bottom", fontsize=7)
    omnibus_notes = []
    for row in select_omnibus_rows(comparisons):
        name, column = ("Kruskal-Wallis", "kruskal_p") if "kruskal_p" in row else ("Welch's ANOVA", "anova_p")
        timepoint = sanitise_xml_text(GroupKey.from_row(row).timepoint)
        omnibus_notes.append(f"{name}{timepoint and f' at {timepoint}'}: {format_p_value(row[column])}")
    axes.set_xlabel("\n".join(omnibus_notes), fontsize=7)
    tick_labels = [
        f"{_wrap_text(key.label or 'all', 11)}\nn = {row['subjects']}"
        for key, row in zip(positions, groups, strict=True)
    ]
    axes.set_xticks(range(len(groups)), tick_labels)
    axes.set(xlim=(-0.6, len(groups) - 0.4), ylim=(0, bracket_y + 0.1 * y_max))
    axes.set_yticks([tick for tick in axes.get_yticks() if tick <= min(100, bracket_y + 0.1 * y_max)])


def select_median_images(tables: StudyTables, schema: ClassSchema) -> dict[str, str]:
    """Return the name of each group's median image in `tables`, by caption. The median avoids selection bias."""
    headline, names_by_caption = get_compared_columns(schema)[0], {}
    rows: Rows = [row for row in tables.rows if row["region"] == WHOLE_REGION and row[headline.name] is not None]
    for group in list(dict.fromkeys(map(GroupKey.from_row, tables.groups)))[:MAX_EXAMPLES]:
        members = (row for row in rows if row["subject"] is not None and GroupKey.from_row(row) == group)
        if sorted_rows := sorted(members, key=lambda row: row[headline.name]):
            median = sorted_rows[(len(sorted_rows) - 1) // 2]
            caption = f"{group.label or 'all'}: {median[headline.name]:.1f}% {headline.title.lower()}"
            names_by_caption[f"{_wrap_text(caption, 36)}\n{_wrap_text(median['image'], 36)}"] = median["image"]
    return names_by_caption


def _draw_inset(axes: Axes, image: Image.Image) -> None:
    """Outline the centre of `image` on `axes`, and show it magnified `_INSET_ZOOM` times in the lower left corner."""
    side = _INSET_FRACTION / _INSET_ZOOM
    start = (1 - side) / 2
    axes.add_patch(Rectangle((start, start), side, side, transform=axes.transAxes, fill=False, lw=0.6))
    inset = axes.inset_axes((0, 0, _INSET_FRACTION, _INSET_FRACTION), xticks=[], yticks=[], in_layout=False)
    inset.imshow(image, extent=(0, 1, 0, 1), aspect="auto")
    inset.set(xlim=(start, start + side), ylim=(start, start + side))
    inset.spines[:].set_visible(True)


def write_example_figure(paths: Sequence[Path], pairs: Mapping[str, ImageMaskPair], legend: Mapping[str, str]) -> None:
    """Draw each of `pairs` (by caption), scan above mask, to each of `paths`. `legend` maps class names to colours."""
    aspect_ratio = min(max(0.25, *(pair.scan.height / pair.scan.width for pair in pairs.values())), 2)
    with _open_figure(paths, max(2.4 * len(pairs), 3.2), 4.8 * aspect_ratio + 0.9) as figure:
        grid = figure.subplots(2, len(pairs), squeeze=False)
        for (caption, pair), (scan_axes, mask_axes) in zip(pairs.items(), grid.T, strict=True):
            scan_axes.set_title(caption, fontsize=8)
            for axes, image in ((scan_axes, pair.scan), (mask_axes, pair.mask)):
                axes.imshow(image)
                axes.set_axis_off()
                _draw_inset(axes, image)
            if pair.width_microns:
                (fraction, label), transform = compute_scale_bar(pair.width_microns), mask_axes.transAxes
                line_style = {"transform": transform, "clip_on": False, "solid_capstyle": "butt"}
                mask_axes.plot([1 - fraction, 1], [-0.03, -0.03], "k", lw=2, **line_style)
                mask_axes.text(0.98 - fraction, -0.03, label, transform=transform, ha="right", va="center", fontsize=7)
        handles = [Patch(facecolor=colour, edgecolor="#555555", lw=0.5) for colour in legend.values()]
        labels, column_count = list(map(sanitise_xml_text, legend)), min(len(handles), 2 * len(pairs) + 1)
        figure.legend(handles, labels, loc="outside lower center", ncols=column_count, frameon=False)
