import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from napari_noisyseg.errors import SlideError
from napari_noisyseg.slides.opening import open_slide


@pytest.mark.parametrize(("name", "file_format"), [("Präparat 切片.PNG", "png"), ("a.bmp", "bmp"), ("a.tif", "png")])
def test_lossless_bitmap_is_exact_regardless_of_suffix(tmp_path, rgb, name, file_format):
    Image.fromarray(rgb).save(tmp_path / name, file_format)
    slide = open_slide(str(tmp_path / name))
    assert (slide.name, slide.path, slide.microns_per_pixel) == (name, tmp_path / name, None)
    assert np.array_equal(slide.levels[0], rgb)


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_jpeg_decodes_to_rgb(tmp_path, gradient, read_pixels, mode):
    Image.fromarray(gradient).convert(mode).save(tmp_path / "a.jpg", quality=98, subsampling=0)
    assert np.abs(read_pixels(tmp_path / "a.jpg") - gradient.astype(int)).max() <= 4


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("mode", ["P", "L", "LA", "1", "RGBA"])
def test_other_modes_become_rgb(tmp_path, rgb, read_pixels, mode, suffix):
    image = Image.fromarray(rgb).convert(mode)
    image.save(tmp_path / f"a{suffix}")
    assert np.array_equal(read_pixels(tmp_path / f"a{suffix}"), image.convert("RGB"))


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_transparency_is_composited_on_white(tmp_path, read_pixels, suffix):
    black = np.array([[[0, 0, 0, 0], [0, 0, 0, 128], [0, 0, 0, 255]]], np.uint8)
    Image.fromarray(black).save(tmp_path / f"a{suffix}")
    assert read_pixels(tmp_path / f"a{suffix}")[0].tolist() == [[255] * 3, [127] * 3, [0] * 3]


@pytest.mark.parametrize("factor", [16, 257])
@pytest.mark.parametrize("channels", [1, 3])
def test_sixteen_bit_png(tmp_path, rgb, read_pixels, factor, channels):
    samples = rgb[..., :channels]
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(samples.astype(np.uint16) * factor))
    assert np.array_equal(read_pixels(tmp_path / "a.png"), np.broadcast_to(samples, rgb.shape))


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_tag_is_applied(tmp_path, rgb, orientation, suffix):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(rgb).save(tmp_path / f"a{suffix}", exif=exif)
    with Image.open(tmp_path / f"a{suffix}") as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    level = open_slide(tmp_path / f"a{suffix}").levels[0]
    assert level.shape == expected.shape
    assert np.array_equal(level[5:40, 11:60], expected[5:40, 11:60])


def test_levels_are_not_colour_managed(tmp_path, rgb, read_pixels):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped_profile = profile.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    Image.fromarray(rgb).save(tmp_path / "a.png", icc_profile=swapped_profile)
    assert np.array_equal(read_pixels(tmp_path / "a.png"), rgb)


@pytest.mark.parametrize(("dpi", "size"), [(72, None), (96, None), (300, None), (1200, None), (50_800, 0.5)])
def test_screen_and_print_resolutions_are_ignored(tmp_path, rgb, dpi, size):
    Image.fromarray(rgb).save(tmp_path / "a.png", dpi=(dpi, dpi))
    assert open_slide(tmp_path / "a.png").microns_per_pixel == size


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.bmp"])
def test_truncated_bitmap_raises(tmp_path, rgb, read_pixels, name):
    path = tmp_path / name
    Image.fromarray(rgb).save(path)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(SlideError, match=f"{name}.*truncated"):
        read_pixels(path)


def test_bitmap_is_decoded_once(tmp_path, rgb):
    Image.fromarray(rgb).save(tmp_path / "a.png")
    level = open_slide(tmp_path / "a.png").levels[0]
    level[:5, :5][:] = 0
    (tmp_path / "a.png").unlink()
    assert np.array_equal(level, rgb)


def test_size_limit_replaces_pillow_limit_on_opening(tmp_path, rgb):
    def write_png_with_side(side):
        data = imagecodecs.png_encode(rgb)
        header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
        (tmp_path / "a.png").write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
        return tmp_path / "a.png"

    assert open_slide(write_png_with_side(20_000)).shape == (20_000, 20_000)
    with pytest.raises(SlideError, match=r"a\.png.*500 megapixels.*tiled TIFF"):
        open_slide(write_png_with_side(30_000))
