"""Results by subject and by group. The subject is the unit: its slides are pooled, never counted as replicates."""

__lazy_modules__ = ["pandas"]

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from napari_noisyseg.classes import ClassSchema, is_same_name
from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.measurements.areas import WHOLE_REGION
from napari_noisyseg.measurements.columns import (
    Row,
    Rows,
    WeightedRows,
    create_blank_row,
    get_all_columns,
    get_compared_columns,
)
from napari_noisyseg.measurements.statistics import MeanEstimate

TIMEPOINT = "timepoint"
_BASELINE_NAME = re.compile("pre|before|baseline", re.IGNORECASE)


class GroupKey(NamedTuple):
    """A group at one timepoint, which is empty in a study without timepoints."""

    group: str
    timepoint: str = ""

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> "GroupKey":
        """Return the key of `row`, which is from any table of a study."""
        return cls(row.get("group") or "", row.get(TIMEPOINT) or "")

    @classmethod
    def from_reference(cls, comparison_row: Mapping[str, Any]) -> "GroupKey":
        """Return the key of the reference in `comparison_row`."""
        return cls(comparison_row["versus"], comparison_row.get("versus_timepoint") or "")

    @property
    def label(self) -> str:
        return ", ".join(filter(None, self))


type MeasureKey = tuple[str, str]  # (region, measure)
type GroupMeans = dict[MeasureKey, dict[GroupKey, MeanEstimate]]
type SubjectValues = dict[MeasureKey, dict[GroupKey, dict[str, float]]]  # The last key is the subject.


class Sample(NamedTuple):
    subject: str
    group: str
    columns: tuple[tuple[str, str], ...] = ()  # The sheet's other (heading, cell) pairs, the timepoint among them.

    @property
    def timepoint(self) -> str:
        return dict(self.columns).get(TIMEPOINT, "")


def group_rows(rows: Rows, *columns: str) -> dict[tuple[Any, ...], Rows]:
    """Group `rows` by their values in `columns`, in order of first appearance. Rows with None there are dropped."""
    # Only the keys enter the frame, which would turn None into NaN and integers into floats in the other columns.
    keys = pd.DataFrame(rows, columns=columns, dtype=object)
    return {key: [rows[index] for index in group.index] for key, group in keys.groupby(list(columns), sort=False)}


def get_group_names(samples: Mapping[str, Sample]) -> list[str]:
    """Return the distinct groups of `samples`, in the sheet's order."""
    return list(dict.fromkeys(sample.group for sample in samples.values()))


def get_group_keys(samples: Mapping[str, Sample]) -> list[GroupKey]:
    """Return each group of `samples` at each of its timepoints. Both are in the sheet's order, but `pre` leads."""
    keys = dict.fromkeys(GroupKey(sample.group, sample.timepoint) for sample in samples.values())
    group_indices = {name: index for index, name in enumerate(get_group_names(samples))}
    # A sheet that is sorted by file name lists `post` before `pre`.
    timepoints = sorted(dict.fromkeys(key.timepoint for key in keys), key=lambda name: not _BASELINE_NAME.match(name))
    timepoint_indices = {name: index for index, name in enumerate(timepoints)}
    return sorted(keys, key=lambda key: (group_indices[key.group], timepoint_indices[key.timepoint]))


def get_reference_group(samples: Mapping[str, Sample] | None, versus: str | None) -> str:
    """Return the group of `samples` that matches `versus`, or the first group if `versus` is None."""
    names = get_group_names(samples or {})
    matches = [name for name in names if versus is None or is_same_name(name, versus)]
    if not matches:
        advice = f"The sheet's are: {', '.join(names)}." if any(names) else "Give a sample sheet that has groups."
        raise NoisysegError(f"There is no group {versus!r} to compare with. {advice}")
    return matches[0]


def join_sample_sheet(rows: Sequence[Row], samples: Mapping[str, Sample]) -> list[Row]:
    """Return `rows` with the columns of `samples`, joined by image. An unlisted image is flagged and has no group."""
    joined_rows = []
    for row in rows:
        subject, group, cells = samples.get(str(row["image"]), (None, None, ()))
        joined: Row = {"image": row["image"], "subject": subject, "group": group} | row
        if subject is None:
            joined["flags"] = "; ".join(filter(None, [str(row["flags"]), "not in the sample sheet"]))
        # A heading in the sheet must not overwrite a measured column.
        reserved = {*joined, "images"}
        joined_rows.append(joined | {f"{name} (sheet)" if name in reserved else name: cell for name, cell in cells})
    return joined_rows


def compute_subject_rows(rows: Rows, schema: ClassSchema, samples: Mapping[str, Sample]) -> list[Row]:
    """Pool `rows` by area into one row per subject, timepoint and region, in the order of `samples`.

    A cell of the sheet is copied if all the subject's images agree on it, and is None otherwise.
    """
    sheet_indices = {name: index for index, name in enumerate(samples)}
    rows = sorted(rows, key=lambda row: sheet_indices.get(row["image"], 0))
    reserved = {*create_blank_row(schema), "subject", "group", *(column.name for column in get_all_columns(schema))}
    has_timepoints, subject_rows = any(TIMEPOINT in row for row in rows), []
    # A sheet that an earlier release read can give a timepoint for only some images.
    rows = [{**row, TIMEPOINT: row.get(TIMEPOINT, "")} for row in rows] if has_timepoints else rows
    key_columns = ("subject", "group", *([TIMEPOINT] if has_timepoints else []), "region")
    for key, images in group_rows(rows, *key_columns).items():
        cells = {name: cell for name, cell in images[0].items() if name not in reserved}
        cells |= {name: None for name, cell in cells.items() if any(row.get(name) != cell for row in images)}
        subject_rows.append(dict(zip(key_columns, key, strict=True)) | _pool_rows(images, schema) | cells)
    return subject_rows


def attach_pixel_areas(rows: Rows) -> WeightedRows:
    """Pair each of `rows` with its pixel area in µm², or with 1 if any pixel size is unknown."""
    has_sizes = all(row["microns_per_pixel"] for row in rows)
    return [(row, row["microns_per_pixel"] ** 2 if has_sizes else 1) for row in rows]


def _pool_rows(rows: Rows, schema: ClassSchema) -> Row:
    measured = [row for row in rows if row["status"] == "ok"]
    pixel_sizes, weighted_rows, flags = [row["microns_per_pixel"] for row in measured], attach_pixel_areas(measured), []
    if len(rows) > len(measured):
        flags.append(f"{len(rows) - len(measured)} of its images could not be measured")
    if any(row["flags"] for row in measured):
        flags.append("some of its images are flagged")
    if any(pixel_sizes) and not all(pixel_sizes):
        flags.append("pooled by pixels, since some of its images have no pixel size")
    aggregators = {column.name: column.aggregator for column in get_all_columns(schema) if column.aggregator}
    values = {name: aggregate(weighted_rows, name) for name, aggregate in aggregators.items()}
    model_id = measured[0]["model_id"] if measured else None
    return {"images": len(measured), "flags": "; ".join(flags), **values, "model_id": model_id}


def collect_subject_values(subject_rows: Rows, schema: ClassSchema, keys: Sequence[GroupKey]) -> SubjectValues:
    """Return the compared columns of `schema` in `subject_rows`: the whole image first, and groups in `keys` order.

    A value that was not measured is omitted, and so is a group or a measure that then has none.
    """
    values: SubjectValues = {}
    key_indices = {key: index for index, key in enumerate(keys)}
    rows_by_region = group_rows(sorted(subject_rows, key=lambda row: row["region"] != WHOLE_REGION), "region")
    for (region,), rows in rows_by_region.items():
        sorted_rows = sorted(rows, key=lambda row: key_indices[GroupKey.from_row(row)])
        for column in get_compared_columns(schema):
            for row in (row for row in sorted_rows if row[column.name] is not None):
                groups = values.setdefault((region, column.name), {})
                groups.setdefault(GroupKey.from_row(row), {})[row["subject"]] = row[column.name]
    return values


def compute_group_means(values: SubjectValues) -> GroupMeans:
    """Average `values` over the subjects of each group."""
    return {
        measure_key: {key: MeanEstimate.from_values(list(subjects.values())) for key, subjects in groups.items()}
        for measure_key, groups in values.items()
    }


def build_group_rows(means: GroupMeans) -> list[Row]:
    """Return the rows of groups.csv: each of `means` with its 95% interval, clipped to the range 0 to 100."""
    rows: list[Row] = []
    for (region, measure), groups in means.items():
        for key, mean in groups.items():
            low, high = mean.compute_interval()
            row: Row = {"group": key.group, **({TIMEPOINT: key.timepoint} if key.timepoint else {})}
            row |= {"region": region, "measure": measure, "subjects": mean.subject_count}
            row |= {"mean_percent": mean.value, "sd_percent": mean.standard_deviation}
            row["low_percent"] = None if low is None else min(max(low, 0.0), mean.value)
            row["high_percent"] = None if high is None else max(min(high, 100.0), mean.value)
            rows.append(row)
    return rows
