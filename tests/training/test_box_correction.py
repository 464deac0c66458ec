from dataclasses import replace

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter, uniform_filter

import napari_noisyseg as ns
from napari_noisyseg.classes import TRICHROME_CLASSES
from napari_noisyseg.simulation.boxes import rough_boxes


def compute_accuracy(result, truth):
    return np.mean(result.mask[:, :] == truth)


@pytest.fixture(scope="module")
def scarred():
    return ns.sample_tissue((256, 256), severity=0.7, glass=0.35, seed=3)


@pytest.fixture(scope="module")
def brown(scarred):
    """Its collagen has a colour that every source, and the reference, classifies as cells."""
    fraction = gaussian_filter((scarred.truth == 2) * 1.0, 0.8)[..., None]
    return (scarred.rgb * (1 - fraction) + fraction * np.array([150, 105, 60])).astype(np.uint8)


@pytest.mark.parametrize("boxed", [TRICHROME_CLASSES, ("", "fibrosis", "")])
def test_boxes_override_reference_and_sources(boxed, scarred, brown):
    options = {"stain": "masson", "check_stain": False}
    image = ns.annotate(brown, boxes=rough_boxes(scarred.truth, boxed, side=24, purity=0.75))
    assert ns.segment(brown, steps=1, **options).fibrosis_percent < scarred.fibrosis_percent / 3
    model = ns.train(image, steps=120, **options)
    result = ns.segment(brown, model, check_stain=False)
    assert result.fibrosis_percent == pytest.approx(scarred.fibrosis_percent, abs=4)
    assert model.card.mean_transitions["stain"][1][1] < 0.4
    if all(boxed):
        regression = ns.segment(image, method="rlr", **options)
        assert compute_accuracy(result, scarred.truth) >= compute_accuracy(regression, scarred.truth) - 0.005


def test_noisy_boxes_preserve_correct_mask(scarred):
    boxes = rough_boxes(scarred.truth, TRICHROME_CLASSES, side=48, purity=0.4)
    boxes[0], boxes[5] = replace(boxes[0], label="fibrosis"), replace(boxes[5], label="muscle")
    result = ns.segment(ns.annotate(scarred.rgb, boxes=boxes), steps=100)
    assert result.fibrosis_percent == pytest.approx(scarred.fibrosis_percent, abs=1.5)
    assert compute_accuracy(result, scarred.truth) > 0.96


def test_boxes_do_not_dilate_thin_class():
    lean = ns.sample_tissue((256, 256), severity=0.05, glass=0.35, seed=3)
    image = ns.annotate(lean.rgb, boxes=rough_boxes(lean.truth, TRICHROME_CLASSES, side=48))
    assert ns.segment(image, steps=100).fibrosis_percent < ns.segment(lean.rgb, steps=1).fibrosis_percent + 1


def test_boxes_alone_train_custom_classes():
    classes, scarred = ("red", "blue", "clear"), ns.sample_tissue((384, 384), seed=2, severity=0.6, glass=0.25)
    image = ns.annotate(scarred.rgb, boxes=rough_boxes(scarred.truth, classes, side=24, purity=0.7))
    assert compute_accuracy(ns.segment(image, classes=classes, steps=150), scarred.truth) > 0.93


def test_stroke_overrides_confident_reference():
    sample = ns.sample_tissue((384, 384), seed=2, severity=0.6, glass=0.25)
    muscle = uniform_filter((sample.truth == 1) * 1.0, (5, 40), mode="constant")
    row, column = np.unravel_index(muscle.argmax(), muscle.shape)
    strokes = np.zeros(muscle.shape, np.uint8)
    strokes[row - 2 : row + 3, column - 20 : column + 20] = 2
    model = ns.train(ns.annotate(sample.rgb, strokes=strokes), update=ns.train(sample.rgb, steps=1), steps=100)
    assert np.mean(ns.segment(sample.rgb, model).mask[:, :][strokes > 0] == 2) > 0.5
