"""A study's tables, and CSV files that a spreadsheet opens correctly."""

import csv
from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import isfinite
from pathlib import Path
from statistics import median_high, median_low
from typing import Any, NamedTuple

import numpy as np

from napari_noisyseg.atomic import write_atomically
from napari_noisyseg.classes import ClassSchema
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.measurements.areas import REST_REGION, WHOLE_REGION
from napari_noisyseg.measurements.cohort import StudyPoints, compute_corrected_means
from napari_noisyseg.measurements.columns import CORRECTED_COLUMN, WHOLE_IMAGE_COLUMNS, Row, create_blank_row
from napari_noisyseg.measurements.comparisons import compute_comparison_rows, list_group_pairs
from napari_noisyseg.measurements.compartments import RIM_REGION
from napari_noisyseg.measurements.design import (
    DEFAULT_DESIGN,
    ComparisonDesign,
    resolve_group_pairs,
    resolve_primary_key,
)
from napari_noisyseg.measurements.groups import (
    GroupKey,
    Sample,
    build_group_rows,
    collect_subject_values,
    compute_group_means,
    compute_subject_rows,
    get_group_keys,
    join_sample_sheet,
)

_MAX_PIXEL_SIZE_RATIO = 3  # To the study's median. 20x and 40x scans, which differ by 2, are often mixed.
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_OUTLIER_THRESHOLD = 4  # In median absolute deviations (MAD) from the group's median.
_MAD_OFFSET = 1  # Percentage points added to the MAD, which can be 0.


class StudyTables(NamedTuple):
    rows: list[Row]
    subjects: list[Row]
    groups: list[Row]
    comparisons: list[Row]

    @classmethod
    def from_rows(
        cls,
        rows: Sequence[Row],
        schema: ClassSchema,
        samples: Mapping[str, Sample] | None,
        *,
        versus: str | None = None,
        points: StudyPoints | None = None,
        design: ComparisonDesign = DEFAULT_DESIGN,
    ) -> "StudyTables":
        """Build the tables from the image `rows`. The columns depend on `schema`, and not on which images failed.

        Args:
            samples: The sample sheet, by image name. Without it, only the first table has rows.
            versus: The reference group. The default is the sheet's first.
            points: The study's point count, which adds corrected means once it is finished.
            design: The pairs of groups to compare, the tests and the primary result.
        """
        blank_row = create_blank_row(schema)
        # `LV` on one image and `lv` on another are one region.
        spellings = {str(row["region"]).casefold(): row["region"] for row in reversed(rows)}
        rows = [blank_row | row | {"region": spellings[str(row["region"]).casefold()]} for row in rows]
        rows = _flag_outlying_pixel_sizes(_add_rest_rows(rows, blank_row))
        if samples is None:
            return cls(rows, [], [], [])
        rows = join_sample_sheet(rows, samples)
        subjects, keys = compute_subject_rows(rows, schema, samples), get_group_keys(samples)
        values = collect_subject_values(subjects, schema, keys)
        means = compute_group_means(values)
        if points and points.is_finished and schema.has_roles:
            corrected = compute_corrected_means(rows, subjects, schema, points)
            means[WHOLE_REGION, CORRECTED_COLUMN.name] = {key: corrected[key] for key in keys if key in corrected}
        pairs = list_group_pairs(keys, resolve_group_pairs(design, samples, versus))
        primary = resolve_primary_key(design, schema, (region for region, _ in means))
        comparisons = compute_comparison_rows(means, values, pairs, primary, uses_rank_test=design.uses_rank_test)
        return cls(rows, subjects, build_group_rows(means), comparisons)

    def get_nonempty_tables(self) -> dict[str, list[Row]]:
        """Return the tables that have rows, by file stem."""
        return {name: rows for name, rows in zip(("summary", *self._fields[1:]), self, strict=True) if rows}


def _add_rest_rows(rows: list[Row], blank_row: Row) -> list[Row]:
    """Add a `rest` row for each image without regions if others have one, so that its subject's `rest` includes it."""
    if not any(row["region"] == REST_REGION for row in rows):
        return rows
    images_with_regions = {row["image"] for row in rows if row["region"] not in (WHOLE_REGION, RIM_REGION)}
    all_rows = []
    for row in rows:
        all_rows.append(row)
        if row["region"] == WHOLE_REGION and row["status"] == "ok" and row["image"] not in images_with_regions:
            cells = {name: None if name in WHOLE_IMAGE_COLUMNS else row[name] for name in blank_row}
            all_rows.append(cells | {"region": REST_REGION})
    return all_rows


def _flag_outlying_pixel_sizes(rows: list[Row]) -> list[Row]:
    """Return `rows` with a flag on each image whose pixel size is `_MAX_PIXEL_SIZE_RATIO` times off the median."""
    sizes = {row["image"]: float(size) for row in rows if (size := row["microns_per_pixel"])}
    # An even count has two medians. If those are far apart, either half may be wrong, so both are flagged.
    medians = (median_low(sizes.values()), median_high(sizes.values())) if sizes else ()
    flags = {
        name: f"the pixel size of {name} is {size:.3g} µm, but about {median:.3g} µm in other images: check its file"
        for name, size in sizes.items()
        for median in medians
        if max(size / median, median / size) >= _MAX_PIXEL_SIZE_RATIO
    }
    return [row | {"flags": "; ".join(filter(None, [str(row["flags"]), flags.get(row["image"])]))} for row in rows]


def rank_rows_by_anomaly(image_rows: Sequence[Row], measure: str) -> list[tuple[Row, str]]:
    """Return (row, warning or "") for `image_rows`: failures, then flags, then by `measure`'s deviation in a group."""
    values_by_group: dict[GroupKey, list[Any]] = defaultdict(list)
    for row in image_rows:
        if row.get(measure) is not None:
            values_by_group[GroupKey.from_row(row)].append(row[measure])
    medians = {group: np.median(values) for group, values in values_by_group.items()}
    mads = {group: np.median(abs(values - medians[group])) for group, values in values_by_group.items()}
    entries = []
    for row in image_rows:
        value, group, is_measured = row.get(measure), GroupKey.from_row(row), row["status"] == "ok"
        score = 0 if value is None else abs(float(value) - medians[group]) / (mads[group] + _MAD_OFFSET)
        is_outlier = group.label and score > _OUTLIER_THRESHOLD and len(values_by_group[group]) > 3
        outlier_warning = "far from the others in its group" if is_outlier else ""
        warning = str(row["flags"] or outlier_warning) if is_measured else f"Not measured: {row['status']}"
        entries.append(((is_measured, not row["flags"], not is_outlier, -score), row, warning))
    return [(row, warning) for _, row, warning in sorted(entries, key=lambda entry: entry[0])]


def write_table(path: Path, rows: Sequence[Mapping[str, str | int | float | None]]) -> None:
    """Write `rows` to `path` as CSV. Floats in a column with `percent` in its name get three decimals."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    try:
        # Without the byte-order mark, Excel decodes UTF-8 with the system's code page.
        with (
            write_atomically(path) as temporary_path,
            temporary_path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file,
        ):
            writer = csv.writer(file)
            writer.writerow(_format_cell(column, column) for column in columns)
            writer.writerows([_format_cell(column, row.get(column)) for column in columns] for row in rows)
    except OSError as error:
        message = f"{path} cannot be written: {error.strerror}. If another program has it open, close it there."
        raise NoisysegError(message) from error


def _format_cell(column: str, value: str | int | float | None) -> str:
    if isinstance(value, str):
        # A leading apostrophe keeps a spreadsheet from evaluating the text as a formula.
        return f"'{value}" if value.startswith(_FORMULA_PREFIXES) else value
    if value is None or not isfinite(value):
        return ""
    if isinstance(value, int | np.integer):
        return str(value)
    if "percent" in column:
        return f"{value:z.3f}"
    # Six decimals, or six significant digits where that is more: one pixel is under 0.000001 mm².
    return np.format_float_positional(value + 0.0, precision=6, fractional=abs(value) >= 1, trim="-")
