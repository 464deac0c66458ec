import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st
from shapely import MultiPolygon, Polygon, box

from napari_noisyseg.shapes.raster import rasterise_geometry
from napari_noisyseg.shapes.repair import repair_geometry
from napari_noisyseg.shapes.tracing import trace_outlines
from napari_noisyseg.tiling import Window

fast_settings = settings(derandomize=True, deadline=None, database=None, max_examples=100)
seeds = st.integers(0, 2**32 - 1)


@fast_settings
@given(seeds, st.sampled_from([1, 2.5, 16]))
def test_tracing_and_rasterisation_round_trip(seed, scale):
    rng = np.random.default_rng(seed)
    labels = rng.choice(3, rng.integers(1, 24, 2), p=rng.dirichlet([2, 4, 1])).astype(np.uint8)
    window = Window(5, -3, 5 + labels.shape[0], -3 + labels.shape[1])
    outlines = trace_outlines(labels, window.top, window.left, scale)
    assert set(outlines) == set(np.unique(labels)) - {0}
    for value, outline in outlines.items():
        assert outline.is_valid, shapely.is_valid_reason(outline)
        assert outline.area == (labels == value).sum() * scale**2
        assert np.array_equal(rasterise_geometry(outline, window, scale), labels == value)


def test_single_row_traces_to_four_corners():
    (strand,) = trace_outlines(np.ones((1, 50), np.uint8))[1].geoms
    assert strand.equals(box(0, 0, 50, 1))
    assert len(strand.exterior.coords) == 5


def test_hole_may_touch_shell():
    (polygon,) = trace_outlines(np.array([[1, 1, 0], [1, 0, 1], [1, 1, 1]], np.uint8))[1].geoms
    assert polygon.is_valid
    assert polygon.exterior.is_ccw != polygon.interiors[0].is_ccw


@fast_settings
@given(seeds, st.sampled_from([1, 0.5, 3.87]))
def test_rasterisation_samples_pixel_centres(seed, scale):
    geometry = repair_geometry(Polygon(np.random.default_rng(seed).uniform(-20, 60, (9, 2))))
    window = Window(3, -2, 25, 31)
    rows, columns = np.mgrid[window.slices]
    expected = shapely.contains_xy(geometry, (columns + 0.5) * scale, (rows + 0.5) * scale)
    assert np.array_equal(rasterise_geometry(geometry, window, scale), expected)


def test_abutting_shapes_cover_edge_pixels_exactly_once():
    a, b, c, d, centre = (0.5, 0.5), (8.5, 0.5), (8.5, 8.5), (0.5, 8.5), (4.5, 4.5)
    parts = [Polygon([*side, centre]) for side in ((a, b), (b, c), (c, d), (d, a))]
    coverage = sum(rasterise_geometry(part, Window(0, 0, 10, 10)).astype(int) for part in parts)
    assert np.array_equal(coverage, np.pad(np.ones((8, 8)), (0, 2)))


@pytest.mark.parametrize("geometry", [MultiPolygon(), box(50, 50, 60, 60), box(1.1, 1.1, 1.2, 1.2)])
def test_shape_without_pixel_centres_gives_empty_mask(geometry):
    assert np.array_equal(rasterise_geometry(geometry, Window(0, 0, 4, 6)), np.zeros((4, 6), bool))
