import numpy as np
import pytest
from skimage.color import rgb2lab

import napari_noisyseg as ns


def test_compare_scores_against_reference():
    scores = ns.compare(np.array([[1, 1, 2, 2, 2, 1]]), np.array([[1, 1, 1, 2, 2, 0]]), ["a", "b", "c"])
    assert scores["accuracy"] == scores["a_dice"] == scores["b_dice"] == 0.8
    assert (scores["a_sensitivity"], scores["a_specificity"]) == (2 / 3, 1)
    assert (scores["b_sensitivity"], scores["b_specificity"]) == (1, 2 / 3)
    assert scores["c_dice"] is None


def test_compare_rejects_shape_mismatch():
    with pytest.raises(ns.NoisysegError, match="pixels"):
        ns.compare(np.ones((2, 2)), np.ones((2, 3)), ["a", "b"])


def test_unsupervised_score_of_two_regions():
    rgb = np.array([[(200, 50, 60), (210, 60, 70), (50, 60, 200), (60, 70, 210)]], np.uint8)
    lab = rgb2lab(rgb)[0]
    # Two regions of two pixels, each with two levels in every channel.
    expected = np.sqrt(2**1.5) * np.log(2) / (lab[:2, 1].mean() / 2 - lab[2:, 2].mean() / 2)
    assert ns.unsupervised_score(rgb, np.array([[1, 1, 2, 2]], np.uint8)) == pytest.approx(expected, rel=1e-4)
    assert ns.unsupervised_score(rgb, np.zeros((1, 4), np.uint8)) is None
