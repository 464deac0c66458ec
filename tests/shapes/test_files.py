from math import pi

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from shapely import MultiPolygon, Point, box

from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.shapes.files import read_shapes, write_shapes
from napari_noisyseg.shapes.shape import Shape

RING = [[0, 0], [10, 0], [10, 10], [0, 10], [0, 0]]
POLYGON_WITH_HOLE = {"type": "Polygon", "coordinates": [RING, [[2, 2], [4, 2], [4, 4], [2, 4], [2, 2]]]}


def make_feature(geometry=POLYGON_WITH_HOLE, **properties):
    return {"type": "Feature", "geometry": geometry, "properties": properties or None}


@pytest.mark.parametrize(
    "content",
    [
        {"type": "FeatureCollection", "features": [make_feature()]},
        [make_feature(), make_feature(objectType="root")],
        make_feature(),
        POLYGON_WITH_HOLE,
        {"type": "MultiPolygon", "coordinates": [POLYGON_WITH_HOLE["coordinates"], []]},
        {"type": "GeometryCollection", "geometries": [POLYGON_WITH_HOLE]},
    ],
)
def test_every_geojson_container_is_parsed(read_content, content):
    (shape,), notes = read_content(content)
    assert (shape.geometry.area, shape.label, shape.name, notes) == (96, "", "", [])


@pytest.mark.parametrize(
    ("classification", "label"),
    [
        ({"name": "fat", "color": [1, 2, 3]}, "fat"),
        ({"name": "fat", "colorRGB": -1}, "fat"),
        ({"names": ["fat", "brown"]}, "fat: brown"),
        ("fat", "fat"),
        (None, ""),
    ],
)
def test_classification_variants_are_parsed(read_content, classification, label):
    (shape,), _ = read_content(make_feature(classification=classification, name=7))
    assert (shape.label, shape.name) == (label, "7")


def test_zero_area_objects_are_reported(read_content):
    line = make_feature({"type": "LineString", "coordinates": RING})
    collinear = make_feature({"type": "Polygon", "coordinates": [[[0, 0], [1, 1], [2, 2]]]})
    shapes, notes = read_content(
        [make_feature({"type": "Point", "coordinates": [1, 2]}, name="pin"), line, line, collinear]
    )
    assert shapes == []
    assert notes == [
        'a.geojson: left out a point "pin", which has no area',
        "a.geojson: left out a line, which has no area (2 times)",
        "a.geojson: left out an outline, which has no area",
    ]


def test_self_intersecting_ring_keeps_its_area(read_content):
    (shape,), _ = read_content({"type": "Polygon", "coordinates": [[[0, 0], [10, 10], [10, 0], [0, 10]]]})
    assert shape.geometry.is_valid
    assert shape.geometry.area == 50


def format_region(kind, points, extra=""):
    vertices = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in points)
    return f'<Region Type="{kind}" {extra}><Vertices>{vertices}</Vertices></Region>'


def test_imagescope_regions(read_content):
    regions = [
        format_region(0, RING, 'Text="left"'),
        format_region(1, [(2, 2), (6, 6)], 'NegativeROA="1"'),
        format_region(1, [(3, 3), (4, 3), (4, 4), (3, 4)], 'Text="island"'),
        format_region(2, [(100, 100), (140, 120)]),
        format_region(4, [(0, 0), (5, 5)]),
    ]
    layer = f'<Annotation Name="fat"><Regions>{"".join(regions)}</Regions></Annotation>'
    shapes, notes = read_content(f"<Annotations>{layer}</Annotations>", "a.XML")
    assert [shape.geometry.area for shape in shapes] == pytest.approx([84, 1, pi * 200], rel=1e-3)
    assert [(shape.label, shape.name) for shape in shapes] == [
        ("fat", "left"),
        ("fat", "island"),
        ("fat", ""),
    ]
    assert notes == ['a.XML: left out a ruler "fat", which has no area']


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        ('{"type": "Feat', "a.geojson", "line 1"),
        ({"shapes": []}, "a.json", '"type" is missing'),
        ({"type": "Polygon", "coordinates": [[[0, 0], [1, None], [2, 2]]]}, "a.json", "pair of numbers"),
        ("<Annotations><Annot", "a.xml", "line 1"),
        ("<Outlines/>", "a.xml", "Outlines"),
        ("", "a.qpdata", "Export it as GeoJSON"),
    ],
)
def test_error_includes_file_name_and_cause(read_content, content, name, cause):
    with pytest.raises(NoisysegError, match=f"{name}.*{cause}"):
        read_content(content, name)


@settings(derandomize=True, deadline=None, database=None, max_examples=30)
@given(st.floats(-1e6, 1e6), st.text(), st.text())
def test_shapes_round_trip_exactly(tmp_path_factory, x, label, name):
    path = tmp_path_factory.getbasetemp() / "round-trip.geojson"
    ring = Point(x, 1 / 3).buffer(9).difference(Point(x, 0).buffer(2))
    shapes = [Shape(ring, label, name), Shape(MultiPolygon([box(0, 0, 1, 1)]))]
    write_shapes(path, shapes, {label: "#0072b2"})
    assert read_shapes(path) == (shapes, [])
