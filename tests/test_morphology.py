import numpy as np
import pytest
from scipy import ndimage

from napari_noisyseg.morphology import dilate_image, erode_image


@pytest.mark.parametrize("radius", [1, 2, 5, 12])
def test_dilation_and_erosion_match_scipy(radius):
    rng = np.random.default_rng(radius)
    for _ in range(10):
        image = rng.integers(0, 256, rng.integers(1, 40, 2), np.uint8)
        assert np.array_equal(
            dilate_image(image, radius), ndimage.maximum_filter(image, 2 * radius + 1, mode="nearest")
        )
        assert np.array_equal(erode_image(image, radius), ndimage.minimum_filter(image, 2 * radius + 1, mode="nearest"))
