import numpy as np
import pytest
from scipy.ndimage import binary_dilation, binary_erosion

from napari_noisyseg.simulation.circles import WHITE_CLASS_ID, generate_circle_image


@pytest.fixture(scope="module")
def circles():
    return generate_circle_image(np.random.default_rng(0))


@pytest.mark.parametrize(("class_id", "channels"), [(1, [0, 1, 2]), (2, [0]), (3, [1]), (4, [2])])
def test_class_channels_follow_thesis_gaussian(circles, class_id, channels):
    pixels = circles.rgb[circles.truth == class_id]
    # Quartiles, because the upper tail is clipped at 255.
    assert np.percentile(pixels[:, channels], [25, 50, 75]) == pytest.approx([166.3, 200, 233.7], abs=1.5)
    assert not np.delete(pixels, channels, 1).any()


def test_coverage_matches_55_circles_of_radius_15_to_40():
    rng = np.random.default_rng(1)
    images = [generate_circle_image(rng) for _ in range(8)]
    assert images[0].rgb.shape == (472, 472, 3)
    mean_area = np.pi * (40**3 - 15**3) / 3 / 25
    # Away from the edge, where no circle is cut off.
    white = np.mean([image.truth[40:-40, 40:-40] == WHITE_CLASS_ID for image in images])
    assert white == pytest.approx(np.exp(-55 * mean_area / 472**2), abs=0.04)


@pytest.mark.parametrize("width", [5, 11])
def test_noisy_labels_match_binary_morphology(circles, width):
    square, eroded, dilated = np.ones((width, width)), circles.erode_labels(width), circles.dilate_labels(width)
    for class_id in (2, 3, 4):
        class_mask = circles.truth == class_id
        assert np.array_equal(eroded == class_id, binary_erosion(class_mask, square, border_value=1))
        assert (dilated[class_mask] == class_id).all()
        assert binary_dilation(class_mask, square)[dilated == class_id].all()
    assert np.array_equal(dilated != WHITE_CLASS_ID, binary_dilation(circles.truth != WHITE_CLASS_ID, square))


def test_small_image_contains_all_classes():
    assert set(np.unique(generate_circle_image(np.random.default_rng(0), 96).truth)) == {1, 2, 3, 4}
