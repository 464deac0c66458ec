import numpy as np
import pytest
import tifffile
from PIL import Image

import napari_noisyseg as ns
from napari_noisyseg.errors import SlideError
from napari_noisyseg.parallel import map_threaded
from napari_noisyseg.slides.opening import open_slide
from napari_noisyseg.tiling import Window

RGB = {"photometric": "rgb"}
PLANAR = {"photometric": "rgb", "planarconfig": "separate"}


def move_channels_first(rgb):
    return np.moveaxis(rgb, -1, 0)


def make_uint16_encoder(factor):
    return lambda rgb: rgb.astype(np.uint16) * factor


ENCODINGS = {
    "plain": (np.asarray, RGB),
    "strips": (np.asarray, {"compression": "lzw", "predictor": True, "rowsperstrip": 8}),
    "tiles": (np.asarray, {"tile": (32, 48), "compression": "zlib", "bigtiff": True}),
    "jpeg 2000": (np.asarray, {"tile": (32, 32), "compression": "jpeg2000"}),
    "planar": (move_channels_first, PLANAR),
    "planar tiles": (move_channels_first, {**PLANAR, "tile": (32, 32)}),
    "imagej channels": (move_channels_first, {"imagej": True, "metadata": {"axes": "CYX"}}),
    "ome channels": (move_channels_first, {"ome": True, "photometric": "minisblack", "metadata": {"axes": "CYX"}}),
    "three pages": (move_channels_first, {"photometric": "minisblack", "metadata": None}),
    "8 in 16": (make_uint16_encoder(1), RGB),
    "10 in 16": (make_uint16_encoder(4), RGB),
    "12 in 16": (make_uint16_encoder(16), RGB),
    "14 in 16": (make_uint16_encoder(64), RGB),
    "16 big-endian": (make_uint16_encoder(257), {**RGB, "byteorder": ">"}),
    "float": (lambda rgb: rgb / np.float32(255), RGB),
    "padded": (lambda rgb: np.dstack([rgb, 0 * rgb[..., 0]]), {**RGB, "extrasamples": ["unspecified"]}),
    "cmyk": (lambda rgb: np.asarray(Image.fromarray(rgb).convert("CMYK")), {"photometric": "separated"}),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_encoding_gives_identical_pixels(tmp_path, rgb, encoding):
    encode, options = ENCODINGS[encoding]
    tifffile.imwrite(tmp_path / "a.tif", encode(rgb), **options)
    level = open_slide(tmp_path / "a.tif").levels[0]
    assert np.array_equal(level, rgb)
    assert np.array_equal(level[30:65, 17:80], rgb[30:65, 17:80])


def test_dark_window_uses_slide_bit_depth(tmp_path, rgb):
    rgb[:32, :32] = 10
    tifffile.imwrite(tmp_path / "a.tif", make_uint16_encoder(257)(rgb), tile=(32, 32), **RGB)
    assert (open_slide(tmp_path / "a.tif").levels[0][:32, :32] == 10).all()


@pytest.mark.parametrize("encode", [np.asarray, make_uint16_encoder(16)])
def test_unscanned_tiles_are_white(tmp_path, rgb, read_pixels, encode):
    tile = encode(rgb[:32, :32])
    tifffile.imwrite(tmp_path / "a.tif", iter([tile, None]), shape=(32, 64, 3), dtype=tile.dtype, tile=(32, 32))
    pixels = read_pixels(tmp_path / "a.tif")
    assert np.array_equal(pixels[:, :32], rgb[:32, :32])
    assert (pixels[:, 32:] == 255).all()


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({"resolution": (72, 72), "resolutionunit": "inch"}, None),
        ({"resolution": (118.11, 118.11), "resolutionunit": "centimeter"}, None),
        ({"resolution": (20_000, 20_000), "resolutionunit": "centimeter"}, 0.5),
        ({"resolution": (20_000, 10_000), "resolutionunit": "centimeter"}, None),
        ({"resolution": (4, 4), "imagej": True, "metadata": {"unit": "\\u00B5m"}}, 0.25),
        ({"resolution": (4, 4), "imagej": True, "metadata": {"unit": "pixel"}}, None),
        ({"ome": True, "metadata": {"PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm"}}, 0.25),
        ({"ome": True, "metadata": {"PhysicalSizeX": 352.78}}, None),
        ({}, None),
    ],
)
def test_pixel_size(tmp_path, rgb, options, size):
    tifffile.imwrite(tmp_path / "a.tif", rgb, **options)
    assert open_slide(tmp_path / "a.tif").microns_per_pixel == size
    assert open_slide(tmp_path / "a.tif", microns_per_pixel=2).microns_per_pixel == 2


@pytest.fixture
def svs(tmp_path, gradient):
    header = "Aperio Image Library v12\r\n"
    options = {"compression": "jpeg", "metadata": None}
    with tifffile.TiffWriter(tmp_path / "a.svs") as tiff:
        tiff.write(gradient, tile=(64, 64), description=header + "256x192|MPP = 0.2520|", **options)
        tiff.write(gradient[::2, ::2], description=header + "thumbnail", **options)
        tiff.write(gradient[::4, ::4], tile=(64, 64), description=header + "256x192 -> 64x48", **options)
        tiff.write(np.zeros((300, 300, 3), np.uint8), subfiletype=1, description=header + "label", **options)
        tiff.write(np.zeros((96, 128, 3), np.uint8), subfiletype=9, description=header + "macro", **options)
    return tmp_path / "a.svs"


def test_svs_includes_pyramid_and_excludes_label(svs, gradient):
    slide = open_slide(svs)
    assert [level.shape for level in slide.levels] == [(192, 256, 3), (48, 64, 3)]
    assert slide.microns_per_pixel == 0.252
    assert np.abs(slide.levels[0][:] - gradient.astype(int)).mean() < 1.5


def test_truncated_svs_raises_or_reads_exactly(svs, read_pixels):
    data, expected, error_count = svs.read_bytes(), read_pixels(svs), 0
    with tifffile.TiffFile(svs) as tiff:
        end_of_scan = tiff.pages[0].dataoffsets[-1] + tiff.pages[0].databytecounts[-1]
    for length in range(0, len(data), 251):
        svs.write_bytes(data[:length])
        try:
            assert np.array_equal(read_pixels(svs), expected)
            assert length >= end_of_scan
        except SlideError as error:
            assert "a.svs" in str(error)
            error_count += 1
    assert error_count > end_of_scan // 251


@pytest.mark.parametrize("intact_fraction", [0, 0.8])
def test_corrupt_tile_raises_only_for_its_window(svs, intact_fraction):
    with tifffile.TiffFile(svs) as tiff:
        offset, count = tiff.pages[0].dataoffsets[1], tiff.pages[0].databytecounts[1]
    data = bytearray(svs.read_bytes())
    data[offset + int(count * intact_fraction) : offset + count] = bytes(count - int(count * intact_fraction))
    svs.write_bytes(data)
    level = open_slide(svs).levels[0]
    with pytest.raises(SlideError, match=r"a\.svs.*x=64, y=0"):
        level[:]
    assert level[64:].shape == (128, 256, 3)


def test_concurrent_overlapping_reads_decode_tiles_once(tmp_path, gradient, monkeypatch):
    tifffile.imwrite(tmp_path / "a.tif", gradient, tile=(32, 32), compression="zlib")
    level, open_calls = open_slide(tmp_path / "a.tif").levels[0], []
    real_open = type(tmp_path).open
    monkeypatch.setattr(
        type(tmp_path), "open", lambda *args, **kwargs: open_calls.append(1) or real_open(*args, **kwargs)
    )
    bounds = Window.from_shape(gradient.shape)
    windows = [window.expand(8).clip_to(bounds) for window in bounds.iter_tiles(64)]
    assert all(map_threaded(lambda w: np.array_equal(level[w.slices], gradient[w.slices]), windows, thread_count=8))
    assert len(open_calls) == 6 * 8


@pytest.mark.parametrize(
    ("axes", "count", "cause"),
    [
        ("ZYX", 3, "Z-stack of 3"),
        ("TYX", 5, "time series"),
        ("CYX", 2, "fluorescence"),
        ("CYX", 4, "4 channels"),
    ],
)
def test_stacks_are_rejected(tmp_path, axes, count, cause):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((count, 8, 8), np.uint8), imagej=True, metadata={"axes": axes})
    with pytest.raises(SlideError, match=rf"a\.tif.*{cause}"):
        open_slide(tmp_path / "a.tif")


def test_unsupported_colour_space_is_rejected(tmp_path, rgb):
    tifffile.imwrite(tmp_path / "a.tif", rgb, photometric="cielab")
    with pytest.raises(SlideError, match="CIELAB"):
        open_slide(tmp_path / "a.tif")


@pytest.mark.parametrize(("second_crop", "is_flagged"), [(np.s_[:190, :180], True), (np.s_[:200:2, :300:3], False)])
def test_unread_second_scan_is_flagged(tmp_path, tissue, second_crop, is_flagged):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
        tiff.write(tissue.rgb[second_crop])
        tiff.write(tissue.rgb[:200, :200])
    segmentation = ns.segment(tmp_path / "a.ome.tif", method="stain")
    assert segmentation.mask.shape == (200, 200)
    assert ("holds 2 scans" in segmentation.rows[0]["flags"]) == is_flagged


@pytest.mark.parametrize(
    "sizes",
    [
        {"X": 0.5, "Y": 500, "YUnit": "nm"},
        {"X": 500, "XUnit": "nm", "Y": 0.5},
        {"X": 500, "XUnit": "nm", "Y": 500},
        {"X": 5000, "XUnit": "Å", "Y": 0.0005, "YUnit": "mm"},
    ],
)
def test_ome_axes_have_separate_units(tmp_path, rgb, sizes):
    tifffile.imwrite(
        tmp_path / "a.ome.tif", rgb, metadata={f"PhysicalSize{key}": value for key, value in sizes.items()}
    )
    assert open_slide(tmp_path / "a.ome.tif").microns_per_pixel == 0.5


def write_avs(path, rgb, plane_count, overview):
    tags = {"extratags": [(65000, "s", 0, "<Argos.Scan.Metadata/>")], "resolution": (2e4, 2e4), "resolutionunit": 3}
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for pixels in [rgb, rgb[::2, ::2]] * plane_count:
            tiff.write(pixels, tile=(32, 32), metadata=None, **tags)
        for pixels in (overview, rgb[:20, :90]):
            tiff.write(pixels, metadata=None)
    return path


@pytest.mark.parametrize("overview_shape", [(48, 64, 3), (300, 300, 3)])
def test_avs_overview_is_neither_a_level_nor_a_scan(tmp_path, gradient, overview_shape):
    slide = open_slide(write_avs(tmp_path / "a.avs", gradient, 1, np.ones(overview_shape, np.uint8)))
    assert (slide.microns_per_pixel, len(slide.levels), slide.unread_scan_count) == (0.5, 2, 0)
    assert np.array_equal(slide.levels[0], gradient)


def test_avs_z_stack_is_rejected(tmp_path, gradient):
    with pytest.raises(SlideError, match="Z-stack of 3"):
        open_slide(write_avs(tmp_path / "a.avs", gradient, 3, gradient[:30]))
