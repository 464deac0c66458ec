"""The Digital Slide Archive's own JSON, and the properties that it adds to GeoJSON."""

from typing import Any

import numpy as np

from napari_noisyseg.shapes.curves import sample_ellipse

_UNIT_SQUARE = np.array([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]])
_ROUND_TYPES = ("circle", "ellipse")


def convert_dsa_document(node: dict[str, Any]) -> list[dict[str, Any]] | None:
    """Return the features of the annotation document `node` as DSA exports them; None if `node` is not one."""
    document = node.get("annotation", node)
    if "type" in node or not (isinstance(document, dict) and isinstance(document.get("elements"), list)):
        return None
    return [
        {
            "type": "Feature",
            "geometry": _convert_element(element),
            "properties": {key: element.get(key) for key in ("type", "label", "group")}
            | {"annotation": {"name": document.get("name")}},
        }
        for element in document["elements"]
    ]


def _convert_element(element: dict[str, Any]) -> dict[str, Any] | None:
    element_type = element["type"]
    if element_type in ("point", "arrow"):
        return {"type": "Point"}
    if element_type == "polyline":
        rings = [element["points"], *element.get("holes", ())]
        return {"type": "Polygon", "coordinates": rings} if element.get("closed") else {"type": "LineString"}
    if element_type not in ("rectangle", "rectanglegrid", *_ROUND_TYPES):
        return None
    size = [2 * element["radius"]] * 2 if element_type == "circle" else [element["width"], element["height"]]
    cosine, sine = np.cos(element.get("rotation", 0)), np.sin(element.get("rotation", 0))
    corners = (_UNIT_SQUARE * size) @ np.array([[cosine, sine], [-sine, cosine]]) + element["center"][:2]
    return {"type": "Polygon", "coordinates": [corners.tolist()]}


def restore_dsa_ellipse(geometry: Any, properties: dict[str, Any]) -> Any:
    """Return `geometry`, or its inscribed ellipse if `properties` say so. DSA exports only the bounding rectangle."""
    if properties.get("type") not in _ROUND_TYPES or geometry["type"] != "Polygon":
        return geometry
    if len(ring := geometry["coordinates"][0]) not in (4, 5):
        return geometry
    corners = np.array([point[:2] for point in ring[:4]], float)
    points = sample_ellipse(corners.mean(axis=0), (corners[1] - corners[0]) / 2, (corners[3] - corners[0]) / 2)
    return {"type": "Polygon", "coordinates": [points]}


def get_dsa_document_name(node: Any) -> str | None:
    """Return the name of the document that the feature `node` begins, or None. It applies to the later features too."""
    for key in ("properties", "annotation", "name"):
        node = node.get(key) if isinstance(node, dict) else None
    return node if isinstance(node, str) else None
