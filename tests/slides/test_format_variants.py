import struct
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr
from npe2 import PluginManifest
from PIL import Image

import napari_noisyseg
from napari_noisyseg.errors import SlideError
from napari_noisyseg.slides.discovery import find_images
from napari_noisyseg.slides.formats import IMAGE_SUFFIXES
from napari_noisyseg.slides.opening import open_slide
from napari_noisyseg.slides.pixel_size import parse_pixel_size


def test_channels_are_ordered_by_name(tmp_path, rgb, read_pixels):
    planes, names = np.moveaxis(rgb, -1, 0)[::-1], {"axes": "CYX", "Channel": {"Name": ["Blue", "Green", "Red"]}}
    tifffile.imwrite(tmp_path / "a.ome.tif", planes, photometric="minisblack", metadata=names)
    assert np.array_equal(read_pixels(tmp_path / "a.ome.tif"), rgb)


def test_hot_pixel_does_not_change_bit_depth(tmp_path, read_pixels):
    samples = np.full((200, 200, 3), 3200, np.uint16)
    samples[0, 0] = 4200
    tifffile.imwrite(tmp_path / "a.tif", samples, photometric="rgb")
    assert read_pixels(tmp_path / "a.tif")[5, 5, 0] == pytest.approx(200, abs=1)


def test_channels_are_ordered_by_display_colour(tmp_path, rgb, read_pixels, write_ome_zarr):
    planes, ramp = np.moveaxis(rgb, -1, 0)[::-1], np.arange(256, dtype=np.uint8)
    tables = [np.outer(colour, ramp) for colour in np.eye(3, dtype=np.uint8)[::-1]]
    tifffile.imwrite(tmp_path / "a.tif", planes, imagej=True, metadata={"axes": "CYX", "LUTs": tables})
    colours = {"axes": "CYX", "Channel": {"Color": [0xFFFF, 0xFF00FF, 0xFF0000FF - 2**32]}}
    tifffile.imwrite(tmp_path / "a.ome.tif", planes, photometric="minisblack", metadata=colours)
    group = zarr.open_group(write_ome_zarr(tmp_path / "a.ome.zarr", {"0": planes}, version="0.4"))
    group.attrs["omero"] = {"channels": [{"color": colour} for colour in ("0000FF", "00FF00", "FF0000")]}
    for name in ("a.tif", "a.ome.tif", "a.ome.zarr"):
        assert np.array_equal(read_pixels(tmp_path / name), rgb), name


WRITERS = {
    "a.bmp": lambda path, rgb: Image.fromarray(rgb).save(path),
    "a.jpg": lambda path, rgb: Image.fromarray(rgb).save(path, quality=100),
    "strips.tif": lambda path, rgb: Image.fromarray(rgb).save(path),
    "tiles.tif": lambda path, rgb: tifffile.imwrite(path, rgb, tile=(32, 32)),
    "jpeg-2000.tif": lambda path, rgb: tifffile.imwrite(path, rgb, compression="jpeg2000"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_zero_filled_copy_raises(tmp_path, rgb, read_pixels, name):
    WRITERS[name](path := tmp_path / name, rgb)
    data = path.read_bytes()
    path.write_bytes(data[: len(data) * 3 // 7].ljust(len(data), b"\0"))
    with pytest.raises(SlideError, match="zeros"):
        read_pixels(path)


@pytest.mark.parametrize("name", WRITERS)
def test_black_border_and_trailing_padding_are_accepted(tmp_path, rgb, read_pixels, name):
    rgb[50:], rgb[:, 75:] = 0, 0
    WRITERS[name](path := tmp_path / name, rgb)
    expected = read_pixels(path)
    path.write_bytes(path.read_bytes() + bytes(500))
    assert np.array_equal(read_pixels(path), expected)


def test_unsupported_format_is_reported_and_system_directories_are_skipped(tmp_path, rgb):
    for directory in ("$RECYCLE.BIN", "@eaDir", "_a_"):
        (tmp_path / directory).mkdir()
        Image.fromarray(rgb).save(tmp_path / directory / "frame.tif")
    (tmp_path / "a.vsi").write_bytes(b"II*\0")
    (image,) = find_images([tmp_path])
    with pytest.raises(SlideError, match="Export it"):
        open_slide(image.path)


@pytest.mark.parametrize(("size", "unit"), [(0.5 / 25400, "inches"), (0.5, "micrometers"), (0.5, "Âµm")])
def test_unit_variants_are_parsed(size, unit):
    assert parse_pixel_size(size, size, unit) == pytest.approx(0.5)


def test_olympus_pixel_size(tmp_path, rgb):
    def pack_sis_block(offset):
        header = struct.pack("<4s6x5h6x32sH", b"SIS0", 0, 12, 1, 0, 120, b"field", 1)
        return header + struct.pack("<hhI", 1, 1, offset + 68) + struct.pack("<10xhdd8xd68x", -9, 500, 500, 20)

    tifffile.imwrite(
        path := tmp_path / "a.tif", rgb, resolution=(200, 200), extratags=[(33560, "B", 180, pack_sis_block(0))]
    )
    data = path.read_bytes()
    path.write_bytes(data.replace(pack_sis_block(0), pack_sis_block(data.index(b"SIS0"))))
    assert open_slide(path).microns_per_pixel == 0.5


@pytest.mark.parametrize("fields", [b"|User = M\xfcller\x81\x8d|MPP = 0.5000", b"|MPP = 0,5000|\x00\xff\x81"])
def test_svs_pixel_size_with_non_ascii_description(tmp_path, rgb, fields):
    tifffile.imwrite(
        tmp_path / "a.svs", rgb, tile=(32, 32), description=b"Aperio Image Library" + fields, metadata=None
    )
    assert open_slide(tmp_path / "a.svs").microns_per_pixel == 0.5


def test_qptiff_includes_pyramid_and_excludes_label(tmp_path, gradient):
    options = {
        "software": "PerkinElmer-QPI",
        "metadata": None,
        "resolution": (2e4, 2e4),
        "resolutionunit": "centimeter",
    }
    with tifffile.TiffWriter(tmp_path / "a.qptiff") as tiff:
        tiff.write(gradient, tile=(64, 64), **options)
        tiff.write(gradient[::8, ::8], **options)
        tiff.write(gradient[::2, ::2], tile=(64, 64), **options)
        for side in (400, 300):  # The macro image and the label.
            tiff.write(np.full((side, side, 3), 9, np.uint8), **options)
    (image,) = find_images([tmp_path])
    slide = open_slide(image.path)
    assert [level.shape[:2] for level in slide.levels] == [(192, 256), (96, 128)]
    assert np.array_equal(slide.levels[0], gradient)
    assert slide.microns_per_pixel == 0.5


def test_oversized_zarr_is_rejected_on_opening(tmp_path, rgb, write_ome_zarr):
    path = write_ome_zarr(tmp_path / "a.ome.zarr", {"0": rgb.transpose(2, 0, 1)})
    zarr.create_array(path / "0", shape=(3, 10**7, 10**7), chunks=(1, 512, 512), dtype="u1", overwrite=True)
    with pytest.raises(SlideError, match="10,000,000 × 10,000,000"):
        open_slide(path)


def test_napari_manifest_lists_every_suffix():
    (reader,) = PluginManifest.from_file(Path(napari_noisyseg.__file__).with_name("napari.yaml")).contributions.readers
    assert set(reader.filename_patterns) == {"*." + suffix.rpartition(".")[2] for suffix in IMAGE_SUFFIXES}
