"""The rows of summary.csv for one prediction."""

from collections.abc import Sequence
from dataclasses import replace

from napari_noisyseg.arrays import Sliceable
from napari_noisyseg.classes import FIBROSIS, OTHER
from napari_noisyseg.flags import Flag, FlagCode, format_flags
from napari_noisyseg.inference.prediction import Prediction
from napari_noisyseg.labels.annotations import Annotations, rasterise_shapes
from napari_noisyseg.measurements.areas import WHOLE_REGION, measure_areas
from napari_noisyseg.measurements.columns import (
    MEASUREMENTS,
    RegionContext,
    Row,
    compute_percent,
    compute_unmixing_percent,
    create_blank_row,
)
from napari_noisyseg.measurements.compartments import RIM_REGION, Compartments, find_rim
from napari_noisyseg.measurements.points import MIN_POINTS, Point, PointCount
from napari_noisyseg.measurements.scores import MAX_SCORED_PIXELS
from napari_noisyseg.models.model import Model
from napari_noisyseg.pipeline.flagging import get_out_of_bounds_flags, get_unused_label_flags
from napari_noisyseg.progress import Job
from napari_noisyseg.shapes.shape import Shape
from napari_noisyseg.tiling import Window

_MAX_UNMIXING_DIFFERENCE = 15
"""In percentage points of fibrosis, between the model and plain unmixing."""
_MAX_DEBRIS_AREA, _MIN_TISSUE_AREA = 1_000, 10_000
"""In model pixels."""


def measure_prediction(
    prediction: Prediction,
    model: Model,
    annotations: Annotations,
    *,
    compartments: Compartments,
    point_counts: Sequence[PointCount] = (),
    domain_digest: str = "",
    truth: Sliceable | None = None,
    include_score: bool = False,
) -> Job[tuple[list[Row], dict[str, list[Flag]]]]:
    """Return the rows of `prediction`, the whole image first, and the flags by region name.

    Args:
        model: The model that made `prediction`.
        annotations: The image's current annotations. Each named region gets a row.
        compartments: The rim depth, and whether vessels and sections get rows.
        point_counts: The image's point counts. The largest that is valid for `domain_digest` is used.
        truth: Class ids at level 0 to compare the mask with.
        include_score: Whether to compute the unsupervised score.
    """
    reader, schema = prediction.reader, prediction.schema
    flags = [
        *prediction.flags,
        *(Flag(FlagCode.TEXT, (warning,)) for warning in annotations.load_warnings),
        *get_unused_label_flags(model.card, annotations, prediction.settings),
        *get_out_of_bounds_flags(annotations, prediction.mask.shape),
    ]
    if include_score and reader.slide.pixel_count > MAX_SCORED_PIXELS:
        flags.append(Flag(FlagCode.SCORE_LIMIT, (MAX_SCORED_PIXELS // 10**6,)))
        include_score = False
    image_counts = [count for count in point_counts if count.points and not count.study]
    pixel_counts = prediction.class_pixel_counts
    valid_counts = [count for count in image_counts if count.is_valid_for(pixel_counts, domain_digest)]
    count = max(valid_counts, key=lambda valid: (len(valid.points), valid.pixels == pixel_counts), default=None)
    rim = find_rim(prediction, compartments.trim) if compartments.trim else None
    if count and rim:
        # The count then estimates the tissue inside the rim.
        points = (
            replace(point, named=OTHER) if point.named and _is_inside(point, rim) else point for point in count.points
        )
        count = replace(count, points=tuple(points))
    regions = [*annotations.regions, *(yield from compartments.find_regions(prediction))]
    stained_mask = reader.analysis.tissue_map.stained_mask
    areas = yield from measure_areas(prediction.mask, schema, pixel_counts, regions, stained_mask, rim)
    if rim == []:
        # A field from inside an organ has no surface, so an empty rim is not flagged.
        del areas[RIM_REGION]
    rows, flags_by_region = [], {}
    for name, area in areas.items():
        tissue_area, region_flags = sum(area.pixel_counts[:FIBROSIS]), list(flags)
        # Debris on bare glass is assigned a class, but its percentage is meaningless.
        is_debris = tissue_area <= 0.01 * sum(area.pixel_counts) and tissue_area < _MAX_DEBRIS_AREA * reader.scale**2
        is_blank, is_whole = schema.has_roles and is_debris, name == WHOLE_REGION
        region = RegionContext(prediction, area, is_whole, is_blank, bool(rim), count, truth, include_score)
        row = create_blank_row(schema)
        for measurement in MEASUREMENTS:
            row |= measurement.compute_values(region)
        if not any(area.pixel_counts):
            region_flags.append(Flag(FlagCode.EMPTY_REGION))
        elif is_blank:
            region_flags.append(Flag(FlagCode.NO_TISSUE))
        elif schema.has_roles and tissue_area < _MIN_TISSUE_AREA * reader.scale**2 and name != RIM_REGION:
            region_flags.append(Flag(FlagCode.LITTLE_TISSUE))
        if is_whole and schema.has_roles and not is_blank and _is_far_from_unmixing(prediction):
            region_flags.append(Flag(FlagCode.FAR_FROM_UNMIXING, (_MAX_UNMIXING_DIFFERENCE,)))
        if is_whole and count is None and image_counts:
            region_flags.append(Flag(FlagCode.INVALID_POINT_COUNT))
        if 0 < (point_count := int(row.get("points_counted") or 0)) < MIN_POINTS:
            region_flags.append(Flag(FlagCode.UNFINISHED_POINT_COUNT, (point_count, MIN_POINTS)))
        identity = {"image": reader.slide.name, "region": name, "status": "ok", "model_id": prediction.model_id}
        flags_by_region[name] = region_flags
        rows.append(row | identity | {"flags": format_flags(region_flags)})
    return rows, flags_by_region


def _is_far_from_unmixing(prediction: Prediction) -> bool:
    parenchyma, fibrosis, *_ = prediction.class_pixel_counts
    percent, baseline = compute_percent(fibrosis, parenchyma + fibrosis), compute_unmixing_percent(prediction)
    return percent is not None and baseline is not None and abs(percent - baseline) > _MAX_UNMIXING_DIFFERENCE


def _get_pixel_window(point: Point) -> Window:
    return Window(point.row, point.column, point.row + 1, point.column + 1)


def _is_inside(point: Point, shapes: Sequence[Shape]) -> bool:
    return bool(rasterise_shapes(shapes, _get_pixel_window(point)).any())


def get_classes_at_points(points: Sequence[Point], prediction: Prediction, compartments: Compartments) -> list[int]:
    """Return the class id in `prediction` at each of `points`: 0 if excluded or in the rim of `compartments`."""
    rim = find_rim(prediction, compartments.trim) if points and compartments.trim else []
    mask = prediction.mask.levels[0]
    return [0 if _is_inside(point, rim) else int(mask[_get_pixel_window(point).slices][0, 0]) for point in points]
