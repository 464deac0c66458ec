from math import pi

import numpy as np
import pytest
import shapely
import tifffile
from PIL import ExifTags, Image
from roifile import ROI_OPTIONS, ROI_SUBTYPE, ROI_TYPE, ImagejRoi

from napari_noisyseg.errors import SlideError
from napari_noisyseg.shapes.files import read_overlay_exclusions, read_shapes
from napari_noisyseg.shapes.raster import rasterise_geometry
from napari_noisyseg.slides.opening import open_slide
from napari_noisyseg.tiling import Window


def encode_box(roi_type=ROI_TYPE.RECT, **fields):
    return ImagejRoi(roitype=roi_type, **{"left": 10, "top": 20, "right": 50, "bottom": 40} | fields).tobytes()


def encode_path(values):
    return encode_box(shape_roi_size=len(values), multi_coordinates=np.array(values, np.float32))


def test_spline_bulges_beyond_its_knots(read_content):
    roi = ImagejRoi.frompoints([(100, 100), (300, 100), (300, 300), (100, 300)])
    roi.options |= ROI_OPTIONS.SPLINE_FIT
    (shape,), _ = read_content(roi.tobytes(), "a.roi")
    # A periodic cubic through the corners of a square encloses 61/40 of it.
    assert shape.geometry.area == pytest.approx(200**2 * 61 / 40, rel=1e-3)


@pytest.mark.parametrize(("diameter", "radius_product"), [(0, 0), (10, 5 * 5), (30, 15 * 10)])
def test_rounded_rectangle_area(read_content, diameter, radius_product):
    (shape,), _ = read_content(encode_box(rounded_rect_arc_size=diameter), "a.roi")
    assert shape.geometry.area == pytest.approx(800 - (4 - pi) * radius_product, rel=1e-3)


@pytest.mark.parametrize(
    ("values", "expected_area"),
    [
        ([0, 0, 0, 2, 30, 60, 60, 0, 4], 1200),
        ([0, 0, 0, 3, 20, 40, 40, 40, 60, 0, 4], 1200),
        ([0, 0, 0, 1, 9, 0, 1, 9, 9, 1, 0, 9, 4, 0, 2, 2, 1, 4, 2, 1, 4, 4, 1, 2, 4, 4], 77),
    ],
    ids=["quadratic", "cubic", "hole"],
)
def test_composite_area(read_content, values, expected_area):
    (shape,), _ = read_content(encode_path(values), "a.roi")
    assert shape.geometry.area == pytest.approx(expected_area, rel=2e-3)


@pytest.mark.parametrize("values", [[7, 0, 0], [1, 0, 0], [0, 0, 0, 3, 1]])
def test_damaged_composite_raises(read_content, values):
    with pytest.raises(SlideError, match="cannot be read as ImageJ ROIs"):
        read_content(encode_path(values), "a.roi")


@pytest.mark.parametrize("roi_type", [ROI_TYPE.OVAL, ROI_TYPE.RECT])
def test_bounds_beyond_16_bits(read_content, roi_type):
    fields = {"xd": 70_000, "yd": 20, "widthd": 40, "heightd": 20, "version": 228}
    (shape,), _ = read_content(encode_box(roi_type, options=ROI_OPTIONS.SUB_PIXEL_RESOLUTION, **fields), "a.roi")
    assert shape.bounds == pytest.approx((70_000, 20, 70_040, 40))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"subtype": ROI_SUBTYPE.TEXT, "text": "Section 1", "version": 228}, "Section 1"),
        ({"name": "|SB|"}, "scale bar"),
    ],
)
def test_text_and_scale_bars_are_named_and_are_not_regions(read_content, fields, expected):
    shapes, (note,) = read_content(encode_box(**fields), "a.roi")
    assert shapes == []
    assert expected in note


def test_line_exclusion_raises(read_content):
    roi = ImagejRoi.frompoints([(0, 0), (9, 0), (9, 9)], name="exclude")
    roi.roitype = ROI_TYPE.FREELINE
    with pytest.raises(SlideError, match="closed outline"):
        read_content(roi.tobytes(), "a.roi")


@pytest.mark.parametrize("suffix", [".tif", ".jpg", ".png"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_roi_covers_the_same_pixels_in_every_orientation(read_content, tmp_path, suffix, orientation):
    pixels, path = np.full((48, 80, 3), 255, np.uint8), tmp_path / f"a{suffix}"
    pixels[20:40, 10:50] = 20
    if suffix == ".tif":
        tifffile.imwrite(path, pixels, extratags=[(274, "H", 1, orientation)])
    else:
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        Image.fromarray(pixels).save(path, exif=exif, quality=95)
    (shape,), _ = read_content(encode_box(), "a.roi", path)
    slide = open_slide(path)
    mask = rasterise_geometry(shape.geometry, Window.from_shape(slide.shape))
    np.testing.assert_array_equal(mask, slide.levels[0][:, :][..., 0] < 128)


def test_overlay_exclusions_are_read_and_other_outlines_are_named(tmp_path):
    path, metadata = tmp_path / "a.tif", {"Overlays": [encode_box(name="exclude"), encode_box(name="LV")]}
    tifffile.imwrite(path, np.zeros((48, 80, 3), np.uint8), imagej=True, metadata=metadata)
    (exclusion,), (note,) = read_overlay_exclusions(path)
    assert exclusion.geometry.equals(shapely.box(10, 20, 50, 40))
    assert '"LV"' in note
    assert read_overlay_exclusions(path, read_shapes(path)[0]) == ([exclusion], [])
