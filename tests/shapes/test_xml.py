import numpy as np
import pytest
import tifffile

from napari_noisyseg.labels.annotations import is_exclusion
from napari_noisyseg.slides.slide import SlideHeader

SQUARE = [(10, 20), (50, 20), (50, 40), (10, 40)]


def format_asap(points, attributes='PartOfGroup="LV"', groups=""):
    vertices = "".join(f'<Coordinate Order="{index}" X="{x}" Y="{y}"/>' for index, (x, y) in enumerate(points))
    return (
        f'<ASAP_Annotations><Annotation Type="Polygon" {attributes}>{vertices}</Annotation>{groups}</ASAP_Annotations>'
    )


@pytest.mark.parametrize(
    ("stored_size", "user_size", "scale", "expected_note"),
    [
        (0.5, None, 0.5, "rescaled"),
        (None, 1.0, 0.25, "rescaled"),
        (0.251, None, 1, None),
        (0.25, 0.3, 1, None),
        (None, None, 1, "unscaled"),
    ],
)
def test_imagescope_is_rescaled_to_the_image(read_content, tmp_path, stored_size, user_size, scale, expected_note):
    tags = {"resolution": (1e4 / stored_size,) * 2, "resolutionunit": "centimeter"} if stored_size else {}
    tifffile.imwrite(image := tmp_path / "a.tif", np.full((64, 64, 3), 200, np.uint8), **tags)
    vertices = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in SQUARE)
    xml = f'<Annotations MicronsPerPixel="0.25"><Annotation><Region>{vertices}</Region></Annotation></Annotations>'
    (shape,), notes = read_content(xml, "a.xml", image, SlideHeader("a", (64, 64), user_size or stored_size))
    assert shape.bounds == pytest.approx(np.multiply((10, 20, 50, 40), scale))
    assert [expected_note in note for note in notes] == ([True] if expected_note else [])


def test_asap_canvas_coordinates_are_offset_by_the_scan_bounds(read_content, tmp_path):
    def format_image(index, size, view):
        dimension = f'<dimension sizeX="{size}" sizeY="{size}" r="0" ifd="{index}"/>'
        settings = "<illuminationSettings><illuminationSource>brightfield</illuminationSource></illuminationSettings>"
        objective = "<objectiveSettings><objective>20</objective></objectiveSettings>"
        pixels = f'<pixels sizeX="{size}" sizeY="{size}">{dimension}</pixels>'
        return f"<image>{pixels}<view {view}/><scanSettings>{objective}{settings}</scanSettings></image>"

    # 64 pixels of 500 nm, at (100, 200) pixels on the canvas.
    overview = format_image(0, 64, 'sizeX="500000" sizeY="500000" offsetX="0" offsetY="0"')
    scan = format_image(1, 64, 'sizeX="32000" sizeY="32000" offsetX="50000" offsetY="100000"')
    collection = f'<collection sizeX="500000" sizeY="500000">{overview}{scan}</collection>'
    xml = f'<scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">{collection}</scn>'
    with tifffile.TiffWriter(image := tmp_path / "a.scn") as tiff:
        for description in (xml, None):
            tiff.write(np.zeros((64, 64, 3), np.uint8), tile=(64, 64), description=description, metadata=None)
    (shape,), _ = read_content(format_asap(np.add(SQUARE, (100, 200))), "a.xml", image)
    assert shape.bounds == (10, 20, 50, 40)


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [('PartOfGroup="folds"', True), ('PartOfGroup="LV" Name="exclude"', True), ('PartOfGroup="LV" Name="1"', False)],
)
def test_asap_exclusion_by_parent_group_or_name(read_content, attributes, expected):
    groups = '<Group Name="folds" PartOfGroup="exclude"/><Group Name="LV" PartOfGroup="LV"/>'
    (shape,), _ = read_content(format_asap(SQUARE, attributes, groups), "a.xml")
    assert is_exclusion(shape) is expected
