from io import BytesIO

import numpy as np
import pytest
import tifffile
from imagecodecs import jpeg2k_encode
from PIL import Image


def write_tile(path, data, shape, compression):
    """Write the encoded `data` as the only tile of a TIFF that is tagged RGB."""
    layout = {"shape": shape, "dtype": "uint8", "tile": shape[:2], "photometric": "rgb", "metadata": None}
    tifffile.imwrite(path, iter([data]), compression=compression, **layout)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages[0].tags["PhotometricInterpretation"].overwrite(tifffile.PHOTOMETRIC.RGB)
    return path


def encode_jpeg_without_application_segment(rgb, **options):
    Image.fromarray(rgb).save(buffer := BytesIO(), "JPEG", quality=95, **options)
    data = buffer.getvalue()
    return data[:2] + data[4 + int.from_bytes(data[4:6]) :]


@pytest.mark.parametrize("subsampling", ["4:2:0", "4:2:2", "4:4:4"])
def test_ycbcr_jpeg_tagged_rgb(tmp_path, gradient, read_pixels, subsampling):
    data = encode_jpeg_without_application_segment(gradient, subsampling=subsampling)
    pixels = read_pixels(write_tile(tmp_path / "a.tif", data, gradient.shape, "jpeg"))
    assert np.abs(pixels - gradient.astype(int)).mean() < 1


@pytest.mark.parametrize("ids", [b"RGB", b"\0\1\2", b"\1\2\3"])
def test_rgb_jpeg_is_not_converted(tmp_path, gradient, read_pixels, ids):
    data = encode_jpeg_without_application_segment(gradient, keep_rgb=True)
    for template in (b"%c\x11\0%c\x11\0%c\x11\0", b"\3%c\0%c\0%c\0"):
        assert template % tuple(b"RGB") in data
        data = data.replace(template % tuple(b"RGB"), template % tuple(ids), 1)
    pixels = read_pixels(write_tile(tmp_path / "a.tif", data, gradient.shape, "jpeg"))
    assert np.abs(pixels - gradient.astype(int)).mean() < 1


@pytest.mark.parametrize(
    ("compression", "mode", "mct"), [(33003, "YCbCr", False), (33003, "RGB", True), (33005, "RGB", False)]
)
def test_aperio_jpeg_2000_at_full_chroma_resolution(tmp_path, gradient, read_pixels, compression, mode, mct):
    data = jpeg2k_encode(np.asarray(Image.fromarray(gradient).convert(mode)), codecformat="j2k", mct=mct)
    pixels = read_pixels(write_tile(tmp_path / "a.svs", data, gradient.shape, compression))
    assert np.abs(pixels - gradient.astype(int)).max() <= 3
