import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from napari_noisyseg.slides.level import Level, Raster
from napari_noisyseg.slides.opening import create_slide_from_arrays
from napari_noisyseg.slides.resampling import compute_scaled_shape, read_scaled_window
from napari_noisyseg.slides.slide import Slide
from napari_noisyseg.tiling import Window


def read_scaled_image(slide, scale):
    return read_scaled_window(slide, Window.from_shape(compute_scaled_shape(slide, scale)), scale)


def test_scale_one_is_a_view(rgb):
    pixels = read_scaled_window(create_slide_from_arrays(rgb), Window(3, 4, 50, 60), 1)
    assert np.shares_memory(pixels, rgb)
    assert np.array_equal(pixels, rgb[3:50, 4:60])


@pytest.mark.parametrize(("scale", "shape"), [(1, (70, 90)), (0.7, (100, 129)), (4, (18, 23)), (5000, (1, 1))])
def test_grid_covers_the_image(rgb, scale, shape):
    assert read_scaled_image(create_slide_from_arrays(rgb), scale).shape == (*shape, 3)


@pytest.mark.parametrize("doubled_scale", [3, 4, 5, 14, 15])
def test_downsampling_averages_areas(rgb, doubled_scale):
    upsampled = rgb.repeat(2, 0).repeat(2, 1)
    expected = np.asarray(Image.fromarray(upsampled).reduce(doubled_scale), int)
    assert np.abs(read_scaled_image(create_slide_from_arrays(rgb), doubled_scale / 2) - expected).max() <= 2


def test_upsampling_is_bilinear(rgb):
    expected = np.asarray(Image.fromarray(rgb).resize((225, 175), Image.Resampling.BILINEAR), int)
    assert np.abs(read_scaled_image(create_slide_from_arrays(rgb), 0.4) - expected).max() <= 2


@pytest.mark.parametrize(("scale", "level"), [(0.5, 0), (3.9, 0), (3.95, 1), (4, 1), (15, 1), (16, 2), (99, 2)])
def test_coarsest_sufficient_level_is_selected(scale, level):
    levels = [np.full((side, side, 3), index, np.uint8) for index, side in enumerate((64, 16, 4))]
    assert (read_scaled_image(create_slide_from_arrays(levels), scale) == level).all()


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(
    shape=st.tuples(st.integers(1, 90), st.integers(1, 90)),
    scale=st.floats(0.3, 30) | st.sampled_from([1, 2, 3, 1.002]),
    corner=st.tuples(st.integers(-40, 30), st.integers(-40, 30)),
    size=st.tuples(st.integers(0, 50), st.integers(0, 50)),
    pyramid=st.booleans(),
)
def test_window_equals_crop_of_mirrored_grid(shape, scale, corner, size, pyramid):
    image = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    slide = create_slide_from_arrays([image, image[::3, ::3]] if pyramid else image)
    mirrored = np.pad(read_scaled_image(slide, scale), ((40, 80), (40, 80), (0, 0)), "symmetric")
    (top, left), (height, width) = corner, size
    pixels = read_scaled_window(slide, Window(top, left, top + height, left + width), scale)
    assert np.array_equal(pixels, mirrored[top + 40 :, left + 40 :][:height, :width])


def test_single_level_slide_is_read_in_blocks():
    areas = []

    def read(window):
        areas.append(window.area)
        ramp = (np.arange(window.top, window.bottom) // 20).astype(np.uint8)
        return ramp.repeat(window.shape[1] * 3).reshape(*window.shape, 3)

    pixels = read_scaled_image(Slide([Level(Raster((3000, 7000), read), "ramp")]), 20)
    assert np.array_equal(pixels[:, -1, 0], np.arange(150))
    assert max(areas) < 7e6
