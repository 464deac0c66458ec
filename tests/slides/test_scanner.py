import numpy as np
import pytest
import tifffile

from napari_noisyseg.errors import SlideError
from napari_noisyseg.slides.opening import open_slide

SCN = """<?xml version="1.0"?>
<scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
<collection sizeX="500000" sizeY="400000"><barcode>MQ==</barcode><image>
<pixels sizeX="256" sizeY="192"><dimension sizeX="256" sizeY="192" r="0" ifd="0"/></pixels>
<view sizeX="128000" sizeY="96000" offsetX="50000" offsetY="100000"/>
<creationDate>2024-05-05T12:00:00.00Z</creationDate><device model="SCN400" version="1"/>
<scanSettings><objectiveSettings><objective>20</objective></objectiveSettings>
<illuminationSettings><numericalAperture>0.75</numericalAperture>
<illuminationSource>brightfield</illuminationSource>
</illuminationSettings></scanSettings></image></collection></scn>"""

PHILIPS = """<?xml version="1.0"?><DataObject ObjectType="DPUfsImport">
<Attribute Name="PIM_DP_SCANNED_IMAGES"><Array><DataObject ObjectType="DPScannedImage">
<Attribute Name="PIM_DP_IMAGE_TYPE">WSI</Attribute>
<Attribute Name="PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE"><Array>
<DataObject ObjectType="PixelDataRepresentation">
<Attribute Name="DICOM_PIXEL_SPACING">"0.00025" "0.00025"</Attribute>
</DataObject></Array></Attribute></DataObject></Array></Attribute></DataObject>"""


def test_scn_is_cropped_to_the_scan(tmp_path, gradient):
    resolution = {"resolution": (20_000, 20_000), "resolutionunit": "centimeter"}
    tifffile.imwrite(tmp_path / "a.scn", gradient, tile=(64, 64), description=SCN, metadata=None, **resolution)
    slide = open_slide(tmp_path / "a.scn")
    assert slide.microns_per_pixel == 0.5
    assert np.array_equal(slide.levels[0], gradient)


def test_unscanned_philips_tiles_are_white(tmp_path, gradient, read_pixels):
    layout = {"shape": (64, 128, 3), "dtype": "uint8", "tile": (64, 64), "compression": "zlib"}
    tags = {"description": PHILIPS, "software": "Philips DP v1.0", "metadata": None}
    tifffile.imwrite(tmp_path / "a.tiff", iter([gradient[:64, :64], None]), **layout, **tags)
    pixels = read_pixels(tmp_path / "a.tiff")
    assert np.array_equal(pixels[:, :64], gradient[:64, :64])
    assert (pixels[:, 64:] == 255).all()


@pytest.mark.parametrize("name", ["a.ndpi", "a.mrxs", "a.dcm", "a.bif"])
def test_damaged_file_error_includes_name(tmp_path, name):
    (tmp_path / name).write_bytes(b"II*\0" + bytes(300))
    with pytest.raises(SlideError, match=name):
        open_slide(tmp_path / name)
