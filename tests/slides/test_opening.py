import subprocess
import sys

import dask.array as da
import numpy as np
import psutil
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from napari_noisyseg.errors import NoisysegError, SlideError
from napari_noisyseg.slides.opening import create_slide_from_arrays, open_slide


@pytest.mark.parametrize(("content", "cause"), [(None, "does not exist"), (b"", "empty"), (b"text", "known image")])
def test_failure_names_the_file_and_the_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(SlideError, match=rf"a\.png.*{cause}"):
        open_slide(tmp_path / "a.png")


@pytest.mark.parametrize("size", [0, -1, float("nan"), float("inf")])
def test_pixel_size_override_must_be_positive(rgb, size):
    with pytest.raises(NoisysegError, match=f"microns_per_pixel={size}.*pixel size"):
        create_slide_from_arrays(rgb, microns_per_pixel=size)


def test_slides_keep_no_file_handles(tmp_path, rgb, write_czi):
    write_czi(tmp_path / "a.czi", [{"pixels": rgb}])
    Image.fromarray(rgb).save(tmp_path / "a.png")
    tifffile.imwrite(tmp_path / "plain.tif", rgb)
    tifffile.imwrite(tmp_path / "tiled.tif", rgb, tile=(32, 32))
    slides = [open_slide(path) for path in tmp_path.iterdir()]
    assert all(np.array_equal(slide.levels[0], rgb) for slide in slides)
    assert not [file for file in psutil.Process().open_files() if tmp_path.name in file.path]


def test_tiff_imports_no_other_reader(tmp_path, rgb):
    tifffile.imwrite(tmp_path / "a.tif", rgb, tile=(32, 32), compression="jpeg")
    script = (
        "import sys; from napari_noisyseg.slides import discovery, opening, resampling;"
        "opening.open_slide(sys.argv[1]).levels[0][:];"
        "print(*{'zarr', 'openslide', 'scipy', 'pandas', 'czifile'} & set(sys.modules))"
    )
    assert not subprocess.check_output([sys.executable, "-c", script, tmp_path / "a.tif"]).strip()


@pytest.mark.parametrize(
    "convert",
    [
        lambda rgb: rgb / 255,
        lambda rgb: rgb.astype(np.float16),
        lambda rgb: rgb.astype(int),
        lambda rgb: rgb.astype(np.uint16) * 257,
        lambda rgb: np.dstack([rgb / 255, np.ones(rgb.shape[:2])]),
        lambda rgb: np.moveaxis(rgb, -1, 0),
        lambda rgb: [da.from_array(rgb[::2, ::2]), da.from_array(rgb[:], chunks=32)],
        lambda rgb: create_slide_from_arrays(rgb).levels,
    ],
)
def test_supported_array_types_convert_to_uint8_rgb(rgb, convert):
    pixels = create_slide_from_arrays(convert(rgb)).levels[0][:]
    assert pixels.dtype == np.uint8
    assert np.array_equal(pixels, rgb)


def test_grey_array_has_three_equal_channels(rgb):
    assert np.array_equal(create_slide_from_arrays(rgb[..., 0]).levels[0], rgb[..., [0, 0, 0]])


@pytest.mark.parametrize("shape", [(5,), (0, 8, 3), (9, 8, 8), (2, 8, 8, 3)])
def test_array_that_is_not_one_plane_is_rejected(shape):
    with pytest.raises(SlideError, match="layer"):
        create_slide_from_arrays(np.zeros(shape), name="layer")


def test_lazy_array_stays_lazy():
    lazy_level = da.full((200_000, 200_000, 3), 4000, np.uint16, chunks=(2000, 2000, 3))
    assert create_slide_from_arrays([lazy_level, np.full((50, 50, 3), 4000, np.uint16)]).levels[0][7, 9, 0] == 250


def test_napari_accepts_levels_as_multiscale_data(gradient):
    from napari.layers import Image as ImageLayer

    layer = ImageLayer(create_slide_from_arrays([gradient, gradient[::2, ::2]]).levels, multiscale=True)
    assert layer.rgb
    assert layer.level_shapes.tolist() == [[192, 256], [96, 128]]


KEYS = st.slices(12) | st.integers(-9, 8)


@settings(derandomize=True, deadline=None, database=None)
@given(st.tuples(KEYS) | st.tuples(KEYS, KEYS, st.slices(3)) | st.tuples(st.just(...), KEYS, st.integers(-3, 2)))
def test_level_indexing_matches_numpy(key):
    array = np.random.default_rng(0).integers(0, 256, (9, 11, 3), np.uint8)
    assert np.array_equal(create_slide_from_arrays(array).levels[0][key], array[key])


def test_strided_read_across_blocks():
    array = np.random.default_rng(0).integers(0, 256, (5000, 9, 3), np.uint8)
    assert np.array_equal(create_slide_from_arrays(array).levels[0][::-7, ::2], array[::-7, ::2])
