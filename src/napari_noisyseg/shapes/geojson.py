"""GeoJSON as QuPath and the Digital Slide Archive write it: coordinates are pixels, and the class is a property."""

import json
import reprlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from math import inf
from pathlib import Path
from typing import Any

import shapely
from shapely import MultiPolygon

from napari_noisyseg.atomic import write_atomically
from napari_noisyseg.shapes.dsa import convert_dsa_document, get_dsa_document_name, restore_dsa_ellipse
from napari_noisyseg.shapes.exclusions import is_exclusion_label
from napari_noisyseg.shapes.limits import check_nesting_depth, check_vertex_count
from napari_noisyseg.shapes.notes import (
    Note,
    ParsedItem,
    create_item,
    create_skip_note,
    create_zero_area_note,
    skip_unless_exclusion,
)
from napari_noisyseg.shapes.repair import create_polygon, repair_within_limits
from napari_noisyseg.shapes.shape import Shape

_POINT_TYPES = {"Point": "a point", "MultiPoint": "a set of points"}
_LINE_TYPES = {"LineString": "a line", "MultiLineString": "a set of lines"}
_ROOT_TYPES = ("root", "PathRootObject")
_DETECTION_TYPES = ("detection", "cell", "tile", "PathDetectionObject", "PathCellObject", "PathTileObject")
_CLASS_KEYS = ("classification", "label", "group")
_NON_CLASS_KEYS = {"id", "name", "type", "objectType", "object_type", "color", "lineColor", "fillColor"}


def parse_geojson(data: bytes) -> Iterator[ParsedItem]:
    """Yield each shape in `data`, in pixels, or a note about an object."""
    try:
        root = json.loads(data)
    except RecursionError:
        check_nesting_depth(inf)
    return _parse_node(root, "", "", 0)


def _parse_node(node: Any, label: str, name: str, depth: int) -> Iterator[ParsedItem]:
    """`label` and `name` are those of a geometry's feature. For a feature, `label` is its DSA document's name."""
    check_nesting_depth(depth)
    if isinstance(node, dict) and (features := convert_dsa_document(node)) is not None:
        node = features
    if isinstance(node, list):
        for child in node:
            label = get_dsa_document_name(child) or label
            yield from _parse_node(child, label, name, depth + 1)
        return
    node_type = _get_member(node, "type", str)
    if node_type in ("FeatureCollection", "GeometryCollection"):
        key = "features" if node_type == "FeatureCollection" else "geometries"
        yield from _parse_node(_get_member(node, key, list), label, name, depth)
    elif node_type == "Feature":
        yield from _parse_feature(node, get_dsa_document_name(node) or label, depth)
    elif node_type in ("Polygon", "MultiPolygon"):
        rings = _get_member(node, "coordinates", list)
        if node_type == "MultiPolygon":
            check_vertex_count(sum(len(ring) for part in rings for ring in part))
        geometry = create_polygon(rings) if node_type == "Polygon" else MultiPolygon(list(map(create_polygon, rings)))
        yield create_item(repair_within_limits(geometry, even_odd=True), label, name)
    elif node_type in _POINT_TYPES:
        yield create_zero_area_note(_POINT_TYPES[node_type], name or label)
    elif node_type in _LINE_TYPES:
        yield skip_unless_exclusion(_LINE_TYPES[node_type], label, name)
    else:
        raise ValueError(f'"{node_type}" is not a GeoJSON type')


def _parse_feature(feature: dict[str, Any], document_name: str, depth: int) -> Iterator[ParsedItem]:
    properties = _get_member(feature, "properties", dict) if feature.get("properties") else {}
    label, name = _select_label(properties, document_name), _format_text(properties.get("name"))
    # QuPath's versions store the object type in different keys.
    object_types = filter(None, map(properties.get, ("objectType", "object_type", "type")))
    object_type = next(object_types, feature.get("id"))
    if object_type in _DETECTION_TYPES:
        class_text = f' of class "{label}"' if is_exclusion_label(label) else ""
        yield create_skip_note(f"a cell or other detection{class_text}, since only annotations are used")
    elif properties.get("isMissing") is True:
        yield create_skip_note(f'the TMA core "{name}", which is marked as missing')
    elif object_type not in _ROOT_TYPES:  # The root stands for the whole image.
        if not label:
            yield from _describe_unused_properties(properties)
        if geometry := feature.get("geometry"):
            yield from _parse_node(restore_dsa_ellipse(geometry, properties), label, name, depth + 1)
        else:
            yield skip_unless_exclusion("a feature", label, name)
    if children := properties.get("childObjects") or properties.get("children"):
        yield from _parse_node(children, "", "", depth)


def _select_label(properties: dict[str, Any], document_name: str) -> str:
    """Return QuPath's class. Otherwise, of DSA's label, group and `document_name`, an exclusion or else the first."""
    classification, *dsa_labels = (_get_class_name(properties.get(key)) for key in _CLASS_KEYS)
    candidates = [text for text in (*dsa_labels, document_name) if text]
    return classification or next(filter(is_exclusion_label, candidates), next(iter(candidates), ""))


def _describe_unused_properties(properties: dict[str, Any]) -> Iterator[Note]:
    """Yield a note for each text property that another program may have meant as the class."""
    for key, value in properties.items():
        if key not in _NON_CLASS_KEYS and isinstance(value, str | dict):
            text = _get_class_name(value)
            if text and (is_exclusion_label(text) or not properties.get("name")):
                yield Note(f'an outline has no class, and its property "{key}" is not used: rename it "classification"')


def _get_member(node: Any, key: str, expected_type: type) -> Any:
    if not isinstance(node, dict) or not isinstance(node.get(key), expected_type):
        raise ValueError(f'"{key}" is missing or of the wrong type in {reprlib.repr(node)[:60]}')
    return node[key]


def _format_text(value: object) -> str:
    return "" if value is None else str(value)


def _get_class_name(classification: Any) -> str:
    if isinstance(classification, dict):
        classification = classification.get("name") or classification.get("names") or classification.get("value")
    # QuPath lists the parts of a derived class, and shows them as "Tumor: Positive".
    return ": ".join(map(str, classification)) if isinstance(classification, list) else _format_text(classification)


def _format_feature(shape: Shape, colours: Mapping[str, str]) -> str:
    properties: dict[str, Any] = {"objectType": "annotation"}
    if shape.name:
        properties["name"] = shape.name
    if shape.label:
        properties["classification"] = {"name": shape.label}
        if shape.label in colours:
            properties["classification"]["color"] = list(bytes.fromhex(colours[shape.label][1:7]))
    # Traced outlines have integer coordinates, and are a quarter shorter without the ".0".
    geometry = shapely.to_geojson(shape.geometry).replace(".0,", ",").replace(".0]", "]")
    return f'{{"type":"Feature","geometry":{geometry},"properties":{json.dumps(properties)}}}'


@contextmanager
def open_feature_writer(path: Path, colours: Mapping[str, str]) -> Iterator[Callable[[Shape], None]]:
    """Yield a function that appends a shape to `path`, written atomically. `colours` maps classes to `#rrggbb`."""
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8") as file:
        separator = "\n"

        def write_shape(shape: Shape) -> None:
            nonlocal separator
            file.write(separator + _format_feature(shape, colours))
            separator = ",\n"

        file.write('{"type":"FeatureCollection","features":[')
        yield write_shape
        file.write("\n]}\n")
