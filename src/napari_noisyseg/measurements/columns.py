"""Every measurement, with its columns, their units, and how a subject's images are pooled.

The tables, the panel and the report are generated from `MEASUREMENTS`. To add one, write its two functions here.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from napari_noisyseg.arrays import Sliceable
from napari_noisyseg.classes import BLOOD, FIBROSIS, ClassSchema, is_same_name
from napari_noisyseg.flags import Flag, FlagCode
from napari_noisyseg.inference.prediction import Prediction
from napari_noisyseg.measurements.areas import RegionArea
from napari_noisyseg.measurements.points import PointCount, estimate_percent_from_points
from napari_noisyseg.measurements.scores import compare, unsupervised_score

type Row = dict[str, str | int | float | None]
type Rows = Sequence[Mapping[str, Any]]
type WeightedRows = Sequence[tuple[Mapping[str, Any], float]]  # (row, area of one pixel) pairs.
type Aggregator = Callable[[WeightedRows, str], float | None]


@dataclass(frozen=True)
class Column:
    name: str
    title: str = ""
    unit: str = ""
    aggregator: Aggregator | None = None  # Pools a subject's images. None omits the column from subjects.csv.
    is_compared: bool = False  # Compared between groups, and shown in the panel and the report.
    is_required: bool = True  # False omits the column from a table in which no row has it.

    @property
    def heading(self) -> str:
        return f"{self.title}, {self.unit}"


@dataclass(frozen=True, eq=False)
class RegionContext:
    """The inputs of a measurement."""

    prediction: Prediction
    area: RegionArea
    is_whole_image: bool
    is_blank: bool  # Whether the region has too little tissue for a percentage.
    is_trimmed: bool
    point_count: PointCount | None
    truth: Sliceable | None
    needs_score: bool


class Measurement(NamedTuple):
    get_columns: Callable[[ClassSchema], list[Column]]
    compute_values: Callable[[RegionContext], Mapping[str, int | float | None]]


CORRECTED_COLUMN = Column("corrected_fibrosis_percent", "Fibrosis by point count", "%", is_required=False)
WHOLE_IMAGE_COLUMNS = ("artefact_px", "artefact_mm2", "unmixing_fibrosis_percent")  # Required, but empty for a region.
_SCORES = ("dice", "sensitivity", "specificity")


def compute_percent(part: float, total: float) -> float | None:
    """Return `part` as a percentage of `total`, or None if `total` is 0."""
    return 100 * part / total if total else None


def create_mean_aggregator(*denominator_columns: str) -> Aggregator:
    """Return an aggregator that averages a ratio, weighted by the total area of `denominator_columns`."""

    def compute_weighted_mean(rows: WeightedRows, column: str) -> float | None:
        rows = [(row, area) for row, area in rows if row[column] is not None]
        pairs = [(row[column], area * sum(row[name] or 0 for name in denominator_columns)) for row, area in rows]
        total_weight = sum(weight for _, weight in pairs)
        return sum(value * weight for value, weight in pairs) / total_weight if total_weight else None

    return compute_weighted_mean


def sum_column(rows: WeightedRows, column: str) -> float | None:
    """Return the sum of `column` over `rows`, or None if there are no rows or any value is None."""
    values = [row[column] for row, _ in rows]
    return sum(values) if values and None not in values else None


def _get_tissue_columns(schema: ClassSchema) -> list[Column]:
    if not schema.has_roles:
        return []
    parenchyma = schema.parenchyma_name
    unit, aggregator = f"% of fibrosis + {parenchyma}", create_mean_aggregator("fibrosis_px", f"{parenchyma}_px")
    return [
        Column("fibrosis_percent", "Fibrosis", unit, aggregator, is_compared=True),
        Column(f"{parenchyma}_percent", parenchyma, unit, aggregator),
    ]


def _compute_tissue_values(region: RegionContext) -> dict[str, float | None]:
    schema, (parenchyma_count, fibrosis_count, *_) = region.prediction.schema, region.area.pixel_counts
    if not schema.has_roles or region.is_blank:
        return {}
    tissue_count = parenchyma_count + fibrosis_count
    return {
        "fibrosis_percent": compute_percent(fibrosis_count, tissue_count),
        f"{schema.parenchyma_name}_percent": compute_percent(parenchyma_count, tissue_count),
    }


def _get_area_columns(schema: ClassSchema) -> list[Column]:
    names = schema.names
    headline, extra_names = (None, schema.extra_classes) if schema.has_roles else (names[-1], names[:-1])
    image_mean = create_mean_aggregator(*(f"{name}_px" for name in names))
    section_mean = create_mean_aggregator("pixels_in_section")
    return [
        *(Column(f"{n}_percent_of_measured", n, "% of measured area", image_mean, n == headline) for n in names),
        *(Column(f"{n}_percent_of_section", n, "% of the section", section_mean, n in extra_names) for n in names),
        *(Column(f"{name}_px", name, "pixels") for name in names),
        *(Column(f"{name}_mm2", name, "mm²", sum_column) for name in names),
        Column("pixels_in_section", "Section", "pixels"),
        Column("microns_per_pixel", "Pixel size", "µm"),
    ]


def _list_unmeasured_classes(prediction: Prediction) -> list[str]:
    """Return the classes that `prediction` did not search for, whose pixel count of 0 is not a measurement."""
    is_blood_skipped = Flag(FlagCode.BLOOD_NOT_DETECTABLE) in prediction.flags
    return [name for name in prediction.schema.extra_classes if is_blood_skipped and is_same_name(name, BLOOD)]


def _compute_area_values(region: RegionContext) -> dict[str, float | None]:
    (counts, section_counts), pixel_size = region.area, region.prediction.mask.microns_per_pixel
    values: dict[str, float | None] = {"pixels_in_section": round(sum(section_counts)), "microns_per_pixel": pixel_size}
    unmeasured_names = _list_unmeasured_classes(region.prediction)
    for name, count, section_count in zip(region.prediction.schema.names, counts, section_counts, strict=True):
        if name in unmeasured_names:
            continue
        values[f"{name}_percent_of_measured"] = compute_percent(count, sum(counts))
        values[f"{name}_percent_of_section"] = compute_percent(section_count, sum(section_counts))
        values[f"{name}_px"] = count
        values[f"{name}_mm2"] = count * (pixel_size / 1000) ** 2 if pixel_size else None
    return values


def _get_artefact_columns(schema: ClassSchema) -> list[Column]:
    columns = [Column("artefact_px", "Not tissue", "pixels"), Column("artefact_mm2", "Not tissue", "mm²")]
    return columns if schema.has_roles else []


def _compute_artefact_values(region: RegionContext) -> dict[str, float | None]:
    reader, pixel_size = region.prediction.reader, region.prediction.mask.microns_per_pixel
    if not (region.is_whole_image and reader.analysis.colour_transform.is_trichrome):
        return {}
    artefact_mask = reader.analysis.tissue_map.artefact_mask
    count = 0 if artefact_mask is None else round(artefact_mask.mean() * reader.slide.pixel_count)
    return {"artefact_px": count, "artefact_mm2": count * (pixel_size / 1000) ** 2 if pixel_size else None}


def _get_unmixing_columns(schema: ClassSchema) -> list[Column]:
    return [Column("unmixing_fibrosis_percent", "Fibrosis by plain unmixing", "%")] if schema.has_roles else []


def _compute_unmixing_values(region: RegionContext) -> dict[str, float | None]:
    if not (region.is_whole_image and region.prediction.schema.has_roles) or region.is_blank or region.is_trimmed:
        return {}
    return {"unmixing_fibrosis_percent": compute_unmixing_percent(region.prediction)}


def compute_unmixing_percent(prediction: Prediction) -> float | None:
    """Return the fibrosis percent by stain unmixing over all of `prediction`, including the rim."""
    parenchyma_count, fibrosis_count = prediction.tile_counts[:, -2:].sum(0).tolist()
    return compute_percent(fibrosis_count, parenchyma_count + fibrosis_count)


def _get_point_count_columns(schema: ClassSchema) -> list[Column]:
    return [
        CORRECTED_COLUMN,
        Column("corrected_low_percent", "Its 95% interval, from", "%", is_required=False),
        Column("corrected_high_percent", "Its 95% interval, to", "%", is_required=False),
        Column("agreement_percent", "Agreement with the mask", "%", is_required=False),
        Column("points_counted", "Counted", "points", is_required=False),
    ]


def _compute_point_count_values(region: RegionContext) -> dict[str, float | None]:
    count, prediction = region.point_count, region.prediction
    if not (region.is_whole_image and count and prediction.schema.has_roles and sum(count.pixels[:FIBROSIS])):
        return {}
    if (estimate := estimate_percent_from_points(count.points, count.pixels)) is None:
        return {}
    # The estimate describes the tissue and is valid under any mask. The agreement is valid only for the sampled mask.
    is_same_mask = count.pixels == prediction.class_pixel_counts and not region.is_trimmed
    agreement = estimate.agreement if is_same_mask else None
    values = (estimate.percent, estimate.low, estimate.high, agreement, estimate.point_count)
    return dict(zip((column.name for column in _get_point_count_columns(prediction.schema)), values, strict=True))


def _get_score_columns(schema: ClassSchema) -> list[Column]:
    names = [f"{name}_{score}" for name in schema.names for score in _SCORES]
    columns = [Column(name, name, "0 to 1", is_required=False) for name in ("accuracy", *names)]
    return [*columns, Column("unsupervised_score", "The thesis's E", "no unit", is_required=False)]


def _compute_score_values(region: RegionContext) -> dict[str, float | None]:
    mask, values = region.prediction.mask.levels[0], {}
    if region.is_whole_image and region.truth is not None:
        values = compare(mask, region.truth, region.prediction.schema.names)
        values |= {f"{name}_{score}": None for name in _list_unmeasured_classes(region.prediction) for score in _SCORES}
    if region.is_whole_image and region.needs_score:
        rgb = region.prediction.reader.slide.levels[0]
        values["unsupervised_score"] = unsupervised_score(np.asarray(rgb[:, :]), np.asarray(mask[:, :]))
    return values


MEASUREMENTS = [
    Measurement(_get_tissue_columns, _compute_tissue_values),
    Measurement(_get_area_columns, _compute_area_values),
    Measurement(_get_artefact_columns, _compute_artefact_values),
    Measurement(_get_unmixing_columns, _compute_unmixing_values),
    Measurement(_get_point_count_columns, _compute_point_count_values),
    Measurement(_get_score_columns, _compute_score_values),
]


def get_all_columns(schema: ClassSchema) -> list[Column]:
    """Return the columns of every measurement for `schema`, in table order."""
    return [column for measurement in MEASUREMENTS for column in measurement.get_columns(schema)]


def get_compared_columns(schema: ClassSchema) -> list[Column]:
    """Return the columns for `schema` on which groups are compared. The first is the headline result."""
    return [column for column in get_all_columns(schema) if column.is_compared]


def get_group_measures(schema: ClassSchema) -> dict[str, Column]:
    """Return, by name, the columns for `schema` that can be a `measure` in groups.csv."""
    return {column.name: column for column in (*get_compared_columns(schema), CORRECTED_COLUMN)}


def create_blank_row(schema: ClassSchema) -> Row:
    """Return a row of summary.csv with None in every required column for `schema`, in table order."""
    names = [column.name for column in get_all_columns(schema) if column.is_required]
    return dict.fromkeys(["image", "region", "status", "flags", *names, "model_id"])
