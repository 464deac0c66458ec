"""Valid polygons from rings that may be unclosed, self-intersecting or degenerate."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import shapely
from shapely import MultiPolygon, Polygon

from napari_noisyseg.arrays import Array
from napari_noisyseg.shapes.limits import MAX_COORDINATE, MAX_CROSSING_COUNT, UnusableContentError, check_vertex_count
from napari_noisyseg.shapes.shape import Polygonal

_MAX_PAIRS_PER_QUERY = 10**5
_MIN_SEGMENTS_PER_QUERY = 8


def _parse_ring(points: Any) -> Any:
    if len(points) < 3:
        return None
    array = np.array([point[:2] for point in points], dtype=float)
    if array.shape[1:] != (2,) or not np.isfinite(array).all():
        raise ValueError("an outline has a vertex that is not a pair of numbers")
    if np.abs(array).max() > MAX_COORDINATE:
        raise UnusableContentError(f"a coordinate exceeds the limit of {MAX_COORDINATE:,}. Export it in pixels")
    return array


def create_polygon(rings: Sequence[Any]) -> Polygon:
    """Create a polygon from `rings` of (x, y) points: a shell, then holes. It is empty if the shell has under 3."""
    check_vertex_count(sum(map(len, rings)))
    shell, *holes = [_parse_ring(ring) for ring in rings] or [None]
    return Polygon() if shell is None else Polygon(shell, [hole for hole in holes if hole is not None])


def repair_geometry(geometry: Polygonal, *, even_odd: bool = False) -> Polygonal:
    """Return `geometry` itself if it is valid; otherwise the area that its shells enclose, minus its holes.

    Args:
        geometry: In any unit.
        even_odd: Whether an area that one ring encloses twice is outside it. If False, that holds only for a ring
            that retraces an edge, which is how a hole is joined to its shell.
    """
    if geometry.is_valid:
        return geometry
    parts = []
    for part in shapely.get_parts(geometry):
        if part.is_valid:
            parts.append(part)
        else:
            shell, *holes = (_fill_ring(ring, even_odd) for ring in shapely.get_rings(part))
            # Some writers list disjoint shells as the rings of one polygon.
            is_inside = shapely.intersects(shell, np.array(holes, object))
            parts.append(shell.difference(shapely.union_all([holes[index] for index in np.flatnonzero(is_inside)])))
            parts.extend(holes[index] for index in np.flatnonzero(~is_inside))
    return _merge_polygons(parts)


def repair_within_limits(geometry: Polygonal, *, even_odd: bool = False) -> Polygonal:
    """Return the result of `repair_geometry`, or raise UnusableContentError past `MAX_CROSSING_COUNT`."""
    if geometry.is_valid:
        return geometry
    _check_crossing_count(shapely.get_rings(shapely.get_parts(geometry)))
    return repair_geometry(geometry, even_odd=even_odd)


def fill_even_odd(rings: Sequence[Any]) -> Polygonal:
    """Return the area that `rings` of (x, y) points enclose an odd number of times."""
    check_vertex_count(sum(map(len, rings)))
    polygons = [polygon for ring in rings if not (polygon := create_polygon([ring])).is_empty]
    if len(polygons) == 1 and polygons[0].is_valid:
        return polygons[0]
    boundaries = np.array([polygon.exterior for polygon in polygons], object)
    _check_crossing_count(boundaries)
    return _select_odd_faces(boundaries)


def _fill_ring(ring: shapely.LinearRing, even_odd: bool) -> Polygonal:
    if (polygon := Polygon(ring)).is_valid:
        return polygon
    # A ring that is listed twice has no odd face.
    if (even_odd or _has_retraced_edge(ring)) and (filled := _select_odd_faces(np.array([ring], object))).area:
        return filled
    return shapely.make_valid(polygon, method="structure", keep_collapsed=False)


def _has_retraced_edge(ring: shapely.LinearRing) -> bool:
    points = list(map(tuple, shapely.get_coordinates(ring).tolist()))
    edges = set(pairwise(points))
    return any(start != end and (end, start) in edges for start, end in edges)


def _select_odd_faces(rings: Array) -> Polygonal:
    faces = shapely.get_parts(shapely.polygonize(shapely.get_parts(shapely.union_all(rings))))
    if not len(faces):
        return Polygon()
    # GEOS locates a point in a ring by ray casting, which is the even-odd rule.
    _, face_indices = shapely.STRtree(shapely.point_on_surface(faces)).query(shapely.polygons(rings), "intersects")
    return _merge_polygons(faces[np.bincount(face_indices, minlength=len(faces)) % 2 == 1])


def _merge_polygons(geometries: Any) -> Polygonal:
    parts = [part for part in shapely.get_parts(geometries) if part.area]
    if len(parts) <= 1:
        return parts[0] if parts else Polygon()
    return merged if (merged := MultiPolygon(parts)).is_valid else shapely.union_all(parts)


def _check_crossing_count(rings: Array) -> None:
    """Count in batches, so that the work ends soon after the limit is exceeded."""
    points, ring_ids = shapely.get_coordinates(rings, return_index=True)
    starts = np.flatnonzero((ring_ids[:-1] == ring_ids[1:]) & (points[:-1] != points[1:]).any(axis=1))
    if not len(starts):
        return
    segments = shapely.linestrings(np.stack([points[starts], points[starts + 1]], axis=1))
    tree, pair_count = shapely.STRtree(segments), 0
    batch_size = max(_MAX_PAIRS_PER_QUERY // len(segments), _MIN_SEGMENTS_PER_QUERY)
    for start in range(0, len(segments), batch_size):
        pair_count += tree.query(segments[start : start + batch_size], "crosses").shape[1]
        if pair_count > 2 * MAX_CROSSING_COUNT:  # Each crossing is found from both of its segments.
            raise UnusableContentError(
                f"an outline crosses itself more than {MAX_CROSSING_COUNT:,} times. Check the order of its vertices"
            )
