import pickle
from io import BytesIO

import numpy as np
import pytest
import tifffile
from imagecodecs import cms_profile
from PIL import Image, ImageCms

from napari_noisyseg.errors import SlideError
from napari_noisyseg.slides.icc import create_srgb_converter
from napari_noisyseg.slides.opening import create_slide_from_arrays, open_slide
from napari_noisyseg.slides.scanner import read_scan

WIDE_GAMUT = cms_profile("rgb", whitepoint=[0.3127, 0.329, 1], primaries=[0.7, 0.3, 0.2, 0.7, 0.15, 0.05], gamma=1.4)


def export_as_srgb(rgb):
    return np.asarray(
        ImageCms.profileToProfile(Image.fromarray(rgb), BytesIO(WIDE_GAMUT), ImageCms.createProfile("sRGB"))
    )


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif", "a.svs", "a.ome.tif"])
def test_converted_pixels_equal_the_colour_managed_export(tmp_path, rgb, name):
    if name in ("a.png", "a.jpg", "a.tif"):
        Image.fromarray(rgb).save(tmp_path / name, icc_profile=WIDE_GAMUT)
    else:
        tifffile.imwrite(tmp_path / name, rgb, tile=(32, 32), iccprofile=WIDE_GAMUT)
    slide = open_slide(tmp_path / name)
    stored = slide.levels[0][:, :]
    with Image.open(tmp_path / name) as image:
        assert np.array_equal(stored, image)
    assert np.abs(export_as_srgb(stored) - stored.astype(int)).mean() > 20
    assert np.array_equal(slide.to_srgb(stored), export_as_srgb(stored))


def test_openslide_profile_is_read(tmp_path, rgb):
    tifffile.imwrite(tmp_path / "a.tif", rgb, tile=(32, 32), iccprofile=WIDE_GAMUT)
    assert np.array_equal(
        create_srgb_converter(read_scan(tmp_path / "a.tif", None).icc_profile)(rgb), export_as_srgb(rgb)
    )


def test_lookup_table_is_exact_for_new_and_repeated_colours():
    rgb = np.random.default_rng(1).integers(0, 256, (300, 400, 3), np.uint8)
    rgb[0, :2] = [[0] * 3, [255] * 3]
    to_srgb = pickle.loads(pickle.dumps(create_srgb_converter(WIDE_GAMUT)))
    for key in (np.s_[::2, ::-3], np.s_[:], np.s_[:], np.s_[:0]):
        assert np.array_equal(to_srgb(rgb[key]), export_as_srgb(rgb)[key])


@pytest.mark.parametrize(
    "profile", [None, cms_profile("srgb"), cms_profile("gray", gamma=2.2)], ids=["none", "srgb", "grey"]
)
def test_srgb_and_grey_need_no_conversion(tmp_path, rgb, profile):
    Image.fromarray(rgb).save(tmp_path / "a.png", icc_profile=profile)
    assert open_slide(tmp_path / "a.png").to_srgb is None


def test_slide_from_levels_keeps_the_profile(tmp_path, rgb):
    Image.fromarray(rgb).save(tmp_path / "a.png", icc_profile=WIDE_GAMUT)
    level = open_slide(tmp_path / "a.png").levels[0]
    for levels in ([level], [level, rgb[::2, ::2]]):
        assert np.array_equal(create_slide_from_arrays(levels).to_srgb(rgb), export_as_srgb(rgb))


def test_invalid_profile_is_reported(tmp_path, rgb):
    Image.fromarray(rgb).save(tmp_path / "a.png", icc_profile=WIDE_GAMUT[:140])
    with pytest.raises(SlideError, match=r"a\.png.*ICC profile is invalid"):
        open_slide(tmp_path / "a.png")
