"""A polygon with holes as one list of vertices, which is all that a napari shape can store."""

from collections import defaultdict

import numpy as np
import shapely
from scipy.cluster.hierarchy import DisjointSet

from napari_noisyseg.arrays import Array


def join_rings(polygon: shapely.Polygon) -> Array:
    """Return the (n, 2) vertices (x, y) of one ring that encloses the area of the valid `polygon`.

    Each hole is wound against the shell, and is reached by a bridge: an edge that is traversed in both directions.
    napari draws that as a hole, and `repair_geometry` converts it back.
    """
    if not polygon.interiors:
        return np.asarray(polygon.exterior.coords)[:-1]
    rings = [list(ring.coords)[:-1] for ring in shapely.get_rings(shapely.orient_polygons(polygon))]
    bridges = _find_bridges(polygon, rings)
    vertices: list[tuple[float, ...]] = []
    visited, stack = {0}, [(0, index) for index in reversed(range(len(rings[0])))]
    while stack:
        ring, index = node = stack.pop()
        vertices.append(rings[ring][index])
        if bridge := next((end for end in bridges.get(node, ()) if end[0] not in visited), None):
            hole, start = bridge
            visited.add(hole)
            stack += [node, *((hole, (start - step) % len(rings[hole])) for step in range(len(rings[hole]) + 1))]
    points = np.array(vertices)
    return np.asarray(points[(points != np.roll(points, 1, axis=0)).any(axis=1)])


type _Node = tuple[int, int]
"""The index of a ring, and of a vertex in it."""


def _find_bridges(polygon: shapely.Polygon, rings: list[list[tuple[float, ...]]]) -> dict[_Node, list[_Node]]:
    """Return a minimum spanning tree of `rings`. Its edges come from a triangulation, so that none cross."""
    nodes = {point: (ring, index) for ring, points in enumerate(rings) for index, point in enumerate(points)}
    triangles = shapely.get_coordinates(shapely.constrained_delaunay_triangles(polygon)).reshape(-1, 4, 2)
    edges = np.stack([triangles[:, :-1], triangles[:, 1:]], axis=2).reshape(-1, 2, 2)
    edges = edges[np.argsort(np.linalg.norm(edges[:, 0] - edges[:, 1], axis=1), kind="stable")]
    # Rings that share a vertex are joined there.
    pairs = [((ring, index), nodes[point]) for ring, points in enumerate(rings) for index, point in enumerate(points)]
    pairs += [(nodes[tuple(start)], nodes[tuple(end)]) for start, end in edges.tolist()]
    components, bridges = DisjointSet(range(len(rings))), defaultdict(list)
    for start, end in pairs:
        if components.merge(start[0], end[0]):
            bridges[start].append(end)
            bridges[end].append(start)
    return bridges
