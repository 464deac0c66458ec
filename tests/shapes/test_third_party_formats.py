import json

import numpy as np
import pytest
import tifffile
from roifile import ImagejRoi, roiwrite

from napari_noisyseg.errors import NoisysegError
from napari_noisyseg.labels.annotations import is_exclusion
from napari_noisyseg.shapes.files import read_shapes

SQUARE = [(10, 20), (50, 20), (50, 40), (10, 40)]


def test_imagej_class_is_derived_from_name(tmp_path):
    roiwrite(tmp_path / "a.zip", [ImagejRoi.frompoints(SQUARE, name=name) for name in ("exclude", "exclude-1")])
    shapes, _ = read_shapes(tmp_path / "a.zip")
    assert [(shape.geometry.bounds, is_exclusion(shape)) for shape in shapes] == [((10, 20, 50, 40), True)] * 2


def test_asap_outlines_with_decimal_commas(tmp_path):
    points = "".join(f'<Coordinate Order="{index}" X="{x},0" Y="{y}"/>' for index, (x, y) in enumerate(SQUARE))
    outline = f'<Annotation Name="a" Type="Polygon" PartOfGroup="Excluded">{points}</Annotation>'
    (tmp_path / "a.xml").write_text(f"<ASAP_Annotations>{outline}</ASAP_Annotations>")
    (shape,), _ = read_shapes(tmp_path / "a.xml")
    assert shape.geometry.bounds == (10, 20, 50, 40)
    assert is_exclusion(shape)


def test_qupath_detections_are_skipped_and_reported(tmp_path):
    geometry = {"type": "Polygon", "coordinates": [[*SQUARE, SQUARE[0]]]}
    features = [
        {"type": "Feature", "geometry": geometry, "properties": {"objectType": kind}} for kind in ("annotation", "cell")
    ]
    (tmp_path / "a.geojson").write_text(json.dumps(features))
    shapes, (note,) = read_shapes(tmp_path / "a.geojson")
    assert len(shapes) == 1
    assert "detection" in note


@pytest.mark.parametrize("attribute", ['Name="fat" Value=""', 'Name="Description" Value="fat"'])
def test_imagescope_layer_name_is_read_from_attribute(tmp_path, attribute):
    vertices = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in SQUARE)
    layer = f"<Attributes><Attribute {attribute}/></Attributes><Region>{vertices}</Region>"
    (tmp_path / "a.xml").write_text(f'<Annotations><Annotation Name="">{layer}</Annotation></Annotations>')
    (shape,), _ = read_shapes(tmp_path / "a.xml")
    assert shape.label == "fat"


def test_ndpa_coordinates_are_converted_to_scan_pixels(tmp_path):
    # 128 × 64 pixels of 500 nm, whose middle is 2 mm right of the glass slide's and 1 mm above it.
    tags = [(65420, "I", 1, 1), (65421, "f", 1, 20), (65422, "i", 1, 2 * 10**6), (65423, "i", 1, -(10**6))]
    options = {"compression": "jpeg", "metadata": None, "resolution": (2e4, 2e4), "resolutionunit": "centimeter"}
    scan = tmp_path / "a.ndpi"
    tifffile.imwrite(scan, np.zeros((64, 128, 3), np.uint8), extratags=[*tags, (65424, "i", 1, 0)], **options)

    def format_point(x, y):
        return f"<x>{2 * 10**6 + 500 * (x - 64)}</x><y>{-(10**6) + 500 * (y - 32)}</y>"

    points = "".join(f"<point>{format_point(*corner)}</point>" for corner in SQUARE)
    outlines = {
        "exclude": f'<annotation type="freehand"><closed>1</closed><pointlist>{points}</pointlist></annotation>',
        "vessel": f'<annotation type="circle">{format_point(100, 30)}<radius>5000</radius></annotation>',
        "here": f'<annotation type="pin">{format_point(1, 1)}</annotation>',
    }
    views = "".join(f"<ndpviewstate><title>{title}</title>{xml}</ndpviewstate>" for title, xml in outlines.items())
    (path := tmp_path / "a.ndpi.ndpa").write_text(f"<annotations>{views}</annotations>")
    (square, circle), (note,) = read_shapes(path, scan)
    assert square.bounds == pytest.approx((10, 20, 50, 40))
    assert is_exclusion(square)
    assert circle.bounds == pytest.approx((90, 20, 110, 40))
    assert '"here"' in note
    with pytest.raises(NoisysegError, match="needs the NDPI file"):
        read_shapes(path, tmp_path / "a.png")
