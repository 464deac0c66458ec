import numpy as np
import pytest

import napari_noisyseg as ns
from napari_noisyseg.registry import SOURCES


@pytest.fixture(params=[*SOURCES, "antn"])
def segment_image(request, antn):
    choices = {"model": antn} if request.param == "antn" else {"method": request.param, "stain": "masson"}
    return lambda rgb: ns.segment(rgb, **choices)


def make_uniform_image(colour, noise=2, vignette=0):
    y, x = np.mgrid[-1:1:200j, -1:1:250j]
    light = np.multiply.outer(1 - vignette * (x**2 + y**2) / 2, np.broadcast_to(colour, 3))
    return np.random.default_rng(0).normal(light, noise).clip(0, 255).astype(np.uint8)


def test_healthy_tissue_has_no_fibrosis(segment_image, healthy):
    assert segment_image(healthy.rgb).fibrosis_percent < 1


def test_blank_glass_has_no_percentage(segment_image):
    dusty = make_uniform_image(240)
    dusty[100:104, 100:104] = (60, 55, 50)
    blank_images = [
        make_uniform_image(255, 0),
        make_uniform_image(0, 0),
        make_uniform_image(170),
        make_uniform_image((215, 200, 175)),
        make_uniform_image(240, vignette=0.3),
        make_uniform_image(235, 10),
    ]
    for rgb in (*blank_images, dusty):
        row = segment_image(rgb).rows[0]
        assert row["fibrosis_percent"] is row["muscle_percent"] is row["unmixing_fibrosis_percent"] is None
        assert "no tissue" in row["flags"]


def test_small_fragment_is_measured_and_flagged(segment_image, make_flat_image):
    labels = np.full((300, 300), 3)
    labels[100:160, 100:160], labels[100:160, 100:130] = 1, 2
    row = segment_image(make_flat_image(labels)).rows[0]
    assert row["fibrosis_percent"] == pytest.approx(50, abs=3)
    assert "very little tissue" in row["flags"]


def test_single_class_field_is_measured(segment_image):
    assert segment_image(make_uniform_image((85, 110, 180), 6)).fibrosis_percent > 99
    assert segment_image(make_uniform_image((175, 55, 90), 6)).fibrosis_percent < 1


def test_unscanned_black_is_glass(segment_image, tissue):
    result = segment_image(np.pad(tissue.rgb, ((0, 200), (0, 0), (0, 0))))
    assert (result.mask[400:, :] == 3).all()
    assert result.fibrosis_percent == pytest.approx(segment_image(tissue.rgb).fibrosis_percent, abs=1)


@pytest.mark.parametrize("shape", [(1, 1), (7, 300), (333, 9)])
def test_any_size_is_measured(segment_image, make_flat_image, shape):
    result = segment_image(make_flat_image(np.ones(shape, int)))
    assert (result.mask.shape, result.fibrosis_percent) == (shape, 0)
