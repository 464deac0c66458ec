import numpy as np
import pytest

from napari_noisyseg.labels.sources import ColourClassifier
from napari_noisyseg.stains.colours import (
    COLOUR_BIN_COUNT,
    CachedColourClassifier,
    apply_packed_table,
    compute_bin_indices,
    create_packed_table,
)


@pytest.mark.parametrize("index", [np.s_[:], np.s_[:1, :1], np.s_[3:40:2, ::-3], np.s_[5], np.s_[..., ::-1]])
def test_packed_table_matches_bin_lookup(index):
    rng = np.random.default_rng(0)
    table = rng.integers(256, size=COLOUR_BIN_COUNT, dtype=np.uint8)
    rgb = rng.integers(256, size=(50, 70, 3), dtype=np.uint8)
    rgb.flags.writeable = False
    expected = table[compute_bin_indices(rgb[index])]
    assert np.array_equal(apply_packed_table(create_packed_table(table), rgb[index]), expected)


def test_classifier_labels_large_image_like_its_rows():
    rng = np.random.default_rng(0)
    classifier = ColourClassifier(rng.integers(1, 4, COLOUR_BIN_COUNT, np.uint8).take)
    rgb = rng.integers(256, size=(1024, 1024, 3), dtype=np.uint8)
    assert np.array_equal(classifier(rgb), [classifier(row) for row in rgb])


def test_cached_classifier_stops_calling_wrapped_function():
    calls = []

    def classify_pixels(rgb):
        calls.append(1)
        return rgb[..., 0] ^ rgb[..., 1] * np.uint8(3) ^ rgb[..., 2] * np.uint8(5)

    classifier = CachedColourClassifier(classify_pixels)
    rgb = np.random.default_rng(0).integers(0, 256, (2048, 2048, 3), np.uint8)
    expected = classify_pixels(rgb)
    assert all(np.array_equal(classifier(rgb), expected) for _ in range(5))
    calls.clear()
    assert np.array_equal(classifier(rgb[3:, 5:]), expected[3:, 5:])
    assert not calls
