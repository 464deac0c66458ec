import numpy as np
import pytest
import tifffile

from napari_noisyseg.errors import SlideError
from napari_noisyseg.slides.opening import create_slide_from_arrays, open_slide


@pytest.fixture(params=["array", "ome-tiff", "imagej", "ome-zarr"])
def open_channels(request, tmp_path, write_ome_zarr):
    def open_planes(planes):
        if request.param == "array":
            return create_slide_from_arrays(planes)
        if request.param == "ome-zarr":
            return open_slide(write_ome_zarr(tmp_path / "a.ome.zarr", {"0": planes}))
        options = {"imagej": True} if request.param == "imagej" else {"ome": True, "photometric": "minisblack"}
        tifffile.imwrite(tmp_path / "a.tif", planes, metadata={"axes": "CYX"}, **options)
        return open_slide(tmp_path / "a.tif")

    return open_planes


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257), np.float32(1) / 255])
def test_unnamed_alpha_channel(rgb, open_channels, scale):
    planes = np.stack([*np.moveaxis(rgb, -1, 0), np.full(rgb.shape[:2], 255, np.uint8)])
    planes[3, :10], rgb[:10] = 0, 255
    assert np.array_equal(open_channels(planes * scale).levels[0], rgb)


def test_four_fluorescence_channels_are_rejected(open_channels):
    planes = np.random.default_rng(0).exponential(100, (4, 70, 90)).clip(60, 315) - 60
    with pytest.raises(SlideError, match="4 channels"):
        open_channels(planes.astype(np.uint8))


@pytest.mark.parametrize("names", [["Alpha", "Blue", "Green", "Red"], ["A", "B", "G", "R"]])
def test_named_alpha_channel(tmp_path, rgb, read_pixels, names):
    planes = np.stack([np.full(rgb.shape[:2], 102, np.uint8), *np.moveaxis(rgb, -1, 0)[::-1]])
    metadata = {"axes": "CYX", "Channel": {"Name": names}}
    tifffile.imwrite(tmp_path / "a.ome.tif", planes, photometric="minisblack", metadata=metadata)
    assert np.array_equal(read_pixels(tmp_path / "a.ome.tif"), np.rint(0.4 * rgb + 153))
