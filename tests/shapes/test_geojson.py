import gzip
import io
import json
import zipfile
from math import pi

import numpy as np
import pytest
import shapely

from napari_noisyseg.errors import SlideError
from napari_noisyseg.labels.annotations import is_exclusion
from napari_noisyseg.shapes import limits
from napari_noisyseg.shapes.repair import repair_geometry
from napari_noisyseg.shapes.shape import Shape
from napari_noisyseg.slides.slide import SlideHeader


def make_ring(low, high):
    return [[low, low], [high, low], [high, high], [low, high], [low, low]]


def make_feature(ring=None, **properties):
    geometry = {"type": "Polygon", "coordinates": [ring or make_ring(0, 10)]}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def create_archive(entries):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    return buffer.getvalue()


@pytest.mark.parametrize("key", ["childObjects", "children"])
@pytest.mark.parametrize(("parent_type", "expected"), [("root", []), ("annotation", ["LV"]), ("tile", [])])
def test_nested_objects_are_read(read_content, key, parent_type, expected):
    child = make_feature(**{key: [make_feature(classification="Ignore*")]}, name="vessel")
    shapes, _ = read_content(make_feature(objectType=parent_type, name="LV", **{key: [child]}))
    assert [shape.name or shape.label for shape in shapes] == [*expected, "vessel", "Ignore*"]


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        *[(label, True) for label in ("Artefact*", "Vessel: Ignore*", "Vessel: Fold*", "Ignore*: Positive")],
        *[(label, False) for label in ("Region*", "glass*", "Tissue*", "Vessel", "Fold*: Positive", "")],
    ],
)
def test_qupath_ignored_classes_are_exclusions(label, expected):
    assert is_exclusion(Shape(shapely.box(0, 0, 1, 1), label)) is expected


@pytest.mark.parametrize(
    ("properties", "expected"),
    [
        ({"label": {"value": "exclude"}}, "exclude"),
        ({"label": "fat"}, "fat"),
        ({"group": "fat"}, "fat"),
        ({"label": {"value": "fold 1"}, "group": "exclude"}, "exclude"),
        ({"label": {"value": "fat"}, "group": "default"}, "fat"),
        ({"label": {"value": "exclude"}, "classification": "fat"}, "fat"),
    ],
)
def test_dsa_label_is_the_class(read_content, properties, expected):
    (shape,), notes = read_content(make_feature(**properties))
    assert (shape.label, notes) == (expected, [])


def test_dsa_document_name_applies_to_later_features(read_content):
    shapes, _ = read_content([make_feature(annotation={"name": "exclude"}), make_feature()])
    assert list(map(is_exclusion, shapes)) == [True, True]


def test_dsa_circle_is_not_its_bounding_square(read_content):
    (shape,), _ = read_content(make_feature(type="circle", radius=5))
    assert shape.geometry.area == pytest.approx(pi * 25, rel=1e-3)


def test_dsa_document_is_read(read_content):
    elements = [
        {"type": "rectangle", "center": [50, 50, 0], "width": 40, "height": 10, "rotation": pi / 2},
        {"type": "circle", "center": [50, 50, 0], "radius": 5, "label": {"value": "vessel"}},
        {"type": "polyline", "closed": True, "points": make_ring(0, 10), "holes": [make_ring(2, 4)]},
        {"type": "point", "center": [1, 1, 0]},
    ]
    shapes, (note,) = read_content([{"annotation": {"name": "LV", "elements": elements}}], "a.json")
    assert [shape.label for shape in shapes] == ["LV", "vessel", "LV"]
    assert [shape.geometry.area for shape in shapes] == pytest.approx([400, pi * 25, 96], rel=1e-3)
    assert shapes[0].bounds == pytest.approx((45, 30, 55, 70))
    assert "a point" in note


def test_unknown_class_property_is_named(read_content):
    _, (note,) = read_content(make_feature(category="exclude"))
    assert '"category" is not used' in note


def test_compressed_geojson_equals_plain(read_content):
    content = json.dumps(make_feature(name="LV")).encode()
    expected = read_content(content)
    assert read_content(gzip.compress(content), "a.geojson.gz") == expected
    shapes, (note,) = read_content(create_archive({"a.geojson": content, "b.txt": ""}), "a.zip")
    assert shapes == expected[0]
    assert "b.txt" in note


@pytest.mark.parametrize("step", [1, -1])
def test_hole_joined_to_its_shell_stays_a_hole(read_content, step):
    ring = [*make_ring(0, 10), *make_ring(2, 4)[::step], [0, 0], *make_ring(6, 8)[::step], [0, 0]]
    (shape,), _ = read_content(make_feature(ring))
    assert shape.geometry.area == repair_geometry(shapely.Polygon(ring)).area == 92


def test_overlapping_loop_is_even_odd_in_geojson_and_filled_by_default(read_content):
    ring = [[0, 2], [8, 2], [8, 10], [-2, 10], [-2, 0], [6, 0], [6, 8], [0, 8]]
    (shape,), _ = read_content(make_feature(ring))
    assert (shape.geometry.area, repair_geometry(shapely.Polygon(ring)).area) == (60, 96)


@pytest.mark.parametrize(("low", "high", "note_count"), [(-5, 100, 0), (60, 140, 1), (0, 200, 1)])
def test_outline_largely_off_the_image_is_named(read_content, low, high, note_count):
    _, notes = read_content(make_feature(make_ring(low, high), name="LV"), header=SlideHeader("a", (100, 100), None))
    assert ['"LV" lies off the image' in note for note in notes] == [True] * note_count


@pytest.mark.parametrize("geometry", [None, {"type": "LineString", "coordinates": make_ring(0, 10)[:-1]}])
def test_exclusion_that_encloses_nothing_raises(read_content, geometry):
    with pytest.raises(SlideError, match=r'exclusion "Artefact.*closed outline'):
        read_content(make_feature(classification="Artefact*") | {"geometry": geometry})


def test_crossing_limit(read_content):
    points = np.random.default_rng(0).uniform(0, 256, (2000, 2)).tolist()
    (shape,), _ = read_content(make_feature(points[:100]))
    assert shape.geometry.is_valid
    with pytest.raises(SlideError, match="crosses itself more than 10,000 times"):
        read_content(make_feature(points))


@pytest.mark.parametrize(
    ("content", "name"),
    [
        pytest.param("[" * 2000 + "]" * 2000, "a.json", id="lists"),
        pytest.param("[" * 10**6 + "]" * 10**6, "a.json", id="beyond the parser's stack"),
        pytest.param('{"type":"Feature","properties":{"childObjects":[' * 200 + "]}}" * 200, "a.json", id="children"),
        pytest.param("<Annotations>" * 2000 + "</Annotations>" * 2000, "a.xml", id="XML"),
    ],
)
def test_nesting_limit(read_content, content, name):
    with pytest.raises(SlideError, match="nested more than 100 levels"):
        read_content(content, name)


@pytest.mark.parametrize(
    ("name", "encode"),
    [("a.json", bytes), ("a.json.gz", gzip.compress), ("a.zip", lambda content: create_archive({"a.json": content}))],
)
def test_size_limit_applies_to_decompressed_content(read_content, monkeypatch, name, encode):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 10**6)
    with pytest.raises(SlideError, match="limit of 1 MB"):
        read_content(encode(b" " * 10**6 + b"[]"), name)


def test_vertex_and_coordinate_limits(read_content, monkeypatch):
    with pytest.raises(SlideError, match="coordinate exceeds"):
        read_content(make_feature(make_ring(0, 1e300)))
    monkeypatch.setattr(limits, "MAX_VERTEX_COUNT", 4)
    with pytest.raises(SlideError, match="5 vertices"):
        read_content(make_feature())


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (gzip.compress(b"[]" * 100, mtime=0)[:-12], "a.geojson.gz"),
        (b"PK\3\4", "a.zip"),
        ({"type": "Feature", "geometry": 3, "properties": {"type": "circle"}}, "a.json"),
        ({"elements": [{"type": "circle"}]}, "a.json"),
        ({"elements": [3]}, "a.json"),
    ],
    ids=range(5),
)
def test_damaged_file_raises_slide_error(read_content, content, name):
    with pytest.raises(SlideError, match=f"{name} cannot be read"):
        read_content(content, name)
