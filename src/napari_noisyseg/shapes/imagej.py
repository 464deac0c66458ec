"""ImageJ's ROIs, in pixels as the image file stores them. ImageJ has no classes, so a name is also a class."""

import re

import numpy as np
from roifile import ROI_OPTIONS, ROI_SUBTYPE, ROI_TYPE, ImagejRoi

from napari_noisyseg.arrays import Array
from napari_noisyseg.shapes.curves import (
    BEZIER_SEGMENT_COUNT,
    sample_bezier,
    sample_closed_spline,
    sample_inscribed_ellipse,
    sample_rounded_rectangle,
)
from napari_noisyseg.shapes.limits import check_vertex_count
from napari_noisyseg.shapes.notes import (
    ParsedItem,
    create_item,
    create_skip_note,
    create_zero_area_note,
    skip_unless_exclusion,
)
from napari_noisyseg.shapes.repair import fill_even_odd

_AREA_TYPES = (ROI_TYPE.POLYGON, ROI_TYPE.RECT, ROI_TYPE.OVAL, ROI_TYPE.FREEHAND, ROI_TYPE.TRACED)
_SCALE_BAR_NAME = "|SB|"
# The segment types of java.awt.geom.PathIterator, and the number of points that each has.
_MOVE, _LINE, _QUADRATIC, _CUBIC, _CLOSE = range(5)
_POINT_COUNTS: dict[float, int] = {_MOVE: 1, _LINE: 1, _QUADRATIC: 2, _CUBIC: 3, _CLOSE: 0}


def parse_roi(data: bytes, default_name: str = "") -> ParsedItem:
    """Return the shape of the ROI encoded in `data`, or a note. `default_name` applies if it stores no name."""
    roi = ImagejRoi.frombytes(data)
    name = roi.name or default_name
    # ImageJ numbers outlines of the same name: muscle, muscle-1, muscle-2.
    label = re.sub(r"(?<=[^\d-])-\d+$", "", name)
    if name == _SCALE_BAR_NAME:
        return create_skip_note("a scale bar")
    if roi.subtype == ROI_SUBTYPE.TEXT:
        return create_zero_area_note("the text", roi.text.strip() or name)
    if roi.subtype == ROI_SUBTYPE.IMAGE:
        return skip_unless_exclusion("an embedded image", label, name)
    if roi.roitype == ROI_TYPE.POINT or roi.subtype == ROI_SUBTYPE.ARROW:
        return create_zero_area_note("a point or arrow", name)
    if roi.roitype not in _AREA_TYPES:
        return skip_unless_exclusion("a line", label, name)
    return create_item(fill_even_odd(_compute_rings(roi)), label, label)


def _compute_rings(roi: ImagejRoi) -> list[Array]:
    if roi.multi_coordinates is not None:
        return _flatten_path(roi.multi_coordinates.tolist())
    if roi.roitype in (ROI_TYPE.RECT, ROI_TYPE.OVAL):
        # The integer bounds have 16 bits, so ImageJ stores larger ones as floats.
        low = np.array([roi.xd, roi.yd] if roi.subpixelrect else [roi.left, roi.top], float)
        high = low + np.array([roi.widthd, roi.heightd]) if roi.subpixelrect else np.array([roi.right, roi.bottom])
        if roi.roitype == ROI_TYPE.OVAL:
            return [sample_inscribed_ellipse(low, high)]
        return [sample_rounded_rectangle(low, high, roi.rounded_rect_arc_size)]
    points = np.asarray(roi.coordinates(), float)
    return [sample_closed_spline(points) if roi.options & ROI_OPTIONS.SPLINE_FIT and len(points) >= 3 else points]


def _flatten_path(values: list[float]) -> list[Array]:
    """Return the rings of a composite ROI, whose `values` are segment types, each followed by its coordinates."""
    rings: list[list[Array]] = []
    index = vertex_count = 0
    while index < len(values):
        if (segment_type := values[index]) not in _POINT_COUNTS or not (rings or segment_type == _MOVE):
            raise ValueError(f"a composite outline has the invalid segment type {segment_type:g} at index {index}")
        point_count = _POINT_COUNTS[segment_type]
        points = np.reshape(values[index + 1 : index + 1 + 2 * point_count], (point_count, 2))
        index += 1 + 2 * point_count
        vertex_count += BEZIER_SEGMENT_COUNT if point_count > 1 else 1
        check_vertex_count(vertex_count)
        if segment_type == _MOVE:
            rings.append([points])
        elif segment_type == _CLOSE:
            rings[-1].append(rings[-1][0])
        else:
            rings[-1].append(points if segment_type == _LINE else sample_bezier(np.vstack([rings[-1][-1][-1], points])))
    return [np.vstack(ring) for ring in rings]
