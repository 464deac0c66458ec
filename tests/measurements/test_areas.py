import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from shapely import box

import napari_noisyseg as ns
from napari_noisyseg import Shape


@pytest.fixture(scope="module")
def labels():
    """Three parts muscle to one of fibrosis, around a hole of a sixteenth of the field."""
    labels = np.ones((400, 400), int)
    labels[:, :100], labels[100:200, 200:300] = 2, 3
    return labels


@pytest.fixture(scope="module")
def segment_labels(make_flat_image):
    return lambda labels, *regions: ns.segment(
        ns.annotate(make_flat_image(labels), regions=regions), method="stain", pixel_size=2
    )


def test_percentages_use_their_denominators(segment_labels, labels):
    row = segment_labels(labels).rows[0]
    assert row["fibrosis_percent"] == pytest.approx(100 * 4 / 15)
    assert row["fibrosis_percent_of_measured"] == row["fibrosis_percent_of_section"] == 25
    assert (row["fibrosis_px"], row["fibrosis_mm2"]) == (40_000, pytest.approx(0.16))


def test_section_includes_holes_and_excludes_surrounding_glass(segment_labels, labels):
    row = segment_labels(np.pad(labels, 200, constant_values=3)).rows[0]
    assert row["fibrosis_percent_of_measured"] == 6.25
    assert row["fibrosis_percent_of_section"] == pytest.approx(25, abs=0.1)
    assert row["other_percent_of_section"] == pytest.approx(6.25, abs=0.1)


def test_regions_become_rows_without_excluded_pixels(segment_labels, labels):
    regions = [Shape(box(0, 0, 200, 100), name="top"), Shape(box(500, 0, 600, 9), name="off")]
    segmentation = segment_labels(labels, *regions, Shape(box(-9, -9, 50, 400), "Ignore*"))
    whole, top, off_image, rest = segmentation.rows
    assert rest["fibrosis_px"] == 15_000
    assert (whole["fibrosis_px"], top["fibrosis_px"], top["muscle_px"]) == (20_000, 5_000, 10_000)
    assert off_image["fibrosis_percent"] is None
    assert "off the image" in off_image["flags"]
    assert not segmentation.mask[:, :50].any()


def test_exclusions_are_not_trained_on(make_flat_image, labels):
    image = ns.annotate(
        make_flat_image(labels), labels={"mine": labels}, regions=[Shape(box(0, 0, 100, 400), "exclude")]
    )
    with pytest.raises(ns.NoisysegError, match="Nothing is labelled fibrosis"):
        ns.train(image)


@settings(derandomize=True, deadline=None, max_examples=10)
@given(st.floats(1, 399))
def test_two_halves_sum_to_whole(segment_labels, labels, split_x):
    whole, left, right, _ = segment_labels(
        labels, Shape(box(0, 0, split_x, 400)), Shape(box(split_x, 0, 400, 400))
    ).rows
    for column in ("muscle_px", "fibrosis_px", "other_px"):
        assert left[column] + right[column] == whole[column]
