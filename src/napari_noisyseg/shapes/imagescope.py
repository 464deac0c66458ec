"""Aperio ImageScope's XML: each Annotation is a layer of regions."""

from collections.abc import Iterator
from math import inf, isclose
from xml.etree.ElementTree import Element

import numpy as np
import shapely

from napari_noisyseg.shapes.curves import sample_inscribed_ellipse
from napari_noisyseg.shapes.notes import Note, ParsedItem, create_item, create_skip_note, create_zero_area_note
from napari_noisyseg.shapes.repair import create_polygon, repair_within_limits
from napari_noisyseg.shapes.shape import Polygonal

_RECTANGLE, _ELLIPSE = "1", "2"
_ZERO_AREA_TYPES = {"3": "an arrow", "4": "a ruler", "5": "a counter mark"}
_PIXEL_SIZE_TOLERANCE = 0.01  # Relative. It covers the rounding of one scan's pixel size.


def parse_imagescope(root: Element, pixel_size: float | None) -> Iterator[ParsedItem]:
    """Yield each shape in `root`, minus its layer's negative regions, or a note.

    Coordinates are rescaled from the root's MicronsPerPixel to the image's `pixel_size` in µm, if both are known.
    """
    if root.tag != "Annotations":
        raise ValueError(f"its root element is <{root.tag}>, not <Annotations>")
    stated_size, scale = float(root.get("MicronsPerPixel", "").replace(",", ".").strip() or 0), 1.0
    if 0 < stated_size < inf:
        statement = f"it states MicronsPerPixel={stated_size:g}"
        if pixel_size is None:
            yield Note(f"{statement}, and is used unscaled, since the image's pixel size is unknown")
        elif not isclose(stated_size, pixel_size, rel_tol=_PIXEL_SIZE_TOLERANCE):
            scale = stated_size / pixel_size
            yield Note(f"{statement}, and is rescaled to the image's pixel size of {pixel_size:g} µm")
    for layer in root.iter("Annotation"):
        yield from _parse_layer(layer, scale)


def _parse_layer(layer: Element, scale: float) -> Iterator[ParsedItem]:
    label = layer.get("Name", "").strip() or _get_attribute_name(layer)
    outlines, holes = [], []
    for region in layer.iter("Region"):
        name, region_type = region.get("Text", "").strip(), region.get("Type", "0")
        if region_type in _ZERO_AREA_TYPES:
            yield create_zero_area_note(_ZERO_AREA_TYPES[region_type], name or label)
        elif not (geometry := _parse_region(region, region_type, scale)).area:
            yield create_zero_area_note("an outline", name or label)
        elif region.get("NegativeROA") == "1":
            holes.append(geometry)
        else:
            outlines.append((geometry, name))
    tree, unused_indices = shapely.STRtree(holes), set(range(len(holes)))
    for geometry, name in outlines:
        indices = sorted(tree.query(geometry, "intersects").tolist())
        unused_indices.difference_update(indices)
        # An outline drawn inside a negative region is kept.
        overlapping = [holes[index] for index in indices if not holes[index].covers(geometry)]
        yield create_item(geometry.difference(shapely.union_all(overlapping)) if overlapping else geometry, label, name)
    for _ in unused_indices:
        yield create_skip_note("a negative region that lies in no outline of its layer")


def _get_attribute_name(layer: Element) -> str:
    """Return the name that some versions store in a layer's first attribute, as its value if it is a Description."""
    attribute = layer.find("Attributes/Attribute")
    if attribute is None:
        return ""
    return attribute.get("Value" if attribute.get("Name") == "Description" else "Name", "").strip()


def _parse_region(region: Element, region_type: str, scale: float) -> Polygonal:
    vertices = region.iter("Vertex")
    points = scale * np.array([[float(vertex.get(axis, "").replace(",", ".")) for axis in "XY"] for vertex in vertices])
    if region_type == _ELLIPSE and len(points) >= 2:
        points = sample_inscribed_ellipse(points.min(axis=0), points.max(axis=0))
    elif region_type == _RECTANGLE and len(points) == 2:
        (left, top), (right, bottom) = points
        points = np.array([[left, top], [right, top], [right, bottom], [left, bottom]])
    return repair_within_limits(create_polygon([points]))
