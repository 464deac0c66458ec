import numpy as np
import pytest
import shapely

from napari_noisyseg.classes import TRICHROME_CLASSES
from napari_noisyseg.masks.pyramid import MASK_TILE_SIZE
from napari_noisyseg.masks.store import MaskStore
from napari_noisyseg.progress import run_to_completion
from napari_noisyseg.structures.rules.vessels import find_vessels


@pytest.mark.parametrize("offset", [-15, -0.5, 0, 15])
def test_vessel_across_tile_border_is_detected_whole(offset):
    column = 2 * MASK_TILE_SIZE + offset
    distances = np.hypot(*np.ogrid[-150:150, -column : 2 * MASK_TILE_SIZE + 200 - column])
    labels = np.select([distances < 20, distances < 45, distances < 60], [3, 1, 2], 1).astype(np.uint8)
    (vessel,) = run_to_completion(find_vessels(MaskStore.from_labels(labels, 1.0, TRICHROME_CLASSES, ["#000000"] * 3)))
    expected = shapely.Point(column, 150).buffer(60)
    assert (vessel.geometry & expected).area > 0.98 * expected.area
    assert vessel.geometry.area < 1.2 * expected.area
