"""Tracing of label images into outlines that follow pixel edges, and so preserve area."""

__lazy_modules__ = ["shapely"]

import numpy as np
import shapely
from shapely import MultiPolygon

from napari_noisyseg.arrays import Array, Labels


def trace_outlines(labels: Labels, top: int = 0, left: int = 0, scale: float = 1.0) -> dict[int, MultiPolygon]:
    """Return a valid outline, in full-resolution pixels, for each non-zero id in the (height, width) `labels`.

    `labels` begins at row `top` and column `left` of a grid whose pixel is `scale` full-resolution pixels wide.
    `rasterise_geometry` is the exact inverse.
    """
    padded = np.pad(labels, 1)
    # Each id starts a run somewhere, and there are far fewer runs than pixels.
    ids = np.unique(labels[labels != padded[1:-1, :-2]])
    outlines = {}
    for label_id in ids[ids != 0].tolist():
        points, ring_ids, component_ids = _trace_rings(padded == label_id)
        rings = shapely.linearrings((points + np.array([left, top])) * float(scale), indices=ring_ids)
        # Rings are found from the top down, so a stable sort leaves each shell before its holes.
        order = np.argsort(component_ids, kind="stable")
        outlines[label_id] = shapely.multipolygons(shapely.polygons(rings[order], indices=component_ids[order]))
    return outlines


def _trace_rings(mask: Array) -> tuple[Array, Array, Array]:
    """Return the (x, y) corners of the padded `mask` in ring order, each one's ring, and each ring's component."""
    from scipy import ndimage

    width = mask.shape[1]
    components = ndimage.label(mask)[0].ravel()
    flat = mask.ravel()
    # A vertex is indexed by the pixel above and left of it. Where pixels meet only diagonally,
    # the outline turns there twice.
    vertical_edges = flat[:-1] != flat[1:]
    above, below = vertical_edges[:-width], vertical_edges[width:]
    horizontal_edges = flat[: -width - 1] != flat[width:-1]
    vertices = np.flatnonzero((above != below) | (above & horizontal_edges))
    corners = np.repeat(vertices, 1 + (above[vertices] & below[vertices]))
    y, x = np.divmod(corners, width)

    # Consecutive corners form horizontal edges along each row, and vertical edges down each column.
    # At a diagonal, the turns separate two components but pass between two holes of one component, so that
    # no ring touches itself, as validity requires.
    diagonals = np.flatnonzero(corners[:-1] == corners[1:])
    vertex = corners[diagonals]
    is_main_diagonal = flat[vertex]
    is_connected = components[vertex + ~is_main_diagonal] == components[vertex + width + is_main_diagonal]
    swapped = diagonals[is_main_diagonal == is_connected]
    order = np.arange(len(corners))
    order[swapped], order[swapped + 1] = swapped + 1, swapped
    order = order[np.argsort(x[order].astype(np.min_scalar_type(width)), kind="stable")]
    vertical_partners = np.empty_like(order)
    vertical_partners[order[::2]], vertical_partners[order[1::2]] = order[1::2], order[::2]

    is_hole = ~flat[corners[::2] + width + 1]
    path, first_edges, ring_ends = _collect_ring_edges(vertical_partners.tolist(), is_hole.tolist())
    ring_corners = np.column_stack([path, path ^ 1]).ravel()
    ring_ids = np.repeat(np.arange(len(ring_ends)), 2 * np.diff(ring_ends, prepend=0))
    # A ring's top edge has its component below it, or above it if the ring is a hole.
    ring_components = components[corners[2 * first_edges] + np.where(is_hole[first_edges], 1, width + 1)]
    return np.column_stack([x[ring_corners], y[ring_corners]]), ring_ids, ring_components - 1


def _collect_ring_edges(vertical_partners: list[int], is_hole: list[bool]) -> tuple[Array, Array, Array]:
    """Return the entry corner of each horizontal edge in ring order, and each ring's first edge and end index."""
    is_visited = bytearray(len(is_hole))
    path: list[int] = []
    first_edges, ring_ends = [], []
    first_edge = 0
    while (first_edge := is_visited.find(0, first_edge)) >= 0:
        corner = 2 * first_edge + is_hole[first_edge]  # Holes have the opposite winding.
        while not is_visited[corner >> 1]:
            is_visited[corner >> 1] = 1
            path.append(corner)
            corner = vertical_partners[corner ^ 1]
        first_edges.append(first_edge)
        ring_ends.append(len(path))
    return np.array(path), np.array(first_edges), np.array(ring_ends)
